"""Compute attention for one query at a time: score its keys, take their softmax, and mix the values."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opdock.kernels import Block, In, InOut, Kernel, Out, lang
from opdock.library.access import Access
from opdock.library.dtypes import FLOAT64, VECTOR_DTYPES, Function, divide_floats
from opdock.library.launches import block_count, named, nothing
from opdock.library.softmax import row_softmax
from opdock.library.strides import broadcast, contiguous
from opdock.library.sums import RUN, add_carefully, carry, over_row
from opdock.plugin import Implementation, OpCall, Tiling

# The tiling data of an operand says how far apart its batches, heads and rows lie.
PER_BATCH, PER_HEAD, PER_ROW = range(3)
# These are the positions of the fields of `AttentionSizes`.
HEADS, SHARING, QUERIES, KEYS, DEPTH, VALUE_DEPTH, FIRST_SEES = range(7)

Rows = tuple[In, int, int]
"""A buffer, where its first row starts, and the step between its rows."""


class AttentionSizes(NamedTuple):
    """The sizes of a call, as its kernel gets them."""

    heads: int
    sharing: int
    """How many neighbouring heads share their keys and values."""
    queries: int
    keys: int
    depth: int
    value_depth: int
    first_sees: int
    """Query `i` sees the keys before number `i + first_sees`."""


class _Steps(NamedTuple):
    """The kernel functions that do the three steps for one query."""

    dot: Function
    softmax: Function
    """It turns the scores into weights, in place, and returns the largest score."""
    mix: Function


def row_start(steps: In, sizes: In, head: int, sharing: int, row: int) -> int:
    """Return where a row of a head lies. Heads count through all batches, and `sharing` of them have one."""
    in_batch = head % sizes[HEADS] // sharing * steps[PER_HEAD] + row * steps[PER_ROW]
    return int(head // sizes[HEADS] * steps[PER_BATCH] + in_batch)


def visible_keys(sizes: In, query: int) -> int:
    """Return how many keys a query sees."""
    return int(max(min(query + sizes[FIRST_SEES], sizes[KEYS]), 0))


def _vector_steps(access: Access) -> _Steps:
    load, store = access.load, access.store

    def products(pair: tuple[In, int, In, int], i: int, count: int) -> lang.Vector:
        q, q_at, k, k_at = pair
        return load(q, q_at + i, count) * load(k, k_at + i, count)

    def mix(block: Block, weights: Any, values: Rows, y: Out, y_at: int, length: int) -> None:
        (w, w_at, keys), (v, v_at, step) = weights, values
        for i in range(0, length, block.width):
            total, run = block.splat(0.0), block.splat(0.0)
            for first in range(0, keys, RUN):
                for key in range(first, min(first + RUN, keys)):
                    run = lang.fma(load(v, v_at + key * step + i, length - i), w[w_at + key], run)
                total, run = carry(total, run)
            store(block, y, y_at + i, total, length - i)

    return _Steps(over_row(products), row_softmax(access), mix)


def _dot_scalars(block: Block, pair: tuple[In, int, In, int], length: int) -> float:
    (q, q_at, k, k_at), total = pair, 0.0
    for i in range(length):
        total += q[q_at + i] * k[k_at + i]
    return total


def _softmax_scalars(block: Block, scores: In, weights: InOut, at: int, keys: int) -> float:
    row_max, total = -math.inf, (0.0, 0.0)
    for i in range(at, at + keys):
        row_max = scores[i] if scores[i] > row_max or scores[i] != scores[i] else row_max
    for i in range(at, at + keys):
        weights[i] = math.exp(scores[i] - row_max)
        total = add_carefully(total, weights[i])
    for i in block.parallel(range(at, at + keys)):
        weights[i] = divide_floats(weights[i], total[0])
    return row_max


def _mix_scalars(block: Block, weights: Any, values: Rows, y: Out, y_at: int, length: int) -> None:
    (w, w_at, keys), (v, v_at, step) = weights, values
    for i in block.parallel(range(length)):
        total = 0.0, 0.0
        for key in range(keys):
            total = add_carefully(total, w[w_at + key] * v[v_at + key * step + i])
        y[y_at + i] = total[0]


def _attention_kernel(name: str, steps: _Steps) -> Kernel:
    dot, softmax, mix = steps

    def attend(
        block: Block,
        q: In,
        k: In,
        v: In,
        mask: In,
        y: Out,
        scores: Out,
        q_steps: In,
        k_steps: In,
        v_steps: In,
        mask_steps: In,
        y_steps: In,
        sizes: In,
        scale: float,
        masked_out: float,
    ) -> None:
        at, depth, k_step = block.index * sizes[KEYS], sizes[DEPTH], k_steps[PER_ROW]
        for unit in block.range(y.size // sizes[VALUE_DEPTH]):
            head, query = divmod(unit, sizes[QUERIES])
            q_at, y_at = row_start(q_steps, sizes, head, 1, query), row_start(y_steps, sizes, head, 1, query)
            k_at, keys = row_start(k_steps, sizes, head, sizes[SHARING], 0), visible_keys(sizes, query)
            mask_at = row_start(mask_steps, sizes, head, 1, query)
            for key in range(keys):
                score = dot(block, (q, q_at, k, k_at + key * k_step), depth)
                scores[at + key] = score * scale + (mask[mask_at + key] if mask.size else 0.0)
            # The weights are normalised first, so that large values cannot overflow on the way to their mean.
            if softmax(block, scores, scores, at, keys) == -math.inf:
                for i in block.parallel(range(sizes[VALUE_DEPTH])):
                    y[y_at + i] = masked_out
            else:
                values = v, row_start(v_steps, sizes, head, sizes[SHARING], 0), v_steps[PER_ROW]
                mix(block, (scores, at, keys), values, y, y_at, sizes[VALUE_DEPTH])

    return named(name, attend)


def _in_bhsd(call: OpCall, by_axis: Any) -> tuple[int, ...]:
    """Return an operand's sizes or strides in the order of batch, heads, sequence and depth."""
    return tuple(by_axis[call.attrs["layout"].index(axis)] for axis in "BHSD")


