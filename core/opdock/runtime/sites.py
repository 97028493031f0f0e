"""Where in the user's program a call was made."""

import contextlib
import sys
import warnings
from pathlib import Path

from opdock.plugin import Site
from opdock.plugin.errors import FallbackWarning

_PACKAGE = str(Path(__file__).parents[1] / "_")[:-1]  # with its separator, so that opdock_x does not match
_OURS = _PACKAGE, contextlib.__file__


def call_site() -> Site:
    """The file and line of the nearest caller outside opdock."""
    frame = sys._getframe(2)
    while (filename := frame.f_code.co_filename).startswith(_OURS) and frame.f_back:
        frame = frame.f_back
    return filename, frame.f_lineno


def warn_of_fallback(message: str) -> None:
    warnings.warn_explicit(message, FallbackWarning, *call_site())
