"""Images stay NHWC through the nodes between convolutions, and a convolution adds its own padding."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support import assert_close, graphs
from support.graphs import normal

INTEGERS = {
    "in_groups": [0, 2, 2, 6, 6], "image": [0, 4, 6, 6], "series": [0, 4, 36], "halves": [2, 2],
    "one": [1], "five": [5], "last": [3], "frame": [0, 0, 1, 2, 0, 0, 0, 1], "ends": [0, 0, 2, 0, 0, 1],
    "turned": [0, 4, 9, 7], "more_images": [1, 0, 0, 0, 0, 0, 0, 0], "crop": [0, 0, -1, 0, 0, 0, 0, 1],
}  # fmt: skip
WEIGHTS = {name: np.int64(items) for name, items in INTEGERS.items()}
WEIGHTS |= {
    "k": normal(4, 4, 3, 3),
    "line": normal(4, 4, 3),
    "up": normal(4, 4, 4, 4),
    "half": np.float32(0.5),
}
CONV = "Conv<pads=[1,1,1,1]>"
BETWEEN = {
    "a channel shuffle": (
        "g = Reshape(a, in_groups) t = Transpose<perm=[0,2,1,3,4]>(g) b = Reshape(t, image)",
        {"Transpose": 1},
    ),
    "swapped halves": ("l, r = Split<axis=1>(a, halves) b = Concat<axis=1>(r, l)", {"Slice": 2, "Concat": 1}),
    "a crop": ("b = Slice(a, one, five, last)", {"Slice": 1}),
    "a squeeze and excitation": (
        "m = ReduceMean<axes=[2,3]>(a) b = Mul(a, m)",
        {"ReduceMean": 1, "Mul": 1},
    ),
    "a 1-D convolution": (
        "s = Reshape(a, series) c = Conv<pads=[1,1]>(s, line) b = Reshape(c, image)",
        {"Conv2D": 1},
    ),
    "a transposed convolution": (
        "b = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(a, up)",
        {"Conv2D": 1, "Transpose": 1, "Slice": 1},
    ),
    "zeros at the sides": ("b = Pad(a, frame)", {}),
    "other values at the sides": ("b = Pad(a, frame, half)", {"Pad": 1}),
    "zeros, and then another shape": ("p = Pad(a, frame) b = Reshape(p, turned)", {"Pad": 1}),
    "a reflection": ('b = Pad<mode="reflect">(a, frame)', {"Pad": 1}),
    "zeros on another axis": ("b = Pad(a, more_images)", {"Pad": 1}),
    "a pad that also crops": ("b = Pad(a, crop)", {"Slice": 1}),
}


def operators_run(nodes, x, weights=WEIGHTS):
    """Compare a graph with ONNX Runtime, on a backend that prefers NHWC, and count what falls back."""
    sizes = ",".join(map(str, x.shape[1:]))
    proto = graphs.model_from(f"(float[n,{sizes}] x) => (float[] y) {{ {nodes} }}", **weights)
    with od.open("bare_nhwc", fallback="allow") as device:
        got = opdock.onnx.load(proto, device).run({"x": x})["y"]
        assert_close(got, graphs.oracle(proto)({"x": x})["y"], 2e-6)
        return Counter(device.fallbacks)


@pytest.mark.parametrize("case", BETWEEN)
def test_only_the_first_and_the_last_image_are_transposed(case):
    nodes, more = BETWEEN[case]
    ran = operators_run(f"a = {CONV}(x, k) {nodes} y = {CONV}(b, k)", normal(2, 4, 6, 6))
    assert ran == Counter(Conv2D=2, Transpose=2) + Counter(more)


def test_a_series_is_padded_by_its_convolution():
    assert "Pad" not in operators_run("p = Pad(x, ends) y = Conv(p, line)", normal(2, 4, 9))


@settings(max_examples=3 * settings().max_examples)
@given(st.data())
def test_any_moves_between_two_convolutions_keep_their_result(data):
    """Draw reshapes, transposes, slices and means, which the image's own transposes sink through."""
    draw, shape, nodes, weights = data.draw, [2, 4, 2, 3], ["v0 = Conv(x, k)"], {"k": normal(4, 4, 1, 1)}
    for step in range(draw(st.integers(1, 5))):
        kind, axis = draw(st.sampled_from("RRTTSMA")), draw(st.integers(0, len(shape) - 1))
        if kind == "R":
            size, shape = int(np.prod(shape)), []
            for _ in range(draw(st.integers(1, 4))):
                shape.append(draw(st.sampled_from([n for n in range(1, 13) if size % n == 0])))
                size //= shape[-1]
            weights[f"s{step}"], node = np.int64(shape := [*shape, size]), f"Reshape(v{step}, s{step})"
        elif kind == "T":
            perm = draw(st.permutations(range(len(shape))))
            shape, node = [shape[i] for i in perm], f"Transpose<perm={list(perm)}>(v{step})"
        elif kind == "S":
            shape[axis] = (shape[axis] + 1) // 2
            bounds = {"a": 0, "b": 99, "c": axis - len(shape), "d": 2}
            weights |= {f"{name}{step}": np.int64([value]) for name, value in bounds.items()}
            node = f"Slice(v{step}, a{step}, b{step}, c{step}, d{step})"
        elif kind == "M":
            keeps = len(shape) == 1 or draw(st.booleans())
            shape[axis : axis + 1], node = (
                [1] * keeps,
                f"ReduceMean<axes=[{axis}], keepdims={keeps:d}>(v{step})",
            )
        else:
            weights[f"a{step}"], node = normal(*shape[axis:]), f"Add(v{step}, a{step})"
        nodes.append(f"v{step + 1} = {node}")
    weights |= {"image": np.int64([1, shape[-1], 1, -1]), "k2": normal(3, shape[-1], 1, 1)}
    nodes.append(f"i = Reshape(v{step + 1}, image) y = Conv(i, k2)")
    assert operators_run(" ".join(nodes), normal(2, 4, 2, 3), weights)["Conv2D"] == 2
