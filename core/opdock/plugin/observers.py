"""What a backend that checks its users is told: allocations, the order of work, and the host's part."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from opdock.plugin.launches import ParameterKind

Site = tuple[str, int]
"""A file and a line of the user's program."""


class Span(NamedTuple):
    """Bytes of an allocation. `record` is what `Observer.allocated` returned for it."""

    record: Any
    offset: int
    nbytes: int
    access: ParameterKind
    itemsize: int


class StepKind(enum.Enum):
    LAUNCH = enum.auto()
    """It calls a function handle. Its first spans are those of `Launch.buffers`."""
    COPY = enum.auto()
    """From its first span to its second."""
    USER_CODE = enum.auto()
    """A callback or a host kernel. It uses all of its spans, and perhaps exported memory."""
    DUMP = enum.auto()
    """It looks at its spans, whatever they hold."""
    OTHER = enum.auto()
    """A wait, a signal, or a transfer or fallback that uses all of its spans."""


class ObservedStep(NamedTuple):
    name: str
    kind: StepKind
    spans: Sequence[Span]
    captured_at: Site | None
    branch: tuple[int, ...]
    """In a graph, which stream it was captured on. Empty for the first, and outside a graph."""
    may_stall: bool
    """Whether it may wait for something that the user has yet to do."""
    discards: Sequence[Span]
    """As an operator begins, its outputs and its workspace, whose old contents mean nothing."""
    completes: Sequence[Span]
    """As an operator ends, its outputs, all of which must be written by now."""


class Turn(Protocol):
    """One queued run of a step. Each is run or skipped, in its stream's order."""

    def run(self, action: Callable[[], None], is_cancelled: Callable[[], bool]) -> None:
        """Call `action`, on this thread. Raising fails the step."""

    def skip(self) -> None:
        """Also called for a turn that has failed, or that was cancelled as it ran."""

    def follow(self, earlier: "Turn") -> None:
        """While it runs: an event or a notify orders it after `earlier`, which has begun or is skipped."""


class ObservedStream(Protocol):
    def queued(self, site: Site, steps: Sequence[ObservedStep]) -> Sequence[Turn]:
        """One turn for each step. Called on the thread that queues them."""


@runtime_checkable
class Observer(Protocol):
    """A `CheckError` from `host_read` or `report` reaches the user's call."""

    def stream(self, name: str) -> ObservedStream:
        """A stream was made."""

    def allocated(self, nbytes: int, site: Site) -> Any:
        """A tensor got new or reused memory. The core drops the result when that memory is released."""

    def host_waited(self, turns: Sequence[Turn]) -> None:
        """The host has seen that these are over."""

    def host_read(self, source: Span, site: Site) -> None:
        """The host has waited for the span's queued writers, and is about to read it."""

    def host_write(self, target: Span, source: Span | None, write: Callable[[], None]) -> None:
        """The host has waited for the spans' queued users. Call `write`, which may copy from `source`."""

    def exported(self, span: Span, memory: np.ndarray[Any, Any], site: Site) -> object:
        """The host has waited for its queued users, and shares these bytes while the result lives."""

    def report(self) -> None:
        """At the end of a wait of the user's: raise any finding that no step could raise."""
