"""Delay transfers for as long as the rules allow, so that a missing quiet or fence gives stale data.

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
from opdock.shmem.waiting import Waiter, WaitReason

TICK_SECONDS = 0.0005
MAX_DELAY_SECONDS = 1.0
"""A blocking put, or one with a signal, lands after this long even if nothing asks for it."""
REACTION_SECONDS = 0.5
"""The time that a running PE gets to reach its next wait."""
MAX_HELD_PUTS, MAX_HELD_BYTES = 10_000, 2**28


class _Put(NamedTuple):
    """A put that is held back: the function that does it, the bytes that it writes, and its deadline."""

    land: Callable[[], None]
    written: tuple[range, ...]
    due: float
    collectives: int
    """The number of collective barriers that its PE had entered when the put was made."""


class _Batch(list[_Put]):
    """Puts with no fence between them, which may therefore land in any order."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # the sorted starts and stops of the bytes that are claimed

    def holds(self, written: range) -> bool:
        """Return whether one of the batch's blocking puts writes some of these bytes."""
        at = bisect_right(self._edges, written.start)
        return bool(at % 2) or (at < len(self._edges) and self._edges[at] < written.stop)

    def claim(self, written: range) -> None:
        at = bisect_right(self._edges, written.start)
        self._edges[at:at] = written.start, written.stop


Batches = deque[_Batch]
"""The puts to one PE in one context, with a fence after each batch but the last."""


