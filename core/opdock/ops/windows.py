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
    """A window that slides over an image with any number of axes. A tap is one element of the window."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[int, ...]
    """The padding before each axis, and then the padding after each."""
    dilations: tuple[int, ...]
    ceil_mode: bool = False

    @property
    def rank(self) -> int:
        """The number of axes along which it slides."""
        return len(self.size)

    @property
    def before(self) -> tuple[int, ...]:
        """The padding before each axis."""
        return self.pads[: self.rank]

    @property
    def after(self) -> tuple[int, ...]:
        """The padding after each axis."""
        return self.pads[self.rank :]

    @property
    def spans(self) -> tuple[int, ...]:
        """How many pixels it reaches over along each axis, with the gaps that dilation leaves."""
        return tuple((taps - 1) * step + 1 for taps, step in zip(self.size, self.dilations, strict=True))

    def along(self, *axes: int | None) -> "Window":
        """Return the window over only these axes. None adds an axis, along which it covers one pixel."""

        def chosen(items: tuple[int, ...], neutral: int) -> tuple[int, ...]:
            return tuple(neutral if axis is None else items[axis] for axis in axes)

        pads = chosen(self.before, 0) + chosen(self.after, 0)
        return Window(
            chosen(self.size, 1), chosen(self.strides, 1), pads, chosen(self.dilations, 1), self.ceil_mode
        )

    def positions(self, image: tuple[int, ...]) -> tuple[int, ...]:
        """Return how many places the window takes along each axis of an image of this shape."""
        return tuple(self._positions(axis, extent) for axis, extent in enumerate(image))

    def _positions(self, axis: int, extent: int) -> int:
        stride, before, span = self.strides[axis], self.before[axis], self.spans[axis]
        padded = before + extent + self.after[axis]
        count = (padded - span + (stride - 1 if self.ceil_mode else 0)) // stride + 1
        if count < 1:
            raise ValueError(f"the window spans {span}, but the padded image only {padded}; add padding")
        # Rounding up must not add a window that starts beyond the image.
        return count - 1 if self.ceil_mode and (count - 1) * stride >= before + extent else count

    def tap_slices(self, image: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
        """Yield, for each tap in C order, the slices of the padded image that it covers at every position."""
        by_axis = zip(self.spans, self.dilations, self.strides, self.positions(image), strict=True)
        return itertools.product(
            *(
                [slice(first, first + count * stride, stride) for first in range(0, span, dilation)]
                for span, dilation, stride, count in by_axis
            )
        )

    def taps(self, x: Array, padding: float, beyond: float) -> Iterator[Array]:
        """Yield, for each tap in C order, what it covers at every position of channels-last images.

        `beyond` is what a window sees where rounding up takes it past the padding.
        """
        image = x.shape[1:-1]
        x = np.pad(x, [(0, 0), *zip(self.before, self.after, strict=True), (0, 0)], constant_values=padding)
        if self.ceil_mode:
            x = np.pad(x, [(0, 0), *((0, stride) for stride in self.strides), (0, 0)], constant_values=beyond)
        for slices in self.tap_slices(image):
            yield x[(slice(None), *slices)]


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
