"""Quantisation, and the products of quantised tensors."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from onnx import helper

import opdock as od
import opdock.onnx
from support import graphs
from support.nodes import TENSOR_DTYPES, Form, assert_agrees, model_of, node_test, shapes, tensors
from support.windows import BATCHES, by_channel, convolved, integers, slidings

BYTES = st.sampled_from([np.dtype(np.uint8), np.dtype(np.int8)])
FLOAT8 = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"
QUANTISED_SINCE = {
    "uint8": 10,
    "int8": 10,
    "uint16": 21,
    "int16": 21,
    "uint4": 21,
    "int4": 21,
    "uint2": 25,
    "int2": 25,
    **dict.fromkeys(FLOAT8, 19),
    "float4_e2m1fn": 23,
    "float6_e2m3fn": 28,
    "float6_e3m2fn": 28,
}
FLOAT32 = np.dtype(np.float32)


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def scales(draw, dtype, shape, choices=(1, 0.5, 2, 0.1, 0.037)):
    random = np.random.default_rng(draw(st.integers(0, 99)))
    return np.array(random.choice(choices, shape)).astype(dtype)


def granularity(draw, form, shape):
    """Return the shape of a scale, the attributes, and what gives a scale an item for each element."""
    kinds = ["tensor", *["axis"] * form.has("axis"), *["block"] * form.has("block_size")]
    if not shape or (kind := draw(st.sampled_from(kinds))) == "tensor":
        return draw(st.sampled_from([(), (1,)])), {}, lambda scale: np.broadcast_to(scale.reshape(()), shape)
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    attrs, index = {"axis": None if axis == 1 else axis}, list(np.indices(shape))
    if kind == "axis":
        return (shape[axis],), attrs, lambda scale: scale[index[axis]]
    blocked, block = list(shape), draw(st.integers(2, 3))
    blocked[axis], index[axis] = math.ceil(shape[axis] / block), index[axis] // block
    return blocked, attrs | {"block_size": block}, lambda scale: scale[tuple(index)]


def single_block(shape, attrs):
    """Say how ONNX Runtime departs for a scale of this shape, if it does."""
    return "it refuses a vector that is one block" if "block_size" in attrs and list(shape) == [1] else None


def nearest_level(value, dtype, saturate):
    """The nearest of a small float type's values, found among all of them. A tie goes to the even code."""
    levels = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype(np.float64)
    finite = sorted({level: code for code, level in enumerate(levels) if np.isfinite(level)}.items())
    (second, _), (largest, last_code) = finite[-2:]
    limit = largest + (largest - second) / 2
    if not saturate and (abs(value) > limit or (abs(value) == limit and last_code % 2)):
        return math.copysign(np.inf, value) if np.isinf(levels).any() else np.nan
    value = min(max(value, -largest), largest)
    return min(finite, key=lambda item: (abs(item[0] - value), item[1] % 2))[0]


@node_test("QuantizeLinear", examples=4)
def test_quantise(draw, form):
    dtype = np.dtype(
        draw(st.sampled_from([name for name, since in QUANTISED_SINCE.items() if since <= form.opset]))
    )
    x = draw(tensors(form.dtype, shapes(max_rank=3, max_side=4), ("ordinary", "ties", "extreme")))
    x[x != x] = 1  # the specification does not say what becomes of a NaN
    shape, attrs, spread = granularity(draw, form, x.shape)
    scale_dtype = np.dtype(FLOAT32 if form.opset < 19 else form.dtype)
    if form.opset >= 23:
        scale_dtype = np.dtype(draw(st.sampled_from(["float32", "float16", "bfloat16"])))
    scale = (
        scales(draw, scale_dtype, shape, [1, 2, 7])
        if scale_dtype == np.int32
        else scales(draw, scale_dtype, shape)
    )
    precision = np.dtype(
        np.float64 if scale_dtype == np.int32 else scale_dtype if form.opset >= 23 else FLOAT32
    )
    if form.has("precision") and draw(st.booleans()):
        precision = np.dtype(draw(st.sampled_from(["float32", "float16"])))
        attrs["precision"] = code_of(precision)
    is_integer = "int" in dtype.name
    zero = draw(tensors(dtype, shape, ("ordinary", "extreme"))) if is_integer else np.zeros(shape, dtype)
    if (dtype == np.uint8 or form.has("output_dtype")) and draw(st.booleans()):
        zero, attrs["output_dtype"] = None, None if dtype == np.uint8 else code_of(dtype)
    with np.errstate(all="ignore"):
        steps = np.array(x.astype(precision) / spread(scale).astype(precision), np.float64)
    if is_integer:
        y = steps.round() + (0 if zero is None else spread(zero).astype(np.int64))
        y = np.clip(y, ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max).astype(np.int64)
    else:
        attrs["saturate"] = draw(st.sampled_from([None, 0, 1]))
        saturate = attrs["saturate"] != 0 or dtype.name not in FLOAT8
        y = np.reshape([nearest_level(step, dtype, saturate) for step in steps.flat], x.shape)
    # The next test takes the small types through ONNX Runtime.
    is_returned = dtype.name in TENSOR_DTYPES and form.dtype.name in ("float32", "float16")
    departure = None if is_returned else "it has no kernel for this input, or cannot return this type"
    departure = departure or single_block(shape, attrs)
    return form.node(x, scale, zero, **attrs).giving(np.array(y).astype(dtype), unlike_runtime=departure)


