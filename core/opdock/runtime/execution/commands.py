"""The commands of an executable. They name their buffers by binding, and so hold no memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from opdock.plugin import (
    Binding,
    BufferArgument,
    Launch,
    LaunchConfig,
    ObservedStep,
    ParameterKind,
    Placeholder,
    Site,
    StepKind,
    UnboundLaunch,
)
from opdock.runtime.memory.leases import Region


class BufferRef(NamedTuple):
    """Bytes that a command uses, from `offset` bytes after the start of binding number `binding`."""

    binding: int
    offset: int
    nbytes: int
    access: ParameterKind
    itemsize: int

    def region(self, bindings: Sequence[Binding]) -> Region:
        _, start, lease = bindings[self.binding]
        start += self.offset
        return Region(lease, start, start + self.nbytes, self.access, self.itemsize)


def refs_to(regions: Sequence[Region]) -> tuple[BufferRef, ...]:
    """Return the buffers of a command that is submitted with one binding for each of these regions."""
    return tuple(BufferRef(i, 0, each.nbytes, each.access, each.itemsize) for i, each in enumerate(regions))


class Label(NamedTuple):
    """What a profile says of a launch."""

    op_type: str | None
    kernel: str
    tiling_key: int | None = None
    node: str | None = None


@dataclass(kw_only=True, eq=False, slots=True)
class Command:
    """What all commands have. A command is not changed once it is in an executable."""

    name: str
    buffers: tuple[BufferRef, ...] = ()
    kind: StepKind = StepKind.OTHER
    label: Label | None = None
    is_transfer: bool = False
    """Whether it is a copy or a fill that the user has asked for."""
    captured_at: Site | None = None
    branch: tuple[int, ...] = ()
    """In a graph, which stream it was captured on, as `ObservedStep.branch` gives it."""
    begins_operator: tuple[BufferRef, ...] = ()
    """The inputs, outputs and workspace of the operator that it begins, for an observer."""
    completes: tuple[BufferRef, ...] = ()
    """The outputs of the operator that it ends, for an observer."""
    may_stall: bool = False
    """Whether it may wait for something that the user has yet to do."""
    awaits: Any = None
    """For a wait, its notify's `Signal`, or the last `Task` before its event."""
    signals: Any = None
    """The `Signal` that it sets."""

    def regions(self, bindings: Sequence[Binding]) -> list[Region]:
        return [ref.region(bindings) for ref in self.buffers]

    def may_wait_for_the_host(self) -> bool:
        """Return whether it may stall, or is a user's callback or lone kernel, which can do anything."""
        is_lone_kernel = self.label is not None and self.label.op_type is None
        return self.may_stall or self.kind is StepKind.USER_CODE or is_lone_kernel

    def label_in(self, node: str | None) -> Label | None:
        """Return its label as a part of a model's node."""
        return self.label and self.label._replace(node=node)

    def relocated(self, places: Sequence[tuple[int, int]], scalars: bytes, **changes: Any) -> Self:
        """Return a copy for another table, where `places` gives each binding's new number and offset."""
        for field in ("buffers", "begins_operator", "completes"):
            if refs := getattr(self, field):
                changes[field] = tuple(
                    BufferRef(places[number][0], places[number][1] + offset, *rest)
                    for number, offset, *rest in refs
                )
        return replace(self, **changes)

    def observed(self, bindings: Sequence[Binding]) -> ObservedStep:
        operands = [ref.region(bindings) for ref in self.begins_operator]
        inputs = [region for region in operands if region.access is ParameterKind.IN]
        # An output that is also an input keeps its contents.
        discards = [
            x.span for x in operands if x.access is ParameterKind.OUT and not any(map(x.overlaps, inputs))
        ]
        spans, completes = (
            [ref.region(bindings).span for ref in refs] for refs in (self.buffers, self.completes)
        )
        return ObservedStep(
            self.name, self.kind, spans, self.captured_at, self.branch, self.may_stall, discards, completes
        )


@dataclass(kw_only=True, eq=False, slots=True)
class HostCall(Command):
    """A function that a stream's thread calls with the running `Task`, and a `Region` for each buffer."""

    action: Callable[..., Any]
    fallback: str | None = None
    """The op type, if this runs a formula in place of a kernel."""
    stands_for: "KernelLaunch | None" = None
    """The launch that it makes, if that is what it does."""


@dataclass(kw_only=True, eq=False, slots=True)
class KernelLaunch(Command):
    """A launch of one of the backend's functions: a kernel, or the backend's own copy or fill."""

    function: Any
    block_dim: int
    arguments: bytes
    parameter_bytes: int
    slots: tuple[int, ...]
    """The byte of the arguments at which each buffer's address belongs."""
    config: LaunchConfig
    """The config as the user gave it, and as a profile shows it."""
    filled_config: LaunchConfig
    """The config with its defaults filled in, as the backend gets it."""
    placeholders: tuple[Placeholder, ...] = ()
    scalar_positions: tuple[int, ...] = ()
    binary: object = None
    """What must stay loaded while it may run."""
    has_steady_time: bool = False
    """Whether it is one of the backend's own kernels, which end by themselves, mostly in a steady time."""
    kind: StepKind = StepKind.LAUNCH

    def unbound(self) -> UnboundLaunch:
        pairs = zip(self.slots, self.buffers, strict=False)
        buffers = tuple([BufferArgument(slot, *ref[:4]) for slot, ref in pairs])
        launch = Launch(
            self.function, self.block_dim, self.arguments, buffers, self.placeholders, self.filled_config
        )
        return UnboundLaunch(launch, self.parameter_bytes, self.scalar_positions)

    def relocated(self, places: Sequence[tuple[int, int]], scalars: bytes, **changes: Any) -> Self:
        if self.scalar_positions:  # a graph's scalars are fixed
            fixed = self.unbound().bound([(None, 0, None)] * len(places), scalars)
            changes |= {"arguments": fixed.arguments, "scalar_positions": ()}
        return Command.relocated(self, places, scalars, **changes)
