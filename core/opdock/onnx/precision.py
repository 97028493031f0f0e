"""Keep the steps within a node wide, so that nothing overflows on the way to its result."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from opdock import ops
from opdock.onnx.nodes import Node
from opdock.onnx.rewriting import Uses, altered, either_way, rewritten
from opdock.onnx.values import Value, apply, computed_in_order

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


def cast(x: Value, dtype: Any) -> Value:
    """Return the value in this dtype, which is the value itself if it has that dtype already."""
    return x if x.spec.dtype == dtype else apply(ops.cast, x, dtype=dtype)


def is_narrow(x: Value) -> bool:
    """Return whether the value is float16 or bfloat16."""
    return x.spec.dtype.name in ("float16", "bfloat16")


def widen(x: Value) -> Value:
    """Return a float16 or bfloat16 value as float32, and any other as it is."""
    return cast(x, np.float32) if is_narrow(x) else x


def with_wide_attention_weights(outputs: list[Value]) -> list[Value]:
    """Return equal values in which a float16 softmax reaches the product that follows it in float32.

    That is attention as exporters spell it out. Weights that are rounded to float16 no longer sum to 1, and
    the small ones vanish. The scaling and masking before the softmax are in float32 too, since a mask of
    -65504 would absorb a score or overflow with it. ONNX Runtime does not round any of these either.
    """

    def widened(product: Value, uses: Uses) -> Value | None:
        if not _is_product_of_float16_softmax(product):
            return None
        weights, *others = product.inputs
        wide_weights = altered(weights, _wide_scores(weights.inputs[0], _MAX_SCORE_STEPS))
        return cast(altered(product, wide_weights, *(x and widen(x) for x in others)), np.float16)

    is_needed = any(map(_is_product_of_float16_softmax, computed_in_order(outputs)))
    return rewritten(outputs, widened) if is_needed else outputs


def _wide_scores(x: Value, steps: int) -> Value:
    """Return the value as float32, with up to so many of its last elementwise steps computed in that."""
    if not steps or x.key or x.op not in _SCORE_OPERATORS or not is_narrow(x):
        return widen(x)
    return altered(x, *(_wide_scores(source, steps - 1) for source in x.inputs))


def _is_product_of_float16_softmax(value: Value) -> bool:
    return value.op is ops.matmul and value.spec.dtype == np.float16 and value.inputs[0].op is ops.softmax


def wide_root_of_squares(value: Value, uses: Uses) -> Value | None:
    """Rewrite a float16 `sqrt(mean(x ** 2) + epsilon)`, as in RMS normalisation, to round only its result.

    The squares overflow from 256 on, though their root mean fits. A sum may stand for the mean, and the
    epsilon is optional. Any other product or power is widened too, which does no harm.
    """
    if value.op is not ops.sqrt or value.spec.dtype != np.float16:
        return None
    (radicand,) = value.inputs
    for mean, epsilon in either_way(radicand) if radicand.op is ops.add else [(radicand, None)]:
        if mean.op in (ops.reduce_mean, ops.reduce_sum) and mean.inputs[0].op in (ops.pow, ops.mul):
            squares = mean.inputs[0]
            wide = {x: widen(x) for x in squares.inputs}
            total = altered(mean, altered(squares, *(wide[x] for x in squares.inputs)))
            total = apply(ops.add, total, widen(epsilon)) if epsilon else total
            return cast(altered(value, total), np.float16)
    return None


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
