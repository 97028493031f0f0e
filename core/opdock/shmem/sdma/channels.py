"""Post copies to a backend's SDMA channels, and wait for them."""

import os
import struct
import threading
import weakref
from collections.abc import Callable
from types import TracebackType

import numpy as np

from opdock.plugin import ArgumentError, BackendError, Status, TimeoutError, sdma
from opdock.runtime.device import Device
from opdock.runtime.scheduling.tasks import checked_timeout, within

SEND_FLAG, SEEN_FLAGS, COMPLETION_FLAGS, NOTIFY_IDS = 3136, 3200, 6272, 14336
"""The offsets of these flags and ids in the workspace, in bytes."""
COPY = 0xDE00
_DESCRIPTOR = struct.Struct("<BxHHH6xBxI8xIQQB15x")
_SDMA_TYPE, _CREDIT, _LINK_TYPE = 11, 240, 255


def lacks_hooks(device: Device, hooks: str) -> BackendError:
    return BackendError(
        f"backend {device.backend!r} has no SDMA channels: it lacks {hooks}; "
        "add that, or choose another backend",
        code=Status.SDMA_NO_ENTRY_POINT,
    )


class Channel:
    """One ring of copy descriptors. What is posted to it lands in order."""

    def __init__(
        self, engine: sdma.Engine, workspace: sdma.Records, number: int, timeout: float | None
    ) -> None:
        start = sdma.TABLE_HEADER.itemsize + number * sdma.CHANNEL_INFO.itemsize
        record = workspace[start:][: sdma.CHANNEL_INFO.itemsize].view(sdma.CHANNEL_INFO)[0]
        self._engine = engine
        self._number = number
        self._timeout = timeout
        self._depth, self._stream_id = int(record["sq_depth"]), int(record["stream_id"]) % 2**16
        self._ring = sdma.records_at(record["sq_base"], np.dtype(np.uint8), self._depth * _DESCRIPTOR.size)
        self._head_and_tail = workspace[start:][:8].data.cast("I")
        self._tail = self._head_and_tail[1]
        self._send_flag, self._seen_flag, self._completion_flag = (
            workspace[offset:][:8].data.cast("Q")
            for offset in (SEND_FLAG, SEEN_FLAGS + 64 * number, COMPLETION_FLAGS + 64 * number)
        )
        self._completion_address = workspace.ctypes.data + COMPLETION_FLAGS + 64 * number
        self._words = np.zeros(self._depth, np.uint64)  # for each slot, a source of its own
        self._words_address = self._words.ctypes.data
        self._held: dict[int, object] = {}  # by slot, what keeps a descriptor's memory alive
        self._quiet_count = 0
        self._lock = threading.Lock()

    @property
    def pending(self) -> int:
        """The number of descriptors that the engine has not finished."""
        return (self._tail - self._head_and_tail[0]) % self._depth

    def post(self, target: int, source: int, nbytes: int, held: object) -> None:
        """Start a copy between two addresses. `held` is kept alive until the copy has landed."""
        with self._lock:
            for start in range(0, nbytes, sdma.CHUNK_BYTES):
                self._wait_for_room()
                self._write_descriptor(
                    COPY, target + start, source + start, min(sdma.CHUNK_BYTES, nbytes - start), held
                )
            self._ring_doorbell()

    def post_word(self, target: int, value: int, *, adds: bool) -> None:
        """Start setting, or adding to, the 8 bytes at an address."""
        with self._lock:
            self._post_word(COPY | sdma.ADD_OPCODE * adds, target, value)

    def quiet(self) -> None:
        """Wait until all that was posted has landed."""
        with self._lock:
            if not self._held:
                return
            # Each quiet has a number of its own, so that the flag of one that timed out cannot end the next.
            self._quiet_count += 1
            self._post_word(COPY, self._completion_address, self._quiet_count)
            self._wait(0, lambda: self._completion_flag[0] == self._quiet_count)
            self._seen_flag[0] = self._quiet_count
            self._held.clear()

    def _post_word(self, operation: int, target: int, value: int) -> None:
        self._wait_for_room()
        self._words[self._tail] = value
        self._write_descriptor(operation, target, self._words_address + 8 * self._tail, 8, None)
        self._ring_doorbell()

    def _write_descriptor(self, operation: int, target: int, source: int, nbytes: int, held: object) -> None:
        header = _SDMA_TYPE, 0, self._stream_id, self.pending % 2**16, _CREDIT
        _DESCRIPTOR.pack_into(
            self._ring.data,
            self._tail * _DESCRIPTOR.size,
            *header,
            operation,
            nbytes,
            source,
            target,
            _LINK_TYPE,
        )
        self._held[self._tail] = held
        self._tail = (self._tail + 1) % self._depth

    def _ring_doorbell(self) -> None:
        self._send_flag[0] = 1
        self._engine.ring(self._number, self._tail)
        self._head_and_tail[1] = self._tail

    def _wait_for_room(self) -> None:
        if self.pending == self._depth - 1:
            self._ring_doorbell()
            self._wait(self._depth - 2, lambda: self.pending < self._depth - 1)

    def _wait(self, left: int, is_over: Callable[[], bool]) -> None:
        def attempt(seconds: float) -> bool:
            self._engine.wait(self._number, left, seconds)
            return is_over()

        if not within(self._timeout, attempt):
            raise TimeoutError(
                f"SDMA channel {self._number} did not finish within {self._timeout} s, with {self.pending} "
                "descriptor(s) left; wait again, or check the backend with `opdock conform`",
                code=Status.SDMA_TIMEOUT,
            )


