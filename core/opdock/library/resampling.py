"""Resize, and pad with a tensor's own elements. Each axis is one pass, by a table in the tiling data."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opdock.kernels import Block, In, Kernel, Out, kernel
from opdock.library import gather
from opdock.library.access import Access
from opdock.library.copies import Copier, whole
from opdock.library.dtypes import (
    FLOATS,
)
from opdock.library.launches import block_count
from opdock.library.strides import around_axis
from opdock.plugin import Implementation, OpCall, Operand, Tiling, resize_taps

Array = np.ndarray[Any, Any]
Pass = Callable[[Operand, Operand, int], Tiling]
WEIGHT_SCALE = 2.0**60
"""Tiling data are integers, so each weight is multiplied by this first."""


def _interpolation_kernel(taps: int) -> Kernel:
    @kernel(flat=True)
    def interpolate(block: Block, x: In, y: Out, sources: In, weights: In, extent: int, columns: int) -> None:
        length = sources.size // taps
        for row in block.parallel(block.range(y.size // columns)):
            first, table = row // length * extent, row % length * taps
            for i in range(columns):
                total = 0.0
                for tap in range(taps):
                    total += (
                        float(weights[table + tap])
                        * (1 / WEIGHT_SCALE)
                        * x[(first + sources[table + tap]) * columns + i]
                    )
                y[row * columns + i] = total

    return interpolate


def _passes(copier: Copier, call: OpCall, axes: list[int], along: Pass, between: Any) -> list[Tiling]:
    """Return a launch for each axis. The last go first if they grow, since their passes are the slowest."""
    (x,), (y,) = call.inputs, call.outputs
    axes = sorted(axes, key=lambda axis: (y.shape[axis] > x.shape[axis], -axis))
    launches = [] if axes else copier.copy(call.device, x.shape, whole(x), whole(y))
    for axis in axes:
        shape = (*x.shape[:axis], y.shape[axis], *x.shape[axis + 1 :])
        target = y if axis == axes[-1] else call.workspace(shape, between)
        launches.append(along(x, target, axis))
        x = target
    return launches


def _table(numbers: Array) -> tuple[int, ...]:
    return tuple(numbers.astype(np.int64).ravel().tolist())


def _tile_pad(copier: Copier, call: OpCall) -> list[Tiling]:
    (x,), widths = call.inputs, list(zip(call.attrs["before"], call.attrs["after"], strict=True))

    def along(source: Operand, target: Operand, axis: int) -> Tiling:
        sources = np.pad(np.arange(x.shape[axis]), widths[axis], call.attrs["mode"])
        return gather.tile_along_axis(call.device, source, _table(sources), target, axis)

    return _passes(copier, call, [axis for axis, width in enumerate(widths) if any(width)], along, x.dtype)


def _tile_resize(copier: Copier, call: OpCall) -> list[Tiling]:
    (x,) = call.inputs
    taps = resize_taps(x.shape, x.dtype, call.attrs)

    def nearest(source: Operand, target: Operand, axis: int) -> Tiling:
        return gather.tile_along_axis(call.device, source, _table(taps[axis].sources), target, axis)

    def interpolated(source: Operand, target: Operand, axis: int) -> Tiling:
        (sources, weights), (_, extent, columns) = taps[axis], around_axis(source.shape, axis)
        blocks = block_count(call.device, target.size * sources.shape[1], target.size // columns)
        args = source, target, _table(sources), _table(weights * WEIGHT_SCALE), extent, columns
        return Tiling(block_dim=blocks, args=args)

    if call.attrs["mode"] == "nearest":
        return _passes(copier, call, list(taps), nearest, x.dtype)
    return _passes(copier, call, list(taps), interpolated, np.promote_types(x.dtype, np.float32))


def implementations(access: Access, copier: Copier) -> Iterator[Implementation]:
    moving = gather.kernels(access) | copier.kernels
    for mode in ("edge", "reflect", "wrap"):
        yield Implementation(
            op_type="Pad", kernels=moving, tiling=partial(_tile_pad, copier), attrs={"mode": mode}
        )
    resize = partial(Implementation, op_type="Resize", tiling=partial(_tile_resize, copier))
    yield resize(kernels=moving, attrs={"mode": "nearest"})
    for mode, taps in {"linear": 2, "cubic": 4}.items():
        kernels = {0: _interpolation_kernel(taps), **copier.kernels}
        yield resize(kernels=kernels, dtypes=FLOATS, attrs={"mode": mode})
