"""Find the rule of each node that ONNX Runtime defines for itself."""

from collections.abc import Sequence

from opdock.graph.ir.nodes import Value
from opdock.opset.attributes.contrib import unserved
from opdock.opset.lowering.contrib import (
    activations,
    attention,
    grouped_attention,
    nbits,
    normalisation,
    products,
    qlinear,
    rotary,
)
from opdock.opset.nodes import Lowered, Node, Rule
from opdock.plugin import UnsupportedError

RULES: dict[str, Rule] = (
    activations.RULES
    | attention.RULES
    | grouped_attention.RULES
    | nbits.RULES
    | normalisation.RULES
    | products.RULES
    | qlinear.RULES
    | rotary.RULES
)
"""The rules by op type, which no two domains share here. None of these nodes has a fallback."""


def lowered_contrib_node(node: Node, inputs: Sequence[Value | None]) -> Lowered:
    """Lower a node by its rule, whose `UnsupportedError` names what the node has that is not served."""
    last_given = max(position for position, value in enumerate(inputs) if value)
    try:
        return RULES[node.op_type](node, *inputs[: last_given + 1])
    except UnsupportedError as error:
        raise unserved(node, str(error)) from error
