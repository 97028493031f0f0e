"""Start a job's PEs on this host, and end them all once one fails."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opdock.shmem import checks, segments, settings
from opdock.shmem.job import GRACE_SECONDS
from opdock.shmem.segments import State, decode_text, encode_text

MAX_PES = 1024
POLL_SECONDS = 0.02
_PR_SET_PDEATHSIG = 1


class Outcome(NamedTuple):
    """A job's exit status, and the message to print if it failed."""

    status: int
    message: str | None = None


def spawn(n_pes: int, arguments: Sequence[str], heap: str | None) -> Outcome:
    """Run Python with these arguments as each PE of a new job, and wait until the job ends."""
    descriptor = segments.create_memory(checks.integer("-n", n_pes, 1, MAX_PES), settings.heap_bytes(heap))
    processes: list[subprocess.Popen[bytes]] = []
    try:
        memory = segments.map_memory(descriptor, n_pes)
        for pe in range(n_pes):
            processes.append(_start(descriptor, pe, n_pes, arguments))
        return _Supervisor(processes, memory).outcome()
    finally:
        os.close(descriptor)
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()


def _start(descriptor: int, pe: int, n_pes: int, arguments: Sequence[str]) -> subprocess.Popen[bytes]:
    variables = {
        settings.SPAWN_VARIABLE: f"{os.getpid()} {descriptor} {pe} {n_pes}",
        "OPDOCK_SPAWNED_PES": str(n_pes),
    }
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL if pe else None,
        pass_fds=[descriptor],
        preexec_fn=partial(_die_with_parent, os.getpid(), ctypes.CDLL(None).prctl),
    )


def _die_with_parent(parent: int, prctl: Callable[..., int]) -> None:
    prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


class _Supervisor:
    """The parent's watch over the PEs, which tells the others when one has exited or died."""

    def __init__(self, processes: Sequence[subprocess.Popen[bytes]], memory: checks.Array) -> None:
        self._processes = processes
        self._statuses = [segments.status_of(segment) for segment in memory]
        self._first_failed = memory[:, segments.FIRST_FAILED_PE : segments.FIRST_FAILED_PE + 8].view(
            np.int64
        )[:, 0]

    def outcome(self) -> Outcome:
        try:
            while not (outcome := self._poll()):
                time.sleep(POLL_SECONDS)
        except KeyboardInterrupt:  # the terminal has interrupted the PEs too
            outcome = Outcome(128 + signal.SIGINT, "the job was interrupted")
        deadline = time.monotonic() + GRACE_SECONDS
        while outcome.message and time.monotonic() < deadline and None in self._exit_codes():
            time.sleep(POLL_SECONDS)
        return outcome

    def _exit_codes(self) -> list[int | None]:
        return [process.poll() for process in self._processes]

    def _poll(self) -> Outcome | None:
        """Return the job's outcome, or None if it is still running."""
        codes = self._exit_codes()
        for pe, (code, status) in enumerate(zip(codes, self._statuses, strict=True)):
            if status["state"] == State.GLOBAL_EXIT:
                return Outcome(int(status["exit_status"]))
            if failed := int(self._first_failed[0]):
                return Outcome(1, f"PE {failed - 1} {decode_text(self._statuses[failed - 1]['text'])}")
            if code:
                return self._record_failure(pe, code)
            if code == 0 and status["state"] != State.ENDED:
                status["text"], status["state"] = b"has exited", State.ENDED
        return None if None in codes else Outcome(0)

    def _record_failure(self, pe: int, code: int) -> Outcome:
        text = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        self._statuses[pe]["text"], self._statuses[pe]["state"] = encode_text(text), State.FAILED
        self._first_failed[:] = pe + 1
        return Outcome(128 - code if code < 0 else code, f"PE {pe} {text}")
