import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
from support import kernels

PLACES = ["array", "host", "device"]


def held(dev, place, values):
    return np.array(values) if place == "array" else dev.tensor(values, on_host=place == "host")


@pytest.mark.parametrize("is_queued", [False, True])
@pytest.mark.parametrize(("to", "source"), list(itertools.product(PLACES, PLACES))[1:])
def test_copies_in_each_direction(dev, to, source, is_queued):
    target = held(dev, to, [[0, 0], [0, 0], [0, 0]])
    (dev.stream() if is_queued else dev).copy(target[1:2], held(dev, source, [[1, 2]]))
    assert np.asarray(target).tolist() == [[0, 0], [1, 2], [0, 0]]


def test_a_queued_copy_reads_an_array_at_once_and_a_host_tensor_in_its_turn(dev):
    stream, gate = dev.stream(), od.Notify()
    array, host, a, b = np.array([1]), dev.tensor([1], on_host=True), dev.tensor([0]), dev.tensor([0])
    shared = np.from_dlpack(host)
    stream.wait(gate)
    stream.copy(a, array)
    stream.copy(b, host)
    array[0] = shared[0] = 2
    del array, host
    dev.default_stream.signal(gate)
    assert (a.numpy(), b.numpy()) == ([1], [2])


@given(st.integers(0, 10), st.integers(0, 10), st.integers(0, 10), st.booleans(), st.booleans())
def test_overlapping_copies_act_like_memmove(dev, to, source, length, is_queued, on_host):
    wanted = list(range(20))
    tensor = dev.tensor(wanted, on_host=on_host)
    (dev.default_stream if is_queued else dev).copy(
        tensor[to : to + length], tensor[source : source + length]
    )
    wanted[to : to + length] = wanted[source : source + length]
    assert tensor.numpy().tolist() == wanted


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("size", [0, 3, 2**21 + 5])
def test_memset_sets_every_byte_and_no_other(dev, size, on_host):
    tensor = dev.tensor(np.zeros(size + 2, np.uint16), on_host=on_host)
    dev.stream().memset(tensor[1:], 0xAB)
    dev.memset(tensor[-1:], 1)
    np.testing.assert_array_equal(tensor.numpy(), np.r_[0, np.full(size, 0xABAB), 0x0101])


def test_several_devices_of_one_backend_are_apart_but_can_copy(dev):
    last = 1 if dev.backend == "opaque" else 63
    with od.open(dev.backend, last) as other:
        source, target = other.empty(2, np.int64), dev.empty(2, np.int64)
        other.launch(kernels.fill, source, 7)
        dev.copy(target, source)
        assert (other.index, target.numpy().tolist()) == (last, [7, 7])
        with pytest.raises(od.ArgumentError, match=r"dev\.copy"):
            dev.default_stream.copy(target, source)
    with pytest.raises(od.ArgumentError, match=f"has {last + 1} device") as refusal:
        od.open(dev.backend, last + 1)
    assert refusal.value.code == 107001


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda dev: dev.memset(dev.empty(1), 256), "from 0 to 255"),
        (lambda dev: dev.copy(dev.empty(2), dev.empty(3)), r"float32\[3\] into float32\[2\]"),
        (lambda dev: dev.copy(np.broadcast_to(np.float32(0), 2), dev.empty(2)), "read-only"),
        (lambda dev: dev.copy([0], dev.empty(1)), "list"),
        (lambda dev: dev.launch(kernels.fill, dev.empty(1, on_host=True), 0), "host memory"),
        (lambda dev: od.ops.relu(dev.empty(1, on_host=True)), "host memory"),
        (lambda dev: dev.set_memory_limit(-1), "-1"),
    ],
)
def test_bad_transfers(dev, call, message):
    with pytest.raises(od.ArgumentError, match=message):
        call(dev)


def test_statistics_follow_allocations(dev):
    a, b = dev.empty(1024, np.uint8), dev.empty(4096, np.uint8)
    dev.empty(10**6, on_host=True)
    b.free()
    total = dev.info.memory_bytes
    assert dev.memory_stats() == od.MemoryStats(
        allocated=1024, peak_allocated=5120, reserved=5120, limit=total, total=total
    )
    del a
    dev.set_memory_limit(None)
    assert dev.memory_stats()[:3] == (0, 5120, 0)


def test_a_limit_refuses_what_does_not_fit_and_can_be_lifted(dev):
    dev.set_memory_limit(8192)
    kept = dev.empty(4096, np.uint8)
    for size in (4096, 2048, 3072):  # each needs the room of the one before, which is still queued
        dev.launch(kernels.fill, dev.empty(size, np.uint8), 1)
    with pytest.raises(od.OutOfMemoryError, match="4,096 of the 8,192"):
        dev.empty(4097, np.uint8)
    dev.set_memory_limit(None)
    assert dev.empty(4097, np.uint8).nbytes > kept.nbytes


def test_the_pool_does_not_hand_out_memory_beyond_a_lowered_limit(dev):
    large = dev.empty(2**20, np.uint8)
    dev.set_memory_limit(1024)
    del large
    with pytest.raises(od.OutOfMemoryError):
        dev.empty(2**20, np.uint8)
    assert dev.memory_stats().reserved == 0


def test_a_full_device_does_not_wait_for_a_signal_that_its_caller_has_yet_to_queue(dev):
    dev.set_memory_limit(64)
    notify, kept = od.Notify(), dev.empty(1)
    dev.stream().wait(notify)
    with pytest.raises(od.OutOfMemoryError):
        dev.empty(kept.shape)
    dev.default_stream.signal(notify)


def test_closing_under_another_threads_transfers_is_an_ordinary_closed_device(dev):
    def transfer_for_ever(device):
        while True:
            device.memset(tensor := device.empty(1000), 0)
            tensor.numpy()

    for _ in range(20):
        with ThreadPoolExecutor(2) as threads, od.open(dev.backend) as device:
            users = [threads.submit(transfer_for_ever, device) for _ in range(2)]
            time.sleep(0.005)
        assert {str(user.exception()) for user in users} == {
            "the device is closed; open a new one with od.open()"
        }
