"""The inside of a model, which `Model` and its sessions share."""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opdock.graph.decoders import with_and_without_padding
from opdock.graph.interface import Interface
from opdock.graph.running.compile import FormulaCompiler
from opdock.graph.running.executor import Executor, closed_model
from opdock.graph.running.progress import compile_progress
from opdock.graph.running.runs import EndOfTrialError, Run
from opdock.graph.running.segments import EntryPoint
from opdock.graph.running.values import RunValue, to_host
from opdock.graph.running.variants import MAX_VARIANTS, VariantCache
from opdock.graph.signature import seeded
from opdock.graph.size_ranges import SizeRanges
from opdock.graph.source import Prebuilt, Source
from opdock.kernels.binaries.values import KernelBinary
from opdock.operators.planner import Planner
from opdock.plugin import ArgumentError, Error, KernelCode
from opdock.runtime.device import Device
from opdock.runtime.loading.handles import KernelHandle
from opdock.runtime.loading.loader import Loader
from opdock.runtime.scheduling.tasks import checked_timeout
from opdock.runtime.support.call_sites import warn_of_fallback
from opdock.runtime.support.collector import without_collections
from opdock.runtime.support.weak import WeakValues

MAX_ENTRY_POINTS = 1024
"""A model that is asked for more sets of outputs than this forgets them all, and compiles each again."""


class Contents(NamedTuple):
    """All that refers to an open model's weights and programs. Closing the model drops it."""

    source: Source
    executor: Executor
    entry_points: dict[object, EntryPoint]


