"""Attention, a few queries at a time so that their scores stay in the cache; and the rotary embedding."""

import math
from collections.abc import Callable, Iterator

import numpy as np

import opdock as od
from opdock import lang
from opdock.plugin import Implementation, Operand
from opdock_numba_fast import machine
from opdock_numba_fast.tuned import copies
from opdock_numba_fast.tuned.dtypes import FLOAT64, FLOATS, VECTOR_DTYPES
from opdock_numba_fast.tuned.functions import softmax_weight
from opdock_numba_fast.tuned.gemm import MAX_DEPTH, TILE_ROWS
from opdock_numba_fast.tuned.reductions import over_row
from opdock_numba_fast.tuned.strides import (
    block_count,
    broadcast,
    ceil_div,
    contiguous,
    nothing,
    offset_of,
    walk,
)

# The tiling data of an operand: how far apart its batches, heads and rows lie.
PER_BATCH, PER_HEAD, PER_ROW = range(3)
# And the sizes. Query `i` sees the keys before `i + FIRST_SEES`, and `SHARING` heads share theirs.
HEADS, SHARING, QUERIES, KEYS, DEPTH, VALUE_DEPTH, FIRST_SEES, SCORE_STEP = range(8)
VALUE_VECTORS = 2
"""Heads are narrow, so the tile over the values is too."""


