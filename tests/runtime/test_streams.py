import signal
import threading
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
    flag, held, free = real.tensor([0]), real.tensor([0]), real.tensor([0])
    gate, seen = np.from_dlpack(flag), np.from_dlpack(held)
    follower, after = real.stream(), real.tensor([0])
    after_seen = np.from_dlpack(after)
    try:
        real.launch(kernels.wait_for_flag, flag, held)
        follower.wait(real.default_stream.record())
        real.launch(kernels.fold_in, held, after, 10, stream=follower)
        real.launch(kernels.fill, free, 5, stream=real.stream())
        assert free.numpy() == [5]
        assert (seen[0], after_seen[0]) == (0, 0)
    finally:
        gate[0] = 1
    assert after.numpy() == [11]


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


def test_copy_from_waits_for_queued_readers(dev):
    x, y = dev.tensor([1]), dev.tensor([0])
    dev.launch(kernels.fold_in, x, y, 0)
    x.copy_from([2])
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


def test_ctrl_c_interrupts_a_wait_and_cancels_the_rest(real):
    flag, y = real.tensor([0]), real.tensor([0])
    gate = np.from_dlpack(flag)
    real.launch(kernels.fill, y, 0)
    real.launch(kernels.wait_for_flag, flag, y)
    real.launch(kernels.fill, y, 9)

    def interrupt(*_):
        threading.Timer(0.5, gate.fill, [1]).start()  # the running block must still end by itself
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        with pytest.raises(KeyboardInterrupt):
            real.synchronize()
    finally:
        signal.signal(signal.SIGALRM, previous)
    with pytest.raises(od.LaunchError, match="cancelled"):
        y.numpy()
    real.launch(kernels.fill, y, 2)
    assert y.numpy() == [2]


@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast"])
def test_a_forked_child_opens_its_own_device(backend):
    program = """
import os, sys
import opdock as od
from support import kernels

dev = od.open()
y = dev.tensor([0] * 8)
dev.launch(kernels.fill, y, 1, block_dim=4)
dev.synchronize()
if os.fork() == 0:
    try:
        y.numpy()
    except od.Error as error:
        print("forked" in str(error))
    own = od.open().tensor([0] * 8)
    own.device.launch(kernels.fill, own, 2, block_dim=4)
    print(own.numpy().sum())
    sys.exit()
print(os.wait()[1], y.numpy().sum())
"""
    assert support.output_of("-c", program, OPDOCK_BACKEND=backend).split() == ["True", "16", "0", "8"]
