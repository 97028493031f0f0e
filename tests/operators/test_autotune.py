"""An implementation's choices, and `od.autotune`."""

import itertools
import time
import uuid
from types import SimpleNamespace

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

# Winners outlast a run of the tests in the cache folder, so each run has op types of its own.
names = (f"Tuned{uuid.uuid4().hex}" for _ in itertools.count())
ONE, TWO, THREE = ({"blocks": blocks} for blocks in (1, 2, 3))


@pytest.fixture(autouse=True)
def costs(monkeypatch):
    """Let a sample's seconds follow from the `block_dim` that was tiled last. Two blocks are fastest."""
    costs = SimpleNamespace(by_blocks={1: 3.0, 2: 1.0, 3: 2.0}, tiled=[], now=0.0)

    def clock():
        costs.now += costs.by_blocks.get(costs.tiled[-1] if costs.tiled else 0, 0.5)
        return costs.now

    monkeypatch.setattr(time, "perf_counter", clock)
    return costs


def doubling(costs, choices=(ONE, TWO, THREE), kernel=kernels.scale):
    @od.operator(next(names), shape=lambda x, tag: x)
    def double(x, *, tag=0):
        return 2 * x

    @double.implement({0: kernel, 1: kernels.positive_copy}, choices=choices)
    def tile(call):
        costs.tiled.append(call.choice["blocks"])
        args = (*call.inputs, *call.outputs, *([] if "key" in call.choice else [call.choice.get("by", 2.0)]))
        return [od.Tiling(key=call.choice.get("key", 0), block_dim=call.choice["blocks"], args=args)]

    return double


def blocks_used(dev, run):
    with dev.profile() as profile:
        run()
    return [record.block_dim for record in profile.records if record.kernel == "scale"]


def test_the_fastest_choice_serves_later_calls_and_models_but_not_earlier_plans(real, costs):
    op, x = doubling(costs), real.ones(6)
    text = '<ir_version: 8, opset_import: ["my": 1]> graph (float[N] x) => (float[N] y) { y = my.Op(x) }'
    model, plan = opdock.onnx.load(parser.parse_model(text), real, operators={"my.Op": op}), op.plan(x)

    def run_all():
        op(x).numpy()  # a model has its own stream, so only this wait puts its records after the call's
        model.run({"x": np.ones(7, "f4")}), model.run({"x": np.ones(9, "f4")}), plan.run()

    assert blocks_used(real, run_all) == [1, 1, 1, 1]
    report = od.autotune(op, x)
    assert (report.best, report.remembered) == (TWO, False)
    assert [(trial.choice, trial.timing.median) for trial in report.trials] == [
        (ONE, 3),
        (TWO, 1),
        (THREE, 2),
    ]
    assert (
        str(report).splitlines()[1]
        == "best     {'blocks': 2}  median 1 s, min 1 s, spread 0 ns, over 5 calls"
    )
    assert blocks_used(real, run_all) == [2, 2, 1, 1]
    assert (plan.choice, op.plan(x).choice, op(x).numpy().tolist()) == (ONE, TWO, [2] * 6)


@given(
    tuned=st.tuples(st.integers(1, 9), st.integers(1, 5)),
    other=st.tuples(st.integers(1, 9), st.integers(1, 5)),
)
def test_a_winner_serves_the_sizes_that_round_up_to_the_same_powers_of_two(costs, tuned, other):
    with od.open("cpu_ref") as dev:
        op = doubling(costs, [ONE, TWO])
        od.autotune(op, dev.ones(tuned), retune=True)
        is_alike = (np.ceil(np.log2(tuned)) == np.ceil(np.log2(other))).all()
        assert op.plan(dev.ones(other)).choice == (TWO if is_alike else ONE)


def test_a_winner_serves_no_other_dtype_attribute_mode_or_device(costs):
    op, dev = doubling(costs), od.open("cpu_ref", threads=2)
    x = dev.ones(4)
    od.autotune(op, x, tag=1)
    others = [
        op.plan(dev.ones(4, np.float64), tag=1),
        op.plan(dev.ones((1, 4)), tag=1),
        op.plan(x, tag=2),
        op.plan(x, tag=SimpleNamespace()),
        op.plan(x, tag=1, impl_mode="high_performance"),
        op.plan(x, tag=1, deterministic=True),
        op.plan(od.open("cpu_ref", threads=3).ones(4), tag=1),
        op.plan(od.open("numba_fast", threads=2).ones(4), tag=1),
    ]
    assert [plan.choice for plan in others] == [ONE] * len(others)
    assert op.plan(od.open("cpu_ref", threads=2).ones(4), tag=1).choice == TWO


