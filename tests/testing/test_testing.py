"""`opdock.testing`."""

import itertools
import math
import runpy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock as od
import support
from opdock import testing
from opdock.plugin import kind_of

BOTH = ["numba_fast", "cpu_ref"]
names = (f"Tested{number}" for number in itertools.count())


def doubling(kernels, key=lambda size: 0, **options):
    op = od.operator(next(names), shape=lambda x: x)(lambda x: 2 * x)

    @op.implement(kernels, dtypes=[np.float32], **options)
    def tile(call):
        return [od.Tiling(key=key(call.inputs[0].size), block_dim=3, args=(*call.inputs, *call.outputs))]

    return op


@od.kernel
def right(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size, block.width):
        y.store(i, x.load(i, y.size - i) * 2.0, y.size - i)


@od.kernel
def wrong_from_37(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size):
        y[i] = 2 * x[i] + (i == 36)


@od.kernel
def lacks_a_tail(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size - y.size % block.width, block.width):
        y.store(i, x.load(i) * 2.0)


@given(st.data(), st.integers(0, 3), st.integers(0, 3), st.integers(0, 3), st.integers(27, 5000))
def test_shapes_keep_to_their_bounds(data, min_rank, more, min_size, most):
    shape = data.draw(testing.shapes(min_rank, min_rank + more, min_size=min_size, max_elements=most))
    assert min_rank <= len(shape) <= min_rank + more
    assert min(shape, default=min_size) >= min_size
    assert math.prod(shape) <= most


def test_the_draws_lean_towards_edges():
    sizes, shapes = [], []

    @settings(max_examples=600)
    @given(testing.sizes(), testing.shapes())
    def collect(size, shape):
        sizes.append(size)
        shapes.append(shape)

    collect()
    assert {7, 8, 9, 15, 16, 17, 63, 64, 65} <= set(sizes)
    assert sum(size > 3 and size % 8 in (7, 0, 1) for size in sizes) > 0.35 * len(sizes)
    assert 0 < sum(0 in shape for shape in shapes) < 0.15 * len(shapes)
    assert {np.argmax(shape) for shape in shapes if len(shape) == 3} == {0, 1, 2}


@given(st.data(), st.sampled_from(["f", "iu", "b"]), st.booleans())
def test_tensors_have_the_shape_and_kind_asked_for(real, data, kinds, special):
    array = data.draw(testing.tensors(real, (2, 3), testing.dtypes(kinds), special=special)).numpy()
    assert (array.shape, kind_of(array.dtype) in kinds) == ((2, 3), True)
    assert special or np.abs(array).max() <= 100


def test_a_right_operator_passes_on_each_backend_and_its_unreached_keys_are_reported():
    op = doubling({0: right, 1: right, 9: wrong_from_37}, key=lambda size: 9 if size > 10**6 else size % 2)
    with pytest.warns(UserWarning, match=r"never reached \[9\]"):
        report = testing.check_operator(op, backends=BOTH, max_examples=30)
    assert list(report.reached.items()) == [("cpu_ref", [0, 1]), ("numba_fast", [0, 1])]
    assert report.unreached == {"cpu_ref": [9], "numba_fast": [9]}
    assert min(report.calls.values()) > 15


@pytest.mark.parametrize("backend", BOTH)
def test_a_wrong_value_is_shrunk_to_the_smallest_call(backend):
    with pytest.raises(
        od.CheckError, match=rf"\(float32\[37\]\) fails on {backend}: .*at \[36\] it is 75.0, not 74.0"
    ):
        testing.check_operator(
            doubling({0: wrong_from_37}), testing.arrays(testing.shapes(1, 1)), backends=[backend]
        )


@pytest.mark.parametrize(
    ("backend", "message"), [("cpu_ref", "unwritten"), ("numba_fast", "it is nan, not 2.0")]
)
def test_an_unwritten_tail_shows_on_any_backend(backend, message):
    with pytest.raises(od.CheckError, match=rf"\(float32\[\]\) fails on {backend}: .*{message}"):
        testing.check_operator(doubling({0: lacks_a_tail}), backends=[backend])


def test_every_mode_of_the_operator_is_tried_on_the_chosen_backend(monkeypatch):
    monkeypatch.setenv("OPDOCK_BACKEND", "numba_fast")
    op = doubling({0: right})
    assert list(testing.check_operator(op, max_examples=5).calls) == ["cpu_ref", "numba_fast"]
    op.implement({0: lacks_a_tail}, impl_mode="high_performance")(op._definition.implementations[0].tiling)
    with pytest.raises(od.CheckError, match="impl_mode='high_performance'"):
        testing.check_operator(op)


def test_attributes_are_drawn_and_refused_calls_are_left_out():
    rms_norm = runpy.run_path(str(support.ROOT / "examples/custom_operator.py"))["rms_norm"]
    x = testing.arrays(testing.shapes(1, 3, min_size=1, max_elements=300))
    report = testing.check_operator(rms_norm, x, attrs={"epsilon": st.floats(1e-6, 1)}, max_examples=40)
    assert (report.reached, report.calls) == ({"cpu_ref": [0, 1]}, {"cpu_ref": 40})


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (
            lambda: testing.check_operator(doubling({0: right}), testing.arrays(dtype="f8")),
            "nothing was checked",
        ),
        (
            lambda: testing.check_operator(od.ops.conv2d, np.ones(1), np.ones(1)),
            "refused every drawn call.*Conv2D",
        ),
        (lambda: testing.check_operator(right), "give what @od.operator made"),
        (lambda: testing.check_operator(od.ops.relu, backends="cpu_ref"), "give a list"),
        (lambda: testing.shapes(3, 2), "smaller first"),
        (lambda: testing.shapes(4, min_size=10), "allow more elements"),
        (lambda: testing.dtypes("float32"), "letters"),
        (lambda: testing.tensors((2, 3)), "od.open"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(check, message):
    with pytest.raises(od.ArgumentError, match=message):
        check()


def test_an_in_place_operator_is_run_in_place():
    @od.kernel
    def clears_first(block: od.Block, x: od.In, y: od.Out) -> None:
        for i in block.range(y.size):
            y[i] = 0
            y[i] += 2 * x[i]

    op = od.operator(next(names), shape=lambda x: x, in_place=True)(lambda x: 2 * x)
    op.implement({0: clears_first})(lambda call: [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs))])
    with pytest.raises(od.CheckError, match="with input 0 as out="):
        testing.check_operator(op)


def test_zeros_do_not_pass_for_small_halves():
    @od.kernel
    def zeros(block: od.Block, y: od.Out) -> None:
        y[0] = 0

    op = od.operator(next(names), shape=lambda x: x)(lambda x: x)
    op.implement({0: zeros})(lambda call: [od.Tiling(block_dim=1, args=call.outputs)])
    with pytest.raises(od.CheckError, match="differs from the formula"):
        testing.check_operator(op, np.float16([1e-3]))


@pytest.mark.parametrize("kind", [IndexError, ValueError])
def test_a_formula_that_raises_is_shown_with_the_smallest_such_call(kind):
    @od.operator(next(names), shape=lambda x, n: x)
    def op(x, *, n: int):
        if n > 4:
            raise kind("too far")
        return x

    wanted = (
        rf"{op.op_type}\(int64\[2\], n=5\) .*formula raised {kind.__name__}: too far.*\n  input 0 = \[7, 8\]"
    )
    with pytest.raises(od.CheckError, match=wanted) as raised:
        testing.check_operator(op, np.array([7, 8]), attrs={"n": st.integers(0, 9)})
    assert isinstance(raised.value.__cause__, kind)
