"""Link object files into the process, with llvmlite alone."""

import itertools
import os
import platform
import struct
import sys
import threading
import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import llvmlite.binding as llvm

from opdock import plugin
from opdock_numba_fast import abi

PREFETCH_UNIT = 2048
LINKS_PER_LINKER = 64
"""A linker keeps 8 KB for every library that it ever linked, so each is retired in time."""

_ELF_HEADER = struct.Struct("<4s12xHH20xQ10xHH2x")
_ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
_RELOCATABLE = 1

lock = threading.RLock()
"""Held while anything is compiled or linked."""

_attempts = itertools.count()  # the linker takes no name twice, even after a failure
_libraries: weakref.WeakValueDictionary[object, "_Library"] = weakref.WeakValueDictionary()
_runtime: list["_Library"] = []

# A child must not inherit a half-compiled kernel, or the lock of a thread that it lacks.
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


class _Library:
    """Linked code, which goes when this object does."""

    def __init__(self, image: bytes, symbols: Sequence[str]) -> None:
        require_object_file(image)
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        attempt = next(_attempts)
        linker = _linker(attempt // LINKS_PER_LINKER)
        try:
            tracker = builder.link(linker, f"binary-{attempt}")
        except RuntimeError as error:
            raise ValueError(f"it does not link ({' '.join(str(error).split())})") from None
        weakref.finalize(self, _unlink, tracker, linker).atexit = False
        self.addresses: dict[str, int] = {symbol: tracker[symbol] for symbol in symbols}
        with llvm.ObjectFileRef.from_data(image) as parsed:
            self.code_bytes: int = sum(section.size() for section in parsed.sections() if section.is_text())


class NativeModule:
    """One device's hold on a library. The devices of a process share the code."""

    def __init__(self, image: bytes, symbols: Sequence[str]) -> None:
        with lock:
            key = image, tuple(symbols)
            library = _libraries[key] = _libraries.get(key) or _Library(image, symbols)
        self._library: _Library | None = library
        prefetch_count = -(-library.code_bytes // PREFETCH_UNIT)
        self.functions = {
            symbol: plugin.LoadedFunction(address, [plugin.EntryPoint(address, prefetch_count)])
            for symbol, address in library.addresses.items()
        }

    def unload(self) -> None:
        with lock:
            self._library = None


def link_runtime(image: bytes) -> None:
    """Link the native runtime. It stays until the process ends, since threads run in it."""
    names = abi.RUNTIME_FUNCTIONS | abi.RUNTIME_BUILTINS
    if b"opdock_bind\0" in image:  # in its table of symbols
        names |= abi.RUNTIME_EXTENSIONS
    with lock:
        if not _runtime:
            _runtime.append(_Library(image, [f"opdock_{name}" for name in names]))


def extension_address(name: str) -> int | None:
    """Return the address of one of `abi.RUNTIME_EXTENSIONS`, or None if no runtime with it is linked."""
    return _runtime[0].addresses.get(f"opdock_{name}") if _runtime else None


def runtime_address(name: str) -> int:
    return _runtime[0].addresses[f"opdock_{name}"]


def require_object_file(image: bytes) -> None:
    """Raise `ValueError` for bytes that are no object for this processor. LLVM might end the process."""
    wanted = _ELF_MACHINES.get(platform.machine())
    if sys.platform != "linux" or not wanted:
        return
    magic, kind, machine, table, entry_size, entries = _ELF_HEADER.unpack_from(image.ljust(_ELF_HEADER.size))
    if (magic, kind) != (b"\x7fELF", _RELOCATABLE) or table + entry_size * entries > len(image):
        raise ValueError("it is not a whole ELF object file")
    if machine != wanted:
        raise ValueError(
            f"it is for another CPU: its ELF machine is {machine}, and this {platform.machine()} is {wanted}"
        )


def _unlink(tracker: Any, linker: Any) -> None:
    """It takes the linker so that this outlives the tracker."""
    tracker.close()


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """Return a linker that uses JITLink, which maps all the sections of an object in one piece.

    Code reaches its constants by 32-bit offsets. RuntimeDyld, the default, maps each kind of section by
    itself, and aborts the process if a tensor of 2 GiB happens to lie between two of them.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