def test_wrong_and_failing_choices_are_reported_and_never_picked(real, costs):
    wrong, failing, refused = TWO | {"by": 2.01}, TWO | {"key": 1}, {"blocks": 0}
    op, x = doubling(costs, [wrong, failing, refused, ONE]), real.full(4, -1.0)
    for is_second in (False, True):
        with pytest.warns(RuntimeWarning, match=r"rejected +\{'blocks': 2, 'by': 2.01\} +output 0 differs"):
            report = od.autotune(op, x)
        assert (report.best, report.remembered) == (ONE, is_second)
        assert [trial.timing is None for trial in report.trials] == [True, True, True, False]
        assert "positive_copy" in report.trials[1].failure
        assert "block_dim" in report.trials[2].failure
    assert op(x).numpy().tolist() == [-2] * 4
    real.synchronize()  # no failure is left over for the caller
    with pytest.warns(RuntimeWarning):
        assert od.autotune(op, x, rtol=0.1).best == wrong


def test_a_choice_that_writes_nothing_does_not_pass_on_the_last_ones_output(costs):
    @od.kernel
    def scale_in_one_block(block: od.Block, x: od.In, y: od.Out, factor: float) -> None:
        for i in range(y.size if block.count == 1 else 0):
            y[i] = x[i] * factor

    with od.open("numba_fast") as dev, pytest.warns(RuntimeWarning, match="it is nan"):
        assert od.autotune(doubling(costs, kernel=scale_in_one_block), dev.ones(4)).best == ONE


def test_if_every_choice_is_wrong_it_raises(real, costs):
    with pytest.raises(od.CheckError, match=r"(?s)every choice .* is rejected.*'by': 3.0.*'by': 4.0"):
        od.autotune(doubling(costs, [ONE | {"by": 3.0}, ONE | {"by": 4.0}]), real.ones(4))


def test_retune_measures_again(real, costs):
    op, x = doubling(costs), real.ones(4)
    first = od.autotune(op, x)
    costs.by_blocks[3] = 0.25
    assert od.autotune(op, x).trials == first.trials
    assert od.autotune(op, x, retune=True).best == op.plan(x).choice == THREE


def test_each_run_of_an_update_starts_from_a_copy_of_the_callers_tensors(real):
    @od.operator(next(names), shape=lambda log, length: [], updates=["log", "length"])
    def append(log, length):
        log[length[0]] = 7
        length += 1

    @od.kernel
    def append_kernel(block: od.Block, log: od.InOut, length: od.InOut, step: int) -> None:
        if length[0] >= log.size:
            block.fail("the log is full")
        log[length[0]] = 7
        length[0] += step

    @append.implement({0: append_kernel}, choices=[{"step": 0}, {"step": 1}])
    def tile(call):
        return [od.Tiling(block_dim=1, args=(*call.inputs, call.choice["step"]))]

    log, length = real.zeros(2), real.tensor([1])
    with pytest.warns(RuntimeWarning, match="the updated input length differs"):
        assert od.autotune(append, log, length=length).best == {"step": 1}
    assert (log.numpy().tolist(), length.item()) == ([0, 0], 1)


def test_check_operator_runs_every_choice(costs):
    with pytest.raises(od.CheckError, match=r"with the choice \{'blocks': 2, 'by': 3.0\}, output 0 differs"):
        testing.check_operator(doubling(costs, [ONE, TWO | {"by": 3.0}]), testing.arrays(3))
    with pytest.raises(od.ArgumentError, match=r"with the choice \{'blocks': 0\}, .*block_dim"):
        testing.check_operator(doubling(costs, [ONE, {"blocks": 0}]), testing.arrays(3))


