"""Compute exponentials in fewer steps than `lang.exp`, whose code must stay as stored kernels know it."""

from opdock.kernels import lang
from opdock.kernels.language.vector_math import doubled_exp

LEAST, MOST = -104.0, 89.0
"""Beyond these, `exp` rounds to 0 and to infinity in float32."""


def exp(x: lang.Vector) -> lang.Vector:
    """Return e to the power of each lane, within 2 units in the last place."""
    # The last product undoes the doublings, and so reaches both the subnormal numbers and infinity.
    is_negative = x < 0.0
    scaled = doubled_exp(lang.minimum(MOST, x), lang.where(is_negative, 32.0, -32.0))
    return lang.where(x < LEAST, 0.0, scaled) * lang.where(is_negative, 2.0**-32, 2.0**32)


def softmax_weight(x: lang.Vector) -> lang.Vector:
    """Return `exp(x) * 2**32`, for x up to 0. The factor cancels, and keeps every weight a normal number."""
    return lang.where(x < LEAST, 0.0, doubled_exp(x, 32.0))


def attention_weight(x: lang.Vector) -> lang.Vector:
    """Return `exp(x)` for x up to 1, or 0 where that is too small to count, and would be slow to multiply."""
    return lang.where(x < -87.0, 0.0, doubled_exp(x, 0.0))
