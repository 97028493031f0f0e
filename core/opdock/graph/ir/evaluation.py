"""Compute values on the host, by their operators' formulas."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opdock.graph.ir.host_memory import require_room
from opdock.graph.ir.nodes import Node, Value, count_uses, in_order
from opdock.graph.sizes.dims import Dim, is_symbolic, key_of
from opdock.operators.definition import Array
from opdock.operators.keys import NoExactKeyError, exact_key
from opdock.plugin import OpImplMode, OutOfMemoryError, TensorSpec

SizeOf = Callable[[Any], int]
"""Gives the value of a `Dim`."""


def evaluate(
    outputs: Sequence[Value],
    given: Mapping[Value, Array] | None = None,
    mode: OpImplMode = OpImplMode.DEFAULT,
    size_of: SizeOf = int,
) -> list[Array]:
    """Return the elements of values, which may be read-only and may share memory with constants.

    Args:
        outputs: The values to compute.
        given: The elements of the inputs that they need, and of any values that are known already.
        mode: The mode whose formulas are used.
        size_of: Gives each symbolic size. By default that is its hint, which the trace then assumes.
    """
    arrays = dict(given or {})

    def needs_computing(value: Value) -> bool:
        return value.is_lazy and value not in arrays

    ordered = [*filter(needs_computing, in_order(outputs, needs_computing))]
    uses = count_uses(ordered, outputs)
    results: dict[Node, list[Array]] = {}

    def elements(value: Value) -> Array:
        """Return a value's elements for one of its uses. A file's are mapped for that use alone."""
        array = arrays[value] if value in arrays else _stored_elements(value, size_of)
        uses[value] -= 1
        if not uses[value]:
            arrays.pop(value, None)
        return array

    for value in ordered:
        if node := value.node:
            if node not in results:
                results[node] = _computed(
                    node, [x and _read_only(elements(x)) for x in node.inputs], mode, size_of
                )
            arrays[value] = (results[node] if len(node.specs) > 1 else results.pop(node))[value.index]
    return [*map(elements, outputs)]


def sizes_in(values: Sequence[Value]) -> list[int]:
    """Return every symbolic size that `evaluate` would ask for, to compute these values."""
    sizes: list[Any] = []
    for value in in_order(values, lambda value: value.is_lazy):
        sizes += (*value.shape, *(value.sizes or ()))
        if value.node and value.is_lazy:
            sizes += (size for spec in value.node.specs for size in spec.shape)
            sizes += sizes_in_attributes(value.attrs)
    return [*{id(size): size for size in sizes if is_symbolic([size])}.values()]


def sizes_in_attributes(attrs: Mapping[str, Any]) -> list[int]:
    """Return the symbolic sizes among a node's attributes. Each is an attribute, or an item of a tuple."""
    items = (item for value in attrs.values() for item in (value if type(value) is tuple else (value,)))
    return [item for item in items if is_symbolic([item])]


def with_sizes(attribute: Any, size_of: SizeOf) -> Any:
    """Return an attribute or a shape with a plain integer in place of each symbolic size."""
    if type(attribute) is tuple and is_symbolic(attribute):
        return tuple(size_of(item) if type(item) is Dim else item for item in attribute)
    return size_of(attribute) if type(attribute) is Dim else attribute


def attributes_key(attrs: Mapping[str, Any]) -> object:
    """Return what is equal only for attributes that are identical in every run."""
    try:
        return tuple(exact_key(with_sizes(value, key_of)) for value in attrs.values())  # type: ignore[arg-type]
    except NoExactKeyError:
        return object()


def _stored_elements(value: Value, size_of: SizeOf) -> Array:
    if value.array is not None:
        return value.array
    if value.mapped:
        return value.mapped.read()
    return np.array(with_sizes(value.sizes, size_of), value.dtype).reshape(value.shape)


def _computed(node: Node, inputs: Sequence[Array | None], mode: OpImplMode, size_of: SizeOf) -> list[Array]:
    specs = [TensorSpec(with_sizes(spec.shape, size_of), spec.dtype) for spec in node.specs]
    attrs = {name: with_sizes(value, size_of) for name, value in node.attrs.items()}
    for spec in specs:
        require_room(f"the result of {node.op.op_type}", spec.shape, spec.dtype)
    try:
        return node.op._definition.compute(inputs, attrs, specs, mode)
    except MemoryError as error:
        raise OutOfMemoryError(
            f"the host has no room to compute {node.op.op_type} giving {specs[0]}; use smaller tensors"
        ) from error


def _read_only(array: Array) -> Array:
    """Return a view through which a formula can neither change a constant nor hand it out as its own."""
    borrowed = array.view()
    borrowed.flags.writeable = False
    return borrowed
