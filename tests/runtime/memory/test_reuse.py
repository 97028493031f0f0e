"""Memory that only one stream's queued work holds serves that stream's later outputs, and nothing else."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock as od
import support
from support import kernels

VALUES = np.arange(1, 257, dtype=np.int64)
LARGE = np.ones(2**13, np.int64)
"""Its 64 KiB are the least for which an allocation waits."""


@contextlib.contextmanager
def held(*streams):
    """Inside, nothing that is queued on these streams can start."""
    opener, gates = streams[0].device.stream(), [od.Notify() for _ in streams]
    for stream, gate in zip(streams, gates, strict=True):
        stream.wait(gate)
    try:
        yield
    finally:
        for gate in gates:
            opener.signal(gate)


def doubled(x, stream=None):
    return od.ops.add(x, x, stream=stream)


def peak_in_tensors(dev, values):
    return dev.memory_stats().peak_allocated / values.nbytes


# What is reused


@pytest.mark.parametrize("spelling", ["call", "syntax", "plan", "view"])
def test_a_chain_that_has_yet_to_start_needs_two_outputs(dev, spelling):
    first = x = dev.tensor(VALUES)
    plan = od.ops.add.plan(x, x) if spelling == "plan" else None
    step = {
        "call": doubled,
        "syntax": lambda x: x + x,
        "plan": lambda x: plan.run(x, x),
        "view": lambda x: doubled(x.reshape(16, 16)).reshape(-1),
    }[spelling]
    before = dev.memory_stats().allocated
    with held(dev.default_stream):
        for _ in range(20):
            x = step(x)
        assert dev.memory_stats().allocated - before == 2 * VALUES.nbytes
    np.testing.assert_array_equal([first.numpy(), x.numpy()], [VALUES, VALUES << 20])


def test_a_chain_behind_a_running_kernel_needs_two_outputs():
    """Unlike a notify, a kernel leaves the chain in the backend's own queue."""
    with od.open("numba_fast") as dev:
        first = x = dev.tensor(LARGE)
        with support.blocked(dev):
            before = dev.memory_stats().allocated
            for _ in range(1000):
                x = od.ops.relu(x)
            assert dev.memory_stats().allocated - before == 2 * first.nbytes
        np.testing.assert_array_equal(x.numpy(), LARGE)


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_freed_output_is_reused_and_stays_freed(dev, is_kept):
    x, freed = doubled(dev.tensor(VALUES)), []
    with held(dev.default_stream):
        for _ in range(20):
            x, old = doubled(x), x
            old.free()
            freed = [*freed, old] if is_kept else [old]
        assert peak_in_tensors(dev, VALUES) <= 4
    np.testing.assert_array_equal(x.numpy(), VALUES << 21)
    for old in freed:
        with pytest.raises(od.CheckError, match="use after free"):
            old.numpy()


def test_an_output_on_freed_memory_can_be_planned_and_captured(dev):
    x, stream = dev.tensor(VALUES), dev.stream()
    with held(stream):
        doubled(x, stream).free()
        y = doubled(x, stream)
        assert peak_in_tensors(dev, VALUES) == 2
    with stream.capture() as graph:
        od.ops.add(y, x, out=y, stream=stream)
    graph.run(stream)
    np.testing.assert_array_equal(od.ops.add.plan(y, x).run(stream=stream).numpy(), 4 * VALUES)


def test_calls_with_several_outputs_reuse_them_all(dev):
    x = dev.tensor(np.float32(VALUES))
    with held(dev.default_stream):
        kept = od.ops.top_k(x, k=200)
        for _ in range(2):
            last = od.ops.top_k(x, k=200)
        before = dev.memory_stats().allocated
        for _ in range(10):
            last = od.ops.top_k(x, k=200)
        assert dev.memory_stats().allocated == before
    for values, indices in (kept, last):
        np.testing.assert_array_equal([values.numpy(), indices.numpy() + 1], [VALUES[:55:-1]] * 2)


