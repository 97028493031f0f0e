"""Calls of each built-in operator, around the edges of vectors, tiles and blocks."""

from opdock.conformance.cases import axes, elements, movement, products, quantised, recurrent

CASES = {
    family.op: family
    for module in (elements, axes, products, recurrent, quantised, movement)
    for family in module.FAMILIES
}
