"""The kernels and tilings that elementwise operators share. Each supplies only a function of elements."""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import opdock as od
from opdock.plugin import Implementation, Operand
from opdock_numba_fast.tuned.dtypes import Dtypes, Function
from opdock_numba_fast.tuned.modes import PRECISE
from opdock_numba_fast.tuned.moves import put, should_stream
from opdock_numba_fast.tuned.strides import (
    as_integers,
    block_count,
    broadcast,
    ceil_div,
    merged,
    next_rows,
    offset_of,
    walk_of,
)

AT_ONCE, AHEAD = 4, 512
"""Several vectors overlap the steps of a long function, which also needs its input fetched ahead."""
SHORT_ROW, LEAST_CYCLE, MAX_CYCLE = 64, 1024, 2**14
CYCLES_PER_BLOCK = 16
"""Fewer would not repay laying the cycle out."""


class Key(enum.IntEnum):
    """For a binary operator, which input repeats one element along a row, or a cycle of short rows."""

    NEITHER = 0
    FIRST = 1
    SECOND = 2
    FIRST_CYCLES = 3
    SECOND_CYCLES = 4


def named(name: str, function: Callable[..., None]) -> od.Kernel:
    function.__name__ = name
    return od.kernel(flat=True)(function)


# One input


def _with_two_attributes(compute: Function) -> Function:
    count = compute.__code__.co_argcount - 1 if hasattr(compute, "__code__") else 0
    return [lambda x, _, __: compute(x), lambda x, first, _: compute(x, first), compute][count]


def on_vectors(name: str, function: Function) -> od.Kernel:
    compute = _with_two_attributes(function)

    def kernel(block: od.Block, x: od.In, y: od.Out, first: float, second: float, streams: int) -> None:
        share = block.range(y.size, block.width)
        whole = share.stop - (share.stop - share.start) % (AT_ONCE * block.width)
        results = block.registers(1, AT_ONCE)
        for i in range(share.start, whole, AT_ONCE * block.width):
            for j in range(AT_ONCE):
                x.prefetch(i + j * block.width + AHEAD)
                results[0, j] = compute(x.load(i + j * block.width), first, second)
            for j in range(AT_ONCE):
                put(y, i + j * block.width, results[0, j], streams)
        for i in range(whole, share.stop, block.width):
            y.store(i, compute(x.load(i, share.stop - i), first, second), share.stop - i)

    return named(name, kernel)


def on_scalars(name: str, function: Function) -> od.Kernel:
    compute = _with_two_attributes(function)

    def kernel(block: od.Block, x: od.In, y: od.Out, first: float, second: float, streams: int) -> None:
        for i in block.range(y.size):
            y[i] = compute(x[i], first, second)

    return named(name, kernel)


def _tile_unary(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,), attributes = call.inputs, call.outputs, (*call.attrs.values(), 0.0, 0.0)
    args = x, y, *attributes[:2], should_stream(call.device, y)
    return [od.Tiling(block_dim=block_count(call.device, y.size), args=args)]


def unary(op_type: str, dtypes: Dtypes, kernel: od.Kernel, mode: od.OpImplMode = PRECISE) -> Implementation:
    return Implementation(
        op_type=op_type, dtypes=dtypes, kernels={0: kernel}, tiling=_tile_unary, impl_mode=mode
    )


# Two inputs, which broadcast


def vector_row(compute: Function, key: Key) -> Function:
    a_repeats, b_repeats = key is Key.FIRST, key is Key.SECOND

    def vector(block: od.Block, a: od.In, a_at: int, b: od.In, b_at: int, i: int, count: int) -> Any:
        left = block.splat(a[a_at]) if a_repeats else a.load(a_at + i, count)
        right = block.splat(b[b_at]) if b_repeats else b.load(b_at + i, count)
        return compute(left, right)

    def row(
        block: od.Block,
        a: od.In,
        a_at: int,
        b: od.In,
        b_at: int,
        y: od.Out,
        y_at: int,
        length: int,
        streams: int,
    ) -> None:
        whole = length - length % block.width
        for i in range(0, whole, block.width):
            put(y, y_at + i, vector(block, a, a_at, b, b_at, i, block.width), streams)
        if whole < length:
            y.store(y_at + whole, vector(block, a, a_at, b, b_at, whole, length - whole), length - whole)

    return row


def scalar_row(compute: Function, key: Key) -> Function:
    a_step, b_step = _steps(key)

    def row(
        block: od.Block,
        a: od.In,
        a_at: int,
        b: od.In,
        b_at: int,
        y: od.Out,
        y_at: int,
        length: int,
        streams: int,
    ) -> None:
        for i in range(length):
            y[y_at + i] = compute(a[a_at + i * a_step], b[b_at + i * b_step])

    return row


def _steps(key: Key) -> tuple[int, int]:
    return int(key is not Key.FIRST), int(key is not Key.SECOND)


def _binary_kernel(name: str, row: Function, key: Key) -> od.Kernel:
    a_step, b_step = _steps(key)

    def kernel(
        block: od.Block,
        a: od.In,
        b: od.In,
        y: od.Out,
        a_rows: od.In,
        b_rows: od.In,
        row_length: int,
        streams: int,
    ) -> None:
        share = block.range(y.size, block.width)
        at = share.start
        while at < share.stop:
            number, column, length, count = next_rows(at, share.stop, row_length, a_rows, b_rows)
            a_at = offset_of(number, a_rows) + column * a_step
            b_at = offset_of(number, b_rows) + column * b_step
            a_row_step, b_row_step = a_rows[1], b_rows[1]
            for _ in range(count):
                row(block, a, a_at, b, b_at, y, at, length, streams)
                a_at, b_at, at = a_at + a_row_step, b_at + b_row_step, at + length

    return named(name, kernel)


