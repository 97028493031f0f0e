"""Our own backends, under the kit. Those with tuned kernels are held to its strict tolerances."""

import pytest

from opdock.conformance import suite

slow, width = pytest.mark.slow, pytest.mark.vector_width
COMPILED = {"strict": True, "max_elements": 200_000}
INTERPRETED = {"strict": True, "max_elements": 400, "only": ["operators"]}


@pytest.fixture(autouse=True)
def machine(request, monkeypatch):
    marker = request.node.get_closest_marker("vector_width")
    monkeypatch.setenv("OPDOCK_VECTOR_WIDTH", str(marker.args[0]) if marker else "")
    monkeypatch.setenv("OPDOCK_THREADS", "3")


test_numba_fast = suite("numba_fast", dtypes=["float32", "int64"], **COMPILED)
test_cpu_ref = suite("cpu_ref", dtypes=["float32"], strict=True, examples=10)
test_tuned_under_the_checker = width(4)(suite("small_tuned", dtypes=["float32"], **INTERPRETED))

test_cpu_ref_in_full = slow(suite("cpu_ref", strict=True, seed=1))
test_numba_fast_in_full = slow(suite("numba_fast", seed=1, **COMPILED))
test_numba_fast_at_4 = slow(width(4)(suite("numba_fast", only=["launch", "operators"], **COMPILED)))
test_numba_fast_at_8 = slow(width(8)(suite("numba_fast", only=["launch", "operators"], **COMPILED)))
test_numba_fast_at_16 = slow(width(16)(suite("numba_fast", only=["launch", "operators"], **COMPILED)))
test_tuned_under_the_checker_at_8 = slow(width(8)(suite("small_tuned", **INTERPRETED)))
test_tuned_under_the_checker_at_16 = slow(width(16)(suite("small_tuned", dtypes=["float32"], **INTERPRETED)))
test_opaque = slow(suite("opaque", dtypes=["float32"], examples=12, max_elements=100))
test_bare = slow(suite("bare"))
