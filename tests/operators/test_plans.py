import itertools
import warnings
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
import support
from opdock import ops


def ones(dev, *shape):
    return dev.tensor(np.ones(shape, np.float32))


def test_a_plan_runs_again_and_on_other_tensors(dev):
    x, out = dev.tensor(np.float32([-1, 2])), dev.tensor(np.float32([9, 9]))
    plan = ops.relu.plan(x, out=out)
    assert out.numpy().tolist() == [9, 9]
    assert plan.run() is out
    assert plan.run(dev.tensor(np.float32([3, -4])), out=dev.empty(2)).numpy().tolist() == [3, 0]
    assert out.numpy().tolist() == [0, 2]
    dev.copy(x, np.float32([5, 6]))
    assert plan.run().numpy().tolist() == [5, 6]


def test_new_inputs_give_new_outputs_unless_out_was_given(dev):
    batches = [dev.tensor(np.float32([number])) for number in (1, 2, 3)]
    plan = ops.neg.plan(batches[0])
    results = [plan.run(), *(plan.run(x) for x in batches)]
    assert [y.numpy().item() for y in results] == [-1, -1, -2, -3]
    assert plan.run() is results[0]
    assert ops.neg.plan(batches[0], out=results[0]).run(batches[2]) is results[0]


def test_a_plan_refuses_tensors_of_another_kind(dev):
    plan = ops.relu.plan(ones(dev, 2, 3))
    for inputs, options in [
        ([ones(dev, 3, 2)], {}),
        ([dev.empty((2, 3), np.float64)], {}),
        ([ones(dev, 2, 3)] * 2, {}),
        ([], {"out": ones(dev, 6)}),
    ]:
        with pytest.raises(od.ArgumentError, match=r"give float32\[2, 3\]"):
            plan.run(*inputs, **options)


def test_an_output_may_be_an_elementwise_input_but_overlaps_are_refused(dev):
    x = dev.tensor(np.arange(4, dtype=np.float32))
    square = x.reshape(2, 2)
    for call in (
        lambda: ops.relu(x[:3], out=x[1:]),
        lambda: ops.add(x, x[:1], out=x),
        lambda: ops.matmul(square, ones(dev, 2, 2), out=square),
    ):
        with pytest.raises(od.ArgumentError, match="overlaps"):
            call()
    ops.add(x[:2], x[2:], out=x[:2])
    assert x.numpy().tolist() == [2, 4, 2, 3]


def test_workspaces_are_checked():
    with od.open("numba_fast") as dev:
        a = ones(dev, 1000, 64)
        plan = ops.matmul.plan(a, a[:64])
        spacious = dev.empty(plan.workspace_size + 1, np.uint8)
        with pytest.raises(od.CheckError, match=f"has {plan.workspace_size - 1} bytes"):
            plan.run(workspace=spacious[:-2])
        with pytest.raises(od.ArgumentError, match="multiple of 64"):
            plan.run(workspace=spacious[1:])
        with pytest.raises(od.ArgumentError, match="overlaps"):
            plan.run(workspace=a)
        assert set(plan.run(workspace=spacious).numpy().flat) == {64}


SIMILAR_SHAPES = st.sampled_from(sorted(set(itertools.permutations((4, 1, 32)))))


@given(st.lists(st.tuples(SIMILAR_SHAPES, st.integers(-3, 2), st.sampled_from(["f4", "i4"])), max_size=6))
def test_a_cached_plan_never_serves_a_different_call(dev, calls):
    for shape, axis, dtype in calls:
        x = np.arange(128, dtype=dtype).reshape(shape)
        np.testing.assert_array_equal(
            ops.reduce_sum(dev.tensor(x), axes=[axis]).numpy(), x.sum(axis, dtype), strict=True
        )


def test_the_plan_cache_holds_no_tensor_and_a_plan_holds_its_own(dev):
    x = ones(dev, 3)
    alive, plan = weakref.ref(x), ops.relu.plan(x)
    del x
    assert plan.run().numpy().tolist() == [1, 1, 1]
    del plan
    assert alive() is None


def test_packed_weights_serve_only_their_operator():
    with od.open("numba_fast") as dev:
        packed = ops.matmul.prepack("b", ones(dev, 3, 5))
        assert (packed.shape, packed.format[:6]) == ((3, 5), "PANELS")
        assert ops.matmul.plan(ones(dev, 2, 3), packed).workspace_size == 0
        with pytest.raises(od.ArgumentError, match="private format"):
            packed.numpy()
        with pytest.raises(od.UnsupportedError, match="packed tensor"):
            ops.relu(packed)
    with od.open("cpu_ref") as dev:
        assert ops.matmul.prepack("b", weights := ones(dev, 3, 5)) is weights


def test_a_fallback_is_counted_on_every_run():
    with od.open("bare", fallback="allow") as dev:
        stream = dev.stream()
        with stream.capture() as graph:
            ops.relu(ones(dev, 2), stream=stream)
        graph.run()
        graph.run()
        ops.exp(ones(dev, 2))
        assert dev.fallbacks == {"Relu": 2, "Exp": 1}


cube_root = od.operator("CubeRoot", shape=lambda x: x)(lambda x: np.cbrt(x))


def test_a_fallback_warns_once_at_the_callers_line():
    with od.open("numba_fast") as dev, warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for size in (2, 3):
            site = support.next_line()
            cube_root(dev.tensor(np.zeros(size)))
    assert [(w.category, f"{w.filename}:{w.lineno}") for w in seen] == [(od.FallbackWarning, site)]


def test_a_fallback_can_be_refused_and_cpu_refs_formulas_are_none():
    with (
        od.open("numba_fast", fallback="error") as dev,
        pytest.raises(od.UnsupportedError, match=r"CubeRoot\(float64"),
    ):
        cube_root(dev.tensor(np.zeros(2)))
    with od.open("cpu_ref", fallback="error") as dev:
        assert cube_root(dev.tensor([8.0])).numpy() == 2
        assert dev.fallbacks == {}


@pytest.mark.parametrize("side", [8, 600])
def test_a_plan_keeps_only_a_small_workspace(side):
    with od.open("numba_fast", fallback="error") as dev:
        x, w, out = ones(dev, 1, side, side, 1), ones(dev, 16, 1, 3, 3), dev.empty((1, side, side, 16))
        before = dev.memory_stats().allocated
        plan = ops.conv2d.plan(x, w, pads=(1, 1, 1, 1), layout="NHWC", out=out)
        for value in (1, 2):
            dev.copy(x, np.full(x.shape, value, np.float32))
            assert plan.run().numpy()[0, :2, 0, 0].tolist() == [4 * value, 6 * value]
        assert plan.workspace_size > 0
        assert (dev.memory_stats().allocated > before) == (plan.workspace_size <= 2**20)


def test_a_plan_that_is_given_its_workspace_keeps_none():
    with od.open("numba_fast", fallback="error") as dev:
        x, out, workspace = ones(dev, 2**20), dev.empty(()), dev.empty(4096, np.uint8)
        before = dev.memory_stats().allocated
        plan = ops.reduce_sum.plan(x, out=out)
        assert plan.workspace_size
        assert plan.run(workspace=workspace).item() == 2**20
        assert dev.memory_stats().allocated == before
