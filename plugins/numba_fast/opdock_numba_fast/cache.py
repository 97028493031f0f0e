"""The kernel cache: an object file and its checksum for each key. It may be deleted at any time."""

import hashlib
import logging
import os
import uuid
from collections.abc import Callable
from pathlib import Path

import platformdirs

_log = logging.getLogger("opdock")
_unwritable: set[Path] = set()
_in_memory: dict[Path, bytes] = {}


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The object stored under `key`. One that is missing or damaged is built and stored."""
    root = os.environ.get("OPDOCK_CACHE_DIR", "").strip() or platformdirs.user_cache_dir("opdock")
    path = Path(root).expanduser() / "numba_fast" / f"{key}.o"
    checksum_path = path.with_suffix(".sha256")
    if path in _in_memory:
        return _in_memory[path]
    try:
        image = path.read_bytes()
        if checksum_path.read_bytes() == _checksum(key, image):
            return image
    except OSError:
        pass
    image = build()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _write_atomically(path, image)
        _write_atomically(checksum_path, _checksum(key, image))
    except OSError as error:
        _in_memory[path] = image
        if path.parent not in _unwritable:
            _unwritable.add(path.parent)
            _log.warning(
                "kernels will be compiled on every run (%s); set OPDOCK_CACHE_DIR to a writable folder", error
            )
    return image


def _checksum(key: str, image: bytes) -> bytes:
    return hashlib.sha256(key.encode() + image).hexdigest().encode()


def _write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
