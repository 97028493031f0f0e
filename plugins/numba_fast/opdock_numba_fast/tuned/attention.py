"""Attention. It reads the keys and values where they lie.

With many queries, each lane takes one, so the softmax needs no work across lanes. The keys come in runs,
whose scores stay in the cache. Few queries, as in decoding, are left to `few_queries`.
"""

import enum
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

import opdock as od
from opdock import lang
from opdock.library.attention import (
    DEPTH,
    FIRST_SEES,
    PER_ROW,
    QUERIES,
    SHARING,
    VALUE_DEPTH,
    attention_launch,
    attention_sizes,
    row_start,
    visible_keys,
)
from opdock.library.dtypes import VECTOR_DTYPES
from opdock.library.exponentials import attention_weight
from opdock.library.launches import block_count
from opdock.library.strides import ceil_div
from opdock.plugin import Implementation
from opdock_numba_fast import machine
from opdock_numba_fast.tuned.attention_operands import KEY_RUN, VALUE_STRIP, mix_in_float64
from opdock_numba_fast.tuned.carries import carry_sums, is_carry_due, needs_carries
from opdock_numba_fast.tuned.few_queries import attend_one_by_one
from opdock_numba_fast.tuned.folds import has_overflowed, note_overflow
from opdock_numba_fast.tuned.moves import Matrix, transpose_tile
from opdock_numba_fast.tuned.softmax import higher
from opdock_numba_fast.tuned.tiles import MAX_DEPTH, TILE_ROWS, Factors, pass_function

PEAK_SLACK = 1.0
"""How far a score may exceed the peak that is subtracted from it, before that peak is raised.

Each new peak multiplies the sums by a rounded factor, and thousands of small rises would add up.
"""


class Key(enum.IntEnum):
    ONE_BY_ONE = 0
    PANELS = 1


def _transpose(
    block: od.Block, source: tuple[od.In, int, int], target: Matrix, rows: int, columns: int
) -> None:
    (x, x_at, x_step), (y, y_at, y_step) = source, target
    for i in range(0, rows, block.width):
        for j in range(0, columns, block.width):
            tile = (x, x_at + i * x_step + j, x_step), (y, y_at + j * y_step + i, y_step)
            transpose_tile(block, tile[0], tile[1], rows - i, columns - j, False)


def _scale_and_mask(
    block: od.Block,
    scores: Matrix,
    keys: int,
    scale: float,
    mask: tuple[od.In, int, int],
    lanes: int,
    tile: od.InOut,
) -> None:
    """For one vector of queries. The mask has a row for each of them, unless the step between those is 0."""
    (s, at, step), (addends, mask_at, mask_step) = scores, mask
    for left in range(0, keys, block.width):
        if mask_step:
            source = addends, mask_at + left, mask_step
            transpose_tile(block, source, (tile, 0, block.width), lanes, keys - left, False)
        for i in range(left, min(left + block.width, keys)):
            score = s.load(at + i * step) * scale
            if mask_step:
                score += tile.load((i - left) * block.width, lanes)
            elif addends.size:
                score += addends[mask_at + i]
            s.store(at + i * step, score)


def _peak(block: od.Block, scores: Matrix, keys: int, hidden: int, peak: lang.Vector) -> lang.Vector:
    """Key `i` is hidden from the first `hidden + i` queries."""
    s, at, step = scores
    for i in range(max(1 - hidden, 0), keys):
        s.store(at + i * step, lang.where(block.mask(hidden + i), -math.inf, s.load(at + i * step)))
    for i in range(at, at + keys * step, step):
        peak = higher(s.load(i), peak)
    return peak


def _zero_if_masked(peak: lang.Vector) -> lang.Vector:
    """Return what to subtract from the scores. If all are -inf, subtracting their peak would give NaN."""
    return lang.where(peak == -math.inf, 0.0, peak)


def _weigh(block: od.Block, scores: Matrix, keys: int, peak: lang.Vector) -> lang.Vector:
    """Turn the scores into weights, and return their sum."""
    (s, first, step), total = scores, block.splat(0.0)
    for at in range(first, first + keys * step, step):
        weight = attention_weight(s.load(at) - peak)
        s.store(at, weight)
        total += weight
    return total


