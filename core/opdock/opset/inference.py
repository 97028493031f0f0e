"""Find the types of a graph's outputs without running it, for a Loop or Scan that takes no turn.

Each node is traced if it can be, which follows arithmetic on shapes. One that needs data or the host is left
to ONNX's shape inference, which may leave a size, the rank or the whole type unknown.
"""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from opdock.graph.ir.building import constant
from opdock.graph.ir.nodes import Value
from opdock.graph.running.values import RunValue, spec_of_value, to_host
from opdock.graph.signature import ValueType
from opdock.opset.lowering import control
from opdock.opset.nodes import (
    UNKNOWN,
    Deferred,
    Definitions,
    Graph,
    Node,
    ValuesNeededError,
    element_type_of,
    sizes_of,
    type_of,
)
from opdock.opset.tracing import NODE_ERRORS, Trace
from opdock.plugin import Error, TensorSpec

Known = Value | ValueType | None
"""A value if its dtype and shape are known, and else what is known of its type. None is an absent one."""
_MAX_SHAPE_ELEMENTS = 64
"""An array with more elements is not taken for a shape, a list of axes or a condition."""


def output_types(definitions: Definitions, graph: Graph, given: Mapping[str, RunValue]) -> list[ValueType]:
    """Return what can be known of the types of a graph's outputs, without computing them."""
    return [*map(_type, _outputs(definitions, graph, {name: _known(value) for name, value in given.items()}))]


def _known(value: RunValue) -> Known:
    if isinstance(value, Sequence):
        types = [type_of(spec_of_value(item)) for item in value]
        return replace(functools.reduce(_common, types), containers=("sequence",)) if types else UNKNOWN
    if isinstance(value, Value) or (spec := spec_of_value(value)) is None:
        return value if isinstance(value, Value) else None
    may_be_a_shape = spec.dtype.kind in "iub" and spec.size <= _MAX_SHAPE_ELEMENTS
    return constant(to_host(value)) if may_be_a_shape else Value(spec)


def _type(known: Known) -> ValueType:
    return known if isinstance(known, ValueType) else type_of(known.spec if known else None)


def _as_value_if_complete(known: Known) -> Known:
    if not isinstance(known, ValueType) or (dtype := element_type_of(known)) is None:
        return known
    if (sizes := sizes_of(known)) is None or None in sizes:
        return known
    return Value(TensorSpec(tuple(size or 0 for size in sizes), dtype))


def _common(first: ValueType, second: ValueType) -> ValueType:
    """Return what holds for a value that has either of two types."""
    ours, theirs = sizes_of(first), sizes_of(second)
    if ours is None or theirs is None or len(ours) != len(theirs):
        return _resized(first, None)
    return _resized(first, [a if a == b else None for a, b in zip(ours, theirs, strict=True)])


def _resized(kind: ValueType, sizes: Sequence[int | None] | None) -> ValueType:
    if element_type_of(kind) is None:
        return kind
    return replace(kind, shape=None if sizes is None else tuple("?" if x is None else x for x in sizes))


def _with_axis(kind: ValueType, axis: int, size: int | None) -> ValueType:
    if (sizes := sizes_of(kind)) is not None:
        sizes.insert(axis % (len(sizes) + 1), size)
    return _resized(kind, sizes)


def _outputs(definitions: Definitions, graph: Graph, given: Mapping[str, Known]) -> list[Known]:
    env: dict[str, Known] = {"": None, **graph.constants, **given}
    trace = Trace(definitions, graph, lambda name: None)  # each node is handed its inputs
    for node in graph.nodes:
        reads = [_as_value_if_complete(env[name]) for name in node.reads]
        results = _traced(trace, node, reads) or _inferred(definitions, node, reads)
        padded = itertools.chain(results, itertools.repeat(UNKNOWN))
        env.update(pair for pair in zip(node.outputs, padded, strict=False) if pair[0])
    outputs = [env[name] for name in graph.outputs]
    if not graph.output_types:  # a function declares none
        return outputs
    return [*map(_with_declared, outputs, graph.output_types)]


