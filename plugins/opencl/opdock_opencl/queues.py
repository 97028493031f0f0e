"""Run a stream's batches on a command queue, and follow their events.

A kernel cannot stop its queue, so each queue has a fault record in device memory. The first block that fails
fills it in, and every later block sees that and does nothing. Each batch ends with a read of the record. A
thread waits for those reads in turn, and counts the batches that have finished.
"""

import queue
import threading
from collections.abc import Sequence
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


class Wait(NamedTuple):
    """The batch that waits until another queue has finished so many batches."""

    other: "Queue"
    batches: int


class _Gate:
    """A user event that holds a queue back, until the thread of another opens it."""

    def __init__(self, context: cl.Context, waiting: "Queue", batches: int) -> None:
        self.event = cl.UserEvent(context)
        self.batches = batches
        self.has_failed = False
        self._waiting = waiting
        self._is_open = False
        self._lock = threading.Lock()

    def open(self, has_failed: bool) -> None:
        with self._lock:
            if not self._is_open:
                self._is_open, self.has_failed = True, has_failed
                if has_failed:
                    self._waiting.stop_kernels()
                self.event.set_status(cl.command_execution_status.COMPLETE)


class _Submitted(NamedTuple):
    number: int
    commands: Sequence[Command]
    events: Sequence[cl.Event]
    gate: _Gate | None
    record: np.ndarray[Any, Any]
    """The fault record after the batch, once `end` has happened."""
    end: cl.Event


class Queue:
    """The queue of one stream. `transfers` is the command queue for what must wait for no stream."""

    def __init__(self, context: cl.Context, transfers: cl.CommandQueue) -> None:
        self._context = context
        self._transfers = transfers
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
        self._gates_to_open: list[_Gate] = []
        self._own_gates: set[_Gate] = set()
        self._watcher = threading.Thread(target=self._watch, name="opdock-opencl", daemon=True)
        self._watcher.start()

    def submit(self, batch: Sequence[Command] | Wait) -> None:
        """Enqueue a batch, and a read of the fault record behind it."""
        commands, gate = ((), self._enqueue_gate(batch)) if isinstance(batch, Wait) else (batch, None)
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
            own_gates = [*self._own_gates]
        self._announce()
        self.stop_kernels()
        for gate in own_gates:
            gate.open(has_failed=True)
        self._unfinished.put(None)
        self._watcher.join()
        self._queue.finish()

    def stop_kernels(self) -> None:
        """Set the fault record, so that no further block does anything."""
        cl.enqueue_copy(self._transfers, self._fault_record, np.ones(1, np.int32)).wait()

    def _enqueue_gate(self, wait: Wait) -> _Gate:
        gate = _Gate(self._context, self, wait.batches)
        with self._lock:
            self._own_gates.add(gate)
        cl.enqueue_barrier(self._queue, [gate.event])
        with wait.other._lock:
            wait.other._gates_to_open.append(gate)
        wait.other._announce()
        return gate

    def _is_settled(self, count: int) -> bool:
        """Return whether `count` batches have finished, or never will."""
        return self._finished >= count or self._fault is not None or self._is_closed

    def _announce(self) -> None:
        """Wake the threads, and open the gates, whose counts are settled."""
        with self._lock:
            for sleeper in [each for each, count in self._sleepers.items() if self._is_settled(count)]:
                del self._sleepers[sleeper]
                sleeper.release()
            gates, finished = self._gates_to_open, self._finished
            self._gates_to_open = [gate for gate in gates if not self._is_settled(gate.batches)]
            due = [gate for gate in gates if self._is_settled(gate.batches)]
        for gate in due:
            gate.open(has_failed=finished < gate.batches)

    def _watch(self) -> None:
        while submitted := self._unfinished.get():
            fault = self._outcome_of(submitted)
            if fault and not self._fault:
                self.stop_kernels()
            with self._lock:
                self._own_gates.discard(submitted.gate)
                if not (self._fault or self._is_closed):
                    self._fault, self._finished = fault, self._finished + (fault is None)
            del submitted  # it holds the batch's memory
            self._announce()

    def _outcome_of(self, submitted: _Submitted) -> plugin.Fault | None:
        """Wait for a batch, and return its first failure, if any."""
        batch, commands, events, gate, (record,), end = submitted
        try:
            end.wait()
        except cl.Error as error:
            return plugin.Fault(batch, 0, plugin.LaunchError(f"the OpenCL driver reported {error}"))
        if gate and gate.has_failed:
            return plugin.Fault(batch, 0, plugin.LaunchError("the work that it waited for has failed"))
        has_failed = record["failure"] and record["batch"] == batch
        for number, ((_, config, entry), event) in enumerate(zip(commands, events, strict=True)):
            if entry and has_failed and record["launch"] == number:
                failure = entry.error(int(record["failure"]), int(record["block"]), record["shown"].tolist())
                return plugin.Fault(batch, number, failure)
            if 0 < config.timeout < (event.profile.end - event.profile.start) * NANOSECOND:
                return plugin.Fault(batch, number, config.overrun())
        return None
