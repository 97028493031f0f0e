"""Require llvmlite, which compiles and loads kernels, and Numba, which compiles the native runtime."""

import importlib.util

from opdock import plugin


def require_llvmlite() -> None:
    """Raise `BackendError` unless binaries can be loaded."""
    if not importlib.util.find_spec("llvmlite"):
        raise plugin.BackendError(
            "backend 'numba_fast' needs Numba, and llvmlite is not installed; "
            "install opdock with its `fast` extra, as in: pip install '.[fast]'. "
            "To run only packages and kernel stores that are already built, the `prebuilt` extra is enough"
        )


def has_numba() -> bool:
    """Return whether Numba is installed, without importing it."""
    return importlib.util.find_spec("numba") is not None


def require_numba(what: str) -> None:
    """Raise `BackendError` unless `what`, such as "the thread pool", can be compiled."""
    if not has_numba():
        raise plugin.BackendError(
            f"backend 'numba_fast' needs Numba to compile {what}, and numba is not installed; "
            "install opdock with its `fast` extra, as in: pip install '.[fast]', "
            "or use a package or kernel store that holds it"
        )
