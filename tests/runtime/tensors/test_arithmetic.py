"""Python's operators on tensors, held to the same expressions on NumPy's arrays."""

import operator

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import opdock as od

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [BFLOAT16, *map(np.dtype, ["float16", "float32", "float64"])]
DTYPES = [np.dtype(bool), *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)), *FLOATS]
ARITHMETIC = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
UNARY = ["neg", "pos", "abs", "invert"]
NUMBERS = [False, True, 0, 1, 2, 3, -1, -7, 8, 64, 127, 128, -129, 256, 2**31, 2**63, -(2**63) - 1, 2**64]
NUMBERS += [10**400, 0.0, -0.0, 0.1, 0.5, 1.0, -1.0, 2.0, -2.5, 7e4, 1e-46, 1e300, np.inf, -np.inf, np.nan]


@pytest.fixture(scope="module")
def dev():
    with od.open("cpu_ref", fallback="error") as device:
        yield device


def edges(dtype):
    """Return the values of a dtype at which arithmetic most often goes wrong."""
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        sizes = [0, info.smallest_subnormal, 0.1, 0.5, 1, 2, 3, 7.5, info.max, np.inf]
        return np.array([*map(float, sizes), *(-float(size) for size in sizes), np.nan]).astype(dtype)
    info = np.iinfo(dtype)
    values = [info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, info.bits - 1, info.bits, info.max]
    return np.array(sorted({value for value in values if value >= info.min}), dtype)


def arrays(dtype, shape):
    if dtype == BFLOAT16:
        anything = st.integers(0, 2**16 - 1).map(lambda bits: np.uint16(bits).view(BFLOAT16))
    else:
        anything = hnp.from_dtype(dtype)
    size = int(np.prod(shape))
    elements = st.lists(st.sampled_from(list(edges(dtype))) | anything, min_size=size, max_size=size)
    return elements.map(lambda values: np.array(values, dtype).reshape(shape))


def function(name):
    return getattr(operator, f"__{name}__")


def numpys(name, *operands):
    """Return NumPy's result. bfloat16, which it lacks, follows float16: it is computed in float32."""
    with np.errstate(all="ignore"):
        if any(getattr(x, "dtype", None) is BFLOAT16 for x in operands):
            function(name)(*[np.ones((1, 1), np.float16)] * len(operands))  # it may not take floats at all
            rounded = [np.array(x if hasattr(x, "dtype") else float(x), BFLOAT16) for x in operands]
            result = numpys(name, *(x.astype(np.float32) for x in rounded))
            return result if result.dtype == bool else result.astype(BFLOAT16)
        if name in COMPARISONS and any(type(x) is int for x in operands):
            # NumPy compares integers with a Python int of any size, but bools only with one of 64 bits.
            operands = [x.view(np.uint8) if getattr(x, "dtype", None) == np.bool_ else x for x in operands]
        return np.asarray(function(name)(*operands))


def numpys_power(base, exponent):
    """Return NumPy's power, without the shortcuts that it takes for only some layouts and dtypes."""
    with np.errstate(all="ignore"):
        dtype = BFLOAT16 if BFLOAT16 in (np.asarray(base).dtype, np.asarray(exponent).dtype) else None
        dtype = dtype or np.power.resolve_dtypes((*map(weak_type, (base, exponent)), None))[-1]
        if dtype.kind == "i" and not isinstance(exponent, np.ndarray) and exponent < 0:
            raise ValueError("NumPy refuses this unless the base is empty")
        a, b = (
            np.array(x if dtype not in FLOATS or hasattr(x, "dtype") else float(x), dtype)
            for x in (base, exponent)
        )
        wide = np.float64 if dtype in FLOATS else dtype
        a, b = (np.array(x, wide) for x in np.broadcast_arrays(a, b))
        if not isinstance(exponent, np.ndarray) and exponent == 0.5:
            return np.asarray(np.sqrt(a)).astype(dtype)
        if isinstance(exponent, np.ndarray) and dtype.kind == "i":
            # NumPy refuses a negative one, which on a device gives the exact power rounded towards zero.
            return np.where(b < 0, np.where(abs(a) == 1, a ** (b & 1), 0), a ** np.maximum(b, 0)).astype(
                dtype
            )
        return np.power(a.ravel(), b.ravel()).reshape(a.shape).astype(dtype)


