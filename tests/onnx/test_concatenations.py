"""A convolution reads the parts of a concatenation where they lie, if that spares work."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support import assert_close, graphs
from support.graphs import normal

CONV, PARTS = "Conv<pads=[1,1,1,1]>", "a = Neg(x) b = Abs(x)"
JOINED = f"{PARTS} j = Concat<axis=1>(a, b)"
VIEWED = f"{JOINED} r = Reshape(j, turned) c = Conv(r, k)"
WEIGHTS = {
    "k": normal(8, 16, 3, 3),
    "bias": normal(8),
    "gain": normal(8, 1, 1),
    "narrow": normal(8, 8, 3, 3),
    "many": normal(17, 16, 3, 3),
    "many_of_three": normal(13, 24, 3, 3),
    "of_five": normal(2, 40, 3, 3),
    "lopsided": normal(2, 9, 3, 3),
    "known": normal(2, 8, 5, 6),
    "regrouped": np.int64([2, 8, 10, 6]),
    "turned": np.int64([2, 16, 6, 5]),
}
SPLIT = {
    "plain": f"{JOINED} y = {CONV}(j, k)",
    "a negative axis": f"{PARTS} j = Concat<axis=-3>(a, b) y = {CONV}(j, k)",
    "one part twice": f"j = Concat<axis=1>(x, x) y = {CONV}(j, k)",
    "an epilogue": f"{JOINED} c = {CONV}(j, k, bias) s = Mul(c, gain) y = Relu(s)",
    "a stride and a dilation": f"{JOINED} y = Conv<strides=[2,1], dilations=[1,2]>(j, k, bias)",
    "a reshape of the pixels": f"{JOINED} r = Reshape(j, turned) y = {CONV}(r, k)",
}
KEPT = {
    "a second reader": f"{JOINED} c = {CONV}(j, k) m = ReduceMean(j) y = Mul(c, m)",
    "a second reader before a view": f"{VIEWED} m = ReduceMean(j) y = Mul(c, m)",
    "a second reader of a view": f"{VIEWED} m = ReduceMean(r) y = Mul(c, m)",
    "another axis": f"{PARTS} j = Concat<axis=2>(a, b) y = {CONV}(j, narrow)",
    "a reshape of the channels": f"{JOINED} r = Reshape(j, regrouped) y = {CONV}(r, narrow)",
    "groups": f"{JOINED} y = Conv<group=2>(j, narrow)",
    "a residual": f"{JOINED} c = {CONV}(j, k) y = Add(c, x)",
    "weights that are computed": f"{JOINED} m = ReduceMax(x) w = Mul(k, m) y = Conv(j, w)",
    "more filters than channels": f"{JOINED} y = {CONV}(j, many)",
    "more partial sums than channels": f"{PARTS} j = Concat<axis=1>(a, b, x) y = Conv(j, many_of_three)",
    "five parts": "j = Concat<axis=1>(x, x, x, x, x) y = Conv(j, of_five)",
    "one shallow part": "m = ReduceMax<axes=[1]>(x) j = Concat<axis=1>(x, m) y = Conv(j, lopsided)",
    "a constant part": f"j = Concat<axis=1>(x, known) y = {CONV}(j, k)",
}


@pytest.fixture(scope="module")
def fast():
    with od.open("numba_fast", fallback="error") as device:
        yield device


def nodes_run(device, nodes, x, weights=WEIGHTS):
    """Compare a graph with ONNX Runtime. Count its concatenations' launches, and its convolutions."""
    sizes = ",".join(map(str, x.shape[1:]))
    proto = graphs.model_from(f"(float[n,{sizes}] x) => (float[] y) {{ {nodes} }}", **weights)
    with opdock.onnx.load(proto, device) as model, device.profile() as profile:
        got = model.run({"x": x})["y"]
    assert_close(got, graphs.oracle(proto)({"x": x})["y"], 2e-6)
    helpers = "copy", "clear", "pack", "interleave", "deinterleave"
    return Counter(
        record.name.removesuffix("WithChain")
        for record in profile.records
        if record.name == "Concat" or (record.kind == "launch" and not record.kernel.startswith(helpers))
    )


