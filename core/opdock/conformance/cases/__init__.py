"""Calls of each built-in operator, around the edges of vectors, tiles and blocks."""

from opdock.conformance.cases import axes, elements, movement, products, quantised

CASES = {
    family.op: family
    for module in (elements, axes, products, quantised, movement)
    for family in module.FAMILIES
}
