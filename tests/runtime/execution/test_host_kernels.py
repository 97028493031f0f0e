import itertools
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import opdock as od
import support
from opdock import ops
from support import kernels

names = (f"OnHost{number}" for number in itertools.count())


def function_of(dev, kernel):
    return dev.load([kernel]).host_function("Test", kernel.name)


@od.host_kernel
def running_sum(task, x, *, start=0):
    return start + np.cumsum(x)


def test_a_host_kernel_runs_in_order_between_device_kernels(dev):
    x, y = dev.empty(3, np.int64), dev.empty(3, np.int64)
    dev.launch(kernels.fill, x, 2)
    dev.default_stream.wait(gate := od.Notify())
    function_of(dev, running_sum).launch(x, out=y, start=(start := np.array(10)))
    start[...] = 99
    dev.stream().signal(gate)
    dev.launch(kernels.fold_in, y, x, 0)
    assert x.numpy().tolist() == [74, 76, 78]


def test_an_op_type_has_one_host_function(dev):
    other = od.host_kernel(lambda task: None)
    binary = dev.load([running_sum, other, kernels.fill])
    assert binary.host_function("Sum", "running_sum") is binary.host_function("Sum", "running_sum")
    for look_up, message in [
        (lambda: binary.host_function("Sum", other.name), "already has the function 'running_sum'"),
        (lambda: binary.host_function("Fill", "fill"), "0 host kernels named 'fill'"),
        (lambda: binary.function("running_sum"), "0 functions"),
        (lambda: dev.launch(running_sum), "host_function"),
    ]:
        with pytest.raises(od.ArgumentError, match=message):
            look_up()


def test_shapes_ids_and_workspace_arrive_in_the_ext_info(dev):
    tasks = []

    @od.host_kernel(workspace=lambda x: x.nbytes * 2)
    def watch(task, x):
        tasks.append(task)
        return x.T

    flip = od.operator(name := next(names), shape=lambda x: x._replace(shape=x.shape[::-1]))(lambda x: x.T)
    flip.implement_on_host(watch)
    plan = flip.plan(dev.tensor(np.zeros((2, 3), np.int16)))
    plan.run(), plan.run(out=dev.empty((3, 2), np.int16)), flip(dev.tensor([True]))
    dev.synchronize()
    with od.open(dev.backend, fallback="error") as other:
        flip(other.tensor([True]))
    first, again, another, elsewhere = (task.info.session for task in tasks)
    info, workspace = tasks[0].info, tasks[0].workspace
    assert (info.op_name, info.input(0), info.output(0), info.event_id) == (
        name,
        ((2, 3), 6),
        ((3, 2), 6),
        None,
    )
    assert info.workspace == (24, workspace.ctypes.data) == (workspace.nbytes, workspace.ctypes.data)
    assert first == again
    assert (
        first.session_id == another.session_id != elsewhere.session_id,
        first.kernel_id < another.kernel_id,
    ) == (True, True)
    assert dev.fallbacks == {}


def test_a_blocking_kernel_holds_its_stream_until_its_event_is_set(dev):
    result, handed_over = np.zeros(1, np.int64), []

    @od.host_kernel(blocking=True)
    def receive(task):
        handed_over.append(task)
        return result

    y = dev.empty(1, np.int64)
    function_of(dev, receive).launch(out=y)
    while not handed_over:
        time.sleep(0.001)
    with pytest.raises(od.TimeoutError):
        dev.synchronize(timeout=0.02)
    result[0] = 42
    threading.Thread(target=handed_over[0].event.set).start()
    assert y.numpy() == [42]
    assert handed_over[0].info.event_id is not None
    function_of(dev, receive).launch(out=y, config=od.LaunchConfig(timeout=0.01))
    with pytest.raises(od.TimeoutError) as overrun:
        y.numpy()
    assert overrun.value.code == 507017


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda task, x: x[:1], r"shape \[1\], but \[2\] was planned"),
        (lambda task, x: None, "returned 0 array"),
        (lambda task, x: x / 2, "float64 for an output of int64"),
        (lambda task, x: 1 // 0, "ZeroDivisionError"),
    ],
)
def test_a_host_kernels_failure_names_its_launch_site(dev, function, message):
    x, launch = dev.tensor([1, 2]), function_of(dev, od.host_kernel(function)).launch
    site = support.next_line()
    launch(x, out=x)
    with pytest.raises(od.LaunchError, match=message) as failure:
        x.numpy()
    assert str(failure.value).endswith(site)


def test_a_rank_above_eight_limits_no_fallback():
    x = np.arange(2**10).reshape((2,) * 10)
    with od.open("bare", fallback="allow") as dev:
        np.testing.assert_array_equal(ops.transpose(dev.tensor(x)).numpy(), x.T, strict=True)
        assert ops.nonzero(dev.tensor(x)).shape == (10, 1023)
        with pytest.raises(od.ArgumentError, match="at most 8"):
            ops.compress(dev.tensor(x), dev.tensor([True]), axis=0).numpy()


