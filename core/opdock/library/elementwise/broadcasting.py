"""Apply a function to the elements of two or three inputs, which broadcast.

The output is cut into rows, along which each input either advances or repeats one element.
"""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opdock.kernels import Block, In, Kernel, Out, kernel
from opdock.library.access import Access, should_stream
from opdock.library.dtypes import FLOAT64, VECTOR_DTYPES, Function
from opdock.library.elementwise.binary import BINARY_FUNCTIONS, root, square
from opdock.library.elementwise.functions import ElementFunction
from opdock.library.launches import as_integers, block_count, light_block_count, named
from opdock.library.strides import broadcast, ceil_div, merged, next_rows, offset_of, walk_of
from opdock.plugin import Implementation, OpCall, Operand, Tiling

SHORT_ROW = 64
"""An input that repeats a cycle of rows shorter than this is laid out in local memory, as one long row."""
LEAST_CYCLE, MAX_CYCLE = 1024, 2**14
"""The bounds of that row's length."""
LONG_ROW_VECTORS = 8
CYCLES_PER_BLOCK = 16
"""Fewer would not repay laying the cycle out."""

Row = tuple[In, int]
"""A buffer, and where a row starts in it."""


class Key(enum.IntEnum):
    """Which of two inputs repeats one element along a row, or repeats a cycle of short rows."""

    NEITHER = 0
    FIRST = 1
    SECOND = 2
    FIRST_CYCLES = 3
    SECOND_CYCLES = 4


def _steps(key: Key) -> tuple[int, int]:
    return int(key is not Key.FIRST), int(key is not Key.SECOND)


def _vector_row(access: Access, compute: Function, key: Key) -> Function:
    (a_step, b_step), (load, store, store_whole, _) = _steps(key), access

    def vector(block: Block, a: Row, b: Row, i: int, count: int) -> Any:
        left = load(a[0], a[1] + i, count) if a_step else block.splat(a[0][a[1]])
        right = load(b[0], b[1] + i, count) if b_step else block.splat(b[0][b[1]])
        return compute(left, right)

    def row(block: Block, a: Row, b: Row, y: Out, y_at: int, length: int, streams: int) -> None:
        # A store across two cache lines is slow and cannot stream, so a long row first goes up to an edge.
        head = -y_at % block.width if length >= LONG_ROW_VECTORS * block.width else 0
        whole = length - (length - head) % block.width
        if head:
            store(block, y, y_at, vector(block, a, b, 0, head), head)
        for i in range(head, whole, block.width):
            store_whole(block, y, y_at + i, vector(block, a, b, i, block.width), streams)
        if whole < length:
            store(block, y, y_at + whole, vector(block, a, b, whole, length - whole), length - whole)

    return row


def _scalar_row(compute: Function, key: Key) -> Function:
    a_step, b_step = _steps(key)

    def row(block: Block, a: Row, b: Row, y: Out, y_at: int, length: int, streams: int) -> None:
        for i in block.parallel(range(length)):
            y[y_at + i] = compute(a[0][a[1] + i * a_step], b[0][b[1] + i * b_step])

    return row


def _power_row(access: Access, general: Function) -> Function:
    """Return the row of a power with one exponent. It computes squares and square roots on vectors."""
    squared, rooted = _vector_row(access, square, Key.SECOND), _vector_row(access, root, Key.SECOND)

    def row(block: Block, a: Row, b: Row, y: Out, y_at: int, length: int, streams: int) -> None:
        exponent = b[0][b[1]]
        if exponent == 2.0:
            squared(block, a, b, y, y_at, length, streams)
        elif exponent == 0.5:
            rooted(block, a, b, y, y_at, length, streams)
        else:
            general(block, a, b, y, y_at, length, streams)

    return row


def _rows_kernel(name: str, row: Function, key: Key) -> Kernel:
    a_step, b_step = _steps(key)

    def by_rows(
        block: Block, a: In, b: In, y: Out, a_rows: In, b_rows: In, row_length: int, streams: int
    ) -> None:
        share = block.range(y.size, block.width)
        at = share.start
        while at < share.stop:
            number, column, length, count = next_rows(at, share.stop, row_length, a_rows, b_rows)
            a_at = offset_of(number, a_rows) + column * a_step
            b_at = offset_of(number, b_rows) + column * b_step
            a_row_step, b_row_step = a_rows[1], b_rows[1]
            for _ in range(count):
                row(block, (a, a_at), (b, b_at), y, at, length, streams)
                a_at, b_at, at = a_at + a_row_step, b_at + b_row_step, at + length

    return named(name, by_rows)


def _cycle_kernel(name: str, row: Function, is_first: bool) -> Kernel:
    def by_cycles(
        block: Block, a: In, b: In, y: Out, elements: In, cycle: In, row_length: int, streams: int
    ) -> None:
        laid_out, period = block.local(row_length, np.float32), cycle[0]
        for i in block.parallel(range(period)):
            laid_out[i] = a[offset_of(i, elements)] if is_first else b[offset_of(i, elements)]
        for i in range(period, row_length):
            laid_out[i] = laid_out[i - period]
        for at in block.range(y.size, row_length):
            if is_first:
                row(block, (laid_out, 0), (b, at), y, at, min(row_length, y.size - at), streams)
            else:
                row(block, (a, at), (laid_out, 0), y, at, min(row_length, y.size - at), streams)

    return named(name, by_cycles)


