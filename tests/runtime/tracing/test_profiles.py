import json
import time

import numpy as np
import pytest

import opdock as od
import opdock.onnx
from opdock import ops
from support import graphs, kernels


@od.kernel
def count_up(block: od.Block, y: od.Out) -> None:
    for i in block.range(y.size):
        y[i] = i


def test_it_holds_what_was_queued_inside_in_order_and_by_stream(dev):
    x, y, side = dev.tensor(np.ones(100, np.float32)), dev.empty(100, np.int64), dev.stream()
    plan = ops.relu.plan(x)
    with side.capture() as graph:
        plan.run(stream=side)
    ops.exp(x)
    began = time.monotonic()
    with dev.profile() as profile:
        dev.launch(count_up, y, block_dim=2, config=od.LaunchConfig(engine="vector"))
        dev.default_stream.call(time.sleep, 0.02)
        dev.default_stream.memset(x, 0)
        dev.synchronize()
        graph.run(side)
        assert y.numpy().tolist() == list(range(100))
    elapsed = time.monotonic() - began
    ops.exp(x).numpy()

    queued = [each for each in profile.records if each.stream != "host"]
    launch, callback, fill, relu = queued
    assert [(each.name, each.kind) for each in queued] == [
        ("count_up", "launch"), ("callback sleep", "other"), ("a memset", "copy"), ("Relu", "launch")
    ]  # fmt: skip
    assert (launch.block_dim, launch.placement, launch.config.engine) == (2, "device", od.Engine.VECTOR)
    assert launch.stream == fill.stream != relu.stream
    assert callback.duration >= 0.02
    edges = [0, *(edge for each in queued for edge in (each.start, each.start + each.duration)), elapsed]
    assert edges == sorted(edges)
    assert [each.name for each in profile.records if each.stream == "host"] == ["a copy to the host"]


def test_a_scheduler_that_keeps_no_time_is_timed_by_the_host():
    with od.open("opaque") as dev:
        x, y = dev.tensor(np.float32([-1, 2])), dev.empty(2)
        with dev.profile() as profile:
            dev.launch(kernels.scale, x, y, 2.0)
        assert y.numpy().tolist() == [-2, 4]
    assert [(each.name, each.placement, each.duration > 0) for each in profile.records] == [
        ("scale", "device", True)
    ]


def test_a_failed_launch_is_raised_and_left_out(real):
    x, indices = real.tensor(np.float32([1, 2])), real.tensor([5])
    with pytest.raises(od.LaunchError, match="out of range"), real.profile() as profile:  # noqa: PT012
        ops.relu(x)
        ops.gather(x, indices)
    assert [each.name for each in profile.records] == ["Relu"]
    with real.profile(), pytest.raises(od.ArgumentError, match="open already"), real.profile():
        pass


def test_a_models_table_and_trace_name_kernels_fallbacks_and_nodes(tmp_path):
    hostile = 'a"\x1b[2J\n{0}/é'
    proto = graphs.model_from("(float[4, 4] x) => (float y) { a = Softmax(x)  y = Det(a) }")
    proto.graph.node[0].name = hostile
    with od.open("numba_fast", fallback="allow") as dev:
        model = opdock.onnx.load(proto, dev)
        with dev.profile() as profile:
            for _ in range(3):
                model.run({"x": graphs.normal(4, 4)})
    rows = {line.split()[0]: line.split()[1:5] for line in str(profile).splitlines()}
    assert rows["Softmax"] == ["softmax_rows", "0", "device", "3"]
    assert rows["Det"] == ["onnx.reference", "-", "fallback", "3"]

    profile.write_trace(tmp_path / "a trace.json")
    events = json.loads((tmp_path / "a trace.json").read_text())["traceEvents"]
    tracks = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    slices = [each for each in events if each["ph"] == "X"]
    assert {(each["cat"], tracks[each["tid"]] == "host") for each in slices} == {
        ("copy", True),
        ("launch", False),
    }
    assert [each["args"]["node"] for each in slices if each["cat"] == "launch"] == [hostile, "y"] * 3
    assert sum(each["dur"] for each in slices) == pytest.approx(
        sum(r.duration for r in profile.records) * 1e6
    )
