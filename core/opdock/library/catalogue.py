"""Gather the implementations of all built-in operators."""

from dataclasses import replace
from functools import cache
from itertools import chain

from opdock.library import (
    attention,
    channel_norms,
    copies,
    gather,
    nonzero,
    normalisation,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
    rotary,
    scatter,
    searches,
    softmax,
)
from opdock.library.access import Access
from opdock.library.elementwise import broadcasting, maps
from opdock.library.quantised import dynamic, int8_products, nbits_products
from opdock.plugin import Implementation


@cache
def implementations(access: Access) -> tuple[Implementation, ...]:
    """Return the library's implementations for the devices that move vectors in this way."""
    copier = copies.Copier(access)
    found = chain(
        maps.implementations(access),
        broadcasting.implementations(access),
        copies.implementations(copier),
        gather.implementations(access),
        scatter.implementations(copier),
        resampling.implementations(access, copier),
        reductions.implementations(),
        searches.implementations(),
        nonzero.implementations(),
        softmax.implementations(access),
        normalisation.implementations(access),
        channel_norms.implementations(),
        pooling.implementations(access, copier),
        rotary.implementations(),
        products.implementations(access, copier),
        int8_products.implementations(access, copier),
        nbits_products.implementations(access),
        dynamic.implementations(access),
        recurrent.implementations(access),
        attention.implementations(access),
    )
    return tuple(replace(each, traceable=True) for each in found)
