"""Each tuned kernel against its operator's formula, around the edges of vectors, tiles and blocks."""

import math
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import opdock as od
from opdock import ops
from opdock.kernels import DTYPES
from opdock_numba_fast.tuned import gemm, normalisation, strides, sums

EDGES = [1, 2, 3, 5, 6, 7, 8, 13, 15, 16, 17, 31, 33, 63, 64, 65, 129, 241, 385, 1025]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 100.0, -100.0, np.inf, -np.inf, np.nan]
FLOATS = ["float32", "float32", "float16"]
GUARD = 16


class Subject(NamedTuple):
    dev: od.Device
    most_elements: int


def subject_param(backend, width, slow=False):
    return pytest.param(
        (backend, width), id=f"{backend}-{width or 'native'}", marks=[pytest.mark.slow] * slow
    )


@pytest.fixture(
    scope="module",
    params=[
        subject_param("numba_fast", ""),
        subject_param("checked_tuned", "4"),
        *(subject_param("numba_fast", width, slow=True) for width in ("4", "8", "16")),
        *(subject_param("checked_tuned", width, slow=True) for width in ("8", "16")),
    ],
)
def subject(request):
    backend, width = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPDOCK_VECTOR_WIDTH", width)
        patch.setenv("OPDOCK_THREADS", "3")
        if backend == "checked_tuned":  # the interpreter is slow, so let small tensors reach every path
            for module, name, value in [
                (strides, "ELEMENTS_PER_BLOCK", 16), (gemm, "MAX_ROWS", 12), (gemm, "MAX_DEPTH", 5),
                (sums, "RUN", 2), (sums, "STRIP", 16), (normalisation, "COLUMN_RUN", 3),
            ]:  # fmt: skip
                patch.setattr(module, name, value)
        with od.open(backend, fallback="error") as dev:
            yield Subject(dev, 400 if backend == "checked_tuned" else 200_000)


@st.composite
def shapes(draw, most_elements, min_rank=0, max_rank=4):
    shape = []
    for _ in range(draw(st.integers(min_rank, max_rank))):
        room = most_elements // max(math.prod(shape), 1)
        shape.append(draw(st.sampled_from([size for size in EDGES * 2 if size <= room] + [0])))
    return tuple(draw(st.permutations(shape)))


@st.composite
def arrays(draw, shape, dtype, special=True):
    random, dtype = np.random.default_rng(draw(st.integers(0, 2**16))), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind == "f":
        array, extremes = np.array(random.standard_normal(shape) * 2, dtype), SPECIAL
    else:
        limits = np.iinfo(dtype)
        array = np.array(random.integers(limits.min, limits.max, shape, dtype, endpoint=True))
        extremes = [limits.min, limits.max, 0, 1, 3, max(limits.min, -1)]
    for value in draw(st.lists(st.sampled_from(extremes), max_size=4)) if special and array.size else ():
        array.flat[draw(st.sampled_from([0, array.size - 1]) | st.integers(0, array.size - 1))] = value
    return array


def check(subject, op, *inputs, ulps=0, magnitude=0.0, prepack=None, **attrs):
    """The result may be off by `ulps` of itself plus `magnitude`, and must leave its neighbours alone."""
    dev, wanted = subject.dev, op.formula(*inputs, **attrs)
    tensors = [None if array is None else dev.tensor(array) for array in inputs]
    if prepack:
        tensors[1] = op.prepack(prepack, tensors[1], **attrs)
    poison = np.full(wanted.size + 2 * GUARD, 77).astype(wanted.dtype)
    memory = dev.tensor(poison)
    plan = op.plan(*tensors, out=memory[GUARD:-GUARD].reshape(wanted.shape), **attrs)
    got = plan.run(workspace=dev.tensor(np.full(plan.workspace_size, 0xFF, np.uint8))).numpy()
    for edge in (np.s_[:GUARD], np.s_[-GUARD:]):
        np.testing.assert_array_equal(memory[edge].numpy(), poison[edge])
    if wanted.dtype.kind != "f" or not ulps:
        np.testing.assert_array_equal(got, wanted, strict=True)
        return
    finite, limits = np.isfinite(wanted), np.finfo(wanted.dtype)
    np.testing.assert_array_equal(got[~finite], wanted[~finite])
    scale = np.abs(wanted[finite].astype(np.float64)) + np.broadcast_to(magnitude, wanted.shape)[finite]
    allowed = (ulps if wanted.dtype != np.float16 else 1) * (
        float(limits.eps) * scale + float(limits.smallest_subnormal)
    )
    error = np.abs(got[finite].astype(np.float64) - wanted[finite])
    assert (error <= allowed).all(), f"off by up to {np.max(error / allowed):.1f} times the allowance"


