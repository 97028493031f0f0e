"""Compile and load binaries. A compiler is imported only if the kernel cache lacks something."""

import hashlib
import importlib
import importlib.util
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite

from opdock import kernels, plugin
from opdock_numba_fast import abi, linker, machine
from opdock_numba_fast.codegen import objects
from opdock_numba_fast.codegen.options import Options
from opdock_numba_fast.requirements import has_numba, require_numba

Functions = Mapping[str, plugin.FunctionSource]

LEAST_TEXT_FOR_A_WORKER = 2**14
"""Less assembly than this compiles in about the time that a worker process takes to start."""

_log = logging.getLogger("opdock.compile")
_CACHE = plugin.KernelCache("numba_fast")

_RUNTIME_PREFIX = f"runtime_abi{abi.RUNTIME_ABI}_"
_FIRST_RELEASE_RUNTIME = "runtime_3ccfa75c631e8a26"
"""The runtime of release 0.1.0 has ABI 1, though its id does not say so."""


class NativeToolchain:
    """The compiler and the loader of one device."""

    magic = plugin.Magic.ELF_AIVEC
    lowers_kernels = True

    def __init__(self, options: Options, cores: int, start_pool: Callable[[], object]) -> None:
        self._options = options
        self._cores = cores
        self._start_pool = start_pool

    @property
    def target(self) -> plugin.Target:
        return _target()

    @property
    def runtime_id(self) -> str:
        return _RUNTIME_PREFIX + _digest_of("runtime")[:16]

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

    def compile(self, functions: Functions) -> bytes:
        def compile_now() -> bytes:
            _log_compiling(functions)
            return objects.object_of(self._llvm_text(functions), self._options.processor)

        with linker.lock:
            return _CACHE.get(self._key(functions), compile_now)

    def compile_ahead(self, binaries: Sequence[Functions]) -> AbstractContextManager[None]:
        """Return a context in which other cores compile the larger of these binaries into the cache."""
        missing = {key: functions for functions in binaries if (key := self._key(functions)) not in _CACHE}
        if not missing or self._cores == 1:
            return nullcontext()
        from opdock_numba_fast import workers

        texts = {}
        for key, functions in missing.items() if workers.can_start_workers() else ():
            with suppress(plugin.Error):  # `compile` raises it again, for the call that needs this kernel
                if len(text := self._llvm_text(functions)) >= LEAST_TEXT_FOR_A_WORKER:
                    _log_compiling(functions)
                    texts[key] = text
        return workers.compiling(_CACHE, texts, self._options.processor, self._cores)

    def listings(self) -> Mapping[str, Callable[[Functions], str]]:
        """Return the ways to show a binary as text, by name."""
        processor = self._options.processor
        return {
            "llvm": lambda functions: objects.optimised_text(self._llvm_text(functions), processor),
            "asm": lambda functions: objects.machine_assembly(self._llvm_text(functions), processor),
        }

    def compile_runtime(self) -> bytes:
        return _native_object("the thread pool", "runtime", lambda entries: entries.compile_runtime())

    def start(self, runtime: bytes) -> None:
        linker.link_runtime(runtime)
        self._start_pool()

    def load(self, image: bytes, symbols: Sequence[str], magic: plugin.Magic, metadata: str) -> plugin.Module:
        if magic is plugin.Magic.ELF_AICPU:
            raise ValueError(f"its magic {magic.text} is that of a host kernel")
        return linker.NativeModule(image, symbols)

    def _llvm_text(self, functions: Functions) -> str:
        from opdock_numba_fast.codegen.entries import kernels_text

        return kernels_text(functions, self._options)

    def _key(self, functions: Functions) -> str:
        content = [
            (symbol, kernel.digest, kernel.place, kernel.parameters, dtypes, constants)
            for symbol, (kernel, dtypes, constants) in functions.items()
        ]
        return _key_of(kernels.lowering_digest(), _digest_of("codegen"), self._options, content)


def _log_compiling(functions: Functions) -> None:
    names = dict.fromkeys(source.kernel.name for source in functions.values())
    _log.info("compiling kernel %s", ", ".join(names))


def compile_shmem() -> bytes:
    content = "shmem", sys.implementation.cache_tag, object.__basicsize__
    return _native_object("SHMEM's operations", content, lambda entries: entries.compile_shmem())


def _native_object(what: str, content: object, build: Callable[[Any], bytes]) -> bytes:
    """Return a part of the native runtime, which Numba compiles."""

    def compile_now() -> bytes:
        _log.info("compiling %s", what)
        return build(importlib.import_module("opdock_numba_fast.runtime.entries"))

    require_numba(what)
    with linker.lock:
        return _CACHE.get(
            _key_of(_digest_of("runtime"), _numba_version(), machine.processor(), content), compile_now
        )


def _key_of(*content: object) -> str:
    return hashlib.sha256(repr((llvmlite.__version__, content)).encode()).hexdigest()[:32]


@cache
def _target() -> plugin.Target:
    triple, name, feature_text = machine.processor()
    features = (each[1:] for each in feature_text.split(",") if each.startswith("+"))
    return plugin.Target(abi=f"{triple}/{abi.KERNEL_ABI}", cpu=name, features=tuple(sorted(features)))


@cache
def _digest_of(folder: str) -> str:
    """Return a hash of one of the two compilers' sources, and of what they share."""
    package = Path(__file__).parent
    paths = [package / "abi.py", Path(objects.__file__), *sorted(package.glob(f"{folder}/*.py"))]
    return hashlib.sha256(b"%d" % plugin.QUEUE_DEPTH + b"".join(map(Path.read_bytes, paths))).hexdigest()


@cache
def _numba_version() -> str:
    """Importing Numba, or parsing its metadata, would take longer than all the rest of a warm start."""
    spec: Any = importlib.util.find_spec("numba")
    return Path(spec.origin).with_name("_version.py").read_text()
