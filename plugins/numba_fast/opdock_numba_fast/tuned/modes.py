"""What the faster impl modes do: shorter polynomials, and kernels that are compiled for one shape."""

from collections.abc import Iterator
from dataclasses import replace

import opdock as od
from opdock import lang
from opdock.library import catalogue
from opdock.library.access import DIRECT
from opdock.library.dtypes import VECTOR_DTYPES
from opdock.library.elementwise.functions import ElementFunction
from opdock.library.elementwise.maps import mapping
from opdock.plugin import Implementation

FAST = od.OpImplMode.HIGH_PERFORMANCE

LOG2_E = 1.4426950408889634
ROUNDER = 12582912.0  # 1.5 * 2**23: float32 has no fraction at this size
ROUGH_GELU_EDGE = 4.25


def rough_exp(x: lang.Vector) -> lang.Vector:
    """Within 5e-6 of the result. Below -86 it gives 0."""
    vanishes = x < -86.0
    bounded = lang.where(vanishes, 0.0, lang.minimum(89.0, x))
    n = lang.fma(bounded, LOG2_E, ROUNDER) - ROUNDER
    r = lang.fma(bounded, LOG2_E, -n)
    # A minimax fit of 2 * 2**r. The factor 2 keeps the exponent in range up to infinity.
    doubled = lang.fma(lang.fma(lang.fma(r, 0.0191657106, 0.111812861), r, 0.480481972), r, 1.38624839)
    return lang.where(vanishes, 0.0, lang.fma(doubled, r, 2.0) * lang.power_of_two(n - 1.0))


def rough_gelu(x: lang.Vector) -> lang.Vector:
    """Within 1e-4, or for x above 1, within 1e-4 of x."""
    bounded = lang.minimum(ROUGH_GELU_EDGE, x)
    square = bounded * bounded
    # A minimax fit of the normal distribution function.
    series = lang.fma(lang.fma(square, 4.76080184e-11, -4.69414662e-09), square, 2.04883019e-07)
    series = lang.fma(lang.fma(series, square, -5.26670902e-06), square, 8.98213309e-05)
    series = lang.fma(lang.fma(series, square, -0.00108791716), square, 0.00975214857)
    series = lang.fma(lang.fma(series, square, -0.066254057), square, 0.398864518)
    return lang.where(x < -ROUGH_GELU_EDGE, 0.0, x * lang.fma(series, bounded, 0.5))


def static(implementation: Implementation) -> Implementation:
    """Its twin for SUPER_PERFORMANCE, in which lengths and strides are constants to the compiler."""

    def tile(call: od.OpCall) -> list[od.Tiling]:
        return [replace(tiling, static=True) for tiling in implementation.tiling(call)]

    return replace(implementation, tiling=tile, impl_mode=od.OpImplMode.SUPER_PERFORMANCE)


def implementations() -> Iterator[Implementation]:
    """Yield those that differ from the library's only in their mode."""
    for op_type, rough in {"Exp": rough_exp, "Gelu": rough_gelu}.items():
        function = ElementFunction(op_type, VECTOR_DTYPES, rough, is_on_vectors=True)
        yield replace(mapping(DIRECT, function, rough.__name__), impl_mode=FAST)
    for each in catalogue.implementations(DIRECT):
        if each.op_type in ("LayerNorm", "RMSNorm") and each.dtypes == VECTOR_DTYPES:
            yield static(each)
