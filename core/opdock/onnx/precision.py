"""Keep the steps within a node wide, so that nothing overflows on the way to its result."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from opdock import ops
from opdock.onnx.nodes import Node
from opdock.onnx.values import Value, apply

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