def broadcast_part(data, shape):
    tail = shape[data.draw(st.integers(0, len(shape))) :] if data.draw(st.booleans()) else shape
    return tuple(size if data.draw(st.integers(0, 2)) else 1 for size in tail)


def dtype_params(quick, rest):
    return [*quick, *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in rest)]


@pytest.mark.parametrize(
    "dtype", dtype_params(["float32", "int64"], ["float16", "float64", "int8", "int32", "uint8", "uint32"])
)
@pytest.mark.parametrize("op", [ops.add, ops.sub, ops.mul, ops.div], ids=repr)
@given(data=st.data())
def test_arithmetic_broadcasts_and_is_exact(subject, op, dtype, data):
    shape = data.draw(shapes(subject.most_elements))
    check(subject, op, *(data.draw(arrays(broadcast_part(data, shape), dtype)) for _ in "ab"))


@given(st.data(), st.sampled_from([*FLOATS, "float64"]))
def test_pow(subject, data, dtype):
    shape = data.draw(shapes(subject.most_elements // 10))
    exponents = st.sampled_from([2, 0.5, 3, -1, 0]).map(lambda value: np.array(value, dtype))
    exponent = data.draw(exponents | arrays(broadcast_part(data, shape), dtype))
    check(subject, ops.pow, data.draw(arrays(broadcast_part(data, shape), dtype)), exponent, ulps=1)


@pytest.mark.parametrize(
    ("op", "ulps"), [(ops.relu, 0), (ops.sqrt, 0), (ops.exp, 2), (ops.erf, 2), (ops.gelu, 2)], ids=repr
)
@given(data=st.data(), dtype=st.sampled_from([*FLOATS, "float64"]))
def test_unary(subject, op, ulps, data, dtype):
    x = data.draw(arrays(data.draw(shapes(subject.most_elements)), dtype))
    # GELU's negative tail is a difference, so it is accurate only relative to x.
    check(subject, op, x, ulps=ulps, magnitude=np.abs(x) if op is ops.gelu else 0.0)


@given(
    st.data(),
    st.sampled_from(sorted(DTYPES - {np.dtype("u8")}, key=str)),
    st.sampled_from(sorted(DTYPES, key=str)),
)
def test_cast(subject, data, source, target):
    check(
        subject, ops.cast, data.draw(arrays(data.draw(shapes(subject.most_elements)), source)), dtype=target
    )


@settings(max_examples=150)
@given(st.data(), st.sampled_from([*FLOATS, "float64", "int32", "int8"]), st.booleans(), st.booleans())
def test_sums_and_means(subject, data, dtype, is_mean, keepdims):
    x = data.draw(arrays(data.draw(shapes(subject.most_elements)), dtype))
    op = ops.reduce_mean if is_mean and x.dtype.kind == "f" else ops.reduce_sum
    attrs = {"axes": data.draw(st.none() | hnp.valid_tuple_axes(x.ndim)), "keepdims": keepdims}
    attrs["impl_mode"] = data.draw(st.sampled_from(["default", "high_performance"]))
    check(subject, op, x, ulps=8, magnitude=op.formula(np.abs(x.astype(np.float64)), **attrs), **attrs)


@given(st.data())
def test_softmax(subject, data):
    x = data.draw(arrays(data.draw(shapes(subject.most_elements)), np.float32))
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1)) if x.ndim else -1
    # Rounding x - max(x) to float32 costs up to half its size in units of the last place.
    spread = np.ptp(x[np.isfinite(x)]) if np.isfinite(x).any() else 0
    check(subject, ops.softmax, x, axis=axis, ulps=16 + spread / 2)


