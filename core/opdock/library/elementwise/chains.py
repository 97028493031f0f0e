"""Describe a chain of elementwise operators as text, which is the one attribute of their fused operator.

The text reads like `t0: float32 = Mul(x0, s1); t1: float32 = LeakyRelu(t0, 0.1)`. Its last step gives the
output. A step's arguments are its operands, and then its attributes. An operand is an earlier step, or an
input, whose number is its position.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

OP_TYPE = "FusedElementwise"
PRODUCT_OP_TYPES = {"MatMulWithChain": "MatMul", "Conv2DWithChain": "Conv2D"}
"""The operators that end a product with a chain, each with the op type of its plain product."""
TENSOR, SCALAR, STEP = "x", "s", "t"
"""The names of an input of any shape, of one with a single element, and of a step begin with these."""
COLUMNS, PRODUCT = "c", "x0"
"""In a chain that is fused into a product, input 0 is that product, and another may vary only by column."""
MAX_STEPS, MAX_INPUTS = 64, 48
"""These bound a kernel's local memory, its parameters and the time that it takes to compile."""

_STEP = re.compile(r"(t\d+): (\w+) = (\w+)\((.*)\)")
_OPERAND = re.compile(rf"[{TENSOR}{SCALAR}{COLUMNS}{STEP}]\d+")


class Step(NamedTuple):
    """One operator of a chain."""

    name: str
    dtype: str
    op_type: str
    operands: tuple[str, ...]
    attributes: tuple[float, ...] = ()
    """They are in the operator's order. Cast has none, and Pow has its exponent if that is a constant."""

    def __str__(self) -> str:
        arguments = ", ".join([*self.operands, *map(repr, self.attributes)])
        return f"{self.name}: {self.dtype} = {self.op_type}({arguments})"


def chain_text(steps: Sequence[Step]) -> str:
    """Return the text of a chain."""
    return "; ".join(map(str, steps))


def steps_of(chain: str) -> list[Step]:
    """Return the steps of a chain's text, or raise ValueError if it is none."""
    steps = []
    for text in chain.split("; "):
        if not (match := _STEP.fullmatch(text)):
            raise ValueError(f"{text!r} is no step of a chain; write it as in 't0: float32 = Neg(x0)'")
        arguments = match[4].split(", ")
        operands = tuple(filter(_OPERAND.fullmatch, arguments))
        attributes = tuple(map(float, arguments[len(operands) :]))
        steps.append(Step(match[1], match[2], match[3], operands, attributes))
    return steps