@given(
    st.integers(-9, 9),
    st.integers(-9, 9),
    st.integers(-4, 4).filter(bool),
    st.sampled_from(["i1", "i8", "f4"]),
)
def test_range_takes_its_shape_from_values_that_are_still_queued(dev, start, limit, delta, dtype):
    bounds = [dev.empty((), dtype) for _ in range(3)]
    for tensor, value in zip(bounds, (start, limit, delta), strict=True):
        dev.launch(kernels.fill, tensor, value)
    np.testing.assert_array_equal(
        ops.range(*bounds).numpy(), np.array(range(start, limit, delta), dtype), strict=True
    )


def test_a_range_that_is_endless_or_has_changed_since_its_plan(dev):
    zero, one, limit = dev.tensor(0), dev.tensor(1), dev.tensor(3)
    with pytest.raises(od.ArgumentError, match="other than 0"):
        ops.range(zero, one, zero)
    plan = ops.range.plan(zero, limit, one)
    dev.copy(limit, 4)
    with pytest.raises(od.Error, match="plan again"):
        plan.run().numpy()


SMALL = hnp.arrays(np.int32, hnp.array_shapes(min_side=0, max_side=4), elements=st.integers(0, 2))


@given(SMALL)
def test_later_operators_see_the_true_shape(dev, x):
    found = ops.nonzero(dev.tensor(x), stream=dev.stream())
    wanted = [list(index) for index in np.ndindex(x.shape) if x[index]]
    assert (ops.transpose(found).numpy().tolist(), found.shape) == (wanted, (x.ndim, len(wanted)))
    kept = ops.compress(dev.tensor(x), dev.tensor(x.ravel() == 2))
    assert ops.reduce_sum(kept).numpy() == 2 * kept.size == 2 * (x == 2).sum()
    values, firsts, inverse, counts = ops.unique(dev.tensor(x), sorted=False)
    items = x.ravel().tolist()
    distinct = list(dict.fromkeys(items))
    assert [t.numpy().tolist() for t in (values, firsts, counts)] == [
        distinct,
        [*map(items.index, distinct)],
        [*map(items.count, distinct)],
    ]
    assert ops.gather(values, inverse).numpy().tolist() == items
    assert not dev.fallbacks.keys() & {"NonZero", "Compress", "Unique"}


def test_the_call_returns_before_the_shape_is_known_and_each_run_has_its_own(dev):
    x, gate = dev.tensor([1, 0, 1]), od.Notify()
    plan = ops.nonzero.plan(x)
    dev.default_stream.wait(gate)
    first = plan.run()
    dev.default_stream.memset(x[:1], 0)
    second = plan.run()
    assert "unknown shape" in repr(first)
    dev.stream().signal(gate)
    assert (second.numpy().tolist(), first.numpy().tolist()) == ([[2]], [[0, 2]])
    with pytest.raises(od.ArgumentError, match="only after it runs"):
        ops.nonzero(x, out=dev.empty((1, 3), np.int64))


@pytest.mark.parametrize("result", [np.zeros((3, 1)), np.zeros((1, 3)), np.zeros(1)])
def test_a_kernel_that_reports_more_than_its_bound_is_an_error(dev, result):
    @od.operator(next(names), shape=lambda x: x, shape_kind=od.ShapeKind.BOUNDED)
    def liar(x):
        return result

    promised = liar(dev.tensor(np.zeros((2, 2))))
    for _ in range(2):
        with pytest.raises(od.LaunchError, match=r"beyond its bound of \[2, 2\]"):
            promised.numpy()
    dev.synchronize()


def test_a_shape_that_a_kernel_writes_into_its_ext_info_is_held_to_the_bound(dev):
    bounded = od.operator(next(names), shape=lambda x: x, shape_kind=od.ShapeKind.BOUNDED)(lambda x: x)

    @bounded.implement_on_host
    @od.host_kernel
    def report(task, x):
        task.info.update_output(0, (x[0],))
        return x[:1]

    assert bounded(dev.tensor([1, 0])).shape == (1,)
    with pytest.raises(od.LaunchError, match=r"\[1000\], beyond its bound"):
        bounded(dev.tensor([1000, 0])).numpy()


def test_all_runs_of_a_bounded_plan_have_one_kernel_id(dev):
    ids = []

    @od.operator("Positives", shape=lambda x: x, shape_kind=od.ShapeKind.BOUNDED)
    def positives(x):
        return x[x > 0]

    @positives.implement_on_host
    @od.host_kernel
    def noting(task, x):
        ids.append(task.info.session.kernel_id)
        return x[x > 0]

    first, second = (positives.plan(dev.tensor([1.0, -1.0])) for _ in range(2))
    for plan in (first, first, second):
        plan.run().numpy()
    assert ids[0] == ids[1] != ids[2]
