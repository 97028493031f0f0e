"""Keep the steps of ONNX's function bodies wide, so that nothing overflows on the way to a node's result."""

from collections.abc import Sequence

import onnx

from opdock.graph.ir.building import cast
from opdock.graph.ir.nodes import Value
from opdock.onnx.reader.nodes import Node

WIDE_FUNCTION_BODIES = frozenset(
    {
        *("Attention", "FlexAttention", "CausalConvWithState", "GroupedMatMul", "SwiGLU"),
        *("Mish", "Softsign", "ThresholdedRelu"),
        *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
    }
)
"""These op types have function bodies of several steps in the input's dtype, so their inputs are widened."""


def narrow_outputs(
    node: Node, inputs: Sequence[Value | None], results: Sequence[Value | None]
) -> list[Value | None]:
    """Round what a node computed from widened inputs to the dtypes that its schema gives it for `inputs`."""
    schema = onnx.defs.get_schema(node.op_type, node.opset, node.domain)
    dtypes = {formal.type_str: x.dtype for formal, x in zip(schema.inputs, inputs, strict=False) if x}
    return [
        result and cast(result, dtypes[formal.type_str])
        for formal, result in zip(schema.outputs, results, strict=False)
    ]
