"""Read and write the files of packages and kernel stores, within limits."""

import json
import os
import stat
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opdock.plugin import ArgumentError, PackageError, Status

JSON_SUFFIX = ".json"
BIN_SUFFIX = ".o"
MAX_FILE_BYTES = 2**30
MAX_JSON_BYTES = 2**26
MAX_JSON_DEPTH = 64
WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
"""The permissions that a file or folder of code never gets, whatever the umask."""

FilePath = str | os.PathLike[str]


def checked_path(path: FilePath, role: str) -> Path:
    """Return the path with `~` expanded. `role` names the argument in the error if it is no path."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ArgumentError(f"{role} is {path!r}; give a path")
    return Path(os.path.expanduser(path))


def package_folders() -> list[Path]:
    """Return the folders that `OPDOCK_OPP_PATH` lists now, the highest priority first."""
    listed = [folder.strip() for folder in os.environ.get("OPDOCK_OPP_PATH", "").split(os.pathsep)]
    return [checked_path(folder, "a package").absolute() for folder in listed if folder]


def read_file(path: FilePath, limit: int = MAX_FILE_BYTES) -> bytes:
    """Return the content of a regular file, or raise `PackageError` if it has more than `limit` bytes."""
    path = checked_path(path, "the file")
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise PackageError(
                f"{path} is not a regular file; give a file's path", code=Status.OPERATOR_ERROR
            )
        if size > limit:
            raise PackageError(
                f"{path} has {size:,} bytes, and the most is {limit:,}; split it", code=Status.OPERATOR_ERROR
            )
        return path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from error


def list_files(folder: FilePath, suffix: str) -> list[str]:
    """Return the sorted names of the files that lie directly in a folder and end in `suffix`."""
    folder = checked_path(folder, "the folder")
    try:
        return sorted(path.name for path in folder.iterdir() if path.name.endswith(suffix) and path.is_file())
    except OSError as error:
        raise _unreadable(folder, error) from error


def _unreadable(path: Path, error: OSError) -> PackageError:
    return PackageError(f"cannot read {path}: {error.strerror}; check the path", code=Status.OPERATOR_ERROR)


def read_json(path: Path) -> Any:
    return parse_json(read_file(path, MAX_JSON_BYTES), str(path))


def parse_json(data: bytes, origin: str) -> Any:
    """Parse JSON within the limits on size and depth. `origin` names the data in errors."""
    if len(data) > MAX_JSON_BYTES:
        raise PackageError(
            f"{origin} has {len(data):,} bytes, and the most for JSON is {MAX_JSON_BYTES:,}; split it",
            code=Status.OPERATOR_ERROR,
        )
    too_deep = PackageError(
        f"{origin} is nested more than {MAX_JSON_DEPTH} deep, which is the most; flatten it",
        code=Status.INVALID_JSON,
    )
    try:
        document = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise PackageError(
            f"{origin} is not valid JSON: {error}; mend it, or build it again", code=Status.INVALID_JSON
        ) from None
    level = [document] if isinstance(document, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        level = [
            item
            for node in level
            for item in (node.values() if isinstance(node, dict) else node)
            if isinstance(item, dict | list)
        ]
    if level:
        raise too_deep
    return document


def write_whole(path: Path, write: Callable[[Path], object], *, holds_code: bool = False) -> None:
    """Replace a file atomically: `write` fills a temporary file, which is then renamed to `path`.

    With `holds_code`, only the owner may write to the result.
    """
    path = Path(os.path.realpath(path))
    if os.path.exists(path) and not os.path.isfile(path):
        raise ArgumentError(f"cannot write {str(path)!r}: it is not a regular file; name one that is")
    draft = path.parent / f".opdock-{uuid.uuid4().hex}.tmp"
    try:
        if holds_code:  # made first, so that nobody else can open it for writing in the meantime
            draft.touch(0o644, exist_ok=False)
        write(draft)
        if os.path.exists(path):
            mode = path.stat().st_mode
            draft.chmod(mode & ~WRITABLE_BY_OTHERS if holds_code else mode)
        draft.replace(path)
    except OSError as error:
        raise ArgumentError(
            f"cannot write {str(path)!r}: {error.strerror}; name a file in a writable folder"
        ) from error
    finally:
        if os.path.lexists(draft):
            draft.unlink()
