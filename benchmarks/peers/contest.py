"""Contenders take turns, each in a process of its own. The others are suspended, since idle pools spin."""

import multiprocessing
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol
from unittest import mock

import numpy as np

OURS = "numba_fast"
SECONDS_PER_TURN = 0.25
TOLERANCE = 1e-4
Run = Callable[[], Any]


class Work(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def peers(self) -> Sequence[str]: ...

    def prepare(self, contender: str) -> Run:
        """The function to time. It returns what `np.asarray` makes the result of."""

    def expected(self) -> Any:
        """The result, in float64."""


class Outcome(NamedTuple):
    """Medians over the rounds, of ours and of the best peer's."""

    ours: float
    peer: str
    theirs: float
    ratios: list[float]
    errors: Mapping[str, float]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @classmethod
    def of(cls, rounds: Sequence[Mapping[str, float]], errors: Mapping[str, float]) -> "Outcome":
        medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
        peer = min(medians.keys() - {OURS}, key=medians.__getitem__)
        return cls(medians[OURS], peer, medians[peer], [each[peer] / each[OURS] for each in rounds], errors)


def threads() -> int:
    return int(os.environ["OPDOCK_THREADS"])


_prepared: list[Run] = []


def _prepare(work: Work, contender: str) -> Any:
    _prepared[:] = [work.prepare(contender)]
    return np.array(_prepared[0]())


def _take_turn() -> float:
    (run,), times = _prepared, list[float]()
    run()
    deadline = time.perf_counter() + SECONDS_PER_TURN
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def _serve(pipe: Connection) -> None:
    while True:
        pipe.send(pipe.recv()())


class Contest:
    def __init__(self, threads: int, rounds: int) -> None:
        self.rounds = rounds
        self._processes: dict[str, tuple[Any, Connection]] = {}
        os.environ.update(
            dict.fromkeys(("OPDOCK_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
        )

    def __enter__(self) -> "Contest":
        return self

    def __exit__(self, *exception: object) -> None:
        for process, _ in self._processes.values():
            process.kill()

    def time(self, work: Work) -> Outcome:
        """Return our milliseconds and the best peer's."""
        return Outcome.of(*self.times(work))

    def times(self, work: Work) -> tuple[list[dict[str, float]], dict[str, float]]:
        """Return each contender's milliseconds in each round, and its error, which is checked first."""
        wanted, errors = work.expected(), {}
        for name in (OURS, *work.peers):
            got = self.ask(name, partial(_prepare, work, name)).reshape(wanted.shape)
            errors[name] = float(np.abs(got - wanted).max() / np.abs(wanted).max())
            if not errors[name] <= TOLERANCE:
                sys.exit(f"{work.name}: {name} is off by {errors[name]:.1e} of the largest output")
        return [{name: self.ask(name, _take_turn) for name in errors} for _ in range(self.rounds)], errors

    def ask(self, contender: str, question: Run) -> Any:
        process, pipe = self._processes.get(contender) or self._start(contender)
        os.kill(process.pid, signal.SIGCONT)
        pipe.send(question)
        answer = pipe.recv()
        os.kill(process.pid, signal.SIGSTOP)
        return answer

    def _start(self, contender: str) -> tuple[Any, Connection]:
        # So that a peer that must allocate its result gets memory that it has touched before.
        reuse = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**32))
        spawning = multiprocessing.get_context("spawn")
        ours, theirs = spawning.Pipe()
        process = spawning.Process(target=_serve, args=(theirs,), daemon=True)
        with mock.patch.dict(os.environ, reuse):
            process.start()
        theirs.close()
        self._processes[contender] = process, ours
        return process, ours