def _start(steps: od.In, sizes: od.In, head: int, sharing: int, row: int) -> int:
    in_batch = head % sizes[HEADS] // sharing * steps[PER_HEAD] + row * steps[PER_ROW]
    return int(head // sizes[HEADS] * steps[PER_BATCH] + in_batch)


def _visible(sizes: od.In, query: int) -> int:
    return int(max(min(query + sizes[FIRST_SEES], sizes[KEYS]), 0))


def _tile_function(vectors: int) -> Callable[..., None]:
    def multiply_tile(
        block: od.Block,
        a: tuple[od.In, int, int],
        b: tuple[od.In, int, int],
        c: tuple[od.Out, int, int],
        rows: int,
        depth: int,
        columns: int,
        gains: od.In,
    ) -> None:
        """A matrix is a buffer, its start and the step between its rows. Each row of `c` has its gain."""
        (left, a_at, a_step), (right, b_at, b_step), (product, c_at, c_step) = a, b, c
        tile = block.registers(TILE_ROWS, vectors)
        for start in range(0, depth, MAX_DEPTH):
            run = block.registers(TILE_ROWS, vectors)
            for k in range(start, min(start + MAX_DEPTH, depth)):
                for i in range(TILE_ROWS):
                    element = block.splat(left[a_at + min(i, rows - 1) * a_step + k])
                    for j in range(vectors):
                        row = right.load(b_at + k * b_step + j * block.width, columns - j * block.width)
                        run[i, j] = lang.fma(element, row, run[i, j])
            for i in range(TILE_ROWS):
                for j in range(vectors):
                    tile[i, j] = tile[i, j] + run[i, j]
        for i in range(TILE_ROWS):
            for j in range(vectors):
                count = columns - j * block.width if i < rows else 0
                product.store(c_at + i * c_step + j * block.width, tile[i, j] * gains[i], count)

    return multiply_tile


def _store_weight(row: tuple[od.InOut, int, float], i: int, count: int) -> lang.Vector:
    scores, at, peak = row
    weight = softmax_weight(scores.load(at + i, count, -math.inf) - peak)
    scores.store(at + i, weight, count)
    return weight


_store_weights = over_row(_store_weight)


def _weigh(block: od.Block, scores: od.InOut, at: int, mask: od.In, mask_at: int, visible: int) -> float:
    """Turn a row of scores into weights, and return their sum, or 0 if all are -inf."""
    peaks = block.splat(-math.inf)
    for i in range(0, visible, block.width):
        masked = scores.load(at + i, visible - i, -math.inf)
        if mask.size:
            masked += mask.load(mask_at + i, visible - i)
            scores.store(at + i, masked, visible - i)
        peaks = lang.maximum(masked, peaks)
    peak = lang.max_lanes(peaks)
    return 0.0 if peak == -math.inf else float(_store_weights(block, (scores, at, peak), visible))


def _attention_kernel(vectors: int) -> od.Kernel:
    score_tile, value_tile = _tile_function(vectors), _tile_function(VALUE_VECTORS)

    @od.kernel
    def attend(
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
        """`k` is transposed, so that its rows run along the keys."""
        scales, gains = block.local(TILE_ROWS, np.float32), block.local(TILE_ROWS, np.float32)
        for i in range(TILE_ROWS):
            scales[i] = gains[i] = scale
        tiles, step, depth = ceil_div(sizes[QUERIES], TILE_ROWS), sizes[SCORE_STEP], sizes[VALUE_DEPTH]
        at = block.index * TILE_ROWS * step
        for unit in block.range(y.size // (sizes[QUERIES] * depth) * tiles):
            head, top = unit // tiles, unit % tiles * TILE_ROWS
            rows = min(TILE_ROWS, sizes[QUERIES] - top)
            keys, queries = (
                _visible(sizes, top + rows - 1),
                (q, _start(q_steps, sizes, head, 1, top), q_steps[PER_ROW]),
            )
            k_at, v_at = (
                _start(k_steps, sizes, head, sizes[SHARING], 0),
                _start(v_steps, sizes, head, sizes[SHARING], 0),
            )
            for left in range(0, keys, vectors * block.width):
                columns, target = (k, k_at + left, k_steps[PER_ROW]), (scores, at + left, step)
                score_tile(block, queries, columns, target, rows, sizes[DEPTH], keys - left, scales)
            mask_at, y_at = _start(mask_steps, sizes, head, 1, top), _start(y_steps, sizes, head, 1, top)
            for i in range(rows):
                visible = _visible(sizes, top + i)
                total = _weigh(block, scores, at + i * step, mask, mask_at + i * mask_steps[PER_ROW], visible)
                gains[i] = 1.0 / total if total != 0.0 else 0.0
                for j in range(visible, keys):
                    scores[at + i * step + j] = 0.0
            for left in range(0, depth, VALUE_VECTORS * block.width):
                columns, target = (v, v_at + left, v_steps[PER_ROW]), (y, y_at + left, y_steps[PER_ROW])
                value_tile(block, (scores, at, step), columns, target, rows, keys, depth - left, gains)
            for i in range(rows):
                for j in range(depth if gains[i] == 0.0 else 0):
                    y[y_at + i * y_steps[PER_ROW] + j] = masked_out

    return attend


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
    at = block.index * sizes[SCORE_STEP]
    for unit in block.range(y.size // sizes[VALUE_DEPTH]):
        head, query = unit // sizes[QUERIES], unit % sizes[QUERIES]
        q_at, mask_at = _start(q_steps, sizes, head, 1, query), _start(mask_steps, sizes, head, 1, query)
        k_at, v_at = (
            _start(k_steps, sizes, head, sizes[SHARING], 0),
            _start(v_steps, sizes, head, sizes[SHARING], 0),
        )
        keys, peak, total = _visible(sizes, query), -math.inf, 0.0
        for key in range(keys):
            score = 0.0
            for i in range(sizes[DEPTH]):
                score += q[q_at + i] * k[k_at + key * k_steps[PER_ROW] + i]
            scores[at + key] = score = score * scale + (mask[mask_at + key] if mask.size else 0.0)
            peak = score if score > peak or score != score else peak
        for key in range(keys):
            scores[at + key] = math.exp(scores[at + key] - peak)
            total += scores[at + key]
        for i in range(sizes[VALUE_DEPTH]):
            value = 0.0
            for key in range(keys):
                value += scores[at + key] * v[v_at + key * v_steps[PER_ROW] + i]
            y[_start(y_steps, sizes, head, 1, query) + i] = masked_out if peak == -math.inf else value / total


def _by_heads(call: od.OpCall, x: Operand) -> tuple[list[int], list[int]]:
    """Its sizes and strides, in the order BHSD."""
    order, strides = [call.attrs["layout"].index(axis) for axis in "BHSD"], contiguous(x.shape)
    return [x.shape[axis] for axis in order], [strides[axis] for axis in order]


def _attend(call: od.OpCall, k: Operand, k_strides: list[int], rows: int, score_step: int) -> od.Tiling:
    (q, _, v, mask), (y,), attrs = call.inputs, call.outputs, call.attrs
    ((batch, heads, queries, depth), q_strides), ((_, shared, keys, value_depth), v_strides) = (
        _by_heads(call, x) for x in (q, v)
    )
    blocks = block_count(call.device, y.size * max(keys, 1), batch * heads * ceil_div(queries, rows))
    scores = call.workspace(blocks * rows * score_step, np.promote_types(q.dtype, np.float32))
    strides = q_strides, k_strides, v_strides, broadcast(mask.shape if mask else (), 4), _by_heads(call, y)[1]
    first_sees = max(min(attrs["offset"] + 1, keys), -queries) if attrs["causal"] else keys
    sizes = heads, heads // shared, queries, keys, depth, value_depth, first_sees, score_step
    scale = depth**-0.5 if attrs["scale"] is None else attrs["scale"]
    buffers = q, k, v, mask or nothing(q), y, scores
    args = *buffers, *(tuple(each[:3]) for each in strides), sizes, scale, attrs["masked_out"]
    return od.Tiling(block_dim=blocks, args=args)


def _tile_vectors(call: od.OpCall) -> list[od.Tiling]:
    k, width = call.inputs[1], call.device.vector_width
    (batch, heads, keys, depth), (*leading, per_key, _) = _by_heads(call, k)
    step = (ceil_div(keys, width) | 1) * width  # an odd number of vectors spreads the rows over the cache
    columns = call.workspace((batch, heads, depth, step), k.dtype)
    source = copies.Strided(k, (*leading, 1, per_key))
    transposing = copies.copy(call.device, (batch, heads, depth, keys), source, copies.whole(columns))
    return [*transposing, _attend(call, columns, contiguous(columns.shape), TILE_ROWS, step)]


def _tile_scalars(call: od.OpCall) -> list[od.Tiling]:
    shape, strides = _by_heads(call, call.inputs[1])
    return [_attend(call, call.inputs[1], strides, 1, shape[2])]


class Attention:
    """The kernels for one vector width."""

    def __init__(self, width: int) -> None:
        self._kernels = {0: _attention_kernel(machine.tile_vectors(width)), **copies.KERNELS}

    def implementations(self) -> Iterator[Implementation]:
        yield Implementation(
            op_type="Attention", dtypes=VECTOR_DTYPES, kernels=self._kernels, tiling=_tile_vectors
        )


def _rotary_kernel(step: int) -> od.Kernel:
    @od.kernel
    def rotate(
        block: od.Block,
        x: od.In,
        cos: od.In,
        sin: od.In,
        y: od.Out,
        angle_rows: od.In,
        length: int,
        pairs: int,
    ) -> None:
        apart = pairs if step == 1 else 1
        for row in block.range(y.size // length):
            at, angle = row * length, offset_of(row, angle_rows)
            for i in range(pairs):
                a, b = x[at + i * step], x[at + i * step + apart]
                y[at + i * step] = a * cos[angle + i] - b * sin[angle + i]
                y[at + i * step + apart] = a * sin[angle + i] + b * cos[angle + i]
            for i in range(at + 2 * pairs, at + length):
                y[i] = x[i]

    return rotate


def _tile_rotary(call: od.OpCall) -> list[od.Tiling]:
    (x, cos, sin), (y,) = call.inputs, call.outputs
    args = (
        x,
        cos,
        sin,
        y,
        walk(x.shape[:-1], broadcast(cos.shape, len(x.shape))[:-1]),
        x.shape[-1],
        cos.shape[-1],
    )
    blocks = block_count(call.device, y.size, y.size // x.shape[-1])
    return [od.Tiling(key=int(call.attrs["interleaved"]), block_dim=blocks, args=args)]


def implementations() -> Iterator[Implementation]:
    """Those that use no vectors."""
    yield Implementation(
        op_type="Attention", dtypes=FLOAT64, kernels={0: attend_scalars}, tiling=_tile_scalars
    )
    kernels = {key: _rotary_kernel(1 + key) for key in (0, 1)}
    yield Implementation(op_type="RotaryEmbedding", dtypes=FLOATS, kernels=kernels, tiling=_tile_rotary)
