"""The binaries that are loaded on a device, each once.

Handles and queued work refer to a `LoadedBinary`, and it is unloaded once nothing does. Loading and
unloading are shielded from interrupts, so no caller may hold the store's lock around them.
"""

import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from opdock.backends import closed_device
from opdock.kernels.binaries.prebuilt import PrebuiltBinaries
from opdock.kernels.binaries.values import KernelBinary, require_target
from opdock.plugin import (
    BackendError,
    FunctionSource,
    LoadedFunction,
    Module,
    PackageError,
    Status,
    Toolchain,
    UnsupportedError,
)
from opdock.runtime.driver.connection import Connection
from opdock.runtime.loading.resolver import BinaryResolver
from opdock.runtime.support.interrupts import shielded
from opdock.runtime.support.weak import WeakValues

MAX_ENTRY_POINTS = 2


class BinaryKey(NamedTuple):
    id: str | tuple[int, int, str, int]
    """The binary's id, or else the session id, the model id, the op name and its place in the task."""
    prefix: str
    is_atomic: bool


class Registration(NamedTuple):
    """A loaded binary. With 0 references, only queued work or a graph still holds it."""

    key: BinaryKey
    binary: KernelBinary
    references: int


class LoadedBinary:
    """A binary on the device, which stays loaded while anything refers to this."""

    __slots__ = ("__weakref__", "binary", "functions")

    def __init__(self, binary: KernelBinary, functions: Mapping[str, LoadedFunction]) -> None:
        self.binary = binary
        self.functions = functions

    def is_of(self, binary: KernelBinary) -> bool:
        return _content(self.binary) == _content(binary)


class ReferenceCounts(Counter[BinaryKey]):
    """The references that one handle has to each binary."""


