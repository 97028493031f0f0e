"""Every kernel of numba_fast, under every tiling key that it has, runs clean under the checker."""

import numpy as np
import pytest

import opdock as od
from opdock import ops
from opdock_numba_fast import tuned
from opdock_numba_fast.tuned import gemm, reductions, softmax, strides
from support import assert_close

MODES = "default", "high_performance", "super_performance", "support_out_of_bound_index"
WINDOW = {"window": (2, 2), "strides": (2, 1), "pads": (1, 0, 1, 1)}


def calls(width):
    """Shapes stand for arrays of the dtype under test. They straddle vectors, tiles and blocks."""
    odd, wide = width + 3, 4 * width + 1
    for op in (ops.add, ops.sub, ops.mul, ops.div, ops.pow):
        yield from ((op, pair, {}) for pair in [((3, odd), (3, odd)), ((3, 1), (3, odd)), ((3, odd), (3, 1))])
    yield from ((op, [(5, odd)], {}) for op in (ops.sqrt, ops.exp, ops.erf, ops.gelu, ops.relu))
    yield from ((ops.cast, [(odd,)], {"dtype": dtype}) for dtype in ("f8", "i2", "u1", "?"))
    for op in (ops.reduce_sum, ops.reduce_mean):
        yield from (
            (op, [shape], {"axes": axes})
            for shape, axes in [((17, 5), [1]), ((7, odd), [0]), ((wide + 32,), None)]
        )
    yield from ((ops.softmax, [shape], {"axis": 1}) for shape in [(3, odd), (1, 4, wide)])
    yield ops.layer_norm, [(3, odd), (odd,), (odd,)], {}
    for op, attrs in [(ops.transpose, {"perm": (1, 0, 2)}), (ops.transpose, {"perm": (0, 2, 1)})]:
        yield op, [(2, 3, odd)], attrs
    yield from (
        (ops.slice, [(3, odd)], {"starts": (1, 1), "stops": (3, odd), "steps": (1, step)}) for step in (1, 2)
    )
    yield from ((ops.concat, [(odd, columns), (odd, 1)], {"axis": 1}) for columns in (1, 3))
    yield from ((ops.gather, [shape, np.array([2, -1, 0])], {}) for shape in [(3, odd), (3,)])
    yield ops.matmul, [(2, 13, 7), (7, wide), (wide,)], {"activation": "gelu"}
    for layout, shape in [("NCHW", (1, 3, 5, 4)), ("NCHW", (1, 3, 1, 1)), ("NHWC", (1, 5, 4, 3))]:
        yield ops.conv2d, [shape, (5, 3, 2, 2)], {"layout": layout, "pads": (1, 0, 0, 1)}
        yield from ((op, [shape], WINDOW | {"layout": layout}) for op in (ops.max_pool2d, ops.avg_pool2d))


def plans(dev, op, arrays, attrs):
    for mode in MODES:
        tensors = [dev.tensor(array) for array in arrays]
        yield mode, op.plan(*tensors, impl_mode=mode, **attrs)
        if name := {ops.matmul: "b", ops.conv2d: "w"}.get(op):
            tensors[1] = op.prepack(name, tensors[1], **attrs)
            yield mode, op.plan(*tensors, impl_mode=mode, **attrs)


@pytest.mark.parametrize("width", [4, 8, 16])
def test_every_tiling_key(width, monkeypatch):
    monkeypatch.setenv("OPDOCK_VECTOR_WIDTH", str(width))
    for module, name, value in [
        (strides, "ELEMENTS_PER_BLOCK", 16), (gemm, "MAX_ROWS", 12), (gemm, "MAX_DEPTH", 5),
        (reductions, "RUN", 2), (reductions, "STRIP", 16), (softmax, "COLUMN_RUN", 3),
    ]:  # fmt: skip
        monkeypatch.setattr(module, name, value)
    random, ran = np.random.default_rng(width), set()
    with od.open("checked_tuned", fallback="error") as dev:
        for dtype in ("f4", "f2", "f8", "i8", "i1"):
            for op, shapes, attrs in calls(width):
                arrays = [
                    s if isinstance(s, np.ndarray) else random.uniform(1, 3, s).astype(dtype) for s in shapes
                ]
                try:
                    planned = list(plans(dev, op, arrays, attrs))
                except (od.ArgumentError, od.UnsupportedError):  # the operator lacks this dtype
                    continue
                for mode, plan in {
                    plan._recipe.implementation: (mode, plan) for mode, plan in planned
                }.values():
                    wanted = op.formula(*arrays, impl_mode=mode, **attrs)
                    assert_close(plan.run().numpy(), wanted, 2e-3 if dtype == "f2" else 1e-4)
                ran |= {
                    (recipe.implementation, key)
                    for recipe in dev._context.plans.values()
                    for key in recipe.tiling_keys
                }
    unreached = [
        (each.op_type, each.impl_mode.text, kernel.name, int(key))
        for each in tuned.implementations(width)
        for key, kernel in each.kernels.items()
        if (each, key) not in ran
    ]
    assert not unreached, "\n".join(map(str, unreached))
