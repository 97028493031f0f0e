"""Describe the host's processor, on whose vector width the backends that run there must agree."""

import os
import platform
from functools import cache

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from opdock.plugin.errors import ArgumentError
from opdock.plugin.toolchains import Target

_WIDTH_OF_LEVEL = {"x86-64-v3": 8, "x86-64-v4": 16}
_LEVELS = {"X86_V2": "x86-64-v2", "X86_V3": "x86-64-v3", "X86_V4": "x86-64-v4"}
"""These are the names that NumPy and C compilers have for the levels of x86-64."""


@cache
def native_vector_width() -> int:
    """Return the number of float32 lanes in a vector register of the processor that kernels are built for.

    That is the level which `OPDOCK_CPU` names, or else this processor. Both are read once in a process.

    Raises:
        ArgumentError: `OPDOCK_CPU` names no known level.
    """
    if level := _requested_level():
        return _WIDTH_OF_LEVEL[level]
    # NumPy has asked the processor and the system already, and is there when no compiler is.
    features = _multiarray_umath.__cpu_features__
    if features.get("AVX512F"):
        return 16
    return 8 if features.get("AVX") else 4


def host_target(convention: str) -> Target:
    """Return the target of binaries that are compiled for this machine, or for the level of `OPDOCK_CPU`.

    Args:
        convention: A name for how your binaries are called. Change it if old ones can no longer run.

    Returns:
        On x86-64, its `cpu` is a level as `-march` takes it, and its `features` are the levels up to that.
        Elsewhere it has no features, and stands for any processor of its architecture.

    Raises:
        ArgumentError: `OPDOCK_CPU` names no level that this processor has.
    """
    levels = [level for name, level in _LEVELS.items() if _multiarray_umath.__cpu_features__.get(name)]
    if wanted := _requested_level():
        if wanted not in levels:
            raise ArgumentError(f"OPDOCK_CPU is {wanted!r}, which this processor lacks; unset it")
        del levels[levels.index(wanted) + 1 :]
    abi = f"{platform.machine()}-{platform.system().lower()}/{convention}"
    return Target(abi=abi, cpu=levels[-1] if levels else platform.machine(), features=tuple(levels))


def _requested_level() -> str:
    level = os.environ.get("OPDOCK_CPU", "").strip().lower().replace("_", "-")
    if level and level not in _WIDTH_OF_LEVEL:
        raise ArgumentError(f"OPDOCK_CPU is {level!r}; unset it, or choose from {', '.join(_WIDTH_OF_LEVEL)}")
    return level
