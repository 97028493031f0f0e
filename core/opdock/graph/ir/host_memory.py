"""Turn a lack of memory on the host into an error that names the cause."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from opdock.plugin import HostMemory, OutOfMemoryError

_ALWAYS_FITS = 2**24
"""Reading the host's limit takes a few files, which an array of up to so many bytes is not worth."""


def require_room(what: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Refuse an array that is larger than the host's memory, or than its container's limit.

    The system may grant such an allocation, and then kill the process that fills it.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > _ALWAYS_FITS and nbytes > (host_bytes := HostMemory.memory_bytes()):
        raise OutOfMemoryError(
            f"{what} is {dtype}{list(shape)}, and this host has no room for {nbytes:,} bytes "
            f"in its {host_bytes:,}; use smaller tensors"
        )


@contextmanager
def host_memory_errors(action: str) -> Iterator[None]:
    """Raise OutOfMemoryError in place of any other MemoryError. `action` is as in "run the model"."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except MemoryError as error:
        detail = f" ({error})" if str(error) else ""
        raise OutOfMemoryError(f"the host has no room to {action}{detail}; use smaller tensors") from error
