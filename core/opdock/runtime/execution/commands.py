"""Work that is checked and packed once, and can then be queued any number of times."""

import copy
import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from opdock.plugin import (
    CheckError,
    Launch,
    LaunchConfig,
    ObservedStep,
    ParameterKind,
    Site,
    Span,
    StepKind,
    Turn,
)
from opdock.runtime.memory.pool import Allocation, Damage, Lease, spoilage
from opdock.runtime.scheduling.tasks import Task
from opdock.runtime.support.failures import Failure, OnlyCaptured

if TYPE_CHECKING:
    from opdock.runtime.streams.events import Notify

COPY, MEMSET = COPIES = "a copy", "a memset"
"""Names of steps."""


class Region(NamedTuple):
    """Bytes of an allocation that a step uses. The lease keeps them from being reused."""

    allocation: Allocation
    lease: Lease
    start: int
    stop: int
    access: ParameterKind
    itemsize: int

    @property
    def span(self) -> Span:
        return Span(self.lease.record, self.start, self.stop - self.start, self.access, self.itemsize)

    def overlaps(self, other: "Region") -> bool:
        return self.allocation is other.allocation and max(self.start, other.start) < min(
            self.stop, other.stop
        )


class Label(NamedTuple):
    """What a profile says of a launch."""

    op_type: str | None
    kernel: str
    tiling_key: int | None = None
    node: str | None = None
    block_dim: int | None = None
    """None for a host kernel."""
    config: LaunchConfig | None = None


class Step(NamedTuple):
    """A launch for the backend's queue, or a function for a thread of the core's."""

    name: str
    action: Launch | Callable[[Task], None]
    regions: tuple[Region, ...] = ()
    fallback: str | None = None
    """The op type, if this runs a formula in place of a kernel."""
    captured_at: Site | None = None
    may_stall: bool = False
    """Whether it may wait for something that the user has yet to do."""
    on_skip: Callable[[Failure, Turn | None], None] | None = None
    binary: object = None
    """What must stay loaded while it may run."""
    kind: StepKind = StepKind.OTHER
    branch: tuple[int, ...] = ()
    discards: tuple[Region, ...] = ()
    completes: tuple[Region, ...] = ()
    label: Label | None = None
    awaits: "Task | Notify | None" = None
    """For a wait, its notify, or the last task before its event."""
    signals: "Notify | None" = None

    def observed(self) -> ObservedStep:
        spans, discards, completes = (
            [region.span for region in each] for each in (self.regions, self.discards, self.completes)
        )
        return ObservedStep(
            self.name, self.kind, spans, self.captured_at, self.branch, self.may_stall, discards, completes
        )


class Segment:
    """Consecutive steps of one kind. `batch` is None for those that run on the host."""

    __slots__ = ("batch", "steps")

    def __init__(self, steps: tuple[Step, ...], batch: Any = None) -> None:
        self.steps = steps
        self.batch = batch

    def uses(self, region: Region) -> bool:
        """Whether the host must wait for these steps before it accesses the region."""
        return any(
            region.overlaps(used) and (used.access, region.access) != (ParameterKind.IN, ParameterKind.IN)
            for step in reversed(self.steps)
            for used in step.regions
        )

    def failing_with(self, error: Exception) -> "Segment":
        def fail(task: Task) -> None:
            raise error

        return Segment(tuple(step._replace(action=fail) for step in self.steps))

    def skip_from(self, first_step: int, failure: Failure, turn: Turn | None) -> None:
        for step in self.steps[first_step:]:
            if step.on_skip:
                step.on_skip(failure, turn)
            for region in step.regions:
                if region.access is not ParameterKind.IN:
                    region.allocation.mark_damaged(region.start, region.stop, failure)


class Work:
    """Steps in order, prepared for one device. Make it with `Context.work`."""

    __slots__ = (
        "_allocations",
        "fallbacks",
        "is_brief",
        "lone_batch",
        "needs_host",
        "segments",
        "sound_at",
        "steps",
    )

    def __init__(self, steps: Iterable[Step], prepare: Callable[[list[Launch]], Any]) -> None:
        self.steps = tuple(steps)
        self.segments: list[Segment] = []
        self.needs_host = False
        for is_launch, group in itertools.groupby(self.steps, lambda step: isinstance(step.action, Launch)):
            run = tuple(group)
            launches = [step.action for step in run if isinstance(step.action, Launch)]
            self.segments.append(Segment(run, prepare(launches) if is_launch else None))
            self.needs_host |= not is_launch
        self.fallbacks = [step.fallback for step in self.steps if step.fallback]
        self.lone_batch = self.segments[0] if len(self.segments) == 1 and not self.needs_host else None
        self.is_brief = False
        self.sound_at: object = None
        self._allocations = {region.allocation: step.name for step in self.steps for region in step.regions}

    def check(self) -> bool:
        """Refuse freed memory. Return whether any of the memory is damaged."""
        damaged, mark = False, spoilage.mark
        for allocation in self._allocations:
            if allocation.lease is None:
                raise CheckError(
                    f"{self._allocations[allocation]} uses a tensor that was freed; "
                    "free a tensor only after the last run of the plans and graphs that hold it"
                )
            if allocation.damage:
                damaged = True
        self.sound_at = None if damaged else mark
        return damaged

    def damage_after(self, *, may_follow_a_graph: bool = False) -> dict[Allocation, tuple[Damage, ...]]:
        """Return the damage that is left once this work has run. Raise if it would read damaged bytes.

        With `may_follow_a_graph`, it may read outputs that are only captured, whose graph can run first.
        """
        trial = {allocation: copy.copy(allocation) for allocation in self._allocations}
        for step in self.steps:
            for allocation, _, start, stop, access, _ in step.regions:
                failure = None if access is ParameterKind.OUT else trial[allocation].failure_in(start, stop)
                if failure and not (may_follow_a_graph and isinstance(failure, OnlyCaptured)):
                    raise failure.report_damage()
            for allocation, _, start, stop, access, _ in step.regions:
                if access is ParameterKind.OUT:
                    trial[allocation].mark_written(start, stop)
        return {allocation: repaired.damage for allocation, repaired in trial.items()}
