"""Kernels, launches and queues, as a backend sees them."""

import enum
import struct
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import numpy.typing as npt

from opdock.plugin.config import LaunchConfig

PYTHON_FORM = "python"
"""The form of an `@od.kernel`. Its body is an `opdock.kernels.Program`."""

FORMULA_FORM = "formula"
"""The form of an operator's formula. Its body takes one flat NumPy array per parameter."""

QUEUE_DEPTH = 2048
"""The most unfinished batches that a queue is ever given."""


class ParameterKind(enum.Enum):
    """What a kernel parameter is, and for a buffer, how the kernel may use it."""

    IN = "In"
    OUT = "Out"
    INOUT = "InOut"
    INT = "int"
    FLOAT = "float"

    @property
    def is_buffer(self) -> bool:
        return self not in (ParameterKind.INT, ParameterKind.FLOAT)


class Parameter(NamedTuple):
    name: str
    kind: ParameterKind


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
        scalars = {ParameterKind.INT: "q", ParameterKind.FLOAT: "d"}
        return struct.Struct("<" + "".join(scalars.get(kind, "Qq") for _, kind in self.parameters))

    def signature(self, dtypes: Sequence[np.dtype[Any]]) -> "Signature":
        """For the dtypes that `opdock_load_kernel` was given. It does not keep the kernel alive."""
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
        """A value for each parameter, for a backend that does not fill slots with addresses."""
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


class Fault(NamedTuple):
    """Launch number `launch` of batch number `batch` failed. Both count from 0."""

    batch: int
    launch: int
    error: Exception


@runtime_checkable
class Queue(Protocol):
    """Runs batches one after another, in the order given."""

    def submit(self, batch: Any) -> None:
        """Add a batch without waiting for it. Never called from two threads at once."""

    def wait(self, count: int, timeout: float) -> int | Fault:
        """Wait until `count` batches have finished, or `timeout` seconds have passed.

        Return how many have finished, or the fault if one failed. After a fault a queue runs nothing
        more, if the device can stop; the core counts all later work as lost. A timeout of 0 only asks.
        Called from any thread, also during and after `close`, and must release the GIL while it waits.
        """

    def close(self) -> None:
        """Drop the work that has not started, if the device can, and return once nothing is running."""


@runtime_checkable
class InlineQueue(Queue, Protocol):
    """One that spares a tiny launch the way to another thread."""

    def run_if_idle(self, batch: Any) -> bool:
        """If all submitted batches have finished, run this one now. It does not count among them.

        It is one block of one of the backend's own kernels, on a few kilobytes. False, which is also the
        answer if it fails, makes the core submit it. Never called at the same time as `submit`.
        """


@runtime_checkable
class Scheduler(Protocol):
    """A device's own queues."""

    def prepare(self, launches: Sequence[Launch]) -> Any:
        """Make a batch that any of the device's queues can run, any number of times.

        The core keeps the batch and its memory alive while a queue may still run it.
        """

    def create_queue(self) -> Queue:
        """Make an empty queue."""


@runtime_checkable
class TimingScheduler(Scheduler, Protocol):
    """One that times its launches for a profile. Any other's are run one at a time, and timed by the host."""

    def prepare_timed(self, launches: Sequence[Launch], times: npt.NDArray[np.int64]) -> Any:
        """Make a batch that is run once, and that writes a row of `times` for each launch that finishes.

        The row is its start and its end, on the clock of `time.monotonic_ns`.
        """
