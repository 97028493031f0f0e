"""The kernels and tilings that elementwise operators share. Each supplies only a function of elements."""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import opdock as od
from opdock.plugin import Implementation, Operand
from opdock_numba_fast.tuned.dtypes import Dtypes, Function
from opdock_numba_fast.tuned.modes import PRECISE
from opdock_numba_fast.tuned.strides import (
    as_integers,
    block_count,
    broadcast,
    ceil_div,
    merged,
    offset_of,
    walk_of,
)


class Key(enum.IntEnum):
    """For a binary operator, which input repeats one element along a row."""

    NEITHER = 0
    FIRST = 1
    SECOND = 2


def named(name: str, function: Callable[..., None]) -> od.Kernel:
    function.__name__ = name
    return od.kernel(function)


# One input


def _with_two_attributes(compute: Function) -> Function:
    count = compute.__code__.co_argcount - 1 if hasattr(compute, "__code__") else 0
    return [lambda x, _, __: compute(x), lambda x, first, _: compute(x, first), compute][count]


def on_vectors(name: str, function: Function) -> od.Kernel:
    compute = _with_two_attributes(function)

    def kernel(block: od.Block, x: od.In, y: od.Out, first: float, second: float) -> None:
        share = block.range(y.size, block.width)
        whole = share.stop - (share.stop - share.start) % block.width
        for i in range(share.start, whole, block.width):
            y.store(i, compute(x.load(i), first, second))
        if whole < share.stop:
            y.store(whole, compute(x.load(whole, share.stop - whole), first, second), share.stop - whole)

    return named(name, kernel)


def on_scalars(name: str, function: Function) -> od.Kernel:
    compute = _with_two_attributes(function)

    def kernel(block: od.Block, x: od.In, y: od.Out, first: float, second: float) -> None:
        for i in block.range(y.size):
            y[i] = compute(x[i], first, second)

    return named(name, kernel)


def _tile_unary(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,), attributes = call.inputs, call.outputs, (*call.attrs.values(), 0.0, 0.0)
    return [od.Tiling(block_dim=block_count(call.device, y.size), args=(x, y, *attributes[:2]))]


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
        block: od.Block, a: od.In, a_at: int, b: od.In, b_at: int, y: od.Out, y_at: int, length: int
    ) -> None:
        whole = length - length % block.width
        for i in range(0, whole, block.width):
            y.store(y_at + i, vector(block, a, a_at, b, b_at, i, block.width))
        if whole < length:
            y.store(y_at + whole, vector(block, a, a_at, b, b_at, whole, length - whole), length - whole)

    return row


def scalar_row(compute: Function, key: Key) -> Function:
    a_step, b_step = _steps(key)

    def row(
        block: od.Block, a: od.In, a_at: int, b: od.In, b_at: int, y: od.Out, y_at: int, length: int
    ) -> None:
        for i in range(length):
            y[y_at + i] = compute(a[a_at + i * a_step], b[b_at + i * b_step])

    return row


def _steps(key: Key) -> tuple[int, int]:
    return int(key is not Key.FIRST), int(key is not Key.SECOND)


def _binary_kernel(name: str, row: Function, key: Key) -> od.Kernel:
    a_step, b_step = _steps(key)

    def kernel(
        block: od.Block, a: od.In, b: od.In, y: od.Out, a_rows: od.In, b_rows: od.In, row_length: int
    ) -> None:
        share = block.range(y.size, block.width)
        at = share.start
        while at < share.stop:
            number, column = at // row_length, at % row_length
            length = min(row_length - column, share.stop - at)
            a_at = offset_of(number, a_rows) + column * a_step
            b_at = offset_of(number, b_rows) + column * b_step
            row(block, a, a_at, b, b_at, y, at, length)
            at += length

    return named(name, kernel)


def _rows(inputs: Sequence[Operand], y: Operand) -> tuple[list[tuple[int, ...]], int, list[int]]:
    """Each input's walk over the rows, the length of a row, and each input's step along it."""
    axes = merged(y.shape, *(broadcast(x.shape, len(y.shape)) for x in inputs))
    *rows, (length, *steps) = axes or [(1,) * (1 + len(inputs))]
    return [walk_of(rows, position) for position in range(len(inputs))], length, steps


def _tile_binary(call: od.OpCall) -> list[od.Tiling]:
    (y,) = call.outputs
    walks, length, (a_step, b_step) = _rows(call.inputs, y)
    key = Key.FIRST if a_step == 0 else Key.SECOND if b_step == 0 else Key.NEITHER
    return [
        od.Tiling(key=key, block_dim=block_count(call.device, y.size), args=(*call.inputs, y, *walks, length))
    ]


def binary(op_type: str, dtypes: Dtypes, make_row: Function, compute: Function) -> Implementation:
    kernels = {int(key): _binary_kernel(op_type.lower(), make_row(compute, key), key) for key in Key}
    return Implementation(
        op_type=op_type,
        dtypes=dtypes,
        kernels=kernels,
        tiling=_tile_binary,
        one_binary=make_row is vector_row,
    )


# Three


def _where_kernel(a_step: int, b_step: int) -> od.Kernel:
    @od.kernel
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