class SdmaChannels:
    """A device's 48 copy channels, and the workspace that `SdmaLibrary`'s query fills with their table.

    Args:
        device: The device whose backend has the channels.
        timeout: The seconds after which a wait for a channel fails, or None for no limit.

    Raises:
        ArgumentError: If an argument is wrong, or the device is closed.
        BackendError: If the backend has no SDMA channels.
    """

    def __init__(self, device: Device, timeout: float | None = 120.0) -> None:
        context = checked_device(device)._context
        self._device = device
        self._timeout = checked_timeout(timeout)
        engine = context.backend.call("opdock_sdma_open", device=context.handle)
        if engine is None:
            raise lacks_hooks(device, "opdock_sdma_open")
        self._engine: sdma.Engine = engine
        self._workspace = np.zeros(sdma.WORKSPACE_BYTES // 8, np.uint64).view(np.uint8)
        self._channels: dict[int, Channel] = {}
        self._close = weakref.finalize(self, _close, engine, os.getpid(), self._workspace, self._channels)
        self._close.atexit = False
        self._streams = np.array(engine.streams)
        if (self._streams.dtype, self._streams.shape) != (sdma.STREAM_INFO, (sdma.CHANNELS,)):
            self._close()
            raise context.backend.nonsense(
                "opdock_sdma_open", engine, "an engine with 48 STREAM_INFO records"
            )
        self._workspace[NOTIFY_IDS:].view(np.uint32)[: sdma.CHANNELS] = range(sdma.CHANNELS)
        workspace = self._workspace.ctypes.data
        self._resources = np.array(
            [(sdma.CHANNELS, self._streams.ctypes.data, workspace)], sdma.RESOURCE_INFO
        )
        self._request = np.array([self._resources.ctypes.data, workspace], np.uint64)

    @property
    def workspace(self) -> bytes:
        """A copy of the workspace's 16 KiB, as they are now."""
        return self._workspace.tobytes()

    @property
    def table(self) -> sdma.Records:
        """A copy of the channel table, with a `plugin.sdma.CHANNEL_INFO` for each channel."""
        return np.frombuffer(self.workspace, sdma.CHANNEL_INFO, sdma.CHANNELS, sdma.TABLE_HEADER.itemsize)

    def copy(self, target: sdma.Records, source: sdma.Records, channel: int = 0) -> None:
        """Start copying an array's bytes into another. This waits only while the channel's ring is full.

        Args:
            target: A contiguous, writable array.
            source: A contiguous array of as many bytes, which does not overlap the target.
            channel: The channel's number, from 0 to 47.

        Raises:
            ArgumentError: If an argument is wrong, the query has not run, or the channels are closed.
            TimeoutError: If the ring stays full.
        """
        arrays = target, source
        if not all(
            isinstance(each, np.ndarray) and each.flags.forc and not each.dtype.hasobject for each in arrays
        ):
            raise ArgumentError(
                "an SDMA copy takes two contiguous NumPy arrays", code=Status.SHMEM_INVALID_PARAMETER
            )
        if target.nbytes != source.nbytes or not target.flags.writeable or np.may_share_memory(*arrays):
            raise ArgumentError(
                f"cannot copy {source.nbytes} bytes into these {target.nbytes}; "
                "give a writable target of the same size that does not overlap the source",
                code=Status.SHMEM_INVALID_PARAMETER,
            )
        self._channel(channel).post(target.ctypes.data, source.ctypes.data, source.nbytes, arrays)

    def quiet(self, channel: int = 0) -> None:
        """Wait until a channel's copies have landed.

        Args:
            channel: The channel's number, from 0 to 47.

        Raises:
            ArgumentError: If the number is wrong, the query has not run, or the channels are closed.
            TimeoutError: If the copies do not land in time.
        """
        self._channel(channel).quiet()

    def close(self) -> None:
        """Finish every copy, and stop the engine. This is safe to repeat.

        Raises:
            TimeoutError: If the copies do not land in time. The engine is stopped all the same.
        """
        try:
            for channel in list(self._channels.values()) if self._close.alive else ():
                channel.quiet()
        finally:
            self._close()

    def __enter__(self) -> "SdmaChannels":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _require_open(self) -> None:
        if not self._close.alive:
            raise ArgumentError(
                "these SDMA channels are closed; make new ones", code=Status.SHMEM_NOT_INITIALISED
            )

    def _channel(self, number: int) -> Channel:
        self._require_open()
        if not isinstance(number, int | np.integer) or not 0 <= number < sdma.CHANNELS:
            raise ArgumentError(
                f"channel is {number!r}; give one from 0 to {sdma.CHANNELS - 1}",
                code=Status.SHMEM_INVALID_PARAMETER,
            )
        if number not in self._channels:
            if self.table["sq_depth"][number] < 2:
                raise ArgumentError(
                    f"channel {number} has no ring in the table; run the query, and wait for its stream",
                    code=Status.SHMEM_NOT_INITIALISED,
                )
            self._channels.setdefault(
                number, Channel(self._engine, self._workspace, int(number), self._timeout)
            )
        return self._channels[number]


def checked_device(device: Device) -> Device:
    if not isinstance(device, Device):
        raise ArgumentError(
            f"device is {device!r}; give what od.open() returned", code=Status.SHMEM_INVALID_PARAMETER
        )
    device._context.check_open()
    return device


def _close(engine: sdma.Engine, pid: int, *in_use: object) -> None:
    if pid == os.getpid():  # a forked child has the memory, but not the engine
        engine.close()
