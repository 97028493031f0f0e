"""The kernel language. Nothing here needs a device."""

from opdock.kernels import lang
from opdock.kernels.blocks import Block, In, InOut, Out
from opdock.kernels.kernel import Kernel, kernel
from opdock.kernels.program import DTYPES, Program
from opdock.kernels.scalars import STAND_INS

__all__ = ["DTYPES", "STAND_INS", "Block", "In", "InOut", "Kernel", "Out", "Program", "kernel", "lang"]
