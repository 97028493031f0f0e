"""Tensor syntax is captured without `stream=`, so what is not captured beside it must not pass unseen."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import opdock as od


def captured(dev, work):
    stream = dev.stream()
    with stream.capture() as graph:
        result = work(stream)
    return graph, result


@pytest.mark.parametrize("use", [lambda y: y * 2, lambda y: y + y, lambda y: y[::-1], lambda y: y.copy()])
def test_a_result_of_an_operator_that_was_not_captured_is_refused(dev, use):
    x = dev.ones(2)
    with pytest.raises(od.ArgumentError, match=r"Relu.* is not in the graph"):
        captured(dev, lambda stream: use(od.ops.relu(x)))
    graph, y = captured(dev, lambda stream: use(od.ops.relu(x, stream=stream)))
    dev.copy(x, dev.full(2, 5.0))
    graph.run()
    assert y.numpy().tolist() == use(x.numpy()).tolist()


def test_an_accumulator_from_inside_the_capture_must_be_reset_in_it(dev):
    x = dev.ones(2)

    def accumulate(is_reset):
        total = dev.zeros(2)
        if is_reset:
            total[...] = 0
        total += x + dev.ones(2)
        return total

    with pytest.raises(od.ArgumentError, match="filled only once"):
        captured(dev, lambda stream: accumulate(False))
    graph, total = captured(dev, lambda stream: accumulate(True))
    for _ in range(3):
        graph.run()
    assert total.numpy().tolist() == [2, 2]


def test_an_operator_that_accumulates_through_out_is_refused_with_its_line(dev):
    x = dev.ones(2)
    with pytest.raises(od.ArgumentError, match=rf"(?s)Add.* updates .*filled only once.*{__file__}:"):
        captured(dev, lambda stream: od.ops.add(total := dev.zeros(2), x, out=total, stream=stream))


LENGTH = 4
starts = st.integers(0, LENGTH - 2)


def run_steps(scratch, steps):
    """Set, raise or only read two elements in each step, and return them as they are after it."""
    seen = []
    for action, start in steps:
        if action == "set":
            scratch[start : start + 2] = 7
        elif action == "raise":
            scratch[start : start + 2] += 1
        seen.append(scratch[start : start + 2] * 1)
    return [*seen, scratch * 1]


@given(st.lists(st.tuples(st.sampled_from(["set", "read", "raise"]), starts), max_size=5))
@example([("read", 0), ("raise", 0)])
@example([("set", 0), ("raise", 1)])
@example([("set", 0), ("raise", 0), ("read", 2)])
def test_a_capture_is_refused_exactly_if_its_second_run_would_differ(steps):
    on_host = np.zeros(LENGTH, np.float32)
    first, second = ([x.tolist() for x in run_steps(on_host, steps)] for _ in range(2))
    with od.open("numba_fast") as dev:
        try:
            graph, results = captured(dev, lambda stream: run_steps(dev.zeros(LENGTH), steps))
        except od.ArgumentError as error:
            assert "filled only once" in str(error)  # noqa: PT017
            assert first != second
            return
        graph.run()
        graph.run()
        assert [x.numpy().tolist() for x in results] == first


@pytest.mark.parametrize(
    "use",
    [
        lambda x, at: x[at],
        lambda x, at: x[at + 1],
        lambda x, at: x[:at],
        lambda x, at: x.reshape(at, -1),
        lambda x, at: x.__setitem__(at, 0),
    ],
)
def test_a_tensor_is_no_index_in_a_capture(dev, use):
    x, at = dev.ones((4, 2)), dev.tensor(1)
    with pytest.raises(od.ArgumentError, match="keep for every run") as refusal:
        captured(dev, lambda stream: use(x, at))
    assert refusal.value.code == od.Status.NOT_CAPTURABLE


def test_only_the_bytes_that_hold_an_outside_result_are_refused(dev):
    x, rows = dev.ones(2), dev.full((2, 2), 3.0)

    def double(row, is_overwritten=False):
        od.ops.relu(x, out=rows[0])
        if is_overwritten:
            rows[...] = 5
        return rows[row] * 2

    with pytest.raises(od.ArgumentError, match="is not in the graph"):
        captured(dev, lambda stream: double(0))
    for arguments, expected in ([1], [6, 6]), ([0, True], [10, 10]):
        graph, y = captured(dev, lambda stream, arguments=arguments: double(*arguments))
        dev.synchronize()
        graph.run()
        assert y.numpy().tolist() == expected


def test_an_accumulator_from_an_inner_capture_is_refused_in_the_outer_one(dev):
    def accumulate(stream):
        _, total = captured(dev, lambda inner: dev.zeros(2))
        total += 1

    with pytest.raises(od.ArgumentError, match="filled only once"):
        captured(dev, accumulate)


def test_the_copy_of_a_host_tensor_is_captured(dev):
    x = dev.tensor([1], on_host=True)
    graph, y = captured(dev, lambda stream: x.copy())
    with pytest.raises(od.CheckError, match="only captured"):
        y.numpy()
    dev.copy(x, [2])
    graph.run()
    assert (y.on_host, y.item()) == (True, 2)
