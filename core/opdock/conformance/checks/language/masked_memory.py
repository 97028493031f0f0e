"""Check gathers, scatters, and loads and stores under a mask."""

from typing import Any

import numpy as np

from opdock.conformance.checks.language.rows import (
    ROW,
    UNWRITTEN,
    Rows,
    blank_rows,
    expect_rows,
    first_aligned_index,
    float_dtypes,
    integer_dtypes,
    loadable,
    store_rows,
)
from opdock.conformance.checks.language.verdicts import check_of
from opdock.conformance.trials import Trial
from opdock.kernels import Block, In, Kernel, Out, kernel
from opdock.kernels.language import lang
from opdock.operators.definition import Array
from opdock.plugin import LanguagePart

check = check_of(LanguagePart.MASKED_MEMORY)
FAR = 2**31 - 1
"""An access at this offset is out of bounds, so a lane that has it must not touch memory."""


def _operands(
    block: Block, steps: In, flags: In, count: int
) -> tuple[lang.Mask, lang.IntVector, lang.IntVector, lang.IntVector]:
    """Return the mask, and the offsets for all lanes, for the first `count`, and for those of the mask."""
    mask, offsets = flags.load_int(0) != 0, steps.load_int(0)
    return mask, offsets, lang.where(block.mask(count), offsets, FAR), lang.where(mask, offsets, -FAR)


def _store_in_each_way(block: Block, y: Out, v: Any, steps: In, flags: In, i: int, count: int) -> None:
    mask, offsets, counted, masked = _operands(block, steps, flags, count)
    y.scatter(i, offsets, v)
    y.scatter(ROW + i, counted, v, count)
    y.scatter(2 * ROW + i, masked, v, mask)
    y.store(3 * ROW + i, v, mask)


@kernel
def move_floats(
    block: Block, x: In, loaded: Out, y: Out, v: In, steps: In, flags: In, i: int, n: int
) -> None:
    mask, offsets, counted, masked = _operands(block, steps, flags, n)
    by_count = x.gather(i, offsets), x.gather(i, counted, n), x.gather(i, counted, n, -2.0)
    by_mask = x.gather(i, masked, mask), x.gather(i, masked, mask, -2.0)
    in_a_row = x.load(i, mask), x.load(i, mask, -2.0)
    store_rows(loaded, by_count + by_mask + in_a_row)
    _store_in_each_way(block, y, v.load(0), steps, flags, i, n)


@kernel
def move_ints(block: Block, x: In, loaded: Out, y: Out, v: In, steps: In, flags: In, i: int, n: int) -> None:
    mask, offsets, counted, masked = _operands(block, steps, flags, n)
    by_count = x.gather_int(i, offsets), x.gather_int(i, counted, n), x.gather_int(i, counted, n, -2)
    by_mask = x.gather_int(i, masked, mask), x.gather_int(i, masked, mask, -2)
    in_a_row = x.load_int(i, mask), x.load_int(i, mask, -2)
    store_rows(loaded, by_count + by_mask + in_a_row)
    _store_in_each_way(block, y, v.load_int(0), steps, flags, i, n)


def _scattered(positions: Array, v: Array, is_chosen: Array) -> Array:
    row = np.full(ROW, UNWRITTEN, v.dtype)
    for position, value in zip(positions[is_chosen], v[is_chosen], strict=True):
        row[position] = value
    return row


def _expect_moves(trial: Trial, move: Kernel, dtype: np.dtype[Any], v: Array) -> None:
    dev, width, random = trial.dev, len(v), np.random.default_rng(trial.options.seed)
    lanes, i = np.arange(width), 64 + first_aligned_index(trial, dtype)
    elements, x = loadable(dtype, i + width)
    offsets = random.integers(-i, width - 1, width, np.int32)
    offsets[0], offsets[1:3], offsets[-1] = -7, 1, -7  # of the lanes that share an offset, the last must win
    cases = [(lanes % 3 != 0, width - 1), (lanes % 2 == 0, 2), (lanes < 0, -3), (lanes >= 0, width + 5)]
    for mask, count in cases:
        loaded, y = blank_rows(trial, 7, v.dtype), blank_rows(trial, 4, dtype)
        # Unless the mask has the last lane, that one lies past the end of both buffers.
        size = i + width - 1 + int(mask[-1])
        buffers = dev.tensor(elements)[:size], loaded, y[: 3 * ROW + size]
        dev.launch(move, *buffers, dev.tensor(v), dev.tensor(offsets), dev.tensor(mask, np.int32), i, count)
        gathered, is_counted = x[i + offsets], lanes < count
        loads: Rows = {
            "a gather of all lanes": gathered,
            "a gather with a count": np.where(is_counted, gathered, 0),
            "a gather with a count and a fill of -2": np.where(is_counted, gathered, -2),
            "a gather with a mask": np.where(mask, gathered, 0),
            "a gather with a mask and a fill of -2": np.where(mask, gathered, -2),
            "a load with a mask": np.where(mask, x[i:], 0),
            "a load with a mask and a fill of -2": np.where(mask, x[i:], -2),
        }
        stores: Rows = {
            "the buffer after a scatter of all lanes": _scattered(i + offsets, v, lanes >= 0),
            "the buffer after a scatter with a count": _scattered(i + offsets, v, is_counted),
            "the buffer after a scatter with a mask": _scattered(i + offsets, v, mask),
            "the buffer after a store with a mask": _scattered(i + lanes, v, mask),
        }
        expect_rows(trial, loaded, loads, dtype=dtype, index=i, count=count, offset=offsets, mask=mask)
        expect_rows(trial, y, stores, dtype=dtype, index=i, count=count)


@check
def masked_memory_moves_floats(trial: Trial) -> None:
    v = np.arange(trial.dev.info.vector_width, dtype=np.float32) * np.float32(-1.37)  # 16 bits must round
    v[2] = np.nan
    for dtype in float_dtypes(trial):
        _expect_moves(trial, move_floats, dtype, v)


@check
def masked_memory_moves_integers(trial: Trial) -> None:
    v = (np.arange(trial.dev.info.vector_width, dtype=np.int32) - 2) * 70_001  # 8 and 16 bits must wrap
    for dtype in integer_dtypes(trial):
        _expect_moves(trial, move_ints, dtype, v)
