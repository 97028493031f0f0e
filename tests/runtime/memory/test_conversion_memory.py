"""Reading users' data takes no Python object for each number where NumPy needs none."""

import array
import tracemalloc

import numpy as np
import numpy.ma  # the search for masked arrays is made only once this is imported
import pytest

import opdock as od

COUNT = 2**18


@pytest.mark.parametrize(
    "data", [bytearray(COUNT), array.array("f", [0.5]) * COUNT, array.array("d", [np.inf]) * COUNT], ids=type
)
def test_a_buffer_of_numbers_is_not_unpacked(data):
    wanted = np.asarray(data)
    with od.open("numba_fast") as dev:
        tracemalloc.start()
        try:
            tensor = dev.tensor(data, wanted.dtype)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert (tensor.numpy() == wanted).all()
    assert peak < 2 * wanted.nbytes


def test_a_large_integer_stays_exact_beside_large_floats():
    with od.open("cpu_ref") as dev:
        assert dev.tensor([2.0**60, 2**60 + 1], np.int64).numpy().tolist() == [2**60, 2**60 + 1]
        assert dev.tensor([2.0**60, 3], np.int64).numpy().tolist() == [2**60, 3]
        with pytest.raises(od.ArgumentError, match=r"holds -inf at \[1\]"):
            dev.tensor([1, -np.inf], np.int64)
