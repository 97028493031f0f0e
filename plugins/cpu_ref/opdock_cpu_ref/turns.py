"""The steps of streams: when each happens, and the checks around it."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opdock.plugin import CheckError, ObservedStep, Site, Span, StepKind
from opdock_cpu_ref.exports import accept_exports, scan_dropped, scan_exports
from opdock_cpu_ref.findings import Kind, Side, at, uninitialised
from opdock_cpu_ref.order import Clock, Lane, joined, world
from opdock_cpu_ref.runs import Pieces, Runs
from opdock_cpu_ref.shadows import Footprint, Shadow, gaps_of, may_write, pass_on, runs_of

PATIENCE = 1.0
"""Seconds that a step waits for an earlier rival while no kernel is running."""
CHECK_SECONDS = 0.1

Use = tuple[Shadow, Pieces, Kind, Callable[[int], Side]]
_serials = itertools.count()


class _Current(threading.local):
    turn: "CheckedTurn | None" = None


current = _Current()


class CheckedStream:
    def __init__(self, name: str, stalls: dict["CheckedTurn", None]) -> None:
        self._stalls = stalls
        self._lanes: dict[tuple[int, ...], Lane] = {(): Lane(name)}

    def queued(self, site: Site, steps: Sequence[ObservedStep]) -> list["CheckedTurn"]:
        with world.lock:
            scan_dropped()
            if any(step.kind is StepKind.OTHER and not step.spans for step in steps):
                scan_exports()  # a signal hands on what the host has written so far
            turns: list[CheckedTurn] = []
            try:
                in_operator = False
                for step in steps:
                    _scan(step)
                    turn = CheckedTurn(self._lane(step.branch), step, site, self._stalls)
                    # Python handles a signal only at a call or a loop, so Ctrl-C cannot part these two lines.
                    world.unfinished += 1
                    turns += [turn]
                    turn.claim_spans()
                    in_operator = in_operator or bool(step.discards)
                    turn.is_in_operator = in_operator or bool(step.completes)
                    in_operator = in_operator and not step.completes
                # A graph ends only when all of its branches have, even if it fails.
                last_of_lanes = {turn.moment.lane: turn for turn in turns}.values()
                turns[-1].ends = [turn for turn in last_of_lanes if turn is not turns[-1]]
                turns[-1].home = self._lanes[()]
            except BaseException:
                for turn in turns:
                    turn.skip()
                raise
        return turns

    def _lane(self, branch: tuple[int, ...]) -> Lane:
        if branch not in self._lanes:
            self._lanes[branch] = Lane(f"branch {'.'.join(map(str, branch))} of a graph")
        return self._lanes[branch]


class CheckedTurn:
    """A step waits for the earlier ones that it might race with. So it is always the later that fails."""

    def __init__(self, lane: Lane, step: ObservedStep, site: Site, stalls: dict["CheckedTurn", None]) -> None:
        self.moment = lane.next_moment()
        self.clock: Clock = {}
        self.is_over = False
        self.is_in_operator = False
        self.ends: list[CheckedTurn] = []
        self.home = lane
        captured = f" and captured at {at(step.captured_at)}" if step.captured_at else ""
        self.title = f"{step.name}, launched at {at(site)}{captured}"
        self._step: ObservedStep | None = step
        self._serial = next(_serials)
        self._host_clock = world.host.clock
        self._has_begun = False
        self._is_awaited = True
        self._stalls = stalls
        self._rivals = {
            rival for span in step.spans for rival in span.record.rivals(span, lane) if not rival.is_over
        }

    def claim_spans(self) -> None:
        """Make it known to later steps, which wait for it if they might race with it."""
        assert self._step
        for span in self._step.spans:
            span.record.claim(self, span)
        if self._step.may_stall:
            self._stalls[self] = None

    @property
    def spans(self) -> Sequence[Span]:
        assert self._step
        return self._step.spans

    @property
    def until_now(self) -> Clock:
        """All that comes before it, and itself."""
        return {**self.clock, self.moment.lane: self.moment.number}

    # For the core

    def run(self, action: Callable[[], None], is_cancelled: Callable[[], bool]) -> None:
        with world.lock:
            if not (step := self._step):
                return
            self._begin()
            self._wait_for_rivals(is_cancelled)
            is_kernel = step.kind is StepKind.LAUNCH and not any(span.record.exports for span in step.spans)
            self._enter(step, is_kernel)
        current.turn = self
        try:
            if step.kind is not StepKind.LAUNCH:
                self._use_whole(step)
            if not is_cancelled():
                action()
            if not is_cancelled():
                self._require_complete(step.completes)
        finally:
            current.turn = None
            with world.lock:
                self._leave(step, is_kernel)
                self._finish()

    def skip(self) -> None:
        with world.lock:
            if not self._has_begun:
                self._begin()
                self._finish()

    def follow(self, earlier: Any) -> None:
        with world.lock:
            self.clock = self.moment.lane.clock = joined(self.clock, earlier.until_now)

    # For a launch

    def commit(self, uses: Iterable[Use]) -> None:
        """Check a step's accesses against those of other streams, and then add them."""
        with world.lock:
            made = [
                (shadow, pieces, Footprint(self.moment, self.title, kind, side_at))
                for shadow, pieces, kind, side_at in uses
            ]
            for shadow, pieces, footprint in made:
                shadow.require_order(pieces, footprint, self.clock)
            for shadow, pieces, footprint in made:
                shadow.record(pieces, footprint)

    def use_whole(self, named: Iterable[tuple[str, Span]], *, needs_values: bool = True) -> None:
        """For a step that reads or writes all of these spans."""
        uses: list[Use] = []
        for name, span in named:
            if needs_values and not may_write(span) and (gap := self.undefined(span.record, runs_of(span))):
                raise uninitialised(Kind.READ, _element(name, span, gap[0]), gap[1])
            kind = Kind.WRITE if may_write(span) else Kind.READ
            uses.append(
                (span.record, [runs_of(span)].copy, kind, _whole_side(name, span._replace(record=None), kind))
            )
        self.commit(uses)

    def undefined(self, shadow: Shadow, runs: Runs) -> tuple[int, str] | None:
        with world.lock:
            if not (gap := shadow.first_undefined(runs)):
                return None
            late = [
                rival
                for rival in self._rivals
                if not rival.is_over
                and any(span.record is shadow and may_write(span) for span in rival.spans)
            ]
            notes = [
                f"{rival.title}, may write it on {rival.moment.lane.name}, but nothing orders that first: "
                "a race"
                for rival in late
            ]
            return gap[0], "\n  ".join([gap[1], *notes])

    def _begin(self) -> None:
        self._has_begun = True
        lane = self.moment.lane
        if lane.host_clock is not self._host_clock:
            lane.clock, lane.host_clock = joined(lane.clock, self._host_clock), self._host_clock
        self.clock = lane.clock

    def _wait_for_rivals(self, is_cancelled: Callable[[], bool]) -> None:
        """But not for one that may itself be waiting for the host, or for this step."""
        idle = 0.0
        for rival in self._rivals:
            while not rival.is_over and rival._is_awaited and not is_cancelled():
                start = time.monotonic()
                if idle > PATIENCE or any(
                    stall._serial <= rival._serial for stall in itertools.islice(self._stalls, 1)
                ):
                    rival._is_awaited = False
                elif not world.changed.wait(CHECK_SECONDS) and not world.running_kernels:
                    idle += time.monotonic() - start

    def _enter(self, step: ObservedStep, is_kernel: bool) -> None:
        for span in step.discards:
            if not span.record.exports:
                reason = f"it is an output or the workspace of {self.title}, so its old contents do not count"
                span.record.undefined.paint(runs_of(span), reason)
        _scan(step)
        if step.kind is StepKind.USER_CODE:
            scan_exports()  # while changes are still surely the host's
        for span in filter(may_write, step.spans):
            span.record.being_written.append(span)
        world.running_kernels += is_kernel
        world.running_user_code += step.kind is StepKind.USER_CODE

    def _leave(self, step: ObservedStep, is_kernel: bool) -> None:
        world.running_kernels -= is_kernel
        world.running_user_code -= step.kind is StepKind.USER_CODE
        for span in filter(may_write, step.spans):
            span.record.being_written.remove(span)
            for export in span.record.exports:
                export.accept(span)
        if step.kind is StepKind.USER_CODE:
            accept_exports()

    def _use_whole(self, step: ObservedStep) -> None:
        if step.kind is StepKind.COPY:
            with world.lock:
                source, target = step.spans
                gaps = gaps_of(source)
                self.use_whole([("its source", source), ("its target", target)], needs_values=False)
                pass_on(gaps, target)
            return
        roles = (
            (f"{role} {number}", span)
            for role, writes in (("input", False), ("output", True))
            for number, span in enumerate(span for span in step.spans if may_write(span) == writes)
        )
        self.use_whole(roles, needs_values=step.kind is not StepKind.DUMP)

    def _require_complete(self, outputs: Sequence[Span]) -> None:
        with world.lock:
            for number, span in enumerate(outputs):
                if gaps := gaps_of(span):
                    missing = sum(stop - start for start, stop, _ in gaps) // span.itemsize
                    raise CheckError(
                        f"it left {missing:,} of the {span.nbytes // span.itemsize:,} elements of output "
                        f"{number} unwritten, "
                        f"from [{gaps[0][0] // span.itemsize}] on; its launches must write every one"
                    )

    def _finish(self) -> None:
        if self.ends:
            self.clock = joined(self.clock, *(turn.until_now for turn in self.ends))
            self.home.clock = joined(self.home.clock, self.until_now)
        # Shadows keep their last turns, which must not keep other allocations' shadows in turn.
        self._step, self._rivals, self.ends, self.is_over = None, set(), [], True
        self._stalls.pop(self, None)
        world.unfinished -= 1
        world.changed.notify_all()


def _scan(step: ObservedStep) -> None:
    for span in step.spans:
        for export in span.record.exports:
            export.scan(span)


def _element(name: str, span: Span, byte: int) -> str:
    return f"element {(byte - span.offset) // span.itemsize} of {name}"


def _whole_side(name: str, span: Span, kind: Kind) -> Callable[[int], Side]:
    return lambda byte: Side(kind, _element(name, span, byte))