def test_a_chain_runs_in_the_room_of_two_tensors(dev):
    dev.set_memory_limit(2 * LARGE.nbytes)
    x = dev.tensor(LARGE)
    for _ in range(20):
        x = doubled(x)
    np.testing.assert_array_equal(x.numpy(), LARGE << 20)


# What is not


def overwrite_what_is_idle(dev, stream):
    """Fill as many new outputs on the stream as it could have memory for, and wait for them."""
    zeros = dev.zeros(VALUES.shape, VALUES.dtype)
    outputs = [doubled(zeros, stream) for _ in range(4)]
    stream.synchronize()
    assert not any(output.numpy().any() for output in outputs)


@pytest.mark.parametrize("use", ["operator", "kernel", "copy", "plan", "graph"])
def test_memory_that_another_stream_has_yet_to_read_is_not_reused(dev, use):
    maker, reader, result = dev.stream(), dev.stream(), dev.zeros(VALUES.shape, VALUES.dtype)
    with held(maker):
        y = doubled(dev.tensor(VALUES), maker)
    reader.wait(maker.record())
    with held(reader):
        if use == "operator":
            od.ops.relu(y, out=result, stream=reader)
        elif use == "kernel":
            dev.launch(kernels.positive_copy, y, result, stream=reader)
        elif use == "copy":
            reader.copy(result, y)
        elif use == "plan":
            od.ops.relu.plan(y, out=result).run(stream=reader)
        else:
            with reader.capture() as graph:
                od.ops.relu(y, out=result, stream=reader)
            graph.run(reader)
            del graph
        del y
        overwrite_what_is_idle(dev, maker)
    np.testing.assert_array_equal(result.numpy(), 2 * VALUES)


@pytest.mark.parametrize("holder", ["view", "plan", "graph", "export", "import"])
def test_memory_that_something_else_holds_is_not_reused(real, holder):
    stream = real.stream()
    with held(stream):
        y = doubled(real.tensor(VALUES), stream)
    if holder == "graph":
        with stream.capture() as graph:
            result = od.ops.relu(y, stream=stream)
        kept = graph
    else:
        kept = {
            "view": lambda y: y[:],
            "plan": od.ops.relu.plan,
            "export": np.from_dlpack,
            "import": lambda y: real.from_dlpack(np.from_dlpack(y)),
        }[holder](y)
    del y
    overwrite_what_is_idle(real, stream)
    if holder == "graph":
        kept.run(stream)
    else:
        result = kept.run(stream=stream) if holder == "plan" else kept
    np.testing.assert_array_equal(np.asarray(result), 2 * VALUES)


def test_a_captured_output_takes_no_memory_from_the_streams_queued_work(dev):
    """The graph may run on another stream, and there before that work."""
    x, stream, other = dev.tensor(VALUES), dev.stream(), dev.stream()
    with held(stream):
        doubled(x, stream)
        with stream.capture() as graph:
            y = od.ops.relu(x, stream=stream)
        graph.run(other)
        other.synchronize()
    dev.synchronize()
    np.testing.assert_array_equal(y.numpy(), VALUES)


def test_what_a_capture_has_dropped_serves_nothing_outside_it(dev):
    x, stream = dev.tensor(VALUES), dev.stream()
    with stream.capture() as graph:
        y = doubled(doubled(x, stream), stream)
    outside = [od.ops.relu(x, stream=stream) for _ in range(3)]
    graph.run(stream)
    np.testing.assert_array_equal([each.numpy() for each in (y, *outside)], [4 * VALUES, *[VALUES] * 3])


@pytest.mark.parametrize("values", [VALUES, LARGE], ids=["small", "large"])
def test_the_host_and_other_streams_get_no_memory_that_queued_work_will_write(dev, values):
    x, stream, other = dev.tensor(values), dev.stream(), dev.stream()
    with held(stream):
        doubled(x, stream)
        uploaded = dev.tensor(values)
        doubled(x, stream)
        made = od.ops.relu(x, stream=other)
        other.synchronize()
    dev.synchronize()
    np.testing.assert_array_equal([uploaded.numpy(), made.numpy()], [values] * 2)