@given(st.data(), st.sampled_from([ops.exp, ops.gelu, ops.softmax]))
def test_high_performance_keeps_to_its_stated_error(subject, data, op):
    x = data.draw(arrays(data.draw(shapes(subject.most_elements, min_rank=1)), np.float32, special=False))
    attrs = {"axis": data.draw(st.integers(0, x.ndim - 1))} if op is ops.softmax else {}
    error, magnitude = {ops.exp: (5e-6, 0), ops.gelu: (1e-4, 1), ops.softmax: (1e-5, 0)}[op]
    check(subject, op, x, ulps=error * 2**23, magnitude=magnitude, impl_mode="high_performance", **attrs)


@given(st.data(), st.sampled_from(FLOATS), st.sampled_from([0, 1000]), st.booleans())
def test_layer_norm(subject, data, dtype, mean, has_bias):
    x = data.draw(arrays(data.draw(shapes(subject.most_elements, min_rank=1)), dtype, special=False))
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    scale, bias = (data.draw(arrays(x.shape[axis:], dtype, special=False)) for _ in "sb")
    magnitude = np.abs(scale) + np.abs(bias)
    check(
        subject,
        ops.layer_norm,
        x + mean,
        scale,
        bias if has_bias else None,
        axis=axis,
        ulps=8,
        magnitude=magnitude,
    )


MOVED = st.sampled_from(["float32", "float32", "int64", "float16", "bool"])


@settings(max_examples=150)
@given(st.data(), MOVED)
def test_transpose(subject, data, dtype):
    x = data.draw(arrays(data.draw(shapes(subject.most_elements, max_rank=5)), dtype))
    check(subject, ops.transpose, x, perm=data.draw(st.none() | st.permutations(range(-x.ndim, 0))))


@given(st.data(), MOVED)
def test_slice(subject, data, dtype):
    x = data.draw(arrays(data.draw(shapes(subject.most_elements)), dtype))
    axes = data.draw(hnp.valid_tuple_axes(x.ndim))
    ends = st.sampled_from([0, 1, -1, 2, -3, 17, 2**63 - 1, -(2**63)])
    starts, stops, steps = (
        [data.draw(values) for _ in axes]
        for values in (ends, ends, st.sampled_from([1, 1, -1, 2, -3, 2**62]))
    )
    check(subject, ops.slice, x, starts=starts, stops=stops, steps=steps, axes=axes)


