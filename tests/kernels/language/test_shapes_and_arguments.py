"""Shapes, defaults, keywords and bools reach a kernel by every road that launches one."""

import math
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od


@od.kernel
def transposed_power(block: od.Block, x: od.In, y: od.Out, power: float = 2.0, *, flip: bool = False) -> None:
    for n in block.parallel(block.range(x.size)):
        i, j = divmod(n, x.shape[1])
        y[j, x.shape[0] - 1 - i if flip else i] = x[i, j] ** power


@od.kernel
def describe(block: od.Block, x: od.In, y: od.Out) -> None:
    y[0], at = x.ndim, 1
    for axis in reversed(range(len(x.shape))):
        y[at], at = x.shape[axis - x.ndim], at + 1


@given(st.integers(0, 5), st.integers(0, 5), st.sampled_from([2, 3.0, 0.5, -1.0]), st.booleans())
def test_a_kernel_indexes_by_shape_and_takes_defaults_and_keywords(real, rows, columns, power, flip):
    x, y = (
        np.arange(rows * columns, dtype=np.float64).reshape(rows, columns) - 3,
        real.empty((columns, rows), "f8"),
    )
    real.launch(transposed_power, real.tensor(x), y, block_dim=3)
    np.testing.assert_array_equal(y.numpy(), x.T**2)
    real.launch(transposed_power, real.tensor(x), flip=flip, power=power, y=y, block_dim=2)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y.numpy(), (x[::-1] if flip else x).T ** float(power), rtol=1e-15)


@given(st.lists(st.integers(0, 3), max_size=6))
def test_one_kernel_serves_every_number_of_axes(real, shape):
    real.launch(describe, real.zeros(shape), y := real.empty(len(shape) + 1, np.int64))
    assert y.numpy().tolist() == [len(shape), *shape[::-1]]


def test_tiling_data_has_one_axis(real):
    real.launch(describe, (7, 8, 9), y := real.empty(2, np.int64))
    assert y.numpy().tolist() == [1, 3]


def test_a_wrong_number_of_indices_fails_the_launch(real):
    real.launch(transposed_power, real.ones((2, 3)), real.empty(6))
    with pytest.raises(od.LaunchError, match="a buffer with 1 axes got 2 indices"):
        real.synchronize()


