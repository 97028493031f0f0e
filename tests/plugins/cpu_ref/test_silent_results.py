"""Launches that run to their end on a device, and give a wrong result there without a word."""

import functools
import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import opdock as od
from opdock import lang
from support.findings import finding_of


@pytest.fixture(scope="module")
def checked():
    with od.open("cpu_ref") as device:
        yield device


READ, WRITE, ATOMIC = range(3)


@od.kernel
def obey(block: od.Block, script: od.In, x: od.In, y: od.InOut) -> None:
    """The script is pairs of a kind and an index. Reads go through x, and the rest through y."""
    for row in range(0, script.size, 2):
        if script[row] == READ:
            x[script[row + 1]]
        elif script[row] == WRITE:
            y[script[row + 1]] = 1
        else:
            y.atomic_add(script[row + 1], 1)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=5), st.integers(0, 3))
def test_an_input_is_not_read_where_the_launch_has_written(checked, script, offset):
    written, overwritten = set(), []
    for kind, index in script:
        if kind != READ:
            written.add(offset + index)
        elif index in written:
            overwritten.append(index)
    memory = checked.tensor([0] * 6)
    checked.launch(obey, sum(script, ()), memory, memory[offset:])
    if overwritten:
        first = overwritten[0]
        wanted = f"read of x[{first}], which this launch has overwritten as y[{first - offset}]"
        assert wanted in finding_of(checked.synchronize)
    else:
        checked.synchronize()


@od.kernel
def double(block: od.Block, x: od.In, y: od.Out, overlap: int) -> None:
    for i in range(0, x.size, block.width - overlap):
        y.store(i, 2 * x.load(i, x.size - i), x.size - i)


def test_vectors_may_work_in_place_unless_they_overlap(checked):
    x = checked.tensor(np.arange(40, dtype=np.float32))
    checked.launch(double, x, x, 0)
    assert x.numpy().tolist() == list(range(0, 80, 2))
    checked.launch(double, x, x, 1)
    assert f"read of x[{checked.info.vector_width - 1}], which" in finding_of(checked.synchronize)


@od.kernel
def read_after_a_barrier(block: od.Block, x: od.In, y: od.Out, arrived: od.InOut) -> None:
    y[block.index] = 7
    arrived.atomic_add(0, 1)
    while arrived.atomic_add(0, 0) < block.count:
        pass
    x[1 - block.index]


def test_a_barrier_does_not_make_an_overwritten_input_right(checked):
    x, config = checked.tensor([1, 2]), od.LaunchConfig(schedule_mode="batch")
    checked.launch(read_after_a_barrier, x, x, checked.tensor([0]), block_dim=2, config=config)
    assert "this launch has overwritten" in finding_of(checked.synchronize)


