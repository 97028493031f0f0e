"""One device's observer."""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opdock.plugin import CheckError, Site, Span
from opdock_cpu_ref.exports import Export, Hold, scan_dropped, scan_exports
from opdock_cpu_ref.findings import Kind, at, uninitialised
from opdock_cpu_ref.order import world
from opdock_cpu_ref.shadows import Shadow, gaps_of, pass_on, runs_of
from opdock_cpu_ref.turns import CheckedStream, CheckedTurn

LEAKS_SHOWN = 20


class Checker:
    def __init__(self, reports_leaks: bool) -> None:
        self._shadows: weakref.WeakSet[Shadow] | None = weakref.WeakSet() if reports_leaks else None
        self._stalls: dict[CheckedTurn, None] = {}  # in the order queued
        self._findings: list[CheckError] = []  # of the host's, for its next wait

    def stream(self, name: str) -> CheckedStream:
        return CheckedStream(name, self._stalls)

    def allocated(self, nbytes: int, site: Site) -> Shadow:
        shadow = Shadow(nbytes, site)
        if self._shadows is not None:
            with world.lock:
                self._shadows.add(shadow)
        return shadow

    def host_waited(self, turns: Sequence[Any]) -> None:
        with world.lock:
            scan_exports()
            world.host_follows(*(turn.until_now for turn in turns))

    def report(self) -> None:
        with world.lock:
            findings, self._findings[:] = self._findings[:], []
        if findings:
            raise findings[0]

    def host_read(self, source: Span, site: Site) -> None:
        with world.lock:
            self._follow_users(source)
            self.report()
            if gap := source.record.first_undefined(runs_of(source)):
                element = f"element {(gap[0] - source.offset) // source.itemsize} of a tensor, by the host"
                raise uninitialised(Kind.READ, element, f"{gap[1]}\n  read at {at(site)}")

    def host_write(self, target: Span, source: Span | None, write: Callable[[], None]) -> None:
        shadow: Shadow = target.record
        has_begun = False
        try:
            with world.lock:
                self._follow_users(target, *filter(None, [source]))
                gaps = gaps_of(source) if source else []
                # Python handles a signal only at a call or a loop, so Ctrl-C cannot part these two lines.
                shadow.being_written += [target]
                has_begun = True
            write()
        finally:
            if has_begun:
                with world.lock:
                    shadow.being_written.remove(target)
                    for export in shadow.exports:
                        export.accept(target)
        with world.lock:
            shadow.undefined.paint(runs_of(target), None)
            pass_on(gaps, target)

    def exported(self, span: Span, memory: np.ndarray[Any, Any], site: Site) -> Hold:
        with world.lock:
            self._follow_users(span)
            return Hold(Export(span, memory, site, self._findings))

    def close(self) -> None:
        with world.lock:
            scan_dropped()
            leaks = [(at(shadow.site), shadow.nbytes) for shadow in self._shadows or ()]
        if leaks:
            warnings.warn(_leak_report(leaks), RuntimeWarning, stacklevel=1)

    def _follow_users(self, *spans: Span) -> None:
        """The core waits only for users that have yet to finish, but the order must not depend on that."""
        if users := {turn for span in spans for turn in span.record.rivals(span) if turn.is_over}:
            self.host_waited(list(users))


def _leak_report(leaks: Sequence[tuple[str, int]]) -> str:
    counts, sizes = Counter(site for site, _ in leaks), Counter[str]()
    for site, nbytes in leaks:
        sizes[site] += nbytes
    lines = [
        f"  {nbytes:,} bytes in {counts[site]}, allocated at {site}"
        for site, nbytes in sizes.most_common(LEAKS_SHOWN)
    ]
    return "\n".join(
        [
            f"{len(leaks)} allocation(s) of {sizes.total():,} bytes were never freed; "
            "free or drop them before the device closes",
            *lines,
        ]
    )