def _attention_kernel(vectors: int) -> od.Kernel:
    multiply_rows = pass_function(vectors, fetches=False)

    def multiply(
        block: od.Block,
        a: tuple[od.In, int, int, int],
        b: tuple[od.In, int],
        c: tuple[od.InOut, int, bool],
        shape: tuple[int, int, int],
        starts: od.InOut,
    ) -> None:
        """Add `a @ b` to `c`, in passes over the depth that are short enough to keep each sum accurate.

        `a` has its start, and its steps between rows and along them. `b` and `c` are panels.
        """
        (x, x_at, row_step, step), (sums, sums_at, is_first), (rows, depth, width) = a, c, shape
        for top in range(0, rows, KEY_RUN):
            height = min(KEY_RUN, rows - top)
            for i in range(ceil_div(height, TILE_ROWS) * TILE_ROWS):
                starts[i] = min(top + i, rows - 1) * row_step
            for k in range(0, depth, MAX_DEPTH):
                b_at = b[1] + k * vectors * block.width
                factors = Factors(x, starts, x_at + k * step, step, b[0], b_at, min(MAX_DEPTH, depth - k))
                target = (
                    sums,
                    sums_at + top * vectors * block.width,
                    vectors * block.width,
                    is_first and k == 0,
                )
                multiply_rows(block, height, width, factors, (x, 0, 0), target)

    @od.kernel(flat=True)
    def attend(
        block: od.Block,
        q: od.In,
        k: od.In,
        v: od.In,
        mask: od.In,
        y: od.Out,
        scratch: od.Out,
        q_steps: od.In,
        k_steps: od.In,
        v_steps: od.In,
        mask_steps: od.In,
        y_steps: od.In,
        sizes: od.In,
        scale: float,
        masked_out: float,
    ) -> None:
        """A block's scratch has a panel of queries and one of results, both with a lane for each query.

        With many keys it ends with a third panel, into which the results are carried.
        """
        step, depth, value_depth = vectors * block.width, sizes[DEPTH], sizes[VALUE_DEPTH]
        scores, starts = block.local(KEY_RUN * step, np.float32), block.local(KEY_RUN, np.int64)
        tile = block.local(block.width * block.width, np.float32)
        peaks, weight_sums = block.local(step, np.float32), block.local(step, np.float32)
        carried_peaks, carried_weight_sums = block.local(step, np.float32), block.local(step, np.float32)
        queries = block.index * (scratch.size // block.count)
        carried_results = queries + scratch.size // block.count - value_depth * step
        results, panels = queries + depth * step, ceil_div(sizes[QUERIES], step)
        share, notes = block.range(y.size // (sizes[QUERIES] * value_depth) * panels), block.splat(0.0)
        for unit in share:
            head, top = unit // panels, unit % panels * step
            width = min(step, sizes[QUERIES] - top)
            for at in range(queries if width < step else results, results + value_depth * step, block.width):
                scratch.store(at, block.splat(0.0))
            for j in range(0, width, block.width):
                peaks.store(j, block.splat(-math.inf))
                carried_peaks.store(j, block.splat(-math.inf))  # the first carry reads it, and ignores it
                weight_sums.store(j, block.splat(0.0))
            rows = q, row_start(q_steps, sizes, head, 1, top), q_steps[PER_ROW]
            _transpose(block, rows, (scratch, queries, step), width, depth)
            visible = visible_keys(sizes, top + width - 1)
            passes = ceil_div(visible, KEY_RUN)
            for this_pass in range(passes):
                if is_carry_due(this_pass, passes):
                    # What was carried earlier is relative to the peak of that time.
                    for j in range(0, width, block.width):
                        rescale = attention_weight(carried_peaks.load(j) - _zero_if_masked(peaks.load(j)))
                        carried_peaks.store(j, peaks.load(j))
                        runs, carried = (weight_sums, j, step), (carried_weight_sums, j, step)
                        carry_sums(block, runs, carried, 1, rescale, this_pass, passes)
                        mixes, carried_mixes = (
                            (scratch, results + j, step),
                            (scratch, carried_results + j, step),
                        )
                        carry_sums(block, mixes, carried_mixes, value_depth, rescale, this_pass, passes)
                first = this_pass * KEY_RUN
                keys = min(KEY_RUN, visible - first)
                a = k, row_start(k_steps, sizes, head, sizes[SHARING], first), k_steps[PER_ROW], 1
                multiply(block, a, (scratch, queries), (scores, 0, True), (keys, depth, width), starts)
                for j in range(0, width, block.width):
                    column, earlier = (scores, j, step), peaks.load(j)
                    addends = (
                        mask,
                        row_start(mask_steps, sizes, head, 1, top + j) + first,
                        mask_steps[PER_ROW],
                    )
                    _scale_and_mask(block, column, keys, scale, addends, width - j, tile)
                    peak = _peak(block, column, keys, first - top - j - sizes[FIRST_SEES] + 1, earlier)
                    peak = lang.where(peak - earlier <= PEAK_SLACK, earlier, peak)
                    peaks.store(j, peak)
                    peak = _zero_if_masked(peak)
                    rescale = attention_weight(earlier - peak)
                    weight_sums.store(j, weight_sums.load(j) * rescale + _weigh(block, column, keys, peak))
                    for at in range(results + j, results + (value_depth * step if first else 0), step):
                        scratch.store(at, scratch.load(at) * rescale)
                a = v, row_start(v_steps, sizes, head, sizes[SHARING], first), 1, v_steps[PER_ROW]
                multiply(
                    block, a, (scores, 0), (scratch, results, first == 0), (value_depth, keys, width), starts
                )
            for j in range(0, width, block.width):
                total = weight_sums.load(j)
                for at in range(results + j, results + value_depth * step, step):
                    mixed = scratch.load(at)
                    scratch.store(at, lang.where(total == 0.0, masked_out, mixed / total))
                    notes = note_overflow(notes, lang.where(total > 0.0, mixed, 0.0))
            target = y, row_start(y_steps, sizes, head, 1, top), y_steps[PER_ROW]
            _transpose(block, (scratch, results, step), target, value_depth, width)
        if has_overflowed(notes):
            operands = (
                (q, q_steps),
                (k, k_steps),
                (v, v_steps),
                (mask, mask_steps),
                (y, y_steps),
                sizes,
                scale,
            )
            sums = block.local(VALUE_STRIP, np.float64)
            for unit in share:
                top = unit % panels * step
                mix_in_float64(
                    block, operands, unit // panels, range(top, min(top + step, sizes[QUERIES])), sums
                )

    return attend


def _tile_attention(panel_width: int, call: od.OpCall) -> list[od.Tiling]:
    sizes, (y,) = attention_sizes(call), call.outputs
    heads, work = y.size // (sizes.queries * sizes.value_depth), y.size * max(sizes.keys, 1)
    if 2 * sizes.queries <= call.device.vector_width:
        # With one block for each core, the heads that share their keys stay on one.
        blocks = min(block_count(call.device, work, heads * sizes.queries), call.device.cores)
        return [attention_launch(call, sizes, Key.ONE_BY_ONE, blocks, sizes.keys)]
    blocks = block_count(call.device, work, heads * ceil_div(sizes.queries, panel_width))
    carried_rows = sizes.value_depth if needs_carries(ceil_div(sizes.keys, KEY_RUN)) else 0
    rows = sizes.depth + ceil_div(sizes.value_depth, TILE_ROWS) * TILE_ROWS + carried_rows
    return [attention_launch(call, sizes, Key.PANELS, blocks, rows * panel_width)]


def implementations(vector_width: int) -> Iterator[Implementation]:
    vectors = machine.tile_vectors(vector_width)
    yield Implementation(
        op_type="Attention",
        dtypes=VECTOR_DTYPES,
        kernels={Key.ONE_BY_ONE: attend_one_by_one, Key.PANELS: _attention_kernel(vectors)},
        tiling=partial(_tile_attention, vectors * vector_width),
    )