@od.kernel
def add_atomically(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in range(x.size):
        y.atomic_add(0, x[i])


@od.kernel
def add_plainly(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in range(x.size):
        y[0] += x[i]


@od.kernel
def add_vectors(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in range(x.size):
        y.store(0, y.load(0, 1) + x[i], 1)


@pytest.mark.parametrize("kernel", [add_atomically, add_plainly, add_vectors], ids=repr)
def test_an_accumulator_that_nothing_clears_is_found_when_it_holds_an_old_total(checked, kernel):
    x, y = checked.tensor(np.float32([1, 2])), checked.tensor(np.float32([0]))
    checked.launch(kernel, x, y)
    assert y.numpy() == [3]
    checked.launch(kernel, x, y)
    assert "y[0], which is declared od.Out and still holds 3.0" in finding_of(checked.synchronize)


@od.kernel
def start_from_five(block: od.Block, y: od.Out) -> None:
    y[0] = 5


def test_an_operators_launches_may_build_on_each_other(checked):
    op = od.operator("FivePlusTwice", shape=lambda x: x)(lambda x: 5 + 2 * x)

    @op.implement({0: start_from_five, 1: add_atomically})
    def tile(call):
        add = od.Tiling(key=1, block_dim=1, args=(*call.inputs, *call.outputs))
        return [od.Tiling(key=0, block_dim=1, args=tuple(call.outputs)), add, add]

    assert op(checked.tensor([2])).numpy() == [9]


@functools.cache
def on_uint64(expression):
    names = {"od": od, "math": math, "lang": lang}
    header = "def kernel(block: od.Block, x: od.In, y: od.Out):\n"
    exec(f"{header}    a, b = x[0], x[1]\n    y[0] = {expression}", names)
    return od.kernel(names["kernel"])


UINT64S = st.integers(0, 2**64 - 1) | st.sampled_from([0, 1, 2**63 - 1, 2**63, 2**63 + 1, 2**64 - 1])
AS_NUMBERS = [
    *("a", "float(a)", "a * 0.5", "a / 4", "math.sqrt(a)", "a > 0", "a < b", "0 >= a", "a <= 2.5", "abs(a)"),
    *("max(a, 0)", "min(a, b)", "a // 3", "a % 10", "a >> 1", "a - b", "-a", "(a | 1) > 5", "int(a)"),
]
ON_BITS = [
    *("a", "int(a)", "a == b", "a != 0", "bool(a)", "a & b", "a | 1", "a ^ b", "~a", "a & 255", "a % 256"),
    *("(a >> 33) & 0x7FFFFFFF", "lang.wrapping_mul(a, b)", "lang.wrapping_add(a ^ b, 1)"),
]


@given(UINT64S, UINT64S)
@example(2**63, 0)
@example(2**64 - 1, 2**63)
def test_a_large_uint64_gives_its_true_value_or_a_finding(checked, a, b):
    x = checked.tensor(np.uint64([a, b]))
    for expression in AS_NUMBERS:
        checked.launch(on_uint64(expression), x, y := checked.empty(1, np.float64))
        try:
            got = y.numpy().item()
        except od.CheckError:
            assert max(a, b) > 2**53, expression
        else:
            assert got == float(eval(expression)), expression


@given(UINT64S, UINT64S)
@example(2**63, 0)
def test_the_bits_of_a_large_uint64_can_be_moved_and_combined(checked, a, b):
    x = checked.tensor(np.uint64([a, b]))
    for expression in ON_BITS:
        checked.launch(on_uint64(expression), x, y := checked.empty(1, np.uint64))
        assert y.numpy().item() == eval(expression) % 2**64, expression


@pytest.mark.parametrize(
    "expression", ["a >> 1", "a // 2", "x[a]", "lang.wrapping_add(a >> 1, 0)", "a >= b", "int(a + 0.5)"]
)
def test_the_finding_shows_both_values(checked, expression):
    checked.launch(on_uint64(expression), checked.tensor(np.uint64([2**63, 0])), checked.empty(1, np.uint64))
    assert "comes from a uint64 of 2**63 or more" in finding_of(checked.synchronize)


def test_the_finding_of_a_shifted_uint64_gives_a_mask_that_works(checked):
    x, y = checked.tensor(np.uint64([2**64 - 1, 0])), checked.empty(1, np.uint64)
    checked.launch(on_uint64("(a >> 32) & 0xFFFFFFFF"), x, y)
    assert y.numpy() == [2**32 - 1]
    checked.launch(on_uint64("a >> 32"), x, y)
    assert "(value >> 32) & 0xFFFFFFFF" in finding_of(checked.synchronize)


@pytest.mark.parametrize(
    "expression", ["a if a >= 0 else a + 18446744073709551616.0", "-float(lang.wrapping_add(a, 0))"]
)
def test_a_kernel_may_take_a_uint64_as_signed_on_purpose(checked, expression):
    checked.launch(on_uint64(expression), checked.tensor(np.uint64([2**63, 0])), y := checked.empty(1))
    assert y.numpy() == [2.0**63]
