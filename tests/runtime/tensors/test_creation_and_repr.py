"""Making tensors of one value, and reading tensors as Python's numbers and as text."""

import copy
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import opdock as od
from support import kernels

DTYPES = st.sampled_from(["?", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16]).map(
    np.dtype
)
SHAPES = hnp.array_shapes(min_dims=0, min_side=0)


@pytest.fixture(params=["cpu_ref", "opaque"])
def dev(request):
    with od.open(request.param, fallback="allow") as device:
        yield device


def numbers(dtype):
    """Draw scalars of a dtype from all of its bits."""
    if dtype.kind == "b":
        return st.booleans().map(np.bool_)
    return st.binary(min_size=dtype.itemsize, max_size=dtype.itemsize).map(
        lambda x: np.frombuffer(x, dtype)[0]
    )


def described(array):
    return array.dtype, array.shape, array.tobytes()


@given(SHAPES | st.integers(0, 3), DTYPES, st.data())
def test_zeros_ones_and_full_are_numpys(dev, shape, dtype, data):
    value = data.draw(numbers(dtype))
    assert described(dev.zeros(shape, dtype).numpy()) == described(np.zeros(shape, dtype))
    assert described(dev.ones(shape, dtype).numpy()) == described(np.ones(shape, dtype))
    assert described(dev.full(shape, value).numpy()) == described(np.full(shape, value))


@pytest.mark.parametrize(
    ("value", "dtype"), [(True, "?"), (-3, "i8"), (0.1, "f4"), (-0.0, "f4"), (np.inf, "f4")]
)
def test_the_default_dtypes_are_torchs(dev, value, dtype):
    assert described(dev.full(2, value).numpy()) == described(np.full(2, value, dtype))
    assert dev.zeros(1).dtype == dev.ones(1).dtype == np.float32


def test_a_tensor_is_filled_beyond_the_first_piece(dev):
    assert np.array_equal(dev.full(2**19 + 3, -2).numpy(), np.full(2**19 + 3, -2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2, 1.5, int), "1.5"),
        ((2, 256, np.uint8), "256"),
        ((2, 1e300), "float32"),
        ((2, [1, 2]), "one number"),
        ((2, "a"), "dtype"),
        ((2, 1j), "complex"),
        ((-1, 0), "negative"),
    ],
)
def test_full_refuses_what_is_not_one_value_of_the_dtype(dev, arguments, message):
    with pytest.raises(od.ArgumentError, match=message):
        dev.full(*arguments)


def outcome(convert, value):
    try:
        return repr(convert(value))
    except (ValueError, OverflowError) as error:
        return type(error)


@given(DTYPES.flatmap(numbers) | st.sampled_from([np.nan, -np.inf, -0.0]).map(np.float32), st.integers(0, 2))
def test_one_element_converts_as_numpys_does(dev, value, rank):
    tensor = dev.tensor(np.full((1,) * rank, value))
    assert repr(tensor.item()) == repr(np.array(value).item())
    for convert in bool, int, float, "{:+.3e}".format:
        assert outcome(convert, tensor) == outcome(convert, value.item())


@pytest.mark.parametrize("shape", [0, 2, (1, 0)])
@pytest.mark.parametrize("convert", [bool, int, float, od.Tensor.item, "{:.1f}".format])
def test_any_other_size_is_no_number_and_has_no_truth(dev, shape, convert):
    with pytest.raises(od.ArgumentError, match="elements"):
        convert(dev.ones(shape))


def test_numpy_reads_a_tensor_as_a_copy(dev):
    x = dev.tensor([[1, 2], [3, 4]]) + 1
    np.asarray(x)[...] = 0
    assert described(np.asarray(x, np.float32)) == described(np.float32([[2, 3], [4, 5]]))
    assert (np.sum(x), np.stack([x[0], x[1]]).tolist()) == (14, [[2, 3], [4, 5]])
    assert dev.tensor([x[0, 0], x[1, 1]]).numpy().tolist() == [2, 5]
    with pytest.raises(ValueError, match="from_dlpack"):
        np.asarray(x, copy=False)


