"""Find the types of a graph's outputs without running it, for a Loop or Scan that takes no turn.

Each node is traced if it can be, which follows arithmetic on shapes. One that needs data or the host is left
to ONNX's shape inference, which may leave a size, the rank or the whole type unknown.
"""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence

import onnx
from onnx import TypeProto, helper, numpy_helper

from opdock.graph.ir.building import constant
from opdock.graph.ir.nodes import Value
from opdock.graph.running.values import RunValue, spec_of_value, to_host
from opdock.onnx.lowering import control
from opdock.onnx.reader.graphs import Reader
from opdock.onnx.reader.nodes import Deferred, Graph, Node, ValuesNeededError, sizes_of, type_of
from opdock.onnx.tracing import NODE_ERRORS, Trace
from opdock.plugin import Error, TensorSpec

Known = Value | TypeProto | None
"""A value if its dtype and shape are known, and else what is known of its type. None is an absent one."""
_MAX_SHAPE_ELEMENTS = 64
"""An array with more elements is not taken for a shape, a list of axes or a condition."""


def output_types(reader: Reader, graph: Graph, given: Mapping[str, RunValue]) -> list[TypeProto]:
    """Return what can be known of the types of a graph's outputs, without computing them."""
    return [*map(_type, _outputs(reader, graph, {name: _known(value) for name, value in given.items()}))]


def _known(value: RunValue) -> Known:
    if isinstance(value, Sequence):
        types = [type_of(spec_of_value(item)) for item in value]
        return helper.make_sequence_type_proto(functools.reduce(_common, types)) if types else TypeProto()
    if isinstance(value, Value) or (spec := spec_of_value(value)) is None:
        return value if isinstance(value, Value) else None
    may_be_a_shape = spec.dtype.kind in "iub" and spec.size <= _MAX_SHAPE_ELEMENTS
    return constant(to_host(value)) if may_be_a_shape else Value(spec)


def _type(known: Known) -> TypeProto:
    return known if isinstance(known, TypeProto) else type_of(known.spec if known else None)


def _as_value_if_complete(known: Known) -> Known:
    if not isinstance(known, TypeProto) or not (code := known.tensor_type.elem_type):
        return known
    if (sizes := sizes_of(known)) is None or None in sizes:
        return known
    return Value(TensorSpec(tuple(size or 0 for size in sizes), helper.tensor_dtype_to_np_dtype(code)))


def _common(first: TypeProto, second: TypeProto) -> TypeProto:
    """Return what holds for a value that has either of two types."""
    ours, theirs = sizes_of(first), sizes_of(second)
    if ours is None or theirs is None or len(ours) != len(theirs):
        return _resized(first, None)
    return _resized(first, [a if a == b else None for a, b in zip(ours, theirs, strict=True)])


def _resized(kind: TypeProto, sizes: Sequence[int | None] | None) -> TypeProto:
    code = kind.tensor_type.elem_type
    return helper.make_tensor_type_proto(code, sizes) if code else kind


def _with_axis(kind: TypeProto, axis: int, size: int | None) -> TypeProto:
    if (sizes := sizes_of(kind)) is not None:
        sizes.insert(axis % (len(sizes) + 1), size)
    return _resized(kind, sizes)


def _outputs(reader: Reader, graph: Graph, given: Mapping[str, Known]) -> list[Known]:
    env: dict[str, Known] = {"": None, **graph.constants, **given}
    trace = Trace(reader, graph, lambda name: None)  # each node is handed its inputs
    for node in graph.nodes:
        reads = [_as_value_if_complete(env[name]) for name in node.reads]
        results = _traced(trace, node, reads) or _inferred(reader, node, reads)
        padded = itertools.chain(results, itertools.repeat(TypeProto()))
        env.update(pair for pair in zip(node.outputs, padded, strict=False) if pair[0])
    outputs = [env[name] for name in graph.outputs]
    if not graph.output_types:  # a function declares none
        return outputs
    return [*map(_with_declared, outputs, map(TypeProto.FromString, graph.output_types))]


