"""The tuned kernels that shuffle lanes are right on vectors wider than any that numba_fast has."""

import pytest

import opdock as od
from opdock import ops
from support import assert_close
from support.graphs import normal


@pytest.mark.parametrize("width", [32, *(pytest.param(each, marks=pytest.mark.slow) for each in (64, 128))])
def test_shuffles_reach_every_lane(width, monkeypatch):
    monkeypatch.setenv("OPDOCK_DEVICE_PROFILE", f"vector_width={width}")
    odd = width + 3
    calls = [
        (ops.transpose, [(odd, 2 * odd)], {}),
        (ops.reduce_sum, [(odd, odd)], {"axes": [1]}),
        (ops.reduce_max, [(odd, 5)], {"axes": [1]}),
        (ops.softmax, [(odd, 7)], {}),
        (ops.attention, [(1, 1, odd, 5), (1, 1, 9, 5), (1, 1, 9, 5), (odd, 9)], {}),
    ]
    with od.open("checked_tuned", fallback="error") as dev:
        for op, shapes, attrs in calls:
            arrays = [normal(*shape) for shape in shapes]
            assert_close(op(*map(dev.tensor, arrays), **attrs).numpy(), op.formula(*arrays, **attrs), 2e-6)
