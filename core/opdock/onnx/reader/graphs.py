"""A model's graphs and functions, read and checked once, whatever the input shapes."""

import copy
import functools
import graphlib
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
import onnx

from opdock.graph.ir.building import weights
from opdock.graph.ir.nodes import Value
from opdock.graph.ir.packed_weights import WeightData
from opdock.graph.signature import ValueType
from opdock.onnx.reader.files import (
    MappedFiles,
    Stored,
    array_of,
    data_of,
    embed_external_data,
    external_tensors,
)
from opdock.onnx.reader.types import declared_type
from opdock.operators.operator import Operator, users_operator
from opdock.opset.attributes.contrib import (
    PROCESSOR_LAYOUTS,
    SIGNATURES,
    check_contrib_node,
    processor_layout_error,
)
from opdock.opset.element_types import REDO
from opdock.opset.nodes import Graph, Node, Schema, require_limits
from opdock.plugin import ArgumentError, UnsupportedError
from opdock.plugin.errors import ModelError

OLDEST_OPSET = 7

Attributes = Mapping[str, onnx.AttributeProto]
_CONSTANT_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


class Reader:
    """Makes the graphs of one model, and the bodies of the functions that it calls."""

    def __init__(self, stored: Stored, operators: Mapping[str, Operator], name_prefix: str = "") -> None:
        """Read the model. The names of its weights get the prefix."""
        self._name_prefix = name_prefix
        model, self._path, already_read = stored
        if not model.graph.output or not model.opset_import:
            raise ModelError(f"the model has no outputs or no opset, so it is empty or cut short; {REDO}")
        self._operators = {_without_own_domain(key): op for key, op in operators.items()}
        self._op_types: set[str] = set()
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._bodies: dict[object, Graph] = {}
        self._unknown: Counter[str] = Counter()
        self._files: MappedFiles = {}
        self._weight_names: Counter[str] = Counter()
        self._depth = self._size = 0
        self.main = self._graph(model.graph, _opsets(model.opset_import), None, already_read)
        self._functions = {}
        _refuse_misspelt_keys(self._operators.keys(), self._op_types)
        if self._unknown:
            listed = ", ".join(f"{name!r} ({count}x)" for name, count in self._unknown.most_common(10))
            if any(name.startswith(PROCESSOR_LAYOUTS) for name in self._unknown):
                raise processor_layout_error(f"the model uses {listed}")
            raise UnsupportedError(
                f"the model uses operators that neither its opsets of ONNX nor you define: {listed}; "
                "export the model without them, or make each with od.operator under an op type of your own "
                f"and give it to load, as in operators={{{next(iter(self._unknown))!r}: yours}}. "
                "On the command line, --source imports the file that defines them"
            )
        _require_wired(self.main)

    def standard_body(
        self, node: Node, proto: onnx.NodeProto, types: Sequence[onnx.TypeProto]
    ) -> Graph | None:
        """Return the function by which ONNX defines a node, whose message is `proto`, if it has one."""
        schema = onnx.defs.get_schema(node.op_type, node.opset, node.domain)
        schema_: Any = schema
        if versions := schema_.function_opset_versions:
            body = schema_.get_function_with_opset_version(_nearest(versions, node.opset))
        elif versions := schema_.context_dependent_function_opset_versions:
            body = schema_.get_context_dependent_function_with_opset_version(
                _nearest(versions, node.opset),
                proto.SerializeToString(),
                [each.SerializeToString() for each in types],
            )
        else:
            return None
        function = onnx.FunctionProto.FromString(body)
        made = {*function.input, *(name for each in function.node for name in each.output)}
        function.output[:] = [name if name in made else "" for name in function.output]  # optional ones
        defaults = _default_attributes(schema)
        self._depth = self._size = 0
        return (
            self._body(body, function, [*defaults, *proto.attribute], node.opsets) if function.node else None
        )

    def _body(
        self,
        key: object,
        function: onnx.FunctionProto,
        given: Iterable[onnx.AttributeProto],
        outer: Mapping[str, int],
    ) -> Graph:
        attributes = {each.name: each for each in (*function.attribute_proto, *given)}
        opsets = {**outer, **_opsets(function.opset_import)}
        key = key, frozenset(opsets.items()), *(each.SerializeToString() for each in attributes.values())
        if key not in self._bodies:
            body = self._assembled(
                function.input, function.output, ([], []), {}, function.node, opsets, attributes
            )
            _require_wired(body)
            self._bodies[key] = body
        return self._bodies[key]

    def _graph(
        self,
        graph: onnx.GraphProto,
        opsets: Mapping[str, int],
        bound: Attributes | None,
        read: Mapping[str, WeightData],
    ) -> Graph:
        constants = {
            tensor.name: self._weights(tensor, read.get(tensor.name)) for tensor in graph.initializer
        }
        constants |= {tensor.values.name: self._weights(tensor) for tensor in graph.sparse_initializer}
        inputs, outputs = ([item.name for item in items] for items in (graph.input, graph.output))
        types = [[declared_type(item.type) for item in items] for items in (graph.input, graph.output)]
        return self._assembled(inputs, outputs, types, constants, graph.node, opsets, bound)

    def _assembled(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        types: Sequence[list[ValueType]],
        constants: dict[str, Value],
        protos: Sequence[onnx.NodeProto],
        opsets: Mapping[str, int],
        bound: Attributes | None,
    ) -> Graph:
        _require_text([*inputs, *outputs, *constants])
        self._depth += 1
        self._size += len(protos)
        nodes, made = [], Counter([*{*inputs, *constants}])
        try:
            require_limits(self._size, self._depth)
            for proto in protos:
                made.update(filter(None, proto.output))
                proto = proto if bound is None else _with_references_bound(proto, bound)
                if proto.op_type == "Constant" and _domain(proto.domain) == "":
                    constants |= self._constant(proto)
                else:
                    nodes.append(self._node(proto, opsets, bound))
        finally:
            self._depth -= 1
        if twice := [name for name, count in made.items() if count > 1]:
            raise ModelError(f"the value {twice[0]!r} is made twice; {REDO}")
        read = [*(name for node in nodes for name in node.reads), *outputs]
        captures = tuple(dict.fromkeys(name for name in read if name and name not in made))
        return Graph([*inputs], [*outputs], types[0], types[1], constants, _in_order(nodes), captures)

    def _weights(
        self, tensor: onnx.TensorProto | onnx.SparseTensorProto, data: WeightData | None = None
    ) -> Value:
        name = (tensor if isinstance(tensor, onnx.TensorProto) else tensor.values).name
        return self._named_weights(
            data_of(tensor, self._path, self._files) if data is None else data, str(name)
        )

    def _named_weights(self, data: WeightData, name: str) -> Value:
        """Return a constant under its own name, with a number added if another graph has used that name."""
        unique = name
        while unique in self._weight_names:
            self._weight_names[name] += 1
            unique = f"{name}#{self._weight_names[name]}"
        self._weight_names[unique] = 1
        return weights(data, self._name_prefix + unique)

    def _constant(self, proto: onnx.NodeProto) -> dict[str, Value]:
        _require_text([*proto.output, *(each.name for each in proto.attribute)])
        if len(proto.attribute) == len(proto.output) == 1:
            value = self._attribute(proto.attribute[0], {}, None)
            dtype = _CONSTANT_DTYPES.get(proto.attribute[0].name.removeprefix("value_").removesuffix("s"))
            if isinstance(value, np.ndarray) or (dtype and _fits(value, dtype)):
                return {proto.output[0]: self._named_weights(np.asarray(value, dtype), proto.output[0])}
        raise ModelError(
            f"the Constant {proto.name!r} is malformed: it needs one value and one output; {REDO}"
        )

    def _node(self, proto: onnx.NodeProto, opsets: Mapping[str, int], bound: Attributes | None) -> Node:
        names = proto.name, proto.op_type, proto.domain, *proto.input, *proto.output
        _require_text([*names, *(each.name for each in proto.attribute)])
        domain, name = _domain(proto.domain), proto.name or "".join(proto.output[:1])
        qualified = f"{domain}.{proto.op_type}".removeprefix(".")
        call, body, operator = (
            (proto.domain, proto.op_type, proto.overload),
            None,
            self._operators.get(qualified),
        )
        self._op_types.add(qualified)
        is_control_flow = qualified in ("If", "Loop", "Scan")
        if not is_control_flow and any(external_tensors(proto)):
            # ONNX's checker and its functions get the node alone, and cannot find the model's folder.
            proto = copy.deepcopy(proto)
            embed_external_data(proto, self._path)
        is_standard = onnx.defs.has(proto.op_type, opsets.get(domain, 0), domain)
        is_contrib = False
        if is_standard:
            _check(proto, name, opsets)
        elif not operator and call in self._functions:
            body = self._body(call, self._functions[call], proto.attribute, opsets)
        elif not (operator := operator or (users_operator(proto.op_type) if domain else None)):
            is_contrib = qualified in SIGNATURES
            if not is_contrib:
                _refuse_op_type_of_later_opset(proto.op_type, domain, opsets.get(domain, 0))
                self._unknown[qualified] += 1
        attributes = {each.name: each for each in proto.attribute if not body}
        if operator:
            schema = onnx.defs.get_schema(proto.op_type, opsets[domain], domain) if is_standard else None
            defaults = _default_attributes(schema or self._functions.get(call))
            taken = operator._definition.attribute_names
            attributes = {each.name: each for each in defaults if each.name in taken} | attributes
        attrs = {key: self._attribute(each, opsets, bound) for key, each in attributes.items()}
        graphs = [body] if body else [value for value in attrs.values() if isinstance(value, Graph)]
        node = Node(
            proto.op_type, domain, name, (*proto.input,), (*proto.output,), attrs, opsets,
            b"" if is_control_flow else proto.SerializeToString(), tuple(graphs), body, operator, is_contrib,
            _schema_of(proto.op_type, opsets.get(domain, 0), domain) if is_standard else None,
        )  # fmt: skip
        if is_contrib:
            check_contrib_node(node)
        return node

    def _attribute(
        self, attribute: onnx.AttributeProto, opsets: Mapping[str, int], bound: Attributes | None
    ) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
                return array_of(value, self._path)
            if isinstance(value, onnx.GraphProto):
                return self._graph(value, opsets, bound, {})
            if isinstance(value, list):
                return [*map(plain, value)]
            if isinstance(value, onnx.TypeProto):
                return declared_type(value)
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        try:
            return plain(onnx.helper.get_attribute_value(attribute))
        except ValueError as error:
            raise ModelError(f"the attribute {attribute.name!r} is malformed; {REDO}") from error


