"""Keep the steps of ONNX's function bodies wide, so that nothing overflows on the way to a node's result."""

from collections.abc import Sequence

from opdock.graph.ir.building import cast
from opdock.graph.ir.nodes import Value
from opdock.opset.nodes import Node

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
    schema = node.standard_schema
    dtypes = {kind: x.dtype for kind, x in zip(schema.input_kinds, inputs, strict=False) if x}
    return [
        result and cast(result, dtypes[kind])
        for kind, result in zip(schema.output_kinds, results, strict=False)
    ]
