"""The Python side of SHMEM's native operations and of the copy engine."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from opdock import plugin
from opdock_numba_fast import abi, fast_calls, linker, toolchain
from opdock_numba_fast.queues import Shared, deadline_after

_SUM_KINDS = {np.dtype(name): kind for kind, names in enumerate(abi.SUMMED_DTYPES) for name in names}


class _Native:
    """It stays until the process ends, since threads run in it."""

    def __init__(self) -> None:
        _require_known_layout()
        names = *abi.SHMEM_BUILTINS, *abi.SHMEM_SHORTCUTS, *abi.SHMEM_FUNCTIONS
        self._module = linker.NativeModule(toolchain.compile_shmem(), [f"opdock_{name}" for name in names])
        self._addresses = {name: self._module.functions[f"opdock_{name}"].handle for name in names}
        self.calls: dict[str, Callable[..., Any]] = {
            name: self.builtin(name) for name in abi.SHMEM_BUILTINS
        } | {
            name: ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arity)(self._addresses[name])
            for name, arity in abi.SHMEM_FUNCTIONS.items()
        }

    def builtin(self, name: str, owner: object = None) -> Any:
        return fast_calls.builtin(name, self._addresses[name], owner)


def _require_known_layout() -> None:
    array = np.zeros((4, 3), np.int16)[1:]
    fields = [
        (id(array) + abi.ARRAY_DATA, array.ctypes.data),
        (id(array) + abi.ARRAY_BASE, id(array.base)),
        (id(array) + abi.ARRAY_DTYPE, id(array.dtype)),
        (id(array.dtype) + abi.DTYPE_ITEMSIZE, array.itemsize),
    ]
    if any(ctypes.c_int64.from_address(address).value != value for address, value in fields):
        raise plugin.BackendError(
            f"backend 'numba_fast' does not know the arrays of NumPy {np.__version__}; install NumPy 2"
        )


_loaded = cache(_Native)


def _native() -> _Native:
    with linker.lock:
        return _loaded()


class _JobWords(np.ndarray[Any, Any]):
    live: object  # the words hold only its address


class NativePrimitives:
    def __init__(self) -> None:
        calls = _native().calls
        self.address, self.copy = _native().builtin("address"), calls["copy"]
        self.atomic, self.barrier = calls["atomic"], calls["barrier"]
        self._add_up = calls["add_up"]

    def reduce(
        self, op: str, dtype: np.dtype[Any], targets: Sequence[int], sources: Sequence[int], count: int, /
    ) -> bool:
        if op != "sum" or dtype not in _SUM_KINDS or count * dtype.itemsize % abi.VECTOR_LINE:
            return False
        tables = np.array([targets, sources], np.int64)
        self._add_up(_SUM_KINDS[dtype], *map(self.address, tables), len(sources), count * dtype.itemsize)
        return True

    def shortcuts(self, shifts: Sequence[int], live: dict[int, Any], /) -> plugin.Shortcuts:
        objects = np.ndarray, int, None, live, *map(np.dtype, ("i4", "i8", "u4", "u8"))
        job = np.array([*map(id, objects), len(shifts), *shifts], np.int64).view(_JobWords)
        job.live = live
        return plugin.Shortcuts(*(_native().builtin(name, job) for name in ("put", "get", "update")))


class NativeEngine(plugin.sdma.Rings):
    """One native thread drains all channels. It starts once the query has made their table."""

    def __init__(self) -> None:
        super().__init__()
        self._calls = _native().calls
        self._state = Shared(abi.ENGINE_BYTES)
        for signal in (abi.ENGINE_DOORBELL, abi.ENGINE_PROGRESS):
            self._calls["open_signal"](self._state.address + signal)
        self._ring = partial(self._calls["ring"], self._state.address)
        self._records = range(0)
        self._thread: threading.Thread | None = None

    def fill_table(self, request: np.ndarray[Any, Any]) -> None:
        super().fill_table(request)
        if not self._thread:
            start = self.table.ctypes.data
            self._records = range(start, start + self.table.nbytes, self.table.itemsize)
            self._thread = threading.Thread(target=self._serve, name="opdock-sdma", daemon=True)
            self._thread.start()

    def ring(self, channel: int, tail: int) -> None:
        self._ring(self._records[channel], tail)

    def wait(self, channel: int, left: int, timeout: float) -> None:
        deadline = deadline_after(timeout)
        self._calls["await_channel"](
            self._state.address, self._records[channel], left, ctypes.addressof(deadline)
        )

    def close(self) -> None:
        self._calls["stop_engine"](self._state.address)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _serve(self) -> None:
        self._calls["serve_engine"](self._state.address, self._records.start)