def _cycle_kernel(name: str, row: Function, is_first: bool) -> od.Kernel:
    """The cycle is laid out in local memory, which makes one long row of many short ones."""

    def kernel(
        block: od.Block,
        a: od.In,
        b: od.In,
        y: od.Out,
        elements: od.In,
        cycle: od.In,
        row_length: int,
        streams: int,
    ) -> None:
        laid_out, period = block.local(row_length, np.float32), cycle[0]
        for i in range(period):
            laid_out[i] = a[offset_of(i, elements)] if is_first else b[offset_of(i, elements)]
        for i in range(period, row_length):
            laid_out[i] = laid_out[i - period]
        for at in block.range(y.size, row_length):
            if is_first:
                row(block, laid_out, 0, b, at, y, at, min(row_length, y.size - at), streams)
            else:
                row(block, a, at, laid_out, 0, y, at, min(row_length, y.size - at), streams)

    return named(name, kernel)


def _rows(inputs: Sequence[Operand], y: Operand) -> tuple[list[tuple[int, ...]], int, list[int]]:
    """Return each input's walk over the rows, the length of a row, and each input's step along it."""
    axes = merged(y.shape, *(broadcast(x.shape, len(y.shape)) for x in inputs))
    *rows, (length, *steps) = axes or [(1,) * (1 + len(inputs))]
    return [walk_of(rows, position) for position in range(len(inputs))], length, steps


def _tile_binary(call: od.OpCall) -> list[od.Tiling]:
    (y,) = call.outputs
    walks, length, (a_step, b_step) = _rows(call.inputs, y)
    key = Key.FIRST if a_step == 0 else Key.SECOND if b_step == 0 else Key.NEITHER
    args = *call.inputs, y, *walks, length, should_stream(call.device, y)
    return [od.Tiling(key=key, block_dim=block_count(call.device, y.size), args=args)]


def _tile_binary_vectors(call: od.OpCall) -> list[od.Tiling]:
    (a, b), (y,) = call.inputs, call.outputs
    key, small, large = (Key.FIRST_CYCLES, a, b) if a.size < b.size else (Key.SECOND_CYCLES, b, a)
    (_, outer_step), *inner = merged(y.shape, broadcast(small.shape, len(y.shape))) or [(1, 1)]
    period = math.prod(extent for extent, _ in inner)
    length = math.lcm(period, call.device.vector_width) if period < LEAST_CYCLE else period
    length *= ceil_div(LEAST_CYCLE, length)
    repeats = large.size == y.size and not outer_step and inner and inner[-1][0] < SHORT_ROW
    if not repeats or length > MAX_CYCLE or not (most_blocks := y.size // (length * CYCLES_PER_BLOCK)):
        return _tile_binary(call)
    args = a, b, y, walk_of(inner, 0), (period,), length, should_stream(call.device, y)
    return [od.Tiling(key=key, block_dim=block_count(call.device, y.size, most_blocks), args=args)]


def binary(op_type: str, dtypes: Dtypes, make_row: Function, compute: Function) -> Implementation:
    name, keys = op_type.lower(), (Key.NEITHER, Key.FIRST, Key.SECOND)
    kernels = {int(key): _binary_kernel(name, make_row(compute, key), key) for key in keys}
    if make_row is not vector_row:
        return Implementation(op_type=op_type, dtypes=dtypes, kernels=kernels, tiling=_tile_binary)
    for key in (Key.FIRST_CYCLES, Key.SECOND_CYCLES):
        kernels[key] = _cycle_kernel(name, vector_row(compute, Key.NEITHER), key is Key.FIRST_CYCLES)
    return Implementation(
        op_type=op_type, dtypes=dtypes, kernels=kernels, tiling=_tile_binary_vectors, one_binary=True
    )


# Three


def _where_kernel(a_step: int, b_step: int) -> od.Kernel:
    @od.kernel(flat=True)
    def where(
        block: od.Block,
        condition: od.In,
        a: od.In,
        b: od.In,
        y: od.Out,
        condition_rows: od.In,
        a_rows: od.In,
        b_rows: od.In,
        row_length: int,
        condition_step: int,
    ) -> None:
        share = block.range(y.size)
        for row in range(share.start // row_length, ceil_div(share.stop, row_length)):
            at, condition_at = row * row_length, offset_of(row, condition_rows)
            a_at, b_at = offset_of(row, a_rows), offset_of(row, b_rows)
            for i in range(max(share.start - at, 0), min(share.stop - at, row_length)):
                if_true, if_false = a[a_at + i * a_step], b[b_at + i * b_step]
                y[at + i] = if_true if condition[condition_at + i * condition_step] else if_false

    return where


def _tile_where(call: od.OpCall) -> list[od.Tiling]:
    (condition, a, b), (y,) = call.inputs, call.outputs
    walks, length, (condition_step, a_step, b_step) = _rows(call.inputs, y)
    args = condition, *map(as_integers, (a, b, y)), *walks, length, condition_step
    return [od.Tiling(key=2 * a_step + b_step, block_dim=block_count(call.device, y.size), args=args)]


def implementations() -> Iterator[Implementation]:
    kernels = {key: _where_kernel(*divmod(key, 2)) for key in range(4)}
    yield Implementation(op_type="Where", kernels=kernels, tiling=_tile_where)
