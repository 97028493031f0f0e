"""Export the functions that a kernel may call, beside Python's own."""

from opdock.kernels.language.blocks import Registers
from opdock.kernels.language.elementary import erf, exp
from opdock.kernels.language.scalars import wrapping_add, wrapping_mul, wrapping_sub
from opdock.kernels.language.vectors import (
    Mask,
    Vector,
    fma,
    interleave,
    max_lanes,
    maximum,
    minimum,
    power_of_two,
    sqrt,
    sum_lanes,
    where,
)

__all__ = [
    "Mask",
    "Registers",
    "Vector",
    "erf",
    "exp",
    "fma",
    "interleave",
    "max_lanes",
    "maximum",
    "minimum",
    "power_of_two",
    "sqrt",
    "sum_lanes",
    "where",
    "wrapping_add",
    "wrapping_mul",
    "wrapping_sub",
]
