"""Define more functions on vectors. They are written in the kernel language, so all backends agree."""

import math

from opdock.kernels.language.elementary import LN2_HIGH, LN2_LOW, LOG2_E, ROUNDER
from opdock.kernels.language.integer_vectors import from_bits, to_bits, to_floats
from opdock.kernels.language.vector_types import Vector
from opdock.kernels.language.vectors import fma, max_lanes, minimum, shift_lanes, sqrt, where

SMALLEST_NORMAL = 2.0**-126
BITS_OF_SQRT_HALF = 0x3F3504F3
SIGN_BIT = 0x80000000
EXPONENT_BIAS, FRACTION_BITS = 127, 23

HALF_PI_HIGH, HALF_PI_MIDDLE, HALF_PI_LOW = (
    1.5707963705062866,
    -4.371138828673793e-08,
    -1.7151245100058819e-15,
)
"""These are float32 numbers whose sum is pi / 2, to 72 bits."""
LARGEST_QUICK_ANGLE = 100_000.0
"""Up to here, those bits leave a remainder that is accurate even where it nearly vanishes."""


def log(x: Vector, /) -> Vector:
    """Take the natural logarithm of each lane.

    Args:
        x: A vector.

    Returns:
        The logarithms, within 1 unit in the last place. A zero gives -infinity, and a negative lane NaN.
    """
    is_subnormal = x < SMALLEST_NORMAL
    # Split x into 2**n * (1 + f), with 1 + f from sqrt(1/2) to sqrt(2).
    above = to_bits(where(is_subnormal, x * 2.0**23, x)) - BITS_OF_SQRT_HALF
    n = to_floats(above >> 23) - where(is_subnormal, 23.0, 0.0)
    f = from_bits((above & 0x7FFFFF) + BITS_OF_SQRT_HALF) - 1.0
    # log(1 + f) = f + f * f * series(f), which is a minimax fit.
    series = fma(fma(fma(f, -0.0762185901, 0.129044995), f, -0.132429868), f, 0.141818136)
    series = fma(fma(fma(series, f, -0.166090816), f, 0.200019747), f, -0.250015825)
    series = fma(fma(series, f, 0.333333254), f, -0.499999881)
    logarithm = fma(n, LN2_HIGH, f + fma(f * f, series, n * LN2_LOW))
    at_the_ends = where(x == 0.0, -math.inf, where(x > 0.0, x, math.nan))
    return where((x > 0.0) & (x < math.inf), logarithm, at_the_ends)


def doubled_exp(x: Vector, doublings: Vector | float) -> Vector:
    """Return `exp(x) * 2**doublings`, in the lanes where that is well inside the normal numbers."""
    # This sum has no fraction, and its low bits are the biased exponent of the nearest power of two.
    rounder = doublings + (ROUNDER + EXPONENT_BIAS)
    shifted = fma(x, LOG2_E, rounder)
    whole = shifted - rounder
    r = fma(whole, -LN2_LOW, fma(whole, -LN2_HIGH, x))
    series = fma(fma(fma(r, 0.00138145604, 0.0083687352), r, 0.041668389), r, 0.166665211)
    series = fma(fma(fma(series, r, 0.49999994), r, 1.0), r, 1.0)
    return series * from_bits(to_bits(shifted) << FRACTION_BITS)


def tanh(x: Vector, /) -> Vector:
    """Take the hyperbolic tangent of each lane.

    Args:
        x: A vector.

    Returns:
        The results, within 2 units in the last place.
    """
    size, square = abs(x), x * x
    # Near 0 the difference would cancel, so a minimax fit takes over.
    series = fma(fma(square, -0.00571889155, 0.0206530639), square, -0.0537446403)
    series = fma(fma(series, square, 0.133315125), square, -0.333332852)
    # From 10 on the result rounds to 1, so this needs none of the care that `exp` takes of its ends.
    far = 1.0 - 2.0 / (doubled_exp(2.0 * minimum(10.0, size), 0.0) + 1.0)
    magnitude = where(size < 0.625, fma(size * square, series, size), far)
    return from_bits(to_bits(magnitude) | (to_bits(x) & SIGN_BIT))


def sigmoid(x: Vector, /) -> Vector:
    """Compute `1 / (1 + exp(-x))` in each lane, with no overflow.

    Args:
        x: A vector.

    Returns:
        The results, within 3 units in the last place.
    """
    # Both sides of the fraction are 2**64 times their size, which keeps exp(-|x|) a normal number.
    size = abs(x)
    small = where(size > 104.0, 0.0, doubled_exp(-size, 64.0))
    return where(x < 0.0, small, 2.0**64) / (2.0**64 + small)


def rsqrt(x: Vector, /) -> Vector:
    """Take the reciprocal of the square root of each lane.

    Args:
        x: A vector.

    Returns:
        The results, within 2 units in the last place.
    """
    return 1.0 / sqrt(x)


def _sine(x: Vector, quarter_turns: int) -> Vector:
    """Return the sine of `x` plus 0 or 1 quarter turns."""
    rounded = fma(x, 2 / math.pi, ROUNDER)
    n = rounded - ROUNDER
    r = fma(n, -HALF_PI_LOW, fma(n, -HALF_PI_MIDDLE, fma(n, -HALF_PI_HIGH, x)))
    square = r * r
    # Both series are minimax fits for an eighth of a turn.
    odd = fma(fma(fma(square, 2.71756448e-06, -0.000198392561), square, 0.00833332911), square, -0.166666672)
    even = fma(fma(fma(square, 2.43822506e-05, -0.00138866785), square, 0.0416666195), square, -0.5)
    sine, cosine = fma(r * square, odd, r), fma(even, square, 1.0)
    quadrant = to_bits(rounded) + quarter_turns
    unsigned = where((quadrant & 1) == 0, sine, cosine)
    quick = from_bits(to_bits(unsigned) ^ ((quadrant & 2) << 30))
    is_large = abs(x) > LARGEST_QUICK_ANGLE
    if max_lanes(where(is_large, 1.0, 0.0)) == 0.0:
        return quick
    exact = x
    for lane in range(len(x)):
        exact = shift_lanes(exact, -1, math.cos(x[lane]) if quarter_turns else math.sin(x[lane]))
    return where(is_large, exact, quick)


def sin(x: Vector, /) -> Vector:
    """Take the sine of each lane.

    Args:
        x: A vector of angles in radians. One with a lane beyond 100,000 is computed lane by lane.

    Returns:
        The sines, within 2 units in the last place.
    """
    return where(x == 0.0, x, _sine(x, 0))


def cos(x: Vector, /) -> Vector:
    """Take the cosine of each lane.

    Args:
        x: A vector of angles in radians. One with a lane beyond 100,000 is computed lane by lane.

    Returns:
        The cosines, within 2 units in the last place.
    """
    return _sine(x, 1)
