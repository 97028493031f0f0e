"""The tuned operators. All are written in the kernel language, so `cpu_ref` can check them too."""

from functools import cache

from opdock.plugin import Implementation
from opdock_numba_fast.tuned import copies, elementwise, gather, normalisation, pooling, sums
from opdock_numba_fast.tuned.products import Products


@cache
def implementations(vector_width: int) -> tuple[Implementation, ...]:
    families = elementwise, copies, gather, sums, normalisation, pooling, Products(vector_width)
    return tuple(implementation for family in families for implementation in family.implementations())