def weak_type(x):
    return type(x) if type(x) in (int, float) else np.asarray(x).dtype


def assert_same(tensor, wanted, case, ulps=0):
    """Compare the dtype, the shape and then the values, with the sign of each zero."""
    assert isinstance(tensor, od.Tensor), case
    assert (tensor.dtype, tensor.shape) == (wanted.dtype, wanted.shape), case
    got = tensor.numpy()
    if wanted.dtype not in FLOATS:
        assert got.tolist() == wanted.tolist(), case
        return
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(wanted)
        assert np.isnan(got).tolist() == is_nan.tolist(), case
    bits = [x[~is_nan].view(f"u{x.itemsize}").tolist() for x in (got, wanted)]
    wrong = [
        (x, y) for x, y, p, q in zip(got[~is_nan], wanted[~is_nan], *bits, strict=True) if abs(p - q) > ulps
    ]
    assert not wrong, case


def check(dev, name, *operands, in_place=False):
    """Assert that an operator gives what NumPy does with these arrays and numbers, or refuses as it does."""
    ours = [dev.tensor(x) if isinstance(x, np.ndarray) else x for x in operands]
    apply, case = function(f"i{name}" if in_place else name), (name, *operands)
    try:
        wanted = numpys_power(*operands) if name == "pow" else numpys(name, *operands)
        if in_place and wanted.dtype != operands[0].dtype:
            raise TypeError("NumPy does not cast this result back")
        if in_place and wanted.shape != operands[0].shape:
            raise ValueError("NumPy does not broadcast an output")
    except (TypeError, OverflowError, ValueError) as error:
        kind = next(kind for kind in (TypeError, OverflowError, Exception) if isinstance(error, kind))
        with pytest.raises(od.ArgumentError) as refusal:
            apply(*ours)
        assert in_place or isinstance(refusal.value, kind), case
    else:
        result = apply(*ours)
        # A general power is not correctly rounded, in NumPy either.
        assert_same(result, wanted, case, ulps=int(name == "pow"))
        assert any(result is x for x in ours) == in_place, case
        if in_place:
            ours, operands = ours[1:], operands[1:]
    for tensor, array in zip(ours, operands, strict=True):
        if isinstance(array, np.ndarray):
            assert_same(tensor, array, case)


def check_every_pair_of_edges(dev, dtype):
    values = edges(dtype)
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    for name in ARITHMETIC + COMPARISONS:
        check(dev, name, a, b)
    for name in UNARY:
        check(dev, name, values)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_operator_at_the_edges_of_every_dtype(dev, dtype):
    check_every_pair_of_edges(dev, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", *FLOATS[:3]], ids=str)
def test_compiled_kernels_at_the_edges(dtype):
    with od.open("numba_fast", fallback="error") as fast:
        check_every_pair_of_edges(fast, np.dtype(dtype))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_operator_with_every_kind_of_python_number(dev, dtype):
    for name in ARITHMETIC + COMPARISONS:
        for number in NUMBERS:
            check(dev, name, edges(dtype), number)
            check(dev, name, number, edges(dtype))


@pytest.mark.parametrize("in_place", [False, True])
@given(data=st.data())
def test_two_tensors_broadcast(dev, in_place, data):
    name = data.draw(st.sampled_from(ARITHMETIC if in_place else ARITHMETIC + COMPARISONS))
    dtype = data.draw(st.sampled_from(DTYPES))
    shapes = data.draw(hnp.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3, max_dims=3))
    check(dev, name, *(data.draw(arrays(dtype, shape)) for shape in shapes.input_shapes), in_place=in_place)


