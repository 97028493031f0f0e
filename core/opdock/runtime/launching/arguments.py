"""Check and pack the arguments and the options of a kernel's launch."""

import operator
import struct
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np

from opdock.plugin import (
    ArgumentError,
    CheckError,
    DeviceInfo,
    KernelCode,
    LaunchConfig,
    Parameter,
    ParameterKind,
    Placeholder,
    Status,
)
from opdock.runtime.support.text import type_name

INT64, FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
WORD = 8
DEFAULT_CONFIG = LaunchConfig()
_INT, _IN, _INT64_END = ParameterKind.INT, ParameterKind.IN, 2**63
_new = tuple.__new__
"""This makes a named tuple in a third of the time that its class takes."""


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


class Arguments(NamedTuple):
    """A launch's arguments, checked and packed, with every slot unfilled."""

    data: bytes
    dtypes: tuple[np.dtype[Any], ...]
    slots: tuple[Slot, ...]
    parameter_bytes: int
    """How much of `data` is the parameters' words, and not tiling data."""
    placeholders: tuple[Placeholder, ...] = ()


def checked_config(config: LaunchConfig | None) -> LaunchConfig:
    if not isinstance(config, LaunchConfig | None):
        raise ArgumentError(f"config is {config!r}; give an od.LaunchConfig")
    return config or DEFAULT_CONFIG


def by_position(kernel: KernelCode, args: Sequence[Any], keywords: Mapping[str, Any]) -> Sequence[Any]:
    """Return a launch's arguments with those that were given by name, and the defaults before them."""
    names = [parameter.name for parameter in kernel.parameters if not parameter.shape_of]
    if wrong := [name for name in keywords if name not in names[len(args) :]]:
        problem = "twice" if wrong[0] in names else "which it does not have"
        raise ArgumentError(
            f"kernel {kernel.name} got the argument {wrong[0]}, {problem}; it takes {', '.join(names)}"
        )
    given = {**kernel.defaults, **keywords}
    if len(args) > len(names) or any(name not in given for name in names[len(args) :]):
        raise ArgumentError(
            f"kernel {kernel.name} got {len(args) + len(keywords)} arguments; "
            f"it takes {len(names)}: {', '.join(names)}"
        )
    return *args, *(given[name] for name in names[len(args) :])


def completed(kernel: KernelCode, args: Sequence[Any]) -> Sequence[Any]:
    """Return a value for every parameter: the arguments, the defaults, and any shapes."""
    parameters = kernel.parameters
    if len(args) == len(parameters) and not (parameters and parameters[-1].shape_of):
        return args
    args = by_position(kernel, args, {})
    by_name = dict(zip((parameter.name for parameter in parameters), args, strict=False))
    buffers = (by_name[parameter.shape_of or ""] for parameter in parameters[len(args) :])
    return *args, *((len(x),) if isinstance(x, tuple) else getattr(x, "shape", ()) for x in buffers)


def pack(kernel: KernelCode, args: Sequence[Any], buffer_type: type[Buffer]) -> Arguments:
    """Check and pack a launch's arguments, which are by position."""
    args = completed(kernel, args)
    # A model packs a few launches for each new size, so plain integers and tuples take the shortest way.
    layout = kernel.layout
    words: list[float] = []
    dtypes: list[np.dtype[Any]] = []
    slots: list[Slot] = []
    placeholders: list[Placeholder] = []
    inline_data = b""
    for parameter, value in zip(kernel.parameters, args, strict=True):
        kind = parameter.kind
        if kind is _INT:
            is_plain = type(value) is int and -_INT64_END <= value < _INT64_END
            words.append(value if is_plain else _integer(kernel, parameter, value))
            dtypes.append(INT64)
        elif kind.is_buffer and isinstance(value, buffer_type):
            slots.append(_new(Slot, (len(dtypes), len(words) * WORD, kind)))
            dtypes.append(dtype := value.dtype)
            words += 0, value.nbytes // dtype.itemsize
        elif kind is _IN and isinstance(value, tuple):
            placeholders.append(
                _new(Placeholder, (len(words) * WORD, layout.size + len(inline_data), "int64"))
            )
            inline_data += _tiling_data(kernel, parameter, value)
            words += 0, len(value)
            dtypes.append(INT64)
        elif kind is ParameterKind.FLOAT and isinstance(value, float | Real):
            words.append(
                float(value if isinstance(value, float | np.floating) else _integer(kernel, parameter, value))
            )
            dtypes.append(FLOAT64)
        elif kind is ParameterKind.BOOL and isinstance(value, bool | np.bool_):
            words.append(int(value))
            dtypes.append(INT64)
        else:
            raise _mismatch(kernel, parameter, value)
    return Arguments(
        layout.pack(*words) + inline_data, tuple(dtypes), tuple(slots), layout.size, tuple(placeholders)
    )


def _tiling_data(kernel: KernelCode, parameter: Parameter, items: tuple[Any, ...]) -> bytes:
    try:
        return struct.pack(f"<{len(items)}q", *items)
    except (struct.error, TypeError):
        return b"".join(
            _integer(kernel, parameter, item).to_bytes(WORD, "little", signed=True) for item in items
        )


def checked_block_dim(device: DeviceInfo, kernel: KernelCode, block_dim: Any) -> int:
    limit = device.max_block_dim
    if not isinstance(block_dim, int | np.integer) or block_dim < 1:
        raise ArgumentError(
            f"block_dim of kernel {kernel.name} is {block_dim!r}; give an integer from 1 to {limit}"
        )
    if block_dim > limit:
        raise CheckError(
            f"block_dim of kernel {kernel.name} is {block_dim}, but the device runs at most {limit} blocks; "
            "let each block loop over more of the work",
            code=Status.INVALID_ARGUMENT,
        )
    return int(block_dim)


def _integer(kernel: KernelCode, parameter: Parameter, value: Any) -> int:
    if not isinstance(value, int | np.integer) or not -(2**63) <= value < 2**63:
        raise _mismatch(kernel, parameter, value)
    return operator.index(value)


def _mismatch(kernel: KernelCode, parameter: Parameter, value: object) -> ArgumentError:
    wanted = {
        ParameterKind.INT: "an integer that fits 64 bits",
        ParameterKind.FLOAT: "a number",
        ParameterKind.BOOL: "True or False",
    }
    shown = repr(value) if isinstance(value, Real) else f"of type {type_name(value)}"
    return ArgumentError(
        f"argument {parameter.name} of kernel {kernel.name} is {shown}; its kind is {parameter.kind.value}, "
        f"so give {wanted.get(parameter.kind, 'an od.Tensor, such as dev.tensor(array)')}"
        + (", or a tuple of integers that fit 64 bits" if parameter.kind is ParameterKind.IN else "")
    )
