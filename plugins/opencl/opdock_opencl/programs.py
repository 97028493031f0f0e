"""Build the emitted OpenCL C for a device, and load the driver's binaries."""

import ctypes
from collections.abc import Mapping
from pathlib import Path

import pyopencl as cl

from opdock import plugin
from opdock.kernels import emit
from opdock_opencl.commands import KernelFunction
from opdock_opencl.hardware import Hardware

ABI = 1
"""It changes whenever the parameters of an entry point do."""


class Program:
    """A loaded binary."""

    def __init__(self, functions: Mapping[str, plugin.LoadedFunction]) -> None:
        self.functions = functions

    def unload(self) -> None:
        """Let go of the kernels. OpenCL releases the program with the last of them."""
        self.functions = {}


class Toolchain(emit.SourceToolchain):
    """The driver's compiler. Its binaries suit only the same kind of device, with the same driver."""

    def __init__(self, hardware: Hardware, context: cl.Context) -> None:
        device = hardware.device
        abi = f"opencl-{ABI}/{device.platform.name}/{device.driver_version}/{hardware.info.name}"
        # Unasked, OpenCL lets a float32 division be off by 2.5 units, and a square root by 3.
        rounds_correctly = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = [
            "-cl-std=CL1.2",
            "-w",
            *(["-cl-fp32-correctly-rounded-divide-sqrt"] if rounds_correctly else []),
        ]
        target = plugin.Target(abi=abi, cpu=hardware.info.name)
        super().__init__("opencl", hardware.info, emit.OPENCL_C, target, options, hardware.work_items)
        self._hardware = hardware
        self._context = context

    def build(self, path: Path) -> bytes:
        """Return the driver's binary of a source file, or raise `CompileError` with its log."""
        try:
            program = self._built(cl.Program(self._context, path.read_text("utf-8")))
        except cl.Error as error:
            raise plugin.CompileError(str(error)) from None
        _finish_compiling(program)
        return bytes(program.binaries[0])

    def load_code(self, code: bytes, entries: Mapping[str, emit.Entry]) -> plugin.Module:
        """Load a binary of the driver's, or raise `ValueError`."""
        try:
            program = self._built(cl.Program(self._context, [self._hardware.device], [code]))
            kernels = {symbol: cl.Kernel(program, symbol) for symbol in entries}
        except cl.Error as error:
            raise ValueError(error) from None
        return Program(
            {
                symbol: plugin.LoadedFunction(KernelFunction(self._context, kernel, entries[symbol]))
                for symbol, kernel in kernels.items()
            }
        )

    def _built(self, program: cl.Program) -> cl.Program:
        # The kernel cache takes the place of pyopencl's.
        return program.build([*self.command], cache_dir=False)


def _finish_compiling(program: cl.Program) -> None:
    """Ask for the size of a program's binary, which is when PoCL makes its machine code.

    pyopencl would hold the GIL for those seconds, and so stop all threads and Ctrl-C. ctypes releases it.
    """
    size = ctypes.c_size_t()
    arguments = cl.program_info.BINARY_SIZES, ctypes.c_size_t(ctypes.sizeof(size)), ctypes.byref(size), None
    ctypes.CDLL(cl._cl.__file__).clGetProgramInfo(ctypes.c_void_p(program.int_ptr), *arguments)
