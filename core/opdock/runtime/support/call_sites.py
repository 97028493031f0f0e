"""Where in the user's program a call was made."""

import contextlib
import sys
import warnings
from pathlib import Path
from types import CodeType

from opdock.plugin import Site
from opdock.plugin.errors import FallbackWarning

_PACKAGE = str(Path(__file__).parents[2] / "_")[:-1]  # with its separator, so that opdock_x does not match
_OURS = _PACKAGE, contextlib.__file__


Caller = tuple[CodeType, int]
"""Code, and an offset in it. Finding that offset's line may take longer than queueing a plan."""


def caller(depth: int = 2) -> Caller:
    """Return the nearest caller outside opdock. The first `depth` frames are known to be inside it."""
    frame = sys._getframe(depth)
    while (code := frame.f_code).co_filename.startswith(_OURS) and frame.f_back:
        frame = frame.f_back
    return code, frame.f_lasti


def site_of(caller: Caller) -> Site:
    code, offset = caller
    lines = (line for start, stop, line in code.co_lines() if start <= offset < stop and line)
    return code.co_filename, next(lines, code.co_firstlineno)


def call_site() -> Site:
    """The file and line of the nearest caller outside opdock."""
    return site_of(caller())


def warn_of_fallback(message: str) -> None:
    warnings.warn_explicit(message, FallbackWarning, *call_site())
