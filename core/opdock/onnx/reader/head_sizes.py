"""Fix the head size that the builder of onnxruntime-genai leaves open in a model's caches.

Only one size can run, and whatever compiles ahead or draws inputs must know which.
"""

from collections.abc import Mapping
from dataclasses import replace

import onnx

from opdock.graph.signature import ValueType
from opdock.onnx.reader.types import declared_type
from opdock.opset.nodes import Graph

HEAD_SIZE = "kv_cache_dim"
"""This is the builder's name for that dimension."""
_ATTENTION = "com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention"


def head_size_of(proto: onnx.GraphProto, graph: Graph) -> int | None:
    """Return the head size that the declared results of a model's attention nodes tell, if they agree."""
    attending = [node for node in graph.nodes if node.qualified_type in _ATTENTION]
    if not attending:
        return None
    types, sizes = {item.name: item.type for item in (*proto.value_info, *proto.output)}, set()
    for node in attending:
        if node.outputs and node.outputs[0] in types:
            *_, width = declared_type(types[node.outputs[0]]).shape or ("?",)
            if isinstance(width, int) and isinstance(heads := node.attrs.get("num_heads"), int) and heads > 0:
                sizes.add(width // heads)
    return sizes.pop() if len(sizes) == 1 else None


def with_head_size(types: Mapping[str, ValueType], head_size: int | None) -> dict[str, ValueType]:
    """Return a model's inputs or outputs with the head size in place of its name, if it is known."""
    return {
        name: replace(each, shape=(*each.shape[:-1], head_size))
        if head_size and each.shape and each.shape[-1] == HEAD_SIZE
        else each
        for name, each in types.items()
    }
