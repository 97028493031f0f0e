"""From kernels to function handles: find their binaries, and register them with a handle."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opdock.kernels.binaries.prebuilt import PrebuiltBinaries
from opdock.kernels.binaries.values import KernelTask
from opdock.kernels.language.memset import fill_pattern, memset_source
from opdock.plugin import CoreType, FunctionSource, KernelCode
from opdock.runtime.context import Context
from opdock.runtime.loading.binary_store import LoadedBinary
from opdock.runtime.loading.handles import KernelHandle
from opdock.runtime.loading.resolver import Found, OnMiss
from opdock.runtime.support.weak import entry_lives_with

if TYPE_CHECKING:
    from opdock.runtime.device import Device


class Request(NamedTuple):
    """What one launch needs. All of `sources` are compiled together."""

    sources: Mapping[int, FunctionSource]
    key: int
    tail: tuple[int, FunctionSource] | None = None


class Entry(NamedTuple):
    """A function handle, with the binary that must stay loaded while it may run."""

    function: Any
    binary: LoadedBinary | None = None


class Fill(NamedTuple):
    """An atomic clean of the buffer in argument number `position`."""

    position: int
    pattern: np.integer[Any]
    memset: Entry | None
    """None where the backend cannot run the core's kernel, so that the host must write."""


class LoadedKernel(NamedTuple):
    body: Entry
    tail: Entry | None = None
    fills: tuple[Fill, ...] = ()


class Loader(NamedTuple):
    """Loads kernels for one holder, from these prebuilt if it can."""

    handle: KernelHandle
    prebuilt: Sequence[PrebuiltBinaries] = ()
    on_miss: OnMiss | None = None

    def load(
        self, op_name: str, requests: Sequence[Request], core_type: CoreType = CoreType.AI_CORE
    ) -> list[tuple[KernelTask, LoadedKernel]]:
        """One for each request. If any fails, nothing is registered."""
        context = self.handle._context
        found = [_Binaries(self, context, request) for request in requests]
        tasks = [binaries.task(op_name, core_type) for binaries in found]
        registered = self.handle._register(tasks)
        return [
            (task, binaries.loaded(loaded))
            for task, binaries, loaded in zip(tasks, found, registered, strict=True)
        ]


class _Binaries:
    """Those of one request, before they are loaded."""

    def __init__(self, loader: Loader, context: Context, request: Request) -> None:
        def find(sources: Mapping[int, FunctionSource], key: int) -> Found:
            return context.supply.find(sources, key, loader.prebuilt, loader.on_miss)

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
            if context.supply.takes(source.kernel)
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
        fills = (
            Fill(position, pattern, memsets.get(position)) for position, pattern in self._patterns.items()
        )
        return LoadedKernel(body, tail, tuple(fills))


def for_launch(device: "Device", kernel: KernelCode, dtypes: tuple[np.dtype[Any], ...]) -> LoadedKernel:
    """A kernel that is launched by itself. It stays loaded for as long as its user keeps it."""
    launched, key = device._context.launched, id(kernel)
    _, known = launched.get(key) or launched.setdefault(key, (entry_lives_with(kernel, launched, key), {}))
    if (found := known.get(dtypes)) is None:
        handle = KernelHandle(device)
        ((_, loaded),) = Loader(handle).load(kernel.name, [Request({0: FunctionSource(kernel, dtypes)}, 0)])
        found = known.setdefault(dtypes, (handle, loaded))
    return found[1]
