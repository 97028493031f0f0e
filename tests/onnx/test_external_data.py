"""Tensors whose data lie in other files than the model's."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import opdock as od
import opdock.onnx
from support import graphs

SUM = "(float[2] x) => (float[2] y) { y = Add(x, w) }"
X = {"x": np.float32([1, 2])}


@pytest.fixture
def device():
    with od.open("cpu_ref", fallback="allow") as opened:
        yield opened


def save_externally(proto, path, location="weights"):
    options = {"location": location, "size_threshold": 0, "convert_attribute": True}
    onnx.save(proto, path, "protobuf", save_as_external_data=True, **options)
    return path


def assert_adds(path, device):
    assert opdock.onnx.load(path, device).run(X)["y"].tolist() == [11, 22]


def test_it_is_read_from_beside_the_model(tmp_path, device):
    path = save_externally(graphs.model_from(SUM, w=np.float32([10, 20])), tmp_path / "model.onnx")
    assert_adds(path, device)
    (tmp_path / "weights").write_bytes(bytes(7))
    with pytest.raises(od.ModelError, match="ends at byte 8, but 'weights' has 7"):
        opdock.onnx.load(path, device)
    (tmp_path / "weights").unlink()
    with pytest.raises(od.ModelError, match=r"external data.*is missing"):
        opdock.onnx.load(path, device)


def test_it_may_be_a_link_as_in_a_hub_cache_but_not_leave_the_folder(tmp_path, device):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    for folder in (blobs, snapshot):
        folder.mkdir()
    proto = graphs.model_from(SUM, w=np.float32([10, 20]))
    (snapshot / "model.onnx").symlink_to(save_externally(proto, blobs / "1"))
    (snapshot / "weights").symlink_to((blobs / "weights").rename(blobs / "2"))
    assert_adds(snapshot / "model.onnx", device)
    proto.graph.initializer[0].external_data[0].value = "../blobs/2"
    (snapshot / "other.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(od.ModelError, match="leaves the model's folder"):
        opdock.onnx.load(snapshot / "other.onnx", device)


@pytest.mark.parametrize("has_lengths", [True, False])
def test_tensors_of_every_size_and_packing_share_a_file(tmp_path, device, has_lengths):
    dtypes = [np.float32, np.bool_, np.complex64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.int64]
    dtypes += [ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.float4_e2m1fn]
    arrays = {
        f"w{np.dtype(dtype)}_{len(shape)}": (np.arange(1, np.prod(shape) + 1) % 3)
        .astype(dtype)
        .reshape(shape)
        for dtype in dtypes
        for shape in [(2, 0), (), (5,)]
    }
    proto = graphs.model_from(f"() => ({', '.join(arrays)}) {{ }}", 25, **arrays)
    path = save_externally(proto, tmp_path / "model.onnx")
    for tensor in proto.graph.initializer if not has_lengths else ():
        tensor.external_data.remove(next(entry for entry in tensor.external_data if entry.key == "length"))
    path.write_bytes(proto.SerializeToString())
    for got, wanted in zip(opdock.onnx.load(path, device).run({}).values(), arrays.values(), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@od.operator("AddAttributeInATest", shape=lambda x, value: x)
def add_attribute(x, *, value: np.ndarray):
    return x + value


FILL = "s = Shape(x)  c = ConstantOfShape<value = float[1] {10}>(s)"


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Constant<value = float[1] {10}>()  y = Add(x, c)",
        f"{FILL}  y = Add(x, c)",
        "y = my.AddAttributeInATest<value = float[1] {10}>(x)",
        "y = my.Function(x)",
        f"""go = Constant<value = bool {{1}}>()  y = If(go) <else_branch = a () => (b) {{ b = Neg(x) }},
            then_branch = d () => (e) {{ {FILL}  e = Add(x, c) }}>""",
        """s = SequenceConstruct(x)
            t = SequenceMap<body = b (float[2] e) => (float[2] o) <float[1] k = {10}> { o = Add(e, k) }>(s)
            y = ConcatFromSequence<axis=0>(t)""",
    ],
    ids=["Constant", "ConstantOfShape", "a custom node", "a function", "a branch", "a body's initializer"],
)
def test_an_attribute_may_be_external_and_outlives_its_file(tmp_path, device, nodes):
    proto = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17, "my": 1]>
        g (float[2] x) => (float[2] y) {{ {nodes} }}
        <domain: "my", opset_import: ["": 17]> Function (x) => (y) {{ {FILL}  y = Add(x, c) }}""")
    (tmp_path / "weights").write_bytes(np.float32([10]).tobytes())

    def externalise(nodes):
        for attribute in (attribute for node in nodes for attribute in node.attribute):
            externalise(attribute.g.node)
            for tensor in (attribute.t, *attribute.g.initializer):
                if tensor.float_data == [10]:
                    tensor.ClearField("float_data")
                    tensor.data_location = onnx.TensorProto.EXTERNAL
                    tensor.external_data.add(key="location", value="weights")

    externalise([*proto.graph.node, *proto.functions[0].node])
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    model = opdock.onnx.load(tmp_path / "model.onnx", device)
    (tmp_path / "weights").unlink()
    assert model.run(X)["y"].tolist() == [11, 12]
    with pytest.raises(od.ModelError, match="which is missing"):
        opdock.onnx.load(tmp_path / "model.onnx", device)


@pytest.mark.parametrize("size", [3, 2**16])
@pytest.mark.parametrize("is_external", [False, True])
def test_any_byte_but_0_of_a_stored_bool_is_true(tmp_path, real, size, is_external):
    proto = graphs.model_from("(bool[1] x) => (float[] y) { a = And(x, w)  y = Cast<to=1>(a) }")
    proto.graph.initializer.append(
        helper.make_tensor("w", onnx.TensorProto.BOOL, [size], b"\2" * size, raw=True)
    )
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=is_external, size_threshold=0)
    assert (opdock.onnx.load(tmp_path / "model.onnx", real).run({"x": [True]})["y"] == 1).all()
