"""Keep compiled kernels on disk: a file and its checksum for each key. They may be deleted at any time.

Whoever can write to it can make this process run their code, so its folders are for their owner alone.
"""

import fcntl
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LONGEST_WAIT_SECONDS = 30.0
"""How long to wait for another process that is compiling the same object. It may have been suspended."""
_POLL_SECONDS = 0.01
_FILE_MODE = 0o644
"""The folder decides who may read, so that its owner can share a cache by opening only that."""

_warned_of: set[str] = set()
_in_memory: dict[tuple[str, str, str], bytes] = {}
"""The objects that could not be stored, by the value of `OPDOCK_CACHE_DIR`, their backend and their key."""


class KernelCache:
    """One backend's folder in `OPDOCK_CACHE_DIR`. Several threads and processes may use it at once.

    Args:
        backend: The backend's name, which the folder gets.
    """

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def get(self, key: str, build: Callable[[], bytes]) -> bytes:
        """Return the object that is stored under a key. One that is missing or damaged is built and stored.

        If the cache cannot be used, a warning says why, and the object is kept in memory.

        Args:
            key: A hash of all that the object depends on, in letters and digits.
            build: It makes the object. Whatever it raises is passed on.
        """
        setting = _folder_setting()
        if image := _in_memory.get(place := (setting, self._backend, key)):
            return image
        try:
            path = _private_folder(self._backend) / f"{key}.o"
        except (OSError, RuntimeError) as error:  # pathlib raises the latter for the home of an unknown user
            return _keep_in_memory(place, build(), error)
        if image := _read(path):
            return image
        with _turn_to_build(path):
            if image := _read(path):
                return image
            image = build()
            try:
                _make_private_folders(path.parent)  # the cache may have been deleted meanwhile
                _write_atomically(path, image)
                _write_atomically(path.with_suffix(".sha256"), _checksum(key, image))
            except OSError as error:
                return _keep_in_memory(place, image, error)
        return image

    def __contains__(self, key: str) -> bool:
        """Return whether there is an object for a key, which may yet turn out to be damaged."""
        try:
            is_in_memory = (_folder_setting(), self._backend, key) in _in_memory
            return is_in_memory or (_private_folder(self._backend) / f"{key}.o").exists()
        except (OSError, RuntimeError):
            return False


def cache_folder() -> Path:
    """Return the folder that `OPDOCK_CACHE_DIR` names, or else the user's cache folder for opdock."""
    import platformdirs  # slow to import

    return Path(_folder_setting() or platformdirs.user_cache_dir("opdock")).expanduser()


def _folder_setting() -> str:
    return os.environ.get("OPDOCK_CACHE_DIR", "").strip()


def _private_folder(backend: str) -> Path:
    """Return the folder of the objects, which is made if it is missing, and closed if others can write it."""
    folder = cache_folder() / backend
    _make_private_folders(folder)
    if folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        try:
            folder.chmod(stat.S_IRWXU)
        except PermissionError:
            raise PermissionError(f"{folder} is another user's, and others can write to it") from None
        for checksum in folder.glob("*.sha256"):  # anyone may have put these objects here
            checksum.unlink(missing_ok=True)
    return folder


def _make_private_folders(folder: Path) -> None:
    """Make a folder and its missing parents. `Path.mkdir` would leave the parents' mode to the umask."""
    if folder.exists():
        return
    _make_private_folders(folder.parent)
    with suppress(FileExistsError):  # another process was sooner
        folder.mkdir(stat.S_IRWXU)
        folder.chmod(stat.S_IRWXU)  # a umask can take the owner's rights too


@contextmanager
def _turn_to_build(path: Path) -> Iterator[None]:
    """Wait while another process builds this object, so that those which start together compile it once.

    This only saves work: writes are atomic, so it is safe to go on wherever the lock cannot be had.
    """
    lock_path, descriptor = path.with_suffix(".lock"), None
    deadline = time.monotonic() + LONGEST_WAIT_SECONDS
    try:
        with suppress(OSError):
            descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT, stat.S_IRUSR | stat.S_IWUSR)
            while not _try_to_lock(descriptor) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)
            with suppress(OSError):
                lock_path.unlink()


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _keep_in_memory(place: tuple[str, str, str], image: bytes, error: Exception) -> bytes:
    _in_memory[place] = image
    if (setting := place[0]) not in _warned_of:
        import logging  # slow to import, and seldom needed

        _warned_of.add(setting)
        logging.getLogger("opdock").warning(
            "kernels will be compiled on every run, since the kernel cache %scannot be used (%s); "
            "set OPDOCK_CACHE_DIR to a writable folder",
            f"{setting!r} " if setting else "",
            error,
        )
    return image


def _read(path: Path) -> bytes | None:
    """Return the stored object, or None if it is missing or does not match its checksum."""
    try:
        image, checksum = path.read_bytes(), path.with_suffix(".sha256").read_bytes()
    except OSError:
        return None
    return image if checksum == _checksum(path.stem, image) else None


def _checksum(key: str, image: bytes) -> bytes:
    return hashlib.sha256(key.encode() + image).hexdigest().encode()


def _write_atomically(path: Path, content: bytes) -> None:
    import tempfile  # slow to import

    descriptor, name = tempfile.mkstemp(".tmp", path.stem, path.parent)
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        draft.chmod(_FILE_MODE)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
