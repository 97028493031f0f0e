"""From kernels to function handles: find their binaries, and register them with a handle."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from opdock.kernels.binaries.prebuilt import PrebuiltBinaries
from opdock.kernels.binaries.values import KernelTask
from opdock.kernels.memset import fill_pattern, memset_source
from opdock.plugin import CoreType, FunctionSource
from opdock.runtime.loading.binary_store import LoadedBinary
from opdock.runtime.loading.handles import KernelHandle
from opdock.runtime.loading.resolver import Found, OnMiss


class Request(NamedTuple):
    """What one launch needs. All of `sources` are compiled together."""

    sources: Mapping[int, FunctionSource]
    key: int
    tail: tuple[int, FunctionSource] | None = None


class Entry(NamedTuple):
    """A function handle, with the binary that must stay loaded while it may run."""

    function: Any
    binary: LoadedBinary | None = None


class Clean(NamedTuple):
    """An atomic clean of the buffer in argument number `position`."""

    position: int
    pattern: np.integer[Any]
    memset: Entry | None
    """The core's kernel that does it, or None if the backend cannot run that."""


class LoadedKernel(NamedTuple):
    """The functions of one launch: its kernel, the tail if it is sliced, and its atomic cleans."""

    body: Entry
    tail: Entry | None = None
    cleans: tuple[Clean, ...] = ()


class Loader(NamedTuple):
    """Loads kernels for one holder, from these prebuilt binaries if it can."""

    handle: KernelHandle
    prebuilt: Sequence[PrebuiltBinaries] = ()
    on_miss: OnMiss | None = None
    loaded: dict[Any, tuple[KernelTask, LoadedKernel]] | None = None
    """If given, what it has loaded. A request that comes again then takes no new reference, and no time."""
    while_loading: Callable[[], AbstractContextManager[None]] = nullcontext

    def load(
        self, op_name: str, requests: Sequence[Request], core_type: CoreType = CoreType.AI_CORE
    ) -> list[tuple[KernelTask, LoadedKernel]]:
        """Return a task and a loaded kernel for each request. If any fails, nothing is registered."""
        if (loaded := self.loaded) is None:
            return self._register(op_name, requests, core_type)
        keys = [(op_name, core_type, key, sources[key], tail) for sources, key, tail in requests]
        try:
            return [loaded[key] for key in keys]
        except KeyError:
            new = {key: request for key, request in zip(keys, requests, strict=True) if key not in loaded}
        with self.while_loading():
            results = dict(zip(new, self._register(op_name, [*new.values()], core_type), strict=True))
        loaded.update(results)
        return self.load(op_name, requests, core_type)

    def _register(
        self, op_name: str, requests: Sequence[Request], core_type: CoreType
    ) -> list[tuple[KernelTask, LoadedKernel]]:
        found = [_Binaries(self, request) for request in requests]
        tasks = [binaries.task(op_name, core_type) for binaries in found]
        registered = self.handle._register(tasks)
        return [
            (task, binaries.loaded(loaded))
            for task, binaries, loaded in zip(tasks, found, registered, strict=True)
        ]


class _Binaries:
    """The binaries of one request, before they are loaded."""

    def __init__(self, loader: Loader, request: Request) -> None:
        resolver = loader.handle._store.resolver

        def find(sources: Mapping[int, FunctionSource], key: int) -> Found:
            return resolver.find(sources, key, loader.prebuilt, loader.on_miss)

        kernel, dtypes, _ = request.sources[request.key]
        self._kernels = [find(request.sources, request.key)]
        if request.tail:
            self._kernels.append(find(dict([request.tail]), request.tail[0]))
        kernels = [request.tail[1].kernel, kernel] if request.tail else [kernel]
        self._patterns = {
            position: fill_pattern(each, name, dtypes[position])
            for each in kernels
            for position, (name, _) in enumerate(each.parameters)
            if name in each.atomic_clean
        }
        memsets = {position: memset_source(dtypes[position]) for position in self._patterns}
        self._memsets = {
            position: find({0: source}, 0)
            for position, source in memsets.items()
            if resolver.takes(source.kernel)
        }

    def task(self, op_name: str, core_type: CoreType) -> KernelTask:
        return KernelTask(
            op_name,
            tuple(binary for binary, _ in self._kernels),
            core_type=core_type,
            is_sliced=len(self._kernels) > 1,
            atomic_cleans=tuple(binary for binary, _ in self._memsets.values()),
        )

    def loaded(self, binaries: Sequence[LoadedBinary]) -> LoadedKernel:
        functions = [function for _, function in (*self._kernels, *self._memsets.values())]
        body, *others = (
            Entry(binary.functions[function.symbol].handle, binary)
            for binary, function in zip(binaries, functions, strict=True)
        )
        tail = others.pop(0) if len(self._kernels) > 1 else None
        memsets = dict(zip(self._memsets, others, strict=True))
        cleans = (
            Clean(position, pattern, memsets.get(position)) for position, pattern in self._patterns.items()
        )
        return LoadedKernel(body, tail, tuple(cleans))
