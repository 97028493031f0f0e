"""Attention. It reads the keys and values where they lie.

With many queries, each lane takes one, so the softmax needs no work across lanes. The keys come in runs,
whose scores stay in the cache. With few queries, as in decoding, the lanes run along the depth.
"""

import enum
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

import opdock as od
from opdock import lang
from opdock.plugin import Implementation, Operand
from opdock_numba_fast import machine
from opdock_numba_fast.tuned.arithmetic import divide_floats
from opdock_numba_fast.tuned.carries import carry, carry_sums, is_carry_due, needs_carries
from opdock_numba_fast.tuned.dtypes import FLOAT64, VECTOR_DTYPES, add_carefully
from opdock_numba_fast.tuned.elementwise import AT_ONCE
from opdock_numba_fast.tuned.folds import dot, has_overflowed, note_overflow, over_row
from opdock_numba_fast.tuned.functions import attention_weight
from opdock_numba_fast.tuned.gemm import MAX_DEPTH, TILE_ROWS, any_tile_function
from opdock_numba_fast.tuned.moves import Matrix, transpose_tile
from opdock_numba_fast.tuned.softmax import higher, row_peak
from opdock_numba_fast.tuned.strides import (
    block_count,
    broadcast,
    ceil_div,
    contiguous,
    nothing,
)

# The tiling data of an operand: how far apart its batches, heads and rows lie.
PER_BATCH, PER_HEAD, PER_ROW = range(3)
# And the sizes. Query `i` sees the keys before `i + FIRST_SEES`, and `SHARING` heads share theirs.
HEADS, SHARING, QUERIES, KEYS, DEPTH, VALUE_DEPTH, FIRST_SEES = range(7)
KEY_RUN = 22 * TILE_ROWS
PEAK_SLACK = 1.0
"""How far a score may exceed the peak that is subtracted from it, before that peak is raised.

Each new peak multiplies the sums by a rounded factor, and thousands of small rises would add up.
"""
VALUE_STRIP = 128
"""How many elements of a result the slow path sums side by side."""

Strided = tuple[od.In, od.In]
"""A buffer, and its tiling data."""
Operands = tuple[Strided, Strided, Strided, Strided, tuple[od.InOut, od.In], od.In, float]
"""The queries, keys, values, mask and results, then the sizes and the scale."""


class Key(enum.IntEnum):
    ONE_BY_ONE = 0
    PANELS = 1


