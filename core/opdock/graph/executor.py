"""All that a model keeps on one device between its runs, within one limit of bytes."""

from collections.abc import Collection, Mapping
from typing import Any

from opdock.graph.compile import DeviceCompiler
from opdock.graph.run_values import RunValue
from opdock.graph.runs import DeviceRun
from opdock.graph.segments import EntryPoint
from opdock.graph.variants import Variant, VariantCache
from opdock.graph.worker import Worker
from opdock.operators.planner import Planner
from opdock.plugin import ArgumentError
from opdock.runtime.support.weak import WeakValues

DEFAULT_CACHE_BYTES = 2**30


def closed_model() -> ArgumentError:
    """Return the error for a call of a model that is closed."""
    return ArgumentError("the model is closed; load it again")


class Executor:
    """Runs a model's entry points for any number of threads at once, on one copy of its weights."""

    def __init__(
        self, planner: Planner, cache_bytes: int = DEFAULT_CACHE_BYTES, *, has_fixed_sizes: bool = False
    ) -> None:
        self.planner = planner
        self._compiler = DeviceCompiler(planner)
        self.variants = VariantCache(self._compiler, has_fixed_sizes=has_fixed_sizes)
        self._cache_bytes = cache_bytes
        self._kept_bytes = 0
        """What the variants took when they were last counted."""
        self._idle: list[Worker] = []
        """The workers that no run has, with the one that was used last at the end."""
        self._workers: WeakValues[int, Worker] = WeakValues()
        self._state: dict[object, Any] = {}
        self._is_closed = False
        planner.device._context.evictables[id(self)] = self

    def run(
        self,
        entry: EntryPoint,
        given: Mapping[str, RunValue],
        on_host: Collection[str],
        timeout: float | None = None,
    ) -> list[RunValue]:
        """Run from an entry point, as `Run.execute` does, on a worker that no other run has."""
        self.drop_outdated()
        began = self.variants.now()
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = Worker(self.planner.device)
            self._workers[id(worker)] = worker
        try:
            with worker.lock:
                if self._is_closed:
                    raise closed_model()
                worker.begin(timeout)
                return DeviceRun(self.variants, self._state, self.planner, worker).execute(
                    entry, given, on_host
                )
        finally:
            if worker.finish():
                self._idle.append(worker)
            self.trim(began)

    def drop_outdated(self) -> None:
        """Drop every graph if a kernel, tiling or shape rule of the user's has changed."""
        if not self._compiler.is_current():
            with self.variants.tracing:
                self.variants.by_entry = {}
                self._compiler.forget()  # second, so that an interrupt between the two only repeats this

    def start_afresh(self) -> None:
        """Drop every graph, and what the front end has kept from run to run."""
        self.variants.by_entry, self._state = {}, {}

    def close(self) -> None:
        """Wait for the runs that have begun, and then let go of everything."""
        self._is_closed = True
        for _, worker in self._workers.items():
            with worker.lock:
                worker.release()
        self.variants.by_entry = {}
        self._compiler.forget()

    def evict_oldest(self) -> bool:
        """Free an idle arena, or else the least recently used graph, and return whether there was one."""
        if self._drop_idle_worker(keep=0):
            return True
        for entry, variant in self._by_age()[:1]:
            self.variants.drop(entry, variant)
            return True
        return False

    def trim(self, began: int) -> None:
        """Drop what was used longest ago until the rest is within the limit.

        The last run's arena stays, and so do the graphs used since it `began`, which have the weights.
        """
        bound = self._kept_bytes + self.variants.added_bytes
        for worker in self._idle:
            bound += worker.nbytes
        if bound <= self._cache_bytes:
            return
        self.variants.added_bytes = 0
        older = self._by_age()
        latest = dict(pair for pair in older if pair[1].last_used > began)
        older = [(entry, variant) for entry, variant in older if latest.get(entry) is not variant]
        while True:
            self._kept_bytes = _bytes_beside_weights([*latest.values()], [variant for _, variant in older])
            if self._kept_bytes + sum([worker.nbytes for worker in self._idle]) <= self._cache_bytes:
                break
            if older:
                self.variants.drop(*older.pop(0))
            elif not self._drop_idle_worker(keep=1):
                for variant in latest.values():
                    variant.keep_specializations(1)
                break
        self.planner.device._context.pool.trim()

    def _by_age(self) -> list[tuple[EntryPoint, Variant]]:
        pairs = [
            (entry, each) for entry, variants in self.variants.by_entry.copy().items() for each in variants
        ]
        return sorted(pairs, key=lambda pair: pair[1].last_used)

    def _drop_idle_worker(self, keep: int) -> bool:
        try:
            worker = self._idle.pop(0) if len(self._idle) > keep else None
        except IndexError:  # another thread has just taken it
            worker = None
        if worker:
            worker.release()
        return worker is not None


def _bytes_beside_weights(latest: list[Variant], older: list[Variant]) -> int:
    """Return what some variants take, without the constants on the device that the latest ones use."""

    def tensors(variants: list[Variant]) -> dict[int, int]:
        return {id(x): x.nbytes for variant in variants if variant.program for x in variant.program.tensors}

    weights = tensors(latest) if older else {}
    others = sum(nbytes for identity, nbytes in tensors(older).items() if identity not in weights)
    return others + sum(variant.nbytes for variant in (*latest, *older))