@functools.lru_cache(maxsize=1024)
def _schema_of(op_type: str, opset: int, domain: str) -> Schema:
    schema: Any = onnx.defs.get_schema(op_type, opset, domain)
    is_by_types = not schema.has_function and schema.has_context_dependent_function
    return Schema(
        version=schema.since_version,
        float_defaults={each.name: each.f for each in _default_attributes(schema) if each.HasField("f")},
        input_kinds=[each.type_str for each in schema.inputs],
        output_kinds=[each.type_str for each in schema.outputs],
        function="by types" if is_by_types else "fixed" if schema.has_function else "none",
    )


def _default_attributes(
    definition: onnx.defs.OpSchema | onnx.FunctionProto | None,
) -> list[onnx.AttributeProto]:
    """Return the attributes that a node has by default, by ONNX's schema or by the model's function."""
    if isinstance(definition, onnx.defs.OpSchema):
        return [each.default_value for each in definition.attributes.values() if each.default_value.name]
    return [] if definition is None else [*definition.attribute_proto]


def _fits(value: object, dtype: type) -> bool:
    kind = float if dtype is np.float32 else int if dtype is np.int64 else str
    return all(isinstance(item, kind) for item in (value if isinstance(value, list) else [value]))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _without_own_domain(key: str) -> str:
    """Return a key of `operators` as `Node.qualified_type` spells it, which leaves ONNX's own domain out."""
    domain, _, op_type = key.rpartition(".")
    return key if _domain(domain) else op_type


