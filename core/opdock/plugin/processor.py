"""The vector width of the host's processor, which backends that run on the host must agree on."""

import os
from functools import cache

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from opdock.plugin.errors import ArgumentError

_WIDTH_OF_LEVEL = {"x86-64-v3": 8, "x86-64-v4": 16}


@cache
def native_vector_width() -> int:
    """Return the number of float32 lanes in a vector register of the processor that kernels are built for.

    That is the level which `OPDOCK_CPU` names, or else this processor. Both are read once in a process.

    Raises:
        ArgumentError: `OPDOCK_CPU` names no known level.
    """
    level = os.environ.get("OPDOCK_CPU", "").strip().lower().replace("_", "-")
    if level in _WIDTH_OF_LEVEL:
        return _WIDTH_OF_LEVEL[level]
    if level:
        raise ArgumentError(f"OPDOCK_CPU is {level!r}; unset it, or choose from {', '.join(_WIDTH_OF_LEVEL)}")
    # NumPy has asked the processor and the system already, and is there when no compiler is.
    features = _multiarray_umath.__cpu_features__
    if features.get("AVX512F"):
        return 16
    return 8 if features.get("AVX") else 4