def test_threads_that_share_a_stream_never_share_an_output(real, switch_threads_every):
    one = real.ones(VALUES.shape, VALUES.dtype)

    def count_from(start):
        x = real.tensor(VALUES + start)
        for _ in range(150):
            x = x + one
        return x.numpy() - VALUES

    count_from(0)
    switch_threads_every(1e-5)
    with ThreadPoolExecutor(3) as threads:
        counts = [{*each} for each in threads.map(count_from, (0, 1000, 2000))]
    assert counts == [{150}, {1150}, {2150}]


# The checker


@od.kernel
def write_all_but_the_last(block: od.Block, y: od.Out) -> None:
    for i in block.range(y.size - 1):
        y[i] = 1


@od.operator("IncompleteInATest", shape=lambda x: x)
def incomplete(x):
    return np.ones_like(x)


@incomplete.implement(kernels={0: write_all_but_the_last})
def tile_incomplete(call):
    return [od.Tiling(block_dim=1, args=(call.outputs[0],))]


def test_the_checker_takes_reused_memory_for_uninitialised():
    with od.open("cpu_ref") as dev:
        x, total = dev.tensor(VALUES), dev.zeros(VALUES.shape, VALUES.dtype)
        with held(dev.default_stream):
            total += doubled(x)
            incomplete(x)
            assert peak_in_tensors(dev, VALUES) == 3
        with pytest.raises(od.CheckError, match=r"(?i)unwritten|never written|incomplete"):
            dev.synchronize()
        np.testing.assert_array_equal(total.numpy(), 2 * VALUES)
        with pytest.raises(od.CheckError, match="uninitialised"):
            dev.empty(VALUES.shape, VALUES.dtype).numpy()


def test_the_checker_gets_no_order_from_a_streams_reuse():
    with od.open("cpu_ref") as dev:
        x, first, second = dev.tensor(VALUES), dev.stream(), dev.stream()
        with held(first):
            doubled(x, first)
            before_the_reuse = first.record()
            y = doubled(x, first)
            assert peak_in_tensors(dev, VALUES) == 2
        second.wait(before_the_reuse)
        doubled(y, second)
        with pytest.raises(od.CheckError, match="race"):
            dev.synchronize()


def test_the_checker_gets_no_order_from_an_allocations_wait():
    with od.open("cpu_ref") as dev:
        x, first, second = dev.tensor(LARGE), dev.stream(), dev.stream()
        y = doubled(x, first)
        for _ in range(20):
            od.ops.relu(x, out=dev.empty(x.shape, x.dtype), stream=first)
        doubled(y, second)
        with pytest.raises(od.CheckError, match="race"):
            dev.synchronize()


# Failures


def failing(x, stream=None):
    """Return a new output of the size of `x`, whose call fails."""
    return od.ops.gather(x, x.device.full(x.shape, 10**6), stream=stream)


def test_the_damage_of_a_dropped_output_does_not_reach_the_next_owner(dev):
    x = dev.tensor(VALUES)
    for _ in range(3):
        with held(dev.default_stream):
            failing(x)
        with pytest.raises(od.LaunchError, match="out of range"):
            dev.synchronize()
        outputs = [doubled(x) for _ in range(3)]
        np.testing.assert_array_equal([each.numpy() for each in outputs], [2 * VALUES] * 3)


