"""Load object files into the process. Numba is imported only if one must be compiled first."""

import hashlib
import importlib.metadata
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from opdock import plugin
from opdock_numba_fast import abi, machine
from opdock_numba_fast.cache import cached

_log = logging.getLogger("opdock.compile")
_lock = threading.RLock()
_libraries: dict[str, Any] = {}
_attempts = itertools.count()  # the linker takes no name twice, even after a failure

# A child must not inherit a half-compiled kernel, or the lock of a thread that it lacks.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def kernel_address(kernel: plugin.KernelCode, dtypes: tuple[np.dtype[Any], ...], width: int) -> int:
    def build() -> bytes:
        _log.info("compiling kernel %s", kernel.name)
        from opdock_numba_fast.compiler.entries import compile_kernel

        return compile_kernel(kernel, dtypes, width)

    content = kernel.body.digest, kernel.parameters, dtypes, width
    return int(_library(content, build, [abi.KERNEL_SYMBOL])[abi.KERNEL_SYMBOL])


def runtime_addresses() -> dict[str, int]:
    def build() -> bytes:
        _log.info("compiling the thread pool")
        from opdock_numba_fast.compiler.entries import compile_runtime

        return compile_runtime()

    library = _library(
        ("runtime", plugin.QUEUE_DEPTH), build, [f"opdock_{name}" for name in abi.RUNTIME_FUNCTIONS]
    )
    return {name: library[f"opdock_{name}"] for name in abi.RUNTIME_FUNCTIONS}


def _library(content: object, build: Callable[[], bytes], symbols: Iterable[str]) -> Any:
    key = hashlib.sha256(repr((_toolchain(), content)).encode()).hexdigest()[:32]
    with _lock:
        if key not in _libraries:
            builder = llvm.JITLibraryBuilder().add_object_img(cached(key, build)).add_current_process()
            for symbol in symbols:
                builder.export_symbol(symbol)
            try:
                _libraries[key] = builder.link(_linker(), f"{key}-{next(_attempts)}")
            except RuntimeError as error:
                raise plugin.UnsupportedError(
                    f"the compiled kernel needs what this processor lacks ({error}); run it on cpu_ref"
                ) from error
        return _libraries[key]


@cache
def _toolchain() -> tuple[str, ...]:
    """All that an object depends on, beside its own source."""
    package = Path(__file__).parent
    sources = b"".join(
        path.read_bytes() for path in [package / "abi.py", *sorted(package.glob("compiler/*.py"))]
    )
    versions = map(importlib.metadata.version, ("numba", "llvmlite"))
    target = llvm.get_process_triple(), machine.cpu_name(), machine.cpu_features()
    return hashlib.sha256(sources).hexdigest(), *versions, *target


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(suppress_errors=True)
