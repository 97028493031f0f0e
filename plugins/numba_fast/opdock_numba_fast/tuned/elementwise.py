"""Elementwise kernels. A new operator needs a function on vectors, one on scalars, or both."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import opdock as od
from opdock import lang
from opdock.kernels import DTYPES
from opdock.plugin import Implementation
from opdock_numba_fast.tuned.modes import FAST, PRECISE, rough_exp, rough_gelu
from opdock_numba_fast.tuned.strides import block_count, broadcast, merged, offset_of, walk_of

Function = Callable[..., Any]
VECTOR_DTYPES = np.float32, np.float16
# Kernels load uint64 as signed, so it serves only where the sign makes no difference.
ORDERED_INTEGERS = [dtype for dtype in DTYPES if dtype.kind in "iu" and dtype != np.uint64]
INTEGERS = [*ORDERED_INTEGERS, np.dtype(np.uint64)]


class Key(enum.IntEnum):
    """For a binary operator, which input repeats one element along a row."""

    NEITHER = 0
    FIRST = 1
    SECOND = 2


# Kernel factories


def named(name: str, function: Callable[..., None]) -> od.Kernel:
    function.__name__ = name
    return od.kernel(function)


def _unary_on_vectors(name: str, compute: Function) -> od.Kernel:
    def kernel(block: od.Block, x: od.In, y: od.Out) -> None:
        share = block.range(y.size, block.width)
        whole = share.stop - (share.stop - share.start) % block.width
        for i in range(share.start, whole, block.width):
            y.store(i, compute(x.load(i)))
        if whole < share.stop:
            y.store(whole, compute(x.load(whole, share.stop - whole)), share.stop - whole)

    return named(name, kernel)


def _unary_on_scalars(name: str, compute: Function) -> od.Kernel:
    def kernel(block: od.Block, x: od.In, y: od.Out) -> None:
        for i in block.range(y.size):
            y[i] = compute(x[i])

    return named(name, kernel)


def _vector_row(compute: Function, key: Key) -> Function:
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


def _scalar_row(compute: Function, key: Key) -> Function:
    a_step, b_step = _steps(key)

    def row(
        block: od.Block, a: od.In, a_at: int, b: od.In, b_at: int, y: od.Out, y_at: int, length: int
    ) -> None:
        for i in range(length):
            y[y_at + i] = compute(a[a_at + i * a_step], b[b_at + i * b_step])

    return row


def _power_row(compute: Function, key: Key) -> Function:
    """Squares and square roots, which is what models use powers for, run on vectors."""
    general, squared, rooted = _scalar_row(compute, key), _vector_row(_square, key), _vector_row(_root, key)

    def row(
        block: od.Block, a: od.In, a_at: int, b: od.In, b_at: int, y: od.Out, y_at: int, length: int
    ) -> None:
        if b[b_at] == 2.0:
            squared(block, a, a_at, b, b_at, y, y_at, length)
        elif b[b_at] == 0.5:
            rooted(block, a, a_at, b, b_at, y, y_at, length)
        else:
            general(block, a, a_at, b, b_at, y, y_at, length)

    return row if key is Key.SECOND else general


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


# Tiling


def _tile_unary(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    return [od.Tiling(block_dim=block_count(call.device, y.size), args=(x, y))]


def _tile_binary(call: od.OpCall) -> list[od.Tiling]:
    (a, b), (y,) = call.inputs, call.outputs
    rank = len(y.shape)
    *rows, (length, a_step, b_step) = merged(y.shape, broadcast(a.shape, rank), broadcast(b.shape, rank)) or [
        (1, 1, 1)
    ]
    key = Key.FIRST if a_step == 0 else Key.SECOND if b_step == 0 else Key.NEITHER
    args = a, b, y, walk_of(rows, 0), walk_of(rows, 1), length
    return [od.Tiling(key=key, block_dim=block_count(call.device, y.size), args=args)]


# What each operator computes


def gelu(x: lang.Vector) -> lang.Vector:
    half = x * 0.5
    return lang.fma(half, lang.erf(x * 0.7071067811865476), half)


def relu(x: lang.Vector) -> lang.Vector:
    return lang.maximum(0.0, x)


def _square(x: lang.Vector, _: lang.Vector) -> lang.Vector:
    return x * x


def _root(x: lang.Vector, _: lang.Vector) -> lang.Vector:
    # Unlike a square root, the power 0.5 takes -inf to inf and -0.0 to 0.0.
    return lang.where(x == -math.inf, math.inf, lang.sqrt(x + 0.0))


def _divide_floats(a: float, b: float) -> float:
    if b != 0.0:
        return a / b
    return a * math.pow(b, -1.0)  # the infinity with the zero's sign


def _divide_integers(a: int, b: int) -> int:
    if b == 0:
        return 0
    if b == -1:
        return lang.wrapping_sub(0, a)
    return a // b + (a % b != 0 and (a < 0) != (b < 0))


_UNARY_ON_VECTORS: list[tuple[str, od.OpImplMode, Function]] = [
    ("Sqrt", PRECISE, lang.sqrt),
    ("Exp", PRECISE, lang.exp),
    ("Exp", FAST, rough_exp),
    ("Erf", PRECISE, lang.erf),
    ("Gelu", PRECISE, gelu),
    ("Gelu", FAST, rough_gelu),
    ("Relu", PRECISE, relu),
]

_UNARY_ON_SCALARS: list[tuple[str, Any, Function]] = [
    ("Sqrt", [np.float64], math.sqrt),
    ("Exp", [np.float64], math.exp),
    ("Erf", [np.float64], math.erf),
    ("Gelu", [np.float64], lambda x: 0.5 * x * (1.0 + math.erf(x * 0.7071067811865476))),
    ("Relu", [np.float64, *ORDERED_INTEGERS], lambda x: 0 if x < 0 else x),
]


def _arithmetic(on_floats: Function, on_integers: Function) -> list[tuple[Any, Function, Function]]:
    return [
        (VECTOR_DTYPES, _vector_row, on_floats),
        ([np.float64], _scalar_row, on_floats),
        (INTEGERS, _scalar_row, on_integers),
    ]


_BINARY: dict[str, list[tuple[Any, Function, Function]]] = {
    "Add": _arithmetic(lambda a, b: a + b, lang.wrapping_add),
    "Sub": _arithmetic(lambda a, b: a - b, lang.wrapping_sub),
    "Mul": _arithmetic(lambda a, b: a * b, lang.wrapping_mul),
    "Div": [
        (VECTOR_DTYPES, _vector_row, lambda a, b: a / b),
        ([np.float64], _scalar_row, _divide_floats),
        (ORDERED_INTEGERS, _scalar_row, _divide_integers),
    ],
    "Pow": [(VECTOR_DTYPES, _power_row, math.pow), ([np.float64], _scalar_row, math.pow)],
}

# LLVM vectorises these loops by itself. The tiling key is the place in this list.
_CASTS: Mapping[str, Function] = {"f": float, "i": int, "u": int, "b": lambda x: x != 0}


def _tile_cast(call: od.OpCall) -> list[od.Tiling]:
    (tiling,) = _tile_unary(call)
    return [dataclasses.replace(tiling, key=list(_CASTS).index(call.outputs[0].dtype.kind))]


def implementations() -> Iterator[Implementation]:
    for op_type, mode, compute in _UNARY_ON_VECTORS:
        kernels = {0: _unary_on_vectors(compute.__name__, compute)}
        yield Implementation(
            op_type=op_type, dtypes=VECTOR_DTYPES, kernels=kernels, tiling=_tile_unary, impl_mode=mode
        )
    for op_type, dtypes, compute in _UNARY_ON_SCALARS:
        kernels = {0: _unary_on_scalars(op_type.lower(), compute)}
        yield Implementation(op_type=op_type, dtypes=dtypes, kernels=kernels, tiling=_tile_unary)
    for op_type, binary_variants in _BINARY.items():
        for dtypes, make_row, compute in binary_variants:
            kernels = {key: _binary_kernel(op_type.lower(), make_row(compute, key), key) for key in Key}
            yield Implementation(
                op_type=op_type, dtypes=dtypes, kernels=kernels, tiling=_tile_binary, one_binary=True
            )
    casts = {key: _unary_on_scalars("cast", convert) for key, convert in enumerate(_CASTS.values())}
    yield Implementation(
        op_type="Cast", dtypes=DTYPES - {np.dtype(np.uint64)}, kernels=casts, tiling=_tile_cast
    )
