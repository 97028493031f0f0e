"""Fix the head size of a cache where a model leaves it open, as the builder of onnxruntime-genai does.

Only one size can run. A session must know it to make an empty cache, and so must whatever draws inputs.
"""

from collections.abc import Mapping
from dataclasses import replace

import onnx

from opdock.graph.signature import ValueType
from opdock.onnx.reader.nodes import Graph
from opdock.onnx.reader.types import declared_type

CACHES = slice(3, 5)
"""These inputs of a GroupQueryAttention are its past keys and values."""


def with_head_sizes(
    inputs: Mapping[str, ValueType], proto: onnx.GraphProto, graph: Graph
) -> dict[str, ValueType]:
    """Return a model's inputs, with the head size of each cache that the declared type of a result tells."""
    types, fixed = {item.name: item.type for item in (*proto.value_info, *proto.output)}, dict(inputs)
    for node in graph.nodes:
        if not node.is_contrib or node.op_type != "GroupQueryAttention" or node.outputs[0] not in types:
            continue
        *_, width = declared_type(types[node.outputs[0]]).shape or ("?",)
        if isinstance(width, str) or (heads := node.attrs["num_heads"]) < 1:
            continue
        for name in inputs.keys() & node.inputs[CACHES]:
            if (shape := inputs[name].shape) and isinstance(shape[-1], str):
                fixed[name] = replace(inputs[name], shape=(*shape[:-1], width // heads))
    return fixed
