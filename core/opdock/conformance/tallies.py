"""Batches for a backend's queues, made without the core's streams, which would hide a queue's faults."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import numpy as np

from opdock import ops
from opdock.conformance.chains import add_into
from opdock.conformance.trials import NotProvidedError, Trial
from opdock.kernels import Block, InOut, kernel
from opdock.plugin import CheckError, Fault, Launch
from opdock.runtime.driver.schedulers import CheckedQueue
from opdock.runtime.execution.executable import BoundExecutable
from opdock.runtime.streams.stream import Stream
from opdock.runtime.tensors.tensor import Tensor

LARGE = 2**18
"""Elements of an Add that is slow enough to be watched."""
BUSY_SECONDS = 0.05
"""Work of this length is still running when the host makes its next call."""
BLOCKED_SECONDS = 0.5
"""A call that takes this long has waited for the work, and not merely for a core."""
WAIT_SECONDS = 0.05
MOST_TURNS = 2**34
MOST_LAUNCHES = 2**12


@kernel
def dawdle(block: Block, counter: InOut, turns: int) -> None:
    for _ in range(turns):
        counter.atomic_add(0, 1)


def queue_sum(trial: Trial, stream: Stream, y: Tensor, x: Tensor) -> None:
    """Queue `y += x`, as one block of a kernel, or for a backend that takes none, as its Add."""
    if trial.compiles_kernels:
        trial.dev.launch(add_into, y, x, stream=stream)
    else:
        ops.add(y, x, out=y, stream=stream)


class Tally:
    """A number on the device, and work that adds to it one by one, so that its progress can be watched.

    The work is one launch of a kernel, or for a backend that takes none, a launch of its Add for each 1.
    """

    def __init__(self, trial: Trial, size: int = 1) -> None:
        self._trial = trial
        if not (scheduler := trial.dev._context.scheduler):
            raise NotProvidedError("it has no opdock_scheduler")
        self.scheduler = scheduler
        self._graphs: list[object] = []  # they keep the launches' memory and binaries alive
        self.least_amount = 2048 if trial.compiles_kernels else 8
        """The amount with which growing work starts."""
        if trial.compiles_kernels:
            self.counter = trial.dev.tensor([0])
        else:
            self.counter = trial.dev.tensor(np.zeros(size, np.float32))

    @property
    def value(self) -> int:
        """The number now. The core knows nothing of the batches, so it does not wait for them."""
        return int(self.counter[:1].numpy()[0])

    def recorded(self, queue_work: Callable[[Stream], object]) -> BoundExecutable:
        """Return the commands that `queue_work` makes, with their bindings, and do not run them."""
        stream = self._trial.dev.stream()
        with stream.capture() as graph:
            queue_work(stream)
        self._graphs.append(graph)
        assert graph._bound
        if not graph._bound.executable.is_one_batch:
            raise NotProvidedError("it has neither @od.kernel nor a float32 Add")
        return graph._bound

    def captured(self, queue_work: Callable[[Stream], object]) -> list[Launch]:
        """Return the launches that `queue_work` makes, without running them."""
        bound = self.recorded(queue_work)
        return [launch.bound(bound.bindings, b"") for launch in bound.executable.unbound_launches()]

    def launches(self, amount: int) -> list[Launch]:
        """Return launches that add `amount` in all."""
        dev, counter = self._trial.dev, self.counter
        if self._trial.compiles_kernels:
            return self.captured(lambda stream: dev.launch(dawdle, counter, amount, stream=stream))
        ones = dev.tensor(np.ones(counter.size, np.float32))
        return amount * self.captured(lambda stream: ops.add(counter, ones, out=counter, stream=stream))

    def batch(self, amount: int) -> object:
        """Return a batch that adds `amount`."""
        return self.scheduler.prepare(self.launches(amount))

    def growing_amounts(self, seconds: float) -> Iterator[int]:
        """Yield ever more work, until the caller has twice in a row spent `seconds` on it."""
        amount, most = self.least_amount, MOST_TURNS if self._trial.compiles_kernels else MOST_LAUNCHES
        long_rounds = 0
        while long_rounds < 2 and amount <= most:
            start = time.monotonic()
            yield amount
            if time.monotonic() - start >= seconds:
                long_rounds += 1
            else:
                long_rounds, amount = 0, 2 * amount

    @contextmanager
    def queue(self) -> Iterator["DrivenQueue"]:
        """Give a new queue of the backend's, and close it at the end of the block."""
        if not self._graphs:
            with suppress(NotProvidedError):
                self.launches(1)  # a backend may count on the core loading a binary before any queue
        with closing(DrivenQueue(self.scheduler.create_queue())) as queue:
            yield queue


class DrivenQueue:
    """A backend's queue, called as the core would call it."""

    def __init__(self, queue: CheckedQueue) -> None:
        self._queue = queue
        self._batches: list[object] = []
        self.is_closed = False
        self.wait = queue.wait
        self.run_if_idle = queue.run_if_idle
        self.run_if_brief = queue.run_if_brief

    @property
    def submitted(self) -> int:
        """The number of batches that the queue has been given."""
        return self._queue.submitted

    def prepare_wait(self, other: "DrivenQueue", count: int) -> object:
        """Return a batch that waits for another queue's, or raise `NotProvidedError`."""
        if (batch := self._queue.prepare_wait(other._queue, count)) is None:
            raise NotProvidedError("it has no prepare_wait")
        return batch

    def submit(self, batch: object) -> None:
        self._batches.append(batch)
        self._queue.submitted += 1
        self._queue.submit(batch)

    def outcome(self, count: int) -> int | Fault:
        """Wait until `count` batches have finished, one has failed, or the queue is closed."""
        while True:
            progress = self.wait(count, WAIT_SECONDS)
            if isinstance(progress, Fault) or progress >= count or self.is_closed:
                return progress

    def finish(self, count: int) -> int:
        """Wait for `count` batches that must not fail, and return how many have finished."""
        if isinstance(progress := self.outcome(count), Fault):
            raise CheckError(f"batch {progress.batch} failed: {progress.error}")
        return progress

    def finish_all(self) -> int:
        """Wait for every submitted batch, as `finish` does."""
        return self.finish(self.submitted)

    def close(self) -> None:
        if not self.is_closed:
            try:
                self._queue.close()
            finally:
                self.is_closed = True
