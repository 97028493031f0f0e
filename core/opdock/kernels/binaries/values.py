"""Kernel binaries as values, and the tasks that use them."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opdock.plugin import (
    ArgumentError,
    CoreType,
    FunctionSource,
    KernelCode,
    Magic,
    PackageError,
    Parameter,
    Status,
    Target,
)

BINARY_FORM = "binary"
"""The form of a kernel that is compiled already. Its body is its `KernelBinary` and `BinaryFunction`."""

SHOWN_FEATURES = 5


@dataclass(frozen=True, kw_only=True)
class BinaryFunction:
    """One entry of a binary."""

    name: str
    """Of its kernel."""
    symbol: str
    tiling_key: int
    parameters: tuple[Parameter, ...]
    dtypes: tuple[np.dtype[Any], ...]
    atomic_clean: Mapping[str, float] = field(default_factory=dict)
    source_id: str = ""
    """Equal for functions that were compiled from equal source, dtypes and constants."""


@dataclass(frozen=True, kw_only=True)
class KernelBinary:
    """Functions that are loaded together."""

    id: str
    """Binaries with one id are loaded once. It may be empty."""
    image: bytes = field(repr=False)
    functions: tuple[BinaryFunction, ...] = field(repr=False)
    target: Target | None = field(repr=False)
    """None on a backend that has no toolchain. The image is then empty."""
    magic: Magic = Magic.ELF
    metadata: str = ""
    """Opaque text for the loader."""
    is_static: bool = False
    """Whether it is specialised to one shape."""
    origin: str = field(default="", compare=False)
    """The file that it was read from, if any."""
    _sources: Mapping[str, FunctionSource] = field(default_factory=dict, repr=False, compare=False)

    def function(self, name_or_key: str | int) -> BinaryFunction:
        """By its symbol, its kernel's name, or its exact tiling key."""
        found = [f for f in self.functions if name_or_key in (f.symbol, f.name, f.tiling_key)]
        if len(found) != 1:
            listed = ", ".join(f"{function.tiling_key}: {function.symbol}" for function in self.functions)
            raise ArgumentError(
                f"the binary {self.id} has {len(found)} functions for {name_or_key!r}; "
                f"choose one of {{{listed}}}"
            )
        return found[0]

    def kernel(self, name_or_key: str | int) -> KernelCode:
        """One of its functions, for `Device.launch`, `Device.load` or `Operator.implement`."""
        if self.is_static:
            raise ArgumentError(
                f"the binary {self.id} is static, so it takes no other arguments than its plan's; "
                "run that plan"
            )
        function = self.function(name_or_key)
        return KernelCode(
            BINARY_FORM,
            function.name,
            function.parameters,
            (self, function),
            atomic_clean=function.atomic_clean,
        )


@dataclass(frozen=True)
class KernelTask:
    """One launch of an operator, with the binaries that it needs."""

    op_name: str
    binaries: tuple[KernelBinary, ...] = ()
    """One, or for a sliced task the body's and the tail's."""
    prefix: str = field(default="", kw_only=True)
    """For a task that has a binary on each kind of core, which one this is."""
    core_type: CoreType = field(default=CoreType.AI_CORE, kw_only=True)
    is_sliced: bool = field(default=False, kw_only=True)
    atomic_cleans: tuple[KernelBinary, ...] = field(default=(), kw_only=True)
    """The binaries that fill its accumulators first."""

    @property
    def is_device_task(self) -> bool:
        """Whether it has anything to register. Host kernels and formulas do not."""
        return self.core_type != CoreType.AI_CPU and bool(self.binaries)

    @property
    def is_dynamic(self) -> bool:
        """Whether its one binary serves any shape, by tiling key."""
        return self.is_device_task and not self.is_sliced and not self.binaries[0].is_static

    @property
    def needs_atomic_clean(self) -> bool:
        return any(function.atomic_clean for binary in self.binaries for function in binary.functions)


def source_id(source: FunctionSource, vector_width: int) -> str:
    """The same in every process, wherever the source files lie."""
    kernel, dtypes, constants = source
    content = (
        kernel.form,
        kernel.digest,
        [kind.value for _, kind in kernel.parameters],
        [dtype.name for dtype in dtypes],
        constants and (constants.arguments, [(slot, offset) for slot, offset, _ in constants.placeholders]),
        sorted(kernel.atomic_clean.items()),
        vector_width,
    )
    return sha256(repr(content).encode())[:32]


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def plain_name(text: str) -> str:
    """A user's text as part of a symbol or a file name."""
    return re.sub(r"[^A-Za-z0-9_]", "_", text)[:80]


def require_target(built: Target, here: Target, origin: str) -> None:
    """Refuse code that could not run here."""
    if built.abi != here.abi:
        problem = f"the ABI {built.abi!r}, but this device has {here.abi!r}"
    elif lacking := sorted(set(built.features) - set(here.features)):
        more = f" and {len(lacking) - SHOWN_FEATURES} more" if len(lacking) > SHOWN_FEATURES else ""
        problem = (
            f"the CPU {built.cpu}, and this {here.cpu} lacks its {', '.join(lacking[:SHOWN_FEATURES])}{more}"
        )
    else:
        return
    raise PackageError(
        f"{origin} was built for {problem}; build it again on this machine", code=Status.NO_BINARIES
    )
