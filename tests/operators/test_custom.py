import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import opdock as od
from support import kernels

names = (f"Custom{number}" for number in itertools.count())


def same(x, **attrs):
    return x


@pytest.fixture
def scale():
    @od.operator(next(names), shape=same)
    def scale(x, *, factor: float = 2.0):
        return x * factor

    return scale


def tiling_by(factor, calls=None, key=0):
    def tile(call):
        if calls is not None:
            calls.append(call.inputs[0].shape)
        return [od.Tiling(key=key, block_dim=2, args=(*call.inputs, *call.outputs, factor))]

    return tile


def test_a_formula_alone_runs_everywhere(dev):
    @od.operator(next(names), shape=lambda x, shift: [x, od.TensorSpec((), np.int64)])
    def shift_and_count(x, shift=None):
        return x if shift is None else x + shift, x.size

    x = dev.tensor([1, 2])
    assert [t.numpy().tolist() for t in shift_and_count(x)] == [[1, 2], 2]
    assert [t.numpy().tolist() for t in shift_and_count(x, shift=x)] == [[2, 4], 2]


def test_selection_goes_by_dtype_and_mode_and_prefers_the_newest(dev, scale):
    def result(dtype, **options):
        return scale(dev.tensor([1], dtype), **options).numpy()

    assert result(np.float32) == 2
    scale.implement({0: kernels.scale}, dtypes=[np.float32])(tiling_by(10.0))
    scale.implement({0: kernels.scale}, impl_mode="high_performance", dtypes=["f4", "f2"])(tiling_by(20.0))
    assert (result(np.float32), result(np.float16), result(np.float64)) == (10, 20, 2)
    assert (
        result(np.float32, impl_mode="high_performance"),
        result(np.float32, impl_mode=od.OpImplMode.KEEP_FP16),
    ) == (20, 10)
    scale.implement({2**64 - 1: kernels.scale})(tiling_by(30.0, key=2**64 - 1))
    assert result(np.float32) == 30
    with pytest.raises(od.ArgumentError, match=r"'fastest'.*high_precision"):
        result(np.float32, impl_mode="fastest")


def test_a_repeated_call_is_tiled_once_and_the_cache_is_bounded_in_bytes(dev, scale):
    tiled = []

    @od.kernel
    def first(block: od.Block, table: od.In, y: od.Out) -> None:
        y[0] = table[0]

    @scale.implement({0: first})
    def with_large_table(call):
        tiled.append(call.outputs[0].size)
        return [od.Tiling(block_dim=1, args=((0,) * 2**16, call.outputs[0]))]

    # Each table has half a MiB. The first call is used all along, and the second only at first.
    for size in range(2, 80):
        scale.plan(dev.empty(1))
        scale.plan(dev.empty(size))
    scale.plan(dev.empty(79))
    scale.plan(dev.empty(2))
    assert tiled == [*range(1, 80), 2]


def test_the_cache_tells_zero_from_minus_zero(dev, scale):
    x = dev.tensor([1.0])
    assert [np.signbit(scale(x, factor=factor).numpy()[0]) for factor in (0.0, -0.0)] == [False, True]


def test_a_cached_call_sees_that_its_kernel_changed(dev, scale):
    bonus = 1

    @od.kernel
    def write(block: od.Block, x: od.In, y: od.Out, unused: float) -> None:
        for i in block.range(y.size):
            y[i] = bonus

    scale.implement({0: write})(tiling_by(0.0))
    first = scale(dev.tensor([0.0]))
    bonus = 2
    assert (first.numpy(), scale(dev.tensor([0.0])).numpy()) == (1, 2)


@pytest.mark.parametrize(
    ("tile", "message"),
    [
        (tiling_by(1.0, key=5), r"key 5; it has kernels for \[0\]"),
        (lambda call: None, "return a list"),
        (lambda call: [], "output 0 to no kernel"),
        (lambda call: call.workspace(2.5, np.float32), r"float32\[2.5\] is impossible"),
        (lambda call: call.attrs["absent"], "KeyError"),
        (lambda call: [od.Tiling(block_dim=1, args=call.inputs[0])], "no tuple"),
        (lambda call: [od.Tiling(block_dim=1, args=(*call.outputs, *call.inputs, 1.0))], "write an input"),
        (lambda call: [od.Tiling(block_dim=1, args=call.inputs)], "got 1 arguments"),
    ],
)
def test_a_bad_tiling_is_refused_when_planning(dev, scale, tile, message):
    scale.implement({0: kernels.scale})(tile)
    with pytest.raises(od.ArgumentError, match=message):
        scale.plan(dev.empty(2))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x[:1], r"gave float64\[1\], but its shape rule gave float64\[2\]"),
        (lambda x: x.__iadd__(1), "read-only"),
    ],
)
def test_a_bad_formula_fails_and_spares_its_input(dev, formula, message):
    x = dev.tensor([1.0, 2.0])
    with pytest.raises(od.Error, match=message):
        od.operator(next(names), shape=same)(formula)(x).numpy()
    assert x.numpy().tolist() == [1, 2]


def test_a_built_in_op_type_cannot_be_defined_again():
    with pytest.raises(od.ArgumentError, match="'Relu' is already defined"):
        od.operator("Relu", shape=same)(lambda x: x)


def test_a_shape_rule_that_cannot_be_called_and_dtypes_that_are_no_list(scale):
    with pytest.raises(od.ArgumentError, match=r"shape rule .* raised TypeError"):
        od.operator(next(names), shape=lambda: None)(lambda x: x).formula([1])
    with pytest.raises(od.ArgumentError, match="give a list"):
        scale.implement({0: kernels.scale}, dtypes=np.float32)


def test_a_call_sees_its_own_attributes_exactly(dev):
    @od.operator(next(names), shape=same)
    def weigh(x, *, by):
        return x * getattr(by, "table", by)

    x, table = dev.tensor([1.0]), np.array([2.0])
    first = weigh(x, by=table)
    table[:] = 9
    assert (first.numpy(), weigh(x, by=np.array([2.0])).numpy()) == (2, 2)
    for value in (1.0, 1.0 + 1e-12):
        assert weigh(x, by=SimpleNamespace(table=np.array([value]))).numpy() == value
    with pytest.raises(od.ArgumentError, match="pass tensors as inputs"):
        weigh(x, by=x)


def test_outputs_in_place_do_not_overwrite_each_others_sources(dev):
    swap = od.operator(next(names), shape=lambda a, b: [b, a], in_place=True)(lambda a, b: (b, a))
    a, b = dev.tensor([1]), dev.tensor([2])
    swap(a, b, out=(a, b))
    assert (a.numpy(), b.numpy()) == (2, 1)
