"""Nodes that make, reshape, cut or join tensors, also of strings and of the dtypes that no tensor holds."""

import math

import numpy as np
import pytest
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support import graphs
from support.node_draws import (
    EVERY_KIND,
    FLAGS,
    INDEX_DTYPES,
    MOVED_DTYPES,
    allowed_dtypes,
    axis_of,
    broadcasting_shapes,
    code_of,
    exact,
    rounded,
    some_axes,
    zeros,
)
from support.nodes import TENSOR_DTYPES, Form, assert_agrees, node_test, shapes, tensors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def draw_data(draw, form, shape):
    return draw(tensors(form.dtype, shape, EVERY_KIND))


def int64s(numbers):
    return None if numbers is None else np.array(numbers, np.int64)


def with_axes(form, x, named):
    """The axes are an attribute in older opsets, and an input in newer ones."""
    return form.node(x, axes=named) if form.has("axes") else form.node(x, int64s(named))


@node_test("Identity", "Size", "Shape", dtypes=MOVED_DTYPES, examples=0.5)
def test_what_computes_nothing(draw, form):
    x = draw_data(draw, form, shapes())
    bounds = {name: draw(st.none() | st.integers(-6, 6)) for name in form.schema.attributes}
    shape = int64s(x.shape[bounds.get("start") : bounds.get("end")])
    return form.node(x, **bounds).giving(
        {"Identity": x, "Size": np.int64(x.size), "Shape": shape}[form.op_type]
    )


@node_test("Dropout", examples=0.5)
def test_dropout_does_nothing_outside_training(draw, form):
    x, outputs = draw_data(draw, form, shapes()), draw(st.integers(1, 2))
    if form.has("ratio"):
        node = form.node(x, outputs=outputs, ratio=draw(st.sampled_from([None, 0.25])))
    else:
        ratio, training = draw(st.sampled_from([(None, None), (0.25, False), (0.0, True), (None, False)]))
        inputs = (
            None if value is None else np.array(value, dtype)
            for value, dtype in ((ratio, "f"), (training, "?"))
        )
        node = form.node(x, *inputs, outputs=outputs)
    departure = "its mask drops everything" if form.opset < 12 and outputs == 2 else None
    mask = np.ones(x.shape, bool if form.opset >= 10 else x.dtype)
    return node.giving(*(x, mask)[:outputs], unlike_runtime=departure)


@node_test("Constant", examples=0.5)
def test_constants(draw, form):
    x = draw_data(draw, form, shapes())
    choices = [({"value": x}, x)]
    if form.has("value_int"):
        choices += [({"value_int": 2**60}, np.int64(2**60)), ({"value_float": 0.1}, np.float32(0.1))]
        choices += [({"value_ints": [1, 2]}, int64s([1, 2])), ({"value_floats": [0.5]}, np.float32([0.5]))]
        choices += [({"value_strings": ["é"]}, np.array(["é"], object))]
    attrs, wanted = draw(st.sampled_from(choices))
    return form.node(**attrs).giving(wanted)


@node_test("ConstantOfShape")
def test_filled_constants(draw, form):
    dtype = draw(st.sampled_from(allowed_dtypes(form.schema.outputs[0], TENSOR_DTYPES)))
    shape, fill = draw(shapes()), draw(st.none() | tensors(dtype, [1], EVERY_KIND))
    wanted = np.full(shape, np.float32(0) if fill is None else fill[0])
    departure = "it gives no array of this dtype" if wanted.dtype.name == "bfloat16" else None
    return form.node(int64s(shape), value=fill).giving(wanted, unlike_runtime=departure)


@node_test("EyeLike")
def test_eyes(draw, form):
    x, k = draw_data(draw, form, shapes(2, 2)), draw(st.none() | st.integers(-6, 6) | st.just(2**62))
    dtype = draw(st.sampled_from([None, *allowed_dtypes(form.schema.outputs[0], TENSOR_DTYPES)]))
    ones = np.reshape([column - row == (k or 0) for row, column in np.ndindex(x.shape)], x.shape)
    node = form.node(x, k=k, dtype=None if dtype is None else code_of(dtype))
    return node.giving(ones.astype(x.dtype if dtype is None else dtype))


