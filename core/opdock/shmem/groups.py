"""Keep the members of each team, and run the barrier at which they check that they are in the same call."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opdock.plugin import Arrival, OutOfMemoryError, Status
from opdock.shmem import segments
from opdock.shmem.errors import JobError
from opdock.shmem.segments import MAX_TEAMS, decode_text, encode_text
from opdock.shmem.transports.base import Transport, fetch_array
from opdock.shmem.waiting import PES_SHOWN, Waiter, WaitReason

WORLD_SLOT, SHARED_SLOT = 0, 1
_TAKEN = np.dtype([("slots", "u1", MAX_TEAMS // 8), ("count", "i8")])


class CollectiveCall(NamedTuple):
    """A collective, with all of its arguments that the PEs must agree on."""

    text: str
    fingerprint: int


def collective_call(text: str) -> CollectiveCall:
    """Make the call that this text describes. PEs compare its checksum at a barrier."""
    return CollectiveCall(text, zlib.crc32(encode_text(text)))


_MISMATCH = collective_call("the report of a mismatch")


class Group:
    """The state behind a `Team` handle: its PEs, its slot in every segment, and its count of barriers."""

    def __init__(self, groups: "Groups", members: Sequence[int], slot: int, count: int = 0) -> None:
        self.members = members
        self.me = members.index(groups.transport.me)
        self.slot = slot
        self.count = count
        self.is_destroyed = False
        self.config = {"num_contexts": 0}
        self._transport, self._waiter = groups.transport, groups.waiter
        self._offset = segments.TEAMS + slot * segments.TEAM_BYTES
        self._words = self._transport.segment[self._offset :][: segments.TEAM_BYTES].view(np.int64)
        self._arrive, self.release = self._transport.barrier(members, slot)

    def barrier(self, call: CollectiveCall) -> None:
        """Wait for all members, and raise if their calls differ. A wait that raises can be repeated."""
        self._waiter.enter_collective()
        if arrival := self._arrive(self.count + 1, call.fingerprint):
            self._wait_for_members(call, arrival)
        else:
            self.count += 1

    def exchange(self, call: CollectiveCall, value: int) -> list[int]:
        """Return every member's value. The members must pass a barrier before the next exchange."""
        self._words[segments.EXCHANGE_WORD // 8] = value
        self.barrier(call)
        return [self._read_word(pe, segments.EXCHANGE_WORD) for pe in self.members]

    def _read_word(self, pe: int, at: int) -> int:
        return int(fetch_array(self._transport, pe, self._offset + at, "i8")[0])

    def _wait_for_members(self, call: CollectiveCall, arrival: int) -> None:
        count = self.count + 1

        def have_arrived() -> bool:
            nonlocal arrival
            arrival = self._arrive(count, call.fingerprint)
            return arrival != Arrival.WAITING

        def missing() -> list[int]:
            return [pe for pe in self.members if self._read_word(pe, 0) < count]

        if arrival == Arrival.WAITING:
            self._waiter.until(have_arrived, lambda: WaitReason(f"in {call.text}", awaited=missing))
        self.count = count
        if arrival == Arrival.MISMATCH:
            raise self._mismatch_error(call)

    def _mismatch_error(self, call: CollectiveCall) -> JobError:
        """Build the error that lists each member's call. All members do this, so they stay in step."""
        text = np.array([encode_text(call.text)], f"S{segments.TEXT_BYTES}")
        self._transport.put(self._transport.me, segments.CALL_TEXT, text, text.nbytes)
        self.barrier(_MISMATCH)
        callers = defaultdict(list)
        for pe in self.members:
            callers[decode_text(fetch_array(self._transport, pe, segments.CALL_TEXT, text.dtype)[0])].append(
                str(pe)
            )
        self.barrier(_MISMATCH)
        return JobError(
            "the PEs of a team must make the same collective calls, in the same order, but"
            + "".join(f"\n  PE {', '.join(pes[:PES_SHOWN])} called {text}" for text, pes in callers.items())
        )


class Groups:
    """The teams that this PE belongs to."""

    def __init__(self, transport: Transport, waiter: Waiter) -> None:
        self.transport, self.waiter = transport, waiter
        self.world = Group(self, range(transport.n_pes), WORLD_SLOT)
        self.shared = Group(self, transport.mapped, SHARED_SLOT)
        self._by_slot = {WORLD_SLOT: self.world, SHARED_SLOT: self.shared}
        self._highest_past_count = 0

    def split(
        self, parent: Group, call: CollectiveCall, parts: Sequence[Sequence[int]]
    ) -> list[Group | None]:
        """Return a new group for each part that has this PE, and None for the others.

        A part numbers its PEs as the parent does.
        """
        slots, count = self._agree_on_slots(parent, call, len(parts))
        for slot in slots:
            # So far ahead that a PE which is still leaving a barrier of the slot's last team ignores it.
            offset = segments.TEAMS + slot * segments.TEAM_BYTES
            self.transport.segment[offset:][:8].view(np.int64)[0] = count
        parent.barrier(call)
        made = [
            Group(self, [parent.members[pe] for pe in part], slot, count) if parent.me in part else None
            for part, slot in zip(parts, slots, strict=True)
        ]
        self._by_slot.update({group.slot: group for group in made if group})
        self._highest_past_count = max(self._highest_past_count, count)
        return made

    def destroy(self, group: Group) -> None:
        group.barrier(collective_call("Team.destroy"))
        group.is_destroyed = True
        group.release()
        del self._by_slot[group.slot]
        self._highest_past_count = max(self._highest_past_count, group.count)

    def _agree_on_slots(self, parent: Group, call: CollectiveCall, wanted: int) -> tuple[list[int], int]:
        """Return slots that are free on all of the parent's PEs, and the barrier count to start them at."""
        is_taken = np.zeros(MAX_TEAMS, np.bool_)
        is_taken[list(self._by_slot)] = True
        ours = np.array([(np.packbits(is_taken), self._highest_past_count)], _TAKEN)
        self.transport.put(self.transport.me, segments.TAKEN_TEAMS, ours, ours.nbytes)
        parent.barrier(call)
        theirs = np.concatenate(
            [fetch_array(self.transport, pe, segments.TAKEN_TEAMS, _TAKEN) for pe in parent.members]
        )
        free = np.flatnonzero(np.unpackbits(np.bitwise_or.reduce(theirs["slots"])) == 0)
        if free.size < wanted:
            parent.barrier(call)
            raise OutOfMemoryError(
                f"there are {MAX_TEAMS} teams already; destroy some", code=Status.SHMEM_OUT_OF_MEMORY
            )
        return free[:wanted].tolist(), int(theirs["count"].max()) + 2
