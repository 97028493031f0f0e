"""Weights that stay in their file until they are needed."""

import mmap
import os
from collections.abc import Iterator
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opdock.operators.definition import Array
from opdock.plugin import TensorSpec
from opdock.plugin.errors import ModelError

PIECE_BYTES = 2**22


class MappedFile:
    """An open file. It stays the same file if its path is removed, or is given to another."""

    def __init__(self, descriptor: int, path: Path) -> None:
        self._file = FileIO(os.dup(descriptor), closefd=True)
        self._path = path
        self._state = self._current_state()

    def __del__(self) -> None:
        self._file.close()  # a file that closes itself warns of that

    def map(self, start: int, stop: int) -> Array:
        """Return some of its bytes, read-only. They take memory only for as long as the array lives.

        Raises:
            ModelError: If the file has been written to since it was opened.
        """
        if self._current_state() != self._state:
            raise ModelError(
                f"{str(self._path)!r} was written to after the model was loaded from it, and this call needs "
                "weights from it; load the model again, and save new models under another name"
            )
        skipped = start % mmap.ALLOCATIONGRANULARITY
        length, offset = stop - start + skipped, start - skipped
        pages = mmap.mmap(self._file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)
        return np.frombuffer(pages, np.uint8, offset=skipped)

    def _current_state(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


class MappedArray(NamedTuple):
    """The elements of a tensor, which lie one after another in a file from byte `start` on."""

    file: MappedFile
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
