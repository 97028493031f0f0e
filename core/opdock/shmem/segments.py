"""Lay out a PE's segment: control records, and then its symmetric heap. Offsets are equal on all PEs."""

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
    ("polls", "i8"),  # grows each time that it looks again at what it waits for
    ("is_stuck", "i8"),  # it waits, and nothing else in its process can act
    ("watched", "i8", (MAX_WATCHED, 2)),  # starts and stops of the bytes that it waits for or tests
    ("exit_status", "i8"),
    ("text", f"S{TEXT_BYTES}"),  # what follows "PE 2" in a sentence
])  # fmt: skip
"""The record at the start of a segment, which tells the other PEs what this one is doing."""
FIRST_FAILED_PE = STATUS.itemsize
"""The offset of a word that holds 0, or one more than the number of the first PE that failed."""
FENCE_WORD = FIRST_FAILED_PE + 128
"""The offset of a word that holds nothing. An atomic on it serves as a memory fence."""
TAKEN_TEAMS = FENCE_WORD + 128
"""The offset of a bit for each team slot in use, followed by the highest barrier count of past teams."""
CALL_TEXT = TAKEN_TEAMS + 512
"""The offset at which, after a mismatch, the PE describes the collective that it was in."""
TEAMS, TEAM_BYTES = ALIGNMENT, 128
"""The offset and size of the team slots. A slot starts with the three words of `Primitives.barrier`."""
EXCHANGE_WORD = 24
"""The offset, within a team's slot, of the word that `Group.exchange` shows to the other members."""
HEAP = TEAMS + MAX_TEAMS * TEAM_BYTES
"""The offset of the symmetric heap."""


class State(enum.IntEnum):
    RUNNING = 0
    WAITING = 1
    ENDED = 2
    FAILED = 3
    GLOBAL_EXIT = 4


def segment_bytes(heap_bytes: int) -> int:
    return HEAP + -(-heap_bytes // ALIGNMENT) * ALIGNMENT


def create_memory(n_pes: int, heap_bytes: int) -> int:
    """Create the memory of all segments, and return its file descriptor.

    It has no name and lies on no mount, so nobody else finds it, and it goes with its last user.
    """
    if not hasattr(os, "memfd_create"):
        raise UnsupportedError(
            "SHMEM needs memfd_create, which this system lacks; use Linux", code=Status.SHMEM_UNSUPPORTED
        )
    descriptor = os.memfd_create("opdock-shmem")
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, n_pes * segment_bytes(heap_bytes))
    return descriptor


def map_memory(descriptor: int, n_pes: int) -> Array:
    """Map the job's memory, with one row for each PE. It stays mapped while any array refers to it."""
    try:
        return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(n_pes, -1)
    except OSError as error:
        raise OutOfMemoryError(
            f"cannot map the heaps of {n_pes} PE(s): {error}; make SHMEM_SYMMETRIC_SIZE smaller",
            code=Status.SHMEM_OUT_OF_MEMORY,
        ) from None


def status_of(segment: Array) -> np.void:
    """Return a writable view of a segment's status record."""
    status: np.void = segment[: STATUS.itemsize].view(STATUS)[0]
    return status


def encode_text(text: str) -> bytes:
    return text.encode(errors="backslashreplace")[:TEXT_BYTES]


def decode_text(text: bytes) -> str:
    return text.rstrip(b"\0").decode(errors="ignore")