class LateDelivery:
    """A `Delivery` that holds puts back, and hands them to the transport as late as it may."""

    def __init__(self, transport: Transport, waiter: Waiter) -> None:
        self._transport = transport
        self._waiter = waiter
        self._changed = threading.Condition()
        self._puts: defaultdict[int, dict[int, Batches]] = defaultdict(dict)  # by context and PE
        self._quiet_actions: defaultdict[int, list[Callable[[], None]]] = defaultdict(list)  # by context
        self._held_puts = self._held_bytes = 0
        self._overtakers: defaultdict[int, set[range]] = defaultdict(set)  # by PE: bytes written early
        self._settled: dict[int, tuple[int, bool]] = {}  # by PE: a serial, and whether it ran on regardless
        self._is_closed = False
        self._thread = threading.Thread(target=self._land_on_demand, name="opdock-shmem", daemon=True)
        self._thread.start()

    def put(self, pe: int, offset: int, source: Array, nbytes: int, ctx_id: int = 0) -> None:
        land = partial(self._transport.put, pe, offset, bytes_of(source, nbytes).copy(), nbytes)
        self._hold_back(ctx_id, pe, land, range(offset, offset + nbytes))

    def get(self, pe: int, offset: int, target: Array, nbytes: int) -> None:
        self._transport.get(pe, offset, target, nbytes)

    def put_strided(self, pe: int, offset: int, stride: int, source: Array, ctx_id: int = 0) -> None:
        land = partial(self._transport.put_strided, pe, offset, stride, source.copy())
        self._hold_back(
            ctx_id, pe, land, range(offset, offset + stride * (source.size - 1) + source.itemsize)
        )

    def get_strided(self, pe: int, offset: int, stride: int, target: Array) -> None:
        self._transport.get_strided(pe, offset, stride, target)

    def put_signal(
        self, pe: int, offset: int, source: Array, nbytes: int, signal: Signal, ctx_id: int = 0
    ) -> None:
        land = partial(
            self._transport.put_signal, pe, offset, bytes_of(source, nbytes).copy(), nbytes, signal
        )
        self._hold_back(ctx_id, pe, land, range(offset, offset + nbytes), signal)

    def start_put(
        self, pe: int, offset: int, source: Array, nbytes: int, signal: Signal | None, ctx_id: int
    ) -> None:
        def land() -> None:
            self._transport.start_put(pe, offset, source, nbytes, signal, ctx_id)
            self._transport.quiet(ctx_id)

        self._transport.prepare_channels()
        self._hold_back(ctx_id, pe, land, range(offset, offset + nbytes), signal, is_blocking=False)

    def start_get(self, pe: int, offset: int, target: Array, nbytes: int, ctx_id: int) -> None:
        self._transport.prepare_channels()
        self.at_quiet(ctx_id, partial(self._transport.start_get, pe, offset, target, nbytes, ctx_id))

    def at_quiet(self, ctx_id: int, action: Callable[[], None]) -> None:
        """Put off an action, such as filling a non-blocking result, until the context's next quiet."""
        with self._changed:
            self._quiet_actions[ctx_id].append(action)

    def atomic(
        self, pe: int, offset: int, op: int, nbytes: int, value: int, expected: int = 0, ctx_id: int = 0
    ) -> int:
        word = range(offset, offset + nbytes)
        if op == AtomicOp.FETCH and pe == self._transport.me:
            self._waiter.note_test(word)
        with self._changed:
            self.overtake(ctx_id, pe, word)
            return self._transport.atomic(pe, offset, op, nbytes, value, expected)

    def overtake(self, ctx_id: int, pe: int, written: range) -> None:
        """Prepare for a write that lands at once: land only the puts that must come before it."""
        with self._changed:
            if batches := self._puts[ctx_id].get(pe):
                if batches[-1].holds(written):
                    batches.append(_Batch())
                self._land(ctx_id, pe, len(batches) - 1)
                if pe in self._puts[ctx_id]:
                    self._overtakers[pe].add(written)

    def fence(self, ctx_id: int) -> None:
        with self._changed:
            for batches in self._puts[ctx_id].values():
                if batches[-1]:
                    batches.append(_Batch())

    def quiet(self, ctx_id: int) -> None:
        with self._changed:
            for action in self._quiet_actions.pop(ctx_id, ()):
                action()
            self._transport.quiet(ctx_id)
            if self._puts[ctx_id]:
                with self._waiter.announce(WaitReason("for its puts to land")):
                    for pe, batches in list(self._puts[ctx_id].items()):
                        if any(batch[0].collectives < self._waiter.collectives for batch in batches if batch):
                            # The target may take that collective for a sign that the data is there.
                            self._settled.pop(pe, None)
                            self._let_target_react(pe)
                        self._land(ctx_id, pe, len(batches), lets_target_react=True)
            del self._puts[ctx_id]

    @property
    def active_ctx_ids(self) -> list[int]:
        with self._changed:
            return [*self._puts, *self._quiet_actions]

    @property
    def is_busy(self) -> bool:
        with self._changed:
            return any(
                put.due < np.inf
                for _, _, batches in self._all_batches()
                for batch in batches
                for put in batch
            )

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _hold_back(
        self,
        ctx_id: int,
        pe: int,
        land: Callable[[], None],
        data: range,
        signal: Signal | None = None,
        is_blocking: bool = True,
    ) -> None:
        written = (data, range(signal.offset, signal.offset + 8)) if signal else (data,)
        with self._changed:
            if self._held_puts >= MAX_HELD_PUTS or self._held_bytes > MAX_HELD_BYTES:
                for each in self.active_ctx_ids:
                    self.quiet(each)
            batches = self._puts[ctx_id].setdefault(pe, deque([_Batch()]))
            if is_blocking:
                if any(map(batches[-1].holds, written)):
                    batches.append(_Batch())
                for claimed in written if signal and signal.op == AtomicOp.SWAP else [data]:
                    batches[-1].claim(claimed)
            is_due = is_blocking or signal
            due = time.monotonic() + MAX_DELAY_SECONDS if is_due else np.inf
            batches[-1].append(_Put(land, written, due, self._waiter.collectives))
            self._held_puts += 1
            self._held_bytes += len(data)
            if self._held_puts == 1:
                self._changed.notify()

    def _all_batches(self) -> list[tuple[int, int, Batches]]:
        return [
            (ctx_id, pe, batches) for ctx_id, by_pe in self._puts.items() for pe, batches in by_pe.items()
        ]

    def _land(self, ctx_id: int, pe: int, count: int, lets_target_react: bool = False) -> None:
        """Land the first `count` batches, each last put first."""
        batches = self._puts[ctx_id][pe]
        for _ in range(count):
            while batches[0]:
                if lets_target_react and self._overtakers[pe]:
                    self._let_target_react(pe)
                self._land_one(pe, batches[0], -1)
            batches.popleft()
        if not any(batches):
            del self._puts[ctx_id][pe]
            self._overtakers.pop(pe, None)

    def _land_one(self, pe: int, batch: _Batch, position: int) -> None:
        put = batch.pop(position)
        self._held_puts -= 1
        self._held_bytes -= len(put.written[0])
        put.land()
        if batch:
            self._overtakers[pe].update(put.written)

    def _let_target_react(self, pe: int) -> None:
        """Wait until the PE has seen what has landed, and is waiting again."""
        overtakers, first = self._overtakers.pop(pe, set()), self._waiter.status_of(pe)
        serial, ran_on = self._settled.get(pe, (-1, False))
        if pe == self._transport.me or (
            serial == first["serial"] and (ran_on or not _overlaps(_watched(first), overtakers))
        ):
            return
        deadline = time.monotonic() + REACTION_SECONDS
        while (status := self._waiter.status_of(pe))["state"] <= State.WAITING:
            first = first if status["serial"] == first["serial"] else status
            if (ran_on := time.monotonic() > deadline) or status["polls"] >= first["polls"] + 2:
                self._settled[pe] = int(status["serial"]), ran_on
                return
            self._waiter.status["polls"] += 1
            time.sleep(TICK_SECONDS)

    def _land_on_demand(self) -> None:
        """Land the puts that are due or waited for, on a thread of its own, until `close`."""
        with self._changed:
            while not self._is_closed:
                start = time.monotonic()
                for ctx_id, pe, batches in self._all_batches():
                    self._land_wanted(ctx_id, pe, batches, start)
                pause = max(TICK_SECONDS, 4 * (time.monotonic() - start))  # the program must get its turn
                self._changed.wait(pause if self._held_puts else None)

    def _land_wanted(self, ctx_id: int, pe: int, batches: Batches, now: float) -> None:
        watched = _watched(self._waiter.status_of(pe))
        for number, batch in enumerate(batches):
            wanted = [i for i, put in enumerate(batch) if put.due < now or _overlaps(watched, put.written)]
            if wanted:
                self._land(ctx_id, pe, number)
                for position in reversed(wanted):
                    self._land_one(pe, batch, position)
                self._land(ctx_id, pe, 0 if batch else 1)
                return


def _watched(status: np.void) -> list[range]:
    return [range(start, stop) for start, stop in status["watched"].tolist() if stop]


def _overlaps(watched: list[range], written: Iterable[range]) -> bool:
    return any(max(a.start, b.start) < min(a.stop, b.stop) for a in written for b in watched)
