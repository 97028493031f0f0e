"""Large weights of 4 or 2 bits stay packed, in memory or in their file, until a run needs them."""

import gc
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest

import opdock as od
import opdock.onnx
from support import graphs

CAST_AND_RETURNED = (
    "(float[1] x) => (float[] y, int4[] z) { v = Cast<to=1>(w)  y = Mul(v, x)  z = Identity(w) }"
)
ONE = {"x": np.float32([1])}


def drawn(name, *shape):
    bits = (ml_dtypes.finfo if "float" in name else ml_dtypes.iinfo)(name).bits
    return np.random.default_rng(0).integers(2**bits, size=shape, dtype=np.uint8).view(name)


def stored(proto, form, folder):
    """Return what `load` takes for a model in this form."""
    if form == "integers":
        (tensor,) = proto.graph.initializer
        tensor.int32_data.extend(tensor.raw_data)
        tensor.ClearField("raw_data")
    if form in ("file", "external"):
        onnx.save(proto, folder / "m.onnx", save_as_external_data=form == "external")
        return folder / "m.onnx"
    return proto.SerializeToString() if form == "bytes" else proto


@pytest.mark.parametrize("form", ["message", "integers", "bytes", "file", "external"])
@pytest.mark.parametrize("name", ["int4", "uint4", "float4_e2m1fn", "int2", "uint2"])
def test_they_give_their_elements_and_take_no_more_room_than_their_bytes(tmp_path, name, form):
    w = drawn(name, 1025, 1023)  # the last byte is not full
    proto = graphs.model_from(CAST_AND_RETURNED, 25, w=w)
    packed_bytes = len(proto.graph.initializer[0].raw_data)
    source = stored(proto, form, tmp_path)
    with od.open("cpu_ref", fallback="error") as device:
        y, z = opdock.onnx.load(source, device).run(ONE).values()
        tracemalloc.start()
        try:
            model = opdock.onnx.load(source, device)
            model.run(ONE, outputs=["z"])
            gc.collect()
            kept_bytes, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert (z.dtype, z.tobytes()) == (w.dtype, w.tobytes())
    np.testing.assert_array_equal(y, w.astype(np.float32), strict=True)
    assert kept_bytes < 1.4 * packed_bytes


@pytest.mark.parametrize("form", ["file", "external"])
def test_they_stay_in_a_large_file_which_no_later_run_reads(real, tmp_path, form):
    text = "(float[n] x) => (float[] y, int4[] z) { v = Cast<to=1>(w)  y = Mul(v, x)  z = Identity(u) }"
    w, u = drawn("int4", 2**18, 1), drawn("uint4", 2**25).view("int4")
    path = stored(graphs.model_from(text, 21, w=w, u=u), form, tmp_path)
    tracemalloc.start()
    try:
        model = opdock.onnx.load(path, real, cache_bytes=0)
        assert tracemalloc.get_traced_memory()[0] < 2**22
    finally:
        tracemalloc.stop()
    model.run(ONE)
    for each in tmp_path.iterdir():
        each.write_bytes(b"")
    y, z = model.run({"x": np.float32([1, 2])}).values()
    np.testing.assert_array_equal(y, w.astype(np.float32) * [1, 2])
    assert z.tobytes() == u.tobytes()


@pytest.mark.parametrize("form", ["message", "file", "external"])
def test_too_few_bytes_are_refused(tmp_path, form):
    proto = graphs.model_from(CAST_AND_RETURNED, 21, w=drawn("int4", 2**18))
    proto.graph.initializer[0].dims[0] += 1
    with pytest.raises(od.ModelError, match="the data of 'w' does not fit its shape"):
        opdock.onnx.load(stored(proto, form, tmp_path))


def test_a_constant_node_may_hold_them(real):
    proto, w = graphs.model_from(CAST_AND_RETURNED, 21), drawn("int4", 2**14 + 1)
    proto.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(w))
    )
    np.testing.assert_array_equal(opdock.onnx.load(proto, real).run(ONE)["y"], w.astype(np.float32))