def _refuse_misspelt_keys(keys: Set[str], op_types: Set[str]) -> None:
    """Refuse a key of `operators` that misses a node only by its capitals, or by lacking the domain.

    Any other key may be meant for another model.
    """
    for key, op_type in itertools.product(sorted(keys - op_types), sorted(op_types - keys)):
        if key.lower() in (op_type.lower(), op_type.rpartition(".")[2].lower()):
            raise ArgumentError(f"operators has the key {key!r}, which no node has; spell it {op_type!r}")


def _refuse_op_type_of_later_opset(op_type: str, domain: str, opset: int) -> None:
    """Refuse an op type that the model's opset lacks, if a later opset of ONNX has it."""
    if not onnx.defs.has(op_type, domain):
        return
    first = next(version for version in itertools.count(1) if onnx.defs.has(op_type, version, domain))
    qualified = f"{domain}.{op_type}".removeprefix(".")
    raise UnsupportedError(
        f"the model uses {qualified!r}, which came with opset {first} of {domain or 'ONNX'}, but it imports "
        f"{f'opset {opset}' if opset else 'no opset of that'}; export it at opset {first} or later, "
        "or make it with od.operator under an op type of your own and give that to load, "
        f"as in operators={{{qualified!r}: yours}}"
    )


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets, newest = (
        {_domain(entry.domain): entry.version for entry in imports},
        onnx.defs.onnx_opset_version(),
    )
    _require_text(opsets)
    if not OLDEST_OPSET <= opsets.get("", newest) <= newest:
        raise UnsupportedError(
            f"the model's opset is {opsets['']}; "
            f"convert it to one from {OLDEST_OPSET} to {newest} with onnx.version_converter"
        )
    return {domain: max(min(version, 2**31 - 1), 0) for domain, version in opsets.items()}


