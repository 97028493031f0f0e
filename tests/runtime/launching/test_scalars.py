"""The numbers of a launch are given to it as it is queued, and are no part of what is prepared."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock as od
import support
from opdock_numba_fast.queues import NativeScheduler
from support import kernels


@od.kernel(atomic_clean={"integers": 0})
def note(block: od.Block, a: int, table: od.In, b: float, integers: od.Out, c: int, floats: od.Out) -> None:
    """Its numbers lie before, between and after its buffers, and it is not the first of its commands."""
    integers.atomic_add(0, a)
    integers.atomic_add(1, c)
    integers.atomic_add(2, table[table.size - 1])
    floats[0] = b


INTEGERS = st.integers(-(2**63), 2**63 - 1)
NUMBERS = st.tuples(INTEGERS, st.floats(), INTEGERS, st.lists(st.integers(0, 2), min_size=1, max_size=2))


@pytest.mark.parametrize("setting", ["plain", "held", "profile", "dump", "graph", "graph in a graph"])
def test_each_queued_launch_keeps_its_own_numbers(dev, setting, tmp_path):
    stream, config = dev.stream(), od.LaunchConfig(dump=setting in ("dump", "graph in a graph"))

    @settings(max_examples=8)
    @given(st.lists(NUMBERS, min_size=2, max_size=4))
    def check(launches):
        integers, floats = dev.zeros((len(launches), 3), np.int64), dev.zeros((len(launches), 1), np.float64)
        with contextlib.ExitStack() as stack:
            if setting == "held":
                stream.wait(gate := od.Notify())
                stack.callback(dev.default_stream.signal, gate)
            elif setting in ("profile", "dump"):
                stack.enter_context(dev.profile() if setting == "profile" else dev.dump(tmp_path))
            elif setting != "plain":
                graph = stack.enter_context(stream.capture())
            for row, (a, b, c, table) in enumerate(launches):
                dev.launch(note, a, (*table,), b, integers[row], c, floats[row], stream=stream, config=config)
        if setting == "graph in a graph":
            with stream.capture() as outer:
                graph.run(stream)
            graph = outer
        if "graph" in setting:
            dev.launch(note, 0, (*table,), 0.5, integers[0], 0, floats[0], stream=stream, config=config)
            with dev.dump(tmp_path):
                graph.run(stream)
        assert integers.numpy().tolist() == [[a, c, table[-1]] for a, _, c, table in launches]
        assert floats.numpy().tobytes() == np.float64([b for _, b, _, _ in launches]).tobytes()

    check()


def test_one_prepared_launch_serves_every_value(monkeypatch):
    prepared, prepare = [], NativeScheduler.prepare_unbound
    monkeypatch.setattr(
        NativeScheduler, "prepare_unbound", lambda *args: (prepared.append(args), prepare(*args))[1]
    )
    with od.open("numba_fast") as dev:
        rows = dev.zeros((500, 1), np.int64)
        with support.blocked(dev):
            prepared.clear()
            for number, row in enumerate(rows):
                dev.launch(kernels.fill, row, number)
        assert (len(prepared), rows.numpy().ravel().tolist()) == (1, [*range(500)])


@pytest.mark.parametrize("factor", [3, True, np.float16(0.5), np.int8(-2), -0.0])
def test_a_prepared_launch_converts_each_kind_of_number(dev, factor):
    x, y = dev.tensor([2.0]), dev.tensor([0.0])
    dev.launch(kernels.scale, x, y, 1.5)
    dev.launch(kernels.scale, x, y, factor)
    assert repr(y.item()) == repr(2.0 * float(factor))


@pytest.mark.parametrize("value", [2**63, 1.0, "1", None])
def test_a_prepared_launch_still_refuses_a_number_that_does_not_fit(dev, value):
    y = dev.tensor([0])
    dev.launch(kernels.fill, y, 1)
    with pytest.raises(od.ArgumentError, match="fits 64 bits"):
        dev.launch(kernels.fill, y, value)
    assert y.item() == 1
