"""Views, the read-only copies that stand in for strided views, and assignment."""

import operator
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import opdock as od
from support import kernels

SHAPES = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4) | hnp.array_shapes(min_side=2)
BOUNDS = st.none() | st.integers(-7, 7) | st.sampled_from([2**63, -(2**70), np.int8(1)])
SLICES = st.builds(slice, BOUNDS, BOUNDS, BOUNDS)
ANY_INDEX = st.lists(st.integers(-4, 4) | SLICES | st.sampled_from([None, ...]), max_size=5).map(tuple)


@pytest.fixture(scope="module", params=["cpu_ref", "opaque"])
def dev(request):
    with od.open(request.param, fallback="allow") as device:
        yield device


def numbered(shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)


def indices(shape):
    return hnp.basic_indices(shape, allow_newaxis=True)


def view_of(array, index):
    """Return NumPy's view, which is an array of rank 0 where the index alone would give a scalar."""
    return array[index] if isinstance(array[index], np.ndarray) else array[(*np.index_exp[index], ...)]


def assert_equal(tensor, wanted):
    np.testing.assert_array_equal(tensor.numpy(), wanted, strict=True)


def check_selection(dev, whole, array, part, wanted):
    """Assert that `part` holds NumPy's view, and that a write to it reaches `whole` or else raises."""
    assert_equal(part, wanted)
    if wanted.flags.c_contiguous:
        dev.memset(part, 255)
        wanted[...] = -1
    else:
        with pytest.raises(od.ArgumentError, match="would be lost"):
            dev.memset(part, 255)
    assert_equal(whole, array)


@given(SHAPES, st.data())
def test_an_index_gives_a_view_where_numpys_is_contiguous_and_else_a_read_only_copy(dev, shape, data):
    array = numbered((2, *shape))
    whole, index = dev.tensor(array), data.draw(indices(shape))
    check_selection(dev, whole, array, whole[1][index], view_of(array[1, ...], index))


@given(SHAPES, ANY_INDEX)
def test_any_basic_index_is_taken_or_refused_as_by_numpy(dev, shape, index):
    array = numbered(shape)
    tensor = dev.tensor(array)
    try:
        wanted = view_of(array, index)
    except (IndexError, ValueError):
        with pytest.raises(IndexError) as refusal:
            tensor[index]
        assert isinstance(refusal.value, od.ArgumentError)
    else:
        check_selection(dev, tensor, array, tensor[index], wanted)


@given(SHAPES)
def test_a_transpose_is_a_view_only_if_no_element_moves(dev, shape):
    array = numbered(shape)
    tensor = dev.tensor(array)
    check_selection(dev, tensor, array, tensor.T, array.T)


@pytest.mark.parametrize(
    "index", [True, np.True_, 1.0, [0], np.array([0]), "a", np.s_[:1.0], ((0,),)], ids=repr
)
def test_only_basic_indices_are_taken(dev, index):
    x = dev.zeros((2, 2))
    for each in index, dev.tensor([True, False]), dev.tensor([0]), dev.tensor(True):
        with pytest.raises(IndexError, match="give integers"):
            x[each]
        with pytest.raises(IndexError, match="give integers"):
            x[each] = 1


@given(SHAPES, st.sampled_from(["tensor", "array", "list", "own"]), st.booleans(), st.data())
def test_assignment_is_numpys_where_the_selection_is_contiguous(dev, shape, source, on_host, data):
    array, index = numbered(shape), data.draw(indices(shape))
    tensor, target = dev.tensor(array, on_host=on_host), view_of(array, index)
    value_shape = data.draw(st.just(target.shape) | hnp.broadcastable_shapes(target.shape, min_side=0))
    value = -1 - numbered(value_shape)
    if source == "own" and value.size <= array.size:
        run = slice(first := data.draw(st.integers(0, array.size - value.size)), first + value.size)
        value, given = array.reshape(-1)[run].reshape(value_shape).copy(), tensor.reshape(-1)[run]
        given = dev.tensor(value) if on_host and value_shape != target.shape else given.reshape(value_shape)
    else:
        given = (
            dev.tensor(value)
            if source == "tensor"
            else value.tolist()
            if source == "list" and value.size
            else value
        )
    try:
        if not target.flags.c_contiguous:
            raise ValueError("not contiguous")
        target[...] = value
    except ValueError:
        with pytest.raises(od.ArgumentError, match=r"not contiguous|broadcasts"):
            tensor[index] = given
    else:
        tensor[index] = given
    assert_equal(tensor, array)