def attention_sizes(call: OpCall) -> AttentionSizes:
    """Return the sizes of a call of Attention."""
    (q, _, v, _), attrs = call.inputs, call.attrs
    (_, heads, queries, depth), (_, shared, keys, value_depth) = (
        _in_bhsd(call, q.shape),
        _in_bhsd(call, v.shape),
    )
    first_sees = max(min(attrs["offset"] + 1, keys), -queries) if attrs["causal"] else keys
    return AttentionSizes(heads, heads // shared, queries, keys, depth, value_depth, first_sees)


def attention_launch(call: OpCall, sizes: AttentionSizes, key: int, blocks: int, scratch_size: int) -> Tiling:
    """Return the launch of an attention kernel, whose blocks each need so many elements of scratch memory."""
    (q, k, v, mask), (y,), attrs = call.inputs, call.outputs, call.attrs
    scratch = call.workspace(blocks * scratch_size, np.promote_types(q.dtype, np.float32))
    q_steps, k_steps, v_steps, y_steps = (_in_bhsd(call, contiguous(x.shape))[:3] for x in (q, k, v, y))
    mask_steps = tuple(broadcast(mask.shape if mask else (), 4)[:3])
    scale = sizes.depth**-0.5 if attrs["scale"] is None else attrs["scale"]
    buffers, steps = (
        (q, k, v, mask or nothing(q), y, scratch),
        (q_steps, k_steps, v_steps, mask_steps, y_steps),
    )
    return Tiling(
        key=key, block_dim=blocks, args=(*buffers, *steps, tuple(sizes), scale, attrs["masked_out"])
    )


def _tile(call: OpCall) -> list[Tiling]:
    sizes, (y,) = attention_sizes(call), call.outputs
    blocks = block_count(call.device, y.size * max(sizes.keys, 1), y.size // sizes.value_depth)
    return [attention_launch(call, sizes, 0, blocks, sizes.keys)]


def implementations(access: Access) -> Iterator[Implementation]:
    for dtypes, name, steps in [
        (VECTOR_DTYPES, "attend", _vector_steps(access)),
        (FLOAT64, "attend_scalars", _Steps(_dot_scalars, _softmax_scalars, _mix_scalars)),
    ]:
        kernels = {0: _attention_kernel(name, steps)}
        yield Implementation(op_type="Attention", dtypes=dtypes, kernels=kernels, tiling=_tile)
