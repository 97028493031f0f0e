"""What the checker knows of one allocation: which bytes hold a value, and who has used them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from opdock.plugin import CheckError, ParameterKind, Site, Span
from opdock_cpu_ref.findings import Kind, Side, at, race_of
from opdock_cpu_ref.order import Clock, Lane, Moment, world
from opdock_cpu_ref.runs import Pieces, RunMap, Runs, one_run


class Claimant(Protocol):
    """A queued step that was given some bytes of an allocation."""

    @property
    def moment(self) -> Moment: ...


class HostView(Protocol):
    """An array through which the host shares some bytes of an allocation."""

    def accept(self, written: Span | None = None) -> None: ...

    def scan(self, span: Span | None = None) -> None: ...


class Footprint(NamedTuple):
    """The accesses of one kind that one step made to one allocation."""

    moment: Moment
    title: str
    kind: Kind
    side_at: Callable[[int], Side]
    """By byte."""


class _Trail:
    """For each byte, the last step of one lane that was given it, and the last that really used it."""

    def __init__(self) -> None:
        self.last = 0
        self.claims: dict[bool, RunMap[Claimant]] = {}  # by whether they may write
        self.footprints: dict[Kind, RunMap[Footprint]] = {}


class Shadow:
    def __init__(self, nbytes: int, site: Site) -> None:
        self.nbytes = nbytes
        self.site = site
        self.undefined: RunMap[str] = RunMap()
        """For each byte that holds no value, why."""
        self.undefined.paint(one_run(0, nbytes), f"nothing has written it since its allocation at {at(site)}")
        self.exports: frozenset[HostView] = frozenset()
        self.being_written: list[Span] = []
        """By steps that are running."""
        self._last_writer = ""
        self._trails: dict[Lane, _Trail] = {}

    @property
    def is_settled(self) -> bool:
        return all(trail.last <= lane.settled for lane, trail in self._trails.items())

    # What is queued

    def claim(self, turn: Claimant, span: Span) -> None:
        claims = self._trail(turn.moment).claims
        claims.setdefault(may_write(span), RunMap()).paint(runs_of(span), turn)

    def rivals(self, span: Span, other_than: Lane | None = None) -> Iterator[Claimant]:
        """Of each lane, the last turns that were given some of these bytes, where either side may write."""
        for lane, trail in self._trails.items():
            for writes, claims in trail.claims.items() if lane is not other_than else ():
                if writes or may_write(span):
                    yield from (turn for _, _, turn in claims.under(runs_of(span)))

    # What has happened

    def require_order(self, pieces: Pieces, ours: Footprint, clock: Clock) -> None:
        doubtful = [
            footprints
            for lane, trail in self._trails.items()
            if lane is not ours.moment.lane and not Moment(lane, trail.last).is_before(clock)
            for kind, footprints in trail.footprints.items()
            if kind.conflicts_with(ours.kind)
        ]
        for runs in pieces() if doubtful else ():
            for footprints in doubtful:
                for start, _, theirs in footprints.under(runs):
                    if not theirs.moment.is_before(clock):
                        raise _race(theirs, ours, start)

    def record(self, pieces: Pieces, footprint: Footprint) -> None:
        footprints = self._trail(footprint.moment).footprints.setdefault(footprint.kind, RunMap())
        for runs in pieces():
            footprints.paint(runs, footprint)
            if runs and footprint.kind is Kind.WRITE:
                self.undefined.paint(runs, None)
                self._last_writer = footprint.title

    def first_undefined(self, runs: Runs) -> tuple[int, str] | None:
        """That byte, and how it came to be so."""
        for start, _, reason in self.undefined.under(runs):
            return start, reason + (
                f"\n  other bytes were last written by {self._last_writer}" if self._last_writer else ""
            )
        return None

    def _trail(self, moment: Moment) -> _Trail:
        if moment.lane not in self._trails or self._trails[moment.lane].last <= moment.lane.settled:
            self._trails = {lane: trail for lane, trail in self._trails.items() if trail.last > lane.settled}
        trail = self._trails.get(moment.lane) or self._trails.setdefault(moment.lane, _Trail())
        trail.last = max(trail.last, moment.number)
        return trail


def runs_of(span: Span) -> Runs:
    return one_run(span.offset, span.nbytes)


def may_write(span: Span) -> bool:
    return span.access is not ParameterKind.IN


Gaps = list[tuple[int, int, str]]


def gaps_of(span: Span) -> Gaps:
    """Its undefined bytes, counted from its start."""
    gaps = span.record.undefined.under(runs_of(span))
    return [(start - span.offset, stop - span.offset, reason) for start, stop, reason in gaps]


def pass_on(gaps: Gaps, target: Span) -> None:
    """A copy of undefined bytes is undefined, unless the host may fill them unseen."""
    for start, stop, reason in () if target.record.exports else gaps:
        target.record.undefined.paint((target.offset + start, target.offset + stop), reason)


def _race(earlier: Footprint, later: Footprint, byte: int) -> CheckError:
    lanes = earlier.moment.lane, later.moment.lane
    step = (
        "synchronize before the host writes to exported memory"
        if world.host in lanes
        else "record an event after the first, and make the second wait for it"
    )
    ours = later.title if lanes[1] is world.host else f"on {lanes[1].name}, this one"
    theirs = earlier.title if lanes[0] is world.host else f"on {lanes[0].name}, {earlier.title},"
    return CheckError(
        f"{race_of(earlier.kind, later.kind)} between {lanes[0].name} and {lanes[1].name}, "
        f"which nothing orders; {step}\n"
        f"  {theirs} {earlier.side_at(byte)}\n  {ours} {later.side_at(byte)}"
    )