@pytest.mark.parametrize("case", SPLIT)
def test_nothing_copies_the_parts(fast, case):
    ran = nodes_run(fast, SPLIT[case], normal(2, 8, 5, 6))
    assert (ran["Conv2D"], ran["Concat"], ran["Mul"], ran["Relu"]) == (2, 0, 0, 0)


@pytest.mark.parametrize("case", KEPT)
def test_a_concatenation_stays_where_that_is_cheaper_or_needed(fast, case):
    ran = nodes_run(fast, KEPT[case], normal(2, 8, 5, 6))
    assert ran["Conv2D"] == 1
    assert ran["Concat"]


@pytest.mark.slow
def test_the_librarys_kernels_take_the_parts_in_nchw():
    with od.open("checked_library", fallback="error") as device:
        ran = nodes_run(device, SPLIT["an epilogue"], normal(1, 8, 2, 2))
    assert (ran["Conv2D"], ran["Concat"]) == (2, 0)


@given(st.lists(st.integers(22, 40), min_size=1, max_size=4), st.integers(1, 22), st.sampled_from([1, 2]))
def test_each_part_meets_its_own_weights(fast, channels, filters, rank):
    weights = {f"w{i}": normal(count, 3, *[1] * rank) + i for i, count in enumerate(channels)}
    weights |= {"k": normal(filters, sum(channels), *[3] * rank), "bias": normal(filters)}
    parts = " ".join(f"p{i} = Conv(x, w{i})" for i in range(len(channels)))
    names = ", ".join(f"p{i}" for i in range(len(channels)))
    nodes = f"{parts} j = Concat<axis=1>({names}) c = Conv(j, k, bias) y = Relu(c)"
    ran = nodes_run(fast, nodes, normal(2, 3, *[5] * rank), weights)
    assert (ran["Conv2D"], ran["Concat"]) == (2 * len(channels), 0)


def test_the_parts_may_share_their_channels_differently_in_each_run(fast):
    text = "(float[1,c,5,6] a, float[1,d,5,6] b) => (float[] y) { j = Concat<axis=1>(a, b) y = Conv(j, k) }"
    proto = graphs.model_from(text, k=normal(4, 20, 3, 3))
    with opdock.onnx.load(proto, fast) as model:
        for first in (8, 11):
            inputs = {"a": normal(1, first, 5, 6), "b": normal(1, 20 - first, 5, 6)}
            assert_close(model.run(inputs)["y"], graphs.oracle(proto)(inputs)["y"], 2e-6)


def test_a_formula_keeps_its_one_wide_sum():
    text = "(float[1,64,1,1] x) => (float[] y) { a = Neg(x) j = Concat<axis=1>(x, a) y = Conv(j, k) }"
    proto = graphs.model_from(text, k=np.ones((1, 128, 1, 1), np.float32))
    with od.open("cpu_ref") as device:
        got = opdock.onnx.load(proto, device).run({"x": np.full((1, 64, 1, 1), 3e38, np.float32)})["y"]
    assert got.item() == 0


def test_float16_is_rounded_only_once(real):
    # The first part's sum is 2049, which float16 cannot hold, and the second part's is -2048.
    x, k = np.zeros((1, 64, 1, 1), np.float16), np.ones((1, 128, 1, 1), np.float16)
    x[0, :2, 0, 0], k[0, 65] = (2048, 1), 0
    text = "(float16[1,64,1,1] x) => (float16[] y) { a = Neg(x) j = Concat<axis=1>(x, a) y = Conv(j, k) }"
    assert opdock.onnx.load(graphs.model_from(text, k=k), real).run({"x": x})["y"].item() == 1
