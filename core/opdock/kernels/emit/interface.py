"""Describe the entry points of a source to the backend that launches them."""

from collections.abc import Sequence
from typing import NamedTuple

from opdock.plugin import LaunchError


class Failure(NamedTuple):
    """One way in which a kernel can fail. A source holds only its number, so its text is never code."""

    message: Sequence[str]
    """The pieces of its text. An integer is shown between each two."""
    location: str


class Entry(NamedTuple):
    """What a launch of one entry point must know."""

    threads: int
    """How many threads must run each block."""
    exchange_bytes: int
    """The local memory that those threads need beside the kernel's own, to pass values to each other."""
    most_local_bytes: int
    """The most local memory that the kernel takes. It is `sys.maxsize` if that depends on the launch."""
    failures: Sequence[Failure]
    """The ways in which the source's kernels can fail, in the order of their numbers, which start at 1."""

    def error(self, failure: int, block: int, shown: Sequence[int]) -> LaunchError:
        """Return the error for what a block has reported.

        Args:
            failure: The number of the failure.
            block: The block's index.
            shown: The four integers that came with the number.

        Returns:
            The error, with the kernel's message and line.
        """
        (first, *others), location = self.failures[failure - 1]
        text = first + "".join(f"{value}{piece}" for value, piece in zip(shown, others, strict=False))
        return LaunchError(f"{text}\n  in block {block}, at {location}")
