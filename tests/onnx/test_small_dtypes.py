"""Float8, int4 and the like are cast on the device, and pass through every part of a model."""

import contextlib
import copy

import ml_dtypes
import numpy as np
import pytest

import opdock as od
import opdock.onnx
from support import graphs
from support.node_draws import BACKENDS, code_of, run_node

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOAT8 = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"
NARROWER_FLOATS = "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"
INTEGERS = "int4", "uint4", "int2", "uint2"
E4M3, E8M0 = np.dtype("float8_e4m3fn"), np.dtype("float8_e8m0fnu")
EVERY_BYTE = np.arange(256, dtype=np.uint8)
FLOATS = "float16", "bfloat16", "float32", "float64"


@pytest.fixture(params=[*BACKENDS, "opaque"])
def device(request):
    """Yield a device on which nothing may fall back, or one with few kernels and no addressable memory."""
    with od.open(request.param, fallback="allow" if request.param == "opaque" else "error") as opened:
        yield opened


def assert_same_bits(got, wanted):
    assert type(got) is np.ndarray
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), wanted.view(f"u{got.itemsize}"))


def numbers_around(target, source):
    """Return every number of a 16-bit source, or else those at and beside each rounding boundary."""
    source = np.dtype(source)
    if source.itemsize == 2:
        return np.arange(2**16, dtype=np.uint16).view(source)
    values = EVERY_BYTE.view(target).astype(float)
    values = np.unique(abs(values[np.isfinite(values)]))
    values = np.concatenate([values, [values[-1] + np.diff(values)[-1], 2 * values[-1]]])
    limits = np.finfo(source)
    extremes = [0, limits.smallest_subnormal, values[0] / 2, limits.max, np.inf, np.nan]
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, extremes]).astype(source)
    points = np.concatenate([np.nextafter(points, -np.inf), points, np.nextafter(points, np.inf)])
    return np.concatenate([points, -points])


@pytest.mark.parametrize("name", [*FLOAT8, *NARROWER_FLOATS, E8M0.name, *INTEGERS])
@pytest.mark.parametrize("constants", [(), [0]])
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_byte_is_decoded_as_ml_dtypes_does(backend, constants, name):
    x = EVERY_BYTE.view(name)
    if constants:  # a file keeps only the bits that the dtype has
        x = x[: 2 ** (ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo)(x.dtype).bits]
    (y,) = run_node(backend, "Cast", 28, x, constants=constants, to=code_of("float32"))
    assert_same_bits(y, x.astype(np.float32))


@pytest.mark.parametrize("name", FLOAT8)
@pytest.mark.parametrize(("opset", "saturate"), [(23, 1), (24, 1), (24, 0)])
@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_float8_has_the_bits_that_ml_dtypes_gives(backend, source, opset, saturate, name):
    x, largest = numbers_around(name, source), float(ml_dtypes.finfo(name).max)
    wanted = x.astype(float)
    if opset < 24 and name.endswith("fnuz"):
        wanted[np.isinf(wanted)] = np.nan
    wanted = np.clip(wanted, -largest, largest) if saturate else wanted
    (y,) = run_node(backend, "Cast", opset, x, to=code_of(name), saturate=saturate)
    assert_same_bits(y, wanted.astype(name))


@pytest.mark.parametrize("name", NARROWER_FLOATS)
@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_narrower_float_always_saturates_and_takes_nan_for_its_largest_number(backend, source, name):
    x, largest = numbers_around(name, source), float(ml_dtypes.finfo(name).max)
    wanted = np.clip(np.nan_to_num(x.astype(float), nan=largest), -largest, largest)
    (y,) = run_node(backend, "Cast", 28, x, to=code_of(name), saturate=0)
    assert_same_bits(y, wanted.astype(name))


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
@pytest.mark.parametrize("saturate", [1, 0])
@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_power_of_two_is_rounded_by_its_mode(backend, source, saturate, mode):
    x, powers = numbers_around(E8M0, source), 2.0 ** np.arange(-127, 128)
    sizes = abs(x.astype(float))
    in_range = np.clip(np.nan_to_num(sizes), powers[0], powers[-1])
    below, above = np.searchsorted(powers, in_range, "right") - 1, np.searchsorted(powers, in_range)
    nearest = np.where(in_range - powers[below] < powers[above] - in_range, below, above)
    codes = {"up": above, "down": below, "nearest": nearest}[mode]
    codes[np.isnan(sizes) if saturate else sizes != in_range] = 255
    (y,) = run_node(backend, "Cast", 24, x, to=code_of(E8M0), saturate=saturate, round_mode=mode)
    assert_same_bits(y, codes.astype(np.uint8).view(E8M0))


@pytest.mark.parametrize("name", INTEGERS)
@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_float_loses_its_fraction_or_is_0_if_a_small_integer_cannot_hold_it(backend, source, name):
    x, limits = numbers_around(name, source), ml_dtypes.iinfo(name)
    whole = np.trunc(x.astype(float))
    wanted = np.where((limits.min <= whole) & (whole <= limits.max), whole, 0).astype(np.int8)
    assert_same_bits(run_node(backend, "Cast", 25, x, to=code_of(name))[0], wanted.astype(name))


