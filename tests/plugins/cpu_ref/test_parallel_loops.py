"""The checker treats the iterations of `block.parallel` as it treats blocks, and knows every access."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
from opdock import lang
from support.findings import finding_of

READ, WRITE, ATOMIC = range(3)


@pytest.fixture
def dev():
    with od.open("cpu_ref") as device:
        yield device


@od.kernel
def scripted(block: od.Block, script: od.In, given: od.InOut, is_local: bool) -> None:
    local = block.local(4, np.int32)
    for i in block.parallel(range(4)):
        local[i] = 0
    for iteration in block.parallel(range(3)):
        memory = local if is_local else given
        for row in range(script.shape[0]):
            if script[row, 0] == iteration:
                kind, at = script[row, 1], script[row, 2]
                if kind == READ:
                    memory[at]
                elif kind == WRITE:
                    memory[at] = 1
                else:
                    memory.atomic_max(at, 2)
    for i in block.parallel(range(4)):  # a later loop comes after all of an earlier one
        local[3 - i] = given[3 - i]


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(0, 3)), max_size=5), st.booleans()
)
def test_a_race_between_iterations_is_found_if_and_only_if_there_is_one(dev, accesses, is_local):
    has_race = any(
        a[0] != b[0] and a[2] == b[2] and (a[1] != b[1] or a[1] == WRITE)
        for a, b in itertools.combinations(accesses, 2)
    )
    dev.launch(
        scripted, dev.tensor(np.reshape(accesses, (-1, 3)), np.int64), dev.zeros(4, np.int32), is_local
    )
    if has_race:
        assert "race between iterations" in finding_of(dev.synchronize)
    else:
        dev.synchronize()


def test_iterations_race_through_arguments_that_overlap(dev):
    @od.kernel
    def shift(block: od.Block, x: od.In, y: od.Out) -> None:
        for i in block.parallel(range(3)):
            y[i] = x[i + 1]

    dev.launch(shift, x := dev.zeros(4), x)
    assert "read-write race between iterations 0 and 1 of block.parallel on y[1]" in finding_of(
        dev.synchronize
    )


@pytest.mark.parametrize(
    ("body", "finding"),
    [
        ("y.scatter(0, lanes & 0, lanes)", "write-write race between blocks 0 and 1 on y[0]"),
        ("y.store(0, lanes, lanes == block.index)", None),
        ("y.store(0, lanes, lanes <= block.index)", "write-write race between blocks 0 and 1 on y[0]"),
        ("block.local(9, np.int32).gather_int(2, lanes & 1)", "read of uninitialised local[2]"),
        ("block.local(4, np.int8).splat_quad(0)", "read of uninitialised local[0]"),
        ("y.gather_int(0, lanes - 1, lanes > 0)", None),
        ("y.gather_int(0, lanes - 1)", "out-of-bounds vector read of y[-1], in lane 0"),
        ("y[0, 8]", "index 8 into axis 1 of y; its shape is [8, 8]"),
        ("y.atomic_min(0, 1); y.atomic_exchange(0, 2)", None),
        ("y.atomic_cas(0, 0, 1) if block.index else y[0]", "read-write race"),
        ("block.local(1, np.int32).atomic_max(0, 1)", "atomic_max to uninitialised local[0]"),
        ("lanes << 32", "a shift of an integer vector by 32"),
        ("lanes < 2**31 * block.count", "is compared with an integer vector"),
        ("lanes[block.width]", "out-of-bounds lane"),
        ("wide.load_int(0, 1)", "4294967296 is loaded from wide into an integer vector"),
        ("lang.dot_small(lanes, block.splat_int(-1), block.splat_int(0x7F7F))", "add up to 64770"),
        ("block.count ** (62 + block.index)", "2 ** 63 overflows int64"),
        ("3 ** wide[0]", "overflows int64"),
    ],
)
def test_integer_vectors_gathers_shapes_and_atomics_are_checked(dev, body, finding):
    names = {"od": od, "np": np, "lang": lang}
    exec(
        f"def kernel(block: od.Block, y: od.InOut, wide: od.In):\n lanes = block.lane_numbers()\n {body}",
        names,
    )
    dev.launch(od.kernel(names["kernel"]), dev.zeros((8, 8), np.int32), (2**32,), block_dim=2)
    if finding:
        assert finding in finding_of(dev.synchronize)
    else:
        dev.synchronize()


@od.kernel
def locked_sum(block: od.Block, lock: od.InOut, total: od.InOut, takes_the_lock: bool) -> None:
    while lock.atomic_cas(0, 0, 1) and takes_the_lock:
        pass
    total[0] += block.index
    lock.atomic_exchange(0, 0)


@pytest.mark.parametrize("takes_the_lock", [True, False])
def test_a_lock_of_compare_and_swap_orders_the_blocks_of_a_batch(dev, takes_the_lock):
    total, config = dev.tensor([0]), od.LaunchConfig(schedule_mode="batch")
    dev.launch(locked_sum, dev.tensor([0]), total, takes_the_lock, block_dim=4, config=config)
    assert total.item() == 6 if takes_the_lock else "race" in finding_of(total.item)