def test_reuse_neither_hides_a_failure_nor_spoils_earlier_results(dev):
    x = dev.tensor(VALUES)
    with held(dev.default_stream):
        earlier = doubled(doubled(x))
        dependent = doubled(failing(x))  # the failed output is the dropped one, and is dropped in turn
        on_failed_memory = doubled(x)
    with pytest.raises(od.LaunchError, match="out of range"):
        dev.synchronize()
    later = doubled(x)
    np.testing.assert_array_equal([earlier.numpy(), later.numpy()], [4 * VALUES, 2 * VALUES])
    for skipped in (dependent, on_failed_memory):
        with pytest.raises(od.LaunchError, match="holds no result"):
            skipped.numpy()


def test_a_failure_is_raised_though_all_that_it_damaged_was_reused(dev):
    x = dev.tensor(VALUES)
    failing(x)
    for _ in range(50):
        doubled(x)
    with pytest.raises(od.LaunchError, match="out of range"):
        dev.synchronize()
    assert dev.memory_stats().allocated == x.nbytes


# Where stream order cannot reuse. On `opaque` nothing runs until a wait, so the host is always far ahead.


@pytest.fixture
def lazy():
    with od.open("opaque") as device:
        yield device


@od.kernel
def count_on(block: od.Block, x: od.In, y: od.Out) -> None:
    y[0] = x[0] + 1


@od.operator("CountedInATest", shape=lambda x: x)
def counted(x):
    return x + 1


@counted.implement(kernels={0: count_on})
def tile_counted(call):
    return [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs))]


def counted_through_empty_tensors(dev, steps, stream=None):
    x = dev.tensor(LARGE)
    for _ in range(steps):
        x, old = dev.empty(x.shape, x.dtype), x
        dev.launch(count_on, old, x, stream=stream)
    return x[0]


def test_allocation_waits_once_four_dropped_tensors_are_queued(lazy):
    assert counted_through_empty_tensors(lazy, 50).item() == 51
    assert 4 < peak_in_tensors(lazy, LARGE) <= 8


def test_allocation_does_not_wait_for_small_tensors(lazy):
    for _ in range(50):
        lazy.launch(kernels.fill, lazy.empty(1, np.int64), 1)
    assert lazy.memory_stats().allocated == 50 * 64


def test_allocation_waits_for_freed_tensors_that_are_still_referred_to(lazy):
    x, freed = lazy.tensor(LARGE), []
    for _ in range(50):
        freed.append(lazy.empty(x.shape, x.dtype))
        lazy.launch(count_on, x, freed[-1])
        freed[-1].free()
    assert peak_in_tensors(lazy, LARGE) <= 8


def test_allocation_waits_though_a_graph_holds_older_dropped_tensors(lazy):
    x, stream = lazy.tensor(LARGE), lazy.stream()
    with stream.capture() as graph:
        lazy.launch(count_on, x, lazy.empty(x.shape, x.dtype), stream=stream)
    assert counted_through_empty_tensors(lazy, 50).item() == 51
    assert peak_in_tensors(lazy, LARGE) <= 2 + 8
    graph.run()


def test_allocation_waits_for_the_outputs_of_dropped_graphs(lazy):
    x, stream = lazy.tensor(LARGE), lazy.stream()
    for _ in range(30):
        with stream.capture() as graph:
            counted(x, stream=stream)
        graph.run(stream)
    assert peak_in_tensors(lazy, LARGE) <= 8


def test_allocation_waits_though_an_unrelated_stream_waits_for_a_notify(lazy):
    with held(lazy.stream()):
        assert counted_through_empty_tensors(lazy, 50).item() == 51
    assert peak_in_tensors(lazy, LARGE) <= 8


def test_a_chain_that_changes_streams_keeps_few_outputs(dev):
    x, streams = dev.tensor(LARGE), [dev.stream(), dev.stream()]
    for step in range(60):
        streams[step % 2].wait(streams[1 - step % 2].record())
        x = doubled(x, streams[step % 2])
    np.testing.assert_array_equal(x.numpy(), LARGE << 60)
    assert peak_in_tensors(dev, LARGE) <= 8