@pytest.mark.parametrize("name", [*INTEGERS, "float8_e5m2"])
@pytest.mark.parametrize("source", ["bool", "int8", "uint16", "int64", "int4"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_integers_wrap_around_into_a_small_integer_and_round_to_a_small_float(backend, source, name):
    x = np.array([*range(-300, 300), 61439, 61440, 2**40 + 3, -(2**63), 2**63 - 1]).astype(source)
    (y,) = run_node(backend, "Cast", 25, x, to=code_of(name), saturate=0)
    assert_same_bits(y, x.astype(np.int64).astype(name))


@pytest.mark.parametrize(
    ("x", "target", "wanted"),
    [
        (np.float32([1, -0.0]), "uint32", np.uint32([0x3F800000, 2**31])),
        (np.complex64([1j]), "uint64", np.uint64([0x3F800000 << 32])),
        (np.uint64([0x3F800000]), "complex64", np.complex64([1])),
        (np.uint8([0, 1, 2, 255]), "bool", np.array([False, True, True, True])),
        (np.uint8([0xF9]).view("int4"), "uint4", np.uint8([9]).view("uint4")),
        (np.array(0x38, np.uint8), E4M3, np.array(1, E4M3)),
    ],
)
@pytest.mark.parametrize("constants", [(), [0]])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bit_cast_keeps_the_bits(backend, constants, x, target, wanted):
    (y,) = run_node(backend, "BitCast", 26, x, constants=constants, to=code_of(target))
    assert_same_bits(y, wanted)
    assert not np.shares_memory(y, x)


def numbers(*shape):
    return 4 * graphs.normal(*shape)


@pytest.mark.parametrize("size", [0, 1, 5, 2**18])
def test_one_result_leaves_in_several_dtypes_and_shapes(device, size):
    text = """(float[n] x) => (float8e4m3fn[] a, uint8[] b, int8[] c, float8e5m2[] d, float[] e) {
        a = Cast<to=17>(x)  b = BitCast<to=2>(a)  c = BitCast<to=3>(b)
        row = Unsqueeze(a, axes)  d = BitCast<to=19>(row)  e = Cast<to=1>(d)
    }"""
    model, x = opdock.onnx.load(graphs.model_from(text, 26, axes=[0]), device), numbers(size)
    a = x.astype(E4M3)
    d = a[None].view("float8_e5m2")
    wanted = {"a": a, "b": a.view(np.uint8), "c": a.view(np.int8), "d": d, "e": d.astype(np.float32)}
    for got in (model.run({"x": x}), model.run({"x": x}, outputs=["c", "a"]), model.run_formulas({"x": x})):
        for name, array in got.items():
            assert_same_bits(array, wanted[name])
        assert not np.shares_memory(got["a"], got["c"])


@pytest.mark.parametrize("size", [3, 2**17])
@pytest.mark.parametrize("is_profiled", [False, True])
def test_an_input_may_have_strides(device, is_profiled, size):
    text = "(float8e4m3fn[n] x) => (float[] y, float8e5m2[] z) { y = Cast<to=1>(x)  z = Cast<to=19>(x) }"
    model, x = opdock.onnx.load(graphs.model_from(text, 21), device), numbers(2 * size).astype(E4M3)
    for given in (x, x[::-2]):
        with device.profile() if is_profiled else contextlib.nullcontext():
            y, z = model.run({"x": given}).values()
        assert_same_bits(y, given.astype(np.float32))
        assert_same_bits(z, y.astype("float8_e5m2"))


def test_a_tensor_that_is_read_as_a_small_dtype_leaves_as_an_array(device):
    proto = graphs.model_from("(uint8[n] x) => (float8e4m3fn[] y) { y = BitCast<to=17>(x) }", 26)
    y = opdock.onnx.load(proto, device).run({"x": device.tensor(EVERY_BYTE)})["y"]
    assert_same_bits(y, EVERY_BYTE.view(E4M3))


@pytest.mark.parametrize("size", [4, 2**17])
def test_they_pass_graph_breaks_branches_and_loops(device, size):
    text = """(float[n] x, bool flag, int64 turns) => (float[] y, uint8[] codes, float8e4m3fn[] history) {
        q = Cast<to=17>(x)
        bits = BitCast<to=2>(q)
        chosen = If(flag) <
            then_branch = then () => (float8e4m3fn[] same) { same = Identity(q) },
            else_branch = else () => (float8e4m3fn[] negated) {
                wide = Cast<to=1>(q)  minus = Neg(wide)  negated = CastLike(minus, q)
            }>
        last, history = Loop(turns, "", chosen) <
            body = body (int64 turn, bool go, float8e4m3fn[] old)
                    => (bool go_on, float8e4m3fn[] new, float8e4m3fn[] seen) {
                go_on = Identity(go)  seen = Identity(old)
                single = Cast<to=1>(old)  twice = Add(single, single)  new = Cast<to=17>(twice)
            }>
        y = Cast<to=1>(last)
        codes = BitwiseNot(bits)
    }"""
    model, x = opdock.onnx.load(graphs.model_from(text, 26), device), numbers(size)
    for flag in (True, False):
        y, codes, history = model.run({"x": x, "flag": flag, "turns": 2}).values()
        first = x.astype(E4M3).astype(np.float32) * (1 if flag else -1)
        assert_same_bits(y, 4 * first)
        assert_same_bits(codes, ~x.astype(E4M3).view(np.uint8))
        assert_same_bits(history, np.stack([first, 2 * first]).astype(E4M3))


@pytest.mark.parametrize("size", [4, 2**17])
def test_a_node_on_the_host_takes_and_gives_them(dev, size):
    text = "(float[n] x) => (float[] y) { q = Cast<to=22>(x)  p = Pad(q, pads)  y = Cast<to=1>(p) }"
    x = np.resize(np.float32([-8, 7, 0, 3]), size)
    y = opdock.onnx.load(graphs.model_from(text, 21, pads=[1, 0]), dev).run({"x": x})["y"]
    assert_same_bits(y, np.pad(x, (1, 0)))
    assert dev.fallbacks["Pad"] == 1


def test_a_session_carries_them(device):
    text = """(float[3] x, float8e4m3fn[3] old) => (float[3] y, float8e4m3fn[3] new) {
        wide = Cast<to=1>(old)  y = Add(wide, x)  new = Cast<to=17>(y)
    }"""
    session = opdock.onnx.load(graphs.model_from(text, 21), device).session(carry={"new": "old"})
    x, state = np.float32([0.3, 17, -100]), np.zeros(3, E4M3)
    for _ in range(3):
        got, wanted = session.run({"x": x}, outputs=["y", "new"]), state.astype(np.float32) + x
        state = wanted.astype(E4M3)
        assert_same_bits(got["y"], wanted)
        assert_same_bits(got["new"], state)
        session = copy.copy(session)


def test_their_codes_grow_in_place_in_a_sessions_cache(device):
    text = """(float[n,2] x, uint8[past,2] old) => (float8e4m3fn[] all, float[] y, uint8[total,2] new) {
        q = Cast<to=17>(x)  codes = BitCast<to=2>(q)  new = Concat<axis=0>(old, codes)
        all = BitCast<to=17>(new)  y = Cast<to=1>(all)
    }"""
    session = opdock.onnx.load(graphs.model_from(text, 26), device).session(9, carry={"new": "old"})
    x = numbers(6, 2)
    for start, stop in ((0, 3), (3, 4), (4, 6)):
        got = session.run({"x": x[start:stop]})
        assert_same_bits(got["all"], x[:stop].astype(E4M3))
        assert_same_bits(got["y"], got["all"].astype(np.float32))


@pytest.mark.parametrize("shape", [(2, 3), (300, 70)])
@pytest.mark.parametrize("name", ["int4", "float8_e4m3fn"])
def test_constants_are_moved_cast_and_returned(device, name, shape):
    text = """(float[1] x) => (float[] y, float8e5m2[] z) {
        turned = Transpose(w)  flat = Flatten<axis=0>(turned)
        wide = Cast<to=1>(flat)  y = Mul(wide, x)  z = Cast<to=19>(flat)
    }"""
    w = np.random.default_rng(0).integers(-8, 8, shape).astype(name)
    y, z = opdock.onnx.load(graphs.model_from(text, 21, w=w), device).run({"x": np.float32([2])}).values()
    wide = w.T.reshape(1, -1).astype(np.float32)
    assert_same_bits(y, 2 * wide)
    assert_same_bits(z, wide.astype("float8_e5m2"))


def test_sizes_are_cast_and_bit_cast(device):
    text = """(float[n] x) => (float8e4m3fn[] y, double[] z) {
        size = Shape(x)  y = Cast<to=17>(size)  z = BitCast<to=11>(size)
    }"""
    model = opdock.onnx.load(graphs.model_from(text, 26), device)
    for size in (3, 19, 21):
        y, z = model.run({"x": numbers(size)}).values()
        assert_same_bits(y, np.array([size], E4M3))
        assert_same_bits(z, np.int64([size]).view(np.float64))


@od.operator("WidenInATest", shape=lambda x: od.TensorSpec(x.shape, np.dtype(np.float32)))
def widen(x):
    return x.astype(np.float32)


@pytest.mark.parametrize("operand", ["x", "made"])
def test_a_users_operator_is_never_handed_one(dev, operand):
    text = f"(float8e4m3fn[2] x, float[2] v) => (float[] y) {{ made = Cast<to=17>(v)  y = Relu({operand}) }}"
    model = opdock.onnx.load(graphs.model_from(text, 21), dev, operators={"Relu": widen})
    with pytest.raises(od.ArgumentError, match="a tensor cannot hold dtype float8_e4m3fn"):
        model.run({"x": np.ones(2, E4M3), "v": numbers(2)})
