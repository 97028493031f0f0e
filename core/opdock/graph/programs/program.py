"""A graph, compiled for a device: its calls in order, its buffers and its weights, for any sizes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opdock.graph.ir.evaluation import attributes_key, evaluate, sizes_in
from opdock.graph.ir.nodes import Graph, Node, Value, in_order
from opdock.graph.ir.own_operators import VIEWS, append, base_of, iota
from opdock.graph.passes.target import Target
from opdock.graph.programs.arena import LifetimeEvent
from opdock.graph.programs.compile_ahead import compiling_ahead
from opdock.graph.programs.sharing import least_shared_bytes
from opdock.graph.programs.templates import CallTemplate, TiledCall, template_key
from opdock.graph.programs.weights import Weights
from opdock.graph.sizes.dims import is_symbolic, simplest
from opdock.graph.sizes.table import Getter, Sizes, SizeTable
from opdock.operators.definition import Array
from opdock.operators.planner import Planner
from opdock.plugin import ND, Binding, Format, ParameterKind, TensorSpec
from opdock.runtime.execution.chain import Link, chained
from opdock.runtime.execution.executable import Executable
from opdock.runtime.tensors.specs import checked_dtype
from opdock.runtime.tensors.tensor import Tensor

MAX_TRACED_AT_ONCE = 256
"""A program with more distinct calls of open sizes traces their tilings only if it meets a second size."""
CALL_BYTES = 512
"""About what a specialization keeps for a call that a traced tiling has served."""
STEP_BYTES = 1024
"""About what a program keeps for each of its steps."""
_UNSIGNED_BY_SIZE = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Port(NamedTuple):
    """A tensor that enters or leaves a program."""

    slot: int
    shape_in: Getter
    dtype: np.dtype[Any]
    stored_dtype: np.dtype[Any]
    """Its dtype on the device. If no tensor holds `dtype`, this is the unsigned integer of that size."""


class Output(NamedTuple):
    """One of a program's results."""

    name: str
    port: Port
    given: int | None
    """If it is one of the inputs and feeds with another shape or dtype, the number of that."""
    is_sizes: bool


class CacheAppend(NamedTuple):
    """A cache that a run appends to."""

    given: int
    """The cache's number among the inputs."""
    rows_slot: int
    """The slot of the new rows, which is bound to the memory behind the old ones."""
    new_length: int
    """Where the cache's length afterwards is among the run's sizes."""
    outputs: list[str]


class Specialization(NamedTuple):
    """A program at one set of sizes. It holds no device memory."""

    sizes: Sizes
    executable: Executable
    needs: list[int]
    """The bytes of the arena that a buffer of each size class needs."""
    feeds: list[Array]
    calls: list[TiledCall]
    nbytes: int


