"""A package's Python file, which holds its tiling functions.

It runs as a module of its own, and what it defines is collected in place of being registered. So it
does not clash with a copy that the user has imported.
"""

import codecs
import itertools
import sys
import threading
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from opdock.kernels.binaries.files import read_file
from opdock.operators.definition import Definition
from opdock.operators.examples import Example
from opdock.plugin import Implementation, PackageError

MAX_SOURCE_BYTES = 2**24
_MARK = "__opdock_host_code__"


class Offer(NamedTuple):
    """An implementation that a package gives an operator."""

    definition: Definition
    implementation: Implementation
    examples: tuple[Example, ...]


@dataclass
class HostCode:
    """What a package's Python file has defined and offered."""

    operators: dict[str, Any] = field(default_factory=dict)
    """Each `Operator` that it defines, by op type."""
    offers: list[Offer] = field(default_factory=list)
    is_whole: bool = False


_lock = threading.RLock()
_numbers = itertools.count()
_known: dict[tuple[Path, bytes], HostCode] = {}


def collector() -> HostCode | None:
    """Return the host code whose top level is running, unless that is importing another module just now."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    code: HostCode | None = frame.f_globals.get(_MARK) if frame else None
    return code


def read_source(path: Path) -> bytes:
    """Return the file's source, which is the same however an editor or git has saved it."""
    return read_file(path, MAX_SOURCE_BYTES).removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def load_host_code(path: Path, source: bytes) -> HostCode:
    """Run the file's source, unless this process has already."""
    key = path.resolve(), source
    with _lock:
        if key not in _known:
            _known[key] = code = HostCode()
            try:
                _run(path, source, code)
            except BaseException:
                del _known[key]
                raise
            code.is_whole = True
        if not _known[key].is_whole:
            raise PackageError(
                f"{path} calls its own operators as it is imported; "
                'put that under `if __name__ == "__main__":`'
            )
        return _known[key]


def import_as_user(path: Path) -> None:
    """Run the file with nothing collected, as a program that imports it would."""
    _run(path, read_source(path), None)


def _run(path: Path, source: bytes, code: HostCode | None) -> None:
    module = ModuleType(f"opdock_host_code_{next(_numbers)}")
    vars(module).update({"__file__": str(path), _MARK: code})
    sys.modules[module.__name__] = module  # dataclasses and pydantic look it up
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        step = (
            "install what it imports, since a package, too, would carry only this file"
            if isinstance(error, ImportError)
            else "mend it"
        )
        raise PackageError(
            f"{path}{f':{lines[-1]}' if lines else ''} raised {type(error).__name__}: {error}; {step}"
        ) from error
