"""Data keeps its values on its way to a device, up to a float's rounding, or is refused."""

import collections
import math
import tracemalloc
from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import opdock as od
from opdock.plugin import DTYPES
from opdock.runtime.memory.conversion import checked_array

NARROW = ["int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
EDGES = [
    *(
        sign * 2**bits + step
        for bits in (0, 3, 4, 7, 8, 15, 16, 24, 31, 32, 53, 63, 64)
        for sign in (1, -1)
        for step in (-1, 0, 1)
    ),
    *(0.5, -0.5, -0.0, 255.5, 448.0, 65504.0, 65519.0, 65520.0, 1e-300, 3.4e38, 3.41e38, 1e300),
    *(2.0**63, 2.0**64, math.inf, -math.inf, math.nan),
]


@pytest.fixture(scope="module")
def device():
    with od.open("cpu_ref") as opened:
        yield opened


def is_integral(dtype):
    return "int" in dtype or dtype == "bool"


def holds(dtype, number):
    """The rule, in Python's exact arithmetic."""
    if is_integral(dtype):
        least, greatest = (
            (0, 1) if dtype == "bool" else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
        )
        return math.isfinite(number) and number == int(number) and least <= number <= greatest
    if not math.isfinite(number):
        return dtype != "float4_e2m1fn" and (math.isnan(number) or dtype != "float8_e4m3fn")
    info = ml_dtypes.finfo(dtype)
    if dtype in NARROW:
        return abs(number) <= float(info.max)
    return abs(Fraction(number)) < Fraction(float(info.max)) + 2 ** (info.maxexp - info.nmant - 2)


def assert_kept(got, number):
    if is_integral(got.dtype.name):
        assert int(got) == number
    else:
        info = ml_dtypes.finfo(got.dtype)
        tolerance = {"rel": float(info.eps), "abs": float(info.smallest_subnormal)}
        assert float(got) == pytest.approx(float(number), nan_ok=True, **tolerance)


@pytest.mark.parametrize("source", [*DTYPES, *NARROW])
def test_an_edge_value_of_any_dtype_is_kept_or_refused(source):
    arrays = [
        np.array([number], object).astype(np.float64 if "float" in source else object).astype(source)
        for number in EDGES
        if holds(source, number)
    ]
    for target in (*DTYPES, *NARROW):
        for array in arrays:
            if holds(target, number := array.item()):
                assert_kept(checked_array(array, target)[0], number)
            else:
                with pytest.raises(od.ArgumentError, match=f"does not fit {target}"):
                    checked_array(array, target)


@given(st.lists(st.sampled_from(EDGES) | st.integers(0, 1), max_size=3), st.sampled_from(DTYPES))
def test_a_list_of_mixed_numbers_is_kept_or_refused(device, items, dtype):
    if all(holds(dtype, item) for item in items):
        for got, item in zip(device.tensor(items, dtype).numpy(), items, strict=True):
            assert_kept(got, item)
    else:
        with pytest.raises(od.ArgumentError, match="does not fit"):
            device.tensor(items, dtype)


MASKED = np.ma.array([1.0, 2.0], mask=[False, True])


@pytest.mark.parametrize(
    ("data", "dtype", "message"),
    [
        (np.array([2**32 + 1]), np.int32, r"4294967297 at \[0\], which does not fit int32"),
        (np.array([[1, 300], [-1, 0]]).T, np.uint8, r"-1 at \[0, 1\]"),
        (np.arange(70_000, dtype=">i4") // 2, np.int16, r"32768 at \[65536\]"),
        (np.int64(300), np.uint8, "is 300"),
        ([np.array([300])], np.uint8, "300"),
        ([2**63, -1], None, "-1"),
        ([10**5000], np.float64, "bits"),
        ([Fraction(1, 2)], np.int8, "Fraction"),
        ([Decimal("1e999")], np.float64, "Decimal"),
        ([None], np.float32, "None"),
        (["1.5"], np.float32, "give such numbers"),
        (np.array([1 + 2j]), np.float32, "complex128"),
        ([2**70, 1j], np.float32, "1j"),
        (np.array([5], "m8[s]"), np.int64, "timedelta"),
        ([300], np.uint8, "on purpose, convert it first with NumPy's astype"),
        (["1.5"], np.float32, "not read as numbers.* astype"),
        (np.array([1 + 2j]), np.float32, r"imaginary part.* \.real"),
        (MASKED, None, "masked"),
        ([[MASKED], (MASKED,)], np.float32, "masked"),
        (collections.deque([MASKED]), None, "masked"),
        ([1, np.ma.masked], None, "masked"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_refusal_names_the_value_and_its_place(device, data, dtype, message):
    with pytest.raises(od.ArgumentError, match=message):
        device.tensor(data, dtype)


@pytest.mark.parametrize(
    ("data", "dtype", "wanted"),
    [
        ([2**64 - 1, 1], None, [2**64 - 1, 1]),
        ([2**53 + 1, 1.0], np.int64, [2**53 + 1, 1]),
        ([Fraction(1, 2), Decimal(3), 2**70], np.float32, [0.5, 3, 2**70]),
        ([2**24 + 1], np.float32, [2**24]),
        (np.ma.array([1, 2], mask=False), None, [1, 2]),
    ],
)
def test_what_fits_is_taken(device, data, dtype, wanted):
    assert device.tensor(data, dtype).numpy().tolist() == wanted


def test_tensors_copies_and_formulas_keep_to_the_rule_too(device):
    target = device.tensor([7.0, 7.0])
    with pytest.raises(od.ArgumentError, match="300"):
        device.tensor(device.tensor([300]), np.uint8)
    for use in (device.copy, device.default_stream.copy, lambda _, data: od.ops.relu.formula(data)):
        with pytest.raises(od.ArgumentError, match="masked"):
            use(target, MASKED)
    assert target.numpy().tolist() == [7, 7]


@pytest.mark.parametrize(
    "data", [np.int64([2**24 + 1]), np.int64([2**63 - 1]), [2**70 + 1], [2**53 + 1, 0.5]]
)
def test_integers_can_be_required_to_stay_exact(data):
    with pytest.raises(od.ArgumentError, match="does not fit"):
        checked_array(data, np.float32, exact_integers=True)
    assert checked_array([2**62, -3], np.float32, exact_integers=True).tolist() == [2**62, -3]


def test_the_check_takes_little_memory_beyond_the_result():
    data = np.zeros(2**23)
    tracemalloc.start()
    checked_array(data, np.int8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * data.size


def test_true_is_the_byte_1_on_a_device_however_it_came(dev):
    image = np.asarray(Image.new("1", (2, 1), 1))
    assert image.view(np.uint8).tolist() == [[255, 255]]
    staged = dev.empty((1, 2), bool, on_host=True)
    np.from_dlpack(staged).view(np.uint8)[...] = 255
    copied, queued, unstaged, filled = (dev.empty((1, 2), bool) for _ in range(4))
    dev.copy(copied, image)
    dev.default_stream.copy(queued, image)
    dev.copy(unstaged, staged)
    dev.memset(filled, 255)
    for tensor in (dev.tensor(image), dev.tensor(list(image)), copied, queued, unstaged, filled):
        assert tensor.numpy().view(np.uint8).tolist() == [[1, 1]]
    assert image.view(np.uint8).tolist() == [[255, 255]]
