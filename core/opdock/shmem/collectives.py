"""Collectives. The target is the same symmetric array on every PE of the team."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from opdock.shmem import checks
from opdock.shmem.checks import Array
from opdock.shmem.constants import OP, OP_SUM
from opdock.shmem.errors import BadArgumentError
from opdock.shmem.groups import Call, call
from opdock.shmem.job import current
from opdock.shmem.segments import HEAP
from opdock.shmem.teams import SYNC, Team, group_of

PIECE_BYTES = 2**18
"""Of a reduction at a time, so that its partial result stays in the cache."""
SHARE_GRAIN = 64
_BARRIER = call("barrier_all")
_REDUCTIONS: dict[OP, tuple[np.ufunc, str]] = {
    OP.AND: (np.bitwise_and, "biu"),
    OP.OR: (np.bitwise_or, "biu"),
    OP.XOR: (np.bitwise_xor, "biu"),
    OP.MAX: (np.maximum, "biuf"),
    OP.MIN: (np.minimum, "biuf"),
    OP.SUM: (np.add, "iufc"),
    OP.PROD: (np.multiply, "iufc"),
}


def barrier_all() -> None:
    """A quiet of the default context, and then a sync."""
    job = current.job
    job.delivery.quiet(0)
    job.world.meet(_BARRIER)


def sync_all() -> None:
    current.job.world.meet(SYNC)


def sync(team: Team | None = None) -> None:
    """Wait for the team's PEs. It completes no transfer."""
    group_of(team).meet(SYNC)


class _Collective:
    def __init__(self, target: Array, source: Array, team: Team | None) -> None:
        job = current.job
        self.transport, self.group = job.transport, group_of(team)
        self.offset = job.heap.offset_of("target", target)
        self.target = np.asarray(target).ravel("K")
        self.source = checks.local_array("source", source, target.dtype)
        self.size = len(self.group.members)
        checks.require_one_order(target, source)

    def call(self, name: str, count: int | None, *more: str) -> Call:
        elements = f"{self.target.dtype.name}{'' if count is None else [count]}"
        return call(", ".join([f"{name} of {elements} into byte {self.offset - HEAP:,}", *more]))

    @contextmanager
    def between_barriers(self, call: Call) -> Iterator[None]:
        self.group.meet(call)
        yield
        self.group.meet(call)

    def unshared_source(self, count: int) -> Array:
        """Other PEs write the target while this one reads its source."""
        source = self.source[:count]
        return source.copy() if np.may_share_memory(source, self.target) else source

    def in_turn(self) -> list[tuple[int, int]]:
        """Each member's number in the team and the world, from the next one on, so that PEs start apart."""
        members = list(enumerate(self.group.members))
        return members[self.group.me + 1 :] + members[: self.group.me + 1]

    def send_to_all(self, position: int, source: Array) -> None:
        for _, pe in self.in_turn():
            self.transport.put(pe, self.offset + position * source.itemsize, source, source.nbytes)


def broadcast(
    target: Array, source: Array, root: int, size: int | None = None, team: Team | None = None
) -> None:
    """The root's target is written too."""
    work = _Collective(target, source, team)
    root = checks.integer("root", root, 0, work.size - 1)
    count = checks.whole_count(size, target.size, source.size)
    with work.between_barriers(work.call("broadcast", count, f"from PE {root}")):
        if work.group.me == root:
            work.send_to_all(0, work.source[:count])


