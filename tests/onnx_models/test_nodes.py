"""Single nodes, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support import assert_close, graphs
from support.graphs import normal


def assert_node_agrees(device, op_type, x, *weights, **options):
    model = graphs.one_node(op_type, x, *weights, **options)
    assert_close(
        opdock.onnx.load(model, device).run({"x": x})["y"], graphs.oracle(model)({"x": x})["y"], 1e-5
    )


@pytest.mark.parametrize(
    ("op_type", "weights", "options"),
    [
        ("Softmax", [], {"opset": 11}),
        ("Softmax", [], {"opset": 12, "axis": 0}),
        ("Softmax", [], {"opset": 13}),
        ("Softmax", [], {"opset": 13, "axis": 1}),
        ("ReduceMean", [], {"opset": 17, "axes": [1], "keepdims": 0}),
        ("ReduceMean", [np.array([-1, 0])], {"opset": 18}),
        ("ReduceSum", [], {"opset": 11, "axes": [1]}),
        ("ReduceSum", [], {"opset": 13, "noop_with_empty_axes": 1}),
        ("Unsqueeze", [], {"opset": 11, "axes": [4, 0]}),
        ("Slice", [], {"opset": 9, "starts": [1], "ends": [-1], "axes": [2]}),
        ("Slice", [np.array([v]) for v in (-100, -200, 1, -1)], {"opset": 13}),
        ("BatchNormalization", [np.abs(normal(3, 4)) + i for i in range(4)], {"opset": 7, "spatial": 0}),
        ("LayerNormalization", [normal(4), normal(4) * 2], {"axis": 1}),
    ],
)
def test_each_node_follows_its_models_opset(real, op_type, weights, options):
    assert_node_agrees(real, op_type, normal(2, 3, 4), *weights, **options)


@st.composite
def sliding(draw):
    rank = draw(st.integers(1, 2))

    def sizes(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    attrs = {"kernel_shape": sizes(1, 3), "strides": sizes(1, 3)}
    if auto_pad := draw(st.sampled_from([None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID"])):
        # ONNX Runtime pads by a negative amount where the stride exceeds the window.
        assume(all(np.less_equal(attrs["strides"], attrs["kernel_shape"])))
        return sizes(5, 9), attrs | {"auto_pad": auto_pad}
    pads = [draw(st.integers(0, taps - 1)) for taps in attrs["kernel_shape"] * 2]
    return sizes(5, 9), attrs | {"pads": pads, "dilations": sizes(1, 2)}


@given(sliding(), st.integers(1, 3))
def test_convolutions_agree_with_onnx_runtime(real, geometry, group):
    image, attrs = geometry
    weights = normal(2 * group, 3, *attrs["kernel_shape"]), normal(2 * group)
    assert_node_agrees(real, "Conv", normal(2, 3 * group, *image), *weights, group=group, **attrs)


@settings(max_examples=150)
@given(sliding(), st.booleans(), st.booleans())
def test_pooling_agrees_with_onnx_runtime(real, geometry, ceil_mode, count_pads):
    image, attrs = geometry
    attrs |= {"ceil_mode": int(ceil_mode and "pads" in attrs), "opset": 22}
    assert_node_agrees(real, "MaxPool", normal(2, 3, *image), **attrs)
    assert_node_agrees(real, "AveragePool", normal(2, 3, *image), count_include_pad=int(count_pads), **attrs)


@pytest.mark.parametrize(
    ("nodes", "x", "weights", "wanted"),
    [
        ("y = BatchNormalization(x, one, zero, zero, var)", 300, {"var": np.float32([9e4])}, 1),
        ("c = Conv(x, w) y = Mul(c, w)", 2**-10, {"w": np.float16([[[[512]]]])}, 256),
        ("f = Flatten(x) y = Gemm<alpha=0.0009765625>(f, w)", 512, {"w": np.float16([[512]])}, 256),
        ("y = Pow(x, odd)", -1, {"odd": np.int64(2049)}, -1),
        ("f = Cast<to=1>(x) c = Conv(f, w) y = Mul(c, big)", 1, {"big": np.float32(np.inf)}, np.inf),
    ],
)
def test_nothing_overflows_on_the_way_to_a_result(real, nodes, x, weights, wanted):
    weights = {"one": np.float32([1]), "zero": np.float32([0]), "w": np.float32([[[[1]]]])} | weights
    model = graphs.model_from(f"(float16[1,1,1,1] x) => (float16[] y) {{ {nodes} }}", **weights)
    assert (
        opdock.onnx.load(model, real).run({"x": np.full((1, 1, 1, 1), x, np.float16)})["y"].item() == wanted
    )


@pytest.mark.parametrize("attrs", [{"auto_pad": "SAME"}, {"strides": [2]}, {"kernel_shape": [1, 1]}])
def test_a_window_that_makes_no_sense_is_refused(attrs):
    x = normal(1, 1, 4, 4)
    with pytest.raises(od.Error, match=f"{next(iter(attrs))} is"):
        opdock.onnx.load(graphs.one_node("Conv", x, normal(1, 1, 3, 3), **attrs)).run({"x": x})


@settings(max_examples=40)
@given(st.data())
def test_transposed_convolution_agrees_with_onnx_runtime(real, data):
    rank, groups = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2))

    def each(low, high, count=rank):
        return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    attrs = {"strides": (strides := each(1, 3)), "dilations": each(1, 2), "group": groups}
    choices = [{"pads": each(0, 1, 2 * rank)}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]
    attrs |= data.draw(st.sampled_from(choices))
    if "pads" in attrs:
        attrs["output_padding"] = [data.draw(st.integers(0, stride - 1)) for stride in strides]
    x, w = normal(2, 2 * groups, *each(3, 5)), normal(2 * groups, 3, *each(3, 4))
    assert_node_agrees(real, "ConvTranspose", x, w, normal(3 * groups), **attrs)


@pytest.mark.parametrize(
    "nodes",
    [
        "v, i = MaxPool<kernel_shape=[2,2]>(x)  y = Cast<to=1>(i)",
        "u = Unsqueeze(x, two)  y = MaxPool<kernel_shape=[3,3,3], pads=[1,1,1,1,1,1]>(u)",
        """n = Neg(x)  s = SequenceConstruct(x, x)  t = SequenceInsert(s, n, end)
            y = ConcatFromSequence<axis=0>(t)""",
        "c = Conv(x, huge)  m = Mul(c, gain)  y = Sign(m)",
        """y = Loop(two, yes) <body = g (int64[1] i, bool[1] go) => (bool[1] on, float[2] pair) {
            on = Identity(go)  a = Cast<to=1>(i)  b = Cast<to=1>(go)  pair = Concat<axis=0>(a, b) }>""",
    ],
)
def test_rare_forms_agree_with_onnx_runtime(dev, nodes):
    weights = {"two": [2], "end": 2, "yes": [True], "huge": np.full((1, 2, 1, 1), 1e20, np.float32)}
    weights["gain"] = np.float32([1e20])
    model = graphs.model_from(f"(float[1,2,3,3] x) => (float[] y) {{ {nodes} }}", **weights)
    inputs = {"x": normal(1, 2, 3, 3) * np.float32(1e-20)}
    assert_close(opdock.onnx.load(model, dev).run(inputs)["y"], graphs.oracle(model)(inputs)["y"], 1e-6)


@pytest.mark.parametrize(
    ("node", "ignored"),
    [
        ('RNN<hidden_size=2>(x, w, w, "", lengths)', "sequence_lens"),
        ("RNN<hidden_size=2, clip=0.1>(x, w, w)", "clip"),
        ('RNN<hidden_size=2, activations=["Relu"]>(x, w, w)', "activations"),
    ],
)
def test_what_the_reference_gets_wrong_is_refused(dev, node, ignored):
    text = f"(float[3,2,2] x) => (float[] y) {{ y = {node} }}"
    model = opdock.onnx.load(graphs.model_from(text, w=normal(1, 2, 2), lengths=np.int32([3, 1])), dev)
    with pytest.raises(od.UnsupportedError, match=f"gets its {ignored} wrong"):
        model.run({"x": normal(3, 2, 2)})
