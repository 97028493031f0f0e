import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
import support
from opdock.plugin import QUEUE_DEPTH
from support import kernels


def test_a_launch_returns_before_its_kernel_ends_and_other_streams_go_on(real):
    follower, after, free = real.stream(), real.tensor([0]), real.tensor([0])
    with support.blocked(real) as (held, _):
        event = real.default_stream.record()
        follower.wait(event)
        real.launch(kernels.fold_in, held, after, 10, stream=follower)
        real.launch(kernels.fill, free, 5, stream=real.stream())
        assert free.numpy() == [5]
        assert (real.default_stream.query(), event.query(), follower.query()) == (False, False, False)
        for waiter, code in [(real, 507046), (follower, 507046), (event, 507047)]:
            with pytest.raises(od.TimeoutError, match=r"within 0\.02 s") as expiry:
                waiter.synchronize(timeout=0.02)
            assert expiry.value.code == code
    assert after.numpy() == [11]
    assert (real.default_stream.query(), event.query(), follower.query()) == (True, True, True)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(0, 3), st.booleans()), max_size=25)
)
def test_streams_ordered_by_events_give_the_sequential_result(dev, steps):
    streams = [dev.default_stream, dev.stream(), dev.stream()]
    arrays = [np.arange(5) + 10 * number for number in range(4)]
    tensors = [dev.tensor(array) for array in arrays]
    last_use = {}
    for number, (chosen, source, target, by_operator) in enumerate(steps):
        stream = streams[chosen]
        for event in filter(None, map(last_use.get, (source, target))):
            stream.wait(event)
        if by_operator:  # on the opaque backend a fallback, between device launches
            od.ops.add(tensors[source], tensors[target], out=tensors[target], stream=stream)
            arrays[target] = arrays[source] + arrays[target]
        else:
            dev.launch(kernels.fold_in, tensors[source], tensors[target], number, block_dim=2, stream=stream)
            arrays[target] = (arrays[target] * 31 + arrays[source] + number) % 1000003
        last_use[source] = last_use[target] = stream.record()
    assert [tensor.numpy().tolist() for tensor in tensors] == [array.tolist() for array in arrays]


def test_queued_work_holds_memory_that_was_freed_or_dropped(dev):
    results = []
    for number in range(20):
        x, y = dev.tensor(np.full(100, number)), dev.tensor(np.zeros(100, np.int64))
        dev.launch(kernels.fold_in, x, y, 0, stream=dev.stream())
        if number % 2:
            x.free()
        results.append(y)
    assert [set(y.numpy()) for y in results] == [{number} for number in range(20)]


def test_an_immediate_copy_waits_for_queued_readers(dev):
    x, y = dev.tensor([1]), dev.tensor([0])
    dev.launch(kernels.fold_in, x, y, 0)
    dev.copy(x, [2])
    assert (x.numpy(), y.numpy()) == ([2], [1])


def test_more_launches_than_a_queue_holds(dev):
    counts = dev.tensor([0])
    for _ in range(2 * QUEUE_DEPTH + 5):
        dev.launch(kernels.count_blocks, counts)
    assert counts.numpy() == [2 * QUEUE_DEPTH + 5]


@pytest.mark.parametrize("shared", [True, False])
def test_many_threads_launch_at_once(dev, shared):
    def work(_):
        stream, counts = None if shared else dev.stream(), dev.tensor(np.zeros(7, np.int64))
        for _ in range(300):
            dev.launch(kernels.count_blocks, counts, block_dim=7, stream=stream)
        return counts.numpy().tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [[300] * 7] * 4


def test_close_drains_and_then_invalidates(real):
    tensor, stream = real.tensor(np.zeros(1000, np.int64)), real.stream()
    seen = np.from_dlpack(tensor)
    real.launch(kernels.fill, tensor, 3, stream=stream)
    real.close()
    real.close()
    assert set(seen) == {3}
    for use in (
        tensor.numpy,
        stream.synchronize,
        real.stream,
        lambda: real.empty(1),
        lambda: od.ops.relu(tensor),
    ):
        with pytest.raises(od.ArgumentError, match="closed"):
            use()


def test_nothing_crosses_from_one_device_to_another(dev):
    with od.open(dev.backend) as other:
        ours, theirs = dev.tensor([1]), other.tensor([1])
        for use in (
            lambda: dev.launch(kernels.fill, theirs, 0),
            lambda: dev.launch(kernels.fill, ours, 0, stream=other.stream()),
            lambda: dev.default_stream.wait(other.default_stream.record()),
            lambda: od.ops.add(ours, theirs),
            lambda: od.ops.relu(ours, out=theirs),
        ):
            with pytest.raises(od.ArgumentError, match="device"):
                use()


