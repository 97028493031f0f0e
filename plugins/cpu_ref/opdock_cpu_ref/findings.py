"""The words of a finding."""

import dis
import enum
import itertools
import linecache
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from opdock.plugin import CheckError, Site


class Kind(enum.Enum):
    """Of an access. Its value is its verb."""

    READ = "reads"
    WRITE = "writes"
    ATOMIC = "atomically updates"

    def conflicts_with(self, other: "Kind") -> bool:
        return self is not other or self is Kind.WRITE


class Place(NamedTuple):
    """An instruction of a kernel."""

    code: CodeType
    offset: int

    def __str__(self) -> str:
        """The file and the line, and then that line with the expression marked."""
        line, end_line, start, stop = next(itertools.islice(self.code.co_positions(), self.offset // 2, None))
        line = line or self.code.co_firstlineno
        source = linecache.getline(self.code.co_filename, line).rstrip()
        shown = f"{self.code.co_filename}:{line}"
        if not source:
            return shown
        indent = len(source) - len(source.lstrip())
        shown += f"\n      {source[indent:]}"
        if start is None or stop is None:
            return shown
        # Columns count bytes.
        start, stop = (
            len(source.encode()[:n].decode(errors="ignore"))
            for n in (start, stop if end_line == line else None)
        )
        return f"{shown}\n      {' ' * (start - indent)}{'^' * (stop - start)}"


@lru_cache(maxsize=1024)
def next_instruction(place: Place) -> dis.Instruction:
    """What becomes of the result of the call at this place."""
    return next(each for each in dis.get_instructions(place.code) if each.offset > place.offset)


class Side(NamedTuple):
    """One of the two accesses of a race."""

    kind: Kind
    element: str
    block: int | None = None
    place: Place | None = None

    def __str__(self) -> str:
        action = f"{self.kind.value} {self.element}"
        return f"{action}\n{located(self.block, [self.place])}" if self.place else action


def located(block: int | None, places: Sequence[Place]) -> str:
    """The innermost place first."""
    first, *callers = places
    return f"  in block {block}, at {first}" + "".join(f"\n  called from {place}" for place in callers)


def at(site: Site) -> str:
    return f"{site[0]}:{site[1]}"


def race_of(first: Kind, second: Kind) -> str:
    return "read-write race" if Kind.READ in (first, second) else "write-write race"


def race_between_blocks(earlier: Side, kind: Kind, element: str, block: int) -> CheckError:
    step = (
        "give each element to one block, or use atomic_add for every access"
        if Kind.READ not in (earlier.kind, kind)
        else "blocks run in any order, so use atomic_add, another buffer or a later launch"
    )
    is_aliased = earlier.element.partition("[")[0] != element.partition("[")[0]
    alias = f", which is the same memory as {earlier.element}" if is_aliased else ""
    return CheckError(
        f"{race_of(earlier.kind, kind)} between blocks {earlier.block} and {block} on {element}{alias}; "
        f"{step}\n"
        f"  one block {earlier}\n  and another {kind.value} {element}"
    )


def race_between_iterations(earlier: Side, first: int, kind: Kind, element: str, second: int) -> CheckError:
    return CheckError(
        f"{race_of(earlier.kind, kind)} between iterations {first} and {second} of block.parallel "
        f"on {element}; they run in any order, so give each element to one iteration, use atomics, "
        "or use a second loop\n"
        f"  iteration {first} {earlier}\n  and iteration {second} {kind.value} {element}"
    )


def overwritten_input(write: Side, element: str) -> CheckError:
    return CheckError(
        f"read of {element}, which this launch has overwritten as {write.element}; the arguments overlap, "
        "so give the output a tensor of its own, or read each element before it is written\n"
        f"  the launch {write}\n  and then reads {element}"
    )


def stale_output(kind: Kind, atomic: str, element: str, value: object) -> CheckError:
    use = f"{atomic} to" if kind is Kind.ATOMIC else "read of"
    return CheckError(
        f"{use} {element}, which is declared od.Out and still holds {value} from before the launch; "
        "name it in the kernel's atomic_clean to start afresh, or declare it od.InOut to go on from there"
    )


def uninitialised(kind: Kind, element: str, history: str, atomic: str = "") -> CheckError:
    if kind is Kind.ATOMIC:
        return CheckError(
            f"{atomic} to uninitialised {element}; "
            f"an accumulator must start from a value, so name it in the kernel's atomic_clean\n  {history}"
        )
    return CheckError(f"read of uninitialised {element}; write it first\n  {history}")
