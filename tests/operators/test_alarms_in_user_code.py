"""An exception from a signal handler is not taken for a fault of the user's function that it lands in."""

import signal

import numpy as np
import pytest

import opdock as od
from support import kernels


@pytest.fixture
def ring():
    """Give a function that makes a signal's handler raise `TimeoutError` at once."""

    def handler(number, frame):
        raise TimeoutError("the alarm rang")

    earlier = signal.signal(signal.SIGUSR1, handler)
    yield lambda: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, earlier)


@pytest.mark.parametrize("place", ["shape rule", "tiling"])
def test_it_comes_out_as_it_is(ring, place):
    def shape_rule(x):
        if place == "shape rule":
            ring()
        return x

    @od.operator("OnesWithAlarm", shape=shape_rule)
    def ones(x):
        return np.ones_like(x)

    @ones.implement({0: kernels.fill})
    def tiling(call):
        ring()

    with od.open("cpu_ref") as dev, pytest.raises(TimeoutError, match=r"^the alarm rang"):
        ones(dev.tensor([0]))
