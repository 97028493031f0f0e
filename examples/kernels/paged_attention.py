"""Decode one token for each sequence from a paged cache: python examples/kernels/paged_attention.py

Keys and values each lie in a pool of shape `[pages, kv_heads, page_size, depth]`. Row `s` of the block
table lists the pages of sequence `s`, and `lengths[s]` counts its tokens, the newest included. One operator
writes the newest token into a pool, and the other attends to the pages where they lie, with no copy.
"""

import math
from typing import Any

import numpy as np

import opdock as od
from opdock import lang

Array = np.ndarray[Any, Any]
Spec = od.TensorSpec


def require_shapes(new: Spec, pool: Spec, table: Spec, lengths: Spec) -> None:
    (sequences, heads, depth), (_, kv_heads, _, pool_depth) = new.shape, pool.shape
    if depth != pool_depth or not kv_heads or heads % kv_heads:
        raise ValueError("give [sequences, heads, depth], with the pool's depth and a multiple of its heads")
    if table.shape[:-1] != (sequences,) or lengths.shape != (sequences,):
        raise ValueError(f"the table and the lengths must have one row for each of {sequences} sequences")


def page_of(block: od.Block, pool: od.In, table: od.In, sequence: int, token: int) -> int:
    """Return the page that holds a token. A compiled kernel checks no index, so this does."""
    pages, _, page_size, _ = pool.shape
    if not 0 <= token < table.shape[1] * page_size:
        block.fail("sequence {} has no token {}; give a length that its pages can hold", sequence, token)
    page: int = table[sequence, token // page_size]
    if not 0 <= page < pages:
        block.fail("sequence {} lists page {}; give one from 0 to {}", sequence, page, pages - 1)
    return page


# Writing the newest token


def write_shape(pool: Spec, new: Spec, table: Spec, lengths: Spec) -> list[Spec]:
    require_shapes(new, pool, table, lengths)
    if new.shape[1] != pool.shape[1]:
        raise ValueError(f"give a row for each of the pool's {pool.shape[1]} heads")
    return []


@od.operator("WritePage", shape=write_shape, updates=["pool"])
def write_page(pool: Array, new: Array, table: Array, lengths: Array) -> None:
    """Store `new`, of shape `[sequences, kv_heads, depth]`, as each sequence's last token."""
    number, slot = np.divmod(lengths - 1, pool.shape[2])
    pool[table[np.arange(len(table)), number], :, slot] = new


@od.kernel
def write_tokens(block: od.Block, pool: od.InOut, new: od.In, table: od.In, lengths: od.In) -> None:
    sequences, kv_heads, depth = new.shape
    for sequence in block.range(sequences):
        token = lengths[sequence] - 1
        page, slot = page_of(block, pool, table, sequence, token), token % pool.shape[2]
        for head in range(kv_heads):
            for i in range(0, depth, block.width):
                pool.store((page, head, slot, i), new.load((sequence, head, i), depth - i), depth - i)


@write_page.implement({0: write_tokens}, dtypes=[np.float32])
def tile_write(call: od.OpCall) -> list[od.Tiling]:
    return [od.Tiling(block_dim=1, args=(*call.inputs,))]  # it is too little work to share


# Attending


def attention_shape(q: Spec, keys: Spec, values: Spec, table: Spec, lengths: Spec) -> Spec:
    require_shapes(q, keys, table, lengths)
    if values.shape != keys.shape:
        raise ValueError("the keys and the values must have one shape")
    return q


@od.operator("PagedAttention", shape=attention_shape)
def paged_attention(q: Array, keys: Array, values: Array, table: Array, lengths: Array) -> Array:
    """Attend with `q`, of shape `[sequences, heads, depth]`. Neighbouring heads share their keys."""
    y, (_, kv_heads, page_size, depth) = np.zeros(q.shape), keys.shape
    for sequence, head in np.ndindex(q.shape[:2]):
        number, slot = np.divmod(np.arange(int(lengths[sequence])), page_size)
        tokens = table[sequence, number], head * kv_heads // q.shape[1], slot
        scores = keys[tokens].astype(np.float64) @ q[sequence, head] / math.sqrt(depth)
        weights = np.exp(scores - scores.max(initial=-math.inf))
        y[sequence, head] = weights / weights.sum() @ values[tokens]
    return y


def attention_kernel(group: int) -> od.Kernel:
    """Return the kernel in which a block serves `group` heads that share one sequence's keys and values.

    Each vector from the pool is loaded once for all those heads, whose sums lie in registers. The softmax
    is online: a head keeps its largest score so far, and rescales its sums when a page brings a larger one.
    """

    @od.kernel
    def attend(
        block: od.Block, q: od.In, keys: od.In, values: od.In, table: od.In, lengths: od.In, y: od.Out
    ) -> None:
        (_, heads, depth), (_, kv_heads, page_size, _) = q.shape, keys.shape
        sequence, head = divmod(block.index * group, heads)
        kv_head, width, length = head * kv_heads // heads, block.width, lengths[sequence]
        # Local rows have room for a whole last vector, since an access with a count is slower.
        queries = block.local((group, depth + width), np.float32)
        sums = block.local((group, depth + width), np.float32)
        weights = block.local((group, page_size + width), np.float32)
        largest, rescales = block.local(group, np.float32), block.local(group, np.float32)
        totals = block.local(group, np.float64)
        for g in range(group):
            largest[g], totals[g] = -math.inf, 0.0
            for i in range(0, depth, width):
                queries.store((g, i), q.load((sequence, head + g, i), depth - i) * depth**-0.5)
                sums.store((g, i), block.splat(0.0))
        for start in range(0, length, page_size):
            page, tokens = page_of(block, keys, table, sequence, start), min(page_size, length - start)
            next_page = page_of(block, keys, table, sequence, min(start + page_size, length - 1))
            for t in range(tokens):  # the scores
                dots = block.registers(group, 1)
                for i in range(0, depth, width):
                    key = keys.load((page, kv_head, t, i), depth - i)
                    values.prefetch((page, kv_head, t, i))
                    keys.prefetch((next_page, kv_head, t, i))
                    for g in range(group):
                        dots[g, 0] = lang.fma(key, queries.load((g, i)), dots[g, 0])
                for g in range(group):
                    weights[g, t] = lang.sum_lanes(dots[g, 0])
            for g in range(group):  # their exponentials
                before = largest[g]
                for t in range(tokens):
                    largest[g] = max(largest[g], weights[g, t])
                rescales[g] = math.exp(before - largest[g])
                totals[g] *= rescales[g]
                for t in range(0, tokens, width):
                    exps = lang.exp(weights.load((g, t), tokens - t, -math.inf) - largest[g])
                    weights.store((g, t), exps)
                    totals[g] += lang.sum_lanes(exps)
            for i in range(0, depth, width):  # the weighted values
                parts = block.registers(group, 1)
                for t in range(tokens):
                    value = values.load((page, kv_head, t, i), depth - i)
                    for g in range(group):
                        parts[g, 0] = lang.fma(value, weights[g, t], parts[g, 0])
                for g in range(group):
                    sums.store((g, i), lang.fma(sums.load((g, i)), rescales[g], parts[g, 0]))
        for g in range(group):
            factor = 1 / totals[g] if length > 0 else 0.0
            for i in range(0, depth, width):
                y.store((sequence, head + g, i), sums.load((g, i)) * factor, depth - i)

    return attend


GROUPS = range(1, 9)
"""A group's size is its tiling key. The sums of a larger one would not fit in the registers."""


@paged_attention.implement({group: attention_kernel(group) for group in GROUPS}, dtypes=[np.float32])
def tile_attention(call: od.OpCall) -> list[od.Tiling]:
    (sequences, heads, _), kv_heads = call.inputs[0].shape, call.inputs[1].shape[1]
    group = max(size for size in GROUPS if heads // kv_heads % size == 0)
    # Sequences differ in length, so many small blocks keep the cores evenly busy.
    return [od.Tiling(key=group, block_dim=sequences * heads // group, args=(*call.inputs, *call.outputs))]


def main() -> None:
    random = np.random.default_rng(0)
    with od.open(fallback="error") as dev:
        keys, values, table = dev.zeros((4, 2, 4, 10)), dev.zeros((4, 2, 4, 10)), dev.tensor([[2, 0], [1, 3]])
        for length in range(1, 7):
            lengths = dev.tensor([length, length])
            for pool in (keys, values):
                write_page(pool, dev.tensor(random.standard_normal((2, 2, 10), np.float32)), table, lengths)
        inputs = dev.tensor(random.standard_normal((2, 4, 10), np.float32)), keys, values, table, lengths
        wanted = paged_attention.formula(*(each.numpy() for each in inputs))
        print(f"error {np.abs(paged_attention(*inputs).numpy() - wanted).max():.1e}")


if __name__ == "__main__":
    main()
