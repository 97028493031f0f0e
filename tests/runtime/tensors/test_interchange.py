"""Memory that a device shares with NumPy, torch and other libraries."""

import gc
import mmap
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import opdock as od
from support import kernels


class Foreign:
    """An array of another library: all that it offers is DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Unversioned:
    """An array of a library that knows only the DLPack from before version 1."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Copying:
    """An array of a library that can export only copies."""

    def __dlpack__(self, *, copy=None, **options):
        if copy is False:
            raise BufferError("only a copy can be exported")
        return np.zeros(2).__dlpack__(**options)


@pytest.fixture
def ref():
    with od.open("cpu_ref", fallback="error") as device:
        yield device


@given(
    st.sampled_from(["?", "u1", "i2", "i4", "i8", "f2", "f4", "f8", ml_dtypes.bfloat16]),
    hnp.array_shapes(min_dims=0, min_side=0),
    st.integers(0, 17),
    st.sampled_from([np.asarray, Foreign, Unversioned]),
)
def test_an_import_shares_its_own_bytes_in_both_directions(real, dtype, shape, first, producer):
    size = int(np.prod(shape))
    whole = np.zeros(first + size + 3, dtype)
    array = whole[first : first + size].reshape(shape)
    if dtype is ml_dtypes.bfloat16:
        producer = np.asarray  # NumPy cannot export it
    tensor = real.from_dlpack(producer(array))
    array[...] = np.arange(size).reshape(shape).astype(dtype)
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    if producer is not Unversioned:
        tensor[...] = 1
        real.synchronize()
        assert whole.astype(int).tolist() == [0] * first + [1] * size + [0] * 3


@pytest.mark.parametrize("first", [0, 1, 3])
def test_kernels_work_on_imported_memory_at_any_offset(real, first):
    whole = np.arange(80, dtype=np.float32)
    wanted = whole.copy()
    wanted[first : first + 67] *= 2
    x = real.from_dlpack(Foreign(whole[first : first + 67]))
    x += x
    assert np.shares_memory(np.from_dlpack(x), whole)
    np.testing.assert_array_equal(whole, wanted)


def test_an_import_keeps_its_producer_alive_while_a_tensor_or_work_uses_it(ref):
    array = np.arange(4.0)
    alive = weakref.ref(array)
    view, y = ref.from_dlpack(Foreign(array))[2:], ref.zeros(2, float)
    del array
    gc.collect()
    with ref.stream().capture() as graph:
        y += view
    del view
    gc.collect()
    assert alive() is not None
    graph.run()
    assert y.numpy().tolist() == [2, 3]
    del graph
    ref.synchronize()
    gc.collect()
    assert alive() is None


def test_freeing_or_closing_leaves_the_producers_memory_alone(real):
    array = np.arange(4)
    first, second = real.from_dlpack(array), real.from_dlpack(array)
    first.free()
    real.zeros(4, int)
    assert second.numpy().tolist() == [0, 1, 2, 3]
    real.close()
    assert array.tolist() == [0, 1, 2, 3]


def two_of_numpy(dev):
    array = np.arange(6)
    return dev.from_dlpack(array[:4]), dev.from_dlpack(array[2:])


def whole_and_foreign_part(dev):
    array = np.arange(6)
    return dev.from_dlpack(Foreign(array))[:4], dev.from_dlpack(Foreign(array[2:]))


def own_and_exported(dev):
    tensor = dev.tensor(np.arange(6))
    return tensor[:4], dev.from_dlpack(np.from_dlpack(tensor[2:]))


def imported_and_exported(dev):
    tensor = dev.from_dlpack(np.arange(6))
    return tensor[:4], dev.from_dlpack(Foreign(tensor[2:]))


@pytest.mark.parametrize(
    "pair", [two_of_numpy, whole_and_foreign_part, own_and_exported, imported_and_exported]
)
def test_imports_of_the_same_memory_are_known_to_overlap(ref, pair):
    head, tail = pair(ref)
    with pytest.raises(od.ArgumentError, match="overlaps"):
        od.ops.add(head, head, out=tail)
    tail += head
    assert head.numpy().tolist() == [0, 1, 2, 4]
    assert tail.numpy().tolist() == [2, 4, 6, 8]


def test_a_part_that_is_shared_already_cannot_be_shared_within_more(ref):
    array = np.arange(6)
    part = ref.from_dlpack(Foreign(array[2:4]))
    with pytest.raises(BufferError, match="share the whole buffer first"):
        ref.from_dlpack(array)
    beside = ref.from_dlpack(array[4:])
    assert (part + beside).numpy().tolist() == [6, 8]
    del part, beside
    gc.collect()
    assert ref.from_dlpack(array).numpy().tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("producer", [np.asarray, Foreign])
def test_a_read_only_array_is_read_and_never_written(real, tmp_path, producer):
    (path := tmp_path / "data").write_bytes(np.float32([1, 2, 3]).tobytes())
    with path.open("rb") as file:
        array = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.float32)
    x = real.from_dlpack(producer(array))
    assert (x + x).numpy().tolist() == [2, 4, 6]
    for y in x, x[1:], real.from_dlpack(x), real.from_dlpack(array[1:]):
        with pytest.raises(od.ArgumentError, match="read-only array"):
            y += y
        with pytest.raises(od.ArgumentError, match="read-only array"):
            real.launch(kernels.fill, y, 0)


