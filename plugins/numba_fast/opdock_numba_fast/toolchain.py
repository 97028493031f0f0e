"""Compile and load binaries. Numba is imported only if the kernel cache lacks one."""

import hashlib
import importlib
import importlib.util
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from opdock import plugin
from opdock_numba_fast import abi, linker, machine
from opdock_numba_fast.cache import cached
from opdock_numba_fast.requirements import has_numba, require_numba

_log = logging.getLogger("opdock.compile")

_RUNTIME_PREFIX = f"runtime_abi{abi.RUNTIME_ABI}_"
_FIRST_RELEASE_RUNTIME = "runtime_3ccfa75c631e8a26"
"""The runtime of release 0.1.0 has ABI 1, though its id does not say so."""


class NativeToolchain:
    magic = plugin.Magic.ELF_AIVEC

    def __init__(self, vector_width: int, start_pool: Callable[[], object]) -> None:
        self._width = vector_width
        self._start_pool = start_pool

    @property
    def target(self) -> plugin.Target:
        return _target()

    @property
    def runtime_id(self) -> str:
        return _RUNTIME_PREFIX + _compiler_digest()[:16]

    def substitute_runtime(self, stored_ids: Sequence[str]) -> str | None:
        """Return the id of another release's runtime to start in place of ours, or None to compile ours.

        Ours may have mends that a stored one lacks, so it is compiled wherever that can be done.
        """
        if has_numba():
            return None
        usable = [name for name in stored_ids if name.startswith(_RUNTIME_PREFIX)]
        if abi.RUNTIME_ABI == 1 and _FIRST_RELEASE_RUNTIME in stored_ids:
            usable.append(_FIRST_RELEASE_RUNTIME)
        return usable[0] if usable else None

    def compile(self, functions: Mapping[str, plugin.FunctionSource]) -> bytes:
        content = [
            (symbol, kernel.digest, kernel.place, kernel.parameters, dtypes, constants)
            for symbol, (kernel, dtypes, constants) in functions.items()
        ]
        names = ", ".join(dict.fromkeys(source.kernel.name for source in functions.values()))
        return _object(
            f"kernel {names}",
            (content, self._width),
            lambda entries: entries.compile_kernels(functions, self._width),
        )

    def compile_runtime(self) -> bytes:
        return _object("the thread pool", "runtime", lambda entries: entries.compile_runtime())

    def start(self, runtime: bytes) -> None:
        linker.link_runtime(runtime)
        self._start_pool()

    def load(self, image: bytes, symbols: Sequence[str], magic: plugin.Magic, metadata: str) -> plugin.Module:
        if magic is plugin.Magic.ELF_AICPU:
            raise ValueError(f"its magic {magic.text} is that of a host kernel")
        return linker.NativeModule(image, symbols)


def compile_shmem() -> bytes:
    content = "shmem", sys.implementation.cache_tag, object.__basicsize__
    return _object("SHMEM's operations", content, lambda entries: entries.compile_shmem())


def _object(what: str, content: object, build: Callable[[Any], bytes]) -> bytes:
    def compile_now() -> bytes:
        _log.info("compiling %s", what)
        return build(importlib.import_module("opdock_numba_fast.compiler.entries"))

    require_numba(what)
    identity = _compiler_digest(), _versions(), _target(), content
    key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    with linker.lock:
        return cached(key, compile_now)


@cache
def _target() -> plugin.Target:
    features = (name[1:] for name in machine.cpu_features().split(",") if name.startswith("+"))
    return plugin.Target(
        abi=f"{llvm.get_process_triple()}/{abi.KERNEL_ABI}",
        cpu=machine.cpu_name(),
        features=tuple(sorted(features)),
    )


@cache
def _compiler_digest() -> str:
    package = Path(__file__).parent
    paths = [package / "abi.py", *sorted(package.glob("compiler/*.py"))]
    return hashlib.sha256(b"%d" % plugin.QUEUE_DEPTH + b"".join(map(Path.read_bytes, paths))).hexdigest()


@cache
def _versions() -> list[str]:
    """Importing Numba, or parsing its metadata, would take longer than all the rest of a warm start."""
    spec: Any = importlib.util.find_spec("numba")
    return [Path(spec.origin).with_name("_version.py").read_text(), llvmlite.__version__]
