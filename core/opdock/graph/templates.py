"""Operator calls whose sizes are left open. Identical layers share them, so each is tiled once for all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opdock.graph.dims import Dim, is_symbolic, key_of, simplest
from opdock.graph.evaluation import sizes_in_attributes
from opdock.graph.ir import Node
from opdock.graph.passes.duplicates import attributes_key
from opdock.graph.size_table import Getter, Sizes, SizeTable
from opdock.operators import commands
from opdock.operators.calls import Call, Preference
from opdock.operators.dispatch import PreparedCall
from opdock.operators.planner import Planner
from opdock.plugin import TensorSpec
from opdock.runtime.execution.executable import Executable


class TiledCall(NamedTuple):
    """A template at one set of sizes."""

    sizes: tuple[int, ...]
    prepared: PreparedCall
    executable: Executable


def template_key(node: Node, inputs: Sequence[TensorSpec | None]) -> object:
    """Return what is equal for nodes that make the same call in every run."""
    specs = (spec and (*map(key_of, spec.shape), spec.dtype, spec.format) for spec in (*inputs, *node.specs))
    return node.op._definition, attributes_key(node.attrs), *specs


class CallTemplate:
    """Makes a node's call for a run's sizes, and remembers the last one."""

    def __init__(self, node: Node, inputs: Sequence[TensorSpec | None], table: SizeTable) -> None:
        self._definition = node.op._definition
        self._shape_rule = commands.versions_of(self._definition.user_shape_rule)
        self._input_count = len(inputs)
        specs = [
            spec and spec._replace(shape=tuple(map(simplest, spec.shape))) for spec in (*inputs, *node.specs)
        ]
        self._specs: list[tuple[Any, Getter | None]] = [
            (None, None)
            if spec is None
            else (spec.dtype, table.getter(spec.shape))
            if is_symbolic(spec.shape)
            else (spec, None)
            for spec in specs
        ]
        self._attrs = {name: None if sizes_in_attributes({name: x}) else x for name, x in node.attrs.items()}
        self._open_attrs = [
            (name, table.getter([value] if type(value) is Dim else value), type(value) is Dim)
            for name, value in node.attrs.items()
            if sizes_in_attributes({name: value})
        ]
        dims = [size for spec in specs if spec for size in spec.shape if type(size) is Dim]  # type: ignore[comparison-overlap]
        self._own_sizes = table.getter(
            {key_of(x): x for x in (*dims, *sizes_in_attributes(node.attrs))}.values()
        )
        self._last: TiledCall | None = None

    def at(self, sizes: Sizes, planner: Planner, preference: Preference) -> TiledCall:
        """Return the call at these sizes. It is tiled only if its own have changed since the last time."""
        own_sizes = self._own_sizes(sizes)
        if (last := self._last) and last.sizes == own_sizes:
            return last
        specs = [TensorSpec(shape_in(sizes), fixed) if shape_in else fixed for fixed, shape_in in self._specs]
        attrs = dict(self._attrs)
        for name, value_in, is_single in self._open_attrs:
            attrs[name] = value_in(sizes)[0] if is_single else value_in(sizes)
        count = self._input_count
        call = Call(self._definition, tuple(specs[:count]), tuple(specs[count:]), attrs, preference)
        prepared = planner.prepare_checked(call, self._shape_rule)
        executable = prepared.new_executable()
        if executable.cleans:  # no two of a node's tensors overlap, so each stands on a memory of its own
            executable.check_cleans([(None, 0, object()) for _ in range(len(specs) + 1)])
        self._last = tiled = TiledCall(own_sizes, prepared, executable)
        return tiled
