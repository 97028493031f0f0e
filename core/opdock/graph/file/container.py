"""The bytes of a model file: a header, pieces of data, and a manifest in JSON that says what those are."""

import json
import mmap
import os
import stat
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from opdock.graph.file.file_kinds import MODEL_MAGIC, mistaken_for
from opdock.kernels.binaries.files import write_whole
from opdock.operators.definition import Array
from opdock.plugin import ALIGNMENT, ArgumentError, Error
from opdock.plugin.errors import ModelError

FORMAT_VERSION = 1
SUFFIX = ".opdock"
MAX_MANIFEST_BYTES = 2**29
"""This is room for the million nodes that a model may have."""
HEADER_BYTES = 64
_FIELDS = struct.Struct("<8sI4xQQQQ8x")
_CHECKSUM = struct.Struct("<Q")
_DECODING_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    zlib.error,
)
_AGAIN = "copy the file again in binary mode, or build it again"

Span = tuple[int, int]
"""The first byte of a piece of data in the file, and how many bytes it has."""


class _Header(NamedTuple):
    magic: bytes
    version: int
    manifest_start: int
    file_size: int
    data_checksum: int
    manifest_checksum: int


class DataWriter:
    """Appends pieces of data to a model file that is being written."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.checksum = xxh3_64()
        self.position = HEADER_BYTES

    def add(self, data: bytes | Array, *, is_mapped: bool = False) -> Span:
        """Append bytes or a vector of uint8. What `is_mapped` starts where a device can use it in place."""
        for piece in (bytes(-self.position % ALIGNMENT if is_mapped else 0), data):
            self._file.write(view := memoryview(piece))  # type: ignore[arg-type]
            self.checksum.update(view)
            self.position += len(view)
        return self.position - len(data), len(data)


def is_model_file(path: Path) -> bool:
    """Return whether a path is named as a model file is, or leads to a file that begins as one does."""
    if path.suffix.lower() == SUFFIX:
        return True
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(len(MODEL_MAGIC)) == MODEL_MAGIC


def require_replaceable(path: Path) -> None:
    """Raise `ArgumentError` if a model file could not be written there, or another file would be lost."""
    if os.path.isfile(path) and path.stat().st_size and not is_model_file(path):
        raise ArgumentError(
            f"{str(path)!r} exists and is not a saved model, so it would be lost; name another file"
        )
    if os.path.isdir(path) or not os.access(Path(os.path.realpath(path)).parent, os.W_OK):
        raise ArgumentError(f"cannot write {str(path)!r}; name a file in a writable folder")


def write_model_file(path: Path, fill: Callable[[DataWriter], dict[str, Any]]) -> None:
    """Write a model file whole or not at all. `fill` adds the data, and returns the manifest.

    The new file takes the old one's name and not its bytes, so a process that has mapped those keeps them.
    """

    def write(draft: Path) -> None:
        with draft.open("wb") as file:
            file.write(bytes(HEADER_BYTES))
            data = DataWriter(file)
            manifest = zlib.compress(json.dumps(fill(data), separators=(",", ":"), allow_nan=False).encode())
            file.write(manifest)
            checksums = data.checksum.intdigest(), xxh3_64_intdigest(manifest)
            fields = _FIELDS.pack(MODEL_MAGIC, FORMAT_VERSION, data.position, file.tell(), *checksums)
            file.seek(0)
            file.write(fields + _CHECKSUM.pack(xxh3_64_intdigest(fields)))
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only now

    write_whole(path, write, holds_code=True)


class ModelFile:
    """An open model file, mapped once. It stays the same file if its path is removed or given to another.

    Raises:
        ModelError: If it cannot be read, is no model file, is cut short or damaged, or is of a later version.
    """

    stays_mapped = True

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise self._refusal("is not a regular file, so it cannot be mapped", "give a file's path")
            self._file = FileIO(path)
            self._status = os.fstat(self._file.fileno())
            self._header = self._checked_header(self._file.read(1024))
            self._bytes = np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        except OSError as error:
            raise ModelError(
                f"cannot read the model {str(path)!r}: {error.strerror}; check the path"
            ) from error

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()  # a file that closes itself warns of that

    @property
    def version(self) -> int:
        """The version of the format that it was written in."""
        return self._header.version

    @contextmanager
    def reading(self) -> Iterator[Any]:
        """Give the manifest to a block that decodes it, while another thread checks the data.

        Raises:
            ModelError: If the file is damaged, or the block finds the manifest malformed.
        """
        manifest, verdict = self._manifest(), []
        checker = threading.Thread(target=lambda: verdict.append(self._has_intact_data()), daemon=True)
        checker.start()
        try:
            with self.decoding():
                yield manifest
        finally:
            checker.join()
            if verdict != [True]:  # this is also the true cause of any error in the block
                raise self._refusal("is damaged: its weights and kernels do not match their checksum")

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Raise `ModelError` in place of the errors that a block meets in a part of a malformed manifest."""
        try:
            yield
        except _DECODING_ERRORS as error:
            if isinstance(error, Error):
                raise
            raise self.malformed(f"{type(error).__name__}: {error}") from error

    def map(self, start: int, stop: int) -> Array:
        """Return some of its data, read-only and without a copy."""
        self.require_unchanged()
        return self.piece((start, stop - start))

    def piece(self, span: Span) -> Array:
        """Return the data that the manifest points to, or raise `ModelError` if that lies outside them."""
        start, size = span
        if not HEADER_BYTES <= start <= start + size <= self._header.manifest_start:
            raise self.malformed(f"it points to {size} bytes at {start}, which is outside the data")
        return self._bytes[start : start + size]

    def require_unchanged(self) -> None:
        """Raise `ModelError` if the file's own bytes have been written over, as `cp` does that."""
        old, new = self._status, os.fstat(self._file.fileno())
        if (new.st_size, new.st_mtime_ns, new.st_ctime_ns) == (old.st_size, old.st_mtime_ns, old.st_ctime_ns):
            return
        # Renaming, removing and touching the file change its times too.
        if new.st_size != old.st_size or not self._has_intact_data():
            raise self._refusal(
                "was written over after the model was loaded, and the model's weights lie in it",
                "load it again, and replace such a file by renaming a new one to it, as save and mv do",
            )
        self._status = new

    def malformed(self, problem: str) -> ModelError:
        """Return the error for a manifest that has its checksum, but does not follow the format."""
        return self._refusal(f"has a malformed manifest ({problem})", "build it again")

    def _checked_header(self, start: bytes) -> _Header:
        size = self._status.st_size
        if not start.startswith(MODEL_MAGIC[: len(start)]):
            if start[1:7] == MODEL_MAGIC[1:7] or start[3:9] == MODEL_MAGIC[1:7]:
                raise self._refusal("is damaged: its first bytes have changed, as in a transfer as text")
            what = mistaken_for(start) or "something else; opdock.onnx.load reads an ONNX file"
            raise ModelError(f"{str(self.path)!r} is no saved model, but {what}")
        if len(start) < HEADER_BYTES:
            raise self._refusal(f"is cut short: it has {size} bytes, and its header alone {HEADER_BYTES}")
        header = _Header(*_FIELDS.unpack_from(start))
        if header.version > FORMAT_VERSION:
            raise self._refusal(
                f"has format version {header.version}, and this release reads up to version {FORMAT_VERSION}",
                "upgrade opdock, or build it again with this release",
            )
        is_sound = header.version and HEADER_BYTES <= header.manifest_start <= header.file_size
        if not is_sound or _CHECKSUM.unpack_from(start, _FIELDS.size)[0] != xxh3_64_intdigest(
            start[: _FIELDS.size]
        ):
            raise self._refusal("is damaged: its header does not match its checksum")
        if size != header.file_size:
            problem = "is cut short" if size < header.file_size else "is damaged"
            raise self._refusal(f"{problem}: it has {size:,} bytes, and was saved with {header.file_size:,}")
        return header

    def _manifest(self) -> Any:
        stored = self._bytes[self._header.manifest_start :].data
        if xxh3_64_intdigest(stored) != self._header.manifest_checksum:
            raise self._refusal("is damaged: its manifest does not match its checksum")
        try:
            return json.loads(zlib.decompressobj().decompress(stored, MAX_MANIFEST_BYTES))
        except (zlib.error, ValueError, RecursionError) as error:
            raise self.malformed(f"it is no JSON of at most {MAX_MANIFEST_BYTES:,} bytes") from error

    def _has_intact_data(self) -> bool:
        data = self._bytes[HEADER_BYTES : self._header.manifest_start]
        return xxh3_64_intdigest(data.data) == self._header.data_checksum

    def _refusal(self, problem: str, next_step: str = _AGAIN) -> ModelError:
        return ModelError(f"{str(self.path)!r} {problem}; {next_step}")
