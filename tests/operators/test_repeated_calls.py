"""A call that is made again on the same tensors skips planning, and must still behave as a first one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
from opdock import ops
from support import blocked, kernels, next_line


@pytest.fixture
def fast():
    with od.open("numba_fast", fallback="error") as device:
        yield device


@given(st.data())
def test_any_order_of_calls_agrees_with_numpy(fast, data):
    arrays = [np.full(3, number, np.float32) for number in (-1, 2, 3)]
    tensors, places = [fast.tensor(array) for array in arrays], st.integers(0, 2)
    for _ in range(data.draw(st.integers(1, 30))):
        a, b, y = (data.draw(places) for _ in "aby")
        step = data.draw(st.sampled_from(["sub", "leaky_relu", "replace"]))
        if step == "sub":
            assert ops.sub(tensors[a], tensors[b], out=tensors[y]) is tensors[y]
            arrays[y] = arrays[a] - arrays[b]
        elif step == "leaky_relu":
            ops.leaky_relu(tensors[a], alpha=b / 2, out=tensors[y])
            arrays[y] = np.where(arrays[a] < 0, arrays[a] * (b / 2), arrays[a])
        else:  # the new tensor may well get the old one's id
            tensors[y] = None
            tensors[y] = fast.tensor(arrays[a])
            arrays[y] = arrays[a]
    np.testing.assert_array_equal([tensor.numpy() for tensor in tensors], arrays)


def test_it_holds_no_memory(fast):
    x, y = fast.tensor(np.ones(2**16, np.float32)), fast.empty(2**16)
    for _ in range(2):
        ops.relu(x, out=y)
    fast.synchronize()
    del x, y
    assert fast.memory_stats().allocated == 0


def test_it_sees_a_free_a_close_and_a_new_implementation(fast):
    x, y = fast.tensor([2.0]), fast.tensor([0.0])
    negate = od.operator("Negate", shape=lambda x: x)(lambda x: -x)
    for factor in (-1, 5):
        negate.implement({0: kernels.scale})(
            lambda call, by=factor: [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs, by))]
        )
        assert [negate(x, out=y).numpy() for _ in range(2)] == [2 * factor] * 2
    plan = ops.relu.plan(x, out=y)
    calls = plan.run, lambda: ops.relu(x, out=y)
    for call in calls * 2:
        call()
    x.free()
    for call in calls:
        with pytest.raises(od.CheckError, match="free"):
            call()
    ops.relu(y, out=y)
    fast.close()
    with pytest.raises(od.Error, match="closed"):
        ops.relu(y, out=y)


def test_it_fails_at_its_own_line_and_refuses_damaged_inputs(fast):
    x, index, y, z = fast.tensor([5.0]), fast.tensor([0]), fast.tensor([0.0]), fast.tensor([0.0])
    for _ in range(2):
        ops.neg(ops.gather(x, index, out=y), out=z)
    fast.copy(index, np.array([7]))
    site = next_line()
    ops.gather(x, index, out=y)
    with pytest.raises(od.LaunchError, match=site):
        fast.synchronize()
    with pytest.raises(od.LaunchError):
        ops.neg(y, out=z)
    fast.copy(index, np.array([0]))
    assert ops.neg(ops.gather(x, index, out=y), out=z).numpy() == -5


def test_it_is_captured_and_profiled(fast):
    total, one, stream = fast.tensor([0]), fast.tensor([1]), fast.stream()
    for _ in range(2):
        ops.add(total, one, out=total, stream=stream)
    with stream.capture() as graph:
        ops.add(total, one, out=total, stream=stream)
    assert total.numpy() == 2
    with fast.profile() as profile:
        graph.run(stream)
        ops.add(total, one, out=total, stream=stream)
    assert (total.numpy(), [record.name for record in profile.records]) == (4, ["Add", "Add"])


def test_a_tiny_one_keeps_its_place_behind_a_running_kernel(fast):
    total, two = fast.tensor([1]), fast.tensor([2])
    for _ in range(3):
        ops.mul(total, two, out=total)
        fast.synchronize()
    live = np.from_dlpack(total)
    with blocked(fast):
        ops.mul(total, two, out=total)
        assert live == 8
    assert total.numpy() == 16
