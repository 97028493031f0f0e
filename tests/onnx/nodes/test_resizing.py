"""Resizing and rearranging images."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support import graphs
from support.nodes import TENSOR_DTYPES, Form, assert_agrees, model_of, node_test, tensors
from support.windows import BATCHES, integers

COORDINATES = "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"
ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
CROP, HALF = "tf_crop_and_resize", Fraction(1, 2)
FACTORS = [tenths / 10 for tenths in range(1, 31)]
FLOAT32, NOTHING = np.dtype(np.float32), np.float32([])


def maybe(*choices):
    return st.sampled_from([None, *choices])


def method(draw, form):
    """Draw the attributes that say how to resize."""
    if form.opset < 11:
        return {"mode": draw(maybe("nearest", "linear", "linear"))}
    rare = [CROP, *{11: ["tf_half_pixel_for_nn"], 19: ["half_pixel_symmetric"]}.get(form.opset, [])]
    attrs = {
        "mode": draw(maybe("nearest", "linear", "linear", "cubic", "cubic")),
        "coordinate_transformation_mode": draw(maybe(*COORDINATES, *rare)),
        "nearest_mode": draw(maybe(*ROUNDINGS)),
        "cubic_coeff_a": draw(maybe(-0.5)),
        "extrapolation_value": draw(maybe(7.0)),
    }
    if form.has("antialias") and attrs["mode"] in ("linear", "cubic"):
        attrs["antialias"] = draw(maybe(0, 1, 1))
    if attrs["mode"] == "cubic" or attrs.get("antialias"):
        attrs["exclude_outside"] = draw(maybe(0, 1))
    return attrs


def resize_node(form, x, attrs, scales=None, sizes=None, roi=None):
    scales, sizes = scales and np.float32(scales), sizes and np.int64(sizes)
    if form.has("scales"):
        return form.node(x, scales=scales.tolist(), **attrs)
    if form.opset < 11:
        return form.node(x, scales, **attrs)
    absent = NOTHING if form.opset == 11 else None
    return form.node(
        x, np.float32(roi) if roi else absent, absent if scales is None else scales, sizes, **attrs
    )


@node_test("Resize", dtypes=["float32"], examples=3)
def test_resize_of_images_at_any_factor(draw, form):
    """ONNX Runtime is the oracle, since the rounding of these coordinates decides which pixel is taken."""
    attrs, image = method(draw, form), draw(integers(2, 2, 17))
    x = draw(tensors(form.dtype, (*draw(integers(2, 1, 2)), *image), ["ordinary"]))
    axes = draw(maybe([2, 3], [-1, -2])) if form.has("axes") else None
    lengths, leading = ([x.shape[axis] for axis in axes], 0) if axes else (image, 2)
    roi = scales = sizes = None
    if form.opset < 11 or draw(st.booleans()):
        scales = [1] * leading + [draw(st.sampled_from(FACTORS)) for _ in image]
        shape = np.floor(np.float32(lengths) * np.float32(scales[leading:]))
    else:
        shape = draw(integers(2, 1, 30))
        sizes = [*x.shape[:leading], *shape]
        # It ignores the policy if the axes are negative.
        if axes == [2, 3] and (policy := draw(maybe("not_larger", "not_smaller"))):
            attrs["keep_aspect_ratio_policy"] = policy
            shape = np.floor(
                np.multiply(lengths, (min if policy == "not_larger" else max)(np.divide(shape, lengths)))
                + 0.5
            )
    # It copies where the shape stays, and the test below holds that to the specification.
    assume(min(shape) > 0 and all(np.not_equal(shape, lengths)))
    if attrs.get("coordinate_transformation_mode") == CROP:
        starts, ends = (draw(integers(2, *tenths)) for tenths in ((-2, 4), (6, 12)))
        roi = [*[0] * leading, *np.divide(starts, 10), *[1] * leading, *np.divide(ends, 10)]
    return resize_node(form, x, attrs | {"axes": axes}, scales, sizes, roi).with_scale(8)


def position(i, old, new, scale, region, coordinates):
    """Where new element `i` lies, by the specification, in exact arithmetic."""
    start, end = map(Fraction, region)
    centred, across = (i + HALF) / scale - HALF, Fraction(i, new - 1) if new > 1 else None
    return {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old * HALF * (1 - new / (scale * old)),
        "pytorch_half_pixel": centred if new > 1 else 0,
        "asymmetric": i / scale,
        "align_corners": (across or 0) * (old - 1),
        "tf_half_pixel_for_nn": centred + HALF,
        CROP: (start + (HALF if across is None else across) * (end - start)) * (old - 1),
    }[coordinates]


def weights_at(at, old, scale, attrs):
    """The weight of each old element for a new one that lies here."""
    a, weights = attrs.get("cubic_coeff_a") or -0.75, np.zeros(old)
    for source in range(-20, old + 20):
        distance = float(abs(at - source) * (min(scale, 1) if attrs.get("antialias") else 1))
        if attrs["mode"] == "linear":
            weight = max(1 - distance, 0)
        else:
            polynomial = [a + 2, -a - 3, 0, 1] if distance <= 1 else [a, -5 * a, 8 * a, -4 * a]
            weight = np.polyval(polynomial, distance) if distance < 2 else 0
        if 0 <= source < old or not attrs.get("exclude_outside"):
            weights[min(max(source, 0), old - 1)] += weight
    assume(abs(weights.sum()) > 0.1)
    return weights / weights.sum()


def nearest_to(at, rounding):
    by_rounding = [math.ceil(at - HALF), math.floor(at + HALF), math.floor(at), math.ceil(at)]
    return by_rounding[ROUNDINGS.index(rounding)]


def resized(x, scales, regions, attrs, opset):
    """The specification's result, with interpolated values in float64."""
    coordinates = attrs.get("coordinate_transformation_mode") or (
        "asymmetric" if opset < 11 else "half_pixel"
    )
    y, outside = x, []
    for axis, (old, scale, region) in enumerate(zip(x.shape, map(Fraction, scales), regions, strict=True)):
        if scale == 1 and region == (0, 1):
            continue
        new = math.floor(old * scale)
        places = [position(i, old, new, scale, region, coordinates) for i in range(new)]
        # With a new length of 2**n + 1, these modes too have coordinates that float32 holds exactly.
        is_exact = all(Fraction(float(np.float32(at))) == at for at in places)
        outside += [
            (axis, i) for i, at in enumerate(places) if coordinates == CROP and not 0 <= at <= old - 1
        ]
        assume(is_exact or (attrs["mode"] in ("linear", "cubic") and "float" in x.dtype.name))
        if attrs["mode"] in ("linear", "cubic"):
            matrix = np.reshape([weights_at(at, old, scale, attrs) for at in places], (new, old))
            y = np.moveaxis(np.tensordot(matrix, y.astype(np.float64), (1, axis)), 0, axis)
        else:
            usual = "round_prefer_floor" if opset >= 11 else "ceil" if scale < 1 else "floor"
            sources = [nearest_to(at, attrs.get("nearest_mode") or usual) for at in places]
            y = y.take(np.int64(sources), axis, mode="clip")
    y = y.copy()
    for axis, i in outside:
        assume(x.dtype.kind != "O")
        np.moveaxis(y, axis, 0)[i] = attrs["extrapolation_value"] or 0
    return y


