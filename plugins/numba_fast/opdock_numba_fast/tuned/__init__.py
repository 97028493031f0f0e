"""The tuned operators. All are written in the kernel language, so `cpu_ref` can check them too."""

from dataclasses import replace
from functools import cache

from opdock.plugin import Implementation
from opdock_numba_fast.tuned import (
    arithmetic,
    attention,
    copies,
    elementwise,
    functions,
    gather,
    nonzero,
    normalisation,
    pooling,
    products,
    reductions,
    resampling,
    rotary,
    scatter,
    searches,
    softmax,
)


@cache
def implementations(vector_width: int) -> tuple[Implementation, ...]:
    families = (
        *(arithmetic, functions, elementwise, copies, gather, scatter, resampling, reductions, searches),
        *(nonzero, softmax, normalisation, pooling, rotary, products, products.Products(vector_width)),
    )
    tuned = [each for family in families for each in family.implementations()]
    return tuple(replace(each, traceable=True) for each in (*tuned, *attention.implementations(vector_width)))
