"""Run one node through `onnx.reference`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from opdock.onnx.fallback.node_cache import cached_per_node
from opdock.onnx.reader.nodes import Node


def evaluate(node: Node, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Return the reference's value for each output of a node, with None for one that has no name."""
    # Some of the reference's operators write to their inputs.
    feeds = {name: np.array(value) for name, value in zip(node.inputs, inputs, strict=True) if name}
    results = iter(_evaluator(node).run(None, feeds))
    return tuple(next(results) if name else None for name in node.outputs)


@cached_per_node
def _evaluator(node: Node) -> Any:
    from onnx.reference import ReferenceEvaluator  # slow to import

    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.inputs, node.outputs)
    )
    graph = helper.make_graph([node.proto()], "node", inputs, outputs)
    return ReferenceEvaluator(graph, opsets={"": onnx.defs.onnx_opset_version(), **node.opsets})
