"""Help to compare numba_fast's sums bit for bit, with each access checked."""

from contextlib import contextmanager

import numpy as np
import pytest

import opdock as od
from support.graphs import normal


@contextmanager
def bounds_checked_device(vector_width):
    """Open numba_fast on three threads, with vectors of this width and a check on each access."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"THREADS": "3", "CHECK": "bounds", "VECTOR_WIDTH": vector_width}.items():
            patch.setenv(f"OPDOCK_{name}", value)
        with od.open("numba_fast", fallback="error") as device:
            yield device


def whole(*shape):
    """Return small whole numbers, for which every order of summing gives the same bits."""
    return np.round(2 * normal(*shape))
