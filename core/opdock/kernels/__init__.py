"""Define kernels, their binaries and the files that store them. Nothing here needs a device."""

from opdock.kernels.binaries.store import KernelStore
from opdock.kernels.binaries.values import BinaryFunction, KernelBinary, KernelTask
from opdock.kernels.host.ext_info import ExtInfo, Record, RecordType, ShapeAndType, ShapeKind
from opdock.kernels.host.kernel import HostKernel, HostTask, host_kernel
from opdock.kernels.kernel import Kernel, kernel
from opdock.kernels.language import lang
from opdock.kernels.language.blocks import Block, In, InOut, Out
from opdock.kernels.language.scalars import STAND_INS
from opdock.kernels.program import Program, lowering_digest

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
    "lowering_digest",
]
