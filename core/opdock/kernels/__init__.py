"""The kernel language, binaries, the kernel store, host kernels and ext info. Nothing here needs a device."""

from opdock.kernels import lang
from opdock.kernels.binaries import BinaryFunction, KernelBinary, KernelTask
from opdock.kernels.blocks import Block, In, InOut, Out
from opdock.kernels.ext_info import ExtInfo, Record, RecordType, ShapeAndType, ShapeKind
from opdock.kernels.host import HostKernel, HostTask, host_kernel
from opdock.kernels.kernel import Kernel, kernel
from opdock.kernels.program import Program
from opdock.kernels.scalars import STAND_INS
from opdock.kernels.store import KernelStore

__all__ = [
    "STAND_INS",
    "BinaryFunction",
    "Block",
    "ExtInfo",
    "HostKernel",
    "HostTask",
    "In",
    "InOut",
    "Kernel",
    "KernelBinary",
    "KernelStore",
    "KernelTask",
    "Out",
    "Program",
    "Record",
    "RecordType",
    "ShapeAndType",
    "ShapeKind",
    "host_kernel",
    "kernel",
    "lang",
]
