"""Scatters, and the gathers that read the same places: single elements, or slices by their coordinates."""

import math
from collections.abc import Iterator
from functools import partial

import opdock as od
from opdock import lang
from opdock.plugin import Implementation, Operand
from opdock_numba_fast.tuned import copies
from opdock_numba_fast.tuned.dtypes import (
    BOOL,
    FLOATS,
    INTEGERS,
    ORDERS,
    UINT64,
    Dtypes,
    Function,
    larger,
    smaller,
)
from opdock_numba_fast.tuned.strides import as_integers, block_count, contiguous, offset_of, walk

Places = tuple[tuple[int, ...], tuple[int, ...], int]
"""The kernels' `origins`, `axes` and `row_length`."""


def _place_of(block: od.Block, row: int, indices: od.In, origins: od.In, axes: od.In) -> int:
    """`origins` walks the rows' places without their indices. `axes` has an extent and a stride for each."""
    place, count = offset_of(row, origins), axes.size // 2
    for i in range(count):
        index, extent = indices[row * count + i], axes[2 * i]
        if not -extent <= index < extent:
            block.fail("index {} is out of range; give indices from {} to {}", index, -extent, extent - 1)
        place += (index + extent if index < 0 else index) * axes[2 * i + 1]
    return place


@od.kernel(flat=True)
def take(
    block: od.Block, x: od.In, indices: od.In, y: od.Out, origins: od.In, axes: od.In, row_length: int
) -> None:
    for row in block.range(y.size // row_length):
        place = _place_of(block, row, indices, origins, axes)
        for i in range(row_length):
            y[row * row_length + i] = x[place + i]


def _scatter_kernel(combine: Function) -> od.Kernel:
    @od.kernel(flat=True)
    def scatter(
        block: od.Block,
        updates: od.In,
        indices: od.In,
        y: od.InOut,
        origins: od.In,
        axes: od.In,
        row_length: int,
    ) -> None:
        """Indices may repeat, so the blocks share the columns, and each takes the rows in order."""
        for row in range(indices.size * 2 // axes.size):
            place = _place_of(block, row, indices, origins, axes)
            for i in block.range(row_length):
                y[place + i] = combine(y[place + i], updates[row * row_length + i])

    return scatter


def _elements(call: od.OpCall, x: Operand, indices: Operand) -> Places:
    axis, strides = call.attrs["axis"] % len(x.shape), contiguous(x.shape)
    origins = walk(indices.shape, [0 if i == axis else stride for i, stride in enumerate(strides)])
    return origins, (x.shape[axis], strides[axis]), 1


def _slices(call: od.OpCall, x: Operand, indices: Operand) -> Places:
    first, strides = call.attrs.get("batch_dims", 0), contiguous(x.shape)
    *rows, count = indices.shape
    origins = walk(rows, strides[:first] + [0] * (len(rows) - first))
    axes = tuple(each for axis in range(first, first + count) for each in (x.shape[axis], strides[axis]))
    return origins, axes, math.prod(x.shape[first + count :])


def _tile_gather(places: Function, call: od.OpCall) -> list[od.Tiling]:
    (x, indices), (y,) = call.inputs, call.outputs
    args = as_integers(x), indices, as_integers(y), *places(call, x, indices)
    return [od.Tiling(block_dim=block_count(call.device, y.size), args=args)]


def _tile_scatter(places: Function, call: od.OpCall) -> list[od.Tiling]:
    (x, indices, updates), (y,) = call.inputs, call.outputs
    copying = copies.copy(call.device, x.shape, copies.whole(x), copies.whole(y))
    if call.attrs["reduction"] == "none":
        updates, y = as_integers(updates), as_integers(y)
    *walks, row_length = places(call, x, indices)
    blocks = block_count(call.device, updates.size, row_length // copies.STRIP_LENGTH)
    return [*copying, od.Tiling(block_dim=blocks, args=(updates, indices, y, *walks, row_length))]


_REDUCTIONS: list[tuple[str, Dtypes | None, Function]] = [
    ("none", None, lambda old, new: new),
    ("add", FLOATS, lambda old, new: old + new),
    ("add", (*INTEGERS, *BOOL), lang.wrapping_add),
    ("mul", FLOATS, lambda old, new: old * new),
    ("mul", (*INTEGERS, *BOOL), lang.wrapping_mul),
    *(("max", dtypes, larger(order)) for dtypes, order in ORDERS.items()),
    *(("min", dtypes, smaller(order)) for dtypes, order in ORDERS.items()),
]


def implementations() -> Iterator[Implementation]:
    scatters = [(reduction, dtypes, _scatter_kernel(combine)) for reduction, dtypes, combine in _REDUCTIONS]
    for suffix, places in {"Elements": _elements, "ND": _slices}.items():
        yield Implementation(
            op_type=f"Gather{suffix}", kernels={0: take}, tiling=partial(_tile_gather, places)
        )
        for reduction, dtypes, kernel in scatters:
            yield Implementation(
                op_type=f"Scatter{suffix}",
                dtypes=dtypes,
                attrs={"reduction": reduction},
                kernels={
                    0: kernel,
                    **({copies.Key.ROWS: copies.copy_rows} if dtypes == UINT64 else copies.ROW_KERNELS),
                },
                tiling=partial(_tile_scatter, places),
            )