@pytest.mark.parametrize("form", ["forward", "reflected", "in place"])
@given(data=st.data())
def test_a_python_number_is_weak_and_a_numpy_scalar_is_not(dev, form, data):
    name = data.draw(st.sampled_from(ARITHMETIC if form == "in place" else ARITHMETIC + COMPARISONS))
    dtype = data.draw(st.sampled_from(DTYPES))
    array = data.draw(arrays(dtype, data.draw(st.sampled_from([(4,), (), (0, 2), (2, 1)]))))
    number = data.draw(
        st.sampled_from(NUMBERS) | st.integers(-9, 9) | st.floats() | st.sampled_from(list(edges(dtype)))
    )
    operands = (number, array) if form == "reflected" else (array, number)
    check(dev, name, *operands, in_place=form == "in place")


@given(st.sampled_from(UNARY), st.sampled_from(DTYPES), st.sampled_from([(), (0,), (2, 3)]), st.data())
def test_unary_operators(dev, name, dtype, shape, data):
    check(dev, name, data.draw(arrays(dtype, shape)))


@given(st.sampled_from(DTYPES), st.booleans(), st.data())
def test_matrix_products_of_every_rank(dev, dtype, in_place, data):
    signature = np.matmul.signature
    shapes = data.draw(
        hnp.mutually_broadcastable_shapes(signature=signature, min_side=0, max_side=3, max_dims=2)
    )
    # The sums of these are exact in any order, but integers of 8 bits wrap around.
    small = st.integers(-100, 100) if dtype.kind in "iu" else st.integers(-4, 4)
    a, b = (data.draw(hnp.arrays(int, shape, elements=small)).astype(dtype) for shape in shapes.input_shapes)
    check(dev, "matmul", a, b, in_place=in_place)


@pytest.mark.parametrize("other", [2, 2.0, np.float32(2), np.ones((), "f4"), np.ones((3, 2), "f4")], ids=repr)
def test_a_matrix_product_refuses_scalars_and_unequal_depths(dev, other):
    check(dev, "matmul", np.ones((2, 2), "f4"), other)
    check(dev, "matmul", other, np.ones((3, 3), "f4"))


@given(st.sampled_from(DTYPES), st.sampled_from(DTYPES), st.data())
def test_astype_converts_as_numpy_does_wherever_that_is_defined(dev, source, target, data):
    array = data.draw(arrays(source, (5,)))
    with np.errstate(all="ignore"):
        if source in FLOATS and target.kind in "iu":
            wide = np.trunc(array.astype(np.float64))
            array = array[(wide >= np.iinfo(target).min) & (wide < np.iinfo(target).max + 1.0)]
        wanted = (array.astype(np.float32) if source == BFLOAT16 else array).astype(target)
    tensor = dev.tensor(array)
    converted = tensor.astype(target)
    dev.memset(tensor, 0)
    # ml_dtypes rounds twice on the way from a wider dtype than float32.
    assert_same(converted, wanted, array, ulps=int(target == BFLOAT16 and source not in FLOATS[:3]))


@pytest.mark.parametrize("name", ["add", "sub", "floordiv", "matmul"])
@pytest.mark.parametrize("pick", [np.s_[...], np.s_[0], np.s_[::-1], np.s_[1:2]], ids=str)
def test_an_operand_may_overlap_the_tensor_that_is_changed_in_place(dev, name, pick):
    array = np.arange(1, 10).reshape(3, 3)
    if name == "matmul" and array[pick].shape != array.shape:
        pick = np.s_[:]
    tensor = dev.tensor(array)
    function(f"i{name}")(tensor, tensor[pick])
    assert_same(tensor, function(name)(array, array[pick]), pick)


def test_an_operator_in_place_keeps_the_dtype_and_the_shape(dev):
    x = dev.ones(2, int)
    for name, other in ("iadd", 0.5), ("iadd", dev.ones((2, 2), int)), ("imul", x[None]), ("imatmul", x):
        with pytest.raises(od.ArgumentError, match=r"cannot replace int64\[2\] in place"):
            function(name)(x, other)


