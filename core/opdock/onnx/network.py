"""A model, read and checked, that can be traced at any input shapes."""

import os
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from opdock.onnx import lower_images, lower_math, lower_shapes
from opdock.onnx.lower_shapes import DATA_DEPENDENT
from opdock.onnx.nodes import Node, ValuesNeededError, supported_dtype
from opdock.onnx.values import Value, constant
from opdock.operators.definition import Array
from opdock.plugin import ArgumentError, LaunchError, UnsupportedError
from opdock.plugin.errors import ModelError

RULES = lower_images.RULES | lower_math.RULES | lower_shapes.RULES
SUPPORTED = {*RULES, *DATA_DEPENDENT, "Constant"}
OLDEST_OPSET = 7
_STANDARD_DOMAINS = ("", "ai.onnx")
_REDO = "export or download the model again"


@dataclass(frozen=True)
class ModelInput:
    """What a model says of an input. A size that is a name may be any; a shape of None has any rank."""

    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None

    def __str__(self) -> str:
        return f"{self.dtype}[{'...' if self.shape is None else ', '.join(map(str, self.shape))}]"

    def fits(self, array: Array) -> bool:
        declared = array.shape if self.shape is None else self.shape
        if array.dtype != self.dtype or array.ndim != len(declared):
            return False
        return all(
            isinstance(size, str) or size == given for size, given in zip(declared, array.shape, strict=True)
        )


@dataclass(frozen=True)
class Trace:
    """A run of nodes as graphs of our operators, with all arithmetic on shapes done."""

    live: dict[str, Value]
    """What later nodes need, or at the end, the outputs."""
    stop: int
    node: Node | None = None
    """The one that it stopped before. Unless it needs the values of `needed`, its shapes depend on data."""
    needed: tuple[str, ...] = ()


def read(source: str | os.PathLike[str] | onnx.ModelProto) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"the model is of type {type(source).__name__}; give a path or an onnx.ModelProto"
        )
    path = os.fspath(source)
    try:
        return onnx.load(path, format="protobuf")
    except OSError as error:
        raise ModelError(
            f"cannot read the model {path!r}: {error.strerror or error}; check the path"
        ) from error
    except DecodeError as error:
        raise ModelError(f"{path!r} is cut short, or is not an ONNX model; {_REDO}") from error
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ModelError(f"cannot read the external data of {path!r}: {error}; {_REDO}") from error


class Network:
    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        if not graph.output or not model.opset_import:
            raise ModelError(f"the model has no outputs or no opset, so it is empty or cut short; {_REDO}")
        _require_text(graph)
        _require_supported(graph)
        self.output_names = [output.name for output in graph.output]
        self._constants = {tensor.name: _weights(tensor.name, _array(tensor)) for tensor in graph.initializer}
        self.inputs = {item.name: _declared(item) for item in graph.input if item.name not in self._constants}
        self._nodes: list[Node] = []
        context = _checker_context(model)
        for proto in graph.node:
            node = _node(proto, context)
            if node.op_type == "Constant":
                self._constants[node.outputs[0]] = _weights(node.outputs[0], _constant_value(node))
            else:
                self._nodes.append(node)
        self._require_wired(graph)
        self._last_uses = {
            name: position for position, node in enumerate(self._nodes) for name in node.inputs
        }
        self._last_uses |= dict.fromkeys(self.output_names, len(self._nodes))

    @property
    def depends_on_data(self) -> bool:
        return any(node.op_type in DATA_DEPENDENT for node in self._nodes)

    def trace(self, start: int, given: Mapping[str, Value]) -> Trace:
        """Turn nodes into our operators, from number `start` up to one that needs data to go on."""
        values = ChainMap(dict(given), self._constants)
        for position in range(start, len(self._nodes)):
            node = self._nodes[position]
            if node.op_type in DATA_DEPENDENT:
                return Trace(self._live(values, position, node.inputs), position, node)
            try:
                inputs = (values[name] if name else None for name in node.inputs)
                values[node.outputs[0]] = RULES[node.op_type](node, *inputs)
            except ValuesNeededError as needed:
                names = tuple({name: None for name in node.inputs if name and values[name] in needed.values})
                return Trace(self._live(values, position, names), position, node, names)
            except UnsupportedError as error:
                raise UnsupportedError(f"cannot run {node}: {error}") from error
            except (ValueError, LookupError, ArithmeticError, LaunchError) as error:
                shown = ", ".join(
                    f"{name!r} as {value.spec}" for name, value in given.items() if not value.key
                )
                raise ArgumentError(f"with {shown or 'no inputs'}, {node} fails: {error}") from error
        return Trace({name: values[name] for name in self.output_names}, len(self._nodes))

    def _live(self, values: ChainMap[str, Value], position: int, wanted: Sequence[str]) -> dict[str, Value]:
        later = [name for name in values.maps[0] if self._last_uses.get(name, -1) >= position]
        return {name: values[name] for name in (*later, *wanted) if name}

    def _require_wired(self, graph: onnx.GraphProto) -> None:
        known = {"", *self._constants, *self.inputs}
        later_outputs = {name: proto.op_type for proto in graph.node for name in proto.output[1:]}

        def require(user: object, name: str) -> None:
            if name in known:
                return
            if name in later_outputs:
                raise UnsupportedError(
                    f"{user} needs {name!r}, but only the first output of {later_outputs[name]} is "
                    "supported; "
                    "export the model for inference"
                )
            raise ModelError(f"{user} needs {name!r}, which nothing before it makes; {_REDO}")

        for node in self._nodes:
            for name in node.inputs:
                require(node, name)
            known.update(node.outputs)
        for name in self.output_names:
            require("the list of outputs", name)


