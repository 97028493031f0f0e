"""The bytes that commands use, and an index that finds the uses which conflict with a new one."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from opdock.plugin import Binding, ParameterKind, StepKind
from opdock.runtime.execution.commands import Command
from opdock.runtime.memory.leases import Lease, Region

T = TypeVar("T")


class Use(NamedTuple):
    """Bytes of one lease that a command is given."""

    lease_id: int
    start: int
    stop: int
    may_write: bool
    uses_all: bool
    """Whether the command uses every byte, as an operator or a copy does. A lone kernel may use only some."""

    def is_sure_to_meet(self, other: "Use") -> bool:
        """Return whether two uses of one lease must have some byte in common."""
        if self.uses_all and other.uses_all:
            return self.start < other.stop and other.start < self.stop
        whole, part = (self, other) if self.uses_all else (other, self)
        return whole.uses_all and whole.start <= part.start and part.stop <= whole.stop


def uses_of(
    commands: Iterable[Command], bindings: Sequence[Binding], *, only_reads: bool = False
) -> Iterator[tuple[Use, str]]:
    """Yield each use of memory by a launch or a transfer, with the command's name."""
    for command in commands:
        uses_all = command.is_transfer or bool(command.label and command.label.op_type)
        if uses_all or command.kind is StepKind.LAUNCH:
            for number, offset, nbytes, access, _ in command.buffers:
                if nbytes and not (only_reads and access is ParameterKind.OUT):
                    _, start, lease = bindings[number]
                    start += offset
                    yield (
                        Use(id(lease), start, start + nbytes, access is not ParameterKind.IN, uses_all),
                        command.name,
                    )


def first_write_read_by_next_run(
    commands: Sequence[Command], bindings: Sequence[Binding], leases: Collection[Lease]
) -> Command | None:
    """Return a command that writes bytes of these leases which the next run of the commands would read."""
    uses: defaultdict[Lease, list[tuple[Command, Region]]] = defaultdict(list)
    for command in commands if leases else ():
        # A command reads its inputs before it writes its outputs.
        for region in sorted(command.regions(bindings), key=lambda x: x.access is ParameterKind.OUT):
            if region.lease in leases:
                uses[region.lease].append((command, region))
    for ordered in uses.values():
        # The ends of the regions cut the lease into pieces, each of which is used whole or not at all.
        ends = sorted({end for _, region in ordered for end in (region.start, region.stop)})
        is_written, is_read_first = np.zeros((2, len(ends)), bool)
        for command, region in ordered:
            pieces = slice(bisect_left(ends, region.start), bisect_left(ends, region.stop))
            if region.access is not ParameterKind.OUT:
                is_read_first[pieces] |= ~is_written[pieces]
            if region.access is not ParameterKind.IN:
                if is_read_first[pieces].any():
                    return command
                is_written[pieces] = True
    return None


class UseIndex(Generic[T]):
    """A mapping from uses to values, in which a search looks only at the uses that lie nearby.

    Each use is kept in a grid whose cells are the smallest power of two that is longer than it, in the cell
    where it starts. So thousands of disjoint rows of one tensor are not compared with each other.
    """

    def __init__(self) -> None:
        self._grids: dict[int, dict[tuple[bool, int], dict[int, dict[Use, T]]]] = {}
        """By lease, then by whether the uses write and the log2 of the cells' size, then by cell."""

    def __setitem__(self, use: Use, value: T) -> None:
        cell_bits = (use.stop - use.start).bit_length()
        grid = self._grids.setdefault(use.lease_id, {}).setdefault((use.may_write, cell_bits), {})
        grid.setdefault(use.start >> cell_bits, {})[use] = value

    def items(self) -> Iterator[tuple[Use, T]]:
        for grids in self._grids.values():
            for grid in grids.values():
                for cell in grid.values():
                    yield from cell.items()

    def conflicts(self, use: Use) -> Iterator[T]:
        """Yield the value of each use that is sure to meet this one, where either of the two may write."""
        for (may_write, cell_bits), grid in self._grids.get(use.lease_id, {}).items():
            if not (may_write or use.may_write):
                continue
            # A use that starts in the cell before may reach into the first one.
            nearby = range((use.start >> cell_bits) - 1, (use.stop >> cell_bits) + 1)
            for number in nearby if len(nearby) < len(grid) else grid:
                for other, value in grid.get(number, {}).items():
                    if use.is_sure_to_meet(other):
                        yield value
