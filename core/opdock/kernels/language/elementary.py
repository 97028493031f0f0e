"""Define `exp` and `erf` on vectors. They are written in the kernel language, so all backends agree.

A kernel's digest covers their code and their docstrings. After any change to either, the stored binaries
of the kernels that call them are no longer found.
"""

from opdock.kernels.language.vector_types import Vector
from opdock.kernels.language.vectors import fma, minimum, power_of_two, where

LOG2_E = 1.4426950408889634
LN2_HIGH = 0.693359375  # 9 bits, so its product with an exponent is exact
LN2_LOW = 0.6931471805599453 - LN2_HIGH
ROUNDER = 12582912.0  # 1.5 * 2**23: float32 has no fraction at this size


def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """(m, n) with exp(x) = m * 2**n."""
    n = fma(x, LOG2_E, ROUNDER) - ROUNDER
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x))
    series = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    return fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0), n


def exp(x: Vector, /) -> Vector:
    """e to the power of each lane, within 2 units in the last place."""
    # Lanes that end as 0 would pass through subnormal numbers, which are slow on many processors.
    vanishes = x < -104.0
    mantissa, n = _split_exp(where(vanishes, 0.0, minimum(89.0, x)))
    # Scaling in two steps reaches both infinity and the subnormal numbers.
    half = fma(n, 0.5, ROUNDER) - ROUNDER
    return where(vanishes, 0.0, mantissa * power_of_two(half) * power_of_two(n - half))


def erf(x: Vector, /) -> Vector:
    """The error function of each lane, within 2 units in the last place."""
    size = minimum(4.0, abs(x))
    # Below 1, erf(x) = x + x * near(x * x). From 1 on, erf(x) = 1 - exp(far(x)). Both are minimax fits.
    square = size * size
    near = fma(fma(fma(square, 7.8538104e-05, -0.000801017956), square, 0.00518832624), square, -0.0268538113)
    near = fma(fma(fma(near, square, 0.112835851), square, -0.376126258), square, 0.128379166)
    far = fma(fma(fma(size, 0.00015423214, -0.00263901052), size, 0.0206309094), size, -0.100642721)
    far = fma(fma(fma(far, size, -0.640916039), size, -1.12545929), size, -0.000733615198)
    mantissa, n = _split_exp(far)
    magnitude = fma(-mantissa, power_of_two(n), 1.0)
    return where(size < 1.0, fma(x, near, x), where(x < 0.0, -magnitude, magnitude))
