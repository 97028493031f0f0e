"""A stream's command queue."""

import threading
import time
from collections import deque
from collections.abc import Sequence

import pyopencl as cl

from opdock import plugin
from opdock_opencl.programs import Command

LONGEST_NAP = 1e-3


class Queue:
    def __init__(self, context: cl.Context) -> None:
        self._queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._lock = threading.Lock()
        self._running: deque[list[tuple[cl.Event, plugin.LaunchConfig]]] = deque()
        self._finished = 0
        self._fault: plugin.Fault | None = None

    def submit(self, batch: Sequence[Command]) -> None:
        self._running.append(
            [
                (each.function.enqueue(self._queue, each.block_dim, each.arguments), each.config)
                for each in batch
            ]
        )
        self._queue.flush()

    def wait(self, count: int, timeout: float) -> int | plugin.Fault:
        """It polls, since OpenCL has no wait with a timeout."""
        start = time.monotonic()
        while True:
            with self._lock:
                self._collect()
                waited = time.monotonic() - start
                if self._fault or self._finished >= count or waited >= timeout:
                    return self._fault or self._finished
            time.sleep(min(waited / 4, LONGEST_NAP))

    def close(self) -> None:
        self._queue.finish()

    def _collect(self) -> None:
        while self._running and not self._fault:
            for number, (event, config) in enumerate(self._running[0]):
                if event.command_execution_status > cl.command_execution_status.COMPLETE:
                    return
                if error := _failure_of(event, config):
                    self._fault = plugin.Fault(self._finished, number, error)
                    return
            self._running.popleft()
            self._finished += 1


def _failure_of(event: cl.Event, config: plugin.LaunchConfig) -> Exception | None:
    if (status := event.command_execution_status) < 0:
        return plugin.LaunchError(f"OpenCL ended it with status {status}")
    return config.overrun() if 0 < config.timeout < (event.profile.end - event.profile.start) / 1e9 else None
