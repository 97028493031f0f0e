"""Random nodes. No oracle gives their values, so these tests hold their laws and their seeds."""

import math

import numpy as np
import pytest
from hypothesis import strategies as st
from onnx import TensorProto, helper

import opdock as od
import opdock.onnx
from support import graphs
from support.nodes import node_test, shapes, tensors

FLOAT_TYPES = [TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16]
SEEDS = st.sampled_from([None, 0.0, 1.5, -3.0, 1e20])
DRAWS = 20_000
SEEDED = [
    "RandomUniform<shape=[1,64], seed=1.0>()",
    "RandomNormal<shape=[1,64], seed=1.0>()",
    "RandomUniformLike<seed=1.0>(x)",
    "RandomNormalLike<seed=0.0>(x)",
    "Bernoulli<seed=1.0>(x)",
    "Multinomial<sample_size=64, seed=1.0>(x)",
    "Dropout<seed=1>(x, half, yes)",
]


@pytest.fixture(scope="module")
def device():
    with od.open("cpu_ref", fallback="allow") as opened:
        yield opened


def load(device, nodes, outputs="float[] y", x="float[m,n]"):
    text = (
        f"({x} x) => ({outputs}) <float half = {{0.5}}, bool yes = {{1}}, int64 three = {{3}}> {{ {nodes} }}"
    )
    return opdock.onnx.load(graphs.model_from(text), device)


def dtype_of(kind, default):
    return default if kind is None else helper.tensor_dtype_to_np_dtype(kind)


@node_test("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", examples=0.5)
def test_a_law_with_no_spread_gives_its_shape_and_dtype(draw, form):
    shape, is_like = draw(shapes()), form.op_type.endswith("Like")
    may_default = form.dtype.kind == "f" or not is_like
    kind = draw(st.sampled_from([None] * may_default + FLOAT_TYPES))
    law = {"mean": 2.5, "scale": 0.0} if form.has("mean") else {"low": 2.5, "high": 2.5}
    inputs, attrs = ([draw(tensors(form.dtype, shape))], {}) if is_like else ([], {"shape": shape})
    wanted = np.full(shape, 2.5, dtype_of(kind, form.dtype if is_like else np.float32))
    node = form.node(*inputs, dtype=kind, seed=draw(SEEDS), **law, **attrs)
    return node.giving(wanted, unlike_runtime="it may refuse a law with no spread, or this dtype")


@node_test("Bernoulli", examples=0.5)
def test_certain_events(draw, form):
    is_one = draw(tensors(bool, shapes()))
    kind = draw(st.sampled_from([None, TensorProto.BOOL, TensorProto.INT64, *FLOAT_TYPES]))
    node = form.node(is_one.astype(form.dtype), dtype=kind, seed=draw(SEEDS))
    wanted = is_one.astype(dtype_of(kind, form.dtype))
    return node.giving(wanted, unlike_runtime="it gives 1 with the probability of 0")


@node_test("Multinomial", examples=0.5)
def test_certain_classes(draw, form):
    classes = np.array(draw(st.lists(st.integers(0, 3), min_size=1, max_size=3)))
    logits = np.where(classes[:, None] == np.arange(4), draw(st.sampled_from([0, 1000, -1000])), -np.inf)
    kind, size = draw(st.sampled_from([None, TensorProto.INT64])), draw(st.none() | st.integers(1, 4))
    node = form.node(logits.astype(form.dtype), dtype=kind, sample_size=size, seed=draw(SEEDS))
    return node.giving(classes[:, None].repeat(size or 1, 1).astype(dtype_of(kind, np.int32)))


@pytest.mark.parametrize(
    ("node", "distribution"),
    [
        ("RandomUniformLike<seed=2.0>(x)", lambda y: y),
        (f"RandomUniform<seed=2.0, low=-3.0, high=5.0, shape=[{DRAWS}]>()", lambda y: (y + 3) / 8),
        ("RandomNormalLike<seed=2.0>(x)", lambda y: (1 + math.erf(y / 2**0.5)) / 2),
        (
            f"RandomNormal<seed=2.0, mean=7.0, scale=3.0, shape=[{DRAWS}]>()",
            lambda y: (1 + math.erf((y - 7) / 3 / 2**0.5)) / 2,
        ),
    ],
)
def test_continuous_laws(device, node, distribution):
    """By Kolmogorov and Smirnov, true draws pass this bound with a probability above 0.999."""
    y = load(device, f"y = {node}").run({"x": np.zeros((1, DRAWS), np.float32)})["y"]
    quantiles = [distribution(draw) for draw in sorted(y.ravel().tolist())]
    assert np.abs(quantiles - np.arange(DRAWS) / DRAWS).max() < 2 / DRAWS**0.5


def assert_frequencies(happened, probabilities):
    """Four standard deviations of a frequency are at most this."""
    np.testing.assert_allclose(np.mean(happened, axis=-1), probabilities, atol=2 / DRAWS**0.5)


def test_discrete_laws(device):
    p = np.float32([0.1, 0.25, 0.65])
    x = p[:, None].repeat(DRAWS, 1)
    assert_frequencies(load(device, "y = Bernoulli<seed=2.0>(x)").run({"x": x})["y"], p)

    model = load(device, f"y = Multinomial<seed=2.0, sample_size={DRAWS}>(x)")
    y = model.run({"x": np.log([p, p[::-1]]) + 100})["y"]
    assert_frequencies(y[:, None] == np.arange(3)[:, None], [p, p[::-1]])

    for ratio, share in ("", 0.5), ("r", 0.8):
        nodes = f'r = Constant<value_float=0.2>()  y, kept = Dropout<seed=2>(x, "{ratio}", yes)'
        y, kept = load(device, nodes, "float[] y, bool[] kept").run({"x": x}).values()
        assert_frequencies(kept, share)
        np.testing.assert_allclose(y, np.where(kept, x / share, 0), rtol=1e-6)


def test_rounding_never_takes_a_uniform_draw_to_its_upper_bound(device):
    model = load(device, "y = RandomUniformLike<seed=2.0>(x)", x="float16[n]")
    assert model.run({"x": np.zeros(DRAWS, np.float16)})["y"].max() == np.float16(1 - 2**-11)


@pytest.mark.parametrize("node", SEEDED)
def test_a_seed_starts_one_series_for_each_load(device, node):
    """The series goes on over runs, new shapes and turns, and `run_formulas` starts one of its own."""
    body = f"b (int64 i, bool c) => (bool d, float[] e) {{ d = Identity(c)  e = {node} }}"
    in_loop = f'y = Loop(three, "") <body = {body}>'
    inputs = [{"x": np.full((1, size), 0.5, np.float32)} for size in (64, 64, 65, 64)]
    for nodes, turns in (f"y = {node}", 1), (in_loop, 3):
        first, second, series = load(device, nodes), load(device, nodes), []
        for given in inputs:
            series.append(first.run(given)["y"])
            assert np.array_equal(first.run_formulas(inputs[0])["y"], series[0])
            assert np.array_equal(second.run(given)["y"], series[-1])
        assert len({turn[:64].tobytes() for y in series for turn in y.reshape(turns, -1)}) == 4 * turns


@pytest.mark.parametrize("seeds", [("", ""), ("<seed=1.0>", "<seed=2.0>")])
def test_other_seeds_or_none_give_other_draws(device, seeds):
    inputs = {"x": np.zeros((1, 64), np.float32)}
    first, second = (load(device, f"y = RandomNormalLike{seed}(x)").run(inputs)["y"] for seed in seeds)
    assert not np.array_equal(first, second)
