"""Operator calls whose sizes are left open. Identical layers share them, so each is tiled once for all."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opdock.graph.ir.evaluation import attributes_key, sizes_in_attributes, with_sizes
from opdock.graph.ir.nodes import Node
from opdock.graph.programs.traced_tilings import TracedTiling, traced
from opdock.graph.sizes.dims import SMALLEST_SYMBOL, Dim, key_of, simplest
from opdock.graph.sizes.table import Sizes, SizeTable
from opdock.operators import commands
from opdock.operators.calls import Call
from opdock.operators.dispatch import PreparedCall
from opdock.operators.planner import Planner, preference_of
from opdock.plugin import TensorSpec
from opdock.runtime.execution.chain import Piece

MAX_TRACED_TILINGS = 64
"""A call whose tiling takes more ways than this is tiled anew for each further one."""


@dataclass(frozen=True, slots=True)
class _Open:
    """In a shape or an attribute, this stands for one of a call's own sizes."""

    number: int


class TiledCall(NamedTuple):
    """A template at one set of sizes."""

    own_sizes: tuple[int, ...]
    piece: Piece
    workspace_size: int
    prepared: PreparedCall | None = None
    """The call, unless a traced tiling has stood in for it."""


def template_key(node: Node, inputs: Sequence[TensorSpec | None]) -> object:
    """Return what is equal for nodes that make the same call in every run."""
    specs = (spec and (*map(key_of, spec.shape), spec.dtype, spec.format) for spec in (*inputs, *node.specs))
    return node.op._definition, attributes_key(node.attrs), *specs


class CallTemplate:
    """Makes a node's call for a run's sizes."""

    def __init__(
        self, node: Node, inputs: Sequence[TensorSpec | None], table: SizeTable, planner: Planner
    ) -> None:
        self._planner = planner
        self._definition = node.op._definition
        self._shape_rule = commands.versions_of(self._definition.user_shape_rule)
        self._input_count = len(inputs)
        dims: dict[object, tuple[int, Any]] = {}

        def opened(size: Any) -> Any:
            size = simplest(size)
            return _Open(dims.setdefault(key_of(size), (len(dims), size))[0]) if type(size) is Dim else size

        self._specs = [
            spec and spec._replace(shape=with_sizes(spec.shape, opened)) for spec in (*inputs, *node.specs)
        ]
        self._attrs = {name: with_sizes(value, opened) for name, value in node.attrs.items()}
        self._open_attrs = [name for name, value in node.attrs.items() if sizes_in_attributes({name: value})]
        self.own_sizes = table.getter(size for _, size in dims.values())
        self.is_open = bool(dims)
        self._last: TiledCall | None = None
        self._traced: list[TracedTiling] = []
        self._may_trace = self.is_open

    def at(self, sizes: Sizes, traces_at_once: bool) -> TiledCall:
        """Return the call at a run's sizes, by the cheapest means that serves.

        Unless it `traces_at_once`, its tiling is traced only when a second set of sizes comes.
        """
        own_sizes = self.own_sizes(sizes)
        if (last := self._last) and last.own_sizes == own_sizes:
            return last
        for tiling in self._traced:
            if found := tiling.at(own_sizes):
                self._last = tiled = TiledCall(own_sizes, *found)
                return tiled
        prepared = self._planner.prepare_checked(self._call_at(own_sizes), self._shape_rule)
        executable = prepared.new_executable()
        if executable.cleans:  # no two of a node's tensors overlap, so each stands on a memory of its own
            executable.check_cleans([(None, 0, object()) for _ in range(len(self._specs) + 1)])
        if (last or traces_at_once) and self._is_traceable(prepared):
            new = traced(prepared, own_sizes, self._call_at)
            self._traced = [new, *self._traced] if new else self._traced
            is_for_one_size = new is None and min(own_sizes) >= SMALLEST_SYMBOL
            self._may_trace = not is_for_one_size and len(self._traced) < MAX_TRACED_TILINGS
        self._last = tiled = TiledCall(own_sizes, executable, prepared.workspace_size, prepared)
        return tiled

    def _call_at(self, own_sizes: Sequence[int]) -> Call:
        def filled(item: Any) -> Any:
            if type(item) is tuple:
                return tuple([own_sizes[x.number] if type(x) is _Open else x for x in item])
            return own_sizes[item.number] if type(item) is _Open else item

        specs: Any = self._specs
        if self.is_open:
            specs = [spec and TensorSpec(filled(spec.shape), spec.dtype, spec.format) for spec in specs]
        attrs = self._attrs | {name: filled(self._attrs[name]) for name in self._open_attrs}
        count, preference = self._input_count, preference_of(self._planner.device, None, None)
        return Call(self._definition, tuple(specs[:count]), tuple(specs[count:]), attrs, preference)

    def _is_traceable(self, prepared: PreparedCall) -> bool:
        scheduler, implementation = prepared.context.scheduler, prepared.implementation
        if not (
            self._may_trace
            and implementation
            and implementation.traceable
            and scheduler
            and scheduler.resizes
        ):
            return False
        return not self._planner.registry.is_chosen_by_size(self._definition, self._open_attrs)
