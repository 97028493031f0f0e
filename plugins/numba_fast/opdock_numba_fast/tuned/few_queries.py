"""Attention for one or a few queries, as in decoding. The lanes run along the depth.

Each key and value is used only a few times, so this runs at the speed of memory. A block takes neighbouring
heads, which share their keys and values and so find them in the cache. While it scores the keys it fetches
the later ones, and the values too, whose rows may lie too far apart for the processor to foresee.
"""

import math
from collections.abc import Callable

import numpy as np

import opdock as od
from opdock import lang
from opdock.library.attention import (
    DEPTH,
    KEYS,
    PER_ROW,
    QUERIES,
    SHARING,
    VALUE_DEPTH,
    row_start,
    visible_keys,
)
from opdock.library.exponentials import attention_weight
from opdock.library.sums import carry, over_row
from opdock_numba_fast.tuned.attention_operands import KEY_RUN, VALUE_STRIP, mix_in_float64
from opdock_numba_fast.tuned.folds import dot, has_overflowed, note_overflow
from opdock_numba_fast.tuned.moves import FLOATS_PER_LINE
from opdock_numba_fast.tuned.softmax import row_peak

KEYS_AT_ONCE = 4
"""So many dot products run side by side, so that none waits for its own last step."""
KEYS_AHEAD = 16
MAX_SHORT_DEPTH = 256
"""Up to this depth, a dot product is accurate in float32 alone."""
WIDE_STRIP = 8
"""So many vectors of a result are summed in registers during one pass over the values."""

Rows = tuple[od.In, int, int]
"""A buffer, the start of its first row, and the step between rows."""


def _fetch(rows: Rows, first: int, length: int) -> None:
    x, at, step = rows
    for row in range(first, first + KEYS_AT_ONCE):
        for i in range(0, length, FLOATS_PER_LINE):
            x.prefetch(at + row * step + i)


def _score_several(block: od.Block, query: tuple[od.In, int], keys: Rows, depth: int, dots: od.InOut) -> None:
    """Store the dot products of a query with `KEYS_AT_ONCE` keys, whose depth is whole vectors."""
    (q, q_at), (k, k_at, step), sums = query, keys, block.registers(1, KEYS_AT_ONCE)
    for i in range(0, depth, block.width):
        factor = q.load(q_at + i)
        for j in range(KEYS_AT_ONCE):
            sums[0, j] = lang.fma(factor, k.load(k_at + j * step + i), sums[0, j])
    for j in range(KEYS_AT_ONCE):
        dots[j] = lang.sum_lanes(sums[0, j])


def _store_weight(row: tuple[od.InOut, int, float], i: int, count: int) -> lang.Vector:
    scores, at, peak = row
    weight = attention_weight(scores.load(at + i, count, peak) - peak)
    scores.store(at + i, weight, count)
    return weight


_store_weights = over_row(_store_weight)


def _mixing_function(vectors: int, is_whole: bool) -> Callable[..., lang.Vector]:
    """Make the function for a strip of so many vectors. A whole one needs no masks on its loads."""

    def mix_values(
        block: od.Block,
        weights: tuple[od.In, int, float],
        values: Rows,
        target: tuple[od.Out, int],
        keys: int,
        columns: int,
    ) -> lang.Vector:
        """Store a strip of one query's result, and note overflows. The weights come with their sum."""
        (w, w_at, total), (v, v_at, step), (y, y_at) = weights, values, target
        sums, run = block.registers(1, vectors), block.registers(1, vectors)
        for first in range(0, keys, KEY_RUN):
            for key in range(first, min(first + KEY_RUN, keys)):
                weight = block.splat(w[w_at + key])
                for j in range(vectors):
                    count = block.width if is_whole else columns - j * block.width
                    run[0, j] = lang.fma(
                        v.load(v_at + key * step + j * block.width, count), weight, run[0, j]
                    )
            for j in range(vectors):
                sums[0, j], run[0, j] = carry(sums[0, j], run[0, j])
        notes = block.splat(0.0)
        for j in range(vectors):
            y.store(y_at + j * block.width, sums[0, j] / total, columns - j * block.width)
            notes = note_overflow(notes, sums[0, j])
        return notes if total > 0.0 else block.splat(0.0)

    return mix_values


