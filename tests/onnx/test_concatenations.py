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
WEIGHTS = {
    "k": normal(8, 16, 3, 3),
    "bias": normal(8),
    "gain": normal(8, 1, 1),
    "narrow": normal(8, 8, 3, 3),
    "many": normal(17, 16, 3, 3),
    "point": normal(8, 16, 1, 1),
    "known": normal(2, 8, 5, 6),
    "regrouped": np.int64([2, 8, 10, 6]),
}
SPLIT = {
    "plain": f"{JOINED} y = {CONV}(j, k)",
    "a negative axis": f"{PARTS} j = Concat<axis=-3>(a, b) y = {CONV}(j, k)",
    "one part twice": f"j = Concat<axis=1>(x, x) y = {CONV}(j, k)",
    "a whole epilogue": f"{JOINED} c = {CONV}(j, k, bias) s = Mul(c, gain) r = Add(s, x) y = Relu(r)",
    "a stride and a dilation": f"{JOINED} y = Conv<strides=[2,1], dilations=[1,2]>(j, k, bias)",
}
KEPT = {
    "a second reader": f"{JOINED} c = {CONV}(j, k) y = Concat<axis=1>(c, j)",
    "another axis": f"{PARTS} j = Concat<axis=2>(a, b) y = {CONV}(j, narrow)",
    "a reshape of the channels": f"{JOINED} r = Reshape(j, regrouped) y = {CONV}(r, narrow)",
    "groups": f"{JOINED} y = Conv<group=2>(j, narrow)",
    "more filters than channels": f"{JOINED} y = {CONV}(j, many)",
    "shallow parts": f"{JOINED} y = Conv(j, point)",
    "a constant part": f"j = Concat<axis=1>(x, known) y = {CONV}(j, k)",
}


def operators_run(backend, nodes, x, weights=WEIGHTS):
    """Compare a graph with ONNX Runtime, on a backend with no kernels, and count what falls back."""
    sizes = ",".join(map(str, x.shape[1:]))
    proto = graphs.model_from(f"(float[n,{sizes}] x) => (float[] y) {{ {nodes} }}", **weights)
    with od.open(backend, fallback="allow") as device:
        got = opdock.onnx.load(proto, device).run({"x": x})["y"]
        assert_close(got, graphs.oracle(proto)({"x": x})["y"], 2e-6)
        return Counter(device.fallbacks)


@pytest.mark.parametrize("backend", ["bare", "bare_nhwc"])
@pytest.mark.parametrize("case", SPLIT)
def test_nothing_copies_the_parts(backend, case):
    ran = operators_run(backend, SPLIT[case], normal(2, 8, 5, 6))
    assert (ran["Conv2D"], ran["Concat"], ran["Slice"], ran["Add"], ran["Relu"]) == (2, 0, 0, 0, 0)


@pytest.mark.parametrize("case", KEPT)
def test_a_concatenation_stays_where_that_is_cheaper_or_needed(case):
    ran = operators_run("bare", KEPT[case], normal(2, 8, 5, 6))
    assert ran["Conv2D"] == 1
    assert ran["Concat"]


@given(st.lists(st.integers(22, 40), min_size=1, max_size=5), st.integers(1, 22), st.sampled_from([1, 2]))
def test_each_part_meets_its_own_weights(channels, filters, rank):
    weights = {f"w{i}": normal(count, 3, *[1] * rank) + i for i, count in enumerate(channels)}
    weights |= {"k": normal(filters, sum(channels), *[3] * rank), "bias": normal(filters)}
    parts = " ".join(f"p{i} = Conv(x, w{i})" for i in range(len(channels)))
    names = ", ".join(f"p{i}" for i in range(len(channels)))
    nodes = f"{parts} j = Concat<axis=1>({names}) c = Conv(j, k, bias) y = Relu(c)"
    ran = operators_run("bare_nhwc", nodes, normal(2, 3, *[5] * rank), weights)
    assert (ran["Conv2D"], ran["Concat"]) == (2 * len(channels), 0)


def test_float16_is_rounded_only_once(real):
    # The first part's sum is 2049, which float16 cannot hold, and the second part's is -2048.
    x, k = np.zeros((1, 64, 1, 1), np.float16), np.ones((1, 128, 1, 1), np.float16)
    x[0, :2, 0, 0], k[0, 65] = (2048, 1), 0
    text = "(float16[1,64,1,1] x) => (float16[] y) { a = Neg(x) j = Concat<axis=1>(x, a) y = Conv(j, k) }"
    assert opdock.onnx.load(graphs.model_from(text, k=k), real).run({"x": x})["y"].item() == 1