class BinaryStore:
    """Loads and unloads one device's binaries. `poll` lets go of the finished work that may hold some."""

    def __init__(self, connection: Connection, poll: Callable[[], None]) -> None:
        self.connection = connection
        self.poll = poll
        self.toolchain = connection.toolchain
        self.resolver = BinaryResolver(connection)
        self.lock = threading.RLock()
        self._prebuilt_runtimes: dict[str, tuple[str, bytes]] = {}
        self._backend = connection.backend
        self._loaded: WeakValues[BinaryKey, LoadedBinary] = WeakValues()
        self._counts: WeakValues[int, ReferenceCounts] = WeakValues()
        self._modules: dict[weakref.ref[LoadedBinary], Module] = {}
        self._dropped: deque[weakref.ref[LoadedBinary]] = deque()
        self._is_started = False
        self._is_closed = False

    def new_counts(self) -> ReferenceCounts:
        counts = ReferenceCounts()
        with self.lock:
            self._counts[id(counts)] = counts
        return counts

    def registrations(self) -> list[Registration]:
        self.unload_dropped()
        with self.lock:
            references: Counter[BinaryKey] = Counter()
            for _, counts in self._counts.items():
                references.update(counts)
            return [Registration(key, loaded.binary, references[key]) for key, loaded in self._loaded.items()]

    def acquire(self, key: BinaryKey, binary: KernelBinary) -> LoadedBinary:
        """Return the binary that is loaded under a key, and load it first if there is none."""
        loaded = self._loaded.get(key) or shielded(self._load_once, key, binary)
        if not loaded.is_of(binary):
            raise PackageError(
                f"{_shown(binary)} differs from {_shown(loaded.binary)}, "
                f"which is loaded under the same key {tuple(key)}; give it another id",
                code=Status.ENGINE_INVALID_PARAMETER,
            )
        return loaded

    def _load_once(self, key: BinaryKey, binary: KernelBinary) -> LoadedBinary:
        with self.lock:
            if (loaded := self._loaded.get(key)) is None:
                self.unload_dropped()
                self._loaded[key] = loaded = self._load(binary)
            return loaded

    def load_source(self, source: FunctionSource) -> Any:
        """Return the function handle of a kernel that the backend takes as it is."""
        function = self._backend.require(
            "opdock_load_kernel", device=self.connection.handle, kernel=source.kernel, dtypes=source.dtypes
        )
        if not self.connection.scheduler and not callable(function):
            raise self._backend.nonsense("opdock_load_kernel", function, "a callable, as it has no scheduler")
        return function

    def offer_runtimes(self, prebuilt: PrebuiltBinaries) -> None:
        with self.lock:
            self._prebuilt_runtimes = prebuilt.runtimes | self._prebuilt_runtimes

    def runtime(self) -> dict[str, bytes]:
        """Return the backend's own code by its id, if it has any.

        It comes from a package or store that holds this release's. Failing that, a toolchain with the
        optional method `substitute_runtime` may choose another release's. Otherwise it is compiled.
        """
        if not self.toolchain or not (name := self.toolchain.runtime_id):
            return {}
        substitute = getattr(self.toolchain, "substitute_runtime", None)
        if substitute and name not in self._prebuilt_runtimes:
            name = self._backend.guarded("toolchain", substitute, list(self._prebuilt_runtimes)) or name
        if name in self._prebuilt_runtimes:
            return {name: self._prebuilt_runtimes[name][1]}
        return {name: shielded(self._backend.guarded, "toolchain", self.toolchain.compile_runtime)}

    def unload_dropped(self) -> None:
        """Unload the binaries that nothing refers to any more."""
        if self._dropped:
            shielded(self._unload_dropped)

    def _unload_dropped(self) -> None:
        def unload(reference: weakref.ref[LoadedBinary]) -> None:
            if module := self._modules.pop(reference, None):
                module.unload()

        with self.lock, ExitStack() as unloads:  # one that fails must not stop the others
            while self._dropped:
                unloads.callback(self._backend.guarded, "toolchain", unload, self._dropped.popleft())

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            self._loaded.clear()
            self._dropped.extend(self._modules)
            self.unload_dropped()

    def _load(self, binary: KernelBinary) -> LoadedBinary:
        if self._is_closed:
            raise closed_device()
        if binary.target is None and not self.toolchain:
            functions = {
                symbol: LoadedFunction(self.load_source(source)) for symbol, source in binary._sources.items()
            }
            # Without its sources, so that a kernel which its user has dropped can go.
            return LoadedBinary(replace(binary, _sources={}), functions)
        if binary.target is None or not self.toolchain:
            raise UnsupportedError(
                f"{_shown(binary)} is not for backend {self._backend.name!r}; "
                "use a device of the backend that made it"
            )
        require_target(binary.target, self.toolchain.target, _shown(binary))
        self._start(self.toolchain)
        symbols = [function.symbol for function in binary.functions]
        module = self._loading(
            _shown(binary), self.toolchain.load, binary.image, symbols, binary.magic, binary.metadata
        )
        loaded = LoadedBinary(binary, module.functions)
        self._modules[weakref.ref(loaded, self._dropped.append)] = module
        if broken := [
            symbol
            for symbol in symbols
            if symbol not in module.functions or len(module.functions[symbol].entry_points) > MAX_ENTRY_POINTS
        ]:
            del loaded  # so that the module is unloaded, though the traceback keeps this frame
            raise BackendError(
                f"backend {self._backend.name!r} loaded {_shown(binary)} without {broken[0]}, "
                f"or with more than {MAX_ENTRY_POINTS} entry points for it; mend its toolchain",
                code=Status.ENGINE_INTERNAL_ERROR,
            )
        return loaded

    def start(self) -> None:
        """Start the backend's own code now, and not as the first binary is loaded."""
        if self.toolchain and not self._is_started:
            shielded(self._start_in_turn, self.toolchain)

    def _start_in_turn(self, toolchain: Toolchain) -> None:
        with self.lock:
            if not self._is_closed:
                self._start(toolchain)

    def _start(self, toolchain: Toolchain) -> None:
        if not self._is_started:
            for name, image in self.runtime().items():
                origin, _ = self._prebuilt_runtimes.get(name, (name, b""))
                self._loading(origin, toolchain.start, image)
            self._is_started = True

    def _loading(self, origin: str, load: Callable[..., Any], *arguments: object) -> Any:
        def attempt() -> Any:
            try:
                return load(*arguments)
            except ValueError as error:
                raise PackageError(
                    f"{origin} cannot be loaded: {error}; build it again",
                    code=Status.ENGINE_INVALID_PARAMETER,
                ) from None

        return self._backend.guarded("toolchain", attempt)


def _content(binary: KernelBinary) -> tuple[object, ...]:
    return binary.image, binary.magic, binary.is_static, [function.symbol for function in binary.functions]


def _shown(binary: KernelBinary) -> str:
    return binary.origin or f"the binary {binary.id}".rstrip()
