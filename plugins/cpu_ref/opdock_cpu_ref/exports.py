"""Memory that the host shares through DLPack. Its writes are found by comparing; its reads leave no trace."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from opdock.plugin import CheckError, Site, Span
from opdock_cpu_ref.findings import Kind, Side, at
from opdock_cpu_ref.order import world
from opdock_cpu_ref.runs import Runs, marked_runs
from opdock_cpu_ref.shadows import Footprint, Shadow, runs_of

PIECE = 8192

_in_use: set["Export"] = set()
"""Those whose allocation has been given to work that the host has yet to wait for."""
_dropped: deque["Export"] = deque()


class Export:
    def __init__(
        self, span: Span, memory: np.ndarray[Any, Any], site: Site, findings: list[CheckError]
    ) -> None:
        self.shadow: Shadow = span.record
        self._span = span
        self._memory = memory
        self._known = memory.copy()
        self._title = f"the host, through the array that was exported at {at(site)},"
        self._findings = findings
        self.shadow.undefined.paint(runs_of(span), None)  # the host may fill it at any time
        self.shadow.exports |= {self}
        _in_use.add(self)

    def accept(self, written: Span | None = None) -> None:
        """Take these bytes, or all, as they are now: it was not the host that changed them unseen."""
        part = self._part(written or self._span)
        self._known[part] = self._memory[part]

    def scan(self, span: Span | None = None) -> None:
        """Count what has changed as a write by the host, now. Call it before the host's order moves on."""
        _in_use.add(self)
        if world.running_user_code:  # a callback may be writing, in its stream's order
            return
        part = self._part(span or self._span)
        now = self._memory[part].copy()
        changed = now != self._known[part]
        for written in map(self._part, self.shadow.being_written):
            changed[max(written.start - part.start, 0) : max(written.stop - part.start, 0)] = False
        if changed.any():
            self._known[part][changed] = now[changed]
            self._count_as_write(changed, self._span.offset + part.start)

    def _count_as_write(self, changed: np.ndarray[Any, Any], first: int) -> None:
        def pieces() -> Iterator[Runs]:
            return (marked_runs(changed[i : i + PIECE], first + i) for i in range(0, changed.size, PIECE))

        start, itemsize, moment = self._span.offset, self._span.itemsize, world.host.next_moment()
        footprint = Footprint(
            moment,
            self._title,
            Kind.WRITE,
            lambda byte: Side(Kind.WRITE, f"element {(byte - start) // itemsize}"),
        )
        try:
            self.shadow.require_order(pieces, footprint, world.host.clock)
        except CheckError as finding:
            self._findings.append(finding.with_traceback(None))
        self.shadow.record(pieces, footprint)
        world.host_follows({world.host: moment.number})

    def _part(self, span: Span) -> slice:
        start = span.offset - self._span.offset
        return slice(max(start, 0), max(start + span.nbytes, 0))


class Hold:
    """Lives as long as the host's array. What the host wrote last must still be found after that."""

    def __init__(self, export: Export) -> None:
        self._export = export

    def __del__(self) -> None:
        _dropped.append(self._export)
        # The collector may have come in the middle of the checker's own work.
        if not world.lock._is_owned():  # type: ignore[attr-defined]
            with world.lock:
                scan_dropped()


def scan_dropped() -> None:
    while _dropped:
        export = _dropped[0]  # taken off last, so that an interrupt leaves it for the next call
        if not export.shadow.is_settled:
            export.scan()
        export.shadow.exports -= {export}
        _in_use.discard(export)
        _dropped.popleft()


def scan_exports() -> None:
    scan_dropped()
    for export in list(_in_use):
        if export.shadow.is_settled:
            _in_use.remove(export)
        else:
            export.scan()


def accept_exports() -> None:
    for export in _in_use:
        export.accept()
