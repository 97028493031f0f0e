"""The geometry of a window that slides over an image, for convolution and pooling."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import numpy as np
from annotated_types import Ge

from opdock.operators.definition import Array

Positive = Annotated[int, Ge(1)]
Padding = Annotated[int, Ge(0)]
Pair = tuple[Positive, Positive]
Pads = tuple[Padding, Padding, Padding, Padding]
"""Top, left, bottom, right."""
Layout = Literal["NCHW", "NHWC"]


class Window(NamedTuple):
    size: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[int, ...]
    dilations: tuple[int, ...]
    ceil_mode: bool = False

    def positions(self, image: tuple[int, ...]) -> tuple[int, ...]:
        """How many places the window takes along the height and the width."""
        return tuple(self._positions(axis, extent) for axis, extent in enumerate(image))

    def _positions(self, axis: int, extent: int) -> int:
        stride, before = self.strides[axis], self.pads[axis]
        padded = before + extent + self.pads[axis + 2]
        span = (self.size[axis] - 1) * self.dilations[axis] + 1
        count = (padded - span + (stride - 1 if self.ceil_mode else 0)) // stride + 1
        if count < 1:
            raise ValueError(f"the window spans {span}, but the padded image only {padded}; add padding")
        # Rounding up must not add a window that starts beyond the image.
        return count - 1 if self.ceil_mode and (count - 1) * stride >= before + extent else count

    def taps(self, x: Array, padding: float, beyond: float) -> Iterator[Array]:
        """For each element of the window in C order, what it covers of an NHWC array at every position.

        `beyond` is what a window sees where rounding up takes it past the padding.
        """
        top, left, bottom, right = self.pads
        rows, columns = self.positions(x.shape[1:3])
        down, across = self.strides
        x = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=padding)
        if self.ceil_mode:
            x = np.pad(x, [(0, 0), (0, down), (0, across), (0, 0)], constant_values=beyond)
        for i, j in itertools.product(*map(range, self.size)):
            yield x[:, i * self.dilations[0] :: down, j * self.dilations[1] :: across][:, :rows, :columns]


def nhwc_shape(shape: tuple[int, ...], layout: Layout) -> tuple[int, ...]:
    if len(shape) != 4:
        raise ValueError(f"the image has rank {len(shape)}; give one of rank 4, laid out as {layout}")
    return tuple(shape[layout.index(axis)] for axis in "NHWC")


def shape_in(layout: Layout, nhwc: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(nhwc["NHWC".index(axis)] for axis in layout)


def to_nhwc(x: Array, layout: Layout) -> Array:
    return x.transpose(nhwc_shape((0, 1, 2, 3), layout))


def from_nhwc(x: Array, layout: Layout) -> Array:
    return x.transpose(shape_in(layout, (0, 1, 2, 3)))
