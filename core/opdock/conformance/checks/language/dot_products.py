"""Check the loads and stores of quads, which are four bytes in a lane, and their dot products."""

import numpy as np

from opdock.conformance.checks.language.rows import (
    ROW,
    UNWRITTEN,
    Rows,
    blank_rows,
    expect_rows,
    first_aligned_index,
    in_vectors,
    loadable,
    store_rows,
)
from opdock.conformance.checks.language.verdicts import check_of
from opdock.conformance.trials import Trial
from opdock.kernels import Block, In, Out, kernel
from opdock.kernels.language import lang
from opdock.operators.definition import Array
from opdock.plugin import LanguagePart

check = check_of(LanguagePart.DOT_PRODUCTS)


@kernel
def move_quads(block: Block, x: In, loaded: Out, y: Out, i: int, count: int) -> None:
    quads = x.load_quads(i)
    store_rows(loaded, (quads, x.load_quads(i, count), x.splat_quad(3)))
    y.store_quads(i, quads)
    y.store_quads(ROW + i, quads, count)


@check
def dot_products_load_and_store_quads(trial: Trial) -> None:
    size = 4 * trial.dev.info.vector_width
    for dtype in (np.dtype(np.int8), np.dtype(np.uint8)):
        i = first_aligned_index(trial, dtype)
        x, _ = loadable(dtype, i + size)
        for count in (size - 1, 6, 4, 1, 0, -3, size + 5):
            loaded, y = blank_rows(trial, 3, np.int32), blank_rows(trial, 2, dtype)
            trial.dev.launch(move_quads, trial.dev.tensor(x), loaded, y, i, count)
            is_chosen, before = np.arange(size) < count, np.full(i, UNWRITTEN)
            loads: Rows = {
                "load_quads(i)": x[i:].view("<i4"),
                "load_quads(i, count)": (x[i:] * is_chosen).view("<i4"),
                "splat_quad(3)": x[3:7].view("<i4")[0],
            }
            stores: Rows = {
                "the buffer after store_quads(i, v)": np.append(before, x[i:]),
                "the buffer after store_quads(i, v, count)": np.append(before, x[i:][is_chosen]),
            }
            expect_rows(trial, loaded, loads, dtype=dtype, i=i, count=count)
            expect_rows(trial, y, stores, dtype=dtype, i=i, count=count)


@kernel
def multiply_quads(block: Block, starts: In, first: In, second: In, small: In, y: Out) -> None:
    sums, a, b, c = starts.load_int(0), first.load_int(0), second.load_int(0), small.load_int(0)
    store_rows(y, (lang.dot_u8(sums, a, b), lang.dot_s8(sums, a, b), lang.dot_small(sums, a, c)))


def _quads(values: Array) -> Array:
    return values.astype(np.uint8).view("<i4").ravel()


def _dot(sums: Array, a: Array, a_dtype: type[np.uint8 | np.int8], b: Array) -> Array:
    products = a.view(a_dtype).astype(np.int64) * b.view(np.int8)
    return np.asarray(sums + products.reshape(-1, 4).sum(axis=1)).astype(np.int32)


@check
def dot_products_are_exact(trial: Trial) -> None:
    random = np.random.default_rng(trial.options.seed)
    first, second = random.integers(0, 256, (32, 4)), random.integers(-128, 128, (32, 4))
    # x86's vpmaddubsw saturates the sum of two such products to int16, and a byte cannot hold -(-128).
    first[:6], second[:6] = np.c_[[255, 255, 128, 128, 127, 255]], np.c_[[127, -128, -128, 127, -128, -1]]
    starts = random.integers(-1000, 1000, 32).astype(np.int32)
    starts[:4] = [2**31 - 1, -(2**31)] * 2  # the sums must wrap around, where vpdpbusds saturates
    for sums, a, b, c in in_vectors(trial, starts, _quads(first), _quads(second), _quads(second // 2)):
        wanted: Rows = {
            "lang.dot_u8(sums, a, b)": _dot(sums, a, np.uint8, b),
            "lang.dot_s8(sums, a, b)": _dot(sums, a, np.int8, b),
            "lang.dot_small(sums, a, c)": _dot(sums, a, np.uint8, c),
        }
        y = blank_rows(trial, len(wanted), np.int32)
        trial.dev.launch(multiply_quads, *map(trial.dev.tensor, (sums, a, b, c)), y)
        shown = {name: [*map(hex, quads.view(np.uint32))] for name, quads in [("a", a), ("b", b), ("c", c)]}
        expect_rows(trial, y, wanted, sums=sums, **shown)