def _require_text(graph: onnx.GraphProto) -> None:
    """Protobuf gives bytes for a string that is not UTF-8."""
    names = [item.name for item in (*graph.input, *graph.output)] + [item.name for item in graph.initializer]
    for node in graph.node:
        names += node.name, node.op_type, node.domain, *node.input, *node.output
        names += (attribute.name for attribute in node.attribute)
    if garbled := [name for name in names if not isinstance(name, str)]:
        raise ModelError(f"the name {garbled[0]!r} is not UTF-8 text, so the model is damaged; {_REDO}")


def _require_supported(graph: onnx.GraphProto) -> None:
    names = (
        node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        for node in graph.node
    )
    if missing := Counter(name for name in names if name not in SUPPORTED):
        listed = ", ".join(f"{name!r} ({count}x)" for name, count in missing.most_common(10))
        raise UnsupportedError(
            f"the model uses unsupported operators: {listed}. Export it with only these: "
            f"{', '.join(sorted(SUPPORTED))}"
        )


def _checker_context(model: onnx.ModelProto) -> Any:
    newest = onnx.defs.onnx_opset_version()
    opset = next((entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS), 0)
    if not OLDEST_OPSET <= opset <= newest:
        raise UnsupportedError(
            f"the model's opset is {opset}; "
            f"convert it to one from {OLDEST_OPSET} to {newest} with onnx.version_converter"
        )
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = dict.fromkeys(_STANDARD_DOMAINS, opset)
    return context


def _node(proto: onnx.NodeProto, context: Any) -> Node:
    name = proto.name or "".join(proto.output[:1])
    standard = onnx.NodeProto()
    standard.CopyFrom(proto)
    standard.domain = ""
    try:
        onnx.checker.check_node(standard, context)
    except onnx.checker.ValidationError as error:
        raise ModelError(f"node {name!r} is malformed: {str(error).splitlines()[0]}; {_REDO}") from error
    outputs = proto.output if proto.op_type in DATA_DEPENDENT else proto.output[:1]
    attrs = {attribute.name: _attribute_value(attribute) for attribute in proto.attribute}
    return Node(proto.op_type, name, tuple(proto.input), tuple(outputs), attrs, context.opset_imports[""])


def _attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _constant_value(node: Node) -> Array:
    dtypes = {"value": None, "value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}
    for name in dtypes.keys() & node.attrs.keys():
        return np.asarray(node.attrs[name], dtypes[name])
    raise UnsupportedError(
        f"{node} holds no dense numbers; export the model without strings or sparse tensors"
    )


def _array(tensor: onnx.TensorProto) -> Array:
    supported_dtype(repr(tensor.name), tensor.data_type)
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ModelError(
            f"the data of {tensor.name!r} is in another file; give the model's path, so that it is found"
        )
    try:
        return numpy_helper.to_array(tensor)
    except ValueError as error:
        raise ModelError(
            f"the data of {tensor.name!r} does not fit its shape {list(tensor.dims)}; {_REDO}"
        ) from error


def _weights(name: str, array: Array) -> Value:
    return constant(array, key=f"the model's {name}")


def _declared(item: onnx.ValueInfoProto) -> ModelInput:
    tensor = item.type.tensor_type
    sizes = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or "?"
        for size in tensor.shape.dim
    )
    return ModelInput(
        supported_dtype(repr(item.name), tensor.elem_type), sizes if tensor.HasField("shape") else None
    )