@pytest.mark.parametrize("dtype", ["uint4", "int4", "uint2", "int2", *FLOAT8])
def test_a_round_trip_through_a_small_type_agrees_with_onnx_runtime(device, dtype):
    text = """(float[3,22] x) => (float[3,22] y) {
        q = QuantizeLinear<axis=0>(x, s, z)  y = DequantizeLinear<axis=0>(q, s, z) }"""
    zero = np.array([0, 1, 1] if "int" in dtype else [0, 0, 0]).astype(dtype)
    model = graphs.model_from(text, s=np.float32([1, 0.5, 0.1]), z=zero)
    model.opset_import[0].version, model.ir_version = 25, 13
    x = np.tile(np.float32([*np.arange(-9, 9) / 2, 17, 19, 1e6, -1e6]), (3, 1))
    got = opdock.onnx.load(model, device).run({"x": x})["y"]
    np.testing.assert_array_equal(got, graphs.oracle(model)({"x": x})["y"])


@node_test("DequantizeLinear", dtypes=["uint8"], examples=3)
def test_dequantise(draw, form):
    names = [name for name, since in QUANTISED_SINCE.items() if since <= form.opset]
    dtype = np.dtype(draw(st.sampled_from([*names, "int32"])))
    kinds = ("ordinary", "extreme") if "int" in dtype.name else ("ordinary", "ties")
    x = draw(tensors(dtype, shapes(max_rank=3), kinds))
    shape, attrs, spread = granularity(draw, form, x.shape)
    floats = st.sampled_from(["float32", "float16", "bfloat16"] if form.opset >= 19 else ["float32"])
    scale = scales(draw, result := np.dtype(draw(floats)), shape)
    if form.has("output_dtype") and draw(st.booleans()):
        attrs["output_dtype"] = code_of(result := np.dtype(draw(floats)))
        if form.opset >= 24 and draw(st.booleans()):
            scale = scales(draw, "float8_e8m0fnu", shape, [0.25, 1, 8])
    zero = None if dtype == np.int32 else draw(st.none() | tensors(dtype, shape, kinds))
    y = x.astype(np.float64) - (0 if zero is None else spread(zero).astype(np.float64))
    with np.errstate(over="ignore"):
        y = np.array(y * spread(scale).astype(np.float64)).astype(result)
    departure = "it cannot return bfloat16" if result.name == "bfloat16" else single_block(shape, attrs)
    return form.node(x, scale, zero, **attrs).giving(y, unlike_runtime=departure)


@node_test("DynamicQuantizeLinear")
def test_quantise_dynamically(draw, form):
    x = draw(tensors(form.dtype, shapes(min_side=1)))
    return form.node(
        draw(st.sampled_from([x, x, np.array(abs(x)), np.array(-abs(x)), np.zeros_like(x)])), outputs=3
    )


def requantised(sums, multiplier, zero):
    steps = (sums.astype(np.float32) * multiplier.astype(np.float32)).round() + zero.astype(np.float64)
    return np.array(np.clip(steps, np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)).astype(zero.dtype)


