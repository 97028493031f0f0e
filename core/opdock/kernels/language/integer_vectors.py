"""Implement the conversions between the two kinds of vector, and the dot products of bytes, in NumPy."""

from typing import Any

import numpy as np

from opdock.kernels.language.vector_types import INT32_MAX, INT32_MIN, IntVector, Vector
from opdock.kernels.language.vectors import vector_lanes
from opdock.plugin import CheckError

QUAD = 4
"""So many bytes travel in one lane."""


def to_floats(x: IntVector, /) -> Vector:
    """Convert each lane of an integer vector to the nearest float32.

    Args:
        x: An integer vector.

    Returns:
        The vector of floats.
    """
    return Vector(x.lanes.astype(np.float32))


def to_ints(x: Vector, /) -> IntVector:
    """Convert each lane to int32, rounding towards zero.

    Args:
        x: A vector. To round it to the nearest integers, apply `lang.round` first.

    Returns:
        The integer vector. A lane saturates at the ends of int32, and NaN becomes 0.
    """
    wide = np.nan_to_num(vector_lanes(x).astype(np.float64))
    return IntVector(np.clip(wide, INT32_MIN, INT32_MAX).astype(np.int32))


def to_bits(x: Vector, /) -> IntVector:
    """Take the bits of each float32 lane as an int32.

    Args:
        x: A vector.

    Returns:
        The integer vector with the same bits.
    """
    return IntVector(vector_lanes(x).view(np.int32))


def from_bits(x: IntVector, /) -> Vector:
    """Take the bits of each int32 lane as a float32.

    Args:
        x: An integer vector.

    Returns:
        The vector with the same bits.
    """
    return Vector(x.lanes.view(np.float32))


def _products(a: IntVector, a_dtype: type[np.integer[Any]], b: IntVector) -> Any:
    """Return the products of two vectors' bytes, with a row for each lane. Those of `b` are signed."""
    return (a.lanes.view(a_dtype).astype(np.int32) * b.lanes.view(np.int8)).reshape(-1, QUAD)


def dot_u8(sums: IntVector, unsigned: IntVector, signed: IntVector, /) -> IntVector:
    """Add to each lane the four products of its unsigned and its signed bytes, exactly.

    Args:
        sums: The running sums, which wrap around.
        unsigned: Quads of uint8.
        signed: Quads of int8.

    Returns:
        The new sums.
    """
    return IntVector(sums.lanes + _products(unsigned, np.uint8, signed).sum(axis=1, dtype=np.int32))


def dot_s8(sums: IntVector, a: IntVector, b: IntVector, /) -> IntVector:
    """Add to each lane the four products of its signed bytes, exactly.

    Args:
        sums: The running sums, which wrap around.
        a: Quads of int8.
        b: Quads of int8.

    Returns:
        The new sums.
    """
    return IntVector(sums.lanes + _products(a, np.int8, b).sum(axis=1, dtype=np.int32))


def dot_small(sums: IntVector, unsigned: IntVector, signed: IntVector, /) -> IntVector:
    """Do what `dot_u8` does, faster on some processors, for bytes that are known to be small.

    Args:
        sums: The running sums, which wrap around.
        unsigned: Quads of uint8.
        signed: Quads of int8. In each lane, the first two products must add up to an int16, and so must
            the last two.

    Returns:
        The new sums.

    Raises:
        CheckError: On `cpu_ref`, if the sum of a pair does not fit int16.
    """
    pairs = _products(unsigned, np.uint8, signed).reshape(-1, 2).sum(axis=1)
    if (wrong := np.flatnonzero(pairs != pairs.astype(np.int16))).size:
        raise CheckError(
            f"undefined arithmetic: in lane {wrong[0] // 2} of lang.dot_small, two neighbouring products add "
            f"up to {pairs[wrong[0]]}, which does not fit int16; use lang.dot_u8"
        )
    return dot_u8(sums, unsigned, signed)