def _start(steps: od.In, sizes: od.In, head: int, sharing: int, row: int) -> int:
    in_batch = head % sizes[HEADS] // sharing * steps[PER_HEAD] + row * steps[PER_ROW]
    return int(head // sizes[HEADS] * steps[PER_BATCH] + in_batch)


def _visible(sizes: od.In, query: int) -> int:
    return int(max(min(query + sizes[FIRST_SEES], sizes[KEYS]), 0))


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


def _score(operands: Operands, head: int, query: int, key: int) -> float:
    (q, q_steps), (k, k_steps), _, (mask, mask_steps), _, sizes, scale = operands
    q_at, k_at = _start(q_steps, sizes, head, 1, query), _start(k_steps, sizes, head, sizes[SHARING], key)
    score = 0.0
    for i in range(sizes[DEPTH]):
        score += q[q_at + i] * k[k_at + i]
    return score * scale + (mask[_start(mask_steps, sizes, head, 1, query) + key] if mask.size else 0.0)


def _mix_in_float64(block: od.Block, operands: Operands, head: int, queries: range, sums: od.InOut) -> None:
    """Compute again, a scalar at a time, those results of some queries that are not finite.

    The kernels divide by the sum of the weights last, so large values can overflow float32 before that.
    """
    _, _, (v, v_steps), _, (y, y_steps), sizes, _ = operands
    for query in queries:
        y_at = _start(y_steps, sizes, head, 1, query)
        for left in range(0, sizes[VALUE_DEPTH], VALUE_STRIP):
            strip, is_finite = range(min(VALUE_STRIP, sizes[VALUE_DEPTH] - left)), True
            for i in strip:
                sums[i], is_finite = 0.0, is_finite and math.isfinite(y[y_at + left + i])
            peak, total = -1e300, 0.0  # below every finite score, and yet finite itself
            for key in range(0 if is_finite else _visible(sizes, query)):
                score = lang.max_lanes(block.splat(_score(operands, head, query, key)))  # as a float32
                v_at, top = _start(v_steps, sizes, head, sizes[SHARING], key) + left, max(score, peak)
                rescale, weight = math.exp(peak - top), math.exp(score - top)
                peak, total = top, total * rescale + weight
                for i in strip:
                    sums[i] = sums[i] * rescale + weight * v[v_at + i]
            for i in strip:
                if total > 0.0 and not math.isfinite(y[y_at + left + i]) and math.isfinite(sums[i]):
                    y[y_at + left + i] = sums[i] / total


def _attention_kernel(vectors: int) -> od.Kernel:
    multiply_tile = any_tile_function(vectors, fetches=False)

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
        for k in range(0, depth, MAX_DEPTH):
            left, right = (x, x_at + k * step, step), (b[0], b[1] + k * vectors * block.width)
            taps = 1, 0, min(MAX_DEPTH, depth - k)  # a product is a convolution with one tap
            for top in range(0, rows, TILE_ROWS):
                for i in range(TILE_ROWS):
                    starts[i] = min(top + i, rows - 1) * row_step
                target = sums, sums_at + top * vectors * block.width, is_first and k == 0
                multiply_tile(block, rows - top, width, (left, starts, 0, right, taps, right, target))

    @od.kernel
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
        scores, starts = block.local(KEY_RUN * step, np.float32), block.local(TILE_ROWS, np.int64)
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
            rows = q, _start(q_steps, sizes, head, 1, top), q_steps[PER_ROW]
            _transpose(block, rows, (scratch, queries, step), width, depth)
            visible = _visible(sizes, top + width - 1)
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
                a = k, _start(k_steps, sizes, head, sizes[SHARING], first), k_steps[PER_ROW], 1
                multiply(block, a, (scratch, queries), (scores, 0, True), (keys, depth, width), starts)
                for j in range(0, width, block.width):
                    column, earlier = (scores, j, step), peaks.load(j)
                    addends = mask, _start(mask_steps, sizes, head, 1, top + j) + first, mask_steps[PER_ROW]
                    _scale_and_mask(block, column, keys, scale, addends, width - j, tile)
                    peak = _peak(block, column, keys, first - top - j - sizes[FIRST_SEES] + 1, earlier)
                    peak = lang.where(peak - earlier <= PEAK_SLACK, earlier, peak)
                    peaks.store(j, peak)
                    peak = _zero_if_masked(peak)
                    rescale = attention_weight(earlier - peak)
                    weight_sums.store(j, weight_sums.load(j) * rescale + _weigh(block, column, keys, peak))
                    for at in range(results + j, results + (value_depth * step if first else 0), step):
                        scratch.store(at, scratch.load(at) * rescale)
                a = v, _start(v_steps, sizes, head, sizes[SHARING], first), 1, v_steps[PER_ROW]
                multiply(
                    block, a, (scores, 0), (scratch, results, first == 0), (value_depth, keys, width), starts
                )
            for j in range(0, width, block.width):
                total = weight_sums.load(j)
                for at in range(results + j, results + value_depth * step, step):
                    mixed = scratch.load(at)
                    scratch.store(at, lang.where(total == 0.0, masked_out, mixed / total))
                    notes = note_overflow(notes, lang.where(total > 0.0, mixed, 0.0))
            target = y, _start(y_steps, sizes, head, 1, top), y_steps[PER_ROW]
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
                _mix_in_float64(
                    block, operands, unit // panels, range(top, min(top + step, sizes[QUERIES])), sums
                )

    return attend


def _store_weight(row: tuple[od.InOut, int, float], i: int, count: int) -> lang.Vector:
    scores, at, peak = row
    weight = attention_weight(scores.load(at + i, count, peak) - peak)
    scores.store(at + i, weight, count)
    return weight


_store_weights = over_row(_store_weight)


def _mix_values(
    block: od.Block,
    weights: tuple[od.In, int, float],
    values: tuple[od.In, int, int],
    target: tuple[od.Out, int],
    keys: int,
    columns: int,
) -> lang.Vector:
    """Store a few vectors of one query's result, and note overflows. The weights come with their sum."""
    (w, w_at, total), (v, v_at, step), (y, y_at) = weights, values, target
    sums, run = block.registers(1, AT_ONCE), block.registers(1, AT_ONCE)
    for first in range(0, keys, KEY_RUN):
        for key in range(first, min(first + KEY_RUN, keys)):
            for j in range(AT_ONCE):
                value = v.load(v_at + key * step + j * block.width, columns - j * block.width)
                run[0, j] = lang.fma(value, w[w_at + key], run[0, j])
        for j in range(AT_ONCE):
            sums[0, j], run[0, j] = carry(sums[0, j], run[0, j])
    notes = block.splat(0.0)
    for j in range(AT_ONCE):
        y.store(y_at + j * block.width, sums[0, j] / total, columns - j * block.width)
        notes = note_overflow(notes, sums[0, j])
    return notes if total > 0.0 else block.splat(0.0)


@od.kernel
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
    at, depth = block.index * sizes[KEYS], sizes[VALUE_DEPTH]
    share, notes = block.range(y.size // depth), block.splat(0.0)
    for unit in share:
        head, query = unit // sizes[QUERIES], unit % sizes[QUERIES]
        q_at, mask_at = _start(q_steps, sizes, head, 1, query), _start(mask_steps, sizes, head, 1, query)
        k_at, keys = _start(k_steps, sizes, head, sizes[SHARING], 0), _visible(sizes, query)
        for key in range(keys):
            score = dot(block, (q, q_at, k, k_at + key * k_steps[PER_ROW]), sizes[DEPTH])
            scores[at + key] = score * scale + (mask[mask_at + key] if mask.size else 0.0)
        peak = row_peak(block, scores, at, keys)
        total = _store_weights(block, (scores, at, 0.0 if peak == -math.inf else peak), keys)
        v_at, y_at = _start(v_steps, sizes, head, sizes[SHARING], 0), _start(y_steps, sizes, head, 1, query)
        for left in range(0, depth, AT_ONCE * block.width):
            values = v, v_at + left, v_steps[PER_ROW]
            notes += _mix_values(block, (scores, at, total), values, (y, y_at + left), keys, depth - left)
        for i in range(depth if total == 0.0 else 0):
            y[y_at + i] = masked_out
    if has_overflowed(notes):
        operands = (q, q_steps), (k, k_steps), (v, v_steps), (mask, mask_steps), (y, y_steps), sizes, scale
        sums = block.local(VALUE_STRIP, np.float64)
        for unit in share:
            query = unit % sizes[QUERIES]
            _mix_in_float64(block, operands, unit // sizes[QUERIES], range(query, query + 1), sums)


@od.kernel
def attend_scalars(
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
    at = block.index * sizes[KEYS]
    for unit in block.range(y.size // sizes[VALUE_DEPTH]):
        head, query = unit // sizes[QUERIES], unit % sizes[QUERIES]
        q_at, mask_at = _start(q_steps, sizes, head, 1, query), _start(mask_steps, sizes, head, 1, query)
        k_at, v_at = (
            _start(k_steps, sizes, head, sizes[SHARING], 0),
            _start(v_steps, sizes, head, sizes[SHARING], 0),
        )
        keys, peak, total = _visible(sizes, query), -math.inf, (0.0, 0.0)
        for key in range(keys):
            score = 0.0
            for i in range(sizes[DEPTH]):
                score += q[q_at + i] * k[k_at + key * k_steps[PER_ROW] + i]
            scores[at + key] = score = score * scale + (mask[mask_at + key] if mask.size else 0.0)
            peak = score if score > peak or score != score else peak
        for key in range(keys):
            scores[at + key] = math.exp(scores[at + key] - peak)
            total = add_carefully(total, scores[at + key])
        for key in range(keys):  # first, so that large values cannot overflow on the way to their mean
            scores[at + key] = divide_floats(scores[at + key], total[0])
        for i in range(sizes[VALUE_DEPTH]):
            value = 0.0, 0.0
            for key in range(keys):
                value = add_carefully(value, scores[at + key] * v[v_at + key * v_steps[PER_ROW] + i])
            result = masked_out if peak == -math.inf else value[0]
            y[_start(y_steps, sizes, head, 1, query) + i] = result


def _by_heads(call: od.OpCall, x: Operand) -> tuple[list[int], list[int]]:
    """Its sizes and strides, in the order BHSD."""
    order, strides = [call.attrs["layout"].index(axis) for axis in "BHSD"], contiguous(x.shape)
    return [x.shape[axis] for axis in order], [strides[axis] for axis in order]


def _tile_attention(call: od.OpCall, panel_width: int | None = None) -> list[od.Tiling]:
    (q, k, v, mask), (y,), attrs = call.inputs, call.outputs, call.attrs
    ((batch, heads, queries, depth), q_strides), ((_, shared, keys, value_depth), v_strides) = (
        _by_heads(call, x) for x in (q, v)
    )
    if 2 * queries <= call.device.vector_width:
        panel_width = None
    units = batch * heads * ceil_div(queries, panel_width or 1)
    blocks = block_count(call.device, y.size * max(keys, 1), units)
    carried_rows = value_depth if needs_carries(ceil_div(keys, KEY_RUN)) else 0
    rows = depth + ceil_div(value_depth, TILE_ROWS) * TILE_ROWS + carried_rows
    each = rows * panel_width if panel_width else keys
    scratch = call.workspace(blocks * each, np.promote_types(q.dtype, np.float32))
    mask_strides = broadcast(mask.shape if mask else (), 4)
    strides = q_strides, _by_heads(call, k)[1], v_strides, mask_strides, _by_heads(call, y)[1]
    first_sees = max(min(attrs["offset"] + 1, keys), -queries) if attrs["causal"] else keys
    sizes = heads, heads // shared, queries, keys, depth, value_depth, first_sees
    scale = depth**-0.5 if attrs["scale"] is None else attrs["scale"]
    buffers = q, k, v, mask or nothing(q), y, scratch
    args = *buffers, *(tuple(steps[:3]) for steps in strides), sizes, scale, attrs["masked_out"]
    return [od.Tiling(key=Key.PANELS if panel_width else Key.ONE_BY_ONE, block_dim=blocks, args=args)]


def implementations(vector_width: int) -> Iterator[Implementation]:
    vectors, attention = machine.tile_vectors(vector_width), partial(Implementation, op_type="Attention")
    by_panels = partial(_tile_attention, panel_width=vectors * vector_width)
    kernels: dict[int, od.Kernel] = {
        Key.ONE_BY_ONE: attend_one_by_one,
        Key.PANELS: _attention_kernel(vectors),
    }
    yield attention(dtypes=VECTOR_DTYPES, kernels=kernels, tiling=by_panels)
    yield attention(dtypes=FLOAT64, kernels={Key.ONE_BY_ONE: attend_scalars}, tiling=_tile_attention)
