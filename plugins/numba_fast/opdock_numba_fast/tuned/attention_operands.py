"""Hold what the tuned attention kernels share: their run of keys, and the slow path for overflows."""

import math

import opdock as od
from opdock import lang
from opdock.library.attention import (
    DEPTH,
    SHARING,
    VALUE_DEPTH,
    row_start,
    visible_keys,
)
from opdock_numba_fast.tuned.tiles import TILE_ROWS

KEY_RUN = 22 * TILE_ROWS
VALUE_STRIP = 128
"""How many elements of a result the slow path sums side by side."""

Strided = tuple[od.In, od.In]
"""A buffer, and its tiling data."""
Operands = tuple[Strided, Strided, Strided, Strided, tuple[od.InOut, od.In], od.In, float]
"""The queries, keys, values, mask and results, then the sizes and the scale."""


def _score(operands: Operands, head: int, query: int, key: int) -> float:
    (q, q_steps), (k, k_steps), _, (mask, mask_steps), _, sizes, scale = operands
    q_at, k_at = (
        row_start(q_steps, sizes, head, 1, query),
        row_start(k_steps, sizes, head, sizes[SHARING], key),
    )
    score = 0.0
    for i in range(sizes[DEPTH]):
        score += q[q_at + i] * k[k_at + i]
    return score * scale + (mask[row_start(mask_steps, sizes, head, 1, query) + key] if mask.size else 0.0)


def mix_in_float64(block: od.Block, operands: Operands, head: int, queries: range, sums: od.InOut) -> None:
    """Compute again, a scalar at a time, those results of some queries that are not finite.

    The kernels divide by the sum of the weights last, so large values can overflow float32 before that.
    """
    _, _, (v, v_steps), _, (y, y_steps), sizes, _ = operands
    for query in queries:
        y_at = row_start(y_steps, sizes, head, 1, query)
        for left in range(0, sizes[VALUE_DEPTH], VALUE_STRIP):
            strip, is_finite = range(min(VALUE_STRIP, sizes[VALUE_DEPTH] - left)), True
            for i in strip:
                sums[i], is_finite = 0.0, is_finite and math.isfinite(y[y_at + left + i])
            peak, total = -1e300, 0.0  # below every finite score, and yet finite itself
            for key in range(0 if is_finite else visible_keys(sizes, query)):
                score = lang.max_lanes(block.splat(_score(operands, head, query, key)))  # as a float32
                v_at, top = row_start(v_steps, sizes, head, sizes[SHARING], key) + left, max(score, peak)
                rescale, weight = math.exp(peak - top), math.exp(score - top)
                peak, total = top, total * rescale + weight
                for i in strip:
                    sums[i] = sums[i] * rescale + weight * v[v_at + i]
            for i in strip:
                if total > 0.0 and not math.isfinite(y[y_at + left + i]) and math.isfinite(sums[i]):
                    y[y_at + left + i] = sums[i] / total