def test_assignment_changes_no_value_and_mixes_no_dtypes(dev):
    x = dev.tensor([1, 2], np.int8)
    for value, message in (
        (1.5, "does not fit"),
        (300, "does not fit"),
        (dev.ones(()), "astype"),
        (None, "None"),
    ):
        with pytest.raises(od.ArgumentError, match=message):
            x[0] = value
    assert x.numpy().tolist() == [1, 2]


def test_an_operator_in_place_on_a_view_reaches_the_tensor(dev):
    array = numbered((3, 2))
    tensor = dev.tensor(array)
    for x in array, tensor:
        x[1] += 10
        x[1:] -= x[:-1]
        x[2, 0] *= x[0, 1] + 2
        for row in x:
            row <<= 1
    assert_equal(tensor, array)


@od.host_kernel()
def sevens(task):
    return np.full(4, 7, np.int32)


@od.operator("Staged", shape=lambda x: x)
def staged(x):
    return x


@staged.implement_on_host
@od.host_kernel(workspace=8)
def stage(task, x):
    return x


def launch_packed(dev, y):
    function = dev.load([kernels.fill]).function(0)
    function.launch(function.layout.pack(0, y.size, 7), block_dim=1, tensors={0: y})


def launch_packed_on_device(dev, y):
    dev.load([kernels.fill]).function(0).launch(dev.tensor([0, y.size, 7]), block_dim=1, tensors={0: y})


def captured(dev, y):
    with dev.stream().capture():
        y += 1


def other(dev):
    return dev.ones(4, np.int32)


WRITES = {
    "out": lambda dev, y: od.ops.add(other(dev), other(dev), out=y),
    "out as a list": lambda dev, y: od.ops.add(y, y, out=[y]),
    "a plan's out": lambda dev, y: od.ops.add.plan(y, y, out=y).run(),
    "a run's out": lambda dev, y: od.ops.add.plan(y, y).run(out=y),
    "a run's out with inputs": lambda dev, y: od.ops.add.plan(y, y, out=other(dev)).run(y, y, out=y),
    "workspace": lambda dev, y: staged.plan(other(dev)).run(workspace=y),
    "copy of a tensor": lambda dev, y: dev.copy(y, other(dev)),
    "copy of an array": lambda dev, y: dev.copy(y, np.ones(4, np.int32)),
    "queued copy of a tensor": lambda dev, y: dev.stream().copy(y, other(dev)),
    "queued copy of an array": lambda dev, y: dev.stream().copy(y, np.ones(4, np.int32)),
    "memset": lambda dev, y: dev.memset(y, 1),
    "queued memset": lambda dev, y: dev.stream().memset(y, 1),
    "+=": lambda dev, y: operator.iadd(y, 1),
    "//=": lambda dev, y: operator.ifloordiv(y, other(dev)),
    "@=": lambda dev, y: operator.imatmul(y, dev.ones((4, 4), np.int32)),
    "assignment": lambda dev, y: operator.setitem(y, 0, 1),
    "assignment to itself": lambda dev, y: operator.setitem(y, ..., y),
    "Out": lambda dev, y: dev.launch(kernels.fill, y, 7),
    "InOut": lambda dev, y: dev.launch(kernels.fold_in, other(dev), y, 7),
    "packed": launch_packed,
    "packed on the device": launch_packed_on_device,
    "host function": lambda dev, y: dev.load([sevens]).host_function("Sevens", "sevens").launch(out=y),
    "captured": captured,
}


