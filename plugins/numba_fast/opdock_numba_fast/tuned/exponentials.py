"""Compute `exp` for arguments that are not positive, which takes fewer steps than `lang.exp`."""

import math

from opdock import lang
from opdock_numba_fast.tuned.modes import LOG2_E, ROUNDER

LN2_HIGH = 0.693359375  # 9 bits, so its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH


def _exp_of_negative(x: lang.Vector, least: float, doublings: float) -> lang.Vector:
    n = lang.fma(x, LOG2_E, ROUNDER) - ROUNDER
    r = lang.fma(n, -LN2_LOW, lang.fma(n, -LN2_HIGH, x))
    series = lang.fma(lang.fma(lang.fma(r, 0.00138145604, 0.0083687352), r, 0.041668389), r, 0.166665211)
    series = lang.fma(lang.fma(lang.fma(series, r, 0.49999994), r, 1.0), r, 1.0)
    return lang.where(x < least, 0.0, series * lang.power_of_two(lang.maximum(-126.0, n + doublings)))


def softmax_weight(x: lang.Vector) -> lang.Vector:
    """Return `exp(x) * 2**32`, for x up to 0. The factor cancels, and keeps every weight a normal number."""
    return _exp_of_negative(x, -104.0, 32.0)


def attention_weight(x: lang.Vector) -> lang.Vector:
    """Return `exp(x)` for x up to 1, or 0 where that is too small to count, and would be slow to multiply."""
    return _exp_of_negative(x, -87.0, 0.0)
