"""A forgotten `stream=` is an error on every backend, and work that is ordered never is."""

import contextlib
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
import support
from support import kernels


@contextlib.contextmanager
def held_back(*streams):
    """Inside, nothing that is queued on these streams can start."""
    release = threading.Event()
    for stream in streams:
        stream.call(release.wait, 60)
    try:
        yield
    finally:
        release.set()


WRITERS = {
    "operator": lambda x, y, stream: od.ops.neg(x, out=y, stream=stream),
    "copy": lambda x, y, stream: stream.copy(y, x),
    "kernel": lambda x, y, stream: x.device.launch(kernels.scale, x, y, -1.0, stream=stream),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_reading_what_another_stream_has_yet_to_write_is_refused(dev, write):
    x, y, z = (dev.tensor(np.float32([number])) for number in (1, 2, 3))
    side = dev.stream()
    for _ in range(3):  # so that the call takes the short way of a repeat
        od.ops.neg(y, out=z)
    dev.synchronize()
    with pytest.raises(od.CheckError, match="race"):  # noqa: PT012
        with held_back(side):
            write(x, y, side)
            od.ops.neg(y, out=z)
        z.numpy()
    dev.synchronize()
    assert od.ops.neg(x, out=z).numpy() == -1


def test_the_error_names_both_sides_and_queues_nothing():
    with od.open("numba_fast") as dev:
        x, y, side = dev.tensor(np.float32([1])), dev.tensor(np.float32([2])), dev.stream()
        with held_back(side):
            site = support.next_line()
            side.copy(y, x)
            with pytest.raises(od.CheckError, match=f"(?s)memset on the default.*copy on stream 1.*{site}"):
                dev.default_stream.memset(x, 0)
        assert (x.numpy(), y.numpy()) == (1, 1)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_reading_what_is_only_captured_is_refused_and_spoils_the_capture(dev, write):
    x, y, side = dev.tensor(np.float32([1])), dev.tensor(np.float32([2])), dev.stream()
    with pytest.raises(od.ArgumentError, match="capture is invalid"), side.capture():  # noqa: PT012
        write(x, y, side)
        assert od.ops.neg(x).numpy() == -1
        with pytest.raises(od.CheckError, match="only captured"):
            od.ops.neg(y)
    assert od.ops.neg(y).numpy() == -2


MAKERS = {
    "call": lambda x, stream: od.ops.neg(x, stream=stream),
    "plan": lambda x, stream: od.ops.neg.plan(x).run(stream=stream),
    "plan on new inputs": lambda x, stream: od.ops.neg.plan(x).run(x, stream=stream),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_captured_operators_new_output_can_be_read_only_once_the_graph_has_run(dev, make):
    x, side = dev.tensor(np.float32([1])), dev.stream()
    with side.capture() as graph:
        y = make(x, side)
    for read in (y.numpy, lambda: od.ops.neg(y)):
        with pytest.raises(od.CheckError, match="only captured"):
            read()
    graph.run(stream=side)
    assert y.numpy() == -1


def test_a_plans_earlier_result_can_be_read_after_it_is_captured(dev):
    plan, side = od.ops.neg.plan(dev.tensor(np.float32([1]))), dev.stream()
    y = plan.run()
    dev.synchronize()
    with side.capture():
        plan.run(stream=side)
    assert y.numpy() == -1


def test_the_new_output_of_a_capture_that_failed_cannot_be_read(dev):
    x, side = dev.tensor(np.float32([1])), dev.stream()
    with contextlib.suppress(KeyError), side.capture():
        y = od.ops.neg(x, stream=side)
        raise KeyError
    with pytest.raises(od.CheckError, match="only captured"):
        y.numpy()


@pytest.mark.parametrize("is_direct", [True, False])
def test_a_graphs_consumer_may_be_queued_first_behind_a_notify(dev, is_direct):
    x, ready = dev.tensor(np.float32([1])), od.Notify()
    producer, waiter, follower = (dev.stream() for _ in range(3))
    with producer.capture() as graph:
        y = od.ops.neg(x, stream=producer)
    waiter.wait(ready)
    follower.wait(waiter.record())
    z = od.ops.add(y, y, stream=waiter if is_direct else follower)
    graph.run(stream=producer)
    producer.signal(ready)
    assert z.numpy() == -2


def test_a_notify_orders_work_though_its_signal_is_queued_later(dev):
    x, y, side, ready = dev.tensor([1]), dev.tensor([2]), dev.stream(), od.Notify()
    side.wait(ready)
    with held_back(dev.default_stream):
        dev.default_stream.copy(y, x)
        side.copy(x, y)
        dev.default_stream.signal(ready)
    assert x.numpy() == 1


def test_a_stream_may_wait_for_its_own_event(dev):
    x, y, first, second = dev.tensor([1]), dev.tensor([2]), dev.stream(), dev.stream()
    with held_back(first):
        first.copy(y, x)
        second.wait(first.record())
        for _ in range(3):
            second.wait(second.record())
            second.copy(x, y)
    assert x.numpy() == 1


def test_a_wait_that_a_failure_skips_makes_no_race(dev):
    x, y, first, second, third = dev.tensor([1]), dev.tensor([2]), *(dev.stream() for _ in range(3))
    second.call(int, "not a number")
    while not second.query():
        time.sleep(0.001)
    with held_back(first, third):
        first.copy(y, x)
        second.wait(first.record())
        second.copy(dev.tensor([0]), y)
        third.wait(second.record())
        third.copy(dev.tensor([0]), y)
    with pytest.raises(od.LaunchError, match="not a number"):
        dev.synchronize()


def test_kernels_on_two_streams_may_share_a_tensor(real):
    seen, side = real.tensor([0, 0]), real.stream()
    with held_back(side):
        real.launch(kernels.describe_block, seen, stream=side)
        real.launch(kernels.describe_block, seen, config=od.LaunchConfig(block_offset=1))
    assert seen.numpy().tolist() == [1, 2]


@pytest.fixture(scope="module")
def fast():
    with od.open("numba_fast") as device:
        yield device


ACTION = st.sampled_from(["copy", "copy", "wait for an event", "wait for a notify"])
STREAM, ROW = st.integers(0, 2), st.integers(0, 3)


@given(st.lists(st.tuples(ACTION, STREAM, ROW, ROW), min_size=4, max_size=14))
def test_exactly_the_unordered_conflicts_are_refused(fast, program):
    """The oracle keeps, for each stream, the set of all the copies that come before its next work."""
    values = list(range(4))
    rows, streams = fast.tensor(values), [fast.stream() for _ in range(3)]
    copies, before = [], [set() for _ in streams]
    with held_back(*streams):
        for action, lane, source, target in program:
            if action == "wait for an event":
                streams[lane].wait(streams[source % 3].record())
            elif action == "wait for a notify":
                streams[source % 3].signal(notify := od.Notify())
                streams[lane].wait(notify)
            if action != "copy":
                before[lane] |= before[source % 3]
                continue
            races = any(
                number not in before[lane] and (written in (source, target) or read == target)
                for number, (read, written) in enumerate(copies)
            )
            with pytest.raises(od.CheckError) if races else contextlib.nullcontext():
                streams[lane].copy(rows[target], rows[source])
                before[lane].add(len(copies))
                copies.append((source, target))
                values[target] = values[source]
    assert rows.numpy().tolist() == values
    fast.synchronize()


SLICE = st.tuples(st.integers(0, 99), st.integers(1, 40)).map(lambda pair: range(pair[0], sum(pair)))


@given(st.lists(SLICE, min_size=1, max_size=30), st.lists(SLICE, min_size=1, max_size=8))
def test_exactly_the_slices_that_overlap_are_refused(fast, earlier, later):
    memory, first, second = fast.empty(140, np.uint8), fast.stream(), fast.stream()
    with held_back(first):
        for part in earlier:
            first.memset(memory[part.start : part.stop], 1)
        for part in later:
            overlaps = any(set(part) & set(other) for other in earlier)
            with pytest.raises(od.CheckError) if overlaps else contextlib.nullcontext():
                second.memset(memory[part.start : part.stop], 2)
    fast.synchronize()
