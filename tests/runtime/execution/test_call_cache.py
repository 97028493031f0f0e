"""The one cache of prepared calls is bounded in bytes, and neither knows nor holds any tensor.

Each prepared call has a reference to its binary, so `dev.binaries` shows how many the cache has.
"""

import gc
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opdock as od
from support import kernels

MEBIBYTE = 2**20


@od.kernel
def add_number(block: od.Block, x: od.In, y: od.Out, number: int) -> None:
    for i in block.range(y.size):
        y[i] = x[i] + number


@od.operator("AddFirstInATest", shape=lambda x, table: x)
def add_first(x, *, table: np.ndarray):
    return x + table[0]


@add_first.implement(kernels={0: add_number})
def tile_add_first(call):
    return [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs, int(call.attrs["table"][0])))]


def table(number):
    return np.full(MEBIBYTE // 8, number)


def fill_the_cache(dev, meanwhile=lambda: None):
    """Make calls whose attributes alone are more than the cache can hold."""
    x = dev.tensor([1])
    for number in range(40):
        assert add_first(x, table=table(number)).item() == 1 + number
        meanwhile()


def references(dev, name):
    dev.synchronize()
    return [held.references for held in dev.binaries if name in held.binary.functions[0].name]


def mebibytes_kept_by(action):
    gc.collect()
    tracemalloc.start()
    try:
        action()
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / MEBIBYTE
    finally:
        tracemalloc.stop()


def test_calls_with_large_attributes_keep_at_most_32_mebibytes(real):
    add_first(real.tensor([1]), table=table(-1)).item()
    assert 16 < mebibytes_kept_by(lambda: fill_the_cache(real)) <= 32


@pytest.mark.slow
def test_launches_with_large_tuples_keep_at_most_32_mebibytes(real):
    y = real.tensor([0])

    def launch(numbers):
        for number in numbers:
            real.launch(kernels.look_up, (number,) * 2**14, y, 1)
            assert y.item() == number + 1

    launch([-1])
    assert 16 < mebibytes_kept_by(lambda: launch(range(120))) <= 32


def test_calls_on_ever_new_tensors_share_one_prepared_call(real):
    kept = []
    for number in range(20):
        kept.append(real.tensor([0] * number + [number])[number:])
        assert add_first(kept[-1], table=np.int64([2])).item() == number + 2
        assert add_first.plan(kept[-1], table=np.int64([2])).run().item() == number + 2
    assert references(real, "add_number") == [1]


def test_a_tensor_is_not_taken_for_the_dropped_one_whose_id_it_has(real):
    for number in range(30):
        values = np.full(number % 3 + 1, number, (np.int64, np.float32)[number % 2])
        np.testing.assert_array_equal(od.ops.relu(real.tensor(values)).numpy(), values, strict=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: od.ops.relu(x),
        lambda x, y: od.ops.add(x, x, out=y),
        lambda x, y: od.ops.relu.plan(x, out=y).run(),
        lambda x, y: x.device.launch(add_number, x, y, 1),
        lambda x, y: x.device.default_stream.copy(y, x),
        lambda x, y: x + 1,
    ],
    ids=["call", "out", "plan", "launch", "copy", "syntax"],
)
def test_the_cache_holds_no_tensor(dev, call):
    x, y = dev.tensor([1, 2]), dev.tensor([0, 0])
    call(x, y)
    call(x, y)
    dev.synchronize()
    alive = [weakref.ref(x), weakref.ref(y)]
    del x, y
    assert ([each() is None for each in alive], dev.memory_stats().allocated) == ([True, True], 0)


def test_a_call_that_is_in_use_stays_while_others_are_evicted(real):
    x = real.tensor([1])

    def call_and_count():
        add_first(x, table=np.int64([5]))
        assert add_first.plan(x, table=np.int64([5])).tasks[0] is task

    (task,) = add_first.plan(x, table=np.int64([5])).tasks
    fill_the_cache(real, call_and_count)


def test_eviction_releases_a_binary_unless_a_plan_or_a_graph_holds_it():
    with od.open("numba_fast") as dev:
        x, stream = dev.tensor(np.float32([-1, 4])), dev.stream()
        od.ops.sqrt(x)
        plan = od.ops.relu.plan(x)
        with stream.capture() as graph:
            y = od.ops.exp(x, stream=stream)
        assert [references(dev, name) for name in ("sqrt", "relu", "exp")] == [[1], [1], [1]]
        fill_the_cache(dev)
        assert [references(dev, name) for name in ("sqrt", "relu", "exp")] == [[], [1], [0]]
        graph.run()
        got = [plan.run().numpy(), y.numpy(), od.ops.sqrt(x[1:]).numpy()]
        np.testing.assert_allclose(np.concatenate(got), [0, 4, np.exp(-1), np.exp(4), 2], rtol=1e-6)
        del plan, graph
        dev.clear_plan_cache()
        assert dev.binaries == []


def test_a_kernel_that_is_launched_all_the_time_keeps_its_one_reference(real):
    y = real.tensor([0])
    fill_the_cache(real, lambda: real.launch(kernels.fill, y, 7))
    assert (y.item(), references(real, "fill")) == (7, [1])


def test_a_dropped_kernel_takes_its_launches_and_its_binary_along():
    @od.kernel
    def short_lived(block: od.Block, y: od.Out) -> None:
        y[0] = 1

    with od.open("cpu_ref") as dev:
        for length in (1, 2):
            dev.launch(short_lived, dev.empty(length, np.int64))
        assert references(dev, "short_lived") == [1]
        del short_lived
        gc.collect()
        assert dev.binaries == []


def test_an_attribute_that_is_an_iterator_is_read_once(dev):
    x = dev.ones((2, 3))
    for axes in (iter([0]), (0,), range(1)):
        assert od.ops.reduce_sum(x, axes=axes).numpy().tolist() == [2, 2, 2]


def test_calls_that_differ_only_in_their_spelling_share_their_binaries():
    with od.open("numba_fast") as dev:
        x = dev.ones(4)
        for options in ({}, {"axis": -1}, {"axis": np.int64(-1)}, {"deterministic": False}):
            od.ops.softmax(x, **options)
        assert [held.references for held in dev.binaries] == [1]


def test_threads_that_are_first_to_submit_one_executable_keep_one_binder(monkeypatch):
    """The batches of a binder that was replaced would point at tiling data that is gone."""
    from opdock_numba_fast import batches

    both, binders, make = threading.Barrier(2), [], batches.binder

    def make_together(launches):
        binder, used = make(launches), []
        binders.append(used)
        both.wait(10)
        return lambda *arguments: used.append(1) or binder(*arguments)

    with od.open("numba_fast") as dev, ThreadPoolExecutor(2) as threads:
        plan = od.ops.reduce_sum.plan(dev.ones(2**20))  # its workspace keeps it from being bound now
        assert plan.workspace_size
        x = dev.ones(2**20)
        monkeypatch.setattr(batches, "binder", make_together)
        totals = list(threads.map(lambda _: plan.run(x).item(), range(2)))
    assert (totals, sorted(map(len, binders))) == ([2**20] * 2, [0, 2])
