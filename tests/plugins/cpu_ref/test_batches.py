"""Blocks that atomics order."""

import itertools

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import opdock as od
from support.findings import finding_of

BATCH = od.LaunchConfig(schedule_mode="batch")


@pytest.fixture
def dev():
    with od.open("cpu_ref") as device:
        yield device


@od.kernel
def rotate(block: od.Block, slots: od.Out, y: od.Out, arrived: od.InOut, needed: int) -> None:
    slots[block.index] = block.index
    arrived.atomic_add(0, 1)
    while needed and arrived.atomic_add(0, 0) < needed:
        pass
    y[block.index] = slots[(block.index + 1) % block.count]


@pytest.mark.parametrize(
    ("blocks", "needed", "finding"), [(4, 4, None), (4, 0, "race"), (4, 5, "never end"), (6, 6, "2 block")]
)
def test_in_a_batch_launch_a_barrier_of_atomics_orders_blocks(dev, blocks, needed, finding):
    slots, y = dev.tensor([0] * blocks), dev.empty(blocks, np.int64)
    for _ in range(2):  # every run takes the same turns, so a second shows that a finding leaves no trace
        dev.launch(rotate, slots, y, dev.tensor([0]), needed, block_dim=blocks, config=BATCH)
        assert finding in finding_of(y.numpy) if finding else y.numpy().tolist() == [1, 2, 3, 0]


@od.kernel
def trusts_its_ticket(block: od.Block, tickets: od.InOut, table: od.InOut, y: od.Out, writer: int) -> None:
    if block.index == writer:
        for i in range(table.size):
            table[i] = 2
    ticket = tickets.atomic_add(0, 1)
    y[ticket] = table[table.size - 1]


@pytest.mark.parametrize(("blocks", "writer"), [(2, 0), (2, 1), (3, 1), (9, 0), (9, 8)])
@pytest.mark.parametrize("size", [1, 3000])
def test_a_ticket_is_no_wait(dev, blocks, writer, size):
    for _ in range(3):
        tensors = dev.tensor([0]), dev.tensor([0] * size), dev.empty(blocks, np.int64)
        dev.launch(trusts_its_ticket, *tensors, writer, block_dim=blocks, config=BATCH)
        assert "read-write race" in finding_of(dev.synchronize)


@od.kernel
def counts_under_a_ticket_lock(block: od.Block, lock: od.InOut, total: od.InOut) -> None:
    ticket = lock.atomic_add(0, 1)
    while lock.atomic_add(1, 0) != ticket:
        pass
    total[0] += 1
    print("counted")
    lock.atomic_add(1, 1)


@od.kernel
def counts_under_a_spin_lock(block: od.Block, lock: od.InOut, total: od.InOut) -> None:
    while lock.atomic_add(0, 1):
        lock.atomic_add(0, -1)
    for _ in range(2):
        lock.atomic_add(1, 0) + 1  # looks like a wait, so others run while it holds the lock
    total[0] += 1
    print("counted")
    lock.atomic_add(0, -1)


@pytest.mark.parametrize("kernel", [counts_under_a_ticket_lock, counts_under_a_spin_lock])
def test_locks_order_blocks_and_the_other_schedules_leave_no_trace(dev, kernel, capsys):
    dev.launch(kernel, dev.tensor([0, 0]), total := dev.tensor([0]), block_dim=9, config=BATCH)
    assert total.numpy().tolist() == [9]
    assert capsys.readouterr().out == "counted\n" * 9


def barrier(block, arrived, number):
    arrived.atomic_add(0, 1)
    while arrived.atomic_add(0, 0) < number * block.count:
        pass


@od.kernel
def between_two_barriers(block: od.Block, counter: od.InOut, y: od.InOut) -> None:
    barrier(block, counter, 1)
    y[0] += 1
    barrier(block, counter, 2)


@od.kernel
def in_a_work_queue(block: od.Block, counter: od.InOut, y: od.InOut) -> None:
    while counter.atomic_add(0, 1) < 10:
        y[0] += 1


@od.kernel
def under_test_then_set(block: od.Block, counter: od.InOut, y: od.InOut) -> None:
    while counter.atomic_add(0, 0):
        pass
    counter.atomic_add(0, 1)
    y[0] += 1
    counter.atomic_add(0, -1)


@od.kernel
def never_unlocks(block: od.Block, counter: od.InOut, y: od.InOut) -> None:
    while counter.atomic_add(0, 1):
        counter.atomic_add(0, -1)


@od.kernel
def polls_by_reading(block: od.Block, counter: od.InOut, y: od.InOut) -> None:
    counter.atomic_add(0, 1)
    while counter[0] < block.count:
        pass


@pytest.mark.parametrize("blocks", [2, 4])
@pytest.mark.parametrize(
    ("kernel", "finding"),
    [
        (between_two_barriers, "race between blocks"),
        (in_a_work_queue, "race between blocks"),
        (under_test_then_set, "race between blocks"),
        (never_unlocks, "can never end"),
        (polls_by_reading, "poll with atomic_add"),
    ],
)
def test_faults_that_one_schedule_would_hide(dev, kernel, finding, blocks):
    dev.launch(kernel, dev.tensor([0]), dev.tensor([0]), block_dim=blocks, config=BATCH)
    assert finding in finding_of(dev.synchronize)


READ, WRITE, ADD, SIGNAL, WAIT = range(5)


@od.kernel
def obey(block: od.Block, script: od.In, flags: od.InOut, data: od.InOut) -> None:
    """The script is rows of (block, action, index). A signal sets the flag of its own row."""
    for row in range(0, script.size, 3):
        action, index = script[row + 1], script[row + 2]
        if script[row] != block.index:
            continue
        if action == READ:
            data[index]
        elif action == WRITE:
            data[index] = 1
        elif action == ADD:
            data.atomic_add(index, 1)
        elif action == SIGNAL:
            flags.atomic_add(row // 3, 1)
        else:
            while not flags.atomic_add(index, 0):
                pass


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(0, 1), st.integers(0, 7)), max_size=7
    )
)
def test_races_agree_with_the_order_that_flags_give(dev, steps):
    """Each access is followed by a signal, and may first wait for one of the last few."""
    rows, before, latest = [], [], [set(), set(), set()]
    for number, (block, action, index, back) in enumerate(steps):
        if (awaited := number - 1 - back // 5) >= 0 and back < 7:
            rows.append((block, WAIT, [i for i, row in enumerate(rows) if row[1] == SIGNAL][awaited]))
            latest[block] |= before[awaited] | {awaited}
        before.append(set(latest[block]))
        latest[block].add(number)
        rows += [(block, action, index), (block, SIGNAL, 0)]
    is_racy = any(
        one[2] == other[2] and (one[1] != other[1] or one[1] == WRITE) and i not in before[j]
        for (i, one), (j, other) in itertools.combinations(enumerate(steps), 2)
    )
    event(f"racy: {is_racy}")
    tensors = [dev.tensor(np.array(values, np.int64)) for values in (rows, [0] * len(rows), [0, 0])]
    dev.launch(obey, *tensors, block_dim=3, config=BATCH)
    if is_racy:
        assert "race between blocks" in finding_of(dev.synchronize)
    else:
        dev.synchronize()
