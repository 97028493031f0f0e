"""Show what backends report while they compile."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_COMPILE_LOG = logging.getLogger("opdock.compile")


@contextmanager
def compile_progress(wanted: bool | None) -> Iterator[None]:
    """Print to standard error meanwhile. None asks for that only on a terminal."""
    if wanted is None:
        wanted = sys.stderr is not None and sys.stderr.isatty()
    if not wanted or _COMPILE_LOG.isEnabledFor(logging.INFO):  # then someone is showing it already
        yield
        return
    handler, level = logging.StreamHandler(), _COMPILE_LOG.level
    _COMPILE_LOG.addHandler(handler)
    _COMPILE_LOG.setLevel(logging.INFO)
    try:
        yield
    finally:
        _COMPILE_LOG.setLevel(level)
        _COMPILE_LOG.removeHandler(handler)
