"""Compile objects in other processes, since llvmlite lets only one thread of a process into LLVM."""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import llvmlite

from opdock.plugin import KernelCache
from opdock_numba_fast import linker
from opdock_numba_fast.codegen import objects
from opdock_numba_fast.machine import Processor

_log = logging.getLogger("opdock.compile")


@contextmanager
def compiling(
    cache: KernelCache, texts: Mapping[str, str], processor: Processor, workers: int
) -> Iterator[None]:
    """Compile assembly into the kernel cache, by key, while the `with` block runs, and then wait for that.

    This only saves time. Whatever a worker fails to make is compiled in this process once it is needed.
    """
    with ThreadPoolExecutor(workers, "opdock-compile") as pool:
        try:
            # The longest comes first, so that no core is left with it at the end.
            for key in sorted(texts, key=lambda key: -len(texts[key])):
                pool.submit(_compile_into_cache, cache, key, texts[key], processor)
        except RuntimeError as error:
            _log.info("kernels are compiled one by one, since no thread can start (%s)", error)
        try:
            yield
        except BaseException:
            pool.shutdown(cancel_futures=True)
            raise


def can_start_workers() -> bool:
    """Return whether `sys.executable` is Python. In a frozen application, it is the application itself."""
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def _compile_into_cache(cache: KernelCache, key: str, text: str, processor: Processor) -> None:
    try:
        cache.get(key, partial(_run_worker, text, processor))
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        _log.info("a worker failed, so its kernel is compiled in this process (%s)", error)


def _run_worker(text: str, processor: Processor) -> bytes:
    # The worker sees the standard library and this process's llvmlite, whatever the current folder holds.
    environment = os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parents[1])}
    command = [sys.executable, "-P", "-S", objects.__file__, *processor]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True, env=environment)
    linker.require_object_file(done.stdout)  # a wrapper around Python may have printed something first
    return done.stdout
