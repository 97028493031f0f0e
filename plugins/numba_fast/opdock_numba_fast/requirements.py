"""Loading binaries needs llvmlite. Only compiling them needs Numba."""

import importlib.util

from opdock import plugin


def require_package(name: str) -> None:
    if not importlib.util.find_spec(name):
        raise plugin.BackendError(
            f"backend 'numba_fast' needs Numba, and {name} is not installed; "
            "install opdock with its `fast` extra, as in: pip install '.[fast]'"
        )
