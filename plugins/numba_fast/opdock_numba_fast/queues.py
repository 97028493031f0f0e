"""The Python side of the native queues and of the thread pool that they share."""

import ctypes
import mmap
import os
import re
import struct
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from opdock import plugin
from opdock_numba_fast import abi, batches, fast_calls, linker


@cache
def _native(name: str) -> Callable[..., int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * abi.RUNTIME_FUNCTIONS[name])
    return signature(linker.runtime_address(name))


class Shared:
    """Zeroed memory, aligned to a cache line, that native threads use."""

    def __init__(self, nbytes: int, signals: Sequence[int] = ()) -> None:
        self._memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        self._words = memoryview(self._memory).cast("q")
        self.address = batches.address_of(self._memory)
        for signal in signals:
            _native("open_signal")(self.address + signal)

    def __getitem__(self, offset: int) -> int:
        return self._words[offset // abi.WORD]

    def __setitem__(self, offset: int, value: int) -> None:
        self._words[offset // abi.WORD] = value


def _extension_taking_a_batch(name: str, *memories: Shared) -> Callable[[bytearray], Any] | None:
    """Return an entry point of a queue's, or None if the runtime is a stored one that lacks it."""
    address = linker.extension_address(name)
    addresses = np.array([each.address for each in memories], np.int64)
    return fast_calls.builtin(name, address, addresses) if address else None


def _taking_a_batch(name: str, plain_name: str, *memories: Shared) -> Callable[[bytearray], Any]:
    """Return an entry point of a queue's. A runtime without extensions must be given the batch's address."""
    if extension := _extension_taking_a_batch(name, *memories):
        return extension
    plain = fast_calls.builtin(plain_name, linker.runtime_address(plain_name))
    addresses = [each.address for each in memories]
    return lambda batch: plain(*addresses, batches.address_of(batch))


def deadline_after(seconds: float) -> ctypes.Array[ctypes.c_int64]:
    """Return a timespec, for a wait on a signal."""
    return (ctypes.c_int64 * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))


def _start(name: str, *arguments: Shared | int) -> threading.Thread:
    """Run a native loop, which never takes the GIL, on a thread that keeps its memory alive."""
    loop = _native(name)

    def serve() -> None:
        local = Shared(abi.LOCAL_MEMORY_BYTES)
        loop(*(value.address if isinstance(value, Shared) else value for value in (*arguments, local)))

    thread = threading.Thread(target=serve, name=f"opdock-{name}", daemon=True)
    thread.start()
    return thread


class _Pool:
    """Workers that help whichever queue has a launch of several blocks. That queue's thread is number 0."""

    def __init__(self, threads: int) -> None:
        self.state = state = Shared(
            abi.POOL_SHARES + threads * abi.LINE, [abi.POOL_WORK, abi.POOL_DONE, abi.POOL_RELEASED]
        )
        state[abi.POOL_THREADS] = threads
        weakref.finalize(self, _stop_pool, state, os.getpid())
        for number in range(1, threads):
            _start("serve_pool", state, number)


def _stop_pool(state: Shared, pid: int) -> None:
    if pid == os.getpid():  # a forked child has the memory, but not the threads
        _native("stop_pool")(state.address)


_pools: weakref.WeakValueDictionary[tuple[int, int], _Pool] = weakref.WeakValueDictionary()


_AWAITED_QUEUE_ENDED = bytearray(b"the stream that it waited for has stopped\n\0")

_WAIT_CONFIG = plugin.LaunchConfig(timeout=0, total_blocks=1)


class NativeQueue:
    """A ring of batches, with a native thread that runs them."""

    def __init__(self, pool: _Pool) -> None:
        self._pool: _Pool | None = pool
        self._pool_state = pool.state
        self._state = Shared(abi.QUEUE_BYTES, [abi.QUEUE_DOORBELL, abi.QUEUE_PROGRESS])
        self._callers_local = Shared(abi.LOCAL_MEMORY_BYTES)
        self.submit: Any = _taking_a_batch("submit_batch", "submit", self._state)
        self.run_if_idle = _taking_a_batch(
            "run_batch_if_idle", "run_if_idle", self._state, self._callers_local
        )
        self.run_if_brief = _extension_taking_a_batch(
            "run_batch_if_brief", self._state, pool.state, self._callers_local
        ) or (lambda batch: False)
        self._reading = threading.Lock()
        self._message: str | None = None
        self._thread: threading.Thread | None = _start("serve_queue", self._state, pool.state)

    def wait(self, count: int, timeout: float) -> int | plugin.Fault:
        deadline = deadline_after(timeout)
        memories = self._state.address, self._pool_state.address
        finished = _native("wait")(*memories, count if timeout else 0, ctypes.addressof(deadline))
        return finished if finished >= 0 else self._fault()

    def prepare_wait(self, other: "NativeQueue", count: int) -> batches.Batch | None:
        if (function := linker.extension_address("await_queue")) is None:
            return None
        words = self._state.address, other._state.address, count, batches.address_of(_AWAITED_QUEUE_ENDED)
        batch = batches.packed([plugin.Launch(function, 1, struct.pack("<4q", *words), (), (), _WAIT_CONFIG)])
        batch.held = other._state
        return batch

    def close(self) -> None:
        _native("stop_queue")(self._state.address, self._pool_state.address)
        if thread := self._thread:
            thread.join()
        # Their finalisers run now, and not on whichever thread drops the queue, in an interrupt's way.
        self._thread = self._pool = None
        if self._state[abi.FAULT_MESSAGE] not in (0, abi.OVERRUN):
            self._fault_message()

    def _fault(self) -> plugin.Fault:
        state = self._state
        return plugin.Fault(state[abi.QUEUE_FINISHED], state[abi.FAULT_LAUNCH], self._error())

    def _error(self) -> plugin.Error:
        state = self._state
        if state[abi.FAULT_MESSAGE] == abi.OVERRUN:
            return plugin.LaunchConfig(timeout=state[abi.FAULT_VALUES] / 1e9).overrun()
        message = self._fault_message()
        kind = plugin.CheckError if message.startswith(abi.CHECK_MARK) else plugin.LaunchError
        reason, _, place = message.removeprefix(abi.CHECK_MARK).rpartition("\n")
        return kind(f"{reason}\n  in block {state[abi.FAULT_BLOCK]}{place}")

    def _fault_message(self) -> str:
        """Return the fault's text, and keep it, since its binary may be unloaded once the queue is closed."""
        state = self._state
        words = (state[abi.FAULT_VALUES + position * abi.WORD] for position in range(abi.MAX_FAULT_VALUES))

        def shown(mark: re.Match[str]) -> str:
            if (word := next(words, None)) is None:
                return " "
            return str(word) if mark[0] == abi.VALUE_MARK else ctypes.string_at(word).decode()

        with self._reading:
            if self._message is None:
                text = ctypes.string_at(state[abi.FAULT_MESSAGE]).decode()
                marks = abi.VALUE_MARK + abi.NAME_MARK * text.startswith(abi.CHECK_MARK)
                self._message = re.sub(f"[{marks}]", shown, text)
            return self._message


class NativeScheduler:
    """Makes one device's batches and queues, which share a pool of threads."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool: _Pool | None = None

    def start(self) -> _Pool:
        """Join the process's pool of this size, or start it. The runtime must be linked."""
        key = os.getpid(), self._threads
        self._pool = self._pool or _pools.get(key) or _pools.setdefault(key, _Pool(self._threads))
        return self._pool

    def stop(self) -> None:
        """Leave the pool. Its workers end once no device uses it."""
        self._pool = None

    def prepare(self, launches: Sequence[plugin.Launch]) -> batches.Batch:
        return batches.packed(launches)

    def prepare_timed(self, launches: Sequence[plugin.Launch], times: Any) -> batches.Batch:
        return batches.packed(launches, times)

    def prepare_unbound(self, launches: Sequence[plugin.UnboundLaunch]) -> plugin.Binder | None:
        return batches.binder(launches)

    def prepare_resizable(self, launch: plugin.UnboundLaunch) -> plugin.Binder | None:
        return batches.resizable_binder(launch)

    def join(self, parts: Sequence[bytearray]) -> batches.Batch:
        return batches.joined(parts)

    # The runtime is linked with the first kernel. Until then, a transfer must not need a compiler.

    def copy_function(self) -> int | None:
        return linker.extension_address("copy_bytes")

    def fill_function(self) -> int | None:
        return linker.extension_address("fill_bytes")

    def create_queue(self) -> NativeQueue:
        return NativeQueue(self.start())