@pytest.mark.parametrize(
    "obstacle",
    [
        "notify",
        pytest.param("another stream's notify", marks=pytest.mark.slow),
        pytest.param("callback", marks=pytest.mark.slow),
        pytest.param("kernel", marks=pytest.mark.slow),
    ],
)
def test_allocation_does_not_wait_for_ever_on_work_that_waits_for_the_host(real, obstacle):
    stream, other, release = real.stream(), real.stream(), threading.Event()
    with contextlib.ExitStack() as stack:
        if obstacle == "callback":
            stack.callback(release.set)
            stream.call(release.wait)
        elif obstacle == "kernel":
            stack.enter_context(support.blocked(real, stream))
        else:
            stack.enter_context(held(stream if obstacle == "notify" else other))
            stream.wait(other.record())
        count = counted_through_empty_tensors(real, 30, stream)
        assert not stream.query()
    assert count.item() == 31


# Random programs

KINDS = ["add", "add", "add", "in place", "into empty", "copy", "drop", "free", "export", "read", "replay"]
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(KINDS), st.sampled_from([0, 0, 0, 1, 2]), *[st.integers(0, 3)] * 3),
    min_size=10,
    max_size=40,
)


class Variable:
    """A tensor, with what NumPy says that it holds, and the events of its last write and later reads."""

    def __init__(self, tensor, values, written=None):
        self.tensor, self.values, self.written, self.reads = tensor, values, written, []


def run_beside_numpy(dev, streams, program, length, held_streams):
    """Run a program on four variables. Streams wait only for the events that its data flow needs."""
    arrays = [np.arange(length) * 7 + number for number in range(4)]
    variables, exports = [Variable(dev.tensor(array), array) for array in arrays], []
    with contextlib.ExitStack() as gates:
        for number in held_streams:
            gates.enter_context(held(streams[number]))
        for kind, number, left, right, target in program:
            stream, a, b, old = streams[number], variables[left], variables[right], variables[target]
            if kind in ("drop", "free"):
                variables[target] = Variable(dev.tensor(arrays[target]), arrays[target])
                if kind == "free":
                    old.tensor.free()
                continue
            if kind in ("read", "export"):
                gates.close()
                np.testing.assert_array_equal(a.tensor.numpy(), a.values)
                if kind == "export":
                    exports.append((np.from_dlpack(a.tensor), a.values))
                    variables[left] = Variable(dev.tensor(a.values), a.values)
                continue
            overwritten = [old.written, *old.reads] if kind == "in place" else []
            for event in filter(None, [a.written, b.written, *overwritten]):
                stream.wait(event)
            new = queued(kind, stream, a.tensor, b.tensor, old.tensor)
            values, event = a.values if kind == "copy" else a.values + b.values, stream.record()
            a.reads.append(event)
            b.reads.append(event)
            variables[target] = Variable(new, values, event)
    for got, wanted in [*exports, *((each.tensor.numpy(), each.values) for each in variables)]:
        np.testing.assert_array_equal(got, wanted)
    dev.synchronize()


def queued(kind, stream, a, b, old):
    if kind == "replay":
        with stream.capture() as graph:
            new = od.ops.add(a, b, stream=stream)
        graph.run(stream)
        return new
    out = None if kind == "add" else old if kind == "in place" else a.device.empty(a.shape, a.dtype)
    if kind == "copy":
        stream.copy(out, a)
        return out
    return od.ops.add(a, b, out=out, stream=stream)


@pytest.mark.parametrize("count", [15, pytest.param(100, marks=pytest.mark.slow)])
def test_random_chains_agree_with_numpy(dev, count):
    streams = [dev.stream() for _ in range(3)]

    @settings(max_examples=count)
    @given(PROGRAMS, st.sampled_from([5, 2**13, 2**16]), st.sets(st.integers(0, 2)))
    def agree(program, length, held_streams):
        run_beside_numpy(dev, streams, program, length, held_streams)

    agree()
    assert dev.memory_stats().allocated == 0