def draw_by_specification(draw, form, factors):
    attrs, rank = method(draw, form), draw(st.integers(1, 4))
    is_interpolated = attrs["mode"] in ("linear", "cubic")
    assume(not is_interpolated or form.dtype.kind not in "bO")
    shape = [draw(st.sampled_from([2, 3, 4, 5, 8, 1])) for _ in range(rank)]
    x = draw(tensors(form.dtype, shape, ["ordinary"] if is_interpolated else ["ordinary", "extreme"]))
    axes = draw(st.permutations(range(rank)))[: draw(st.integers(1, 2))]
    scales, regions = (
        [draw(st.sampled_from(factors)) if axis in axes else 1 for axis in range(rank)],
        [(0, 1)] * rank,
    )
    if is_cropped := attrs.get("coordinate_transformation_mode") == CROP:
        for axis in axes:
            regions[axis] = draw(st.sampled_from([(0, 1), (0.25, 0.75), (-0.5, 1.5), (1, 0)]))
    y = resized(x, scales, regions, attrs, form.opset)
    if "int" in x.dtype.name and y.dtype != x.dtype:
        is_rounded, limits = attrs["mode"] == "cubic" or attrs.get("antialias"), np.iinfo(x.dtype)
        assume(not is_rounded or (abs(y % 1 - 0.5) > 1e-9).all())
        y = np.clip(y.round() if is_rounded else np.trunc(y.round(9)), limits.min, limits.max)
    named = axes if form.has("axes") and draw(st.booleans()) else range(rank)
    attrs["axes"] = [axis - rank for axis in axes] if named is axes else None
    roi = [regions[axis][end] for end in (0, 1) for axis in named] if is_cropped else None
    node = resize_node(form, x, attrs, [scales[axis] for axis in named], None, roi).with_scale(8)
    return node.giving(y.astype(x.dtype), unlike_runtime=departure(x, y, attrs, scales, regions))