def test_what_cannot_be_tuned_is_refused(costs):
    op, dev = doubling(costs), od.open()
    x, close = dev.ones(2), od.operator(next(names), shape=lambda x, rtol: x)(lambda x, *, rtol=0: x)
    for arguments, options, message in [
        ((np.add, x), {}, "op is <ufunc"),
        ((od.ops.relu, x), {}, "not served by an implementation with choices"),
        ((op, np.ones(2)), {}, "got no tensor"),
        ((op, dev.ones(0)), {}, "nothing to time"),
        ((op, x), {"tag": SimpleNamespace()}, "no winner can be remembered"),
        ((op, x), {"atol": "0"}, "atol is '0'"),
        ((op, x), {"config": od.LaunchConfig()}, "got a config"),
        ((close, x), {}, "a parameter named rtol"),
    ]:
        with pytest.raises(od.ArgumentError, match=message):
            od.autotune(*arguments, **options)
    for choices in (ONE, [4, 8], [{"kernel": kernels.scale}]):
        with pytest.raises(od.ArgumentError, match=r"choices is .*; give a list of dicts"):
            op.implement({0: kernels.scale}, choices=choices)


# Across processes. The first choice is wrong, so the winner does not depend on any timing.

SOURCE = """
import os
import opdock as od

BLOCKS, ZERO = int(os.environ.get("BLOCKS", 1)), int(os.environ.get("ZERO", 0))

@od.operator("TunedElsewhere", shape=lambda x: x)
def same(x):
    return x

@od.kernel
def wrong(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size):
        y[i] = 0

@od.kernel
def right(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size):
        y[i] = x[i] + ZERO * 0

@same.implement({0: wrong, 1: right}, dtypes=["float32"], choices=[{"key": 0}, {"key": 1}])
def tile(call):
    return [od.Tiling(key=call.choice["key"], block_dim=BLOCKS, args=(*call.inputs, *call.outputs))]
"""
TUNE = """
import opdock as od
op, x = od.find_operator("TunedElsewhere"), od.open().ones(4)
print(op(x).numpy()[0], od.autotune(op, x).remembered, op(x).numpy()[0])
"""
TUNED_ANEW, FOUND = "0.0 False 1.0\n", "1.0 True 1.0\n"


def test_other_processes_find_the_winner_until_something_changes(tmp_path):
    def run(**variables):
        return support.output_of(
            "-c", SOURCE + TUNE, OPDOCK_CACHE_DIR=tmp_path / "new" / "cache", **variables
        )

    assert [run(), run(), run(BLOCKS=2), run(BLOCKS=2, ZERO=1)] == [TUNED_ANEW, FOUND, TUNED_ANEW, TUNED_ANEW]
    (record,) = (tmp_path / "new/cache/autotune").iterdir()
    whole = record.read_bytes()
    for damaged in (whole[:-9], whole.replace(b'"winner": 1', b'"winner": 0')):
        record.write_bytes(damaged)
        assert run(BLOCKS=2, ZERO=1) == TUNED_ANEW
    assert run(BLOCKS=2, ZERO=1) == FOUND


def test_without_a_writable_cache_the_process_keeps_its_winner(costs, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path / "file"))
    op, x = doubling(costs), od.open("cpu_ref").ones(4)
    assert od.autotune(op, x).best == op.plan(x).choice == TWO
    assert "set OPDOCK_CACHE_DIR to a writable folder" in caplog.text


def test_a_package_has_every_choice_and_shares_winners_with_its_source(tmp_path):
    variables = {"OPDOCK_BACKEND": "numba_fast", "OPDOCK_CACHE_DIR": tmp_path / "cache"}
    variables["OPDOCK_OPP_PATH"] = build(tmp_path, SOURCE)
    without_numba = "import sys; sys.modules['numba'] = None\n"
    assert support.output_of("-c", without_numba + TUNE, **variables) == TUNED_ANEW
    assert support.output_of("-c", without_numba + TUNE, **variables) == FOUND
    del variables["OPDOCK_OPP_PATH"]
    assert support.output_of("-c", SOURCE + TUNE, **variables) == FOUND


@od.kernel
def set_some(block: od.Block, y: od.Out, count: int) -> None:
    for i in range(count):
        y[i] = -1


@pytest.mark.parametrize("dtype", [np.bool_, np.int32])
def test_a_choice_that_leaves_integers_unwritten_is_rejected(real, dtype):
    @od.operator(next(names), shape=lambda x: x)
    def all_set(x):
        return np.full(x.shape, -1).astype(x.dtype)

    @all_set.implement({0: set_some}, choices=[{"count": 1}, {"count": 40}])
    def tile(call):
        return [od.Tiling(block_dim=1, args=(*call.outputs, call.choice["count"]))]

    with pytest.warns(RuntimeWarning, match="rejected"):
        report = od.autotune(all_set, real.zeros(40, dtype))
    assert [bool(trial.failure) for trial in report.trials] == [True, False]
