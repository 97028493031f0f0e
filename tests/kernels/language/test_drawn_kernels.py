"""Both backends agree on random kernels: bit for bit, in the line at which they fail, or in refusing them."""

import re

import numpy as np
import pytest
from hypothesis import event, given, note
from hypothesis import strategies as st

import opdock as od
from support import drawn_kernels
from support.drawn_kernels import SIZE

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning")
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 3e38, 0.5, 2.5, -1.0, 4e9, 1e6]


@pytest.fixture(scope="module")
def devices():
    with od.open("cpu_ref") as interpreter, od.open("numba_fast") as compiler:
        yield interpreter, compiler


def inputs_from(seed):
    random = np.random.default_rng(seed)
    floats = (3 * random.standard_normal((2, SIZE))).astype(np.float32)
    floats[0, random.integers(0, SIZE, 8)] = random.choice(SPECIAL, 8)
    whole = random.integers(-99, 99, SIZE, np.int32), random.integers(-128, 128, SIZE, np.int8)
    arrays = floats[0], floats[1].astype(np.float16), *whole, floats[1], whole[0][::-1], np.zeros(SIZE)
    return [array.reshape(8, -1) for array in arrays]


def outcome(dev, kernel, arrays, n):
    tensors = [*map(dev.tensor, arrays)]
    try:
        dev.launch(kernel, *tensors, n, flag=n % 2 == 0)
        dev.synchronize()
    except od.CompileError as refusal:
        return "refused", str(refusal)
    except od.LaunchError as failure:
        return "failed", re.search(r"failed: (\w+)", str(failure))[1], re.search(r"\.py:\d+", str(failure))[0]
    results = [tensor.numpy().ravel() for tensor in tensors[4:]]
    return "ran", [[repr(value) for value in result.tolist()] for result in results]


def agree(devices, source, seed):
    note(source)
    kernel = drawn_kernels.kernel_of(source)
    for n in (-3, 0, 2, 11):
        interpreted, compiled = (outcome(dev, kernel, inputs_from([seed, n + 3]), n) for dev in devices)
        event(interpreted[0])
        assert interpreted == compiled


@given(drawn_kernels.sources(), st.integers(0, 99))
def test_both_backends_agree_on_a_random_kernel(devices, source, seed):
    agree(devices, source, seed)
