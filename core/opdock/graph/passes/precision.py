"""Keep float16 and bfloat16 steps wide where exporters spell out what a fused operator computes wide."""

import functools

import numpy as np

from opdock import ops
from opdock.graph.ir.building import cast, is_narrow, widen
from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.ir.own_operators import view
from opdock.graph.passes.rewriting import Uses, altered, rewritten
from opdock.graph.passes.target import Target

_SCORE_OPERATORS = ops.add, ops.sub, ops.mul, ops.div, ops.where
_MAX_SCORE_STEPS = 4
"""So many steps of those operators before a softmax are widened: a scale, a bias and two masks."""
_FACTOR_OPERATORS = ops.mul, ops.div, ops.transpose
_MAX_FACTOR_STEPS = 2
"""So many steps of those operators before the scores' product are widened: a scale and a transpose."""
_STATISTIC_OPERATORS = (
    *(ops.add, ops.mul, ops.div, ops.pow, ops.sqrt, ops.reciprocal),
    *(ops.maximum, ops.minimum, ops.clip, view),
)
"""A sum of squares stays in float32 through these operators.

Subtraction is not one of them: an unrounded value less its rounded equal would not be zero.
"""


def widen_attention(graph: Graph, target: Target) -> Graph:
    """Let a float16 or bfloat16 softmax reach the next product in float32.

    That is attention as exporters spell it out. Weights that are rounded no longer sum to 1, and the small
    ones vanish. The scores are made, scaled and masked in float32 too: a float16 score of 1,000 is off by
    up to a quarter, and a mask of -65504 would absorb it or overflow with it. ONNX Runtime rounds none of
    these in float16 either.
    """

    def widened(product: Value, uses: Uses) -> Value | None:
        weights, *others = product.inputs
        if not is_narrow(product) or not (wide_weights := _wide_weights(weights)):
            return None
        return cast(altered(product, wide_weights, *(x and widen(x) for x in others)), product.dtype)

    return rewritten(graph, {ops.matmul: [widened]})


def _wide_weights(weights: Value) -> Value | None:
    """Return a softmax as float32, with the step that clears its masked rows, or None if it is no softmax."""
    if weights.op is ops.softmax:
        return altered(weights, _wide_scores(weights.inputs[0], _MAX_SCORE_STEPS))
    if weights.op is not ops.where or weights.inputs[2].op is not ops.softmax:
        return None
    condition, zero, softmax = weights.inputs
    wide = _wide_weights(softmax)
    if condition.op is ops.isnan and condition.inputs[0] is softmax:
        condition = altered(condition, wide)
    return altered(weights, condition, widen(zero), wide)


def _wide_scores(x: Value, steps: int) -> Value:
    """Return scores as float32, computing in that dtype their last `steps` and the product before those."""
    if x.follows_from_sizes or not is_narrow(x):
        return widen(x)
    if x.op is ops.matmul:
        return altered(x, *(source and _wide_factor(source, _MAX_FACTOR_STEPS) for source in x.inputs))
    if not steps or x.op not in _SCORE_OPERATORS:
        return widen(x)
    return altered(x, *(_wide_scores(source, steps - 1) for source in x.inputs))


def _wide_factor(x: Value, steps: int) -> Value:
    """Return queries or keys as float32. Some exporters scale these in place of the scores."""
    if not steps or x.follows_from_sizes or x.op not in _FACTOR_OPERATORS:
        return widen(x)
    return altered(x, *(_wide_factor(source, steps - 1) for source in x.inputs))


def widen_sums_of_squares(graph: Graph, target: Target) -> Graph:
    """Keep the root of a float16 sum of squares in float32 until it is applied.

    In RMS normalisation the squares overflow from 256 on, though their root mean fits. So the arithmetic
    that follows is in float32, up to the first step that combines the root with other data. A mean may
    stand for the sum, and any product or power for the squares. A sum of which no root is taken is left
    alone, since widening it would double its time.
    """
    unrounded: dict[Value, Value] = {}
    widen_once = functools.cache(widen)  # the tensor that is squared is usually the one that is scaled

    def widened(value: Value, uses: Uses) -> Value | None:
        if _is_sum_of_float16_squares(value):
            squares = value.inputs[0]
            wide = altered(value, altered(squares, *map(widen_once, squares.inputs)))
        elif value.op in _STATISTIC_OPERATORS and any(x in unrounded for x in value.inputs):
            wide = altered(value, *(unrounded.get(x) or widen_once(x) for x in value.inputs))
        else:
            return None
        follows_a_root = any(x in unrounded and x.op is ops.cast for x in value.inputs)
        rounded = cast(wide, np.float16) if follows_a_root or value.op in (ops.sqrt, ops.pow) else value
        if not follows_a_root or all(x in unrounded or x.follows_from_sizes for x in value.inputs):
            unrounded[rounded] = wide
        return rounded

    is_needed = any(map(_is_sum_of_float16_squares, graph.computed))
    rules = {op: [widened] for op in (ops.reduce_mean, ops.reduce_sum, *_STATISTIC_OPERATORS)}
    return rewritten(graph, rules) if is_needed else graph


def _is_sum_of_float16_squares(value: Value) -> bool:
    is_sum = value.op in (ops.reduce_mean, ops.reduce_sum) and value.dtype == np.float16
    return is_sum and value.inputs[0].op in (ops.pow, ops.mul)
