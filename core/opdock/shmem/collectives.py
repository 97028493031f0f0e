"""Run collective operations, whose target is the same symmetric array on every PE of the team."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from opdock.shmem import checks
from opdock.shmem.checks import Array
from opdock.shmem.constants import OP, OP_SUM
from opdock.shmem.errors import BadArgumentError
from opdock.shmem.groups import CollectiveCall, collective_call
from opdock.shmem.job import current
from opdock.shmem.segments import HEAP
from opdock.shmem.teams import SYNC, Team, group_of

REDUCE_CHUNK_BYTES = 2**18
"""A reduction takes this many bytes at a time, so that its partial result stays in the cache."""
CACHE_LINE_BYTES = 64
_BARRIER = collective_call("barrier_all")
_REDUCTIONS: dict[OP, tuple[np.ufunc, str]] = {
    OP.AND: (np.bitwise_and, "biu"),
    OP.OR: (np.bitwise_or, "biu"),
    OP.XOR: (np.bitwise_xor, "biu"),
    OP.MAX: (np.maximum, "biuf"),
    OP.MIN: (np.minimum, "biuf"),
    OP.SUM: (np.add, "iufc"),
    OP.PROD: (np.multiply, "iufc"),
}
"""The function of each reduction, and the kinds of dtype that it takes."""


def barrier_all() -> None:
    """Complete the default context's transfers, and then wait for all PEs.

    Raises:
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    job = current.job
    job.delivery.quiet(0)
    job.world.barrier(_BARRIER)


def sync_all() -> None:
    """Wait for all PEs. This completes no transfer.

    Raises:
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    current.job.world.barrier(SYNC)


def sync(team: Team | None = None) -> None:
    """Wait for a team's PEs. This completes no transfer.

    Args:
        team: The team, or None for the world.

    Raises:
        ArgumentError: If the team is invalid.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    group_of(team).barrier(SYNC)


class _Collective:
    """The checked arguments of one collective call, and the steps that all collectives share."""

    def __init__(self, target: Array, source: Array, team: Team | None) -> None:
        job = current.job
        self.transport, self.group = job.transport, group_of(team)
        self.offset = job.heap.offset_of("target", target)
        self.target = np.asarray(target).ravel("K")
        self.source = checks.local_array("source", source, target.dtype)
        self.size = len(self.group.members)
        checks.require_one_order(target, source)

    def call(self, name: str, count: int | None, *more: str) -> CollectiveCall:
        elements = f"{self.target.dtype.name}{'' if count is None else [count]}"
        return collective_call(", ".join([f"{name} of {elements} into byte {self.offset - HEAP:,}", *more]))

    @contextmanager
    def between_barriers(self, call: CollectiveCall) -> Iterator[None]:
        self.group.barrier(call)
        yield
        self.group.barrier(call)

    def source_without_overlap(self, count: int) -> Array:
        """Return the source's first elements, copied if they overlap the target, which other PEs write."""
        source = self.source[:count]
        return source.copy() if np.may_share_memory(source, self.target) else source

    def staggered_members(self) -> list[tuple[int, int]]:
        """Return each member's number in the team and the world, from the next one on, to spread the load."""
        members = list(enumerate(self.group.members))
        return members[self.group.me + 1 :] + members[: self.group.me + 1]

    def send_to_all(self, position: int, source: Array) -> None:
        for _, pe in self.staggered_members():
            self.transport.put(pe, self.offset + position * source.itemsize, source, source.nbytes)


def broadcast(
    target: Array, source: Array, root: int, size: int | None = None, team: Team | None = None
) -> None:
    """Copy the root's source into the target of every PE of the team, the root's included.

    Args:
        target: The symmetric array for the result.
        source: This PE's data, of the same dtype.
        root: The number, in the team, of the PE that sends.
        size: How many elements. By default the whole source.
        team: The team, or None for the world.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    work = _Collective(target, source, team)
    root = checks.integer("root", root, 0, work.size - 1)
    count = checks.whole_count(size, target.size, source.size)
    with work.between_barriers(work.call("broadcast", count, f"from PE {root}")):
        if work.group.me == root:
            work.send_to_all(0, work.source[:count])


def collect(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    """Concatenate the PEs' sources, whose sizes may differ, in every target.

    Args:
        target: The symmetric array for the result.
        source: This PE's data, of the same dtype.
        size: How many elements this PE gives. By default the whole source.
        team: The team, or None for the world.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    work = _Collective(target, source, team)
    count = source.size if size is None else checks.count(size, target.size, source.size)
    ours = work.source_without_overlap(count)
    counts = work.group.exchange(this := work.call("collect", None), ours.size)
    # Whether they fit in every target is agreed before any is written.
    work.group.barrier(this)
    room = min(work.group.exchange(this, target.size))
    if sum(counts) <= room:
        work.send_to_all(sum(counts[: work.group.me]), ours)
    work.group.barrier(this)
    _require_room(sum(counts), room)