@given(st.data(), MOVED, st.lists(st.sampled_from([0, 1, 3, 17]), min_size=1, max_size=4))
def test_concat(subject, data, dtype, extents):
    others = data.draw(shapes(subject.most_elements // 10, max_rank=3))
    axis = data.draw(st.integers(0, len(others)))
    parts = [data.draw(arrays((*others[:axis], extent, *others[axis:]), dtype)) for extent in extents]
    check(subject, ops.concat, *parts, axis=axis - data.draw(st.sampled_from([0, len(others) + 1])))


@given(st.data(), MOVED, st.sampled_from([np.int32, np.int64]))
def test_gather(subject, data, dtype, index_dtype):
    x = data.draw(arrays(data.draw(shapes(subject.most_elements // 4, min_rank=1)), dtype))
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    assume(x.shape[axis])
    valid = st.integers(-x.shape[axis], x.shape[axis] - 1)
    indices = data.draw(
        hnp.arrays(index_dtype, hnp.array_shapes(min_dims=0, max_dims=2, min_side=0), elements=valid)
    )
    check(subject, ops.gather, x, indices, axis=axis)


def check_product(subject, data, op, a, b, bias_shape, prepack, **attrs):
    """Each of the terms is allowed a few roundings of its size."""
    shape = op.formula(a, b, **attrs).shape
    addends = [data.draw(st.none() | arrays(each, a.dtype, special=False)) for each in (bias_shape, shape)]
    magnitude = op.formula(
        *(None if x is None else np.abs(x.astype(np.float64)) for x in (a, b, *addends)), **attrs
    )
    activation = data.draw(st.sampled_from(["none", "relu", "gelu"]))
    packed = data.draw(st.sampled_from([None, prepack]))
    check(
        subject,
        op,
        a,
        b,
        *addends,
        activation=activation,
        prepack=packed,
        ulps=8,
        magnitude=magnitude,
        **attrs,
    )


@settings(max_examples=120)
@given(st.data(), st.sampled_from(FLOATS))
def test_matmul(subject, data, dtype):
    batch = data.draw(st.sampled_from([(), (), (2,), (3, 2), (0,)]))
    rows, depth, columns = data.draw(shapes(subject.most_elements * 8 // max(math.prod(batch), 1), 3, 3))
    a_shape = data.draw(st.sampled_from([(*broadcast_part(data, batch), rows, depth)] * 4 + [(depth,)]))
    b_shape = data.draw(st.sampled_from([(*broadcast_part(data, batch), depth, columns)] * 4 + [(depth,)]))
    a, b = data.draw(arrays(a_shape, dtype)), data.draw(arrays(b_shape, dtype, special=False))
    check_product(subject, data, ops.matmul, a, b, b_shape[1:][-1:], "b")


@st.composite
def windows(draw, most_side):
    """An image's height and width, a window that fits it, and how that slides."""

    def pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    window, dilations, pads = pair(1, 3), pair(1, 2), pair(0, 2) + pair(0, 2)
    least = [max((window[i] - 1) * dilations[i] + 1 - pads[i] - pads[i + 2], 1) for i in (0, 1)]
    image = [side + extra for side, extra in zip(least, pair(0, most_side), strict=True)]
    layout = draw(st.sampled_from(["NCHW", "NHWC"]))
    return image, window, {"strides": pair(1, 3), "pads": pads, "dilations": dilations, "layout": layout}


def image_shape(layout, batch, image, channels):
    return (batch, channels, *image) if layout == "NCHW" else (batch, *image, channels)


@settings(max_examples=120)
@given(st.data(), st.sampled_from(FLOATS), st.sampled_from([1, 1, 1, 2, 3]), st.sampled_from([1, 1, 1, 2, 0]))
def test_conv(subject, data, dtype, groups, batch):
    is_small = subject.most_elements < 1000
    image, window, attrs = data.draw(windows(1 if is_small else 18))
    channels, filters = data.draw(shapes(20 if is_small else 10_000, 2, 2))
    x = data.draw(arrays(image_shape(attrs["layout"], batch, image, channels * groups), dtype))
    w = data.draw(arrays((filters * groups, channels, *window), dtype, special=False))
    check_product(subject, data, ops.conv2d, x, w, w.shape[:1], "w", groups=groups, **attrs)


@given(st.data(), st.sampled_from(FLOATS), st.booleans(), st.booleans())
def test_pooling(subject, data, dtype, ceil_mode, count_pads):
    is_small = subject.most_elements < 1000
    image, window, attrs = data.draw(windows(3 if is_small else 18))
    batch, channels = data.draw(shapes(9 if is_small else 200, 2, 2))
    x = data.draw(arrays(image_shape(attrs["layout"], batch, image, channels), dtype))
    attrs |= {"window": window, "ceil_mode": ceil_mode}
    check(subject, ops.max_pool2d, x, **attrs)
    attrs |= {"count_pads": count_pads}
    check(subject, ops.avg_pool2d, x, ulps=4, magnitude=ops.avg_pool2d.formula(np.abs(x), **attrs), **attrs)
