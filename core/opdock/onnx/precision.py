"""Keep the steps within a node wide, so that nothing overflows on the way to its result."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from opdock import ops
from opdock.onnx.nodes import Node
from opdock.onnx.rewriting import Uses, altered, rewritten
from opdock.onnx.values import Value, apply, computed_in_order

WIDE_FUNCTION_BODIES = frozenset(
    {
        *("Attention", "FlexAttention", "CausalConvWithState", "GroupedMatMul", "SwiGLU"),
        *("Mish", "Softsign", "ThresholdedRelu"),
        *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
    }
)
"""These op types have function bodies of several steps in the input's dtype, so their inputs are widened."""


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
    the small ones vanish. ONNX Runtime does not round them either.
    """

    def widened(product: Value, uses: Uses) -> Value | None:
        if not _is_product_of_float16_softmax(product):
            return None
        weights, *others = product.inputs
        wide_weights = altered(weights, widen(weights.inputs[0]))
        return cast(altered(product, wide_weights, *(x and widen(x) for x in others)), np.float16)

    is_needed = any(map(_is_product_of_float16_softmax, computed_in_order(outputs)))
    return rewritten(outputs, widened) if is_needed else outputs


def _is_product_of_float16_softmax(value: Value) -> bool:
    return value.op is ops.matmul and value.spec.dtype == np.float16 and value.inputs[0].op is ops.softmax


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
