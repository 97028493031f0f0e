"""Memory that the host shares through DLPack. Its writes are found by comparing; its reads leave no trace."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from opdock.plugin import CheckError, Span
from opdock_cpu_ref.findings import Kind, Side
from opdock_cpu_ref.order import world
from opdock_cpu_ref.runs import Runs, marked_runs
from opdock_cpu_ref.shadows import Footprint, Shadow, runs_of

PIECE = 8192

live_exports: set["Export"] = set()
_dropped: deque["Export"] = deque()


class Export:
    def __init__(self, span: Span, memory: np.ndarray[Any, Any], findings: list[CheckError]) -> None:
        self.shadow: Shadow = span.record
        self._span = span
        self.memory = memory
        self._known = memory.copy()
        self._findings = findings
        self.shadow.undefined.paint(runs_of(span), None)  # the host may fill it at any time
        self.shadow.exports |= {self}
        live_exports.add(self)

    def accept(self, written: Span | None = None) -> None:
        """Take these bytes, or all, as they are now: it was not the host that changed them unseen."""
        part = self._part(written) if written else slice(None)
        self._known[part] = self.memory[part]

    def scan(self) -> None:
        """Count what has changed as a write by the host, now. Call it before the host's order moves on."""
        if world.running_user_code:  # a callback may be writing, in its stream's order
            return
        now = self.memory.copy()
        changed = now != self._known
        for span in self.shadow.being_written:
            changed[self._part(span)] = False
        if not changed.any():
            return
        self._known[changed] = now[changed]
        start, itemsize = self._span.offset, self._span.itemsize

        def pieces() -> Iterator[Runs]:
            return (marked_runs(changed[i : i + PIECE], start + i) for i in range(0, changed.size, PIECE))

        moment = world.host.next_moment()
        footprint = Footprint(
            moment,
            "the host, through an exported array,",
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
        # This may run under any lock, so it takes none. The memory itself may soon be reused.
        self._export.memory = self._export.memory.copy()
        _dropped.append(self._export)


def scan_dropped() -> None:
    while _dropped:
        export = _dropped.popleft()
        if not export.shadow.is_settled:
            export.scan()
        export.shadow.exports -= {export}
        live_exports.discard(export)


def scan_exports() -> None:
    scan_dropped()
    for export in live_exports:
        if not export.shadow.is_settled:
            export.scan()
