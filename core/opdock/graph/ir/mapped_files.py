"""Weights that stay in their file until they are needed."""

import mmap
import os
import zlib
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from opdock.operators.definition import Array
from opdock.plugin import TensorSpec
from opdock.plugin.errors import ModelError

PIECE_BYTES = 2**22
SAMPLES, SAMPLE_BYTES = 1024, 256
"""A file's checksum covers so many evenly spread pieces, of this size."""


class Mappable(Protocol):
    """A file that weights lie in."""

    stays_mapped: bool
    """Whether a device may keep using its pages, since each run checks that it is unchanged."""

    def map(self, start: int, stop: int) -> Array:
        """Return some of its bytes, read-only, or raise `ModelError` if it has been written to."""


class MappedFile:
    """An open file. It stays the same file if its path is removed, or is given to another."""

    stays_mapped = False

    def __init__(self, descriptor: int, path: Path) -> None:
        self._file = FileIO(os.dup(descriptor), closefd=True)
        self._path = path
        self._status = os.fstat(descriptor)
        self._checksum = self._sampled_checksum()

    def __del__(self) -> None:
        self._file.close()  # a file that closes itself warns of that

    def map(self, start: int, stop: int) -> Array:
        """Return some of its bytes, read-only. They take memory only for as long as the array lives.

        Raises:
            ModelError: If the file has been written to since it was opened.
        """
        if self._has_changed():
            raise ModelError(
                f"{str(self._path)!r} was written to after the model was loaded from it, or touched, and "
                "this call needs weights from it; load the model again, and save new models by other names"
            )
        skipped = start % mmap.ALLOCATIONGRANULARITY
        length, offset = stop - start + skipped, start - skipped
        pages = mmap.mmap(self._file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)
        return np.frombuffer(pages, np.uint8, offset=skipped)

    def _has_changed(self) -> bool:
        old, new = self._status, os.fstat(self._file.fileno())
        if (new.st_size, new.st_mtime_ns) != (old.st_size, old.st_mtime_ns):
            return True
        # `cp -p` can leave both as they were. It changes the ctime, but so does renaming or removing.
        if new.st_ctime_ns != old.st_ctime_ns and self._sampled_checksum() != self._checksum:
            return True
        self._status = new
        return False

    def _sampled_checksum(self) -> int:
        starts = (self._status.st_size * number // SAMPLES for number in range(SAMPLES))
        return zlib.crc32(b"".join(os.pread(self._file.fileno(), SAMPLE_BYTES, start) for start in starts))


class MappedArray(NamedTuple):
    """The elements of a tensor, which lie one after another in a file from byte `start` on."""

    file: Mappable
    start: int
    spec: TensorSpec

    def read(self) -> Array:
        """Return the elements as a read-only array, which must not outlive the work that needs it."""
        data = self.file.map(self.start, self.start + self.spec.nbytes)
        return data.view(self.spec.dtype).reshape(self.spec.shape)

    def pieces(self) -> Iterator[tuple[int, Array]]:
        """Yield the elements as flat arrays, each with its first index, so that few are mapped at once."""
        itemsize, nbytes = self.spec.dtype.itemsize, self.spec.nbytes
        for done in range(0, nbytes, PIECE_BYTES):
            data = self.file.map(self.start + done, self.start + min(done + PIECE_BYTES, nbytes))
            yield done // itemsize, data.view(self.spec.dtype)