def fcollect(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    """Concatenate the PEs' sources, which have one size, in every target.

    Args:
        target: The symmetric array for the result.
        source: This PE's data, of the same dtype.
        size: How many elements each PE gives. By default the whole source.
        team: The team, or None for the world.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    work = _Collective(target, source, team)
    count = source.size if size is None else checks.count(size, target.size, source.size)
    ours = work.source_without_overlap(count)
    _require_room(ours.size * work.size, target.size)
    with work.between_barriers(work.call("fcollect", ours.size)):
        work.send_to_all(work.group.me * ours.size, ours)


def _require_room(count: int, room: int) -> None:
    if count > room:
        raise BadArgumentError(f"the PEs give {count} elements, but the target has {room}; make it larger")


def alltoall(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    """Exchange parts among the PEs: part j of PE i's source becomes part i of PE j's target.

    Args:
        target: The symmetric array for the result.
        source: This PE's data, of the same dtype.
        size: The elements in one part. By default the source is divided evenly.
        team: The team, or None for the world.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    alltoalls(target, source, 1, 1, size, team)


def alltoalls(
    target: Array,
    source: Array,
    tst: int = 1,
    sst: int = 1,
    size: int | None = None,
    team: Team | None = None,
) -> None:
    """Exchange parts as `alltoall` does, with strides.

    Args:
        target: The symmetric array for the result.
        source: This PE's data, of the same dtype.
        tst: The target's stride, in elements.
        sst: The source's stride, in elements.
        size: The elements in one part. By default the smaller side is divided evenly.
        team: The team, or None for the world.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    work = _Collective(target, source, team)
    tst, sst = checks.integer("tst", tst, 1, 2**40), checks.integer("sst", sst, 1, 2**40)
    values = work.source_without_overlap(source.size)[::sst]
    rooms = -(-target.size // tst), values.size
    if size is None and tst == sst == 1:
        checks.whole_count(size, *rooms)  # refuses a source that is longer than the target
    if size is None and min(rooms) % work.size:
        raise BadArgumentError(
            f"{min(rooms)} elements make no {work.size} equal parts; give the size of a part"
        )
    count = checks.count(size, *(room // work.size for room in rooms))
    stride = tst * target.itemsize
    with work.between_barriers(work.call("alltoall", count, f"with stride {tst}")):
        for number, pe in work.staggered_members() if count else ():
            part, start = values[number * count :][:count], work.offset + work.group.me * count * stride
            if tst == sst == 1:
                work.transport.put(pe, start, part, part.nbytes)
            else:
                work.transport.put_strided(pe, start, stride, part)


def reduce(
    target: Array, source: Array, op: OP | str = OP_SUM, size: int | None = None, team: Team | None = None
) -> None:
    """Combine the PEs' sources element by element, and write the result to every target.

    Each element is combined once, in the order of the PEs, so all of them get the same bits.

    Args:
        target: The symmetric array for the result.
        source: This PE's data, of the same dtype.
        op: An `OP`, or its name, such as "sum".
        size: How many elements. By default the whole source.
        team: The team, or None for the world.

    Raises:
        ArgumentError: If an argument is wrong, or the dtype lacks the operation.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    work, op = _Collective(target, source, team), checks.choice("op", op, OP)
    if target.dtype.kind not in _REDUCTIONS[op][1]:
        raise BadArgumentError(f"the arrays are {target.dtype}, which has no {op}; convert them")
    count = checks.whole_count(size, target.size, source.size)
    heap, itemsize = current.job.heap, target.itemsize
    start = heap.offset_of("source", source) if heap.find(source) else work.offset
    if abs(start - work.offset) < count * itemsize:  # the others cannot read it, or would read it changed
        work.target[:count], start = work.source[:count], work.offset
    # Shares begin on the target's cache lines, so that no two PEs write one line. PE 0 takes the ragged ends.
    per_line = CACHE_LINE_BYTES // math.gcd(CACHE_LINE_BYTES, itemsize)
    head = min(-work.offset % CACHE_LINE_BYTES // itemsize, count)
    lines, me = (count - head) // per_line, work.group.me
    first_line, stop_line = lines * me // work.size, lines * (me + 1) // work.size
    shares = [range(head + first_line * per_line, head + stop_line * per_line)]
    shares += [range(head), range(head + lines * per_line, count)] if me == 0 else []
    with work.between_barriers(work.call(f"{op}_reduce", count, f"from byte {start - HEAP:,}")):
        for share in filter(None, shares):
            skipped = share.start * itemsize
            _reduce_share(work, op, work.offset + skipped, start + skipped, len(share))


def _reduce_share(work: _Collective, op: OP, target: int, source: int, count: int) -> None:
    """Reduce this PE's share of the elements for the whole team. `target` and `source` are offsets."""
    transport, members, dtype = work.transport, work.group.members, work.target.dtype
    if transport.reduce(op.value, dtype, members, target, source, count):
        return
    totals, terms = np.empty((2, min(count, REDUCE_CHUNK_BYTES // dtype.itemsize)), dtype)
    for first in range(0, count, totals.size):
        total, term, skipped = totals[: count - first], terms[: count - first], first * dtype.itemsize
        transport.get(members[0], source + skipped, total, total.nbytes)
        for pe in members[1:]:
            transport.get(pe, source + skipped, term, term.nbytes)
            with np.errstate(all="ignore"):
                _REDUCTIONS[op][0](total, term, out=total)
        for pe in members:
            transport.put(pe, target + skipped, total, total.nbytes)


def and_reduce(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    """Reduce integers or bools with a bitwise and, as `reduce` does.

    Args:
        target: The symmetric array for the result.
        source: This PE's data, of the same dtype.
        size: How many elements. By default the whole source.
        team: The team, or None for the world.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    reduce(target, source, OP.AND, size, team)


def or_reduce(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    """Reduce integers or bools with a bitwise or, as `reduce` does.

    Args:
        target: The symmetric array for the result.
        source: This PE's data, of the same dtype.
        size: How many elements. By default the whole source.
        team: The team, or None for the world.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    reduce(target, source, OP.OR, size, team)


def xor_reduce(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    """Reduce integers or bools with a bitwise exclusive or, as `reduce` does.

    Args:
        target: The symmetric array for the result.
        source: This PE's data, of the same dtype.
        size: How many elements. By default the whole source.
        team: The team, or None for the world.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    reduce(target, source, OP.XOR, size, team)


def max_reduce(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    """Reduce real numbers or bools to their maximum, as `reduce` does.

    Args:
        target: The symmetric array for the result.
        source: This PE's data, of the same dtype.
        size: How many elements. By default the whole source.
        team: The team, or None for the world.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    reduce(target, source, OP.MAX, size, team)


def min_reduce(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    """Reduce real numbers or bools to their minimum, as `reduce` does.

    Args:
        target: The symmetric array for the result.
        source: This PE's data, of the same dtype.
        size: How many elements. By default the whole source.
        team: The team, or None for the world.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    reduce(target, source, OP.MIN, size, team)


def sum_reduce(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    """Reduce numbers to their sum, as `reduce` does.

    Args:
        target: The symmetric array for the result.
        source: This PE's data, of the same dtype.
        size: How many elements. By default the whole source.
        team: The team, or None for the world.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    reduce(target, source, OP.SUM, size, team)


def prod_reduce(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    """Reduce numbers to their product, as `reduce` does.

    Args:
        target: The symmetric array for the result.
        source: This PE's data, of the same dtype.
        size: How many elements. By default the whole source.
        team: The team, or None for the world.

    Raises:
        ArgumentError: If an argument is wrong.
        JobError: If the PEs' calls differ, or a PE has failed or left.
    """
    reduce(target, source, OP.PROD, size, team)
