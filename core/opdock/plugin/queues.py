"""A device's own scheduler and queues, and the optional parts that make them faster.

A backend needs only `Scheduler` and `Queue`. It gains an optional part by having that protocol's methods, and
need not derive from anything. A batch is whatever object the backend makes to stand for a list of launches.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import numpy.typing as npt

from opdock.plugin.launches import Binding, Launch, UnboundLaunch

QUEUE_DEPTH = 2048
"""The most unfinished batches that a queue is ever given."""

Binder = Callable[[list[Binding], bytes], Any]
"""A function that makes a batch from a submission's binding table and the bytes of its scalars."""


class Fault(NamedTuple):
    """Launch number `launch` of batch number `batch` failed. Both count from 0."""

    batch: int
    launch: int
    error: Exception


@runtime_checkable
class Queue(Protocol):
    """A queue runs the batches of one stream one after another, in the order given."""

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
    """A queue that can run a tiny launch on the caller's thread, which is faster than handing it over."""

    def run_if_idle(self, batch: Any) -> bool:
        """If all submitted batches have finished, run this one now and return True. It is not counted.

        The core offers every operator call that is one block of one of the backend's own kernels, on at most
        16 KiB. The batch is from `prepare` or from a binder. False, which is also the answer if it fails,
        makes the core submit it. This is never called at the same time as `submit`.
        """


@runtime_checkable
class BriefWorkQueue(Queue, Protocol):
    """A queue that can run brief work of any number of launches and blocks from the caller's thread."""

    def run_if_brief(self, batch: Any) -> bool:
        """Run a batch now and return True, if it will end soon and all submitted ones have finished.

        It is not counted. The core offers batches that hold only the backend's own kernels, so one takes
        about as long as it did before. After False, the core submits the batch next. If it fails here, give
        False too, and once it is submitted, report its fault without running it again. This is never called
        at the same time as `submit`.
        """


@runtime_checkable
class WaitingQueue(Queue, Protocol):
    """A queue that can wait for another by itself, so that an event needs no thread of the core's."""

    def prepare_wait(self, other: Any, count: int) -> Any:
        """Make a batch for this queue that finishes once the queue `other` has finished `count` batches.

        The batch is submitted once. If `other` fails or is closed short of the count, the batch must fail,
        with a `Fault` for its launch 0. What `other` does after reaching the count makes no difference. This
        queue's `close` must not wait for `other`: it drops the wait, and all that is behind it.

        Args:
            other: A queue of the same device, perhaps this one. It may have failed or been closed already,
                and the core may drop it at any time, so the batch must hold what it needs of it.
            count: A number from 1 to that of the batches which `other` has been given.

        Returns:
            The batch, or None to leave this wait to a thread of the core's.
        """


@runtime_checkable
class Scheduler(Protocol):
    """A scheduler makes a device's queues, and the batches that they run."""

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
        """Do once the part of `prepare` that depends on neither memory nor run-time scalars.

        Returns:
            A binder: a function `(bindings, scalars)` that gives a batch like the one that `prepare` would
            make of `[each.bound(bindings, scalars) for each in launches]`. Several threads may call it at
            once, and a call must leave its earlier batches intact, since they may be queued or run again.
            The core keeps the binder and the bindings alive while a queue may run one of those batches.
            None makes the core bind these launches itself, and call `prepare` for each submission.
        """


@runtime_checkable
class ResizingScheduler(Scheduler, Protocol):
    """A scheduler that resizes prepared launches and joins them, as a model does at each new size."""

    def prepare_resizable(self, launch: UnboundLaunch) -> Binder | None:
        """Prepare a launch whose memory, arguments and number of blocks are all given anew each time.

        Returns:
            A binder as from `prepare_unbound`, or None to have the core prepare each size by itself. In
            place of scalars it takes packed arguments as long as the launch's, and then a word for
            `block_dim` and `total_blocks`. Their slots are unfilled, and each is followed by a new count.
        """

    def join(self, batches: Sequence[Any]) -> Any:
        """Make one batch that has the launches of all of these, in order.

        The result must keep what it needs of them, since the core drops them. A `Fault` in it counts its
        launches from the start of the first.

        Args:
            batches: One or more batches from `prepare`, a binder or `join`, which must be left intact.
        """


@runtime_checkable
class TransferScheduler(Scheduler, Protocol):
    """A scheduler whose queues copy and fill, so that neither needs a thread of the core's.

    Each method gives a function handle, or None to leave this transfer to the core. The core asks for each
    transfer, and launches the handle like any other: alone or among the launches of a batch, with any number
    of blocks, which may share the work as they like. A buffer is at least one byte at any offset, and its
    count of elements is its count of bytes.
    """

    def copy_function(self) -> Any:
        """Return the handle of a kernel `(source: In, target: Out)` that copies the source's bytes.

        The two are of one length and do not overlap, but may be parts of the same memory.
        """

    def fill_function(self) -> Any:
        """Return the handle of a kernel `(target: Out, byte: int)` that sets every byte to `byte`."""
