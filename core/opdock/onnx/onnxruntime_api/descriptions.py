"""Describe a model's inputs, outputs and metadata as ONNX Runtime does."""

import re
from contextlib import suppress
from dataclasses import dataclass

import onnx

from opdock.onnx.loading import metadata_of, text_of

NO_VERSION = 2**63 - 1
"""ONNX Runtime gives this as the version of a model that states none."""
_INVENTED_NAME = re.compile(r"unk__\d+")
"""ONNX's shape inference gives such a name to each size that it cannot tell."""


@dataclass(frozen=True)
class NodeArg:
    """An input or an output of a model."""

    name: str
    type: str
    """Its type in ONNX's notation, such as "tensor(float)"."""
    shape: list[int | str | None]
    """Each size is a number, a name, or None if it is unknown. The list is empty if the rank is unknown."""


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says of itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def model_metadata(model: onnx.ModelProto) -> ModelMetadata:
    """Return the texts and the version that a model holds."""
    return ModelMetadata(
        producer_name=text_of(model.producer_name),
        graph_name=text_of(model.graph.name),
        graph_description=text_of(model.graph.doc_string),
        domain=text_of(model.domain),
        description=text_of(model.doc_string),
        version=model.model_version if model.HasField("model_version") else NO_VERSION,
        custom_metadata_map=metadata_of(model),
    )


def described(value: onnx.ValueInfoProto) -> NodeArg:
    """Return an input or an output as the model declares it."""
    kind = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    shape = [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else text_of(size.dim_param) or None
        for size in kind.tensor_type.shape.dim
    ]
    return NodeArg(value.name, _notation(value.type), shape)


def described_outputs(model: onnx.ModelProto) -> list[NodeArg]:
    """Return a model's outputs, with what it leaves open filled in by ONNX's shape inference."""
    declared = [*map(described, model.graph.output)]
    if all(each.shape and all(isinstance(size, int) for size in each.shape) for each in declared):
        return declared
    own_names = {size for each in (*map(described, model.graph.input), *declared) for size in each.shape}

    def is_invented(size: int | str | None) -> bool:
        return size not in own_names and bool(_INVENTED_NAME.fullmatch(str(size)))

    # Inference refuses some models that run, such as those whose nodes are out of order.
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        inferred = map(described, onnx.shape_inference.infer_shapes(model).graph.output)
        return [
            NodeArg(each.name, each.type, [None if is_invented(size) else size for size in each.shape])
            for each in inferred
        ]
    return declared


def _notation(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_notation(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_notation(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element_name(kind.map_type.key_type)},{_notation(kind.map_type.value_type)})"
    return f"tensor({_element_name(kind.tensor_type.elem_type)})"


def _element_name(code: int) -> str:
    names = {number: name for name, number in onnx.TensorProto.DataType.items()}
    return names.get(code, "undefined").lower()
