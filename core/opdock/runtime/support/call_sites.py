"""Where in the user's program a call was made."""

import contextlib
import sys
import warnings
from pathlib import Path
from types import CodeType, FrameType

from opdock.plugin import Site
from opdock.plugin.errors import FallbackWarning

_PACKAGE = str(Path(__file__).parents[2] / "_")[:-1]  # with its separator, so that opdock_x does not match
OUR_FILES = _PACKAGE, contextlib.__file__
"""How the names begin of the files that are never a user's call site."""


def users_frame(frame: FrameType) -> FrameType:
    """Return this frame, or else the nearest of its callers, that lies outside opdock."""
    while frame.f_code.co_filename.startswith(OUR_FILES) and frame.f_back:
        frame = frame.f_back
    return frame


def site_of(code: CodeType, offset: int) -> Site:
    """Return the file and line of an instruction. Finding the line may take longer than queueing a call."""
    lines = (line for start, stop, line in code.co_lines() if start <= offset < stop and line)
    return code.co_filename, next(lines, code.co_firstlineno)


def call_site() -> Site:
    """Return the file and line of the nearest caller outside opdock."""
    frame = users_frame(sys._getframe(1))
    return frame.f_code.co_filename, frame.f_lineno


def warn_of_fallback(message: str) -> None:
    warnings.warn_explicit(message, FallbackWarning, *call_site())