class LoadedModel:
    """A source on a device, with the handle that holds its binaries."""

    def __init__(
        self, source: Source, device: Device, kernels: Path | None, progress: bool | None, cache_bytes: int
    ) -> None:
        self.device = device
        self.interface = Interface(source)
        self.handle = KernelHandle(device)
        self.sessions: WeakValues[int, Any] = WeakValues()
        """The sessions that close with it."""
        self.process_id = os.getpid()
        prebuilt = source.prebuilt
        loader = (
            _store_loader(device, self.handle, kernels) if kernels else _file_loader(self.handle, prebuilt)
        )
        self._has_stored_kernels = bool(prebuilt and loader.prebuilt)
        loader = loader._replace(loaded={}, while_loading=lambda: compile_progress(progress))
        executor = Executor(
            Planner(device, loader), cache_bytes, stored=prebuilt.weights if prebuilt else None
        )
        self._contents: Contents | None = Contents(source, executor, {})

    def check_open(self) -> Contents:
        """Return its contents, or raise `ArgumentError` if it or its device is closed.

        If its weights lie in a model file that has been written over, it raises `ModelError`.
        """
        self.device._context.check_open()
        if prebuilt := (contents := self.contents).source.prebuilt:
            prebuilt.file.require_unchanged()
        return contents

    @property
    def contents(self) -> Contents:
        if (contents := self._contents) is None:
            raise closed_model()
        return contents

    @property
    def is_split(self) -> bool:
        """Whether a graph that it has compiled ends at a break, after which shapes depend on the data."""
        return self.contents.executor.variants.has_graph_break

    def checked(self, inputs: Any, carried: Collection[str] = ()) -> dict[str, Any]:
        """Return a run's inputs as the model takes them, or raise `ArgumentError`."""
        return self.interface.checked(inputs, self.contents.source.saved_inputs, self.device, carried)

    def default_of(self, name: str) -> Any:
        """Return the constant that an input is if it is not given."""
        return to_host(self.contents.source.defaults[name])

    def run(
        self,
        given: Mapping[str, RunValue],
        outputs: tuple[str, ...],
        on_host: Collection[str],
        timeout: float | None,
    ) -> list[RunValue]:
        """Return these outputs for checked inputs. Those not in `on_host` stay on the device."""
        executor = self.check_open().executor
        arguments = self._entry_point(outputs, given), given, on_host, checked_timeout(timeout)
        if self._has_stored_kernels and not executor.variants.has_traced:  # this run is mostly tracing
            return without_collections(lambda: executor.run(*arguments))
        return executor.run(*arguments)

    def run_formulas(self, given: Mapping[str, RunValue]) -> list[RunValue]:
        """Return all outputs, by the operators' formulas. Nothing of that is kept."""
        variants = VariantCache(FormulaCompiler(self.device.impl_mode), has_fixed_sizes=True)
        variants.tracing = self.contents.executor.variants.tracing
        return Run(variants, {}).execute(self._entry_point(tuple(self.interface.outputs), given), given)

    def compile(
        self,
        ranges: SizeRanges,
        outputs: tuple[str, ...],
        as_input: Callable[[str, Any, bool], RunValue] = lambda name, array, is_run: array,
        *,
        is_for_saving: bool = False,
    ) -> set[str]:
        """Trace, tile and load all that the sizes need. Only a model with a graph break is run for that.

        Args:
            ranges: The sizes.
            outputs: The names of the outputs that runs will ask for.
            as_input: Gives a named array the form that it has in a run. It is told if a run will read it.
            is_for_saving: Whether to try the other branch of each flag too, and to leave the sizes that the
                data may lead to for `binaries_for_any_size`.

        Returns:
            The names of the caches that grow in place.
        """
        source, executor, _ = self.check_open()
        entry = self._entry_point(tuple(dict.fromkeys(outputs)), source.saved_inputs)
        types, variants = self.interface.inputs, executor.variants
        executor.drop_outdated()
        began, needed = variants.now(), set()
        for shapes in ranges.points():
            blanks = {name: np.broadcast_to(np.empty((), types[name].dtype), x) for name, x in shapes.items()}
            given = {name: as_input(name, blank, False) for name, blank in blanks.items()}
            needed.add(variants.find(entry, {**source.saved_inputs, **given})[0])
            executor.trim(began)
            if not needed <= {*variants.by_entry.get(entry, ())}:
                raise ArgumentError(
                    f"these sizes need over {MAX_VARIANTS} graphs, which no model keeps; give fewer"
                    if len(needed) > MAX_VARIANTS
                    else "the graphs for these sizes do not fit the model's cache_bytes; "
                    "load it with a larger limit, or give narrower ranges"
                )

        def run_trial(arrays: Mapping[str, Any]) -> None:
            given = {name: as_input(name, array, True) for name, array in arrays.items()}
            with suppress(EndOfTrialError):
                executor.run(entry, {**source.saved_inputs, **given}, (), is_trial=True)

        if self.is_split:
            from opdock.graph.programs.other_sizes import load_kernels_for_other_sizes  # slow to import

            for shapes in ranges.corners():
                drawn = seeded(self.interface.required, {}, shapes, 0)
                for implied in with_and_without_padding(self.interface, shapes):
                    if is_for_saving and (flipped := _flipped_flags(drawn, implied)):
                        with suppress(Error):  # that branch may not be meant for these shapes
                            run_trial(drawn | implied | flipped)
                    run_trial(drawn | implied)
            if not is_for_saving:
                load_kernels_for_other_sizes(executor.planner, self.handle)
        programs = [each.program for each in needed if each.program]
        return {program.input_names[x.given] for program in programs for x in program.cache_appends}

    def binaries_for_any_size(self) -> list[KernelBinary]:
        """Return the binaries that it holds, and compile those that its calls would need at other sizes."""
        from opdock.graph.programs.other_sizes import load_kernels_for_other_sizes  # slow to import

        binaries = [held.binary for held in self.handle.binaries]
        has_open_sizes = any(
            each.containers or each.shape is None or not all(isinstance(size, int) for size in each.shape)
            for each in self.interface.inputs.values()
        )
        if self.device._context.binaries.toolchain and (has_open_sizes or self.is_split):
            handle = KernelHandle(self.device)
            try:
                load_kernels_for_other_sizes(self.contents.executor.planner, handle)
                binaries += [held.binary for held in handle.binaries]
            finally:
                handle.clean()
        return binaries

    def close(self) -> None:
        """Wait for the runs that have begun, and let go of its weights, its memory and its binaries."""
        contents, context = self._contents, self.device._context
        # A forked child lacks the threads that may be running it, and the device is not its own.
        if os.getpid() == self.process_id:
            if contents:
                contents.executor.close()
            self._contents = contents = None
            self.handle.clean()
            if not context.closed_because:
                context.pool.trim()
        self._contents = None

    def _entry_point(self, outputs: tuple[str, ...], given: Collection[str]) -> EntryPoint:
        source, _, entry_points = self.contents
        key = outputs, frozenset(source.defaults.keys() & given if source.defaults else ())
        if len(entry_points) > MAX_ENTRY_POINTS:
            entry_points.clear()
        return entry_points.get(key) or entry_points.setdefault(key, source.entry_point(*key))


def _flipped_flags(inputs: Mapping[str, Any], fixed: Collection[str]) -> dict[str, Any]:
    """Return the opposite of each input that is a single bool and is not fixed."""
    flags = (name for name, x in inputs.items() if x.dtype == bool and x.size == 1 and name not in fixed)
    return {name: np.asarray(~inputs[name]) for name in flags}


def _file_loader(handle: KernelHandle, prebuilt: Prebuilt | None) -> Loader:
    """Return a loader that takes a model file's kernels if the device runs those, and compiles others."""
    if not (prebuilt and prebuilt.kernels and prebuilt.kernels.suits(handle._store)):
        return Loader(handle)
    handle._store.offer_runtimes(prebuilt.kernels)
    return Loader(handle, [prebuilt.kernels])


def _store_loader(device: Device, handle: KernelHandle, path: Path) -> Loader:
    from opdock.runtime.loading.kernel_stores import open_store  # slow to import

    has_warned = False

    def warn_once(kernel: KernelCode) -> None:
        nonlocal has_warned
        if not has_warned:
            has_warned = True
            warn_of_fallback(
                f"{path} lacks the kernel {kernel.name}, which must be compiled; "
                "build the store again with these inputs, modes, packages and threads, "
                "and these versions of opdock and Python"
            )

    return Loader(handle, [open_store(device._context.binaries, path)], warn_once)