@pytest.mark.parametrize("name", [*ARITHMETIC, *COMPARISONS, "matmul", "iadd", "imatmul"])
def test_mixed_dtypes_are_refused_with_the_cast_to_write(dev, name):
    x = dev.ones((2, 2), np.int32)
    others = dev.ones((2, 2), np.int64), np.int64(1), np.float64(1), np.array(1.0), BFLOAT16.type(1), np.True_
    for other in others:
        wider = "int32" if other.dtype == bool else other.dtype
        for operands in (x, other), (other, x):
            with pytest.raises(TypeError, match=rf"astype\('{wider}'\)") as refusal:
                function(name)(*operands)
            assert isinstance(refusal.value, od.ArgumentError)
    assert x.numpy().tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("name", ["add", "mul", "eq", "lt", "matmul", "isub"])
@pytest.mark.parametrize("other", [np.ones(2, "f4"), [1.0, 1.0], (1.0, 1.0), 1j], ids=repr)
def test_arrays_and_lists_are_no_operands(dev, name, other):
    for operands in (dev.ones(2), other), (other, dev.ones(2)):
        with pytest.raises(od.ArgumentError, match=r"dev\.tensor"):
            function(name)(*operands)


def test_other_objects_are_left_to_python(dev):
    class Unit:
        def __rmul__(self, other):
            return "metres"

    x = dev.ones(2)
    assert (x * Unit(), x == None, x != "a", None in x) == ("metres", False, True, False)  # noqa: E711
    with pytest.raises(TypeError, match="unsupported operand"):
        x + "a"


def test_tensors_are_hashed_by_identity(dev):
    a, b = dev.ones(2), dev.ones(2)
    assert ({a: 1, b: 2}[b], len({a, a, b, a[:]})) == (2, 3)


@pytest.mark.parametrize("name", ["add", "iadd", "floordiv", "eq", "matmul"])
def test_tensors_of_another_device_or_of_the_host_are_refused(dev, name):
    x = dev.ones(2)
    with od.open("cpu_ref") as other, pytest.raises(od.ArgumentError, match="another device"):
        function(name)(x, other.ones(2))
    with pytest.raises(od.ArgumentError, match="host memory"):
        function(name)(x, dev.tensor(x, on_host=True))


def test_numbers_outlive_the_devices_cache_of_them_and_then_take_no_memory():
    with od.open("opaque", fallback="allow") as lazy:
        x = lazy.zeros((), np.int32)
        for number in range(300):
            x += number
        assert x.item() == sum(range(300))
        del x
        assert lazy.memory_stats().allocated == 0


@pytest.mark.parametrize("backend", ["cpu_ref", "opaque"])
def test_syntax_inside_a_capture_goes_to_the_capturing_stream(backend):
    def step(x, total):
        total += (x.T * 2 - x[::-1]) // 3 @ x
        total[0] = -x[1]
        total[1, :1] = 7
        total -= total[0]
        return (total > 2) | (total.astype(np.int8) != 1000)

    with od.open(backend, fallback="allow") as device:
        arrays = np.arange(4).reshape(2, 2), np.zeros((2, 2), int)
        x, total = map(device.tensor, arrays)
        with device.stream().capture() as graph:
            result = step(x, total)
        device.memory_stats()  # which drops the device's own hold on the numbers
        assert total.numpy().tolist() == [[0, 0], [0, 0]]
        for _ in range(2):
            graph.run()
            wanted = step(*arrays)
            assert_same(total, arrays[1], "total")
            assert_same(result, wanted, "result")


def test_syntax_outside_a_capture_goes_to_the_default_stream():
    with od.open("opaque", fallback="allow") as lazy:
        x, other = lazy.ones(2), lazy.stream()
        x += x * 2
        assert (lazy.default_stream.query(), other.query()) == (False, True)
        assert x.numpy().tolist() == [3, 3]