@given(DTYPES, SHAPES | st.just((40, 30)), st.data())
def test_a_repr_shows_the_values_as_numpy_does(dev, dtype, shape, data):
    array = np.resize(np.array(data.draw(st.lists(numbers(dtype), min_size=3, max_size=3))), shape)
    tensor = dev.empty(shape, dtype)
    dev.stream().copy(tensor, array)
    with np.errstate(invalid="ignore"):
        values = np.array2string(array.astype(np.float32) if dtype == ml_dtypes.bfloat16 else array)
    head = f"<Tensor {dtype.name}{list(shape)} on {dev.backend}:"
    assert (
        repr(tensor) == str(tensor) == f"{tensor}" == head + ("\n" if "\n" in values else " ") + values + ">"
    )


def test_a_repr_neither_raises_a_failure_nor_takes_it_away(dev):
    x, y = dev.tensor([0]), dev.tensor([5])
    dev.launch(kernels.positive_copy, x, y)
    later, promised = y + 1, od.ops.nonzero(y)
    for _ in range(2):
        assert repr(y) == repr(later) == f"<Tensor int64[1] on {dev.backend}, with no result>"
        assert repr(x).endswith(": [0]>")
        assert "unknown shape" in repr(promised)
    with pytest.raises(od.Error, match="not positive"):
        dev.synchronize()


def test_a_repr_shows_a_result_whose_shape_depends_on_the_data_also_in_a_callback(dev):
    positions, shown = od.ops.nonzero(dev.tensor([0, 3])), []
    dev.default_stream.call(lambda: shown.append(repr(positions)))
    assert repr(positions) == f"<Tensor int64[1, 1] on {dev.backend}: [[1]]>"
    dev.synchronize()
    assert shown[0].startswith("<Tensor int64[1, 1]")


@pytest.mark.parametrize("value", [2**63, 2**64])
def test_full_takes_an_int_for_int64(dev, value):
    with pytest.raises(od.ArgumentError, match="does not fit int64"):
        dev.full(2, value)


def test_a_repr_leaves_the_checkers_findings_for_a_wait():
    with od.open("cpu_ref") as dev:
        x = dev.tensor([0, 0])
        exported = np.from_dlpack(x)
        dev.launch(kernels.fill, x, 1)
        assert repr(x).endswith("[1 1]>")  # it waits, but a print must not hide a race
        exported[1] = 4
        assert repr(x) == "<Tensor int64[2] on cpu_ref: [1 4]>"
        with pytest.raises(od.CheckError, match="race"):
            dev.synchronize()


def test_a_repr_of_uninitialised_memory_does_not_make_it_initialised():
    with od.open("cpu_ref") as dev:
        x = dev.empty(2)
        assert repr(x).startswith("<Tensor float32[2] on cpu_ref")
        with pytest.raises(od.CheckError, match="ninitialised"):
            x.numpy()


def test_a_repr_says_why_it_has_no_values(dev):
    x, freed, stream, seen = dev.ones(2), dev.ones(2), dev.stream(), []
    freed.free()
    stream.call(lambda: seen.append(repr(x)))
    stream.synchronize()
    with stream.capture():
        y = x + 1
        seen.append(repr(y))
    seen += [repr(y), repr(freed)]
    dev.close()
    reasons = [text.rpartition(", ")[2] for text in [*seen, repr(x)]]
    assert reasons == ["not readable here>", "not readable here>", "with no result>", "freed>", "closed>"]


def test_a_repr_does_not_wait_for_work_that_waits_for_the_caller():
    with od.open("cpu_ref") as dev:
        notify = od.Notify()
        dev.default_stream.wait(notify)
        x = dev.ones(2) + 1
        assert repr(x).endswith("not written yet>")
        dev.stream().signal(notify)
        assert x.numpy().tolist() == [2, 2]


@pytest.mark.parametrize("on_host", [False, True])
def test_a_copy_has_memory_of_its_own(dev, on_host):
    x = dev.tensor([1, 2], on_host=on_host)
    copies = x.copy(), copy.copy(x)
    x[...] = 7
    assert [(each.numpy().tolist(), each.on_host) for each in copies] == [([1, 2], on_host)] * 2
    with pytest.raises(TypeError, match=r"numpy\(\)"):
        copy.deepcopy(x)


def test_closing_lets_go_of_the_memory_of_live_tensors():
    with od.open("numba_fast") as dev:
        x = od.ops.relu(dev.ones(16))
        memory = weakref.ref(x._lease().chunk.memory)
    assert memory() is None