def _rows(inputs: Sequence[Operand], y: Operand) -> tuple[list[tuple[int, ...]], int, list[int]]:
    """Return each input's walk over the rows, the length of a row, and each input's step along it."""
    axes = merged(y.shape, *(broadcast(x.shape, len(y.shape)) for x in inputs))
    *rows, (length, *steps) = axes or [(1,) * (1 + len(inputs))]
    return [walk_of(rows, position) for position in range(len(inputs))], length, steps


def _tile_rows(call: OpCall, count_blocks: Callable[..., int] = block_count) -> list[Tiling]:
    (y,) = call.outputs
    walks, length, (a_step, b_step) = _rows(call.inputs, y)
    key = Key.FIRST if a_step == 0 else Key.SECOND if b_step == 0 else Key.NEITHER
    args = *call.inputs, y, *walks, length, should_stream(call.device, y)
    return [Tiling(key=key, block_dim=count_blocks(call.device, y.size), args=args)]


def _tile_cycles_or_rows(call: OpCall) -> list[Tiling]:
    (a, b), (y,) = call.inputs, call.outputs
    key, small, large = (Key.FIRST_CYCLES, a, b) if a.size < b.size else (Key.SECOND_CYCLES, b, a)
    (_, outer_step), *inner = merged(y.shape, broadcast(small.shape, len(y.shape))) or [(1, 1)]
    period = math.prod(extent for extent, _ in inner)
    length = math.lcm(period, call.device.vector_width) if period < LEAST_CYCLE else period
    length *= ceil_div(LEAST_CYCLE, length)
    repeats = large.size == y.size and not outer_step and inner and inner[-1][0] < SHORT_ROW
    longest = min(MAX_CYCLE, call.device.local_memory_bytes // np.dtype(np.float32).itemsize)
    if not repeats or length > longest or not (most_blocks := y.size // (length * CYCLES_PER_BLOCK)):
        return _tile_rows(call, light_block_count)
    args = a, b, y, walk_of(inner, 0), (period,), length, should_stream(call.device, y)
    return [Tiling(key=key, block_dim=light_block_count(call.device, y.size, most_blocks), args=args)]


def _binary_implementations(access: Access, function: ElementFunction) -> Iterator[Implementation]:
    op_type, dtypes, compute, is_on_vectors = function
    name, keys = op_type.lower(), (Key.NEITHER, Key.FIRST, Key.SECOND)
    rows = {
        key: _vector_row(access, compute, key) if is_on_vectors else _scalar_row(compute, key) for key in keys
    }
    kernels = {int(key): _rows_kernel(name, row, key) for key, row in rows.items()}
    if is_on_vectors:
        for key in (Key.FIRST_CYCLES, Key.SECOND_CYCLES):
            kernels[key] = _cycle_kernel(name, rows[Key.NEITHER], key is Key.FIRST_CYCLES)
        yield Implementation(
            op_type=op_type, dtypes=dtypes, kernels=kernels, tiling=_tile_cycles_or_rows, one_binary=True
        )
    elif compute is math.pow:
        power = {int(Key.SECOND): _rows_kernel(name, _power_row(access, rows[Key.SECOND]), Key.SECOND)}
        yield Implementation(
            op_type=op_type, dtypes=VECTOR_DTYPES, kernels=kernels | power, tiling=_tile_rows
        )
        yield Implementation(op_type=op_type, dtypes=FLOAT64, kernels=kernels, tiling=_tile_rows)
    else:
        yield Implementation(op_type=op_type, dtypes=dtypes, kernels=kernels, tiling=_tile_rows)


def _where_kernel(a_step: int, b_step: int) -> Kernel:
    @kernel(flat=True)
    def where(
        block: Block,
        condition: In,
        a: In,
        b: In,
        y: Out,
        condition_rows: In,
        a_rows: In,
        b_rows: In,
        row_length: int,
        condition_step: int,
    ) -> None:
        share = block.range(y.size)
        for row in range(share.start // row_length, ceil_div(share.stop, row_length)):
            at, condition_at = row * row_length, offset_of(row, condition_rows)
            a_at, b_at = offset_of(row, a_rows), offset_of(row, b_rows)
            for i in block.parallel(range(max(share.start - at, 0), min(share.stop - at, row_length))):
                if_true, if_false = a[a_at + i * a_step], b[b_at + i * b_step]
                y[at + i] = if_true if condition[condition_at + i * condition_step] else if_false

    return where


def _tile_where(call: OpCall) -> list[Tiling]:
    (condition, a, b), (y,) = call.inputs, call.outputs
    walks, length, (condition_step, a_step, b_step) = _rows(call.inputs, y)
    args = condition, *map(as_integers, (a, b, y)), *walks, length, condition_step
    return [Tiling(key=2 * a_step + b_step, block_dim=block_count(call.device, y.size), args=args)]


def implementations(access: Access) -> Iterator[Implementation]:
    for function in BINARY_FUNCTIONS:
        yield from _binary_implementations(access, function)
    kernels = {key: _where_kernel(*divmod(key, 2)) for key in range(4)}
    yield Implementation(op_type="Where", kernels=kernels, tiling=_tile_where)
