import ctypes
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import opdock as od
from support import backends, kernels

DTYPES = hnp.boolean_dtypes() | hnp.integer_dtypes() | hnp.unsigned_integer_dtypes() | hnp.floating_dtypes()


class Foreign:
    """An array of another library: all that it offers is DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@given(
    hnp.arrays(DTYPES, hnp.array_shapes(min_dims=0, min_side=0)),
    st.sampled_from([np.asarray, np.transpose, np.flip]),
)
def test_any_array_comes_back_unchanged(dev, array, rearranged):
    array = np.asarray(rearranged(array))
    wanted = array.astype(array.dtype.newbyteorder("="))
    tensor = dev.tensor(array)
    assert (tensor.shape, tensor.dtype, tensor.nbytes) == (wanted.shape, wanted.dtype, wanted.nbytes)
    for back in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
        np.testing.assert_array_equal(back, wanted, strict=True)


def test_both_directions_copy(dev):
    array = np.arange(4)
    tensor = dev.tensor(array)
    array[:] = 9
    tensor.numpy()[:] = 8
    assert tensor.numpy().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("pick", [np.s_[::-1], np.s_[1:, 2:], np.s_[:, ::2], np.s_[:0]])
def test_dlpack_import_with_strides_offsets_and_read_only_data(dev, pick):
    array = np.arange(24.0).reshape(4, 6)[pick]
    array.flags.writeable = False
    np.testing.assert_array_equal(dev.tensor(Foreign(array)).numpy(), array, strict=True)


def test_dlpack_export_waits_and_outlives_its_tensor_and_device(dev):
    tensor = dev.empty((3, 1000), np.int64)
    dev.launch(kernels.fill, tensor, 7)
    exported = np.from_dlpack(tensor[1])
    tensor.free()
    del tensor
    dev.tensor(np.zeros((3, 1000), np.int64))
    dev.close()
    assert exported.tolist() == [7] * 1000


def test_dlpack_shares_memory_that_the_host_can_address(real):
    tensor = real.tensor([1, 2])
    np.from_dlpack(tensor, copy=False)[0] = 5
    np.from_dlpack(tensor, copy=True)[1] = 6
    assert tensor.numpy().tolist() == [5, 2]


def test_dlpack_cannot_share_opaque_memory():
    with pytest.raises(BufferError, match="opaque"):
        np.from_dlpack(od.open("opaque").tensor([1]), copy=False)


def field_of(capsule, kind, offset):
    """Read a field of a DLManagedTensorVersioned, at its offset by dlpack.h."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    start = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return kind.from_address(start + offset).value


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("copy", [None, True])
def test_an_export_says_whether_it_is_a_copy_and_what_it_holds(dev, copy, dtype):
    capsule = dev.tensor([1.0], dtype).__dlpack__(copy=copy, max_version=(1, 0))
    is_copied = 2 if copy or dev.backend == "opaque" else 0
    assert field_of(capsule, ctypes.c_uint64, 24) == is_copied
    code_and_bits = [field_of(capsule, ctypes.c_uint8, offset) for offset in (52, 53)]
    assert code_and_bits == {"float32": [2, 32], "bfloat16": [4, 16]}[dtype]


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_bfloat16_passes_through_dlpack_of_both_versions(dev, shape):
    array = np.full(shape, -1.5, ml_dtypes.bfloat16)
    tensor = dev.tensor(array)
    unversioned = Foreign(tensor)
    unversioned.__dlpack__ = lambda: tensor.__dlpack__()
    for producer in (Foreign(tensor), unversioned):
        np.testing.assert_array_equal(dev.tensor(producer).numpy(), array, strict=True)


@pytest.mark.extras
def test_bfloat16_is_exchanged_with_torch(real):
    import torch

    theirs = (torch.arange(12).reshape(3, 4) / 8).to(torch.bfloat16).T[1:, ::2]
    tensor = real.tensor(theirs)
    assert (tensor.dtype.name, tensor.numpy().astype(float).tolist()) == ("bfloat16", theirs.tolist())
    assert real.tensor(theirs, np.float32).numpy().tolist() == theirs.tolist()
    shared = torch.from_dlpack(tensor)
    assert shared.dtype == torch.bfloat16
    assert torch.equal(shared, theirs)
    shared[0, 0] = 9
    assert tensor.numpy()[0, 0] == 9
    with pytest.raises(od.ArgumentError, match="300"):
        real.tensor(torch.tensor([300]), np.uint8)


