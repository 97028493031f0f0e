"""The simulated cores: when a launch's blocks start, and when they stop."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opdock import plugin
from opdock_cpu_ref.interpreter import Function

CANCEL_CHECK_SECONDS = 0.1


class Cores:
    def __init__(self, count: int) -> None:
        self._count = count
        self._busy = 0
        self._freed = threading.Condition()

    def run(
        self,
        function: Function,
        launch: plugin.Launch,
        is_cancelled: Callable[[], bool],
    ) -> None:
        config, needed = launch.config, min(launch.block_dim, self._count)
        is_batch = config.schedule_mode == plugin.ScheduleMode.BATCH
        run = function.start(launch, needed if is_batch else 1)
        errors: list[Exception] = []
        blocks = iter(range(config.block_offset, config.block_offset + launch.block_dim))

        def take_blocks(deadline: float) -> None:
            for index in blocks:
                # Blocks that have a thread each may wait for one another, so none of them is dropped.
                if (errors or is_cancelled()) and not (is_batch and launch.block_dim == needed):
                    return
                try:
                    run.block(index)
                    if config.timeout and time.monotonic() > deadline:
                        raise config.overrun()
                except Exception as error:
                    errors.append(error)
                    run.abandon()

        with self._taken(needed, is_batch, is_cancelled):
            if is_cancelled():
                return
            deadline = time.monotonic() + config.timeout
            # The blocks of a batch launch may wait for each other, so they need threads.
            helpers = [
                threading.Thread(target=take_blocks, args=[deadline], name="opdock-block", daemon=True)
                for _ in range(needed - 1)
                if is_batch
            ]
            for helper in helpers:
                helper.start()
            take_blocks(deadline)
            for helper in helpers:
                helper.join()
        if errors:
            raise errors[0]
        run.finish()

    @contextmanager
    def _taken(self, needed: int, all_at_once: bool, is_cancelled: Callable[[], bool]) -> Iterator[None]:
        with self._freed:
            while all_at_once and self._busy + needed > self._count and not is_cancelled():
                self._freed.wait(CANCEL_CHECK_SECONDS)
            self._busy += needed
        try:
            yield
        finally:
            with self._freed:
                self._busy -= needed
                self._freed.notify_all()
