"""The typed intermediate representation (IR) of kernels, from which a backend makes its code.

`Program.lower` gives a verified `Module`. Its functions are graphs of basic blocks in static single
assignment form, in which a block's parameters stand for the values that differ between the jumps to it.
"""

from opdock.kernels.ir.modules import Module, Summary
from opdock.kernels.ir.nodes import (
    BasicBlock,
    Branch,
    Constant,
    Fail,
    Function,
    Instruction,
    Jump,
    Location,
    Operand,
    Return,
    Value,
)
from opdock.kernels.ir.operations import Op
from opdock.kernels.ir.types import Type
from opdock.kernels.ir.verification import verify

__all__ = [
    "BasicBlock",
    "Branch",
    "Constant",
    "Fail",
    "Function",
    "Instruction",
    "Jump",
    "Location",
    "Module",
    "Op",
    "Operand",
    "Return",
    "Summary",
    "Type",
    "Value",
    "verify",
]
