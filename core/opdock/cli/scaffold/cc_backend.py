"""The my_backend backend. It compiles each kernel's C with the host's compiler, and runs it on the host.

Replace these parts with your device's, one at a time, and run `opdock conform` after each.
"""

import ctypes
import os
import shlex
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from opdock import plugin
from opdock.kernels import emit

# Without the first two, results could differ from cpu_ref's.
OPTIONS = "-ffp-contract=off -fno-strict-aliasing -std=c99 -O2 -fpeel-loops -fno-math-errno -fPIC -shared"
WORD, ADDRESS = ctypes.c_int64, ctypes.c_void_p
# An entry point takes the arguments, the block's index and count, its local memory, and room for a failure.
ENTRY_POINT = ctypes.CFUNCTYPE(WORD, ADDRESS, WORD, WORD, ADDRESS, WORD, ADDRESS)


@dataclass
class Device:
    """An open device."""

    info: plugin.DeviceInfo
    threads: plugin.HostThreads


def run(
    device: Device, function: Any, entry: emit.Entry, launch: plugin.Launch, cancelled: Callable[[], bool]
) -> None:
    """Fill the address slots of a launch's packed arguments, and run its blocks."""
    words = (WORD * (len(launch.arguments) // 8)).from_buffer_copy(launch.arguments)
    for buffer in launch.buffers:
        words[buffer.slot // 8] = buffer.memory.ctypes.data + buffer.offset
    for tiling_data in launch.placeholders:
        words[tiling_data.slot // 8] = ctypes.addressof(words) + tiling_data.offset

    def run_block(index: int, local_memory: int) -> None:
        config, shown = launch.config, (WORD * 4)()
        if failure := function(
            words, index, config.total_blocks, local_memory, config.local_memory_size, shown
        ):
            raise entry.error(failure, index, shown[:])

    device.threads.run(launch, cancelled, run_block)


class SharedLibrary:
    """A loaded binary. Its function handles are callables, since the backend has no queues of its own."""

    def __init__(self, device: Device, code: bytes, entries: Mapping[str, emit.Entry]) -> None:
        try:
            with tempfile.NamedTemporaryFile(suffix=".so") as file:
                Path(file.name).write_bytes(code)
                self._library = ctypes.CDLL(file.name)
            found = {symbol: ENTRY_POINT((symbol, self._library)) for symbol in entries}
        except (OSError, AttributeError) as error:
            raise ValueError(f"the compiler's output is no C library with the kernels: {error}") from None
        self.functions = {
            symbol: plugin.LoadedFunction(partial(run, device, found[symbol], entry))
            for symbol, entry in entries.items()
        }

    def unload(self) -> None:
        """Unmap the code."""
        ctypes.CDLL(None).dlclose(ADDRESS(self._library._handle))


class Toolchain(emit.SourceToolchain):
    """The compiler that `CC` names, and the system's loader."""

    def __init__(self, device: Device) -> None:
        target = plugin.host_target("my_backend-1")
        try:
            compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
        except ValueError as error:
            raise plugin.ArgumentError(f"CC is {os.environ['CC']!r}: {error}; give a command") from None
        command = [*compiler, *OPTIONS.split(), *([f"-march={target.cpu}"] if target.features else [])]
        super().__init__("my_backend", device.info, emit.GNU_C, target, command)
        self._device = device

    def build(self, path: Path) -> bytes:
        """Compile a source file to a shared library."""
        self.run_compiler(path, "-lm", "-o", path.with_suffix(".so"))
        return path.with_suffix(".so").read_bytes()

    def load_code(self, code: bytes, entries: Mapping[str, emit.Entry]) -> plugin.Module:
        """Load a shared library."""
        return SharedLibrary(self._device, code, entries)


class Backend(plugin.HostMemory):
    """The hooks. Those for memory are inherited. Each may leave out the arguments that it does not need."""

    @plugin.hookimpl
    def opdock_describe(self) -> plugin.BackendInfo:
        info = plugin.DeviceInfo(
            name="my_backend",
            memory_bytes=self.memory_bytes(),
            cores=plugin.host_thread_count(),
            vector_width=plugin.requested_vector_width() or plugin.native_vector_width(),
        )
        return plugin.BackendInfo(
            api_version=1,
            summary="compiles kernels as C",
            devices=[info],
            kernel_forms=[plugin.PYTHON_FORM],
            language_parts=[*plugin.LanguagePart],
        )

    @plugin.hookimpl
    def opdock_open(self) -> Device:
        info = self.opdock_describe().devices[0]
        return Device(info, plugin.HostThreads(info.cores, info.local_memory_bytes))

    @plugin.hookimpl
    def opdock_set_threads(self, device: Device, threads: int) -> None:
        device.threads.close()
        device.info = replace(device.info, cores=threads)
        device.threads = plugin.HostThreads(threads, device.info.local_memory_bytes)

    @plugin.hookimpl
    def opdock_close(self, device: Device) -> None:
        device.threads.close()

    @plugin.hookimpl
    def opdock_toolchain(self, device: Device) -> plugin.Toolchain:
        return Toolchain(device)

    @plugin.hookimpl
    def opdock_register_ops(self, registry: plugin.OpRegistry) -> None:
        registry.add_library()


backend = Backend()
