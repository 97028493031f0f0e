"""Blocks that may wait for each other. Each has a thread, but one runs at a time, in a fixed order."""

import threading
from collections.abc import Callable, Iterator


class Rota:
    """The earliest block that is not waiting runs. So every run of a launch takes the same course.

    In a fair one, a block also steps back after each atomic whose result it uses.
    """

    def __init__(self, cores: int, is_fair: bool = False) -> None:
        self.is_fair = is_fair
        self.cores = cores
        self.changes = 0
        """Counts the atomics that have changed an element."""
        self._free = [threading.Semaphore(0) for _ in range(cores)]
        self._running = self._free[-1]
        self._started: list[threading.Semaphore] = []
        self._waiting: dict[threading.Semaphore, None] = {}

    def run(self, blocks: Iterator[int], run_block: Callable[[int], None]) -> None:
        """`run_block` must not raise."""

        def serve(core: threading.Semaphore) -> None:
            core.acquire()
            for index in blocks:
                self._free.remove(core)
                self._started.append(core)
                run_block(index)
                self._started.remove(core)
                self._free.append(core)
                self._switch(self._next())
            self._free.remove(core)
            if self._free or self._started:
                self._running = self._next()
                self._running.release()

        threads = [
            threading.Thread(target=serve, args=[core], name="opdock-block", daemon=True)
            for core in self._free[:-1]
        ]
        for thread in threads:
            thread.start()
        self._running.release()
        serve(self._running)
        for thread in threads:
            thread.join()

    def wait(self) -> None:
        """The running block can do nothing until an atomic changes something."""
        self._waiting[self._running] = None
        self._switch(self._next())

    def changed(self) -> None:
        self.changes += 1
        if self._waiting:
            self._waiting.clear()
            self._switch(self._next())

    def step_back(self) -> None:
        """Let every other block go first."""
        self._started.remove(self._running)
        self._started.append(self._running)
        self._waiting.clear()
        self._switch(self._free[-1] if self._free else self._next())

    def _next(self) -> threading.Semaphore:
        for core in self._started:
            if core not in self._waiting:
                return core
        if self._free:
            return self._free[-1]
        del self._waiting[core := next(iter(self._waiting))]
        return core

    def _switch(self, core: threading.Semaphore) -> None:
        ours, self._running = self._running, core
        if core is not ours:
            core.release()
            ours.acquire()
