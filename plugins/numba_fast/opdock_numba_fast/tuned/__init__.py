"""The operators that this backend tunes. It takes all others from the portable library.

They are written in the kernel language, so `cpu_ref` can check them too.
"""

from dataclasses import replace
from functools import cache

from opdock.plugin import Implementation
from opdock_numba_fast.tuned import attention, copies, modes, pooling, reductions, softmax
from opdock_numba_fast.tuned.int8_products import Int8Products
from opdock_numba_fast.tuned.nbits_products import NBitsProducts
from opdock_numba_fast.tuned.products import Products


@cache
def implementations(vector_width: int) -> tuple[Implementation, ...]:
    """Return the tuned implementations for vectors of this many lanes."""
    products = Products(vector_width), Int8Products(vector_width), NBitsProducts(vector_width)
    families = modes, copies, reductions, softmax, pooling, *products
    tuned = [each for family in families for each in family.implementations()]
    return tuple(replace(each, traceable=True) for each in (*tuned, *attention.implementations(vector_width)))
