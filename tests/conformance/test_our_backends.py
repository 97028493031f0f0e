"""Our own backends, under the kit. Those with tuned kernels are held to its strict tolerances."""

import pytest

from opdock.conformance import suite
from opdock.plugin import native_vector_width

slow, width, profile = pytest.mark.slow, pytest.mark.vector_width, pytest.mark.device_profile
COMPILED = {"strict": True, "max_elements": 200_000}
INTERPRETED = {"strict": True, "max_elements": 400, "only": ["operators"]}
ON_A_PROFILE = INTERPRETED | {"dtypes": ["float32"], "examples": 10}
ON_BYTES = {"dtypes": ["uint8", "int8"], "examples": 10, "only": ["operators/*Int8", "operators/MaxPool2D"]}
# The slow tier has every operator, in every dtype.
QUICK = [
    *("device", "memory", "launch", "order", "lifetimes", "failures", "op_types", "sdma", "shmem"),
    *("language", "binding", "transfers", "wrapping", "waits"),
    *(f"operators/{name}" for name in ("Add", "MatMul", "Conv2D", "Softmax", "ReduceSum", "Transpose")),
]


@pytest.fixture(autouse=True)
def machine(request, monkeypatch):
    marker = request.node.get_closest_marker("vector_width")
    monkeypatch.setenv("OPDOCK_VECTOR_WIDTH", str(marker.args[0]) if marker else "")
    marker = request.node.get_closest_marker("device_profile")
    monkeypatch.setenv("OPDOCK_DEVICE_PROFILE", marker.args[0] if marker else "")
    monkeypatch.setenv("OPDOCK_THREADS", "3")


def at_width(lanes, backend, *dtypes, **options):
    """Only kernels on vectors depend on the width, so float32 and a narrow float will do."""
    return slow(width(lanes)(suite(backend, dtypes=["float32", *dtypes], **options)))


def numba_fast_at(lanes, *dtypes):
    """The full run is at this processor's own width, so that one is not repeated."""
    if lanes == native_vector_width():
        return None
    return at_width(lanes, "numba_fast", *dtypes, only=["launch", "language", "operators"], **COMPILED)


# The operators of cpu_ref are the kit's own oracle, so its runs check the path to them, which takes few
# cases. The full run of numba_fast calls each formula on many.
test_numba_fast = suite("numba_fast", dtypes=["float32"], only=QUICK, **COMPILED)
test_cpu_ref = suite("cpu_ref", dtypes=["float32"], only=QUICK, strict=True, examples=6)

test_cpu_ref_in_full = slow(suite("cpu_ref", strict=True, seed=1, examples=6, only=["operators"]))
test_cpu_ref_launches = slow(suite("cpu_ref", strict=True, seed=1, only=["launch", "language"]))
test_numba_fast_in_full = slow(
    suite("numba_fast", seed=1, only=["launch", "language", "operators"], **COMPILED)
)
test_numba_fast_at_4 = numba_fast_at(4)
test_numba_fast_at_8 = numba_fast_at(8, "float16")
test_numba_fast_at_16 = numba_fast_at(16)
test_tuned_under_the_checker_at_4 = at_width(4, "small_tuned", "float64", "int32", **INTERPRETED)
test_tuned_under_the_checker_at_16 = at_width(16, "small_tuned", "bfloat16", **INTERPRETED)
test_library_under_the_checker = at_width(4, "small_library", "float64", "int32", "float16", **INTERPRETED)
test_library_on_ascend_vector = slow(profile("ascend_vector")(suite("small_library", **ON_A_PROFILE)))
test_library_on_a_gpu = slow(profile("gpu,local_memory_bytes=2048")(suite("small_library", **ON_A_PROFILE)))
test_bytes_under_the_checker = slow(width(4)(suite("small_tuned", **INTERPRETED | ON_BYTES)))
test_bytes_on_ascend_vector = slow(profile("ascend_vector")(suite("small_library", **INTERPRETED | ON_BYTES)))
test_the_c_scaffold = pytest.mark.extras(suite("my_backend", seed=2, examples=12, **COMPILED))
test_opaque = slow(suite("opaque", dtypes=["float32"], examples=12, max_elements=100))
test_bare = slow(suite("bare"))
