"""Share the blocks of a launch among threads of the host, for a backend whose kernels release the GIL."""

import math
import queue
import threading
import time
from collections.abc import Callable

import numpy as np

from opdock.plugin.launches import Launch
from opdock.plugin.operators import ALIGNMENT

RunBlock = Callable[[int, int], None]


class HostThreads:
    """Runs blocks on the thread that launches them, and on `count - 1` others, which start at once.

    Args:
        count: How many blocks of a launch run at a time.
        local_bytes: The local memory of each.
    """

    def __init__(self, count: int, local_bytes: int) -> None:
        self._local_bytes = local_bytes
        self._of_this_thread = threading.local()
        self._invitations: queue.SimpleQueue[_Run | None] = queue.SimpleQueue()
        self._inviting = threading.Lock()
        # An executor's threads would refuse the work that is still queued as Python exits.
        self._helpers = [
            threading.Thread(target=self._help, name="opdock-blocks", daemon=True) for _ in range(count - 1)
        ]
        for helper in self._helpers:
            helper.start()

    def run(self, launch: Launch, is_cancelled: Callable[[], bool], run_block: RunBlock) -> None:
        """Run a launch's blocks, and return once none is running. Several threads may call this at once.

        Args:
            launch: The launch that the function handle was given.
            is_cancelled: The function that came with it. Once that gives True, no further block starts.
            run_block: It takes a block's index and the address of its local memory, and runs the block.

        Raises:
            TimeoutError: If the launch overran its timeout.
            Exception: Whatever a block raised first. No further block then starts.
        """
        run = _Run(launch, is_cancelled, run_block)
        with self._inviting:  # the blocks of a batch launch wait for each other, so all helpers must come
            for _ in range(min(launch.block_dim - 1, len(self._helpers))):
                self._invitations.put(run)
        run.take_blocks(self._local_address())
        run.finish()

    def close(self) -> None:
        """End the threads."""
        for _ in self._helpers:
            self._invitations.put(None)
        for helper in self._helpers:
            helper.join()

    def _help(self) -> None:
        while run := self._invitations.get():
            run.help(self._local_address())
            del run  # it holds the launch's memory

    def _local_address(self) -> int:
        mine = self._of_this_thread
        if not hasattr(mine, "address"):
            mine.memory = np.empty(self._local_bytes + ALIGNMENT, np.uint8)
            mine.address = -(-mine.memory.ctypes.data // ALIGNMENT) * ALIGNMENT
        address: int = mine.address
        return address


class _Run:
    """One launch, whose blocks each go to the first thread that asks."""

    def __init__(self, launch: Launch, is_cancelled: Callable[[], bool], run_block: RunBlock) -> None:
        self._config = config = launch.config
        self._is_cancelled = is_cancelled
        self._run_block = run_block
        self._indices = iter(range(config.block_offset, config.block_offset + launch.block_dim))
        self._deadline = time.monotonic() + (config.timeout or math.inf)
        self._errors: list[Exception] = []
        self._busy_helpers: list[threading.Lock] = []

    def take_blocks(self, local_address: int) -> None:
        for index in self._indices:
            if self._errors or self._is_cancelled():
                continue  # the indices must be used up, or a helper that comes late could start a block
            try:
                self._run_block(index, local_address)
                if time.monotonic() > self._deadline:
                    raise self._config.overrun()
            except Exception as error:
                self._errors.append(error)

    def help(self, local_address: int) -> None:
        busy = threading.Lock()
        with busy:
            self._busy_helpers.append(busy)
            self.take_blocks(local_address)

    def finish(self) -> None:
        """Wait for the helpers that have come, and raise the first error. Any others will find no block."""
        for busy in self._busy_helpers:
            busy.acquire()
        if self._errors:
            raise self._errors[0]