@pytest.mark.parametrize(
    ("arguments", "block_dim", "error", "message"),
    [
        ((), 1, od.ArgumentError, "got 1 arguments; it takes 2: y, value"),
        ((1.5,), 1, od.ArgumentError, "value of kernel fill is 1.5"),
        ((2**63,), 1, od.ArgumentError, "64 bits"),
        ((1,), 0, od.ArgumentError, "block_dim of kernel fill is 0"),
        ((1,), 65536, od.CheckError, "at most 65535"),
    ],
)
def test_a_bad_launch_raises_at_the_call(dev, arguments, block_dim, error, message):
    y = dev.tensor([4])
    with pytest.raises(error, match=message):
        dev.launch(kernels.fill, y, *arguments, block_dim=block_dim)
    assert y.numpy() == [4]


def test_an_array_or_a_plain_function_is_not_launched(dev):
    with pytest.raises(od.ArgumentError, match=r"ndarray.*dev\.tensor"):
        dev.launch(kernels.fill, np.zeros(2), 1)
    with pytest.raises(od.ArgumentError, match=r"@od\.kernel"):
        dev.launch(lambda block: None)


def test_elapsed_time_spans_the_work_between_two_events(dev):
    stream, clock = dev.stream(), []
    stream.call(lambda: clock.append(time.perf_counter()))
    start = stream.record(timing=True)
    stream.call(time.sleep, 0.02)
    end = stream.record(timing=True)
    elapsed = start.elapsed_ms(end)
    assert 20 <= elapsed <= (time.perf_counter() - clock[0]) * 1e3
    assert end.elapsed_ms(start) == -elapsed
    with pytest.raises(od.ArgumentError, match="timing=True"):
        start.elapsed_ms(stream.record())


def test_a_notify_may_be_waited_for_first_and_works_across_devices(dev):
    notify, y = od.Notify(), dev.tensor([0])
    with od.open("cpu_ref") as other:
        for turn in (1, 2):
            dev.default_stream.wait(notify)
            dev.launch(kernels.fill, y, turn)
            with pytest.raises(od.TimeoutError):
                dev.synchronize(timeout=0.02)
            other.default_stream.signal(notify)
            assert y.numpy() == [turn]


def test_two_signals_count_as_one_and_a_wait_can_time_out(dev):
    notify, stream = od.Notify(), dev.stream()
    stream.signal(notify)
    stream.signal(notify)
    stream.wait(notify, timeout=30)
    stream.synchronize()
    stream.wait(notify, timeout=0.01)
    with pytest.raises(od.TimeoutError, match="no signal came"):
        stream.synchronize()


def test_closing_does_not_hang_on_a_notify_that_nothing_signals(dev):
    signalled, never, reached = od.Notify(), od.Notify(), []
    dev.default_stream.wait(signalled)
    dev.default_stream.call(reached.append, 1)
    dev.default_stream.wait(never)
    dev.default_stream.signal(never)  # too late: it is behind the wait
    (slow := dev.stream()).call(time.sleep, 0.25)
    slow.signal(signalled)
    with pytest.raises(od.CheckError, match=r"can never end.*no stream signals it"):
        dev.close()
    assert reached == [1]


def test_a_callback_runs_between_the_work_before_and_after_it(dev):
    x, seen, stream = dev.tensor([0]), [], dev.stream()
    host = dev.tensor([0], on_host=True)
    shared = np.from_dlpack(host)
    for value in (1, 2, 3):
        dev.launch(kernels.fill, x, value, stream=stream)
        stream.copy(host, x)
        stream.call(lambda: seen.append(shared[0]))
    stream.synchronize()
    assert seen == [1, 2, 3]


def test_a_callback_that_uses_a_device_fails_and_does_not_hang(dev):
    stream, x = dev.stream(), dev.tensor([1])
    for use in (stream.synchronize, dev.synchronize, dev.close, x.numpy, lambda: od.ops.relu(x)):
        stream.call(use)
        with pytest.raises(od.ArgumentError, match=r"callback .* failed: .*waiting for itself"):
            stream.synchronize()


@pytest.mark.parametrize("timeout", [0, -1, "1", float("nan")])
def test_a_timeout_must_be_above_zero(dev, timeout):
    with pytest.raises(od.ArgumentError, match="seconds above 0"):
        dev.synchronize(timeout)
