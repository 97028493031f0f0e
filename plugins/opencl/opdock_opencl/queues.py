"""Run a stream's batches on a command queue, and follow their events.

A kernel cannot stop its queue, so each queue has a fault record in device memory. The first block that fails
fills it in, and every later block sees that and does nothing. Each batch ends with a read of the record. A
thread waits for those reads in turn, and counts the batches that have finished.

A wait for another queue is a barrier on a user event. The same thread sets that event once it gets so far,
and the other queue has too.
"""

import queue
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from opdock import plugin
from opdock_opencl.commands import Command, Position

FAULT_RECORD = np.dtype(
    [
        ("is_set", "i4"),
        ("launch", "i4"),
        ("batch", "i8"),
        ("block", "i8"),
        ("failure", "i8"),
        ("shown", "i8", 4),
    ]
)
"""The layout of `od_fault` in the emitted code."""
NANOSECOND = 1e-9
CLOSE_POLL_SECONDS = 0.02
"""How often a wait for another queue looks whether its own has been closed."""


class Wait(NamedTuple):
    """The batch that waits until another queue has finished so many batches."""

    other: "Queue"
    batches: int


class _Submitted(NamedTuple):
    number: int
    commands: Sequence[Command]
    events: Sequence[cl.Event]
    gate: tuple[Wait, cl.UserEvent] | None
    """A wait, with the event that holds the later batches back."""
    record: np.ndarray[Any, Any]
    """The fault record after the batch, once `end` has happened."""
    end: cl.Event


class Queue:
    """The queue of one stream. `host_queue` is the command queue for what must wait for no stream."""

    def __init__(self, context: cl.Context, host_queue: cl.CommandQueue) -> None:
        self._context = context
        self._host_queue = host_queue
        self._queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        self._fault_record = cl.Buffer(context, flags, hostbuf=np.zeros(1, FAULT_RECORD))
        self._unfinished: queue.SimpleQueue[_Submitted | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._submitted = self._finished = 0
        self._fault: plugin.Fault | None = None
        self._is_closed = False
        self._sleepers: dict[threading.Lock, int] = {}
        """The lock that each waiting thread sleeps on, with the count that it waits for."""
        self._closed_gates: set[cl.UserEvent] = set()
        self._watcher = threading.Thread(target=self._watch, name="opdock-opencl", daemon=True)
        self._watcher.start()

    def submit(self, batch: Sequence[Command] | Wait) -> None:
        """Enqueue a batch, and a read of the fault record behind it."""
        commands, gate = (
            ((), (batch, cl.UserEvent(self._context))) if isinstance(batch, Wait) else (batch, None)
        )
        if gate:
            self._closed_gates.add(gate[1])
            cl.enqueue_barrier(self._queue, [gate[1]])
        events = [
            command.enqueue(Position(self._queue, self._fault_record, self._submitted, number))
            for number, command in enumerate(commands)
        ]
        record = np.zeros(1, FAULT_RECORD)
        end = cl.enqueue_copy(self._queue, record, self._fault_record, is_blocking=False)
        self._unfinished.put(_Submitted(self._submitted, commands, events, gate, record, end))
        self._submitted += 1
        self._queue.flush()

    def prepare_wait(self, other: "Queue", count: int) -> Wait:
        """Return the batch that waits for `count` batches of another queue."""
        return Wait(other, count)

    def wait(self, count: int, timeout: float) -> int | plugin.Fault:
        """Wait for `count` batches or for `timeout` seconds, and return how many finished, or the fault."""
        sleeper = threading.Lock()
        sleeper.acquire()
        with self._lock:
            if not timeout or self._is_settled(count):
                return self._fault or self._finished
            self._sleepers[sleeper] = count
        sleeper.acquire(timeout=timeout)
        with self._lock:
            self._sleepers.pop(sleeper, None)
            return self._fault or self._finished

    def close(self) -> None:
        """Have the blocks that have not started do nothing, and return once all have ended."""
        with self._lock:
            self._is_closed = True
        self._wake_sleepers()
        self._stop_kernels()
        self._unfinished.put(None)
        self._watcher.join()
        with suppress(cl.Error):  # the device may be lost
            for gate in [*self._closed_gates]:  # an interrupt has kept these from the watcher
                self._open(gate)
            self._queue.finish()

    def _stop_kernels(self) -> None:
        """Set the fault record, so that no further block does anything. On a lost device none does anyway."""
        with suppress(cl.Error):
            cl.enqueue_copy(self._host_queue, self._fault_record, np.ones(1, np.int32)).wait()

    def _open(self, gate: cl.UserEvent) -> None:
        self._closed_gates.remove(gate)
        gate.set_status(cl.command_execution_status.COMPLETE)

    def _is_settled(self, count: int) -> bool:
        """Return whether `count` batches have finished, or never will."""
        return self._finished >= count or self._fault is not None or self._is_closed

    def _wake_sleepers(self) -> None:
        with self._lock:
            for sleeper in [each for each, count in self._sleepers.items() if self._is_settled(count)]:
                del self._sleepers[sleeper]
                sleeper.release()

    def _watch(self) -> None:
        while submitted := self._unfinished.get():
            try:
                fault = self._outcome_of(submitted)
            except cl.Error as error:
                fault = plugin.Fault(submitted.number, 0, plugin.LaunchError(f"the driver reported {error}"))
            if fault and not self._fault:
                self._stop_kernels()
            with self._lock:
                if not (self._fault or self._is_closed):
                    self._fault, self._finished = fault, self._finished + (fault is None)
            del submitted  # it holds the batch's memory
            self._wake_sleepers()

    def _outcome_of(self, submitted: _Submitted) -> plugin.Fault | None:
        """Wait for a batch, and return its first failure, if any."""
        batch, commands, events, gate, (record,), end = submitted
        if gate:
            if not (has_come := self._await(gate[0])):
                self._stop_kernels()
            self._open(gate[1])
            if not has_come:
                return plugin.Fault(batch, 0, plugin.LaunchError("the work that it waited for has failed"))
        end.wait()
        has_failed = record["failure"] and record["batch"] == batch
        for number, ((_, config, entry), event) in enumerate(zip(commands, events, strict=True)):
            if has_failed and record["launch"] == number:
                error = entry.error(int(record["failure"]), int(record["block"]), record["shown"].tolist())
                return plugin.Fault(batch, number, error)
            if 0 < config.timeout < (event.profile.end - event.profile.start) * NANOSECOND:
                return plugin.Fault(batch, number, config.overrun())
        return None

    def _await(self, wait: Wait) -> bool:
        """Return whether another queue finishes its batches, before either queue fails or is closed."""
        other, count = wait
        while not (self._is_closed or self._fault or other._is_settled(count)):
            other.wait(count, CLOSE_POLL_SECONDS)
        return other._finished >= count