@node_test("Range")
def test_ranges(draw, form):
    start, limit, delta = (draw(tensors(form.dtype, ())) for _ in range(3))
    delta = delta if abs(delta) > 0.1 else np.ones_like(delta)
    first, end, step = (exact(bound).item() for bound in (start, limit, delta))
    values = [first + i * step for i in range(math.ceil((end - first) / step))]
    return form.node(start, limit, delta).giving(rounded(values, form.dtype)).with_scale(8)


@node_test("Reshape", dtypes=MOVED_DTYPES)
def test_reshape(draw, form):
    x, allows_zero = draw_data(draw, form, shapes()), draw(FLAGS) if form.has("allowzero") else None
    shape = draw(st.permutations([*x.shape, 1])) if x.size or allows_zero else [*x.shape, 1]
    asked = [0 if not allows_zero and x.shape[i : i + 1] == (side,) else side for i, side in enumerate(shape)]
    if x.size and draw(st.booleans()):
        asked[draw(st.integers(0, x.ndim))] = -1
    return form.node(x, int64s(asked), allowzero=allows_zero).giving(x.reshape(shape))


@node_test("Flatten", dtypes=MOVED_DTYPES, examples=0.5)
def test_flatten(draw, form):
    x = draw_data(draw, form, shapes(min_rank=1))
    given = draw(st.none() | st.just(x.ndim) | axis_of(form, x.ndim))
    axis = 1 if given is None else given
    return form.node(x, axis=given).giving(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@node_test("Squeeze", "Unsqueeze", dtypes=MOVED_DTYPES)
def test_axes_of_size_1(draw, form):
    shape = draw(shapes(min_rank=1, max_side=3))
    named = draw(some_axes(form, len(shape), min_size=1))
    shape = [1 if axis in np.mod(named, len(shape)) else side for axis, side in enumerate(shape)]
    x = draw_data(draw, form, shape)
    if form.op_type == "Unsqueeze":
        return with_axes(form, x.squeeze(tuple(named)), named).giving(x)
    named = draw(st.sampled_from([named, named, None, []]))
    return with_axes(form, x, named).giving(x.squeeze(tuple(named) if named else None))


@node_test("Transpose", dtypes=MOVED_DTYPES)
def test_transpose(draw, form):
    x = draw_data(draw, form, shapes(max_rank=5, max_side=3))
    order = draw(st.none() | st.permutations(range(x.ndim)))
    return form.node(x, perm=order).giving(x.transpose(order))


@node_test("Expand", dtypes=MOVED_DTYPES)
def test_expand(draw, form):
    own, other = draw(broadcasting_shapes(2))
    x = draw_data(draw, form, own)
    return form.node(x, int64s(other)).giving(np.broadcast_to(x, np.broadcast_shapes(own, other)))


@node_test("Tile", dtypes=MOVED_DTYPES)
def test_tile(draw, form):
    x = draw_data(draw, form, shapes(max_side=3))
    repeats = draw(shapes(x.ndim, x.ndim, max_side=3))
    return form.node(x, int64s(repeats)).giving(np.tile(x, repeats))


@node_test("Concat", dtypes=MOVED_DTYPES)
def test_concat(draw, form):
    shape = draw(shapes(min_rank=1))
    axis, parts = draw(axis_of(form, len(shape))), []
    for size in draw(shapes(min_rank=1)):
        sides = list(shape)
        sides[axis] = size
        parts.append(draw_data(draw, form, sides))
    return form.node(*parts, axis=axis).giving(np.concatenate(parts, axis))


@node_test("Split", dtypes=MOVED_DTYPES)
def test_split(draw, form):
    shape, sizes = list(draw(shapes(min_rank=1))), list(draw(shapes(min_rank=1)))
    axis, is_even = draw(st.none() | axis_of(form, len(shape))), draw(st.booleans())
    if is_even:
        sizes = [sizes[0] + 1] * len(sizes)
        sizes[-1] -= form.has("num_outputs") and len(sizes) > 1 and sizes[0] > 1 and draw(st.booleans())
    shape[axis or 0] = sum(sizes)
    x, given = draw_data(draw, form, shape), None if is_even else sizes
    inputs, attrs = ([x], {"split": given}) if form.has("split") else ([x, int64s(given)], {})
    count = len(sizes) if is_even and form.has("num_outputs") else None
    node = form.node(*inputs, outputs=len(sizes), axis=axis, num_outputs=count, **attrs)
    return node.giving(*np.split(x, np.cumsum(sizes[:-1], dtype=int), axis or 0))


@node_test("Slice", dtypes=MOVED_DTYPES, examples=2)
def test_slice(draw, form):
    x, dtype = draw_data(draw, form, shapes(min_rank=1)), np.int64 if form.has("axes") else draw(INDEX_DTYPES)
    named = draw(st.none() | some_axes(form, x.ndim, min_size=1))
    sliced, limits = named or range(draw(st.integers(1, x.ndim))), np.iinfo(dtype)
    bounds = st.integers(-7, 7) | st.sampled_from([limits.min, limits.max])
    starts, ends = ([draw(bounds) for _ in sliced] for _ in range(2))
    steps = None
    if not form.has("axes") and draw(st.booleans()):
        steps = [draw(st.sampled_from([1, -1, 2, -2, 7])) for _ in sliced]
    wanted, departure = x, None
    for axis, start, end, step in zip(sliced, starts, ends, steps or [1] * len(sliced), strict=True):
        if step < 0 and end == limits.max:
            departure = "it takes the largest end, going backwards, for the start of the axis"
        side, is_backwards = x.shape[axis], step < 0
        start = min(max(start + side * (start < 0), 0), side - is_backwards)
        end = min(max(end + side * (end < 0), -is_backwards), side - is_backwards)
        wanted = wanted.take(np.arange(start, end, step), axis)
    if form.has("axes"):
        return form.node(x, starts=starts, ends=ends, axes=named).giving(wanted)
    inputs = (None if each is None else np.array(each, dtype) for each in (starts, ends, named, steps))
    return form.node(x, *inputs).giving(wanted, unlike_runtime=departure)


def padded(x, axis, before, after, mode, fill):
    """Pad one axis, after cropping it by the negative counts."""
    x = np.moveaxis(x, axis, 0)
    x = x[max(-before, 0) : len(x) + min(after, 0)]
    side, period = len(x), max(2 * len(x) - 2, 1)
    sources = {
        "constant": lambda i: i if 0 <= i < side else side,
        "edge": lambda i: min(max(i, 0), side - 1),
        "reflect": lambda i: min(i % period, -i % period),
        "wrap": lambda i: i % side,
    }
    filler = np.broadcast_to(fill, (1, *x.shape[1:]))
    places = [sources[mode](i) for i in range(-max(before, 0), side + max(after, 0))]
    return np.moveaxis(np.concatenate([x, filler])[places], 0, axis)


@node_test("Pad", dtypes=MOVED_DTYPES, examples=2)
def test_pad(draw, form):
    mode = draw(st.sampled_from([None, "constant", "edge", "reflect", *["wrap"] * (form.opset >= 19)]))
    x = draw_data(draw, form, shapes(1, 3, min_side=int(mode not in (None, "constant"))))
    named = draw(st.none() | some_axes(form, x.ndim, min_size=1)) if form.opset >= 18 else None
    fill = draw(st.none() | tensors(form.dtype, (), ["ties"] if form.has("pads") else EVERY_KIND))
    wanted, befores, afters, departure = x, [], [], None
    for axis in named or range(x.ndim):
        before = draw(st.integers(-max(x.shape[axis] - 1, 0), 3))
        after = draw(st.integers(-max(x.shape[axis] - 1 + min(before, 0), 0), 3))
        if mode == "reflect" and max(before, after) >= x.shape[axis] + min(before, 0) + min(after, 0):
            departure = "it refuses to reflect more than once"
        wanted = padded(
            wanted, axis, before, after, mode or "constant", zeros(x.dtype) if fill is None else fill
        )
        befores, afters = [*befores, before], [*afters, after]
    if form.has("pads"):
        node = form.node(x, pads=befores + afters, mode=mode, value=None if fill is None else float(fill))
    else:
        node = form.node(x, int64s(befores + afters), fill, int64s(named), mode=mode)
    return node.giving(wanted, unlike_runtime=departure)


@pytest.mark.parametrize("value", [-3e38, 1e5, 0.1])
def test_the_attribute_of_an_old_pad_is_rounded_to_the_dtype(dev, value):
    x = np.float16([1])
    assert assert_agrees(dev, Form("Pad", 10, x.dtype).node(x, pads=[1, 0], value=value))


@node_test("CenterCropPad", dtypes=MOVED_DTYPES)
def test_centre_crop_pad(draw, form):
    x = draw_data(draw, form, shapes(1, 3, min_side=1))
    named = draw(st.none() | some_axes(form, x.ndim, min_size=1))
    wanted, sizes = x, [draw(st.integers(1, 6)) for _ in named or x.shape]
    for axis, size in zip(named or range(x.ndim), sizes, strict=True):
        before = int((size - x.shape[axis]) / 2)
        wanted = padded(wanted, axis, before, size - x.shape[axis] - before, "constant", zeros(x.dtype))
    shape = np.array(sizes, draw(INDEX_DTYPES))
    departure = "it refuses a shape of int32" if shape.dtype == np.int32 else None
    return form.node(x, shape, axes=named).giving(wanted, unlike_runtime=departure)


@node_test("Trilu", dtypes=MOVED_DTYPES)
def test_triangles(draw, form):
    x, upper = draw_data(draw, form, shapes(min_rank=2)), draw(FLAGS)
    k, wanted = draw(st.none() | st.integers(-6, 6) | st.sampled_from([2**62, -(2**62)])), x.copy()
    for row, column in np.ndindex(x.shape[-2:]):
        if column - row > (k or 0) if upper == 0 else column - row < (k or 0):
            wanted[..., row, column] = zeros(x.dtype)
    return form.node(x, int64s(k), upper=upper).giving(wanted)


@node_test("Pack", "Unpack")
def test_packing(draw, form):
    radix, group = draw(st.sampled_from([(2, 1), (8, 1), (32, 1), (256, 1), (3, 5), (10, 3), (255, 7)]))
    word = form.dtype if form.op_type == "Unpack" else np.dtype(draw(st.sampled_from(["uint8", "uint32"])))
    rows, count = draw(shapes(max_rank=2, max_side=2)), draw(st.integers(0, 12))
    codes = np.random.default_rng(count).integers(radix, size=(*rows, count)).astype(np.uint8)
    width, word_bits = (radix**group - 1).bit_length(), 8 * word.itemsize
    words = np.zeros((*rows, math.ceil(math.ceil(count / group) * width / word_bits)), word)
    for row in np.ndindex(rows):
        digits = enumerate(codes[row].tolist())
        number = sum(code * radix ** (i % group) << i // group * width for i, code in digits)
        words[row] = [(number >> i * word_bits) % 2**word_bits for i in range(words.shape[-1])]
    axis = draw(st.none() | axis_of(form, codes.ndim))
    codes, words = (np.moveaxis(x, -1, -1 if axis is None else axis) for x in (codes, words))
    attrs = {"bits": width} if group == 1 else {"radix": radix, "group_size": group}
    if form.op_type == "Unpack":
        return form.node(words, int64s(count), axis=axis, **attrs).giving(codes)
    return form.node(codes, axis=axis, output_type=code_of(word), **attrs).giving(words)


@pytest.mark.parametrize(
    ("first", "second"), [((1, 0), (2, 4)), ((2, 4), (0, 0)), ((2, 4), (5, 0, 1)), ((0, 3), (2, 0))]
)
def test_an_empty_input_of_concat_need_not_have_the_others_sizes(first, second):
    proto = graphs.model_from("(float[] a, float[] b) => (float[] y) { y = Concat<axis=1>(a, b) }")
    inputs = {"a": graphs.normal(*first), "b": graphs.normal(*second)}
    with od.open("cpu_ref", fallback="error") as device:
        got = opdock.onnx.load(proto, device).run(inputs)["y"]
    np.testing.assert_array_equal(got, graphs.oracle(proto)(inputs)["y"], strict=True)
