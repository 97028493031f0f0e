"""A PE's segment: control records, and then its symmetric heap. An offset means the same on every PE."""

import enum
import mmap
import os

import numpy as np

from opdock.plugin import OutOfMemoryError, Status, UnsupportedError
from opdock.shmem.checks import Array

MAX_TEAMS = 2048
ALIGNMENT = 4096
TEXT_BYTES = 472
MAX_WATCHED = 16

STATUS = np.dtype([
    ("state", "i8"),
    ("serial", "i8"),  # changes whenever a wait begins or ends
    ("polls", "i8"),
    ("is_stuck", "i8"),  # it waits, and nothing else in its process can act
    ("watched", "i8", (MAX_WATCHED, 2)),  # starts and stops of the bytes that it waits for or tests
    ("exit_status", "i8"),
    ("text", f"S{TEXT_BYTES}"),  # what follows "PE 2" in a sentence
])  # fmt: skip
CULPRIT = STATUS.itemsize
"""A word: 0, or one more than the number of the first PE that failed."""
OWN_WORD = CULPRIT + 128
"""Atomics on it serve as fences."""
TAKEN_TEAMS = OWN_WORD + 128
"""A bit for each team slot, and then the highest count of barriers in any."""
CALL_TEXT = TAKEN_TEAMS + 512
"""After a mismatch, the collective that the PE was in."""
TEAMS, TEAM_BYTES = ALIGNMENT, 128
"""A team's slot: the three words of `Primitives.barrier`, and then one that a collective may publish."""
PUBLISHED = 24
HEAP = TEAMS + MAX_TEAMS * TEAM_BYTES


class State(enum.IntEnum):
    RUNNING = 0
    WAITING = 1
    ENDED = 2
    FAILED = 3
    ENDED_THE_JOB = 4


def segment_bytes(heap_bytes: int) -> int:
    return HEAP + -(-heap_bytes // ALIGNMENT) * ALIGNMENT


def create_memory(n_pes: int, heap_bytes: int) -> int:
    """It has no name and lies on no mount, so nobody else finds it, and it goes with its last user."""
    if not hasattr(os, "memfd_create"):
        raise UnsupportedError(
            "SHMEM needs memfd_create, which this system lacks; use Linux", code=Status.SHMEM_UNSUPPORTED
        )
    descriptor = os.memfd_create("opdock-shmem")
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, n_pes * segment_bytes(heap_bytes))
    return descriptor


def map_memory(descriptor: int, n_pes: int) -> Array:
    """A row for each PE. It stays mapped while any array refers to it."""
    try:
        return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(n_pes, -1)
    except OSError as error:
        raise OutOfMemoryError(
            f"cannot map the heaps of {n_pes} PE(s): {error}; make SHMEM_SYMMETRIC_SIZE smaller",
            code=Status.SHMEM_OUT_OF_MEMORY,
        ) from None


def status_of(segment: Array) -> np.void:
    """A view, which can be written."""
    status: np.void = segment[: STATUS.itemsize].view(STATUS)[0]
    return status


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")[:TEXT_BYTES]


def decoded(text: bytes) -> str:
    return text.rstrip(b"\0").decode(errors="ignore")
