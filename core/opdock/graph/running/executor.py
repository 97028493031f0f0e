"""All that a model keeps on one device between its runs, within one limit of bytes."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from opdock.graph.programs.weights import StoredWeights
from opdock.graph.running.compile import DeviceCompiler
from opdock.graph.running.runs import DeviceRun, TrialRun
from opdock.graph.running.segments import EntryPoint
from opdock.graph.running.values import RunValue
from opdock.graph.running.variants import Variant, VariantCache
from opdock.graph.running.worker import NewOutput, Worker
from opdock.operators.planner import Planner
from opdock.plugin import ArgumentError
from opdock.runtime.memory.transfers import empty_on_host
from opdock.runtime.support.weak import WeakValues

DEFAULT_CACHE_BYTES = 2**30


def closed_model() -> ArgumentError:
    """Return the error for a call of a model that is closed."""
    return ArgumentError("the model is closed; load it again")


class _Uncounted(NamedTuple):
    """The constants of the graph that ran last, which count towards the limit once another graph has run."""

    variant_id: int = 0
    nbytes: int = 0


class Executor:
    """Runs a model's entry points for any number of threads at once, on one copy of its weights."""

    def __init__(
        self,
        planner: Planner,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        *,
        has_fixed_sizes: bool = False,
        stored: StoredWeights | None = None,
        new_output: NewOutput = empty_on_host,
    ) -> None:
        self.planner = planner
        self._compiler = DeviceCompiler(planner, stored or StoredWeights())
        self.weights = self._compiler.weights
        self.variants = VariantCache(self._compiler, has_fixed_sizes=has_fixed_sizes)
        self._cache_bytes = cache_bytes
        self._new_output = new_output
        self._kept_bytes = 0
        """What the variants took when they were last counted."""
        self._uncounted = _Uncounted()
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
        *,
        is_trial: bool = False,
    ) -> list[RunValue]:
        """Run from an entry point, as `Run.execute` does, on a worker that no other run has.

        If it `is_trial`, it is a `TrialRun`, and may end with `EndOfTrialError`.
        """
        self.drop_outdated()
        began = self.variants.now()
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = Worker(self.planner.device, self._new_output)
            self._workers[id(worker)] = worker
        try:
            with worker.lock:
                if self._is_closed:
                    raise closed_model()
                worker.begin(timeout)
                if is_trial:
                    return TrialRun(self.variants, self.planner, worker).execute(entry, given, on_host)
                run = DeviceRun(self.variants, self._state, self.planner, worker)
                return run.execute(entry, given, on_host)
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
        """Free an idle arena, the oldest graph or else the weights, and return whether there were any."""
        if self._drop_idle_worker(keep=0):
            return True
        for entry, variant in self._by_age()[:1]:
            self.variants.drop(entry, variant)
            return True
        had_weights, self.weights.kept = bool(self.weights.kept), {}
        return had_weights

    def trim(self, began: int) -> None:
        """Drop what was used longest ago until the rest is within the limit.

        The weights stay, and do not count. The graphs that were used since the last run `began` stay too, and
        so does its arena, unless that is far larger than it needed.
        """
        if self._uncounted.nbytes and self._uncounted.variant_id != self.variants.last_found:
            self._kept_bytes, self._uncounted = self._kept_bytes + self._uncounted.nbytes, _Uncounted()
        bound = self._kept_bytes + self.variants.added_bytes
        for worker in self._idle:
            bound += worker.nbytes
        if bound <= self._cache_bytes:
            return
        is_last_arena_needed = not any(worker.is_oversized for worker in self._idle[-1:])

        def arena_bytes() -> int:
            sizes = [worker.nbytes for worker in self._idle]
            if sizes and is_last_arena_needed:  # dropping every graph would not make up for a huge one
                sizes[-1] = min(sizes[-1], self._cache_bytes // 2)
            return sum(sizes)

        if self._kept_bytes + self.variants.added_bytes + arena_bytes() <= self._cache_bytes:
            return
        self.variants.added_bytes = 0
        older = self._by_age()
        latest = dict(pair for pair in older if pair[1].last_used > began)
        older = [(entry, variant) for entry, variant in older if latest.get(entry) is not variant]
        while True:
            self._kept_bytes = self._bytes_beside_weights([*latest.values()], [each for _, each in older])
            if self._kept_bytes + arena_bytes() <= self._cache_bytes:
                break
            if self._drop_idle_worker(keep=int(is_last_arena_needed)):  # an arena is quicker to make again
                continue
            if not older:
                for variant in latest.values():
                    variant.keep_specializations(1)
                break
            self.variants.drop(*older.pop(0))
        self._uncounted = _Uncounted(
            self.variants.last_found, self._bytes_beside_weights([], [*latest.values()])
        )
        self.planner.device._context.pool.trim()

    def _bytes_beside_weights(self, latest: list[Variant], older: list[Variant]) -> int:
        """Return what some variants take, without the weights and the other constants of the latest ones."""

        def tensors(variants: list[Variant]) -> dict[int, int]:
            return {id(x): x.nbytes for each in variants if each.program for x in each.program.tensors}

        weights = self.weights.kept.copy().values()
        staying = {*tensors(latest), *(id(form.tensor) for forms in weights for form in forms)}
        others = sum(nbytes for identity, nbytes in tensors(older).items() if identity not in staying)
        return others + sum(variant.nbytes for variant in (*latest, *older))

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
