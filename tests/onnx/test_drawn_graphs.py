"""Whole drawn graphs give ONNX Runtime's results, whatever is fused, folded, laid out anew or cached.

Only the public surface is used, so these tests hold for any compiler. HYPOTHESIS_EXAMPLES deepens them.
"""

from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings

import opdock as od
import opdock.onnx
from support import graphs
from support.drawn_graphs import cases
from support.drawn_graphs.patterns import TWISTED
from support.drawn_graphs.rounding import spread_by_rounding

TOLERANCES = {"float32": 5e-6, "float16": 3e-3}
"""As a share of an output's largest element."""
MASKED = 5e3
"""A score beyond this is masked, and says nothing of the size of the others."""
SPREADS = 4
"""How many times the measured effect of rounding two right results may be apart."""
GARBAGE = 77


def examples(times):
    """Settings for a multiple of the usual number of examples."""
    return settings(
        max_examples=max(round(times * settings().max_examples), 1),
        suppress_health_check=list(HealthCheck),
    )


def assert_same_output(case, inputs, name, got, wanted):
    assert (name, got.dtype, got.shape) == (name, wanted.dtype, wanted.shape)
    if wanted.dtype.kind != "f":
        np.testing.assert_array_equal(got, wanted, name)
        return
    tolerance = TOLERANCES[wanted.dtype.name]
    allowed = tolerance * float(np.abs(wanted[np.abs(wanted) < MASKED]).max(initial=0))
    got, wide = got.astype(np.float64), wanted.astype(np.float64)
    if not np.allclose(got, wide, tolerance, allowed, equal_nan=True):
        spread = spread_by_rounding(case, inputs, name, wanted)
        np.testing.assert_allclose(got, wide, tolerance, allowed + SPREADS * spread, err_msg=name)


def assert_agrees(device, case):
    """Run as a caller does who owns all arrays: it fills them again, and writes over them when it is done."""
    oracle, buffers, earlier_outputs = graphs.oracle(case.model), {}, []
    with opdock.onnx.load(case.model, device) as model:
        for inputs, reuses_buffers in case.runs:
            arrays = {}
            for name, x in inputs.items():
                if not reuses_buffers or (name, x.shape) not in buffers:
                    buffers[name, x.shape] = np.empty_like(x)
                arrays[name] = buffers[name, x.shape]
                arrays[name][...] = x
            got, wanted = model.run(arrays), oracle(inputs)
            for name, array in arrays.items():
                assert array.tobytes() == inputs[name].tobytes(), f"the run changed its input {name}"
                array.fill(GARBAGE)
            assert list(got) == list(wanted)
            for name, array in got.items():
                assert_same_output(case, inputs, name, array, wanted[name])
                array.fill(GARBAGE)
            earlier_outputs += got.values()
    assert all((array == GARBAGE).all() for array in earlier_outputs), "a run changed an earlier output"


@pytest.fixture(scope="module")
def fast():
    """One device for all graphs, which then share the kernels that it has loaded."""
    with od.open("numba_fast", fallback="error") as device:
        yield device


@examples(1.5)
@given(cases([np.float32, np.float32, np.float16]))
def test_drawn_graphs_on_cpu_ref(case):
    with od.open("cpu_ref", fallback="error") as device:
        assert_agrees(device, case)


@pytest.mark.parametrize(("pattern", "shape", "twist"), TWISTED)
def test_each_near_miss_on_cpu_ref(pattern, shape, twist):
    """There are too many of them for a few hundred graphs to be sure to have each."""

    @examples(1 / 12)
    @seed(twist)
    @given(cases([np.float32], pattern, shape, twist))
    def check(case):
        assert_agrees(device, case)

    with od.open("cpu_ref", fallback="error") as device:
        check()


@examples(0.2)
@given(cases([np.float32]))
def test_drawn_graphs_on_numba_fast(fast, case):
    assert_agrees(fast, case)


@pytest.mark.slow
@examples(1)
@given(cases([np.float32, np.float16]))
def test_more_drawn_graphs_on_numba_fast_and_in_float16(fast, case):
    assert_agrees(fast, case)


def fusions_in(case, device):
    """Return the kinds of fusion that a profile of one run shows."""
    with opdock.onnx.load(case.model, device) as model, device.profile() as profile:
        model.run(case.runs[0].inputs)
    ran = Counter(record.name for record in profile.records)
    written = Counter(node.op_type for node in case.model.graph.node)
    evidence = {
        "layer norm": ran["LayerNorm"] and not written["LayerNormalization"],
        "GELU": ran["Gelu"],
        "attention": ran["Attention"],
        "activation": ran["Relu"] < written["Relu"],
        "batch norm": ran["BatchNorm"] < written["BatchNormalization"],
        "layer norm left alone": ran["Sqrt"] and ran["ReduceMean"],
        "GELU left alone": ran["Erf"],
        "attention left alone": ran["Softmax"] and ran["MatMul"],
    }
    return {kind for kind, is_shown in evidence.items() if is_shown}


def test_the_graphs_are_rich_in_fusions_and_in_near_misses():
    found = []

    @settings(examples(1), max_examples=max(settings().max_examples, 100))
    @given(cases([np.float32]))
    def collect(case):
        found.append(fusions_in(case, device))

    with od.open("cpu_ref", fallback="error") as device:
        collect()
    counts = Counter(kind for kinds in found for kind in kinds)
    fused = sum(any("left alone" not in kind for kind in kinds) for kinds in found)
    assert fused > len(found) / 3, counts
    assert len(counts) == 8, counts
