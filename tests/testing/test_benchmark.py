"""`testing.benchmark`, against a clock that only the timed function and its work move."""

import itertools
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
from opdock import testing


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def advance(seconds):
        clock.now += seconds

    clock.advance = advance
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


@given(cost=st.floats(1e-5, 10), seconds=st.floats(0, 0.05))
def test_the_first_call_is_left_out_and_the_others_fill_the_time(clock, cost, seconds):
    costs = itertools.chain([100], itertools.repeat(cost))
    clock.now = 0.0
    with od.open() as dev:
        timing = testing.benchmark(lambda: clock.advance(next(costs)), dev, seconds=seconds)
    assert (timing.median, timing.min, timing.spread) == pytest.approx((cost, cost, 0), abs=1e-9)
    assert timing.calls >= 5
    assert seconds - 1e-9 <= timing.calls * cost <= seconds + 5 * max(cost, 4e-3) + 1e-9


def test_work_on_any_stream_is_waited_for(clock, dev):
    @od.operator("TakesASecond", shape=lambda x: x)
    def slow(x):
        clock.advance(1)
        return x

    x, stream = dev.ones(1), dev.stream()
    timing = testing.benchmark(lambda: slow(x, stream=stream), dev)
    assert (timing.median, timing.min, timing.calls) == (1, 1, 5)


def test_setup_comes_before_each_call_and_is_not_timed(clock):
    costs, order = iter([9, 5e-3, 1e-3, 3e-3, 2e-3, 1]), []
    timing = testing.benchmark(
        lambda: (order.append("call"), clock.advance(next(costs))),
        od.open(),
        setup=lambda: (order.append("setup"), clock.advance(7)),
    )
    assert order == ["setup", "call"] * 6
    assert repr(timing) == "<Timing median 3 ms, min 1 ms, spread 3 ms, over 5 calls>"


def test_each_time_is_shown_in_a_unit_that_suits_it():
    timing = testing.Timing(0.99996, 1.234e-5, 3.1e-7, 7936)
    assert str(timing) == "median 1 s, min 12.3 us, spread 310 ns, over 7,936 calls"


def test_a_failure_of_the_work_is_raised(real):
    x, index = real.ones(1), real.tensor([5])
    with pytest.raises(od.Error, match="Gather"):
        testing.benchmark(lambda: od.ops.gather(x, index), real)


def test_wrong_arguments_are_refused():
    dev = od.open()
    for arguments, options, message in [
        ((dev.ones(1), dev), {}, "function is of type .*Tensor; give a function"),
        ((int, "cpu_ref"), {}, "device is of type str"),
        ((int, dev), {"setup": 1}, "setup is of type int"),
        ((int, dev), {"seconds": float("nan")}, "seconds is nan"),
    ]:
        with pytest.raises(od.ArgumentError, match=message):
            testing.benchmark(*arguments, **options)