def exact_bytes(draw, dtype, shape, has_runtime):
    """On AVX2, ONNX Runtime saturates the sum of two large products, so it is given only small bytes."""
    return draw(tensors(dtype, shape) if has_runtime else tensors(dtype, shape, ("ordinary", "extreme")))


@node_test("MatMulInteger", "QLinearMatMul", examples=2)
def test_quantised_matrix_products(draw, form):
    (rows, columns), depth = draw(integers(2, 1, 3)), draw(st.sampled_from([3, 1, 2, 600]))
    a_shape = draw(st.sampled_from([(rows, depth), (2, rows, depth), (depth,)]))
    b_shape = draw(st.sampled_from([(depth, columns), (2, depth, columns), (depth,)]))
    by_row = [] if len(a_shape) == 1 else [(rows,), (*a_shape[:-1], 1)]
    by_column = [] if len(b_shape) == 1 else [(columns,) if len(b_shape) == 2 else (2, 1, columns)]
    a_form, b_form = (draw(st.sampled_from([(), (1,), *more])) for more in (by_row, by_column))
    b_dtype, y_dtype = draw(BYTES), draw(st.just(form.dtype) | BYTES)
    has_runtime = a_form in [(), (1,)] and draw(st.booleans())
    a, a_zero = (exact_bytes(draw, form.dtype, shape, has_runtime) for shape in (a_shape, a_form))
    b, b_zero = (exact_bytes(draw, b_dtype, shape, has_runtime) for shape in (b_shape, b_form))
    departure = None if has_runtime else "it has no parameters per row, and saturates on AVX2"

    def over_a(parameter):
        return np.broadcast_to(
            parameter.reshape(rows, 1) if by_row and a_form == (rows,) else parameter, a_shape
        )

    if form.op_type == "MatMulInteger":
        a_zero, b_zero = (draw(st.sampled_from([zero, zero, None])) for zero in (a_zero, b_zero))
    left = a.astype(np.int64) - (0 if a_zero is None else over_a(a_zero))
    sums = np.array(left @ (b.astype(np.int64) - (0 if b_zero is None else b_zero)))
    if form.op_type == "MatMulInteger":
        return form.node(a, b, a_zero, b_zero).giving(sums.astype(np.int32), unlike_runtime=departure)
    scale_dtype = draw(st.sampled_from(["float32", "float16", "bfloat16"])) if form.opset >= 21 else FLOAT32
    a_scale, b_scale, y_scale = (scales(draw, scale_dtype, shape) for shape in (a_form, b_form, ()))
    y_zero = draw(tensors(y_dtype, ()))
    first_row = np.broadcast_to(b_scale, b_shape).take([0], -min(b.ndim, 2))
    multiplier = (
        over_a(a_scale)[..., :1].astype(np.float32) @ first_row.astype(np.float32) / np.float32(y_scale)
    )
    node = form.node(a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero)
    return node.giving(requantised(sums, multiplier, y_zero), unlike_runtime=departure)


@node_test("ConvInteger", "QLinearConv", examples=2)
def test_quantised_convolutions(draw, form):
    sliding, (groups, filters) = draw(slidings(form)), draw(integers(2, 1, 2))
    channels, w_dtype = draw(st.sampled_from([1, 2, 3, 300])), draw(BYTES)
    w_form = draw(st.sampled_from([(), (groups * filters,)]))
    has_runtime = not sliding.departure and draw(st.booleans())
    x_shape = (draw(BATCHES), groups * channels, *sliding.image)
    x, x_zero = (exact_bytes(draw, form.dtype, shape, has_runtime) for shape in (x_shape, ()))
    w_shape = (groups * filters, channels, *sliding.size)
    w, w_zero = (exact_bytes(draw, w_dtype, shape, has_runtime) for shape in (w_shape, w_form))
    departure = None if has_runtime else "it saturates on AVX2"
    if w_zero.size > 1 and form.op_type == "ConvInteger":
        departure = "it needs one zero point for all filters"
    if form.op_type == "ConvInteger":
        x_zero, w_zero = (draw(st.sampled_from([zero, zero, None])) for zero in (x_zero, w_zero))
    weights = w - (0 if w_zero is None else by_channel(w_zero, w)[:, None])
    sums = convolved(x - (0 if x_zero is None else np.float64(x_zero)), weights, sliding, groups)
    attrs = {"group": groups, **sliding.attrs}
    if form.op_type == "ConvInteger":
        return form.node(x, w, x_zero, w_zero, **attrs).giving(
            sums.astype(np.int32), unlike_runtime=departure
        )
    x_scale, w_scale, y_scale = (scales(draw, FLOAT32, shape) for shape in ((), w_form, ()))
    y_zero, bias = draw(tensors(form.dtype, ())), draw(st.none() | tensors(np.int32, [len(w)]))
    sums += 0 if bias is None else by_channel(bias, x)
    y = requantised(sums, by_channel(x_scale * w_scale / y_scale, x), y_zero)
    node = form.node(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias, **attrs)
    return node.giving(y, unlike_runtime=departure)


