"""On `numba_fast` a stream's own queue runs its copies, its fills and its waits for events."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock as od
import support
from opdock_numba_fast.queues import NativeQueue
from support import kernels
from support.interrupts import close_in_time

ROOM = 2**21
SIZES = st.integers(0, 200) | st.builds(
    lambda blocks, extra: blocks * 2**18 + extra, st.integers(1, 7), st.integers(-70, 70)
)
"""Sizes in bytes, most of them near one at which the work is shared among one more block."""
OFFSETS = st.integers(0, 130)
NOISE = np.random.default_rng(0).integers(0, 256, (2, ROOM), np.uint8)


@pytest.fixture
def dev(monkeypatch):
    monkeypatch.setenv("OPDOCK_THREADS", "3")
    with od.open("numba_fast") as device:
        started(device.default_stream)
        yield device


@pytest.fixture
def batches(monkeypatch):
    """Give a list that gets every batch which is handed to a queue that is made from now on."""
    seen, make = [], NativeQueue.__init__

    def make_watched(queue, *args):
        make(queue, *args)
        submit = queue.submit
        queue.submit = lambda batch: (seen.append(batch), submit(batch))[1]

    monkeypatch.setattr(NativeQueue, "__init__", make_watched)
    return seen


def started(stream):
    """Return the stream once it has a queue, which it gets with its first kernel."""
    stream.device.launch(kernels.fill, stream.device.empty(1, np.int64), 0, stream=stream)
    stream.synchronize()
    return stream


def test_copies_fills_and_waits_all_go_to_the_queue(dev, batches):
    first, second = started(dev.stream()), started(dev.stream())
    x, y = dev.tensor(np.uint8([1, 2])), dev.tensor(np.uint8([0, 0]))
    with support.blocked(dev, first):
        batches.clear()
        first.memset(x[1:], 7)
        second.wait(first.record())
        second.copy(y, x)
        assert (len(batches), second.query()) == (3, False)
    assert y.numpy().tolist() == [1, 7]


@settings(max_examples=40)
@given(SIZES, OFFSETS, OFFSETS, st.sampled_from([np.uint8, np.float16, np.int64]), st.booleans())
def test_a_copy_moves_its_bytes_and_no_other(dev, nbytes, to, start, dtype, is_captured):
    wanted, values = NOISE.view(dtype).copy()
    target, source, stream = dev.tensor(wanted), dev.tensor(values), dev.stream()
    count = nbytes // wanted.itemsize
    with stream.capture() if is_captured else contextlib.nullcontext() as graph:
        stream.copy(target[to : to + count], source[start : start + count])
    if graph:
        graph.run()
    wanted[to : to + count] = values[start : start + count]
    assert target.numpy().tobytes() == wanted.tobytes()


@settings(max_examples=40)
@given(SIZES, OFFSETS, st.integers(0, 255))
def test_a_fill_sets_its_bytes_and_no_other(dev, nbytes, to, byte):
    wanted = NOISE[0].copy()
    target = dev.tensor(wanted)
    dev.default_stream.memset(target[to : to + nbytes], byte)
    wanted[to : to + nbytes] = byte
    assert target.numpy().tobytes() == wanted.tobytes()


@pytest.mark.parametrize("shift", [-(2**20), 1 - 2**20, -1, 0, 1, 2**20 - 1, 2**20])
def test_a_large_copy_within_one_tensor_acts_like_memmove(dev, shift):
    wanted, to, start = NOISE[0].copy(), max(shift, 0), max(-shift, 0)
    tensor = dev.tensor(wanted)
    dev.default_stream.copy(tensor[to : to + 2**20], tensor[start : start + 2**20])
    wanted[to : to + 2**20] = NOISE[0, start : start + 2**20]
    assert tensor.numpy().tobytes() == wanted.tobytes()


@pytest.mark.parametrize("shift", [-5, 5])
def test_a_copy_between_two_imports_of_one_array_acts_like_memmove(dev, shift):
    shared, wanted = NOISE[0].copy(), NOISE[0].copy()
    target, source = slice(8 + shift, shift - 8), slice(8, -8)
    dev.default_stream.copy(dev.from_dlpack(shared[target]), dev.from_dlpack(shared[source]))
    dev.synchronize()
    wanted[target] = NOISE[0, source]
    assert shared.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("asked_first", range(3))
def test_a_failure_passes_through_a_row_of_waits(dev, asked_first):
    streams, tensors = [started(dev.stream()) for _ in range(3)], [dev.tensor([5]) for _ in range(3)]
    spared, seen = dev.tensor([5]), [np.from_dlpack(tensor) for tensor in tensors]
    with support.blocked(dev, streams[0]):
        streams[1].wait(streams[0].record())
        streams[1].memset(spared, 0)
        dev.launch(kernels.positive_copy, dev.tensor([-1]), tensors[0], stream=streams[0])
        for before, stream, tensor in zip(streams, streams[1:], tensors[1:], strict=False):
            stream.wait(before.record())
            stream.memset(tensor, 0)
    for stream in streams[asked_first:] + streams[:asked_first]:
        with pytest.raises(od.LaunchError, match="not positive"):
            stream.synchronize(timeout=30)
    assert (spared.item(), np.ravel(seen).tolist()) == (0, [5, 5, 5])
    for stream, tensor in zip(streams, tensors, strict=True):
        with pytest.raises(od.LaunchError, match="holds no result"):
            tensor.numpy()
        stream.wait(streams[0].record())
        stream.copy(tensor, spared)
        assert tensor.item() == 0


def test_a_wait_holds_on_when_the_awaited_stream_is_dropped(dev):
    first, second, x, y = started(dev.stream()), started(dev.stream()), dev.tensor([0]), dev.tensor([0])
    with support.blocked(dev, first):
        dev.launch(kernels.fill, x, 3, stream=first)
        second.wait(first.record())
        second.copy(y, x)
    first.synchronize()
    del first
    dev.stream()  # which closes the queues of the streams that were dropped
    assert y.item() == 3


def test_two_streams_take_turns_until_their_queues_have_wrapped_around(dev):
    streams, x, y = [started(dev.stream()), started(dev.stream())], dev.tensor([0]), dev.tensor([1])
    wanted = 1
    for turn in range(2500):
        streams[turn % 2].wait(streams[1 - turn % 2].record())
        dev.launch(kernels.fold_in, x, y, turn, stream=streams[turn % 2])
        wanted = (wanted * 31 + turn) % 1000003
    assert y.item() == wanted


def interrupt(wait, monkeypatch):
    """Send Ctrl-C to a call as it begins to wait for a queue."""
    real_wait = NativeQueue.wait

    def interrupted_wait(queue, count, timeout):
        if timeout and threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGINT)
        return real_wait(queue, count, timeout)

    with monkeypatch.context() as patch:
        patch.setattr(NativeQueue, "wait", interrupted_wait)
        with pytest.raises(KeyboardInterrupt):
            wait()


@pytest.mark.parametrize("is_waiter_interrupted", [False, True])
def test_ctrl_c_cancels_a_queue_that_waits_for_another(dev, monkeypatch, is_waiter_interrupted):
    first, second, x, y = started(dev.stream()), started(dev.stream()), dev.tensor([5]), dev.tensor([5])
    seen = np.from_dlpack(y)
    with support.blocked(dev, first):
        first.memset(x, 0)
        second.wait(first.record())
        second.memset(y, 0)
        interrupt((second if is_waiter_interrupted else first).synchronize, monkeypatch)
        second.synchronize(timeout=30)  # while the kernel that it waited for is still running
    dev.synchronize(timeout=30)
    assert seen == [5]
    for cancelled in [y] if is_waiter_interrupted else [x, y]:
        with pytest.raises(od.LaunchError, match="cancelled"):
            cancelled.numpy()
    assert not is_waiter_interrupted or x.item() == 0
    first.memset(x, 0)
    second.wait(first.record())
    second.copy(y, x)
    assert y.item() == 0


@pytest.mark.parametrize("is_waiter_older", [False, True])
@pytest.mark.parametrize("value", [3, -3])
def test_closing_lets_a_waiting_queue_finish_or_fail(dev, is_waiter_older, value):
    first, second = [started(dev.stream()), started(dev.stream())][:: -1 if is_waiter_older else 1]
    x, y = dev.tensor([0]), dev.tensor([0])
    seen = np.from_dlpack(y)
    with ThreadPoolExecutor(1) as thread, support.blocked(dev, first):
        dev.launch(kernels.positive_copy, dev.tensor([value]), x, stream=first)
        second.wait(first.record())
        second.copy(y, x)
        closing = thread.submit(dev.close)
        with contextlib.suppress(od.ArgumentError):
            while True:  # until the device refuses calls
                second.query()
    assert seen == [max(value, 0)]
    assert closing.exception() is None if value > 0 else "not positive" in str(closing.exception())
    close_in_time(dev)
