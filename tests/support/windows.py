"""Draw the windows of convolutions and poolings, and follow them pixel by pixel as the specification does."""

import math
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

RANKS = st.sampled_from([2, 1, 3])
BATCHES = st.sampled_from([1, 2, 1, 2, 1, 2, 0])


def integers(count, low, high):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


def spelt(draw, items, default):
    """An attribute whose items are all at their default may be left out."""
    return None if set(items) == {default} and draw(st.booleans()) else items


@dataclass
class Sliding:
    """A window on an image. `attrs` says it as a node does, and the other fields say what that means."""

    image: list
    size: list
    strides: list
    dilations: list
    pads: list
    positions: list
    attrs: dict
    departure: str | None

    def covered(self, position):
        """Yield each tap with its pixel, or with None in the padding. Taps beyond that are left out."""
        rank = len(self.image)
        for tap in np.ndindex(*self.size):
            pixel = [
                position[i] * self.strides[i] + tap[i] * self.dilations[i] - self.pads[i] for i in range(rank)
            ]
            if all(pixel[i] < self.image[i] + self.pads[rank + i] for i in range(rank)):
                is_inside = all(0 <= pixel[i] < self.image[i] for i in range(rank))
                yield tap, tuple(pixel) if is_inside else None


@st.composite
def slidings(draw, form, ranks=RANKS):
    rank = draw(ranks)
    most = 3 if rank < 3 else 2
    size, strides = draw(integers(rank, 1, most)), draw(integers(rank, 1, 3))
    dilations = draw(integers(rank, 1, 2)) if form.has("dilations") and draw(st.booleans()) else [1] * rank
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(size, dilations, strict=True)]
    image = [span + draw(st.integers(0, most + 1)) for span in spans]
    modes = [None, None, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
    auto_pad = draw(st.sampled_from(modes)) if form.has("auto_pad") else None
    ceil_mode = draw(st.sampled_from([None, 0, 1, 1])) if form.has("ceil_mode") else None
    attrs = {"strides": spelt(draw, strides, 1), "auto_pad": auto_pad, "ceil_mode": ceil_mode}
    if form.has("dilations"):
        attrs["dilations"] = spelt(draw, dilations, 1)
    pads, positions, departure = [0] * 2 * rank, [], None
    for i, (extent, stride, span) in enumerate(zip(image, strides, spans, strict=True)):
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            count = math.ceil(extent / stride)
            total = (count - 1) * stride + span - extent
            halves = sorted([max(total, 0) // 2, (max(total, 0) + 1) // 2], reverse=auto_pad == "SAME_LOWER")
            pads[i], pads[rank + i] = halves
            if total < (0 if form.op_type in ("MaxPool", "AveragePool") else -1) or dilations[i] > 1:
                departure = "under SAME, it mishandles dilations, and a stride above the window's size"
        elif auto_pad == "VALID":
            count = (extent - span) // stride + 1
            if ceil_mode:
                departure = "it applies ceil_mode under auto_pad"
        else:
            pads[i], pads[rank + i] = draw(integers(2, 0, size[i] - 1))
            count = (math.ceil if ceil_mode else math.floor)(
                (extent + pads[i] + pads[rank + i] - span) / stride
            ) + 1
            count -= (count - 1) * stride >= extent + pads[i]
        positions.append(count)
    if auto_pad in (None, "NOTSET", ""):
        attrs["pads"] = spelt(draw, pads, 0)
    if rank > 3 and "Pool" in form.op_type:
        departure = "it pools at most three axes"
    return Sliding(image, size, strides, dilations, pads, positions, attrs, departure)


def convolved(x, w, sliding, groups):
    """The convolution in float64."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    y = np.zeros((len(x), len(w), *sliding.positions))
    first_channels = np.arange(len(w)) // (len(w) // groups) * w.shape[1]
    channels = first_channels[:, None] + np.arange(w.shape[1])
    for position in np.ndindex(*sliding.positions):
        for tap, pixel in sliding.covered(position):
            if pixel:
                y[..., *position] += (x[..., *pixel][:, channels] * w[..., *tap]).sum(-1)
    return y


def by_channel(parameter, like):
    """A parameter with an item for each channel, shaped to broadcast over images."""
    return np.reshape(parameter, (-1, *[1] * (like.ndim - 2))).astype(np.float64)
