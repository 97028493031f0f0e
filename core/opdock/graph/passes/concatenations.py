"""Let a convolution read the parts of a concatenation where they lie, so that nothing copies them.

A convolution of joined channels is the sum of one convolution for each part, with that part's share of the
weights. Each of those takes the one before it as its residual.
"""

import math

from opdock import ops
from opdock.graph.ir.building import apply, reshape
from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.ir.own_operators import view
from opdock.graph.passes.rewriting import Uses, altered, rewritten
from opdock.graph.passes.target import Target
from opdock.graph.sizes.dims import are_always_equal, is_symbolic

LEAST_DEPTH = 64
"""A part with fewer terms in each sum would spend more on its stores than the copy took."""


def convolve_concatenated_parts(graph: Graph, target: Target) -> Graph:
    """Replace each convolution of a concatenation of channels by a chain of convolutions, where that pays."""
    return rewritten(graph, {ops.conv2d: [_part_by_part]}, target)


def _part_by_part(conv: Value, uses: Uses) -> Value | None:
    image, w, bias, _ = conv.inputs
    joined = image.inputs[0] if image.op is view else image  # a series is viewed as an image of one line
    if joined.op is not ops.concat or uses[image] > 1 or uses[joined] > 1:
        return None
    if joined.attrs["axis"] % joined.rank != 1 or not are_always_equal(joined.shape[:2], image.shape[:2]):
        return None
    # The partial sums have the dtype of the result, so a narrow one would round each of them.
    if (conv.attrs["layout"], conv.attrs["groups"]) != ("NCHW", 1) or conv.dtype.itemsize < 4:
        return None
    if not w.is_constant or not _pays(joined, w):
        return None
    first = 0
    sums: Value | None = conv.inputs[3]  # the first part takes the convolution's own residual
    for part in joined.sources:
        stop = first + part.shape[1]
        share = apply(ops.slice, w, starts=[first], stops=[stop], axes=[1])
        part_image = reshape(part, (*part.shape[:2], *image.shape[2:]))
        activation = conv.attrs["activation"] if stop == w.shape[1] else "none"
        sums = altered(conv, part_image, share, bias, sums, activation=activation)
        first, bias = stop, None
    return sums


def _pays(joined: Value, w: Value) -> bool:
    """Return whether each part is deep enough, and the partial sums are no larger than the copy would be."""
    parts, (filters, channels, *window) = joined.sources, w.shape
    if any(part.follows_from_sizes or is_symbolic([part.shape[1]]) for part in parts):
        return False
    are_deep = all(part.shape[1] * math.prod(window) >= LEAST_DEPTH for part in parts)
    return are_deep and (len(parts) - 1) * filters <= channels
