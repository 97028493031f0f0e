"""How a backend makes and loads kernel binaries. One that has none leaves all of this out."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from opdock.plugin.launches import KernelCode, Placeholder


class Magic(enum.IntEnum):
    """The kind of core that a binary is for. It travels beside the bytes."""

    ELF = 0x43554245
    ELF_AICUBE = 0x41494343
    ELF_AIVEC = 0x41415246
    ELF_AICPU = 0x41415243

    @property
    def text(self) -> str:
        return f"RT_DEV_BINARY_MAGIC_{self.name}"


@dataclass(frozen=True, kw_only=True)
class Target:
    """What binaries are built for. They run wherever the ABI is equal and every feature is present."""

    abi: str
    """Names the instruction set and the calling convention. Change it only if old binaries cannot run."""
    cpu: str
    """For messages."""
    features: tuple[str, ...] = ()


class Constants(NamedTuple):
    """The packed arguments that every launch of a static function has. Only the slots vary."""

    arguments: bytes
    placeholders: tuple[Placeholder, ...]


class FunctionSource(NamedTuple):
    """A kernel with the dtype of each of its parameters, and for a static function its arguments."""

    kernel: KernelCode
    dtypes: tuple[np.dtype[Any], ...]
    constants: Constants | None = None


class EntryPoint(NamedTuple):
    address: int
    prefetch_count: int
    """How much code the hardware should fetch ahead, in units of 2 KiB."""


class LoadedFunction(NamedTuple):
    handle: Any
    """As `opdock_load_kernel` would return it."""
    entry_points: Sequence[EntryPoint] = ()
    """At most two, one for each kind of core."""


@runtime_checkable
class Module(Protocol):
    """A binary on a device."""

    @property
    def functions(self) -> Mapping[str, LoadedFunction]:
        """By symbol."""

    def unload(self) -> None:
        """Called once, when no queued work uses its functions."""


@runtime_checkable
class Toolchain(Protocol):
    """A device's compiler and loader.

    The core lowers each `@od.kernel` before `compile`, to refuse one that is invalid. A toolchain that calls
    `Program.lower` for whatever its cache lacks may set `lowers_kernels = True`, which spares a warm start
    that work if the backend runs the whole language. Two methods are optional too:

    - `compile_ahead(binaries)` gets what a model will soon pass to `compile`, and returns a context manager.
      The core packs the model's weights inside that, so other cores can fill the backend's cache meanwhile.
    - `listings()` returns a dict for `Device.inspect`, from the name of a stage to a function that takes
      what `compile` takes, and returns text.
    """

    @property
    def target(self) -> Target: ...

    @property
    def magic(self) -> Magic:
        """Of the binaries that it compiles."""

    @property
    def runtime_id(self) -> str:
        """An id that differs whenever the code of `compile_runtime` does, or "" if there is no such code.

        A package of another release carries code with another id. To start that in place of its own, a
        toolchain may have the method `substitute_runtime(stored_ids)`, which returns one of them or None.
        """

    def compile(self, functions: Mapping[str, FunctionSource]) -> bytes:
        """One binary with these functions, by symbol. Any cache is the backend's own."""

    def compile_runtime(self) -> bytes:
        """The backend's own native code. Packages and kernel stores carry it."""

    def start(self, runtime: bytes) -> None:
        """Take what `compile_runtime` gave, perhaps in another process. Called once, before any `load`."""

    def load(self, image: bytes, symbols: Sequence[str], magic: Magic, metadata: str) -> Module:
        """Load a binary whose target fits. Raise `ValueError` for other bytes, and leave nothing behind."""
