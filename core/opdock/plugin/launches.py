"""Kernels and launches, as a backend sees them."""

import enum
import struct
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from opdock.plugin.config import LaunchConfig
from opdock.plugin.errors import ArgumentError

PYTHON_FORM = "python"
"""The form of an `@od.kernel`. Its body is an `opdock.kernels.Program`."""

FORMULA_FORM = "formula"
"""The form of an operator's formula. Its body takes one flat NumPy array per parameter."""


class ParameterKind(enum.Enum):
    """What a kernel parameter is, and for a buffer, how the kernel may use it."""

    IN = "In"
    OUT = "Out"
    INOUT = "InOut"
    INT = "int"
    FLOAT = "float"
    BOOL = "bool"
    """It is packed as an `int` that is 0 or 1."""

    __hash__ = object.__hash__  # an enum's own runs Python, and these are hashed for each new launch

    def __init__(self, spelling: str) -> None:
        self.is_buffer = spelling not in ("int", "float", "bool")


class Parameter(NamedTuple):
    """One parameter of a kernel."""

    name: str
    kind: ParameterKind

    @property
    def shape_of(self) -> str | None:
        """The buffer whose shape the core passes here as tiling data, if this is named like `x.shape`."""
        return self.name.removesuffix(".shape") if self.name.endswith(".shape") else None


@lru_cache(maxsize=1024)
def _layout_of(parameters: tuple[Parameter, ...]) -> struct.Struct:
    scalars = {ParameterKind.INT: "q", ParameterKind.FLOAT: "d", ParameterKind.BOOL: "q"}
    return struct.Struct("<" + "".join(scalars.get(kind, "Qq") for _, kind in parameters))


@dataclass(frozen=True, eq=False)
class KernelCode:
    """A kernel in some form. What `body` holds is up to the form."""

    form: str
    name: str
    parameters: tuple[Parameter, ...]
    body: Any
    _: KW_ONLY
    atomic_clean: Mapping[str, float] = field(default_factory=dict)
    """The `Out` parameters that the core fills before every launch, with the value for each."""
    defaults: Mapping[str, float] = field(default_factory=dict)
    """The value of each scalar parameter that a launch may leave out."""
    digest: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Equal for bodies of equal meaning. Give one, so that other processes find the kernel's binaries."""
    place: str = ""
    """Tells apart equal bodies whose failures name different files or lines."""

    def code(self) -> "KernelCode":
        return self

    @property
    def layout(self) -> struct.Struct:
        """The packed arguments: little-endian 8-byte words, in the order of the parameters.

        A scalar is one word. A buffer is two: a slot for its address, then its element count.
        """
        return _layout_of(tuple(self.parameters))

    def signature(self, dtypes: Sequence[np.dtype[Any]]) -> "Signature":
        """Return what unpacks its launches, given each parameter's dtype. That does not hold the kernel."""
        if len(dtypes) != len(self.parameters):
            raise ArgumentError(
                f"kernel {self.name} has {len(self.parameters)} parameters, but got {len(dtypes)} dtypes; "
                "give one for each, with int64 for an int and float64 for a float"
            )
        return Signature(self.parameters, tuple(dtypes), self.layout)


class Launchable(Protocol):
    """An `@od.kernel`, or a `KernelCode` in a backend's own language."""

    def code(self) -> KernelCode: ...


class BufferArgument(NamedTuple):
    """The slot at byte `slot` of the packed arguments stands for these bytes of `memory`."""

    slot: int
    memory: Any
    offset: int
    nbytes: int
    access: ParameterKind


class Placeholder(NamedTuple):
    """The slot at byte `slot` stands for data inside the packed arguments, from byte `offset` on."""

    slot: int
    offset: int
    dtype: npt.DTypeLike = "int64"


class Launch(NamedTuple):
    """One run of a function over `block_dim` blocks. `arguments` is whole words, with every slot unfilled."""

    function: Any
    block_dim: int
    arguments: bytes
    buffers: tuple[BufferArgument, ...]
    placeholders: tuple[Placeholder, ...]
    config: LaunchConfig


Binding = tuple[Any, int, Any]
"""An entry of a submission's binding table is a `memory`, a byte offset in it, and an item to ignore.

Several entries may have the same memory.
"""


class UnboundLaunch(NamedTuple):
    """A launch whose memory and run-time scalars are given anew with each submission.

    The method `bound` defines what it means, and a backend's binder does the same in its own way.
    """

    launch: Launch
    """Each buffer's `memory` here is an index into the bindings, and its `offset` adds to that binding's."""
    parameter_bytes: int
    """How many of the argument bytes are the parameters' words. The rest is tiling data, and never varies."""
    scalar_positions: tuple[int, ...] = ()
    """The 8-byte word at each of these byte positions is taken from that position of the scalars."""

    def bound(self, bindings: Sequence[Binding], scalars: bytes) -> Launch:
        """Return the launch that a submission with these bindings and scalars stands for."""
        function, block_dim, arguments, unbound, placeholders, config = self.launch
        for at in self.scalar_positions:
            arguments = arguments[:at] + scalars[at : at + 8] + arguments[at + 8 :]
        buffers = tuple(
            BufferArgument(slot, bindings[number][0], bindings[number][1] + offset, nbytes, access)
            for slot, number, offset, nbytes, access in unbound
        )
        return Launch(function, block_dim, arguments, buffers, placeholders, config)


class Buffer(NamedTuple):
    """A buffer argument: `size` elements, from byte `offset` of `memory` on."""

    memory: Any
    """What `opdock_alloc` returned. For tiling data it is the launch's own `arguments`."""
    offset: int
    size: int
    dtype: np.dtype[Any]
    position: int | None
    """In `Launch.buffers`, or None for tiling data."""


class Signature(NamedTuple):
    parameters: tuple[Parameter, ...]
    dtypes: tuple[np.dtype[Any], ...]
    layout: struct.Struct

    def unpack(self, launch: Launch) -> list[int | float | Buffer]:
        """Return a value for each parameter, for a backend that does not fill slots with addresses."""
        sources: dict[int, tuple[Any, int, int | None]] = {
            buffer.slot: (buffer.memory, buffer.offset, position)
            for position, buffer in enumerate(launch.buffers)
        }
        sources |= {inline.slot: (launch.arguments, inline.offset, None) for inline in launch.placeholders}
        words = enumerate(self.layout.unpack_from(launch.arguments))
        values = []
        for (_, kind), dtype, (word, value) in zip(self.parameters, self.dtypes, words, strict=False):
            if kind.is_buffer:
                memory, offset, position = sources[8 * word]
                value = Buffer(memory, offset, next(words)[1], dtype, position)
            values.append(value)
        return values
