"""The one road from a kernel and its arguments to a step that a stream can run."""

import operator
import struct
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np

from opdock.plugin import (
    ArgumentError,
    BufferArgument,
    CheckError,
    KernelCode,
    Launch,
    Parameter,
    ParameterKind,
    Placeholder,
)
from opdock.runtime.context import Context
from opdock.runtime.work import Region, Step

INT64, FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
WORD = 8


class Buffer(Protocol):
    """A tensor, or an operand that stands for one."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def nbytes(self) -> int: ...


class Slot(NamedTuple):
    """Argument number `position` is a buffer, whose address belongs at byte `offset`."""

    position: int
    offset: int
    access: ParameterKind


class PackedLaunch(NamedTuple):
    """A launch that is checked, loaded and packed, and lacks only its memory."""

    name: str
    function: Any
    block_dim: int
    arguments: bytes
    slots: tuple[Slot, ...]
    placeholders: tuple[Placeholder, ...]

    def bind(self, context: Context, regions: tuple[Region, ...]) -> Step:
        """The step that runs on these regions, one for each slot."""
        buffers = tuple(
            BufferArgument(
                slot.offset, region.lease.chunk.memory, region.start, region.stop - region.start, slot.access
            )
            for slot, region in zip(self.slots, regions, strict=True)
        )
        launch = Launch(self.function, self.block_dim, self.arguments, buffers, self.placeholders)
        action: Launch | Callable[[], None] = launch if context.scheduler else partial(self.function, launch)
        return Step(self.name, action, regions)


def pack(
    context: Context, kernel: KernelCode, args: Sequence[Any], block_dim: int, buffer_type: type[Buffer]
) -> PackedLaunch:
    block_dim = _checked_block_dim(context, kernel, block_dim)
    if len(args) != len(kernel.parameters):
        names = ", ".join(name for name, _ in kernel.parameters)
        raise ArgumentError(
            f"kernel {kernel.name} got {len(args)} arguments; it takes {len(kernel.parameters)}: {names}"
        )
    layout = kernel.layout
    words: list[float] = []
    dtypes: list[np.dtype[Any]] = []
    slots: list[Slot] = []
    placeholders: list[Placeholder] = []
    inline_data = b""
    for position, (parameter, value) in enumerate(zip(kernel.parameters, args, strict=True)):
        kind = parameter.kind
        if kind.is_buffer and isinstance(value, buffer_type):
            slots.append(Slot(position, len(words) * WORD, kind))
            words += 0, value.nbytes // value.dtype.itemsize
            dtypes.append(value.dtype)
        elif kind is ParameterKind.IN and isinstance(value, tuple):
            placeholders.append(Placeholder(len(words) * WORD, layout.size + len(inline_data)))
            inline_data += struct.pack(
                f"<{len(value)}q", *(_integer(kernel, parameter, item) for item in value)
            )
            words += 0, len(value)
            dtypes.append(INT64)
        elif kind is ParameterKind.INT:
            words.append(_integer(kernel, parameter, value))
            dtypes.append(INT64)
        elif kind is ParameterKind.FLOAT and isinstance(value, Real):
            words.append(
                float(value if isinstance(value, float | np.floating) else _integer(kernel, parameter, value))
            )
            dtypes.append(FLOAT64)
        else:
            raise _mismatch(kernel, parameter, value)
    function = context.function(kernel, tuple(dtypes))
    arguments = layout.pack(*words) + inline_data
    return PackedLaunch(
        f"kernel {kernel.name}", function, block_dim, arguments, tuple(slots), tuple(placeholders)
    )


def _checked_block_dim(context: Context, kernel: KernelCode, block_dim: Any) -> int:
    limit = context.info.max_block_dim
    if not isinstance(block_dim, int | np.integer) or block_dim < 1:
        raise ArgumentError(
            f"block_dim of kernel {kernel.name} is {block_dim!r}; give an integer from 1 to {limit}"
        )
    if block_dim > limit:
        raise CheckError(
            f"block_dim of kernel {kernel.name} is {block_dim}, but the device runs at most {limit} blocks; "
            "let each block loop over more of the work",
            code=107000,
        )
    return int(block_dim)


def _integer(kernel: KernelCode, parameter: Parameter, value: Any) -> int:
    if not isinstance(value, int | np.integer) or not -(2**63) <= value < 2**63:
        raise _mismatch(kernel, parameter, value)
    return operator.index(value)


def _mismatch(kernel: KernelCode, parameter: Parameter, value: object) -> ArgumentError:
    wanted = {ParameterKind.INT: "an integer that fits 64 bits", ParameterKind.FLOAT: "a number"}
    shown = repr(value) if isinstance(value, Real) else f"of type {type(value).__name__}"
    return ArgumentError(
        f"argument {parameter.name} of kernel {kernel.name} is {shown}; its kind is {parameter.kind.value}, "
        f"so give {wanted.get(parameter.kind, 'a tensor, such as dev.tensor(array)')}"
    )
