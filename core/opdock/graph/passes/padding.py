"""Let a convolution add the zeros that a Pad before it would add."""

from opdock import ops
from opdock.graph.ir.building import reshape
from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.ir.own_operators import view
from opdock.graph.passes.rewriting import Uses, altered, rewritten
from opdock.graph.passes.target import Target
from opdock.graph.sizes.dims import are_always_equal


def fold_padding(graph: Graph, target: Target) -> Graph:
    """Move each Pad of an NCHW image's sides into the convolutions that read it."""
    return rewritten(graph, {ops.conv2d: [_with_own_padding]}, target)


def _with_own_padding(conv: Value, uses: Uses) -> Value | None:
    image = conv.inputs[0]
    pad = image.inputs[0] if image.op is view else image
    if (
        pad.op is not ops.pad
        or not pad.is_computed
        or conv.attrs["layout"] != "NCHW"
        or pad.rank not in (3, 4)
    ):
        return None
    unit = (1,) * (4 - pad.rank)  # a series is an image of one line
    if not are_always_equal(image.shape, (*pad.shape[:2], *unit, *pad.shape[2:])):
        return None
    (x,), before, after = pad.inputs, pad.attrs["before"], pad.attrs["after"]
    if (pad.attrs["mode"], pad.attrs["value"]) != ("constant", 0) or any((*before[:2], *after[:2])):
        return None
    zero = (0,) * len(unit)
    added = *zero, *before[2:], *zero, *after[2:]
    pads = [own + more for own, more in zip(conv.attrs["pads"], added, strict=True)]
    return altered(conv, reshape(x, (*x.shape[:2], *unit, *x.shape[2:])), *conv.inputs[1:], pads=pads)
