"""The graphs that a model has compiled: for each entry point, one for each set of guards."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.running.compile import DeviceCompiler, Dump, FormulaCompiler, optimized
from opdock.graph.running.segments import Description, EntryPoint, SegmentInputs, describe
from opdock.graph.running.values import RunValue
from opdock.graph.sizes.table import SizeTable

MAX_VARIANTS = 256
"""An entry point keeps this many graphs, and drops the one that was used longest ago for another."""
MAX_SPECIALIZATIONS, SPECIALIZATION_BYTES = 128, 2**25
"""A graph keeps its tiled calls for this many sets of sizes, or for as many as take about this much room."""

Key = tuple[Description, ...]
_UNFIT = object()


class Variant:
    """A segment, traced and compiled once for all sizes that satisfy its guards."""

    def __init__(self, cache: "VariantCache", entry: EntryPoint, values: Mapping[str, RunValue]) -> None:
        inputs = SegmentInputs(values, has_fixed_sizes=cache.has_fixed_sizes)
        outputs, self.graph_break = entry.trace(inputs)
        self.reads = tuple(inputs.read)
        self.aliases = {name: inputs.names[x] for name, x in outputs.items() if x in inputs.names}
        """The outputs that are inputs under another name."""
        tensors = {name: x for name, x in outputs.items() if x and name not in self.aliases}
        graph = Graph(inputs.graph_inputs, tensors, inputs.scope, inputs.caches)
        if tensors:
            graph = optimized(graph, cache.compiler.passes, cache.compiler, cache.dump)
        self.constants: dict[str, Value | None] = {name: None for name, x in outputs.items() if x is None}
        self.constants |= {name: x for name, x in graph.outputs.items() if x.is_constant}
        computed = {name: x for name, x in graph.outputs.items() if not x.is_constant}
        if len(computed) < len(graph.outputs):
            graph = Graph(graph.inputs, computed, graph.scope, graph.caches, graph.stored_outputs)
        table = SizeTable(inputs.scope)
        self.program: Any = cache.compiler.program(graph, table) if computed else None
        self._sizes_for = table.finish()
        self._outline = _outline(describe(map(values.get, self.reads)))
        self.specializations: OrderedDict[Key, Any] = OrderedDict()
        self.last_used = 0

    @property
    def nbytes(self) -> int:
        """About how much of the host's memory it takes."""
        made = (x.array.nbytes for x in self.constants.values() if x and x.node and x.array is not None)
        tiled = (each.nbytes for each in list(self.specializations.values()) if each)
        return sum(made) + sum(tiled) + (self.program.nbytes if self.program else 0)

    def specialize(self, key: Key) -> Any:
        """Return its program's specialization for inputs of this description, or _UNFIT if a guard fails."""
        if _outline(key) != self._outline:
            return _UNFIT
        if (sizes := self._sizes_for([number for _, numbers in key for number in numbers])) is None:
            return _UNFIT
        self.specializations[key] = made = self.program and self.program.specialize(sizes)
        room = SPECIALIZATION_BYTES // made.nbytes if made and made.nbytes else MAX_SPECIALIZATIONS
        self.keep_specializations(min(max(room, 2), MAX_SPECIALIZATIONS))
        return made

    def keep_specializations(self, count: int) -> None:
        """Drop its tiled calls for all sets of sizes but the last few."""
        with suppress(KeyError):  # another thread may be doing the same
            while len(self.specializations) > count:
                self.specializations.popitem(last=False)


def _outline(key: Key) -> list[object]:
    # The hash is compared first, since NumPy takes None to equal float64.
    return [(hash(kind), kind, len(numbers)) for kind, numbers in key]


class VariantCache:
    """Finds the variant for a run's values, or traces a new one. Threads take turns only to trace."""

    def __init__(self, compiler: DeviceCompiler | FormulaCompiler, *, has_fixed_sizes: bool = False) -> None:
        self.compiler = compiler
        self.has_fixed_sizes = has_fixed_sizes
        self.dump: Dump | None = None
        self.tracing = threading.RLock()
        """A front end is only ever entered under this lock."""
        self.by_entry: dict[EntryPoint, list[Variant]] = {}
        """Each list starts with the newest, and is replaced but never changed."""
        self.added_bytes = 0
        """An upper bound on how much it has grown since its owner last set this to 0."""
        self.last_found = 0
        """The `id` of the variant that was found last."""
        self.has_traced = False
        self.has_graph_break = False
        """Whether a graph has ever ended at a break, after which shapes depend on the data."""
        self._clock = itertools.count(1)

    def now(self) -> int:
        """Return a time that is before the `last_used` of every variant that is found from here on."""
        return next(self._clock)

    def find(self, entry: EntryPoint, values: Mapping[str, RunValue]) -> tuple[Variant, Any]:
        """Return a variant for these values, and its specialization for their sizes."""
        variants = self.by_entry.get(entry, [])
        while not (found := self._first_fitting(variants, values)):
            with self.tracing:
                if (current := self.by_entry.get(entry, [])) == variants:
                    new = Variant(self, entry, values)
                    self.has_traced = True
                    self.has_graph_break |= new.graph_break is not None
                    recent = sorted(current, key=lambda each: -each.last_used)[: MAX_VARIANTS - 1]
                    self.by_entry[entry] = [new, *recent]
                    self.added_bytes += new.nbytes + sum(
                        x.nbytes for x in getattr(new.program, "tensors", ())
                    )
                    found = self._first_fitting([new], values)
                    assert found, "a graph's guards must hold for the sizes that it was traced at"
                    break
                variants = current
        found[0].last_used, self.last_found = next(self._clock), id(found[0])
        return found

    def _first_fitting(
        self, variants: list[Variant], values: Mapping[str, RunValue]
    ) -> tuple[Variant, Any] | None:
        keys: list[Key] = []
        reads = None
        key: Key = ()
        for variant in variants:
            if variant.reads != reads:
                reads = variant.reads
                key = describe(map(values.get, reads))
            if (known := variant.specializations.get(key, _UNFIT)) is not _UNFIT:
                with suppress(KeyError):  # another thread may have dropped it just now
                    variant.specializations.move_to_end(key)
                return variant, known
            keys.append(key)
        for variant, key in zip(variants, keys, strict=True):
            if (made := variant.specialize(key)) is not _UNFIT:
                self.added_bytes += made.nbytes if made else 0
                return variant, made
        return None

    def drop(self, entry: EntryPoint, variant: Variant) -> None:
        """Forget a variant. Runs that have it go on, and its constants are freed after the last."""
        if others := [each for each in self.by_entry.get(entry, []) if each is not variant]:
            self.by_entry[entry] = others
        else:
            self.by_entry.pop(entry, None)
