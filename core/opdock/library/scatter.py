"""Scatter to single elements or to slices by their coordinates, and gather from the same places."""

import math
from collections.abc import Iterator
from functools import partial

from opdock.kernels import Block, In, InOut, Kernel, Out, kernel, lang
from opdock.library.copies import Copier, whole
from opdock.library.dtypes import (
    BOOL,
    FLOATS,
    INTEGERS,
    ORDERS,
    Dtypes,
    Function,
    larger,
    smaller,
)
from opdock.library.launches import as_integers, block_count
from opdock.library.strides import contiguous, offset_of, walk
from opdock.plugin import Implementation, OpCall, Operand, Tiling

COLUMNS_PER_BLOCK = 1024
"""Each block of a scatter reads all indices, so it must have at least this much of each row."""

Places = tuple[tuple[int, ...], tuple[int, ...], int]
"""The kernels' `origins`, `axes` and `row_length`."""


def _place_of(block: Block, row: int, indices: In, origins: In, axes: In) -> int:
    """Return where a row's indices lead.

    `origins` walks the rows' places without their indices. `axes` has an extent and a stride for each index.
    """
    place, count = offset_of(row, origins), axes.size // 2
    for i in range(count):
        index, extent = indices[row * count + i], axes[2 * i]
        if not -extent <= index < extent:
            block.fail("index {} is out of range; give indices from {} to {}", index, -extent, extent - 1)
        place += (index + extent if index < 0 else index) * axes[2 * i + 1]
    return place


@kernel(flat=True)
def take(block: Block, x: In, indices: In, y: Out, origins: In, axes: In, row_length: int) -> None:
    for row in block.parallel(block.range(y.size // row_length)):
        place = _place_of(block, row, indices, origins, axes)
        for i in range(row_length):
            y[row * row_length + i] = x[place + i]


def _scatter_kernel(combine: Function) -> Kernel:
    @kernel(flat=True)
    def scatter(
        block: Block,
        updates: In,
        indices: In,
        y: InOut,
        origins: In,
        axes: In,
        row_length: int,
    ) -> None:
        """Indices may repeat, so the blocks share the columns, and each takes the rows in order."""
        for row in range(indices.size * 2 // axes.size):
            place = _place_of(block, row, indices, origins, axes)
            for i in block.range(row_length):
                y[place + i] = combine(y[place + i], updates[row * row_length + i])

    return scatter


def _elements(call: OpCall, x: Operand, indices: Operand) -> Places:
    axis, strides = call.attrs["axis"] % len(x.shape), contiguous(x.shape)
    origins = walk(indices.shape, [0 if i == axis else stride for i, stride in enumerate(strides)])
    return origins, (x.shape[axis], strides[axis]), 1


def _slices(call: OpCall, x: Operand, indices: Operand) -> Places:
    first, strides = call.attrs.get("batch_dims", 0), contiguous(x.shape)
    *rows, count = indices.shape
    origins = walk(rows, strides[:first] + [0] * (len(rows) - first))
    axes = tuple(each for axis in range(first, first + count) for each in (x.shape[axis], strides[axis]))
    return origins, axes, math.prod(x.shape[first + count :])


def _tile_gather(places: Function, call: OpCall) -> list[Tiling]:
    (x, indices), (y,) = call.inputs, call.outputs
    args = as_integers(x), indices, as_integers(y), *places(call, x, indices)
    return [Tiling(block_dim=block_count(call.device, y.size), args=args)]


def _tile_scatter(copier: Copier, places: Function, call: OpCall) -> list[Tiling]:
    (x, indices, updates), (y,) = call.inputs, call.outputs
    copying = copier.copy(call.device, x.shape, whole(x), whole(y))
    if call.attrs["reduction"] == "none":
        updates, y = as_integers(updates), as_integers(y)
    *walks, row_length = places(call, x, indices)
    blocks = block_count(call.device, updates.size, row_length // COLUMNS_PER_BLOCK)
    return [*copying, Tiling(block_dim=blocks, args=(updates, indices, y, *walks, row_length))]


_REDUCTIONS: list[tuple[str, Dtypes | None, Function]] = [
    ("none", None, lambda old, new: new),
    ("add", FLOATS, lambda old, new: old + new),
    ("add", (*INTEGERS, *BOOL), lang.wrapping_add),
    ("mul", FLOATS, lambda old, new: old * new),
    ("mul", (*INTEGERS, *BOOL), lang.wrapping_mul),
    *(("max", dtypes, larger(order)) for dtypes, order in ORDERS.items()),
    *(("min", dtypes, smaller(order)) for dtypes, order in ORDERS.items()),
]


def implementations(copier: Copier) -> Iterator[Implementation]:
    scatters = [(reduction, dtypes, _scatter_kernel(combine)) for reduction, dtypes, combine in _REDUCTIONS]
    for suffix, places in {"Elements": _elements, "ND": _slices}.items():
        yield Implementation(
            op_type=f"Gather{suffix}", kernels={0: take}, tiling=partial(_tile_gather, places)
        )
        for reduction, dtypes, scatter in scatters:
            yield Implementation(
                op_type=f"Scatter{suffix}",
                dtypes=dtypes,
                attrs={"reduction": reduction},
                kernels={0: scatter, **copier.kernels},
                tiling=partial(_tile_scatter, copier, places),
            )