def departure(x, y, attrs, scales, regions):
    """Say how ONNX Runtime departs from the specification for this node, if it does."""
    if x.shape == y.shape or any(
        scale == 1 and region != (0, 1) for scale, region in zip(scales, regions, strict=True)
    ):
        return "it copies a tensor whose shape stays, and does not crop an axis whose scale is 1"
    if attrs["mode"] == "cubic" and (x.ndim != 2 or x.dtype != FLOAT32):
        return "its cubic mode takes only images of float32"
    if attrs["mode"] == "linear" and x.ndim not in (2, 3):
        return "its linear mode takes only some ranks and axes"
    if attrs.get("antialias") and x.dtype != FLOAT32:
        return "it antialiases integers in fixed point, and makes negative bytes 0"
    return None


@node_test("Resize", dtypes=[*TENSOR_DTYPES, "object"], examples=3)
def test_resize_of_any_tensor(draw, form):
    return draw_by_specification(draw, form, [2, 0.5, 4, 0.25, 1, 1.25, 0.75])


@node_test("Upsample", opsets=[7, 9])
def test_upsample(draw, form):
    if form.dtype != FLOAT32:
        return draw_by_specification(draw, form, [2, 4, 1])
    x = draw(tensors(form.dtype, (1, 2, *draw(integers(2, 10, 15))), ["ordinary"]))
    scales = [1, 1, *(draw(st.sampled_from(FACTORS[9:])) for _ in "hw")]
    return resize_node(form, x, method(draw, form), scales).with_scale(8)


@node_test("DepthToSpace", "SpaceToDepth")
def test_blocks_move_between_depth_and_space(draw, form):
    batch, (side, depth, height, width) = draw(BATCHES), draw(integers(4, 1, 3))
    mode = draw(maybe("DCR", "CRD")) if form.has("mode") else None
    wide = draw(tensors(form.dtype, (batch, depth, height * side, width * side), ["ordinary", "extreme"]))
    deep = np.zeros((batch, depth * side**2, height, width), form.dtype)
    for channel, row, column in np.ndindex(depth, side, side):
        in_block = row * side + column
        deep_channel = channel * side**2 + in_block if mode == "CRD" else in_block * depth + channel
        deep[:, deep_channel] = wide[:, channel, row::side, column::side]
    x, y = (deep, wide) if form.op_type == "DepthToSpace" else (wide, deep)
    return form.node(x, blocksize=side, mode=mode).giving(y)


@pytest.mark.parametrize(
    ("opset", "coordinates", "rounding"),
    [(10, None, None), *itertools.product([19], COORDINATES, ROUNDINGS)],
)
def test_nearest_takes_the_pixels_that_onnx_runtime_takes(real, opset, coordinates, rounding):
    """Every third factor is tried in each mode, and all of them in those that torch exports."""
    x, form = np.arange(15, dtype=np.float32), Form("Resize", opset, FLOAT32)
    attrs = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    is_usual = opset == 10 or (coordinates, rounding) == ("asymmetric", "floor")
    for target in ("scales", "sizes")[: 1 if opset == 10 else 2]:
        model, feeds = model_of(resize_node(form, x, attrs, **{target: [2]}))
        loaded, oracle = opdock.onnx.load(model, real), graphs.oracle(model)
        for factor in FACTORS if is_usual else FACTORS[1::3]:
            feeds[[*feeds][-1]] = np.float32([factor]) if target == "scales" else np.int64([factor * 15])
            assert loaded.run(feeds)["y0"].tolist() == oracle(feeds)["y0"].tolist(), (target, factor)


