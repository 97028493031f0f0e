"""The rule for ConvTranspose, which becomes ordinary convolutions.

With a stride of `s`, output `s * q + p` gets only the taps `p`, `p + s` and so on. So each phase `p` is a
convolution of the image with a part of the weights, and the phases then take turns along the axis. Phases
with equally many taps are the filters of one convolution.
"""

import math
import operator

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, constant, reshape, transposed
from opdock.graph.ir.nodes import Value
from opdock.ops.rules import require_shape
from opdock.ops.windows import Window
from opdock.opset.attributes.windows import transposed_window
from opdock.opset.lowering.shapes import expanded, padded
from opdock.opset.lowering.windows import convolved
from opdock.opset.nodes import Node, Rule


def _conv_transpose(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    _, channels, *image = x.shape
    groups = node.attrs.get("group", 1)
    if groups < 1 or channels % groups or w.shape[0] != channels:
        raise ValueError(
            f"the weights of shape {list(w.shape)} do not fit {channels} channels in {groups} group(s); "
            "give [channels, filters / groups, ...], with channels a multiple of groups"
        )
    require_shape("bias", bias.spec if bias else None, (groups * w.shape[1],))
    return transposed_convolution(x, w, bias, transposed_window(node, image, w.shape[2:]), groups)


def transposed_convolution(x: Value, w: Value, bias: Value | None, window: Window, groups: int) -> Value:
    """Return a transposed convolution, whose window's pads are cut from the full result."""
    by_group = reshape(w, (groups, x.shape[1] // groups, *w.shape[1:]))
    has_taps_in_each_phase = all(map(operator.ge, window.size, window.strides)) and max(window.dilations) == 1
    return (_by_phases if has_taps_in_each_phase else _with_zeros_between)(x, by_group, bias, window)


def _by_phases(x: Value, w: Value, bias: Value | None, window: Window) -> Value:
    """Take weights of shape [groups, channels, filters, *window], with the counts those of one group."""
    rank, (groups, _, filters, *_) = window.rank, w.shape
    # Each phase has so many outputs more than the image has pixels, of which any spare ones are cropped.
    longer = [
        max((taps - after - 1) // stride, 0)
        for taps, stride, after in zip(window.size, window.strides, window.after, strict=True)
    ]

    def joined(chosen: list[range]) -> Value:
        """Return [batch, groups, *phases, filters, *positions], for the chosen phases of the first axes."""
        if (axis := len(chosen)) == rank:
            return _of_phases(x, w, bias, window, chosen, longer)
        stride = window.strides[axis]
        with_more_taps = window.size[axis] % stride
        parts = [
            joined([*chosen, each]) for each in (range(with_more_taps), range(with_more_taps, stride)) if each
        ]
        return apply(ops.concat, *parts, axis=2 + axis) if len(parts) > 1 else parts[0]

    in_turns = [axis for first in range(2, 2 + rank) for axis in (first + rank + 1, first)]
    phases = transposed(joined([]), (0, 1, 2 + rank, *in_turns))
    full = reshape(
        phases, (x.shape[0], groups * filters, *map(operator.mul, phases.shape[3::2], window.strides))
    )
    by_axis = zip(window.size, window.strides, window.after, longer, strict=True)
    after = [taps - pad - (more + 1) * stride for taps, stride, pad, more in by_axis]
    return padded(full, [0, 0, *(-pad for pad in window.before)], [0, 0, *after])


def _of_phases(
    x: Value, w: Value, bias: Value | None, window: Window, phases: list[range], longer: list[int]
) -> Value:
    """Return one convolution for some phases along each axis, which all have equally many taps."""
    rank, (groups, channels, filters, *_) = window.rank, w.shape
    for axis in reversed(range(rank)):
        taps = [range(phase, window.size[axis], window.strides[axis])[::-1] for phase in phases[axis]]
        w = apply(ops.gather, w, constant(taps, np.int64), axis=3 + axis)
    counts, size = w.shape[3::2], w.shape[4::2]
    w = transposed(w, (0, *range(3, w.rank, 2), 2, 1, *range(4, w.rank, 2)))
    all_filters = groups * math.prod(counts) * filters
    if bias:
        spread = expanded(reshape(bias, (groups, 1, filters)), (groups, math.prod(counts), filters))
        bias = reshape(spread, [all_filters])
    dense = Window(size, (1,) * rank, (*(taps - 1 for taps in size), *longer), window.dilations)
    y = convolved(x, reshape(w, (all_filters, channels, *size)), bias, dense, groups)
    return reshape(y, (y.shape[0], groups, *counts, filters, *y.shape[2:]))


def _with_zeros_between(x: Value, w: Value, bias: Value | None, window: Window) -> Value:
    """Convolve the image, with zeros between its pixels, with the flipped weights. That serves any window."""
    (batch, channels, *image), (groups, _, filters, *size) = x.shape, w.shape
    # Each pixel gets an axis of its own, so that padding that axis puts zeros after the pixel.
    pixels = reshape(x, (batch * channels, *(length for extent in image for length in (extent, 1))))
    gaps = [count for stride in window.strides for count in (0, stride - 1)]
    spaced = padded(pixels, [0] * pixels.rank, [0, *gaps])
    spaced = reshape(spaced, (batch, channels, *map(operator.mul, image, window.strides)))
    before = [span - pad - 1 for span, pad in zip(window.spans, window.before, strict=True)]
    after = [
        span - pad - stride
        for span, pad, stride in zip(window.spans, window.after, window.strides, strict=True)
    ]
    framed = padded(spaced, [0, 0, *before], [0, 0, *after])
    flat = reshape(w, (*w.shape[:3], math.prod(size)))
    flipped = apply(ops.slice, flat, starts=[-1], stops=[-(2**62)], steps=[-1], axes=[3])
    weights = reshape(transposed(flipped, (0, 2, 1, 3)), (groups * filters, channels // groups, *size))
    dense = window._replace(strides=(1,) * window.rank, pads=(0,) * len(window.pads))
    return convolved(framed, weights, bias, dense, groups)


RULES: dict[str, Rule] = {"ConvTranspose": _conv_transpose}
