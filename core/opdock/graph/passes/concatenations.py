"""Let a convolution read the parts of a concatenation where they lie, so that nothing copies them.

A convolution of joined channels is the sum of one convolution for each part, with that part's share of the
weights. Each of those takes the one before it as its residual.
"""

import math
from functools import partial

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, reshape
from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.ir.own_operators import view
from opdock.graph.passes.rewriting import Uses, altered, rewritten
from opdock.graph.passes.target import Target
from opdock.graph.sizes.dims import are_always_equal, is_symbolic

LEAST_DEPTH = 64
"""A part with fewer terms in each sum would spend more on its stores than the copy took."""
MOST_PARTS = 4
"""Each part rounds the sums once more."""


def convolve_concatenated_parts(graph: Graph, target: Target) -> Graph:
    """Replace each convolution of a concatenation of channels by a chain of convolutions, where that pays."""
    return rewritten(graph, {ops.conv2d: [partial(_part_by_part, target)]})


def _part_by_part(target: Target, conv: Value, uses: Uses) -> Value | None:
    image, w, bias, _ = conv.inputs
    joined = image.inputs[0] if image.op is view else image  # a series is viewed as an image of one line
    if joined.op is not ops.concat or uses[image] > 1 or uses[joined] > 1:
        return None
    if joined.attrs["axis"] % joined.rank != 1 or not are_always_equal(joined.shape[:2], image.shape[:2]):
        return None
    if not _can_be_cut(conv, target) or not _pays(joined, w):
        return None
    first, sums = 0, None
    for part in joined.sources:
        stop = first + part.shape[1]
        share = apply(ops.slice, w, starts=[first], stops=[stop], axes=[1])
        part_image = reshape(part, (*part.shape[:2], *image.shape[2:]))
        activation = conv.attrs["activation"] if stop == w.shape[1] else "none"
        sums = altered(conv, part_image, share, bias, sums, activation=activation)
        first, bias = stop, None
    return sums


def _can_be_cut(conv: Value, target: Target) -> bool:
    """Return whether cutting a convolution by channels changes only the order of its float32 sums."""
    _, w, _, residual = conv.inputs
    return (
        (conv.attrs["layout"], conv.attrs["groups"]) == ("NCHW", 1)
        and w.is_constant
        and not residual  # the model adds that to the whole sum, and here it would join the first part
        and conv.dtype == np.float32
        # Unlike a formula, a kernel that takes chains sums in float32 anyway, and adds a residual cheaply.
        and target.takes_chain(ops.conv2d, conv.attrs, [])
    )


def _pays(joined: Value, w: Value) -> bool:
    """Return whether the parts are few and deep, and their partial sums no larger than the copy would be."""
    parts, (filters, channels, *window) = joined.sources, w.shape
    # The host would convolve a part that follows from sizes alone, and symbols cannot cut constant weights.
    if any(part.follows_from_sizes or is_symbolic([part.shape[1]]) for part in parts):
        return False
    are_deep = all(part.shape[1] * math.prod(window) >= LEAST_DEPTH for part in parts)
    return are_deep and len(parts) <= MOST_PARTS and (len(parts) - 1) * filters <= channels
