"""Describe kernel binaries, their functions, and the tasks that use them, as immutable values."""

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
    """One entry point of a binary: a kernel that is compiled for one set of dtypes."""

    name: str
    """The name of the kernel that the function was compiled from."""
    symbol: str
    tiling_key: int
    """The key by which a tiling selects this function."""
    parameters: tuple[Parameter, ...]
    dtypes: tuple[np.dtype[Any], ...]
    atomic_clean: Mapping[str, float] = field(default_factory=dict)
    """The value that each accumulating output is filled with before a launch, by its name."""
    defaults: Mapping[str, float] = field(default_factory=dict)
    """The value of each scalar parameter that a launch may leave out."""
    source_id: str = ""
    """A hash that is equal for functions compiled from equal source, dtypes and constants."""


@dataclass(frozen=True, kw_only=True)
class KernelBinary:
    """A compiled image, whose functions are loaded together."""

    id: str
    """The binary's name, which may be empty. Binaries with the same id are loaded only once."""
    image: bytes = field(repr=False)
    functions: tuple[BinaryFunction, ...] = field(repr=False)
    target: Target | None = field(repr=False)
    """The machine that the image is for. A backend with no toolchain has None, and an empty image."""
    magic: Magic = Magic.ELF
    metadata: str = ""
    """Text that is passed unread to the backend's loader."""
    is_static: bool = False
    """Whether the binary is specialised to one shape."""
    origin: str = field(default="", compare=False)
    """The file that the binary was read from, or "" if there is none."""
    _sources: Mapping[str, FunctionSource] = field(default_factory=dict, repr=False, compare=False)

    def function(self, name_or_key: str | int) -> BinaryFunction:
        """Find one of the binary's functions.

        Args:
            name_or_key: Its symbol, its kernel's name, or its exact tiling key.

        Returns:
            The only function that matches.

        Raises:
            ArgumentError: If no function matches, or several do.
        """
        found = [f for f in self.functions if name_or_key in (f.symbol, f.name, f.tiling_key)]
        if len(found) != 1:
            listed = ", ".join(f"{function.tiling_key}: {function.symbol}" for function in self.functions)
            raise ArgumentError(
                f"the binary {self.id} has {len(found)} functions for {name_or_key!r}; "
                f"choose one of {{{listed}}}"
            )
        return found[0]

    def kernel(self, name_or_key: str | int) -> KernelCode:
        """Return one of the binary's functions as a kernel.

        Args:
            name_or_key: Its symbol, its kernel's name, or its exact tiling key.

        Returns:
            A kernel for `Device.launch`, `Device.load` or `Operator.implement`.

        Raises:
            ArgumentError: If the binary is static, or if no function matches, or several do.
        """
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
            defaults=function.defaults,
        )


@dataclass(frozen=True)
class KernelTask:
    """One launch of an operator, with the binaries that it needs."""

    op_name: str
    binaries: tuple[KernelBinary, ...] = ()
    """The task's binary. A sliced task has two: one for its body, and one for its tail."""
    prefix: str = field(default="", kw_only=True)
    """The kind of core that this task is for, such as "_mix_aic", where a device has two kinds."""
    core_type: CoreType = field(default=CoreType.AI_CORE, kw_only=True)
    is_sliced: bool = field(default=False, kw_only=True)
    atomic_cleans: tuple[KernelBinary, ...] = field(default=(), kw_only=True)
    """The binaries that fill the task's accumulating outputs before it runs."""

    @property
    def is_device_task(self) -> bool:
        """Whether the task has binaries to register. Host kernels and formulas have none."""
        return self.core_type != CoreType.AI_CPU and bool(self.binaries)

    @property
    def is_dynamic(self) -> bool:
        """Whether the task has one binary that serves any shape, by tiling key."""
        return self.is_device_task and not self.is_sliced and not self.binaries[0].is_static

    @property
    def needs_atomic_clean(self) -> bool:
        """Whether any of the task's functions has an output that must be filled before a launch."""
        return any(function.atomic_clean for binary in self.binaries for function in binary.functions)


def source_id(source: FunctionSource, vector_width: int) -> str:
    """Hash all that decides a function's machine code. Neither the process nor the file paths count."""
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
    """Turn a user's text into something that is safe in a symbol or a file name."""
    return re.sub(r"[^A-Za-z0-9_]", "_", text)[:80]


def require_target(built: Target, here: Target, origin: str) -> None:
    """Raise `PackageError` if code that was compiled for `built` could not run on `here`."""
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
