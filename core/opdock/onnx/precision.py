"""Keep the steps within a node wide, so that nothing overflows on the way to its result."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from opdock import ops
from opdock.onnx.nodes import Node
from opdock.onnx.rewriting import Uses, altered, rewritten
from opdock.onnx.values import Value, apply, computed_in_order, view

WIDE_FUNCTION_BODIES = frozenset(
    {
        *("Attention", "FlexAttention", "CausalConvWithState", "GroupedMatMul", "SwiGLU"),
        *("Mish", "Softsign", "ThresholdedRelu"),
        *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
    }
)
"""These op types have function bodies of several steps in the input's dtype, so their inputs are widened."""
_SCORE_OPERATORS = ops.add, ops.sub, ops.mul, ops.div, ops.where
_MAX_SCORE_STEPS = 4
"""So many steps of those operators before a softmax are widened: a scale, a bias and two masks."""
_FACTOR_OPERATORS = ops.mul, ops.div, ops.transpose
_MAX_FACTOR_STEPS = 2
"""So many steps of those operators before the scores' product are widened: a scale and a transpose."""
_STATISTIC_OPERATORS = (
    *(ops.add, ops.sub, ops.mul, ops.div, ops.pow, ops.sqrt, ops.reciprocal),
    *(ops.maximum, ops.minimum, ops.clip, view),
)


def cast(x: Value, dtype: Any) -> Value:
    """Return the value in this dtype, which is the value itself if it has that dtype already."""
    return x if x.spec.dtype == dtype else apply(ops.cast, x, dtype=dtype)


def is_narrow(x: Value) -> bool:
    """Return whether the value is float16 or bfloat16."""
    return x.spec.dtype.name in ("float16", "bfloat16")


def widen(x: Value) -> Value:
    """Return a float16 or bfloat16 value as float32, and any other as it is."""
    return cast(x, np.float32) if is_narrow(x) else x


def with_wide_attention(outputs: list[Value]) -> list[Value]:
    """Return equal values in which a float16 or bfloat16 softmax reaches the next product in float32.

    That is attention as exporters spell it out. Weights that are rounded no longer sum to 1, and the small
    ones vanish. The scores are made, scaled and masked in float32 too: a float16 score of 1,000 is off by
    up to a quarter, and a mask of -65504 would absorb it or overflow with it. ONNX Runtime rounds none of
    these in float16 either.
    """

    def widened(product: Value, uses: Uses) -> Value | None:
        if not _is_product_of_narrow_softmax(product):
            return None
        weights, *others = product.inputs
        wide_weights = altered(weights, _wide_scores(weights.inputs[0], _MAX_SCORE_STEPS))
        return cast(altered(product, wide_weights, *(x and widen(x) for x in others)), product.spec.dtype)

    is_needed = any(map(_is_product_of_narrow_softmax, computed_in_order(outputs)))
    return rewritten(outputs, widened) if is_needed else outputs


def _wide_scores(x: Value, steps: int) -> Value:
    """Return the value as float32, with up to so many of its last steps, back to a product, made in that."""
    if x.key or not is_narrow(x):
        return widen(x)
    if x.op is ops.matmul:
        return altered(x, *(source and _wide_factor(source, _MAX_FACTOR_STEPS) for source in x.inputs))
    if not steps or x.op not in _SCORE_OPERATORS:
        return widen(x)
    return altered(x, *(_wide_scores(source, steps - 1) for source in x.inputs))


def _wide_factor(x: Value, steps: int) -> Value:
    """Return queries or keys as float32. Some exporters scale these in place of the scores."""
    if not steps or x.key or x.op not in _FACTOR_OPERATORS:
        return widen(x)
    return altered(x, *(_wide_factor(source, steps - 1) for source in x.inputs))


def _is_product_of_narrow_softmax(value: Value) -> bool:
    return value.op is ops.matmul and is_narrow(value) and value.inputs[0].op is ops.softmax


def with_wide_sums_of_squares(outputs: list[Value]) -> list[Value]:
    """Return equal values in which a float16 mean or sum of squares stays float32 until it is applied.

    That is RMS normalisation, however it is spelt. The squares overflow from 256 on, though their root mean
    fits. So the elementwise steps that follow are in float32, up to the one that broadcasts the result over
    a larger tensor. A sum of any other product or power is widened too, which does no harm.
    """
    unrounded: dict[Value, Value] = {}

    def widened(value: Value, uses: Uses) -> Value | None:
        if _is_sum_of_float16_squares(value):
            squares = value.inputs[0]
            factors = {x: widen(x) for x in squares.inputs}
            wide = altered(value, altered(squares, *(factors[x] for x in squares.inputs)))
        elif value.op in _STATISTIC_OPERATORS and any(x in unrounded for x in value.inputs):
            wide = altered(value, *(unrounded.get(x) or widen(x) for x in value.inputs))
        else:
            return None
        rounded = cast(wide, np.float16)
        if all(x.spec.size >= value.spec.size for x in value.inputs if x in unrounded):
            unrounded[rounded] = wide
        return rounded

    is_needed = any(map(_is_sum_of_float16_squares, computed_in_order(outputs)))
    return rewritten(outputs, widened) if is_needed else outputs


def _is_sum_of_float16_squares(value: Value) -> bool:
    is_sum = value.op in (ops.reduce_mean, ops.reduce_sum) and value.spec.dtype == np.float16
    return is_sum and value.inputs[0].op in (ops.pow, ops.mul)


def narrow_outputs(
    node: Node, inputs: Sequence[Value | None], results: Sequence[Value | None]
) -> list[Value | None]:
    """Round what a node computed from widened inputs to the dtypes that its schema gives it for `inputs`."""
    schema = onnx.defs.get_schema(node.op_type, node.opset, node.domain)
    dtypes = {formal.type_str: x.spec.dtype for formal, x in zip(schema.inputs, inputs, strict=False) if x}
    return [
        result and cast(result, dtypes[formal.type_str])
        for formal, result in zip(schema.outputs, results, strict=False)
    ]
