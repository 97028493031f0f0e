"""The kernels of examples/kernels, against formulas that share no code with them."""

import functools
import runpy

import numpy as np
import pytest

import opdock as od
import support

FOLDER = support.ROOT / "examples/kernels"


@functools.cache
def example(name):
    return runpy.run_path(str(FOLDER / f"{name}.py"))


@pytest.fixture(
    params=[("cpu_ref", "4"), ("cpu_ref", "8"), ("cpu_ref", "16"), ("numba_fast", "")], ids=" ".join
)
def device(request, monkeypatch):
    backend, width = request.param
    monkeypatch.setenv("OPDOCK_VECTOR_WIDTH", width)
    with od.open(backend, fallback="error") as dev:
        yield dev


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast"])
def test_each_example_runs_by_itself(backend):
    def output(name):
        return support.output_of(FOLDER / f"{name}.py", OPDOCK_BACKEND=backend)

    assert output("cross_entropy").splitlines()[0] == "losses [0.693 2.303]"
    for name in ("selective_scan", "paged_attention"):
        assert float(output(name).removeprefix("error ")) < 1e-5


@pytest.mark.parametrize(("rows", "classes"), [(5, 37), (3, 32), (2, 1), (9, 3), (0, 4)])
def test_cross_entropy(device, random, rows, classes):
    logits = 3 * random.standard_normal((rows, classes), np.float32)
    logits[:1] += 1000  # a plain exp would overflow
    logits[1:2] -= 1000
    labels = random.integers(0, min(classes, 36), rows)
    logits[:, 36:] = -np.inf
    logs = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
    is_label = np.arange(classes) == labels[:, None]
    gradient = device.empty((rows, classes))
    for extra in [(), (gradient,)]:
        losses = example("cross_entropy")["cross_entropy"](
            device, *map(device.tensor, (logits, labels)), *extra
        )
        np.testing.assert_allclose(losses.numpy(), -logs[is_label], rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(gradient.numpy(), np.exp(logs) - is_label, atol=1e-6)


def test_cross_entropy_refuses_wrong_labels(real):
    run = functools.partial(example("cross_entropy")["cross_entropy"], real, real.zeros((2, 3)))
    with pytest.raises(ValueError, match="a label per row"):
        run(real.tensor([0]))
    for label in (-1, 3):
        with pytest.raises(od.LaunchError, match=f"row 1 has the label {label}; give one from 0 to 2"):
            run(real.tensor([0, label])).numpy()


@pytest.mark.parametrize(
    ("batch", "length", "channels", "states"), [(2, 5, 19, 3), (1, 3, 70, 2), (3, 1, 1, 16), (1, 0, 4, 2)]
)
def test_selective_scan(device, random, batch, length, channels, states):
    x, delta = random.standard_normal((2, batch, length, channels), np.float32)
    delta[..., 1:2], delta[..., 2:3] = (
        -14,
        100,
    )  # a plain softplus loses the first, and overflows at the second
    b, c = random.standard_normal((2, batch, length, states), np.float32)
    a, d = -random.random((channels, states), np.float32), random.standard_normal(channels, np.float32)
    d[1:2] = 0
    # In closed form, token s reaches token t decayed by the steps between them.
    step = np.log1p(np.exp(delta.astype(np.float64)))
    elapsed = step.cumsum(axis=1)[:, :, None] - step.cumsum(axis=1)[:, None]
    decays = np.exp(np.maximum(elapsed, 0)[..., None] * a)
    wanted = np.einsum("ts,btsdn,bsd,bsn,btn->btd", np.tri(length), decays, step * x, b, c) + d * x
    scan, inputs = example("selective_scan")["selective_scan"], (x, delta, a, b, c, d)
    for got in (scan(*map(device.tensor, inputs)).numpy(), scan.formula(*inputs)):
        assert got.shape == wanted.shape
        assert (abs(got - wanted) <= 1e-5 * abs(wanted).max(axis=(0, 1), initial=0)).all()


def test_selective_scan_refuses_wrong_shapes(real):
    shapes = (1, 2, 3), (1, 2, 3), (3, 4), (1, 2, 4), (1, 2, 5), (3,)
    with pytest.raises(od.ArgumentError, match="must have the shapes"):
        example("selective_scan")["selective_scan"](*map(real.zeros, shapes))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "page_size", "depth"), [(6, 2, 5, 19), (2, 2, 16, 16), (9, 1, 1, 3)]
)
def test_paged_attention_sees_the_token_that_was_written(device, random, heads, kv_heads, page_size, depth):
    write, attend = (example("paged_attention")[name] for name in ("write_page", "paged_attention"))
    lengths = np.array([2 * page_size + 1, 1, page_size])
    table = random.permutation(9).reshape(3, 3)
    q = 3 * random.standard_normal((3, heads, depth), np.float32)
    tokens = random.standard_normal((2, 3, 3 * page_size, kv_heads, depth), np.float32)
    complete = np.full((2, 9, kv_heads, page_size, depth), np.nan, np.float32)  # no empty slot may be read
    lacking_the_last = complete.copy()
    for sequence, length in enumerate(lengths):
        for t in range(length):
            for pools in [complete, lacking_the_last][: 1 + (t < length - 1)]:
                pools[:, table[sequence, t // page_size], :, t % page_size] = tokens[:, sequence, t]
    table[1:, 1:] = -1
    pools, places = [*map(device.tensor, lacking_the_last)], [*map(device.tensor, (table, lengths))]
    for pool, new, wanted in zip(pools, tokens[:, range(3), lengths - 1], complete, strict=True):
        np.testing.assert_array_equal(write.formula(pool.numpy(), new, table, lengths), wanted)
        write(pool, device.tensor(new), *places)
        np.testing.assert_array_equal(pool.numpy(), wanted)

    k, v = tokens.astype(np.float64).repeat(heads // kv_heads, axis=3)
    weights = np.exp(np.einsum("shd,sthd->sht", q, k) / np.sqrt(depth))
    weights *= np.arange(3 * page_size) < lengths[:, None, None]
    wanted = np.einsum("sht,sthd->shd", weights / weights.sum(axis=2, keepdims=True), v)
    for got in (
        attend(device.tensor(q), *pools, *places).numpy(),
        attend.formula(q, *complete, table, lengths),
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_paged_attention_of_no_tokens_is_zero(real):
    pool, q = real.ones((1, 1, 4, 3)), real.ones((1, 1, 3))
    y = example("paged_attention")["paged_attention"](q, pool, pool, real.tensor([[-1]]), real.tensor([0]))
    assert y.numpy().tolist() == [[[0, 0, 0]]]


@pytest.mark.parametrize(
    ("page", "length", "said"), [(2, 1, "lists page 2"), (-1, 1, "lists page -1"), (0, 5, "has no token 4")]
)
def test_a_wrong_block_table_fails_the_launch(real, page, length, said):
    write, attend = (example("paged_attention")[name] for name in ("write_page", "paged_attention"))
    pool, new, places = (
        real.ones((2, 1, 4, 3)),
        real.ones((1, 1, 3)),
        (real.tensor([[page]]), real.tensor([length])),
    )
    with pytest.raises(od.LaunchError, match=said):
        attend(new, pool, pool, *places).numpy()
    write(pool, new, *places)
    with pytest.raises(od.LaunchError, match=said):
        real.synchronize()