def _with_declared(known: Known, declared: ValueType) -> ValueType:
    """Return the declared type, with what it leaves open filled in from what was found."""
    found = _type(known)
    sizes, found_sizes = sizes_of(declared), sizes_of(found)
    if sizes is None:
        sizes = found_sizes
    elif found_sizes is not None and len(sizes) == len(found_sizes):
        sizes = [b if a is None else a for a, b in zip(sizes, found_sizes, strict=True)]
    return _resized(found if element_type_of(declared) is None else declared, sizes)


def _traced(trace: Trace, node: Node, reads: Sequence[Known]) -> Sequence[Known]:
    values = [each for each in reads if not isinstance(each, ValueType)]
    if len(values) == len(reads):
        # A body may be invalid for the very inputs that make its loop take no turn.
        with contextlib.suppress(ValuesNeededError, Error, *NODE_ERRORS):
            lowered = trace.lowered(node, values)
            if not isinstance(lowered, Deferred):
                return [lowered] if isinstance(lowered, Value) else lowered
    return []


def _inferred(definitions: Definitions, node: Node, reads: Sequence[Known]) -> Sequence[Known]:
    with contextlib.suppress(*NODE_ERRORS):
        if node.body:
            return _outputs(definitions, node.body, control.arguments(node, node.body, reads))
        by_op_type = {"If": _of_if, "Loop": _of_loop, "Scan": _of_scan}
        return by_op_type.get(node.qualified_type, _by_onnx)(definitions, node, reads)
    return []


def _by_onnx(definitions: Definitions, node: Node, reads: Sequence[Known]) -> list[ValueType]:
    inputs = {name: each for name, each in zip(node.reads, reads, strict=True) if name}
    data = {
        name: each.array
        for name, each in inputs.items()
        if isinstance(each, Value) and each.array is not None and each.array.size <= _MAX_SHAPE_ELEMENTS
    }
    return definitions.inferred_types(node, {name: _type(each) for name, each in inputs.items()}, data)


def _inner_types(
    definitions: Definitions, node: Node, attribute: str, reads: Sequence[Known], inputs: Sequence[Known]
) -> list[ValueType]:
    graph = node.attrs[attribute]
    return [*map(_type, _outputs(definitions, graph, control.arguments(node, graph, reads, inputs)))]


def _of_if(definitions: Definitions, node: Node, reads: Sequence[Known]) -> list[ValueType]:
    branches = (_inner_types(definitions, node, name, reads, []) for name in ("then_branch", "else_branch"))
    return [*map(_common, *branches)]


def _of_loop(definitions: Definitions, node: Node, reads: Sequence[Known]) -> list[ValueType]:
    carried = [*map(_type, reads[2 : len(node.inputs)])]
    _, *results = _inner_types(
        definitions, node, "body", reads, [*control.turn_and_condition(node), *carried]
    )
    return [*map(_common, carried, results), *(_with_axis(y, 0, None) for y in results[len(carried) :])]


def _of_scan(definitions: Definitions, node: Node, reads: Sequence[Known]) -> list[ValueType]:
    if node.opset <= 8:  # its batch axis is not followed
        return []
    inputs, count = [*map(_type, reads[: len(node.inputs)])], node.attrs["num_scan_inputs"]
    states, slices, length = inputs[:-count], [], None
    for kind, axis in zip(inputs[-count:], control.listed(node, "scan_input_axes"), strict=False):
        sizes = sizes_of(kind)
        length = sizes.pop(axis) if sizes else length
        slices.append(_resized(kind, sizes))
    results = _inner_types(definitions, node, "body", reads, [*states, *slices])
    scanned = zip(results[len(states) :], control.listed(node, "scan_output_axes"), strict=False)
    return [*map(_common, states, results), *(_with_axis(y, axis, length) for y, axis in scanned)]
