"""Tensor syntax is captured without `stream=`, so what is not captured beside it must not pass unseen."""

import pytest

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
