"""Large weights are read around protobuf's parser, and may be used where they lie."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import opdock as od
import opdock.onnx
from support import assert_close, graphs
from support.graphs import normal

SIZES = st.sampled_from([1, 2**14 - 1, 2**14, 2**16 + 1])
DTYPES = st.sampled_from([np.float32, np.float16, np.int64, np.bool_, ml_dtypes.int4, np.complex64])


def returning(tensors, **fields):
    outputs = [helper.make_tensor_value_info(f"y{x.name}", x.data_type, x.dims) for x in tensors]
    nodes = [helper.make_node("Identity", [x.name], [f"y{x.name}"]) for x in tensors]
    graph = helper.make_graph(nodes, "weights", [], outputs, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], **fields)


@given(st.lists(st.tuples(SIZES, DTYPES), min_size=1, max_size=3), st.booleans(), st.booleans())
def test_a_file_gives_what_protobuf_reads_from_it(tmp_path, kinds, is_wordy, is_in_two_parts):
    random = np.random.default_rng(0)
    tensors = [
        numpy_helper.from_array(random.integers(-7, 7, size).astype(dtype), str(number))
        for number, (size, dtype) in enumerate(kinds)
    ]
    model = returning(tensors, doc_string="word " * 2**15 * is_wordy)
    rest = onnx.ModelProto()
    if is_in_two_parts:  # protobuf merges messages that follow each other
        rest.graph.initializer.append(model.graph.initializer.pop())
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString() + rest.SerializeToString())
    with od.open("cpu_ref") as dev:
        got = opdock.onnx.load(path, dev).run({})
    for tensor in onnx.load(path).graph.initializer:
        np.testing.assert_array_equal(got[f"y{tensor.name}"], numpy_helper.to_array(tensor), strict=True)


@given(st.data())
def test_a_cut_or_damaged_file_runs_or_raises_one_of_our_errors(tmp_path, data):
    model = graphs.model_from("(float[1] x) => (float[] y) { y = Add(x, w) }", w=normal(2**15))
    content = bytearray(model.SerializeToString())
    place = data.draw(st.integers(0, 100) | st.integers(len(content) - 100, len(content) - 1))
    content[place:] = (
        b"" if data.draw(st.booleans()) else data.draw(st.binary(max_size=1)) + content[place + 1 :]
    )
    (path := tmp_path / "m.onnx").write_bytes(content)
    with od.open("cpu_ref", fallback="allow") as dev:
        try:
            got = opdock.onnx.load(path, dev).run({"x": np.float32([0])})
        except od.Error:
            return
        for ours, theirs in zip(
            got.values(),
            opdock.onnx.load(onnx.load(path), dev).run({"x": np.float32([0])}).values(),
            strict=True,
        ):
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("is_external", [False, True])
def test_they_outlive_their_file_and_no_output_shares_them(dev, tmp_path, is_external):
    w, x = normal(200, 100), normal(100)
    model = graphs.model_from(
        "(float[100] x) => (float[] y, float[] z) { y = Add(x, w) z = Identity(w) }", w=w
    )
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=is_external)
    loaded = opdock.onnx.load(tmp_path / "m.onnx", dev)
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    for _ in range(2):
        y, z = loaded.run({"x": x}).values()
        assert_close(y, x + w, 0)
        assert_close(z, w, 0)
        y[...] = z[...] = 0


def test_they_count_as_the_devices_memory(real, tmp_path):
    model = graphs.model_from("(int64[1] i) => (float[] y) { y = Gather(w, i) }", w=normal(2**19))
    onnx.save(model, path := tmp_path / "m.onnx")
    with opdock.onnx.load(path, real) as loaded:
        loaded.run({"i": [1]})
        assert real.memory_stats().allocated >= 2**21
    assert real.memory_stats().allocated == 0
    real.set_memory_limit(2**20)
    with pytest.raises(od.OutOfMemoryError):
        opdock.onnx.load(path, real).run({"i": [1]})


def test_the_run_that_packs_large_weights_can_be_profiled():
    x, w = graphs.normal(2, 600), graphs.normal(600, 600)
    with od.open("numba_fast") as dev, dev.profile() as profile:
        got = opdock.onnx.load(graphs.one_node("MatMul", x, w), dev).run({"x": x})["y"]
    np.testing.assert_allclose(got, x @ w, atol=1e-3)
    assert "TransData" in {record.name for record in profile.records}
