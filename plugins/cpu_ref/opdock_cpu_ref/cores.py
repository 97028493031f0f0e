"""The simulated cores: when a launch's blocks start, and when they stop."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opdock import plugin
from opdock_cpu_ref.interpreter import Function, KernelRun, Run, blocks_of
from opdock_cpu_ref.rota import Rota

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
        with self._taken(needed, is_batch, is_cancelled):
            if is_cancelled():
                return
            if is_batch and function.may_wait and launch.block_dim > 1:
                run: Run = _run_together(function, launch, needed, is_cancelled)
            else:
                run, on_time = function.start(launch), _clock(config)
                for index in blocks_of(launch):
                    if is_cancelled():
                        break
                    run.block(index)
                    on_time()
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


def _clock(config: plugin.LaunchConfig) -> Callable[[], None]:
    deadline = time.monotonic() + config.timeout

    def require_on_time() -> None:
        if config.timeout and time.monotonic() > deadline:
            raise config.overrun()

    return require_on_time


def _run_together(
    function: Function, launch: plugin.Launch, cores: int, is_cancelled: Callable[[], bool]
) -> KernelRun:
    """What one schedule leaves in order may be luck, so two others are rehearsed."""
    run, blocks = KernelRun(function, launch, Rota(cores)), blocks_of(launch)
    rehearsals = [
        (KernelRun(function, launch, Rota(cores, is_fair), is_rehearsal=True), schedule)
        for is_fair, schedule in [
            (True, "blocks take turns at each atomic"),
            (False, "the last block runs first"),
        ]
        if not run.host_may_write
    ]
    _take_turns(run, blocks, is_cancelled, _clock(launch.config))
    while rehearsals and not is_cancelled():
        rehearsal, schedule = rehearsals.pop()
        try:
            _take_turns(rehearsal, blocks[::-1], is_cancelled, lambda: None)
        except plugin.Error as error:
            raise type(error)(f"{error}\n  this shows when {schedule}") from None
    return run


def _take_turns(
    run: KernelRun, blocks: range, is_cancelled: Callable[[], bool], on_time: Callable[[], None]
) -> None:
    rota = run.grid.rota
    errors: list[BaseException] = []
    assert rota

    def run_block(index: int) -> None:
        # Blocks that have a core each may wait for one another, so a cancellation drops none of them.
        if errors or (is_cancelled() and len(blocks) > rota.cores):
            run.grid.has_failed = True
            return
        try:
            run.block(index)
            on_time()
        except (
            BaseException
        ) as error:  # the debugger's exit too: other blocks wait for this one's turn to end
            errors.append(error)
            run.grid.has_failed = True

    rota.run(iter(blocks), run_block)
    if errors:
        raise errors[0]