@pytest.mark.parametrize(
    ("extra", "keywords", "message"),
    [
        ((), {"pwer": 2.0}, "pwer, which it does not have; it takes x, y, power, flip$"),
        ((2.0,), {"power": 2.0}, "power, twice"),
        ((2.0, True, 1), {}, "got 5 arguments; it takes 4"),
        ((2.0, True, (2, 2), (2, 2)), {}, "got 6 arguments; it takes 4"),
        ((), {"flip": 1}, "flip .* is 1; .* give True or False"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(real, extra, keywords, message):
    with pytest.raises(od.ArgumentError, match=message):
        real.launch(transposed_power, real.ones((2, 2)), real.empty((2, 2)), *extra, **keywords)


def test_a_kernel_that_is_declared_flat_may_not_read_a_shape(real):
    @od.kernel(flat=True)
    def corner(block: od.Block, y: od.Out) -> None:
        y[0, 0] = 1

    with pytest.raises(od.CompileError, match="leave out flat=True"):
        real.launch(corner, real.empty((1, 1)))


def test_a_kernel_that_reads_no_shape_is_given_none():
    @od.kernel
    def only_registers(block: od.Block, y: od.Out) -> None:
        y[0] = od.lang.sum_lanes(block.registers(1, 1)[0, 0])

    assert [name for name, _ in only_registers.code().parameters] == ["y"]
    assert [name for name, _ in describe.code().parameters] == ["x", "y", "x.shape", "y.shape"]


@od.kernel
def flat_tail(block: od.Block, x: od.In, y: od.InOut) -> None:
    y[y.size - 1] = -x[0]


@od.kernel
def first_column(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in range(x.shape[0]):
        y[i] = x[i, 0]


@od.kernel
def shaped_tail(block: od.Block, x: od.In, y: od.InOut) -> None:
    y[0] = x.shape[1]


@od.kernel
def flat_body(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in range(y.size):
        y[i] = x[i]


@pytest.mark.parametrize("is_static", [False, True])
def test_a_body_and_its_tail_need_not_both_read_shapes(real, is_static):
    @od.kernel
    def body(block: od.Block, x: od.In, y: od.InOut) -> None:
        first_column(block, x, y)

    @od.kernel
    def flat(block: od.Block, x: od.In, y: od.InOut) -> None:
        flat_body(block, y=y, x=x)

    for kernels, wanted in [({0: body, 1: flat_tail}, [1, 3, -1]), ({0: flat, 1: shaped_tail}, [2, 2, 3])]:

        @od.operator("FirstColumn", shape=lambda x: od.TensorSpec(x.shape[:1], x.dtype))
        def operator(x):
            return x[:, 0]

        operator.implement(kernels)(
            lambda call: [
                od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs), tail_key=1, static=is_static)
            ]
        )
        assert operator(real.tensor([[1, 2], [3, 4], [5, 6]])).numpy().tolist() == wanted


class Window(NamedTuple):
    start: int
    length: int = 2


EDGE = Window(length=3, start=1)


def total_of(x, window):
    start, _ = window
    total = 0
    for i in range(start, window.start + window.length):
        total += x[i]
    return Window(total)


def test_named_tuples_are_constants_arguments_and_results(real):
    @od.kernel
    def sums(block: od.Block, x: od.In, y: od.Out, n: int) -> None:
        chosen = EDGE if n else Window(0)
        y[0], y[1], y[2] = total_of(x, chosen).start, total_of(x, Window(n, length=1))[0], chosen.length

    y = real.empty(3, np.int64)
    for n, wanted in [(0, [11, 1, 2]), (2, [1110, 100, 3])]:
        real.launch(sums, (1, 10, 100, 1000), y, n)
        assert y.numpy().tolist() == wanted


@od.kernel
def python_numbers(block: od.Block, y: od.Out, a: float, b: float) -> None:
    y[0], y[1] = divmod(a, b)
    y[2] = math.log2(abs(a) + 1)


@given(st.floats(), st.floats().filter(bool))
def test_floor_division_of_floats_has_pythons_bits(real, a, b):
    real.launch(python_numbers, y := real.empty(3, np.float64), a, b)
    assert [*map(repr, y.numpy().tolist())] == [*map(repr, (*divmod(a, b), math.log2(abs(a) + 1)))]


def test_an_integer_in_a_variable_that_holds_floats_too_stays_an_integer(real):
    @od.kernel
    def mixed(block: od.Block, x: od.In, y: od.Out, whole: od.Out) -> None:
        y[0] = -max(0, x[0])
        whole[0] = int((2**53 + 1 if x[0] < 0 else x[0]) + 2)

    real.launch(mixed, real.tensor([-1.0]), y := real.empty(1), whole := real.empty(1, np.int64))
    assert (np.signbit(y.item()), whole.item()) == (False, 2**53 + 3)


CORNER = (1, 2)


def element(x, at):
    return x[at]


def corner():
    return 1, 2


@pytest.mark.parametrize(
    "body",
    [
        "at = (1, y.size + 1); y[0] = x[at]",
        "y[0] = x[CORNER]",
        "a, b = (0, 1), (1, 2); y[0] = x[b]",
        "y[0] = x[(1,) * 2] + 1",
        "y[0] = x[divmod(5, 3)]",
        "y[0] = x[Window(1)]",
        "y[0] = element(x, corner())",
        "y[0] = element(at=CORNER, x=x)",
        "y[0] = od.lang.sum_lanes(x.load(CORNER, 1) + x.load((1, 11), 0))",
    ],
)
def test_a_tuple_is_an_index_wherever_it_was_made(real, body):
    names = dict(globals())
    exec(f"def kernel(block: od.Block, x: od.In, y: od.Out): {body}", names)
    real.launch(od.kernel(names["kernel"]), real.tensor([[1, 2, 3], [4, 5, 6]], "f4"), y := real.empty(1))
    assert y.item() == 6