def test_the_operator_computes_coordinates_in_float32_too(real):
    x = real.tensor(np.arange(15, dtype=np.float32))
    y = od.ops.resize(
        x, shape=[3], scales=[np.float32(0.2).item()], coordinates="asymmetric", rounding="floor"
    )
    assert y.numpy().tolist() == [0, 5, 10]


def test_an_axis_too_long_for_float32_loses_no_element():
    x = np.arange(2**23 + 4, dtype=np.int32)
    with od.open("cpu_ref") as device:
        y = od.ops.resize(device.tensor(x), shape=[x.size // 2], rounding="round_prefer_ceil")
        np.testing.assert_array_equal(y.numpy(), x[1::2])


@pytest.fixture
def device():
    with od.open("cpu_ref", fallback="allow") as device:
        yield device


@pytest.mark.parametrize(
    ("opset", "x", "scales", "attrs", "wanted"),
    [
        (10, np.arange(15, dtype=np.float32), [0.2], {}, [0, 5, 10]),
        (10, np.float32([[1, 2, 3, 4]]), [2, 0.5], {}, [[1, 3], [1, 3]]),
        (10, np.uint8([[0, 255, 4]]), [1, 2], {"mode": "linear"}, [[0, 127, 255, 129, 4, 4]]),
        (10, np.int8([[0, -127]]), [1, 2], {"mode": "linear"}, [[0, -63, -127, -127]]),
        (
            11,
            np.float32([1, 2]),
            [2],
            {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"},
            [1, 1, 2, 2],
        ),
        (19, np.ones((1, 10), np.float32), [1, 0.7], {"mode": "linear", "antialias": 1}, [[1] * 7]),
        (19, np.uint8([[0, 5, 10, 3]]), [1, 0.5], {"mode": "linear", "antialias": 1}, [[3, 6]]),
        (19, np.float32([1, 2]), [2], {"axes": [], "nearest_mode": ""}, [1, 1, 1, 2]),
        (19, np.float32([[], []]), [2, 2], {}, [[]] * 4),
    ],
)
def test_known_values(device, opset, x, scales, attrs, wanted):
    node = resize_node(Form("Resize", opset, x.dtype), x, attrs, scales)
    assert_agrees(device, node.giving(np.array(wanted, x.dtype)))


def test_an_even_image_of_integers_stays_even(device):
    x = np.full((2, 5), 200, np.uint8)
    node = resize_node(Form("Resize", 10, x.dtype), x, {"mode": "linear"}, [1.7, 2.3])
    assert_agrees(
        device, node.giving(np.full((3, 11), 200, np.uint8), unlike_runtime="it gives 199 in places")
    )


@pytest.mark.parametrize(
    ("attrs", "scales", "sizes", "message"),
    [
        ({"mode": "area"}, [1, 2], None, "mode is 'area'"),
        ({"coordinate_transformation_mode": "corners"}, [1, 2], None, "mode is 'corners'"),
        ({}, [2], None, "one for each of 2 axes"),
        ({}, [1, 2], [2, 4], "either scales or sizes"),
        ({}, [1, -2], None, "positive"),
        ({"antialias": 1, "mode": "linear"}, None, [2, -1], "negative"),
    ],
)
def test_a_resize_that_makes_no_sense_is_refused(device, attrs, scales, sizes, message):
    model, feeds = model_of(
        resize_node(Form("Resize", 19, FLOAT32), graphs.normal(2, 2), attrs, scales, sizes)
    )
    with pytest.raises(od.Error, match=message):
        opdock.onnx.load(model, device).run(feeds)