@pytest.mark.parametrize("backend", ["cpu_ref", "opaque"])
def test_a_read_only_tensor_is_exported_as_a_copy_that_is_read_only_too(backend):
    with od.open(backend, fallback="allow") as dev:
        x = dev.tensor([1, 2, 3])[::2]
        first, second = np.from_dlpack(x), np.from_dlpack(x)
        assert (first.tolist(), first.flags.writeable, np.shares_memory(first, second)) == (
            [1, 3],
            False,
            False,
        )
        assert np.from_dlpack(x, copy=True).flags.writeable
        with pytest.raises(BufferError, match="read-only"):
            np.from_dlpack(x, copy=False)


@pytest.mark.parametrize(
    ("producer", "message"),
    [
        ([1, 2], "no __dlpack__"),
        (np.zeros(4)[::2], "C order"),
        (np.zeros((2, 2), order="F"), "C order"),
        (np.broadcast_to(np.zeros(1), 2), "C order"),
        (np.zeros(2, ">f4"), "byte order"),
        (np.zeros(9, np.uint8)[1:].view(np.float32), "multiple of 4"),
        (np.uint8([255]).view(bool), "byte 1"),
        (np.ma.array([1, 2], mask=[True, False]), "masked"),
        (np.zeros(2, complex), "complex128"),
        (Foreign(np.zeros(2, "M8[s]")), "no array"),
        (Copying(), "only a copy"),
    ],
)
def test_what_cannot_be_shared_is_refused_with_the_reason(ref, producer, message):
    with pytest.raises(od.ArgumentError, match=message):
        ref.from_dlpack(producer)


def test_a_backend_whose_memory_is_apart_shares_in_neither_direction(ref):
    with od.open("opaque") as opaque:
        with pytest.raises(od.UnsupportedError, match=r"'opaque'.*dev\.tensor"):
            opaque.from_dlpack(np.zeros(2))
        with pytest.raises(BufferError, match="cannot address the memory of opaque"):
            ref.from_dlpack(opaque.ones(2))


def test_two_devices_share_memory(ref, real):
    x = real.tensor([1, 2])
    ref.from_dlpack(x)[0] = 5
    ref.synchronize()
    assert x.numpy().tolist() == [5, 2]


@pytest.mark.extras
@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "bfloat16", "float32"])
def test_memory_is_shared_with_torch_in_both_directions(real, dtype):
    import torch

    theirs = torch.zeros((3, 2), dtype=getattr(torch, dtype))
    ours = real.from_dlpack(theirs[1:])
    assert (ours.dtype.name, ours.shape) == (dtype, (2, 2))
    theirs[1, 0] = 1
    ours[1] = ours[0]
    back = torch.from_dlpack(ours)
    assert (back.dtype, back.data_ptr()) == (theirs.dtype, theirs[1:].data_ptr())
    assert theirs.tolist() == [[0, 0], [1, 0], [1, 0]]
    with pytest.raises(od.ArgumentError, match="overlaps"):
        od.ops.cast(real.from_dlpack(theirs[:2]), dtype=dtype, out=ours)
    del theirs, back
    torch.ones(6, dtype=getattr(torch, dtype))
    assert ours.numpy().astype(int).tolist() == [[1, 0], [1, 0]]


@pytest.mark.extras
def test_what_torch_cannot_share_is_refused(ref):
    import torch

    for producer, message in [
        (torch.ones(2, requires_grad=True), "detach"),
        (torch.ones(2, 3).T, "C order"),
        (torch.tensor([1j]).conj().imag, "negated"),
        (torch.ones(2, device="meta"), "no array"),
        (torch.ones(2).to_sparse(), "no array"),
        (torch.ones(2).to(torch.float8_e5m2), "no array"),
    ]:
        with pytest.raises(od.ArgumentError, match=message):
            ref.from_dlpack(producer)


@pytest.mark.extras
def test_torch_cannot_write_to_a_read_only_tensor_although_it_ignores_the_flag(real):
    import torch

    array = np.arange(4)
    array.flags.writeable = False
    x = real.from_dlpack(array)
    for tensor, wanted in (x, [0, 1, 2, 3]), (x[::2], [0, 2]):
        torch.from_dlpack(tensor).fill_(9)
        assert tensor.numpy().tolist() == wanted
    assert array.tolist() == [0, 1, 2, 3]


def test_a_host_tensor_is_not_imported_since_its_queued_copies_would_race_with_the_import(ref):
    on_host = ref.tensor([1, 2], on_host=True)
    for producer in on_host, np.from_dlpack(on_host)[1:]:
        with pytest.raises(BufferError, match="host tensor"):
            ref.from_dlpack(producer)


def test_a_read_only_tensor_reaches_a_library_that_knows_no_flags(ref):
    assert np.from_dlpack(Unversioned(ref.tensor([1, 2, 3])[::2])).tolist() == [1, 3]


def test_freeing_an_import_stops_only_the_plans_that_have_no_other_tensor_there(real):
    x, imported = real.ones(4), real.from_dlpack(np.ones(4, np.float32))
    on_x, on_import = od.ops.neg.plan(x), od.ops.neg.plan(imported)
    real.from_dlpack(np.from_dlpack(x)).free()
    imported.free()
    assert on_x.run().numpy().tolist() == [-1] * 4
    with pytest.raises(od.CheckError, match="freed"):
        on_import.run()


@pytest.mark.extras
def test_a_torch_tensor_is_no_operand(dev):
    import torch

    with pytest.raises(od.ArgumentError, match=r"torch\.Tensor.*dev\.tensor"):
        _ = dev.ones(2) == torch.ones(2)
