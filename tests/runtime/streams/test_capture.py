import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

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
    dev.copy(x, [10])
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
    dev.copy(x, [6])
    graph.run()
    assert late.numpy() == [6]


def test_a_graph_refuses_to_run_on_freed_memory(dev):
    y, stream = dev.empty(1, np.int64), dev.stream()
    with stream.capture() as graph:
        dev.launch(kernels.fill, y, 1, stream=stream)
    y.free()
    with pytest.raises(od.CheckError, match="freed"):
        graph.run()


def test_streams_join_a_capture_through_its_events(dev):
    origin, left, right = dev.stream(), dev.stream(), dev.stream()
    x, a, b = dev.tensor([0]), dev.tensor([0]), dev.tensor([0])
    with origin.capture() as graph:
        dev.launch(kernels.count_blocks, x, stream=origin)
        left.wait(origin.record())
        od.ops.add(x, x, out=a, stream=left)
        right.wait(left.record())
        right.copy(b, a)
        origin.wait(right.record())  # which covers left's work too
        od.ops.add(b, x, out=x, stream=origin)
    assert (x.numpy(), left.query()) == ([0], True)
    graph.run()
    graph.run()
    assert x.numpy() == [12]


def captured_elsewhere(dev, stream):
    with (other := dev.stream()).capture():
        stream.wait(other.record())


def left_unjoined(dev, stream):
    side = dev.stream()
    side.wait(stream.record())
    joined_too_early = side.record()
    side.memset(dev.empty(1), 0)
    stream.wait(joined_too_early)


ILLEGAL = {
    "synchronize": (lambda dev, stream: stream.synchronize(), 107027),
    "query": (lambda dev, stream: stream.query(), 107027),
    "synchronize the device": (lambda dev, stream: dev.synchronize(), 107027),
    "capture again": (lambda dev, stream: stream.capture().__enter__(), 107027),
    "time": (lambda dev, stream: stream.record(timing=True), 107027),
    "wait for a notify": (lambda dev, stream: stream.wait(od.Notify()), 107027),
    "synchronize an event": (lambda dev, stream: stream.record().synchronize(), 107028),
    "query an event": (lambda dev, stream: stream.record().query(), 107028),
    "wait for an outside event": (lambda dev, stream: stream.wait(dev.default_stream.record()), 107024),
    "wait for another capture": (captured_elsewhere, 107024),
    "join the default stream": (lambda dev, stream: dev.default_stream.wait(stream.record()), 107031),
    "read a result": (lambda dev, stream: od.ops.relu(dev.tensor([1]), stream=stream).numpy(), 107030),
    "a data-dependent shape": (lambda dev, stream: od.ops.nonzero(dev.tensor([1]), stream=stream), 107030),
    "copy to an array": (lambda dev, stream: stream.copy(np.zeros(1), dev.tensor([1.0])), 107041),
    "leave a stream unjoined": (left_unjoined, 107025),
}


@pytest.mark.parametrize("case", ILLEGAL)
def test_an_illegal_capture_gives_no_graph_and_frees_the_stream(dev, case):
    (action, code), stream = ILLEGAL[case], dev.stream()
    with pytest.raises(od.ArgumentError) as refusal, stream.capture() as graph:
        action(dev, stream)
    assert refusal.value.code == code
    with pytest.raises(od.ArgumentError, match="capture failed"):
        graph.run()
    assert od.ops.relu(dev.tensor([1]), stream=stream).numpy() == [1]


def test_an_illegal_call_that_is_caught_still_spoils_the_capture(dev):
    stream = dev.stream()
    with (
        pytest.raises(od.ArgumentError, match="invalid, since cannot query"),
        stream.capture(),
        contextlib.suppress(od.Error),
    ):
        stream.query()


def test_the_default_stream_and_events_of_a_finished_capture(dev):
    with pytest.raises(od.ArgumentError, match="default stream"), dev.default_stream.capture():
        pass
    with (stream := dev.stream()).capture():
        event = stream.record()
    with pytest.raises(od.ArgumentError, match="has ended"):
        dev.stream().wait(event)


def test_a_capture_ends_cleanly_while_another_thread_uses_the_stream(dev):
    stream, counts, graphs = dev.stream(), dev.tensor([0]), []
    with ThreadPoolExecutor(1) as thread:
        launches = thread.submit(
            lambda: [dev.launch(kernels.count_blocks, counts, stream=stream) for _ in range(2000)]
        )
        while not launches.done():
            with stream.capture() as graph:
                time.sleep(0)
            graphs.append(graph)
    for graph in graphs:
        graph.run(stream)
    assert counts.numpy() == [2000]
