import numpy as np
import pytest

import opdock as od
import support
from support import kernels


def test_a_graph_runs_only_when_asked_and_reads_fresh_contents(dev):
    x, y, stream = dev.tensor([1]), dev.tensor([0]), dev.stream()
    with stream.capture() as graph:
        doubled = od.ops.add(x, x, stream=stream)
        dev.launch(kernels.fold_in, doubled, y, 1, stream=stream)
    del doubled
    assert y.numpy() == [0]
    graph.run(stream=stream)
    assert y.numpy() == [3]
    x.copy_from([10])
    graph.run()
    assert y.numpy() == [3 * 31 + 21]


def test_a_graph_can_be_captured_into_another(dev):
    counts, stream = dev.tensor([0]), dev.stream()
    with stream.capture() as inner:
        dev.launch(kernels.count_blocks, counts, block_dim=3, stream=stream)
    with stream.capture() as outer:
        inner.run(stream)
        inner.run(stream)
    outer.run(stream)
    outer.run(stream)
    assert counts.numpy() == [12]


def test_a_failure_in_a_graph_names_both_sites_and_spares_earlier_steps(dev):
    x, early, late, stream = dev.tensor([0]), dev.tensor([0]), dev.tensor([0]), dev.stream()
    with stream.capture() as graph:
        dev.launch(kernels.fill, early, 4, stream=stream)
        captured = support.next_line()
        dev.launch(kernels.positive_copy, x, late, stream=stream)
    launched = support.next_line()
    graph.run()
    with pytest.raises(od.LaunchError) as failure:
        late.numpy()
    assert str(failure.value).endswith(f"launched at {launched}, captured at {captured}")
    assert early.numpy() == [4]
    x.copy_from([6])
    graph.run()
    assert late.numpy() == [6]


def test_a_graph_refuses_to_run_on_freed_memory(dev):
    y, stream = dev.empty(1, np.int64), dev.stream()
    with stream.capture() as graph:
        dev.launch(kernels.fill, y, 1, stream=stream)
    y.free()
    with pytest.raises(od.CheckError, match="freed"):
        graph.run()


def test_illegal_captures(dev):
    stream, event = dev.stream(), dev.default_stream.record()
    with pytest.raises(od.ArgumentError, match="default stream"), dev.default_stream.capture():
        pass
    for action in (
        stream.synchronize,
        stream.record,
        lambda: stream.wait(event),
        lambda: stream.capture().__enter__(),
    ):
        with pytest.raises(od.ArgumentError, match="during its capture"), stream.capture() as graph:
            action()
        with pytest.raises(od.ArgumentError, match="capture failed"):
            graph.run()
    y = dev.tensor([0])
    dev.launch(kernels.fill, y, 1, stream=stream)
    assert y.numpy() == [1]