_mix_wide_strip, _mix_narrow_strip = (
    _mixing_function(WIDE_STRIP, True),
    _mixing_function(WIDE_STRIP // 2, False),
)


@od.kernel(flat=True)
def attend_one_by_one(
    block: od.Block,
    q: od.In,
    k: od.In,
    v: od.In,
    mask: od.In,
    y: od.Out,
    scores: od.Out,
    q_steps: od.In,
    k_steps: od.In,
    v_steps: od.In,
    mask_steps: od.In,
    y_steps: od.In,
    sizes: od.In,
    scale: float,
    masked_out: float,
) -> None:
    """Take one query of one head at a time: score its keys, turn those into weights, and mix the values."""
    at, depth, k_step, v_step = (
        block.index * sizes[KEYS],
        sizes[VALUE_DEPTH],
        k_steps[PER_ROW],
        v_steps[PER_ROW],
    )
    is_short = sizes[DEPTH] <= MAX_SHORT_DEPTH and sizes[DEPTH] % block.width == 0
    dots, fetched = block.local(KEYS_AT_ONCE, np.float32), -1
    share, notes = block.range(y.size // depth), block.splat(0.0)
    for unit in share:
        head, query = unit // sizes[QUERIES], unit % sizes[QUERIES]
        q_at, mask_at = (
            row_start(q_steps, sizes, head, 1, query),
            row_start(mask_steps, sizes, head, 1, query),
        )
        k_at, keys = row_start(k_steps, sizes, head, sizes[SHARING], 0), visible_keys(sizes, query)
        v_at, y_at = (
            row_start(v_steps, sizes, head, sizes[SHARING], 0),
            row_start(y_steps, sizes, head, 1, query),
        )
        in_groups = keys - keys % KEYS_AT_ONCE if is_short else 0
        for first in range(0, in_groups, KEYS_AT_ONCE):
            if k_at != fetched:
                _fetch((k, k_at, k_step), first + KEYS_AHEAD, sizes[DEPTH])
                _fetch((v, v_at, v_step), first, depth)
            _score_several(block, (q, q_at), (k, k_at + first * k_step, k_step), sizes[DEPTH], dots)
            for key in range(first, first + KEYS_AT_ONCE):
                scores[at + key] = dots[key - first] * scale + (mask[mask_at + key] if mask.size else 0.0)
        for key in range(in_groups, keys):
            score = dot(block, (q, q_at, k, k_at + key * k_step), sizes[DEPTH])
            scores[at + key] = score * scale + (mask[mask_at + key] if mask.size else 0.0)
        fetched, peak = k_at, row_peak(block, scores, at, keys)
        total = _store_weights(block, (scores, at, 0.0 if peak == -math.inf else peak), keys)
        weights, wide = (scores, at, total), WIDE_STRIP * block.width
        for left in range(0, depth - depth % wide, wide):
            notes += _mix_wide_strip(block, weights, (v, v_at + left, v_step), (y, y_at + left), keys, wide)
        for left in range(depth - depth % wide, depth, wide // 2):
            values = v, v_at + left, v_step
            notes += _mix_narrow_strip(block, weights, values, (y, y_at + left), keys, depth - left)
        for i in range(depth if total == 0.0 else 0):
            y[y_at + i] = masked_out
    if has_overflowed(notes):
        operands = (q, q_steps), (k, k_steps), (v, v_steps), (mask, mask_steps), (y, y_steps), sizes, scale
        sums = block.local(VALUE_STRIP, np.float64)
        for unit in share:
            query = unit % sizes[QUERIES]
            mix_in_float64(block, operands, unit // sizes[QUERIES], range(query, query + 1), sums)
