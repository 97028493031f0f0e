"""Resize, and padding with a tensor's own elements. Each axis is one pass, by a table in the tiling data."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

import opdock as od
from opdock.plugin import Implementation, Operand
from opdock_numba_fast.tuned import copies, gather
from opdock_numba_fast.tuned.dtypes import FLOATS
from opdock_numba_fast.tuned.strides import around_axis, block_count

Array = np.ndarray[Any, Any]
Pass = Callable[[Operand, Operand, int], od.Tiling]
ONE = 2.0**60
"""Tiling data are integers, so weights are multiples of this one's reciprocal."""


def _interpolation_kernel(taps: int) -> od.Kernel:
    @od.kernel
    def interpolate(
        block: od.Block, x: od.In, y: od.Out, sources: od.In, weights: od.In, extent: int, columns: int
    ) -> None:
        length = sources.size // taps
        for row in block.range(y.size // columns):
            first, table = row // length * extent, row % length * taps
            for i in range(columns):
                total = 0.0
                for tap in range(taps):
                    total += (
                        float(weights[table + tap])
                        * (1 / ONE)
                        * x[(first + sources[table + tap]) * columns + i]
                    )
                y[row * columns + i] = total

    return interpolate


def _passes(call: od.OpCall, axes: list[int], along: Pass, between: Any) -> list[od.Tiling]:
    """The last axes go first if they grow, since their passes are the slowest for each element."""
    (x,), (y,) = call.inputs, call.outputs
    axes = sorted(axes, key=lambda axis: (y.shape[axis] > x.shape[axis], -axis))
    launches = [] if axes else copies.copy(call.device, x.shape, copies.whole(x), copies.whole(y))
    for axis in axes:
        shape = (*x.shape[:axis], y.shape[axis], *x.shape[axis + 1 :])
        target = y if axis == axes[-1] else call.workspace(shape, between)
        launches.append(along(x, target, axis))
        x = target
    return launches


def _table(numbers: Array) -> tuple[int, ...]:
    return tuple(numbers.astype(np.int64).ravel().tolist())


def _tile_pad(call: od.OpCall) -> list[od.Tiling]:
    (x,), widths = call.inputs, list(zip(call.attrs["before"], call.attrs["after"], strict=True))

    def along(source: Operand, target: Operand, axis: int) -> od.Tiling:
        sources = np.pad(np.arange(x.shape[axis]), widths[axis], call.attrs["mode"])
        return gather.along(call.device, source, _table(sources), target, axis)

    return _passes(call, [axis for axis, width in enumerate(widths) if any(width)], along, x.dtype)


def _positions(attrs: Mapping[str, Any], axis: int, old: int) -> Any:
    new, scale, coordinates = (
        attrs["shape"][axis],
        attrs["scales"] and attrs["scales"][axis],
        attrs["coordinates"],
    )
    if new == 1 and coordinates in ("align_corners", "pytorch_half_pixel"):
        return np.zeros(1)
    if coordinates == "align_corners":
        return np.arange(new) * (old - 1) / (new - 1)
    half = 0.5 * (coordinates != "asymmetric")
    return ((np.arange(new) + half) / scale if scale else (np.arange(new) + half) * old / new) - half


def _nearest(call: od.OpCall, x: Operand, y: Operand, axis: int) -> od.Tiling:
    below, fraction = np.divmod(_positions(call.attrs, axis, x.shape[axis]), 1)
    goes_up = {
        "round_prefer_floor": fraction > 0.5,
        "round_prefer_ceil": fraction >= 0.5,
        "ceil": fraction > 0,
    }
    sources = np.clip(below + goes_up.get(call.attrs["rounding"], 0), 0, x.shape[axis] - 1)
    return gather.along(call.device, x, _table(sources), y, axis)


def _interpolated(call: od.OpCall, x: Operand, y: Operand, axis: int) -> od.Tiling:
    _, extent, columns = around_axis(x.shape, axis)
    below, t = np.divmod(_positions(call.attrs, axis, extent), 1)
    a, u = call.attrs["cubic_coefficient"], 1 - t
    cubic = a * t * u * u, u * (1 + t - (a + 2) * t * t), t * (1 + u - (a + 2) * u * u), a * u * t * t
    weights = np.stack((u, t) if call.attrs["mode"] == "linear" else cubic, 1)
    taps = weights.shape[1]
    sources = np.clip(below[:, None] + np.arange(1 - taps // 2, 1 + taps // 2), 0, extent - 1)
    blocks = block_count(call.device, y.size * taps, y.size // columns)
    return od.Tiling(block_dim=blocks, args=(x, y, _table(sources), _table(weights * ONE), extent, columns))


def _tile_resize(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,), scales = call.inputs, call.outputs, call.attrs["scales"]
    axes = [i for i, old in enumerate(x.shape) if old != y.shape[i] or (scales and scales[i] != 1)]
    if call.attrs["mode"] == "nearest":
        return _passes(call, axes, partial(_nearest, call), x.dtype)
    return _passes(call, axes, partial(_interpolated, call), np.promote_types(x.dtype, np.float32))


def implementations() -> Iterator[Implementation]:
    moving = gather.KERNELS | copies.ROW_KERNELS
    yield Implementation(op_type="Pad", kernels=moving, tiling=_tile_pad)
    resize = partial(Implementation, op_type="Resize", tiling=_tile_resize)
    yield resize(kernels=moving, attrs={"mode": "nearest"})
    for mode, taps in {"linear": 2, "cubic": 4}.items():
        kernels = {0: _interpolation_kernel(taps), **copies.ROW_KERNELS}
        yield resize(kernels=kernels, dtypes=FLOATS, attrs={"mode": mode})
