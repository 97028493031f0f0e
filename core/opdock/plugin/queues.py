"""A device's own scheduler and queues, and the optional parts that make them faster."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import numpy.typing as npt

from opdock.plugin.launches import Binding, Launch, UnboundLaunch

QUEUE_DEPTH = 2048
"""The most unfinished batches that a queue is ever given."""

Binder = Callable[[list[Binding], bytes], Any]
"""Makes a batch from a submission's binding table and its scalars."""


class Fault(NamedTuple):
    """Launch number `launch` of batch number `batch` failed. Both count from 0."""

    batch: int
    launch: int
    error: Exception


@runtime_checkable
class Queue(Protocol):
    """Runs batches one after another, in the order given."""

    def submit(self, batch: Any) -> None:
        """Add a batch without waiting for it. Never called from two threads at once."""

    def wait(self, count: int, timeout: float) -> int | Fault:
        """Wait until `count` batches have finished, or `timeout` seconds have passed.

        Return how many have finished, or the fault if one failed. After a fault a queue runs nothing
        more, if the device can stop; the core counts all later work as lost. A timeout of 0 only asks.
        Called from any thread, also during and after `close`, and must release the GIL while it waits.
        """

    def close(self) -> None:
        """Drop the work that has not started, if the device can, and return once nothing is running."""


@runtime_checkable
class InlineQueue(Queue, Protocol):
    """A queue that spares a tiny launch the way to another thread."""

    def run_if_idle(self, batch: Any) -> bool:
        """If all submitted batches have finished, run this one now. It does not count among them.

        It is one block of one of the backend's own kernels, on a few kilobytes. False, which is also the
        answer if it fails, makes the core submit it. Never called at the same time as `submit`.
        """


@runtime_checkable
class WaitingQueue(Queue, Protocol):
    """A queue that can wait for another by itself, so that an event needs no thread of the core's."""

    def prepare_wait(self, other: Any, count: int) -> Any:
        """Make a batch for this queue that finishes once the queue `other` has finished `count` batches.

        Those have all been submitted. The batch must fail if `other` fails or is closed before that, and
        must not hold up this queue's `close`. None leaves the wait to the core.
        """


@runtime_checkable
class Scheduler(Protocol):
    """A device's own queues."""

    def prepare(self, launches: Sequence[Launch]) -> Any:
        """Make a batch that any of the device's queues can run, any number of times.

        The core keeps the batch and its memory alive while a queue may still run it.
        """

    def create_queue(self) -> Queue:
        """Make an empty queue."""


@runtime_checkable
class TimingScheduler(Scheduler, Protocol):
    """A scheduler that times launches for a profile. Without this, the host times them one by one."""

    def prepare_timed(self, launches: Sequence[Launch], times: npt.NDArray[np.int64]) -> Any:
        """Make a batch that is run once, and that writes a row of `times` for each launch that finishes.

        The row is its start and its end, on the clock of `time.monotonic_ns`.
        """


@runtime_checkable
class BindingScheduler(Scheduler, Protocol):
    """A scheduler that prepares launches once, and gives them other memory for each submission."""

    def prepare_unbound(self, launches: Sequence[UnboundLaunch]) -> Binder | None:
        """Return a function that makes the batch which `prepare` would make of the bound launches.

        Any thread may call the function, also while its earlier batches are queued. The core keeps it alive
        for as long as they are. None makes the core bind these launches, and call `prepare` each time.
        """


@runtime_checkable
class TransferScheduler(Scheduler, Protocol):
    """A scheduler whose queues copy and fill, so that neither needs a thread of the core's.

    Each method gives a function handle, or None to leave this transfer to the core. The core launches the
    handle like any other, on at least one byte. Its blocks may share the work as they like.
    """

    def copy_function(self) -> Any:
        """Return the handle of a kernel `(source: In, target: Out)` on bytes that do not overlap."""

    def fill_function(self) -> Any:
        """Return the handle of a kernel `(target: Out, byte: int)` that sets every byte."""