def _with_references_bound(proto: onnx.NodeProto, bound: Attributes) -> onnx.NodeProto:
    """Return a function's node with the call's attributes in place of references, or without them."""
    copy = onnx.NodeProto.FromString(proto.SerializeToString())
    del copy.attribute[:]
    for attribute in proto.attribute:
        if source := bound.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            copy.attribute.append(source)
            copy.attribute[-1].name = attribute.name
    return copy


def _check(proto: onnx.NodeProto, name: str, opsets: Mapping[str, int]) -> None:
    alone = onnx.NodeProto.FromString(proto.SerializeToString())
    alone.domain = _domain(proto.domain)
    for attribute in alone.attribute:
        if attribute.HasField("g"):  # it is checked as it is read, with the names around it
            attribute.g.CopyFrom(onnx.GraphProto(name="inner"))
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, dict(opsets)
    try:
        onnx.checker.check_node(alone, context)
    except (onnx.checker.ValidationError, UnicodeDecodeError) as error:
        if "is deprecated" not in str(error):
            raise ModelError(f"node {name!r} is malformed: {str(error).splitlines()[0]}; {REDO}") from error


def _require_text(names: Iterable[object]) -> None:
    """Refuse names that are not UTF-8, for which protobuf gives bytes."""
    if garbled := [name for name in names if not isinstance(name, str)]:
        raise ModelError(f"the name {garbled[0]!r} is not UTF-8 text, so the model is damaged; {REDO}")


def _require_wired(graph: Graph) -> None:
    for name in graph.captures:
        user = next((node for node in graph.nodes if name in node.reads), "the list of outputs")
        raise ModelError(f"{user} needs {name!r}, which nothing makes; {REDO}")


def _in_order(nodes: list[Node]) -> list[Node]:
    """Return the nodes sorted. ONNX asks for that, but tools that edit graphs leave them otherwise."""
    makers = {name: position for position, node in enumerate(nodes) for name in node.outputs if name}
    sources = {i: [makers[name] for name in node.reads if name in makers] for i, node in enumerate(nodes)}
    if all(source < position for position, each in sources.items() for source in each):
        return nodes
    try:
        return [nodes[position] for position in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        cycle = " -> ".join(repr(nodes[position].name) for position in error.args[1][:10])
        raise ModelError(f"the graph has a cycle, through the nodes {cycle}; {REDO}") from None