@pytest.mark.extras
def test_a_torch_view_that_is_negated_lazily_keeps_its_sign(dev):
    import torch

    assert dev.tensor(torch.tensor([1 + 2j, 3 - 4j]).conj().imag).numpy().tolist() == [-2, 4]


@given(st.data())
def test_views_share_the_memory_that_numpys_do(dev, data):
    array = np.arange(60).reshape(5, 4, 3)
    tensor = dev.tensor(array)
    view, wanted = tensor, array
    for _ in range(2):
        runs = st.builds(slice, st.none() | st.integers(-6, 6), st.none() | st.integers(-6, 6))
        index = data.draw(runs | st.integers(-len(wanted), len(wanted) - 1) if len(wanted) else runs)
        view, wanted = view[index], wanted[index]
    assert view.shape == wanted.shape
    dev.launch(kernels.fill, view.reshape(-1), -1)
    wanted[...] = -1
    np.testing.assert_array_equal(tensor.numpy(), array)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda dev: dev.empty((2, -1)), r"\(2, -1\)"),
        (lambda dev: dev.empty(2.5), "2.5"),
        (lambda dev: dev.empty((0, 2**70)), "under 2"),
        (lambda dev: dev.empty(2, "f4,,"), "f4,,"),
        (lambda dev: dev.tensor(Foreign(np.zeros(2, "M8[s]"))), "Foreign"),
        (lambda dev: dev.empty(2, "complex64"), "complex64"),
        (lambda dev: dev.empty(2, "no such"), "no such"),
        (lambda dev: dev.tensor(["a"]), "dtype"),
        (lambda dev: dev.tensor([[1], [1, 2]]), "list"),
        (lambda dev: dev.empty(6).reshape(4, -1), r"\[6\] to \[4, -1\]"),
        (lambda dev: dev.empty(6).reshape(-1, -1), "at most one -1"),
        (lambda dev: dev.empty(6)[6], "index"),
        (lambda dev: dev.empty(6)[::0], "step other than 0"),
        (lambda dev: dev.empty(())[0], "index"),
        (lambda dev: dev.copy(dev.empty(2), np.zeros(2)), r"float64\[2\]"),
    ],
)
def test_bad_tensor_arguments(dev, call, message):
    with pytest.raises(od.ArgumentError, match=message):
        call(dev)


def test_freed_memory_is_refused_through_every_view(dev):
    tensor = dev.tensor([1, 2])
    view = tensor[:1]
    tensor.free()
    for use in (
        view.numpy,
        view.free,
        tensor.free,
        lambda: dev.launch(kernels.fill, view, 0),
        lambda: od.ops.relu(view),
    ):
        with pytest.raises(od.CheckError, match="free"):
            use()


def test_the_pool_reuses_memory():
    with od.open("opaque") as dev:
        for size in [1000, 1001, 1010] * 50:
            dev.empty(size)
        assert len(backends.opaque.last_opened.arrays) == 1


def test_memory_that_runs_out_leaves_the_device_usable(dev):
    kept = dev.tensor([1, 2])
    with pytest.raises(od.OutOfMemoryError, match="4,000,000,000,000,000 bytes") as refusal:
        dev.empty(10**15)
    assert refusal.value.code == 207001
    assert od.ops.add(kept, kept).numpy().tolist() == [2, 4]


def test_a_full_device_first_takes_back_what_queued_work_and_the_pool_hold():
    with od.open("opaque") as dev:
        large = dev.empty(backends.OPAQUE_MEMORY_BYTES * 3 // 4, np.uint8)
        dev.launch(kernels.fill, large[:4], 1)
        with pytest.raises(od.OutOfMemoryError):
            dev.empty(backends.OPAQUE_MEMORY_BYTES // 2, np.uint8)
        dev.launch(kernels.fill, large[:4], 1)
        del large
        gc.collect()
        assert (
            dev.empty(backends.OPAQUE_MEMORY_BYTES // 2, np.uint8).nbytes == backends.OPAQUE_MEMORY_BYTES // 2
        )


@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast", "opaque"])
def test_a_tensor_holds_its_device_and_never_the_reverse(backend):
    dev = od.open(backend, fallback="allow")
    result = od.ops.relu(dev.tensor(np.float32([-1, 2])))
    alive = weakref.ref(dev)
    del dev
    assert result.numpy().tolist() == [0, 2]
    del result
    assert alive() is None
