"""Tell which nodes round floats to integers, at which a value near a tie may go either way."""

from opdock.opset.nodes import Graph, Node

INT8_ACCURACY_LEVEL = 4
"""At this level a MatMulNBits rounds its activations to int8. The lower ones allow float32."""
_ALWAYS_ROUNDING = "QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm"
"""The op types that begin with one of these round in every mode."""


def is_quantised(graph: Graph) -> bool:
    """Return whether a graph, or one within it, has a node that rounds in some mode."""
    inner = (each for node in graph.nodes for each in node.graphs)
    return bool(rounding_nodes(graph, prefers_speed=True)) or any(map(is_quantised, inner))


def rounding_nodes(graph: Graph, *, prefers_speed: bool) -> set[Node]:
    """Return a graph's own nodes that round, on a device whose mode prefers speed or not."""
    dequantised = {
        name for node in graph.nodes if node.op_type == "DequantizeLinear" for name in node.outputs
    }

    def rounds(node: Node) -> bool:
        if node.op_type == "MatMulNBits":
            return prefers_speed or node.attrs.get("accuracy_level") == INT8_ACCURACY_LEVEL
        if node.op_type in ("MatMul", "Gemm"):
            return prefers_speed and [name in dequantised for name in node.inputs[:2]] == [False, True]
        return node.op_type.startswith(_ALWAYS_ROUNDING)

    return {*filter(rounds, graph.nodes)}
