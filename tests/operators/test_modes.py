"""Impl modes, the deterministic flag, and the forms of binary that they select."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from opdock import ops
from support import assert_close, graphs, kernels
from support.graphs import normal

OUT_OF_BOUND = "support_out_of_bound_index"


@pytest.fixture
def fast():
    with od.open("numba_fast", fallback="error") as device:
        yield device


def kernel_names(plan):
    return [function.name for task in plan.tasks for binary in task.binaries for function in binary.functions]


@pytest.mark.slow
def test_the_mode_of_a_call_overrides_that_of_its_device():
    with od.open("numba_fast", impl_mode="High-Performance, keep_fp16") as dev:
        x = dev.tensor(normal(100))
        assert dev.impl_mode == od.OpImplMode.HIGH_PERFORMANCE | od.OpImplMode.KEEP_FP16
        rough, precise = ops.gelu.plan(x), ops.gelu.plan(x, impl_mode="default")
        assert kernel_names(rough) + kernel_names(precise) == ["rough_gelu", "gelu"]
        errors = [
            np.abs(plan.run().numpy() - ops.gelu.formula(normal(100))).max() for plan in (rough, precise)
        ]
        assert errors[1] < 1e-6 < errors[0] < 1e-4
        assert kernel_names(ops.gelu.plan(dev.tensor([1.0]))) == ["gelu"]  # float64 has no faster kernel


@pytest.mark.parametrize(
    "options",
    [{"impl_mode": ""}, {"impl_mode": 2}, {"impl_mode": od.OpImplMode.RESERVED}, {"deterministic": "yes"}],
)
def test_bad_preferences_are_refused(fast, options):
    for refused in (lambda: od.open(**options), lambda: ops.relu(fast.tensor([1.0]), **options)):
        with pytest.raises(od.ArgumentError, match=next(iter(options))):
            refused()


def test_the_rough_functions_over_their_whole_range(fast):
    x = np.linspace(-110, 110, 400_001, dtype=np.float32)
    x[:3] = np.nan, np.inf, -np.inf
    exp, gelu = (op(fast.tensor(x), impl_mode="high_performance").numpy() for op in (ops.exp, ops.gelu))
    np.testing.assert_allclose(exp, np.where(x < -86, 0, ops.exp.formula(x)), rtol=5e-6)
    assert (np.abs(gelu[3:] - ops.gelu.formula(x[3:])) <= 1e-4 * np.maximum(x[3:], 1)).all()
    np.testing.assert_array_equal(gelu[:2], x[:2])


@pytest.fixture(params=["cpu_ref", "numba_fast", "bare", "checked_tuned"])
def lenient(request):
    """One device for all the examples, on which an index may be out of bounds."""
    with od.open(request.param, fallback="allow", impl_mode=f"high_performance,{OUT_OF_BOUND}") as dev:
        yield dev


@given(
    extent=st.integers(0, 4),
    columns=st.sampled_from([1, 3, 17]),
    dtype=st.sampled_from(["f4", "?"]),
    indices=st.lists(st.integers(-6, 6) | st.sampled_from([-(2**63), 2**63 - 1]), max_size=5),
)
def test_a_gather_out_of_bounds_gives_zeros_in_its_mode(lenient, extent, columns, dtype, indices):
    x = np.arange(1, 1 + 2 * extent * columns).reshape(2, extent, columns).astype(dtype)
    wanted = np.zeros((2, len(indices), columns), dtype)
    for place, index in enumerate(indices):
        if -extent <= index < extent:
            wanted[:, place] = x[:, index]
    got = ops.gather(lenient.tensor(x), lenient.tensor(indices, np.int64), axis=1).numpy()
    np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_model_takes_its_devices_mode(real):
    graph = graphs.model_from("(int64[2] i) => (float[] y) { y = Gather(w, i) }", w=np.float32([5, 6]))
    model = opdock.onnx.load(graph, od.open(real.backend, impl_mode=OUT_OF_BOUND))
    assert [run({"i": [1, 9]})["y"].tolist() for run in (model.run, model.run_formulas)] == [[6, 0]] * 2
    with pytest.raises(od.LaunchError, match="index 9"):
        opdock.onnx.load(graph, real).run({"i": [1, 9]})


def test_no_other_kernel_stands_in_for_a_mode_that_changes_the_result(dev):
    double = od.operator("DoubleOrClip", shape=lambda x: x)(lambda x: 2 * x)
    double.formula_in("keep_fp16")(lambda x: np.minimum(2 * x, 5))
    double.implement({0: kernels.scale})(
        lambda call: [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs, 2))]
    )
    x = dev.tensor([4.0])
    assert (double(x).numpy(), double(x, impl_mode="keep_fp16").numpy()) == (8, 5)
    assert "impl_mode is keep_fp16, but it takes high_precision" in double.explain(x, impl_mode="keep_fp16")


@pytest.mark.slow
def test_the_deterministic_flag_rules_out_float_atomics(monkeypatch):
    monkeypatch.setenv("OPDOCK_THREADS", "4")
    array = normal(2**19) * np.float32(10) ** (np.arange(2**19) // 2**16 % 4)
    with od.open("numba_fast", impl_mode="high_performance", deterministic=True) as dev:
        x = dev.tensor(array, np.float32)
        steady, loose = ops.reduce_sum.plan(x), ops.reduce_sum.plan(x, deterministic=False)
        assert [[task.needs_atomic_clean for task in plan.tasks] for plan in (steady, loose)] == [
            [False] * 2,
            [True],
        ]
        assert len({steady.run().numpy().tobytes() for _ in range(200)}) == 1
        for _ in range(3):
            assert_close(loose.run().numpy(), steady.run().numpy(), 1e-5)
        assert ops.reduce_sum.plan(dev.tensor(array.astype(np.int64))).tasks[0].needs_atomic_clean


def test_a_users_atomics_are_not_deterministic_unless_said_to_be(fast):
    total = od.operator("Total", shape=lambda x: od.TensorSpec((1,), x.dtype))(lambda x: x.sum(keepdims=True))

    def tile(call):
        return [od.Tiling(block_dim=2, args=(*call.inputs, *call.outputs, call.workspace(1, "i1")))]

    total.implement({0: kernels.add_up})(tile)
    x = fast.tensor([1, 2, 3])
    with pytest.raises(
        od.UnsupportedError, match=r"no kernel .*add_up.*deterministic is true, but it takes false"
    ):
        total(x, deterministic=True)
    total.implement({0: kernels.add_up}, deterministic=True)(tile)
    assert total(x, deterministic=True).numpy() == 6


@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        (ops.softmax, [(5, 19)], {}),
        (ops.layer_norm, [(3, 37), (37,)], {}),
        (ops.transpose, [(2, 5, 3, 7)], {"perm": (0, 2, 1, 3)}),
        (ops.max_pool2d, [(1, 6, 7, 3)], {"window": (2, 3), "layout": "NHWC"}),
    ],
    ids=str,
)
def test_super_performance_is_static_and_gives_the_same_bits(fast, op, shapes, attrs):
    tensors = [fast.tensor(normal(*shape)) for shape in shapes]
    general, static = (
        op.plan(*tensors, impl_mode=mode, **attrs) for mode in ("high_performance", "super_performance")
    )
    assert [
        (plan.tasks[0].is_dynamic, plan.tasks[0].binaries[0].is_static) for plan in (general, static)
    ] == [(True, False), (False, True)]
    others = [fast.tensor(normal(*shape)[::-1]) for shape in shapes]
    np.testing.assert_array_equal(static.run(*others).numpy(), general.run(*others).numpy())
    with pytest.raises(od.ArgumentError, match="is static"):
        static.tasks[0].binaries[0].kernel(0)


def test_each_shape_has_its_own_static_binary(fast):
    plans = [ops.softmax.plan(fast.tensor(normal(5, n)), impl_mode="super_performance") for n in (19, 20)]
    assert plans[0].tasks[0].binaries[0].image != plans[1].tasks[0].binaries[0].image
    assert_close(plans[1].run().numpy(), ops.softmax.formula(normal(5, 20)), 1e-5)


def test_one_dynamic_binary_serves_every_broadcast(fast):
    matrix, column = fast.tensor(normal(3, 5)), fast.tensor(normal(3, 1))
    plans = [ops.add.plan(*pair) for pair in [(matrix, matrix), (column, matrix), (matrix, column)]]
    assert [plan.tiling_keys for plan in plans] == [(0,), (1,), (2,)]
    ((_, binary, references),) = fast.binaries
    assert ([function.tiling_key for function in binary.functions], references) == ([0, 1, 2, 3, 4], 3)


def test_a_softmax_down_columns_is_sliced_into_body_and_tail(fast):
    x = normal(3, 9, 4 * fast.info.vector_width * 2 + 5)
    plan = ops.softmax.plan(fast.tensor(x), axis=1)
    assert (plan.tasks[0].is_sliced, plan.tasks[0].is_dynamic) == (True, False)
    assert kernel_names(plan) == ["softmax_columns_body", "softmax_columns_tail"]
    assert [held.key.prefix for held in fast.binaries] == ["_thread_"] * 2
    assert_close(plan.run().numpy(), ops.softmax.formula(x, axis=1), 1e-6)


def test_core_types(fast):
    x = fast.tensor(normal(4))
    plans = ops.relu.plan(x), ops.unique.plan(x), ops.concat.plan(x, x), ops.relu.plan(x[:0])
    assert [plan.core_type.name for plan in plans] == ["AI_CORE", "AI_CPU", "NO_CALC", "NO_CALC"]
    assert [[task.is_device_task for task in plan.tasks] for plan in plans] == [
        [True],
        [False],
        [True, True],
        [],
    ]


def test_super_performance_takes_the_next_fastest_and_high_precision_takes_no_rough_kernel(dev):
    double = od.operator("Double", shape=lambda x: x)(lambda x: 2 * x)

    def implement(factor, mode):
        double.implement({0: kernels.scale}, impl_mode=mode)(
            lambda call: [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs, factor))]
        )

    def results():
        return [
            double(dev.tensor([1.0]), impl_mode=mode).numpy()
            for mode in ("default", "high_precision", "keep_fp16|super_performance")
        ]

    implement(3, "high_performance")
    assert results() == [3, 2, 3]
    implement(4, "high_precision")
    assert results() == [4, 4, 3]


def test_a_static_kernel_with_nothing_to_fold_and_a_tail_that_is_cleaned(real):
    @od.kernel
    def nothing(block: od.Block, y: od.Out) -> None:
        pass

    @od.kernel(atomic_clean={"y": 1})
    def tail(block: od.Block, y: od.Out) -> None:
        y.atomic_add(0, 1)

    three = od.operator("Three", shape=lambda x: x)(lambda x: 0 * x + 3)
    for static in (False, True):
        three.implement({0: nothing, 1: tail})(
            lambda call, static=static: [
                od.Tiling(block_dim=1, tail_key=1, tail_block_dim=2, static=static, args=call.outputs)
            ]
        )
        plan = three.plan(real.tensor([0]))
        assert [plan.run().numpy(), plan.run().numpy()] == [3, 3]


@pytest.mark.parametrize("mode", ["default", "high_performance"])
@pytest.mark.parametrize("rows", [256, 2_000_000])
def test_a_softmax_down_columns_loses_no_small_weights(fast, mode, rows):
    x = np.full((rows, 2), -16.7, np.float32)
    x[0] = 0
    got = ops.softmax(fast.tensor(x), axis=0, impl_mode=mode).numpy()
    np.testing.assert_allclose(got, ops.softmax.formula(x, axis=0), rtol=4e-6 if mode == "default" else 1e-5)