@pytest.mark.parametrize("write", WRITES)
def test_every_write_to_a_read_only_copy_raises(dev, write):
    array = numbered((2, 4))
    x = dev.tensor(array)
    WRITES[write](dev, other(dev))  # so that the call is prepared, and takes its shortest path
    dev.synchronize()
    for pick in (lambda x: x[0, ::-1], lambda x: x.T.reshape(-1)[:4], lambda x: x[::-1][0].T):
        for y in pick(x), dev.from_dlpack(pick(x)):
            with pytest.raises(od.ArgumentError, match="would be lost"):
                WRITES[write](dev, y)
            assert_equal(y, pick(array))
    assert_equal(x, array)


def test_a_strided_selection_cannot_be_changed_in_place_but_its_cast_can(dev):
    x = dev.tensor([1, 2, 3])
    with pytest.raises(od.ArgumentError, match="would be lost"):
        x[::2] += 1
    own = x[::2].astype(x.dtype)
    own += 1
    assert (own.numpy().tolist(), x.numpy().tolist()) == ([2, 4], [1, 2, 3])


def test_the_memory_of_a_dropped_copy_can_be_written_again(dev):
    x = dev.tensor([1, 2, 3])
    for _ in range(3):
        x[::-1]
        x = x + 1
        x += 1
    assert x.numpy().tolist() == [7, 8, 9]


def test_a_tensor_is_a_sequence_of_its_rows(dev):
    x = dev.tensor([[1, 2], [3, 4], [5, 6]])
    assert (len(x), len(x[:0]), list(x[:0])) == (3, 0, [])
    assert [row.numpy().tolist() for row in reversed(x)] == [[5, 6], [3, 4], [1, 2]]
    assert [[each.item() for each in row] for row in x] == [[1, 2], [3, 4], [5, 6]]
    assert [value in x for value in (4, 4.0, 7, 2**70, x[1], x[1] * 9)] == [
        True,
        True,
        False,
        False,
        True,
        False,
    ]
    for use in len, iter:
        with pytest.raises(TypeError, match="item"):
            use(x[0, 0])


def test_a_tensor_whose_shape_depends_on_the_data_is_like_any_other(dev):
    def kept():
        return od.ops.compress(dev.tensor([1, 2, 3, 4]), dev.tensor([True, False, True, True]), axis=0)

    assert len(kept()) == 3
    assert (dev.tensor([1, 1, 1]) - kept()[::-1] * kept()).numpy().tolist() == [-3, -8, -3]
    changed = kept()
    changed[1:] += 1
    assert changed.numpy().tolist() == [1, 4, 5]


@pytest.mark.slow
def test_compiled_kernels_copy_what_an_index_picks():
    with od.open("numba_fast", fallback="error") as fast:
        test_an_index_gives_a_view_where_numpys_is_contiguous_and_else_a_read_only_copy(fast)
        test_a_transpose_is_a_view_only_if_no_element_moves(fast)
        test_assignment_is_numpys_where_the_selection_is_contiguous(fast)


def test_an_integer_of_rank_0_is_an_index_and_a_size(dev):
    x = dev.tensor([4, 9, 6])
    k = od.ops.argmax(x)
    assert (x[k].item(), x[np.array(2)].item(), x[k:].shape, dev.zeros(k).shape) == (9, 6, (2,), (1,))
    with pytest.raises(TypeError, match="no index"):
        range(dev.tensor(1.0))


@pytest.mark.parametrize("is_tensor", [False, True])
def test_assigning_a_number_takes_no_room_of_the_targets_size(real, is_tensor):
    dev, x = real, real.empty(2**18)
    x[...] = 0  # the first call may compile
    dev.synchronize()
    gate = od.Notify()
    tracemalloc.start()
    dev.default_stream.wait(gate)
    for _ in range(5):
        x[...] = dev.full((), 3.0) if is_tensor else 3
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    dev.stream().signal(gate)
    assert set(x.numpy()) == {3}
    assert max(grown, dev.memory_stats().peak_allocated - x.nbytes) < x.nbytes


def test_assigning_an_array_takes_no_more_device_memory(real):
    x, values = real.empty(1024), np.arange(1024, dtype=np.float32)
    x[...] = values
    assert real.memory_stats().peak_allocated == x.nbytes
    assert x.numpy().tolist() == values.tolist()
