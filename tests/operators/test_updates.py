"""Operators that update an input in place."""

import itertools
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import parser

import opdock as od
import opdock.onnx
import support
from opdock import testing
from support import kernels
from support.packages import build

names = (f"Updating{number}" for number in itertools.count())
MEANS = "kernel", "kernel with Out", "formula", "host kernel"


@od.kernel
def write_rows(block: od.Block, cache: od.InOut, slots: od.In, rows: od.In, width: int) -> None:
    for i in block.range(rows.size):
        cache[slots[i // width] * width + i % width] = rows[i]


@od.kernel
def write_rows_to_out(block: od.Block, cache: od.Out, slots: od.In, rows: od.In, width: int) -> None:
    for i in block.range(rows.size):
        cache[slots[i // width] * width + i % width] = rows[i]


@od.kernel
def double_and_add(block: od.Block, x: od.In, total: od.InOut, y: od.Out) -> None:
    for i in block.range(x.size):
        y[i] = 2 * total[i]
        total[i] += x[i]


def tile_rows(call):
    return [od.Tiling(block_dim=2, args=(*call.inputs, call.inputs[0].shape[1]))]


def cache_writer(means="kernel", **options):
    """Return an operator whose only effect is its update."""

    @od.operator(next(names), shape=lambda cache, slots, rows: [], updates=["cache"], **options)
    def write_cache(cache, slots, rows):
        cache[slots] = rows

    if means == "host kernel":
        write_cache.implement_on_host(
            od.host_kernel(lambda task, cache, at, rows: cache.__setitem__(at, rows))
        )
    elif means != "formula":
        write_cache.implement({0: write_rows if means == "kernel" else write_rows_to_out})(tile_rows)
    return write_cache


def accumulator(means="kernel", **options):
    """Return an operator that adds to a total, and outputs twice the old one. Its first input is optional."""

    @od.operator(next(names), shape=lambda x, unused, total: x, updates=["total"], **options)
    def accumulate(x, unused=None, total=None):
        doubled = 2 * (x if total is None else total)
        if total is not None:
            total += x
        return doubled

    @od.kernel
    def from_scratch(block: od.Block, scratch: od.In, y: od.Out) -> None:
        for i in block.range(y.size):
            y[i] = scratch[i]

    def tile(call):
        (x, _, total), (y,) = call.inputs, call.outputs
        scratch = call.workspace(y.shape, y.dtype)
        return [
            od.Tiling(block_dim=2, args=(x, total, scratch)),
            od.Tiling(key=1, block_dim=1, args=(scratch, y)),
        ]

    if means == "kernel":
        accumulate.implement({0: double_and_add, 1: from_scratch})(tile)
    return accumulate


WRITERS = {means: cache_writer(means) for means in MEANS}
ACCUMULATORS = {means: accumulator(means) for means in ("kernel", "formula")}


def one_row(dev, slot=1, value=5.0):
    return dev.tensor([slot]), dev.full((1, 2), value)


@pytest.mark.parametrize("means", MEANS)
@given(data=st.data(), length=st.integers(0, 6), width=st.integers(0, 5))
def test_calls_plans_and_graphs_change_the_named_rows_alone(dev, means, data, length, width):
    op, wanted = WRITERS[means], data.draw(testing.arrays((length, width)))
    # The cache is a view, so a write outside it would show.
    whole = dev.tensor(np.pad(wanted, [(1, 1), (0, 0)]))
    cache, stream = whole[1:-1], dev.stream()
    for way in data.draw(st.lists(st.sampled_from(["call", "plan", "other plan", "graph"]), max_size=3)):
        slots = data.draw(st.permutations(range(length)))[: data.draw(st.integers(0, length))]
        rows = data.draw(testing.arrays((len(slots), width)))
        inputs = cache, dev.tensor(slots, np.int64), dev.tensor(rows)
        if way == "call":
            assert op(*inputs) is None
        elif way == "plan":
            assert op.plan(*inputs).run() is None
        elif way == "other plan":
            assert op.plan(dev.empty(cache.shape), *inputs[1:]).run(*inputs) is None
        else:
            with stream.capture() as graph:
                op(*inputs, stream=stream)
            np.testing.assert_array_equal(cache.numpy(), wanted)
            graph.run()
        for slot, row in zip(slots, rows, strict=True):
            wanted[slot] = row
        np.testing.assert_array_equal(whole.numpy(), np.pad(wanted, [(1, 1), (0, 0)]))


@pytest.mark.parametrize("means", ACCUMULATORS)
def test_each_run_goes_on_from_the_last_and_gives_its_outputs(dev, means):
    op, x, total = ACCUMULATORS[means], dev.tensor([1.0, 2.0]), dev.tensor([10.0, 20.0])
    assert [op(x, total=total).numpy().tolist() for _ in range(2)] == [[20, 40], [22, 44]]
    plan, out = op.plan(x, None, total), dev.empty(2, np.float64)
    assert [plan.run().numpy().tolist(), plan.run(out=out).numpy().tolist()] == [[24, 48], [26, 52]]
    dev.synchronize()
    with (stream := dev.stream()).capture() as graph:
        op(x, None, total, out=out, stream=stream)
    graph.run()
    graph.run()
    assert (out.numpy().tolist(), total.numpy().tolist()) == ([30, 60], [16, 32])


def test_an_optional_updated_input_may_be_absent(dev):
    op = ACCUMULATORS["formula"]
    assert op(dev.tensor([1.0])).numpy().tolist() == op.formula([1.0]).tolist() == [2]


def test_a_kernel_updates_without_a_copy(real):
    cache, row = real.zeros((2**16, 2)), one_row(real)
    before = real.memory_stats().reserved
    with real.profile() as profile:
        WRITERS["kernel"](cache, *row)
    assert [(record.kind, record.kernel) for record in profile.records] == [("launch", "write_rows")]
    assert real.memory_stats().reserved == before


def test_the_formula_returns_the_new_values_and_spares_its_arguments():
    x, total = np.array([1.0, 2.0]), np.array([10.0, 20.0])
    doubled, new_total = ACCUMULATORS["formula"].formula(x, total=total)
    assert (doubled.tolist(), new_total.tolist(), total.tolist()) == ([20, 40], [11, 22], [10, 20])

    @od.operator(next(names), shape=lambda a, b: None, updates=["b", "a"])
    def swap(a, b):
        a[...], b[...] = b.copy(), a.copy()

    assert [each.tolist() for each in swap.formula(1, 2)] == [2, 1]


def test_a_formula_cannot_write_an_undeclared_input(dev):
    op = od.operator(next(names), shape=lambda a, b: [], updates=["a"])(lambda a, b: b.fill(0))
    array, tensor = np.ones(2), dev.ones(2)
    with pytest.raises(ValueError, match=r"read-only.*updates="):
        op.formula(np.ones(2), array)
    op(dev.ones(2), tensor)
    with pytest.raises(od.Error, match=r"read-only.*updates="):
        dev.synchronize()
    assert array.tolist() == tensor.numpy().tolist() == [1, 1]


def test_a_tiling_cannot_write_an_undeclared_input(real):
    op = od.operator(next(names), shape=lambda cache, slots, rows: [], updates=["rows"])(
        lambda cache, slots, rows: None
    )
    op.implement({0: write_rows})(tile_rows)
    with pytest.raises(od.ArgumentError, match=r"write an input, cache;.*updates="):
        op(real.zeros((2, 2)), *one_row(real))


def test_a_formula_that_returns_its_update_is_told_to_assign_it():
    op = od.operator(next(names), shape=lambda a: [], updates=["a"])(lambda a: a + 1)
    with pytest.raises(od.ArgumentError, match=r"returned a value.*in place"):
        op.formula([1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"updates": "cache"}, r"is 'cache'; give a list.*: cache"),
        ({"updates": ["by"]}, r"is \['by'\]; give a list.*: cache"),
        ({"updates": ["cache"], "shape_kind": od.ShapeKind.BOUNDED}, "updates and the shape kind BOUNDED"),
    ],
)
def test_a_wrong_declaration_is_refused(options, message):
    with pytest.raises(od.ArgumentError, match=message):
        od.operator(next(names), shape=lambda cache, by: cache, **options)(lambda cache, *, by: cache)


@pytest.mark.parametrize("means", ["kernel", "formula"])
def test_read_only_and_overlapping_tensors_are_refused_on_every_road(dev, means):
    op, cache, (slots, rows) = WRITERS[means], dev.zeros((2, 2)), one_row(dev)
    plan = op.plan(cache, slots, rows)
    op(dev.zeros((2, 2)), slots, rows)  # so that the calls below are found in the plan cache
    for road in (op, op.plan, plan.run):
        with pytest.raises(od.ArgumentError, match="updates its input cache, which is a copy"):
            road(cache.T, slots, rows)
        with pytest.raises(od.ArgumentError, match="updates its input cache, which overlaps"):
            road(cache, slots, cache[1:])
    with pytest.raises(od.ArgumentError, match="as its outputs; give none"):
        op(cache, slots, rows, out=cache)
    assert not cache.numpy().any()


def test_out_may_be_another_input_but_not_the_updated_one(dev):
    op, x, total = accumulator("formula", in_place=True), dev.tensor([1.0]), dev.tensor([10.0])
    op(x, None, total, out=x)
    with pytest.raises(od.ArgumentError, match="overlaps"):
        op(x, None, total, out=total)
    assert (x.item(), total.item()) == (20, 11)


@pytest.mark.parametrize("means", MEANS)
@pytest.mark.parametrize("update_is_first", [True, False])
def test_the_checker_finds_a_race_with_a_reader(means, update_is_first):
    with od.open("cpu_ref") as dev:
        cache, row = dev.zeros((2, 2)), one_row(dev)
        steps = [lambda: WRITERS[means](cache, *row), lambda: od.ops.relu(cache, stream=dev.stream())]
        with pytest.raises(od.CheckError, match="race"):  # noqa: PT012
            for step in steps if update_is_first else steps[::-1]:
                step()
            dev.synchronize()


@pytest.mark.parametrize("means", MEANS)
def test_an_unfinished_update_is_a_hazard_until_an_event_orders_it(means):
    with od.open("numba_fast", fallback="allow") as dev:
        cache, row, first, second = dev.zeros((2, 2)), one_row(dev), dev.stream(), dev.stream()
        with support.blocked(dev, first):
            WRITERS[means](cache, *row, stream=first)
            with pytest.raises(od.CheckError, match="would race"):
                od.ops.relu(cache, stream=second)
            second.wait(first.record())
            seen = od.ops.relu(cache, stream=second)
        assert seen.numpy().tolist() == [[0, 0], [5, 5]]


@pytest.mark.parametrize("means", ["kernel", "kernel with Out"])
def test_the_checker_knows_which_rows_a_kernel_has_written(means):
    with od.open("cpu_ref") as dev:
        cache = dev.empty((2, 2))
        WRITERS[means](cache, *one_row(dev))
        assert cache[1].numpy().tolist() == [5, 5]
        with pytest.raises(od.CheckError, match="uninitialised"):
            cache[0].numpy()


def test_the_checker_still_finds_a_stale_accumulator_after_an_update_with_a_workspace():
    @od.kernel
    def add_to_out(block: od.Block, y: od.Out) -> None:
        y[0] += 1

    op = cache_writer("formula")
    op.implement({0: kernels.fill})(lambda call: [od.Tiling(block_dim=1, args=(call.workspace(1, "i8"), 0))])
    with od.open("cpu_ref") as dev:
        inputs, y = (dev.zeros((2, 2)), *one_row(dev)), dev.ones(1)
        with (stream := dev.stream()).capture() as graph:
            op(*inputs, stream=stream)
            dev.launch(add_to_out, y, stream=stream)
        graph.run()
        with pytest.raises(od.CheckError, match="add_to_out"):
            dev.synchronize()


def test_a_partial_update_does_not_mend_a_tensor_that_failed_work_has_left(real):
    cache = real.zeros((2, 2))
    real.launch(kernels.positive_copy, real.full(4, -1.0), cache)
    with pytest.raises(od.LaunchError):
        real.synchronize()
    with pytest.raises(od.Error, match="positive_copy"):  # noqa: PT012
        WRITERS["kernel with Out"](cache, *one_row(real))
        cache.numpy()


def test_a_blocking_host_kernel_may_update_until_it_sets_its_event(dev):
    op = cache_writer("formula")

    @op.implement_on_host
    @od.host_kernel(blocking=True)
    def later(task, cache, slots, rows):
        threading.Timer(0.01, lambda: (cache.fill(3), task.event.set())).start()

    cache = dev.zeros((2, 2))
    op(cache, *one_row(dev))
    assert cache.numpy().tolist() == [[3, 3], [3, 3]]


@pytest.mark.parametrize("means", ACCUMULATORS)
def test_a_dump_has_the_values_before_and_after(dev, means, tmp_path):
    with dev.dump(tmp_path) as files:
        ACCUMULATORS[means](dev.tensor([1.0]), None, dev.tensor([10.0]), config=od.LaunchConfig(dump=True))
    dumped = np.load(files[0])
    assert [dumped[key].item() for key in ("input_2", "output_0", "output_1")] == [10, 20, 11]


def test_check_operator_compares_the_updated_input():
    inputs = testing.arrays((4, 3)), np.array([2, 0]), testing.arrays((2, 3))
    report = testing.check_operator(
        WRITERS["kernel"], *inputs, backends=["cpu_ref", "numba_fast"], max_examples=5
    )
    assert report.reached == {"cpu_ref": [0], "numba_fast": [0]}
    vector = testing.arrays(3)
    testing.check_operator(accumulator(in_place=True), vector, None, vector, max_examples=5)

    idle = cache_writer("formula")
    idle.implement({0: write_rows})(lambda call: [])
    with pytest.raises(od.CheckError, match="the updated input cache differs from the formula"):
        testing.check_operator(idle, *inputs)


# Models


def load(graph, dev, op, **options):
    proto = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "my": 1]> graph {graph}')
    return opdock.onnx.load(proto, dev, operators={"my.Op": op}, **options)


@pytest.mark.parametrize("means", [*MEANS, "shapes from values"])
@pytest.mark.parametrize("length", [3, 2**17], ids=["copied in", "shared with the host"])
def test_a_model_spares_its_inputs_and_the_values_that_other_nodes_read(dev, means, length):
    op = WRITERS.get(means) or cache_writer(shape_kind=od.ShapeKind.INPUT_VALUES)
    graph = """(float[N, 2] x, int64[1] at, float[1, 2] rows)
    => (float[N, 2] a, float[N, 2] b, float[N, 2] c) {
        a = my.Op(x, at, rows)
        negated = Neg(x)
        b = my.Op(negated, at, rows)
        c = Add(negated, x)
    }"""
    with load(graph, dev, op) as model:
        for size, run in itertools.product([length, length + 2], [model.run, model.run_formulas]):
            x = np.ones((size, 2), np.float32)
            got = run({"x": x, "at": np.array([1]), "rows": np.float32([[7, 8]])})
            assert (x == 1).all()
            assert not got["c"].any()
            for name, wanted in (("a", x.copy()), ("b", -x)):
                wanted[1] = 7, 8
                np.testing.assert_array_equal(got[name], wanted)


@pytest.mark.parametrize("means", ACCUMULATORS)
def test_a_model_spares_its_weights(dev, means):
    graph = """(float[2] x) => (float[2] y, float[2] total, float[2] folded, float[2] same)
    <float[2] w = {10, 20}> {
        y, total = my.Op(x, , w)
        unused, folded = my.Op(w, , w)
        same = my.Op(x, , w)
    }"""
    with load(graph, dev, ACCUMULATORS[means]) as model:
        for _ in range(2):
            got = model.run({"x": [1, 2]})
            assert [each.tolist() for each in got.values()] == [[20, 40], [11, 22], [20, 40], [20, 40]]


def test_a_model_takes_up_a_later_kernel_and_profiles_its_copy():
    op, inputs = cache_writer("formula"), {"x": np.zeros((2, 2), "f4"), "at": [0], "rows": [[1, 2]]}
    graph = "(float[2, 2] x, int64[1] at, float[1, 2] rows) => (float[2, 2] y) { y = my.Op(x, at, rows) }"
    with od.open("numba_fast", fallback="allow") as dev, load(graph, dev, op) as model:
        model.run(inputs)
        op.implement({0: write_rows})(tile_rows)
        with dev.profile() as profile:
            assert model.run(inputs)["y"].tolist() == [[1, 2], [0, 0]]
        assert dev.fallbacks == {op.op_type: 1}
        assert [x.kernel for x in profile.records if x.node == "y"] == ["copy", "write_rows"]


def test_a_session_carries_an_updated_cache(dev):
    graph = """(float[2, 2] x, int64[1] at, float[1, 2] rows) => (float[2, 2] y, float[2, 2] z) {
        y = my.Op(x, at, rows)
        z = Add(y, x)
    }"""
    with load(graph, dev, WRITERS["kernel"]) as model, model.session(carry={"y": "x"}) as session:
        session.run({"x": np.zeros((2, 2), "f4"), "at": [0], "rows": [[1, 2]]})
        assert session.run({"at": [1], "rows": [[3, 4]]})["z"].tolist() == [[2, 4], [3, 4]]


def test_a_loop_updates_its_state_and_a_cleaned_output_comes_beside_it(dev):
    @od.operator(next(names), shape=lambda total: od.TensorSpec((1,), total.dtype), updates=["total"])
    def sum_and_double(total):
        old_sum = total.sum(keepdims=True)
        total *= 2
        return old_sum

    @od.kernel(atomic_clean={"old_sum": 0})
    def kernel(block: od.Block, total: od.InOut, old_sum: od.Out) -> None:
        for i in block.range(total.size):
            old_sum.atomic_add(0, total[i])
            total[i] *= 2

    sum_and_double.implement({0: kernel})(
        lambda call: [od.Tiling(block_dim=2, args=(*call.inputs, *call.outputs))]
    )
    graph = """(int64 n, float[2] x) => (float[2] y, float[N, 1] sums) {
        y, sums = Loop(n, , x) <body = step (int64 i, bool go, float[2] old)
        => (bool again, float[2] new, float[1] sum) {
            again = Identity(go)
            sum, new = my.Op(old)
        }>
    }"""
    x = np.float32([1, 2])
    with load(graph, dev, sum_and_double) as model:
        got = model.run({"n": 3, "x": x})
    assert (got["y"].tolist(), got["sums"].tolist(), x.tolist()) == ([8, 16], [[3], [6], [12]], [1, 2])


def test_a_kernel_store_serves_a_model_with_an_update(tmp_path):
    graph, inputs = "(float[N] x) => (float[N] y, float[N] z) { y, z = my.Op(x, , x) }", {"x": [1, 2]}
    with od.open("numba_fast") as dev, load(graph, dev, ACCUMULATORS["kernel"]) as model:
        model.run(inputs)
        model.save_kernels(tmp_path / "store")
    with od.open("numba_fast") as dev:
        model = load(graph, dev, ACCUMULATORS["kernel"], kernels=tmp_path / "store")
        assert model.run({"x": [1, 2, 3]})["z"].tolist() == [2, 4, 6]


PACKAGE = """
import opdock as od

@od.operator("PackagedUpdate", shape=lambda total, x: [], updates=["total"])
def accumulate(total, x):
    total += x

@od.kernel
def add_to(block: od.Block, total: od.InOut, x: od.In) -> None:
    for i in block.range(x.size):
        total[i] += x[i]

@accumulate.implement({0: add_to}, dtypes=["float32"])
def tile(call):
    return [od.Tiling(block_dim=2, args=call.inputs)]
"""


def test_a_package_serves_an_update(tmp_path, monkeypatch):
    package = build(tmp_path, PACKAGE)
    assert "(float32, float32) -> none" in support.command("inspect", package)
    monkeypatch.setenv("OPDOCK_OPP_PATH", str(package))
    with od.open("numba_fast", fallback="error") as dev:
        op, total = od.find_operator("PackagedUpdate"), dev.ones(3)
        op(total, dev.ones(3))
        assert total.numpy().tolist() == [2, 2, 2]
        with load("(float[1] x) => (float[1] y) { y = my.Op(x, x) }", dev, op) as model:
            assert model.run({"x": [4]})["y"].tolist() == [8]
