"""The bounds of `testing.arrays`."""

import functools
import math

import numpy as np
import pytest
from hypothesis import assume, example, find, given, settings
from hypothesis import strategies as st

import opdock as od
from opdock import testing
from opdock.plugin import DTYPES, dtype_of

numbers = st.floats(allow_nan=False) | st.floats(-3, 3) | st.integers(-(2**65), 2**65) | st.integers(-3, 300)
bounds = st.none() | numbers


def is_within(value, low, high):
    return (low is None or low <= value) and (high is None or value <= high)


@functools.cache
def every_finite_value(name):
    """Return the values of a dtype of one or two bytes, from its bit patterns."""
    if name == "bool":
        return [0, 1]
    dtype = dtype_of(name)
    values = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    return [*filter(math.isfinite, values.tolist())]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", DTYPES)
@given(data=st.data(), low=bounds, high=bounds, special=st.booleans())
def test_every_value_lies_within_the_bounds(data, name, low, high, special):
    assume((low, high) != (None, None))
    if None not in (low, high):
        low, high = sorted([low, high])
    try:
        strategy = testing.arrays(
            st.sampled_from([(), (0,), (3, 50)]), name, special=special, min_value=low, max_value=high
        )
    except od.ArgumentError:
        assume(False)
    array = data.draw(strategy)
    assert isinstance(array, np.ndarray)
    assert array.dtype.name == name
    assert all(is_within(value, low, high) for value in array.ravel().tolist())
    assert special or all(map(math.isfinite, array.ravel().tolist()))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "int8", "uint16", "bool"])
@given(low=numbers, width=st.sampled_from([0, 1e-4, 0.01, 0.5, 1, 100]))
@example(low=1.001, width=0.001)
@example(low=65504, width=100)
@example(low=65505, width=100)
@example(low=1e-9, width=0)
def test_bounds_are_refused_just_when_the_dtype_has_no_value_between_them(name, low, width):
    high = max(low, low + width)
    if any(low <= value <= high for value in every_finite_value(name)):
        testing.arrays(3, name, min_value=low, max_value=high)
    else:
        with pytest.raises(od.ArgumentError, match=f"{name} has no finite value from"):
            testing.arrays(3, name, min_value=low, max_value=high)


@pytest.mark.parametrize(
    ("name", "options", "wanted"),
    [
        ("int64", {"min_value": 0, "max_value": 5000}, lambda x: x.max() > 4000 and x.min() < 1000),
        ("uint64", {"min_value": 2**64 - 2}, lambda x: {*x.tolist()} == {2**64 - 2, 2**64 - 1}),
        ("int8", {"max_value": -0.5}, lambda x: len({*x.tolist()}) > 20),
        ("float32", {"min_value": 1e10}, lambda x: len({*x.tolist()}) > 20),
        ("float64", {"min_value": -1e308, "max_value": 1e308}, lambda x: x.min() < -1e307 < 1e307 < x.max()),
        ("float16", {"min_value": -1e9}, lambda x: -20 < x.min() < 0 < x.max() < 20),
        ("float16", {"max_value": 0.3, "special": True}, lambda x: 0.2998046875 in x.tolist()),
        ("bfloat16", {"min_value": 0, "special": True}, lambda x: math.inf in x.tolist()),
    ],
)
def test_the_values_reach_across_the_bounds(name, options, wanted):
    find(
        testing.arrays(50, name, **options), wanted, settings=settings(max_examples=500, phases=["generate"])
    )


@given(st.data())
def test_tensors_and_drawn_dtypes_take_bounds(data):
    with od.open() as dev:
        strategy = testing.tensors(dev, 9, testing.dtypes(), special=True, min_value=np.int8(0), max_value=1)
        values = data.draw(strategy).numpy().tolist()
    assert all(0 <= value <= 1 and math.copysign(1, value) > 0 for value in values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_value": 2, "max_value": 1}, "min_value is 2 and max_value is 1; give the smaller first"),
        ({"min_value": math.nan}, "min_value is nan"),
        ({"max_value": "1"}, "max_value is '1'"),
        ({"min_value": math.inf}, "float32 has no finite value"),
        ({"min_value": 10**400}, "float32 has no finite value"),
        ({"dtype": st.just(np.uint8), "max_value": -1}, "uint8 has no finite value.*from 0 to 255"),
    ],
)
def test_impossible_bounds_are_refused(options, message):
    with pytest.raises(od.ArgumentError, match=message):
        find(testing.arrays(3, **options), lambda array: True)
