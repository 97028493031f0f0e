"""Export the functions that a kernel may call, beside Python's own."""

from opdock.kernels.language.blocks import Registers
from opdock.kernels.language.elementary import erf, exp
from opdock.kernels.language.integer_vectors import (
    dot_s8,
    dot_small,
    dot_u8,
    from_bits,
    to_bits,
    to_floats,
    to_ints,
)
from opdock.kernels.language.scalars import wrapping_add, wrapping_mul, wrapping_sub
from opdock.kernels.language.vector_math import cos, log, rsqrt, sigmoid, sin, tanh
from opdock.kernels.language.vector_types import IntVector, Mask, Vector
from opdock.kernels.language.vectors import (
    cumsum_lanes,
    floor,
    fma,
    interleave,
    max_lanes,
    maximum,
    minimum,
    power_of_two,
    round,
    shift_lanes,
    sqrt,
    sum_lanes,
    where,
)

__all__ = [
    "IntVector",
    "Mask",
    "Registers",
    "Vector",
    "cos",
    "cumsum_lanes",
    "dot_s8",
    "dot_small",
    "dot_u8",
    "erf",
    "exp",
    "floor",
    "fma",
    "from_bits",
    "interleave",
    "log",
    "max_lanes",
    "maximum",
    "minimum",
    "power_of_two",
    "round",
    "rsqrt",
    "shift_lanes",
    "sigmoid",
    "sin",
    "sqrt",
    "sum_lanes",
    "tanh",
    "to_bits",
    "to_floats",
    "to_ints",
    "where",
    "wrapping_add",
    "wrapping_mul",
    "wrapping_sub",
]