IQ4_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
BLOCKS = {
    # The format's elements and bytes in a block, and where its float16 scales lie.
    "q4_0": (32, 18, [0]),
    "q4_1": (32, 20, [0, 2]),
    "q5_0": (32, 22, [0]),
    "q5_1": (32, 24, [0, 2]),
    "q8_0": (32, 34, [0]),
    "iq4_nl": (32, 18, [0]),
    "mxfp4": (32, 17, []),
    "q2_k": (256, 84, [80, 82]),
    "q3_k": (256, 110, [108]),
    "q4_k": (256, 144, [0, 2]),
    "q5_k": (256, 176, [0, 2]),
    "q6_k": (256, 210, [208]),
}


def unpacked(name, block, halves, i):
    """Element `i` of a block of bytes in one of GGML's formats, whose float16 scales are `halves`."""

    def field(start, bits, run, index=i):
        """Read a narrow field. Each `run` of bytes holds its first fields in its lowest bits."""
        group, within = divmod(index, run * 8 // bits)
        return block[start + group * run + within % run] >> within // run * bits & (1 << bits) - 1

    def signed(byte):
        return byte - 256 * (byte > 127)

    scale, offset = (*halves, 0, 0)[:2]
    match name:
        case "q4_0":
            return scale * (field(2, 4, 16) - 8)
        case "q4_1":
            return scale * field(4, 4, 16) + offset
        case "q5_0":
            return scale * (field(6, 4, 16) + 16 * field(2, 1, 1) - 16)
        case "q5_1":
            return scale * (field(8, 4, 16) + 16 * field(4, 1, 1)) + offset
        case "q8_0":
            return scale * signed(block[2 + i])
        case "iq4_nl":
            return scale * IQ4_LEVELS[field(2, 4, 16)]
        case "mxfp4":
            return 2.0 ** (block[0] - 127) * float(np.uint8(field(1, 4, 16)).view(ml_dtypes.float4_e2m1fn))
        case "q2_k":
            return scale * (block[i // 16] & 15) * field(16, 2, 32) - offset * (block[i // 16] >> 4)
        case "q3_k":
            own_scale = field(96, 4, 8, i // 16) + 16 * field(104, 2, 4, i // 16) - 32
            return scale * own_scale * (field(32, 2, 32) + 4 * field(0, 1, 32) - 4)
        case "q6_k":
            return scale * signed(block[192 + i // 16]) * (field(0, 4, 64) + 16 * field(128, 2, 32) - 32)
    part = i // 32
    own_scale, own_offset = block[4 + part] & 63, block[8 + part] & 63
    if part >= 4:
        own_scale = (block[8 + part] & 15) + 16 * (block[part] >> 6)
        own_offset = (block[8 + part] >> 4) + 16 * (block[4 + part] >> 6)
    level = field(16, 4, 32) if name == "q4_k" else field(48, 4, 32) + 16 * field(16, 1, 32)
    return scale * own_scale * level - offset * own_offset


def packed_node(form, name, rows, dtype):
    (elements, size, places), random = BLOCKS[name], np.random.default_rng(rows)
    blocks, halves = random.integers(0, 256, (rows, size), np.uint8), random.normal(size=(rows, len(places)))
    halves = halves.astype("<f2")
    for column, place in enumerate(places):
        blocks[:, place : place + 2] = halves[:, [column]].view(np.uint8)
    if name == "mxfp4":
        blocks[:, 0] = random.integers(120, 134, rows)
    y = [
        unpacked(name, blocks[row].tolist(), halves[row].tolist(), i) for row, i in np.ndindex(rows, elements)
    ]
    attrs = {"format": f"gguf:{name}", "shape": [rows, elements], "output_dtype": dtype and code_of(dtype)}
    return form.node(blocks.ravel(), **attrs).giving(
        np.float32(y).reshape(rows, elements).astype(dtype or FLOAT32)
    )


@node_test("DequantizePacked", examples=4)
def test_packed_blocks(draw, form):
    dtype = draw(st.sampled_from([None, "float32", "float16", "bfloat16"]))
    # Hypothesis favours the first items of a list, and every format must be reached.
    name = np.random.default_rng(draw(st.integers(0, 2**32))).choice(list(BLOCKS))
    return packed_node(form, str(name), draw(st.integers(0, 2)), dtype)


@pytest.fixture
def device():
    with od.open("cpu_ref", fallback="allow") as device:
        yield device


@pytest.mark.parametrize("name", BLOCKS)
def test_each_packed_format(device, name):
    assert_agrees(device, packed_node(Form("DequantizePacked", 29, np.dtype(np.uint8)), name, 2, "float64"))


def test_int4_saturates_however_large_the_value(device):
    x, int4 = np.float32([1e12, np.inf, -1e12, -np.inf]), ml_dtypes.int4
    node = Form("QuantizeLinear", 21, FLOAT32).node(x, np.array(1, FLOAT32), np.array(0, int4))
    assert_agrees(device, node.giving(np.array([7, 7, -8, -8], int4)))


ONE, ZERO = np.array(1, np.float32), np.array(0, np.uint8)


@pytest.mark.parametrize("image", [(3,), (1, 3), (1, 1, 3)])
def test_a_convolutions_scales_are_by_filter_and_ties_are_rounded_before_the_zero_point(device, image):
    x, w = np.uint8([1, 2, 3]).reshape(1, 1, *image), np.ones((2, *[1] * (1 + len(image))), np.uint8)
    by_filter = np.float32([0.5, 2]), np.uint8([0, 0])
    node = Form("QLinearConv", 10, x.dtype).node(x, ONE, ZERO, w, *by_filter, ONE, np.array(1, np.uint8))
    assert_agrees(device, node.giving(np.uint8([1, 2, 3, 3, 5, 7]).reshape(1, 2, *image)))


def test_a_vector_of_parameters_for_the_left_factor_is_by_row(device):
    a, identity = np.uint8([[3, 4], [5, 6]]), np.eye(2, dtype=np.uint8)
    by_row = np.float32([1, 10]), np.uint8([1, 2])
    node = Form("QLinearMatMul", 21, a.dtype).node(a, *by_row, identity, ONE, ZERO, ONE, ZERO)
    assert_agrees(device, node.giving(np.uint8([[2, 3], [30, 40]]), unlike_runtime="it refuses them"))


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize(("shape", "block_size"), [((3,), None), ((2, 3), 2)])
def test_a_scale_of_the_wrong_shape_is_refused(device, dtype, shape, block_size):
    x, form = np.zeros((2, 4), dtype), Form("DequantizeLinear", 21, np.dtype(dtype))
    model, feeds = model_of(form.node(x, np.ones(shape, np.float32), block_size=block_size))
    with pytest.raises(od.Error, match="a scale or zero point has shape"):
        opdock.onnx.load(model, device).run(feeds)


@pytest.mark.parametrize(("columns", "rows"), [(256, 512), (512, 256), (3, 4)])
def test_factors_of_different_depths_are_refused(device, columns, rows):
    a, b = np.ones((1, columns), np.uint8), np.ones((rows, 1), np.uint8)
    model, feeds = model_of(Form("MatMulInteger", 10, a.dtype).node(a, b))
    with pytest.raises(od.ArgumentError, match=f"{columns} columns.*{rows} rows"):
        opdock.onnx.load(model, device).run(feeds)
