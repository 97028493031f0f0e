"""What the tuned kernels promise beyond the conformance kit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock as od
from opdock import ops
from opdock.conformance.cases import CASES
from opdock.plugin import dtype_of
from opdock.testing import shapes

DTYPES = [
    *map(dtype_of, ["float32", "float16", "bfloat16", "float64", "int8", "int64", "uint32", "uint64", "bool"])
]


@pytest.fixture(scope="module")
def tuned():
    with od.open("checked_tuned", fallback="error") as dev:
        yield dev


@pytest.mark.parametrize("op", CASES, ids=repr)
@settings(max_examples=20)
@given(data=st.data())
def test_these_calls_never_fall_back(tuned, op, data):
    """The kit passes over what a backend does not claim."""
    dtype = data.draw(st.sampled_from([each for each in DTYPES if CASES[op].takes(each)]))
    case = data.draw(CASES[op].draw(dtype, 400, od.OpImplMode.DEFAULT))
    tensors = [None if x is None else tuned.tensor(x) for x in case.inputs]
    assert op.plan(*tensors, **case.attrs).core_type != od.CoreType.AI_CPU


@pytest.mark.parametrize(
    "width", ["", *(pytest.param(each, marks=pytest.mark.slow) for each in ("4", "8", "16"))]
)
@pytest.mark.parametrize(
    ("op", "error", "floor"), [(ops.exp, 5e-6, 0), (ops.gelu, 1e-4, 1), (ops.softmax, 1e-5, 0)], ids=repr
)
def test_high_performance_keeps_to_its_stated_error(monkeypatch, width, op, error, floor):
    @given(shapes(1, 4, max_elements=200_000), st.integers(0, 2**16), st.data())
    def holds(shape, seed, data):
        x = np.float32(2 * np.random.default_rng(seed).standard_normal(shape))
        attrs = {"axis": data.draw(st.integers(0, x.ndim - 1))} if op is ops.softmax else {}
        got = op(dev.tensor(x), impl_mode="high_performance", **attrs).numpy()
        np.testing.assert_allclose(got, op.formula(x, **attrs), rtol=error, atol=error * floor)

    monkeypatch.setenv("OPDOCK_VECTOR_WIDTH", width)
    with od.open("numba_fast", fallback="error") as dev:
        holds()
