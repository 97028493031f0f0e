"""Show what backends report while they compile."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from opdock.runtime.support.interrupts import WithCleanup, shielded

_COMPILE_LOG = logging.getLogger("opdock.compile")


def compile_progress(wanted: bool | None) -> AbstractContextManager[None]:
    """Return a block that names each compilation on standard error. None asks for that on a terminal."""
    if wanted is None:
        wanted = sys.stderr is not None and sys.stderr.isatty()
    if not wanted or _COMPILE_LOG.isEnabledFor(logging.INFO):  # then someone is showing it already
        return nullcontext()
    handler, level = logging.StreamHandler(), _COMPILE_LOG.level

    def show() -> None:
        _COMPILE_LOG.addHandler(handler)
        _COMPILE_LOG.setLevel(logging.INFO)

    def hide() -> None:
        _COMPILE_LOG.setLevel(level)
        _COMPILE_LOG.removeHandler(handler)

    # An interrupt can leave the lock of `logging` held, and the compiler's thread needs it.
    @contextmanager
    def showing() -> Iterator[None]:
        shielded(show)
        yield

    return WithCleanup(showing(), lambda: shielded(hide))
