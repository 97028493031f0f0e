"""Delivery for a backend that checks its users: a transfer lands as late as the rules allow.

A put waits for a quiet, for something that a fence puts behind it, or until its target PE waits for its
bytes. Puts with no fence between land last first, and the target gets time to see each overtake the others.
It also gets time to read on after a collective that overtook a put.
Only blocking writes to the same bytes keep their order, since shmem4py's programs count on that.
"""

import threading
import time
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from opdock.plugin import AtomicOp
from opdock.shmem.checks import Array
from opdock.shmem.segments import State
from opdock.shmem.transports.base import Signal, Transport, bytes_of
from opdock.shmem.waiting import Need, Waiter

TICK_SECONDS = 0.0005
LATEST_SECONDS = 1.0
"""A blocking put, or one with a signal, must land some time even if nothing asks for it."""
PATIENCE = 0.5
"""Seconds that a running PE gets to reach its next wait."""
MOST_PUTS, MOST_BYTES = 10_000, 2**28


class _Put(NamedTuple):
    land: Callable[[], None]
    written: tuple[range, ...]
    due: float
    collectives: int
    """How many collectives its PE had entered when it was made."""


class _Group(list[_Put]):
    """Puts with no fence between."""

    def __init__(self) -> None:
        self._edges: list[int] = []

    def holds(self, written: range) -> bool:
        """Whether a blocking put of its writes some of these bytes."""
        at = bisect_right(self._edges, written.start)
        return bool(at % 2) or (at < len(self._edges) and self._edges[at] < written.stop)

    def claim(self, written: range) -> None:
        at = bisect_right(self._edges, written.start)
        self._edges[at:at] = written.start, written.stop


Groups = deque[_Group]
"""Those to one PE in one lane, with a fence after each group but the last."""


