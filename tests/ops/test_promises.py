"""What the tuned kernels promise beyond the conformance kit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock as od
from opdock import ops
from opdock.conformance.cases import CASES
from opdock.testing import shapes

FLOATS = ["float32", "float16", "float64"]
SERVED = {
    **{
        op: [*FLOATS, "int8", "int32", "int64", "uint8", "uint32"]
        for op in (ops.add, ops.sub, ops.mul, ops.div)
    },
    **dict.fromkeys([ops.pow, ops.relu, ops.sqrt, ops.exp, ops.erf, ops.gelu, ops.reduce_mean], FLOATS),
    **{op: [*FLOATS, "int64", "bool"] for op in (ops.cast, ops.transpose, ops.slice, ops.concat, ops.gather)},
    **dict.fromkeys([ops.layer_norm, ops.matmul, ops.conv2d, ops.max_pool2d, ops.avg_pool2d], FLOATS[:2]),
    ops.reduce_sum: [*FLOATS, "int8", "int32"],
    ops.softmax: ["float32"],
}


@pytest.fixture(scope="module")
def tuned():
    with od.open("checked_tuned", fallback="error") as dev:
        yield dev


@pytest.mark.parametrize("op", CASES, ids=repr)
@settings(max_examples=20)
@given(data=st.data())
def test_these_calls_never_fall_back(tuned, op, data):
    """The kit passes over what a backend does not claim."""
    dtype = np.dtype(data.draw(st.sampled_from(SERVED[op])))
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
