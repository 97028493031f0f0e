"""Cast, CastLike and BitCast between the number types."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from support.node_draws import EVERY_KIND, FLAGS, allowed_dtypes, code_of, is_float, rounded, run_node
from support.nodes import TENSOR_DTYPES, node_test, shapes, tensors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SMALL_FLOATS = (
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    *("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e8m0fnu"),
)
SMALL_DTYPES = (*SMALL_FLOATS, "int4", "uint4", "int2", "uint2")
NUMBER_DTYPES = (*TENSOR_DTYPES, *SMALL_DTYPES)


def bit_width(dtype):
    if dtype.name not in SMALL_DTYPES:
        return 8 * dtype.itemsize
    return (ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo)(dtype).bits


def runtime_cannot_give(dtype):
    return "it gives no array of this dtype" if dtype.name in (*SMALL_DTYPES, "bfloat16") else None


def every_value(dtype):
    """Return all the values of a small dtype, in the order of their bits."""
    return np.arange(2 ** bit_width(dtype), dtype=np.uint8).view(dtype)


def to_small_float(x, dtype, saturates, opset):
    """Follow the specification's tables, by a search for the nearest value."""
    values = every_value(dtype).astype(float)
    ladder = sorted({abs(value) for value in values if np.isfinite(value)})
    largest = ladder[-1]
    ladder.append(2 * largest - ladder[-2])  # what rounds to this step is out of range
    if bit_width(dtype) < 8:
        saturates, x = True, largest if np.isnan(x) else x
    if np.isnan(x) or (np.isinf(x) and opset < 24 and dtype.name.endswith("fnuz")):
        return np.nan
    size = min(abs(x), ladder[-1])
    nearest = ladder[min(range(len(ladder)), key=lambda step: (abs(ladder[step] - size), step % 2))]
    if nearest > largest:
        nearest = largest if saturates else np.inf if np.isinf(values).any() else np.nan
    return np.copysign(nearest, x)


def to_power_of_two(x, saturates, mode):
    powers = 2.0 ** np.arange(-127, 128)
    if not powers[0] <= x <= powers[-1]:
        return np.clip(x, powers[0], powers[-1]) if saturates else np.nan
    below, above = powers[powers <= x][-1], powers[powers >= x][0]
    return {"up": above, "down": below, "nearest": below if x - below < above - x else above}[mode]


@node_test("Cast", "CastLike", dtypes=NUMBER_DTYPES, examples=5)
def test_casts(draw, form):
    target = draw(st.sampled_from(allowed_dtypes(form.schema.outputs[0], NUMBER_DTYPES)))
    x = draw(tensors(form.dtype, shapes(max_rank=2), EVERY_KIND))
    saturate = draw(FLAGS) if form.has("saturate") and target.name in SMALL_FLOATS else None
    mode = draw(st.sampled_from([None, "up", "down", "nearest"])) if target.name == "float8_e8m0fnu" else None
    values = x.astype(float if is_float(x.dtype) else object if x.dtype.name in TENSOR_DTYPES else int)
    if target.name == "float8_e8m0fnu":  # it is undefined for negative numbers
        x = np.where(values < 0, np.ones_like(x), x)
        wanted = [to_power_of_two(value, saturate != 0, mode or "up") for value in x.astype(float).flat]
    elif target.name in SMALL_FLOATS and target != x.dtype:
        wanted = [to_small_float(value, target, saturate != 0, form.opset) for value in x.astype(float).flat]
    elif "int" in target.name and is_float(x.dtype):  # it is undefined for a float that is out of range
        limits = ml_dtypes.iinfo(target)
        x = np.where((float(limits.min) <= values) & (values < float(limits.max)), x, np.ones_like(x))
        wanted = x.astype(float)
    else:
        wanted = values
    wanted = rounded(np.reshape(wanted, x.shape), target)
    attrs = {"saturate": saturate, "round_mode": mode}
    if form.op_type == "CastLike":
        return form.node(x, np.ones(2, target), **attrs).giving(wanted).with_scale(0)
    node = form.node(x, to=code_of(target), **attrs)
    return node.giving(wanted, unlike_runtime=runtime_cannot_give(target)).with_scale(0)


@node_test("BitCast", dtypes=(*NUMBER_DTYPES, "complex64"), examples=2)
def test_bit_casts(draw, form):
    targets = allowed_dtypes(form.schema.outputs[0], NUMBER_DTYPES)
    target = draw(st.sampled_from([dtype for dtype in targets if bit_width(dtype) == bit_width(form.dtype)]))
    shape, random = draw(shapes()), np.random.default_rng(draw(st.integers(0, 999)))
    top = 2 if np.bool_ in (target, form.dtype) else 2 ** min(bit_width(target), 8)
    data = random.integers(top, size=np.prod(shape, dtype=int) * target.itemsize, dtype=np.uint8).tobytes()
    x, wanted = (np.frombuffer(data, dtype).reshape(shape) for dtype in (form.dtype, target))
    return (
        form.node(x, to=code_of(target))
        .giving(wanted, unlike_runtime=runtime_cannot_give(target))
        .with_scale(0)
    )


@pytest.mark.parametrize("name", SMALL_FLOATS[:-1])
@pytest.mark.parametrize(("opset", "saturate"), [(23, 1), (28, 1), (28, 0)])
def test_every_tie_between_small_floats_goes_to_the_even_one(name, opset, saturate):
    dtype = np.dtype(name)
    values = np.unique(every_value(dtype).astype(float))
    values = values[np.isfinite(values)]
    beyond = values[-1] + (values[-1] - values[-2]) * np.array([0.49, 0.5, 0.51])
    x = np.concatenate([(values[1:] + values[:-1]) / 2, beyond, [np.inf, -np.inf, np.nan]])
    (y,) = run_node("cpu_ref", "Cast", opset, x, fallback="allow", to=code_of(dtype), saturate=saturate)
    np.testing.assert_array_equal(
        y.astype(float), [to_small_float(each, dtype, saturate, opset) for each in x]
    )


@pytest.mark.parametrize(
    ("x", "target", "wanted"),
    [
        (np.array(["1.5", "1e9"], object), "float8_e4m3fn", [1.5, 448]),
        (np.array(["-8", "7"], object), "int4", [-8, 7]),
        (np.array([-8, 7], "int4"), object, ["-8", "7"]),
    ],
)
def test_strings_are_cast_from_and_to_small_dtypes(x, target, wanted):
    (y,) = run_node("cpu_ref", "Cast", 21, x, fallback="allow", to=code_of(target))
    assert (y.dtype, y.tolist()) == (np.dtype(target), wanted)
