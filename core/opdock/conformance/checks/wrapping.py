"""What `Device.from_dlpack` relies on in `opdock_wrap`."""

import gc
import mmap
import tempfile
from typing import Any

import numpy as np

from opdock.conformance.checks.memory import pattern
from opdock.conformance.tallies import queue_sum
from opdock.conformance.trials import NotProvidedError, Trial, check, expect, expect_equal
from opdock.operators.definition import Array
from opdock.plugin import ALIGNMENT, UnsupportedError
from opdock.runtime.tensors.tensor import Tensor

SIZE = 101
PROMISED_ALIGNMENT = 16
IN_PLACE = "use the host's bytes themselves and never a copy, or return None from opdock_wrap"


def _on_host(values: Array) -> Array:
    """Return the values in memory that is no better aligned than `opdock_wrap` is promised."""
    spacious = np.zeros(values.nbytes + 2 * ALIGNMENT, np.uint8)
    start = -spacious.ctypes.data % ALIGNMENT + PROMISED_ALIGNMENT
    # Through a memoryview, so that the core cannot find the larger array and wrap all of that.
    array: Array = np.frombuffer(spacious.data[start : start + values.nbytes], values.dtype)
    array[:] = values
    return array


def _shared(trial: Trial, array: Any) -> Tensor:
    try:
        return trial.dev.from_dlpack(array)
    except UnsupportedError:
        raise NotProvidedError("it cannot wrap the host's memory") from None


@check
def wrapping_keeps_the_bytes(trial: Trial) -> None:
    for nbytes in (1, 15, SIZE, 70_001):
        array = _on_host(wanted := pattern(nbytes, 1))
        tensor = _shared(trial, array)
        expect_equal(array, wanted, "an array, which opdock_wrap must not write to,")
        expect_equal(tensor.numpy(), wanted, f"what is read from {nbytes} wrapped bytes at 16 modulo 64")


@check
def launches_use_wrapped_memory_in_place(trial: Trial) -> None:
    y, x = (_on_host(np.arange(SIZE, dtype=np.float32) * factor) for factor in (1, 3))
    shared_y, shared_x = _shared(trial, y), _shared(trial, x)
    for start in (0, 1):
        x += 7
        y *= 2
        wanted = y.copy()
        wanted[start:] += x[start:]
        queue_sum(trial, trial.dev.default_stream, shared_y[start:], shared_x[start:])
        trial.dev.synchronize()
        expect(
            np.array_equal(y, wanted),
            f"after a launch on arrays that the host changed since they were wrapped, the host sees "
            f"{y[:3].tolist()}..., not {wanted[:3].tolist()}...; {IN_PLACE}",
        )


@check
def queued_transfers_reach_wrapped_memory(trial: Trial) -> None:
    dev, array, wanted = trial.dev, _on_host(pattern(SIZE, 1)), pattern(SIZE, 1)
    shared, spare, stream = _shared(trial, array), dev.empty(40, np.uint8), dev.stream()
    # A backend may leave transfers to the core until it has loaded a binary.
    queue_sum(trial, stream, *[dev.tensor(np.ones(1, np.float32)) for _ in range(2)])
    stream.copy(spare, shared[1:41])
    stream.copy(shared[50:90], spare)
    stream.memset(shared[3:20], 0)
    stream.synchronize()
    wanted[50:90], wanted[3:20] = wanted[1:41], 0
    expect(
        np.array_equal(array, wanted),
        f"a stream's copies and fill did not change a wrapped array as they should; {IN_PLACE}",
    )


@check
def a_map_of_wrapped_memory_is_the_hosts_own(trial: Trial) -> None:
    array = _on_host(pattern(SIZE, 1))
    tensor = _shared(trial, array)
    try:
        mapped = np.from_dlpack(tensor, copy=False)
    except BufferError:
        raise NotProvidedError("it has no opdock_map") from None
    expect_equal(mapped, array, "the map of wrapped memory")
    array[:] = pattern(SIZE, 2)
    expect(
        np.array_equal(mapped, array),
        "the map of wrapped memory missed a write of the host's; return the bytes that opdock_wrap was given",
    )


@check
def wrapped_memory_goes_back_to_the_host(trial: Trial) -> None:
    array = _on_host(pattern(4 * ALIGNMENT, 1))
    tensor = _shared(trial, array)
    array[:] = wanted = pattern(array.size, 2)
    del tensor
    gc.collect()
    trial.dev.set_memory_limit(None)
    trial.dev.tensor(pattern(array.size, 3))
    trial.dev.close()
    expect(
        np.array_equal(array, wanted),
        "an array changed after its tensor was dropped and the device was closed; "
        "wrapped bytes stay the host's, so never clear them, reuse them or write a copy back",
    )


@check
def read_only_pages_can_be_wrapped(trial: Trial) -> None:
    wanted = np.arange(SIZE, dtype=np.float32)
    with tempfile.TemporaryFile() as file:
        file.write(wanted.tobytes())
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    trial.announce("a file that is mapped read-only; write to wrapped memory only where the core asks")
    x, y = _shared(trial, np.frombuffer(pages, np.float32)), trial.dev.tensor(wanted)
    queue_sum(trial, trial.dev.default_stream, y, x)
    expect_equal(y.numpy(), 2 * wanted, "a sum that reads a read-only file")