class Program:
    """A graph's nodes as steps, each of which names a call template and a slot for each of its tensors.

    A slot is a constant's tensor, a buffer of the arena, or memory that one run brings.
    Slot 0 is the workspace.
    """

    def __init__(
        self, graph: Graph, table: SizeTable, planner: Planner, weights: Weights, target: Target
    ) -> None:
        self._planner = planner
        self._table = table
        self.fixed_bindings: list[Binding | None] = [None]
        """The binding of each slot that is a constant's."""
        self.tensors: list[Tensor] = []
        self.table_slots: list[int] = []
        """The slot of each entry of the executable's binding table."""
        self.events: list[LifetimeEvent] = []
        self.varies: list[bool] = []
        """Whether each size class may differ from run to run. Class 0 is the workspace's."""
        self._classes: list[tuple[int, bool]] = []
        """For each other class, where its bytes are among the sizes, and whether its buffers are ports."""
        self._templates: list[CallTemplate] = []
        self._links: list[Link] = []
        self._slots: dict[object, int] = {}

        def is_fed(value: Value) -> bool:
            """Return whether the host computes it for each size: a few numbers, or what has no kernel."""
            if not value.follows_from_sizes or value.is_constant:
                return False
            if value.sizes is not None or value.op in (iota, *VIEWS):
                return value.op not in VIEWS or not base_of(value).is_computed
            return not target.has_kernel(value.op, value.sources[0].dtype, value.attrs)

        values = in_order(graph.outputs.values(), lambda value: value.is_computed and not is_fed(value))
        fed = [*filter(is_fed, values)]
        used, skipped = set(values), set(fed)
        working = [x for x in values if x.is_computed and x not in skipped and x.op not in (*VIEWS, append)]
        nodes = [*dict.fromkeys(value.node for value in working if value.node)]
        inputs = {name: value for name, value in graph.inputs.items() if value in used}
        given = {value: number for number, value in enumerate([*inputs.values(), *fed])}
        appends = {x.inputs[0]: x for x in values if x.op is append}
        self.input_names = [*inputs]
        self._feeds = [_feed(value, table) for value in fed]
        for value in given:
            self._slots[value] = self._new_slot()
        self._add_steps(nodes, self._constants_of(nodes, weights))

        self.cache_appends = [
            CacheAppend(
                given[cache],
                self._slot_of(longer.inputs[1]),
                table.position_of(longer.shape[0]),
                [name for name in graph.stored_outputs if graph.outputs.get(name) is longer],
            )
            for cache, longer in appends.items()
        ]
        self.outputs = [
            Output(name, self._port(value), given.get(self._storage_of(value)), value.sizes is not None)
            for name, value in graph.outputs.items()
            if name not in graph.stored_outputs
        ]
        self.output_names = [output.name for output in self.outputs]
        self.output_set = frozenset(self.output_names)
        bound_slots = {*self.table_slots}
        self.inputs = [self._port(value) if self._slots[value] in bound_slots else None for value in given]
        """The port of each input and then each feed, or None for one that no kernel reads."""
        self._plan_lifetimes(given, nodes)
        self.shared_bytes = least_shared_bytes(planner.device, len(nodes), len(given) + len(self.outputs))
        """An input or output of this size is used where it lies on the host, and a smaller one is copied."""
        self.nbytes = STEP_BYTES * (len(nodes) + len(graph.outputs))
        self._traces_at_once = sum(each.is_open for each in self._templates) <= MAX_TRACED_AT_ONCE
        del self._slots, self._table  # these would keep the graph, and the constants that were folded in it

    def specialize(self, sizes: Sizes) -> Specialization:
        """Tile the calls whose sizes have changed, and link all calls into one executable."""
        calls = [template.at(sizes, self._traces_at_once) for template in self._templates]
        executable = chained(self._planner.device._context, [call.piece for call in calls], self._links)
        limit = self.shared_bytes
        needs = [
            max([call.workspace_size for call in calls], default=0),
            *[0 if is_port and sizes[at] >= limit else sizes[at] for at, is_port in self._classes],
        ]
        feeds = [feed(sizes) for feed in self._feeds]
        nbytes = sum([call.prepared.nbytes if call.prepared else CALL_BYTES for call in calls])
        nbytes += executable.nbytes + sum([feed.nbytes for feed in feeds])
        return Specialization(sizes, executable, needs, feeds, calls, nbytes)

    def _new_slot(self, binding: Binding | None = None) -> int:
        self.fixed_bindings.append(binding)
        return len(self.fixed_bindings) - 1

    def _storage_of(self, value: Value) -> Value:
        """Return the input, feed or result at whose first byte a value starts."""
        while value.op in (*VIEWS, append) and value not in self._slots:
            value = value.sources[0]
        return value

    def _slot_of(self, value: Value) -> int:
        value = self._storage_of(value)
        return self._slots[value if value in self._slots else (value.node, value.index)]

    def _port(self, value: Value) -> Port:
        dtype = value.dtype
        stored_dtype = dtype if value.fits_a_tensor else _UNSIGNED_BY_SIZE.get(dtype.itemsize, dtype)
        return Port(self._slot_of(value), self._table.getter(value.shape), dtype, stored_dtype)

    def _constants_of(self, nodes: Sequence[Node], weights: Weights) -> dict[tuple[Node, int], Tensor]:
        """Return the tensor of each constant input, in the format that its node's kernels read fastest."""
        uses = [(node, at, x) for node in nodes for at, x in enumerate(node.inputs) if x and x.is_constant]
        preferred: dict[object, list[Format]] = {}
        formats = {}
        for node, position, constant in uses:
            definition = node.op._definition
            dtype = node.sources[0].dtype  # an implementation is chosen by that of the first input
            if (key := (definition, position, dtype, attributes_key(node.attrs))) not in preferred:
                names, ask = definition.input_names, self._planner.registry.preferred_formats
                is_named = position < len(names)
                preferred[key] = ask(definition, names[position], dtype, node.attrs) if is_named else [ND]
            formats[node, position] = weights.lossless_format(constant, preferred[key])
        # The largest come first, so that the copies which packing needs do not add to all the others.
        uses.sort(key=lambda use: -use[2].spec.nbytes)
        # A stream and its thread cost more than packing a small matrix does, so all share one.
        stream = self._planner.device.stream() if {*formats.values()} - {ND} else None
        with compiling_ahead(self._planner, nodes, formats):
            return {
                (node, at): weights.tensor(constant, formats[node, at], stream) for node, at, constant in uses
            }

    def _add_steps(self, nodes: Sequence[Node], constants: dict[tuple[Node, int], Tensor]) -> None:
        numbers: dict[object, int] = {}
        for node in nodes:
            start = len(self.table_slots)
            specs: list[TensorSpec | None] = []
            for position, value in enumerate(node.inputs):
                if (tensor := constants.get((node, position))) is not None:
                    if id(tensor) not in self._slots:
                        self._slots[id(tensor)] = self._new_slot(tensor._binding(ParameterKind.IN))
                        self.tensors.append(tensor)
                    self.table_slots.append(self._slots[id(tensor)])
                elif value:
                    checked_dtype(value.dtype)  # a port may have any dtype, but a kernel's input may not
                    self.table_slots.append(self._slot_of(value))
                specs.append(value and value.spec if tensor is None else tensor._spec)
            for index in range(len(node.specs)):
                self._slots[node, index] = slot = self._new_slot()
                self.table_slots.append(slot)
            self.table_slots.append(0)
            number = numbers.setdefault(template_key(node, specs), len(numbers))
            if number == len(self._templates):
                self._templates.append(CallTemplate(node, specs, self._table, self._planner))
            self._links.append(Link(number, slice(start, len(self.table_slots)), node.origin))

    def _plan_lifetimes(self, given: Mapping[Value, int], nodes: Sequence[Node]) -> None:
        """List when each buffer of the arena is first written and last read, and sort them by size."""
        entering = {port.slot for port in self.inputs if port}
        leaving = {output.port.slot for output in self.outputs if output.given is None}
        in_caches = {each.rows_slot for each in self.cache_appends}
        last_steps = {
            slot: step for step, link in enumerate(self._links) for slot in self.table_slots[link.bindings]
        }
        numbers: dict[tuple[int, bool], int] = {}
        alive: dict[int, int] = {}

        def begin_lifetime(slot: int, spec: TensorSpec) -> None:
            nbytes = simplest(spec.nbytes)
            key = self._table.position_of(nbytes), slot in entering or slot in leaving
            if key not in numbers:
                numbers[key] = len(numbers) + 1
                self._classes.append(key)
                self.varies.append(is_symbolic([nbytes]))
            alive[slot] = numbers[key]
            self.events.append(LifetimeEvent(slot, numbers[key], True))

        self.events.append(LifetimeEvent(0, 0, True))
        self.varies.append(False)
        caches = {each.given for each in self.cache_appends}
        for (value, number), port in zip(given.items(), self.inputs, strict=True):
            if port and number not in caches:
                begin_lifetime(port.slot, value.spec)
        for step, (node, link) in enumerate(zip(nodes, self._links, strict=True)):
            for index, spec in enumerate(node.specs):
                if (slot := self._slots[node, index]) not in in_caches:
                    begin_lifetime(slot, spec)
            for slot in self.table_slots[link.bindings]:
                if last_steps[slot] == step and slot in alive and slot not in leaving:
                    self.events.append(LifetimeEvent(slot, alive.pop(slot), False))
        self.varies[0] = any(self.varies)


def _feed(value: Value, table: SizeTable) -> Callable[[Sizes], Array]:
    """Return a function that computes a value on the host from a run's sizes."""
    dtype = value.dtype
    if value.sizes is not None:
        elements_in, shape = table.getter(value.sizes), tuple(map(simplest, value.shape))
        return lambda sizes: np.array(elements_in(sizes), dtype).reshape(shape)
    if value.op is iota:
        count = table.position_of(value.shape[0])
        return lambda sizes: np.arange(sizes[count], dtype=dtype)
    positions = {id(size): table.position_of(size) for size in sizes_in([value])}
    return lambda sizes: evaluate([value], size_of=lambda size: sizes[positions[id(size)]])[0]
