"""Describe a convolution's window, and store its results, for the kernels that do without `gemm`."""

from typing import NamedTuple

import opdock as od
from opdock import lang
from opdock.library.dtypes import Function
from opdock.library.epilogues import Activation, Epilogue
from opdock.library.images import nhwc_shape


class Axis(NamedTuple):
    """How a window slides along one axis of an image. It is tiling data, with the indices of `pooling`."""

    extent: int
    positions: int
    taps: int
    stride: int
    dilation: int
    padding: int
    """How many zeros lie before the image."""

    @property
    def span(self) -> int:
        """How many pixels one window reaches over."""
        return (self.taps - 1) * self.dilation + 1

    def reach(self, positions: int) -> int:
        """Return how many pixels the windows at so many neighbouring positions reach over."""
        return (positions - 1) * self.stride + self.span


def axes_of(call: od.OpCall) -> tuple[Axis, Axis]:
    """Return how the window of a call of Conv2D slides down, and how it slides across."""
    (x, w, *_), (y,), attrs = call.inputs, call.outputs, call.attrs
    images = nhwc_shape(call, x)[1:3], nhwc_shape(call, y)[1:3]
    down, across = map(Axis, *images, w.shape[2:], attrs["strides"], attrs["dilations"], attrs["pads"][:2])
    return down, across


def first_weight_at(filter_number: int, panel_width: int, depth: int) -> int:
    """Return, in a kernel, where a filter's weights begin among panels that each have `depth` rows."""
    return int(filter_number // panel_width * panel_width * depth + filter_number % panel_width)


def finish_vector(activation: Activation) -> Function:
    """Return a kernel function that adds the residual to biased sums, activates and stores them.

    Its callers load the bias once for many pixels, which the library's `epilogue_function` does not allow.
    """
    activate = activation.apply

    def finish(
        block: od.Block, sums: lang.Vector, epilogue: Epilogue, column: int, at: int, count: int
    ) -> None:
        _, residual, y, parameter = epilogue
        if residual.size:
            sums += residual.load(at, count)
        results = activate(block, sums, parameter, column, at, count)
        if count == block.width:  # masked stores are slow on some processors
            y.store(at, results)
        else:
            y.store(at, results, count)

    return finish


def bias_from(block: od.Block, bias: od.In, column: int, count: int) -> lang.Vector:
    """Return, in a kernel, the bias of some filters, or what changes no sum if there is none."""
    return bias.load(column, count) if bias.size else block.splat(-0.0)


def finish_plane(activation: Activation) -> Function:
    """Return a kernel function that turns `length` sums of one filter into neighbouring NCHW results."""
    finish = finish_vector(activation)

    def finish_pixels(
        block: od.Block, sums: od.In, at: int, length: int, epilogue: Epilogue, filter_number: int, y_at: int
    ) -> None:
        whole, shift = length - length % block.width, epilogue[0][filter_number] if epilogue[0].size else -0.0
        for i in range(0, whole, block.width):
            finish(block, sums.load(at + i) + shift, epilogue, 0, y_at + i, block.width)
        if whole < length:
            rest = length - whole
            finish(block, sums.load(at + whole, rest) + shift, epilogue, 0, y_at + whole, rest)

    return finish_pixels