class LateDelivery:
    def __init__(self, transport: Transport, waiter: Waiter) -> None:
        self._transport = transport
        self._waiter = waiter
        self._changed = threading.Condition()
        self._puts: defaultdict[int, dict[int, Groups]] = defaultdict(dict)  # by lane and PE
        self._results: defaultdict[int, list[Callable[[], None]]] = defaultdict(list)  # by lane
        self._held_puts = self._held_bytes = 0
        self._overtakers: defaultdict[int, set[range]] = defaultdict(set)  # by PE
        self._settled: dict[int, tuple[int, bool]] = {}  # by PE: a serial, and whether it ran on regardless
        self._is_closed = False
        self._thread = threading.Thread(target=self._land_on_demand, name="opdock-shmem", daemon=True)
        self._thread.start()

    def put(self, pe: int, offset: int, source: Array, nbytes: int, lane: int = 0) -> None:
        land = partial(self._transport.put, pe, offset, bytes_of(source, nbytes).copy(), nbytes)
        self._hold(lane, pe, land, range(offset, offset + nbytes))

    def get(self, pe: int, offset: int, target: Array, nbytes: int) -> None:
        self._transport.get(pe, offset, target, nbytes)

    def put_strided(self, pe: int, offset: int, stride: int, source: Array, lane: int = 0) -> None:
        land = partial(self._transport.put_strided, pe, offset, stride, source.copy())
        self._hold(lane, pe, land, range(offset, offset + stride * (source.size - 1) + source.itemsize))

    def get_strided(self, pe: int, offset: int, stride: int, target: Array) -> None:
        self._transport.get_strided(pe, offset, stride, target)

    def put_signal(
        self, pe: int, offset: int, source: Array, nbytes: int, signal: Signal, lane: int = 0
    ) -> None:
        land = partial(
            self._transport.put_signal, pe, offset, bytes_of(source, nbytes).copy(), nbytes, signal
        )
        self._hold(lane, pe, land, range(offset, offset + nbytes), signal)

    def start_put(
        self, pe: int, offset: int, source: Array, nbytes: int, signal: Signal | None, lane: int
    ) -> None:
        def land() -> None:
            self._transport.start_put(pe, offset, source, nbytes, signal, lane)
            self._transport.quiet(lane)

        self._transport.prepare_channels()
        self._hold(lane, pe, land, range(offset, offset + nbytes), signal, is_blocking=False)

    def start_get(self, pe: int, offset: int, target: Array, nbytes: int, lane: int) -> None:
        self._transport.prepare_channels()
        self.at_quiet(lane, partial(self._transport.start_get, pe, offset, target, nbytes, lane))

    def at_quiet(self, lane: int, action: Callable[[], None]) -> None:
        with self._changed:
            self._results[lane].append(action)

    def atomic(
        self, pe: int, offset: int, op: int, nbytes: int, value: int, expected: int = 0, lane: int = 0
    ) -> int:
        word = range(offset, offset + nbytes)
        if op == AtomicOp.FETCH and pe == self._transport.me:
            self._waiter.tested(word)
        with self._changed:
            self.overtake(lane, pe, word)
            return self._transport.atomic(pe, offset, op, nbytes, value, expected)

    def overtake(self, lane: int, pe: int, written: range) -> None:
        """Something is about to land at once. Only what a fence has put before it lands first."""
        with self._changed:
            if groups := self._puts[lane].get(pe):
                if groups[-1].holds(written):
                    groups.append(_Group())
                self._land(lane, pe, len(groups) - 1)
                if pe in self._puts[lane]:
                    self._overtakers[pe].add(written)

    def fence(self, lane: int) -> None:
        with self._changed:
            for groups in self._puts[lane].values():
                if groups[-1]:
                    groups.append(_Group())

    def quiet(self, lane: int) -> None:
        with self._changed:
            for action in self._results.pop(lane, ()):
                action()
            self._transport.quiet(lane)
            if self._puts[lane]:
                with self._waiter.announced(Need("for its puts to land")):
                    for pe, groups in list(self._puts[lane].items()):
                        if any(group[0].collectives < self._waiter.collectives for group in groups if group):
                            # The target may take that collective for a sign that the data is there.
                            self._settled.pop(pe, None)
                            self._give_time(pe)
                        self._land(lane, pe, len(groups), gives_time=True)
            del self._puts[lane]

    @property
    def lanes_in_use(self) -> list[int]:
        with self._changed:
            return [*self._puts, *self._results]

    @property
    def is_busy(self) -> bool:
        with self._changed:
            return any(put.due < np.inf for _, _, groups in self._all() for group in groups for put in group)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _hold(
        self,
        lane: int,
        pe: int,
        land: Callable[[], None],
        data: range,
        signal: Signal | None = None,
        is_blocking: bool = True,
    ) -> None:
        written = (data, range(signal.offset, signal.offset + 8)) if signal else (data,)
        with self._changed:
            if self._held_puts >= MOST_PUTS or self._held_bytes > MOST_BYTES:
                for each in self.lanes_in_use:
                    self.quiet(each)
            groups = self._puts[lane].setdefault(pe, deque([_Group()]))
            if is_blocking:
                if any(map(groups[-1].holds, written)):
                    groups.append(_Group())
                for claimed in written if signal and signal.op == AtomicOp.SWAP else [data]:
                    groups[-1].claim(claimed)
            is_due = is_blocking or signal
            due = time.monotonic() + LATEST_SECONDS if is_due else np.inf
            groups[-1].append(_Put(land, written, due, self._waiter.collectives))
            self._held_puts += 1
            self._held_bytes += len(data)
            if self._held_puts == 1:
                self._changed.notify()

    def _all(self) -> list[tuple[int, int, Groups]]:
        return [(lane, pe, groups) for lane, by_pe in self._puts.items() for pe, groups in by_pe.items()]

    def _land(self, lane: int, pe: int, count: int, gives_time: bool = False) -> None:
        """The first `count` groups."""
        groups = self._puts[lane][pe]
        for _ in range(count):
            while groups[0]:
                if gives_time and self._overtakers[pe]:
                    self._give_time(pe)
                self._land_one(pe, groups[0], -1)
            groups.popleft()
        if not any(groups):
            del self._puts[lane][pe]
            self._overtakers.pop(pe, None)

    def _land_one(self, pe: int, group: _Group, position: int) -> None:
        put = group.pop(position)
        self._held_puts -= 1
        self._held_bytes -= len(put.written[0])
        put.land()
        if group:
            self._overtakers[pe].update(put.written)

    def _give_time(self, pe: int) -> None:
        """Wait until the PE has seen what has landed, and is held up again."""
        overtakers, first = self._overtakers.pop(pe, set()), self._waiter.status_of(pe)
        serial, ran_on = self._settled.get(pe, (-1, False))
        if pe == self._transport.me or (
            serial == first["serial"] and (ran_on or not _overlaps(_watched(first), overtakers))
        ):
            return
        deadline = time.monotonic() + PATIENCE
        while (status := self._waiter.status_of(pe))["state"] <= State.WAITING:
            first = first if status["serial"] == first["serial"] else status
            if (ran_on := time.monotonic() > deadline) or status["polls"] >= first["polls"] + 2:
                self._settled[pe] = int(status["serial"]), ran_on
                return
            self._waiter.status["polls"] += 1
            time.sleep(TICK_SECONDS)

    def _land_on_demand(self) -> None:
        with self._changed:
            while not self._is_closed:
                start = time.monotonic()
                for lane, pe, groups in self._all():
                    self._land_wanted(lane, pe, groups, start)
                pause = max(TICK_SECONDS, 4 * (time.monotonic() - start))  # the program must get its turn
                self._changed.wait(pause if self._held_puts else None)

    def _land_wanted(self, lane: int, pe: int, groups: Groups, now: float) -> None:
        watched = _watched(self._waiter.status_of(pe))
        for number, group in enumerate(groups):
            wanted = [i for i, put in enumerate(group) if put.due < now or _overlaps(watched, put.written)]
            if wanted:
                self._land(lane, pe, number)
                for position in reversed(wanted):
                    self._land_one(pe, group, position)
                self._land(lane, pe, 0 if group else 1)
                return


def _watched(status: np.void) -> list[range]:
    return [range(start, stop) for start, stop in status["watched"].tolist() if stop]


def _overlaps(watched: list[range], written: Iterable[range]) -> bool:
    return any(max(a.start, b.start) < min(a.stop, b.stop) for a in written for b in watched)
