"""Happens-before, by vector clocks. All host threads count as one, since their own locks cannot be seen."""

import os
import threading
from typing import NamedTuple


class Lane:
    """A sequence of steps: a stream, one branch of its graphs, or the host."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.issued = 0
        self.settled = 0
        """So many of its steps come before all that has yet to run."""
        self.clock: Clock = {}
        self.host_clock: Clock = {}
        """The last of the host's that is part of `clock`."""

    def next_moment(self) -> "Moment":
        self.issued += 1
        return Moment(self, self.issued)


Clock = dict[Lane, int]
"""How many steps of each lane come earlier. It is never changed, so it can be shared."""


class Moment(NamedTuple):
    lane: Lane
    number: int

    def is_before(self, clock: Clock) -> bool:
        return self.number <= max(self.lane.settled, clock.get(self.lane, 0))


def joined(*clocks: Clock) -> Clock:
    result: Clock = {}
    for clock in clocks:
        for lane, number in clock.items():
            if number > result.get(lane, lane.settled):
                result[lane] = number
    return result


class World:
    """What the devices of a process share, since notifies and copies reach from one to another."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        """Guards all that the checker knows, but for the insides of a running launch."""
        self.changed = threading.Condition(self.lock)  # never entered itself: Ctrl-C could leave it held
        self.host = Lane("the host")
        self.unfinished = 0
        self.running_user_code = 0
        self.running_kernels = 0

    def host_follows(self, *clocks: Clock) -> None:
        self.host.clock = joined(self.host.clock, *clocks)
        if not self.unfinished:  # which keeps the clocks small, however many streams there have been
            for lane, number in self.host.clock.items():
                lane.settled = number
            self.host.clock = {}


world = World()
os.register_at_fork(after_in_child=world.reset)