def collect(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    """The sources one after another. Their sizes may differ."""
    work = _Collective(target, source, team)
    ours = work.unshared_source(source.size if size is None else checks.count(size, target.size, source.size))
    counts = work.group.exchange(this := work.call("collect", None), ours.size)
    # Whether they fit in every target is agreed before any is written.
    work.group.meet(this)
    room = min(work.group.exchange(this, target.size))
    if sum(counts) <= room:
        work.send_to_all(sum(counts[: work.group.me]), ours)
    work.group.meet(this)
    _require_room(sum(counts), room)


def fcollect(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    """The sources, which are of one size, one after another."""
    work = _Collective(target, source, team)
    ours = work.unshared_source(source.size if size is None else checks.count(size, target.size, source.size))
    _require_room(ours.size * work.size, target.size)
    with work.between_barriers(work.call("fcollect", ours.size)):
        work.send_to_all(work.group.me * ours.size, ours)


def _require_room(count: int, room: int) -> None:
    if count > room:
        raise BadArgumentError(f"the PEs give {count} elements, but the target has {room}; make it larger")


def alltoall(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    """Part j of PE i's source becomes part i of PE j's target. `size` counts the elements of a part."""
    alltoalls(target, source, 1, 1, size, team)


def alltoalls(
    target: Array,
    source: Array,
    tst: int = 1,
    sst: int = 1,
    size: int | None = None,
    team: Team | None = None,
) -> None:
    """As `alltoall`, on every `tst`-th element of the target and every `sst`-th of the source."""
    work = _Collective(target, source, team)
    tst, sst = checks.integer("tst", tst, 1, 2**40), checks.integer("sst", sst, 1, 2**40)
    values = work.unshared_source(source.size)[::sst]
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
        for number, pe in work.in_turn() if count else ():
            part, start = values[number * count :][:count], work.offset + work.group.me * count * stride
            if tst == sst == 1:
                work.transport.put(pe, start, part, part.nbytes)
            else:
                work.transport.put_strided(pe, start, stride, part)


def reduce(
    target: Array, source: Array, op: OP | str = OP_SUM, size: int | None = None, team: Team | None = None
) -> None:
    """Each element is combined once, in the order of the PEs, so all of them get the same bits."""
    work, op = _Collective(target, source, team), checks.choice("op", op, OP)
    if target.dtype.kind not in _REDUCTIONS[op][1]:
        raise BadArgumentError(f"the arrays are {target.dtype}, which has no {op}; convert them")
    count = checks.whole_count(size, target.size, source.size)
    heap, itemsize = current.job.heap, target.itemsize
    start = heap.offset_of("source", source) if heap.find(source) else work.offset
    if abs(start - work.offset) < count * itemsize:  # the others cannot read it, or would read it changed
        work.target[:count], start = work.source[:count], work.offset
    # Shares begin on the target's cache lines, and the ends are reduced apart.
    grain = SHARE_GRAIN // math.gcd(SHARE_GRAIN, itemsize)
    head = min(-work.offset % SHARE_GRAIN // itemsize, count)
    grains, me = (count - head) // grain, work.group.me
    shares = [range(head + grains * me // work.size * grain, head + grains * (me + 1) // work.size * grain)]
    shares += [range(head), range(head + grains * grain, count)] if me == 0 else []
    with work.between_barriers(work.call(f"{op}_reduce", count, f"from byte {start - HEAP:,}")):
        for share in filter(None, shares):
            skipped = share.start * itemsize
            _reduce_share(work, op, work.offset + skipped, start + skipped, len(share))


def _reduce_share(work: _Collective, op: OP, target: int, source: int, count: int) -> None:
    transport, members, dtype = work.transport, work.group.members, work.target.dtype
    if transport.reduce(op.value, dtype, members, target, source, count):
        return
    totals, terms = np.empty((2, min(count, PIECE_BYTES // dtype.itemsize)), dtype)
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
    reduce(target, source, OP.AND, size, team)


def or_reduce(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    reduce(target, source, OP.OR, size, team)


def xor_reduce(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    reduce(target, source, OP.XOR, size, team)


def max_reduce(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    reduce(target, source, OP.MAX, size, team)


def min_reduce(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    reduce(target, source, OP.MIN, size, team)


def sum_reduce(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    reduce(target, source, OP.SUM, size, team)


def prod_reduce(target: Array, source: Array, size: int | None = None, team: Team | None = None) -> None:
    reduce(target, source, OP.PROD, size, team)