def _with_declared(known: Known, declared: TypeProto) -> TypeProto:
    """Return the declared type, with what it leaves open filled in from what was found."""
    found = _type(known)
    sizes, found_sizes = sizes_of(declared), sizes_of(found)
    if sizes is None:
        sizes = found_sizes
    elif found_sizes is not None and len(sizes) == len(found_sizes):
        sizes = [b if a is None else a for a, b in zip(sizes, found_sizes, strict=True)]
    return _resized(declared if declared.tensor_type.elem_type else found, sizes)


def _traced(trace: Trace, node: Node, reads: Sequence[Known]) -> Sequence[Known]:
    values = [each for each in reads if not isinstance(each, TypeProto)]
    if len(values) == len(reads):
        # A body may be invalid for the very inputs that make its loop take no turn.
        with contextlib.suppress(ValuesNeededError, Error, *NODE_ERRORS):
            lowered = trace.lowered(node, values)
            if not isinstance(lowered, Deferred):
                return [lowered] if isinstance(lowered, Value) else lowered
    return []


def _inferred(reader: Reader, node: Node, reads: Sequence[Known]) -> Sequence[Known]:
    onnx_errors = onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError
    with contextlib.suppress(*onnx_errors, *NODE_ERRORS):
        if node.body:
            return _outputs(reader, node.body, control.arguments(node, node.body, reads))
        by_op_type = {"If": _of_if, "Loop": _of_loop, "Scan": _of_scan}
        return by_op_type.get(node.qualified_type, _by_onnx)(reader, node, reads)
    return []


def _by_onnx(reader: Reader, node: Node, reads: Sequence[Known]) -> list[TypeProto]:
    inputs = {name: each for name, each in zip(node.reads, reads, strict=True) if name}
    data = {
        name: numpy_helper.from_array(each.array)
        for name, each in inputs.items()
        if isinstance(each, Value) and each.array is not None and each.array.size <= _MAX_SHAPE_ELEMENTS
    }
    types = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, node.opset, node.domain),
        node.proto(),
        {name: _type(each) for name, each in inputs.items()},
        data,
        opset_imports=[helper.make_opsetid(*pair) for pair in node.opsets.items()],
    )
    return [types.get(name, TypeProto()) for name in node.outputs]


def _inner_types(
    reader: Reader, node: Node, attribute: str, reads: Sequence[Known], inputs: Sequence[Known]
) -> list[TypeProto]:
    graph = node.attrs[attribute]
    return [*map(_type, _outputs(reader, graph, control.arguments(node, graph, reads, inputs)))]


def _of_if(reader: Reader, node: Node, reads: Sequence[Known]) -> list[TypeProto]:
    branches = (_inner_types(reader, node, name, reads, []) for name in ("then_branch", "else_branch"))
    return [*map(_common, *branches)]


def _of_loop(reader: Reader, node: Node, reads: Sequence[Known]) -> list[TypeProto]:
    carried = [*map(_type, reads[2 : len(node.inputs)])]
    _, *results = _inner_types(reader, node, "body", reads, [*control.turn_and_condition(node), *carried])
    return [*map(_common, carried, results), *(_with_axis(y, 0, None) for y in results[len(carried) :])]


def _of_scan(reader: Reader, node: Node, reads: Sequence[Known]) -> list[TypeProto]:
    if node.opset <= 8:  # its batch axis is not followed
        return []
    inputs, count = [*map(_type, reads[: len(node.inputs)])], node.attrs["num_scan_inputs"]
    states, slices, length = inputs[:-count], [], None
    for kind, axis in zip(inputs[-count:], control.listed(node, "scan_input_axes"), strict=False):
        sizes = sizes_of(kind)
        length = sizes.pop(axis) if sizes else length
        slices.append(_resized(kind, sizes))
    results = _inner_types(reader, node, "body", reads, [*states, *slices])
    scanned = zip(results[len(states) :], control.listed(node, "scan_output_axes"), strict=False)
    return [*map(_common, states, results), *(_with_axis(y, axis, length) for y, axis in scanned)]
