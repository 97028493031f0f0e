"""Every kernel of the library and numba_fast, under each of its tiling keys, runs clean under the checker."""

import itertools
from collections import defaultdict

import numpy as np
import pytest

import opdock as od
from opdock import ops
from opdock.operators.operator import converted
from opdock.operators.planner import Planner
from opdock.operators.registry import registry_of
from opdock.plugin import dtype_of
from opdock_numba_fast import tuned
from support import assert_close
from support.backends import shrink_constants
from support.operator_calls import arrays_for, calls

DTYPES = (
    "float32",
    "bfloat16",
    "float64",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint64",
    "uint32",
    "uint16",
    "uint8",
    "bool",
)
PACKED_INPUTS = {
    **dict.fromkeys((ops.matmul, ops.matmul_int8), ("b",)),
    **dict.fromkeys((ops.conv2d, ops.conv2d_int8), ("w",)),
    **dict.fromkeys((ops.lstm, ops.gru), ("r",)),
    ops.matmul_nbits: ("b", "scales", "zero_points"),
}


def identity(implementation):
    """The product with a few bits has the same kernels and tiling for each choice of its three formats."""
    is_shared = implementation.op_type == ops.matmul_nbits.op_type
    return (implementation.op_type, *implementation.attrs.values()) if is_shared else implementation


def plans(dev, op, arrays, attrs, modes):
    tensors = [array if array is None else dev.tensor(array) for array in arrays]
    variants = [tensors]
    for at, name in enumerate(PACKED_INPUTS.get(op, ()), 1):
        _, all_attrs = op._definition.bind(tensors, attrs)
        # Unlike `prepack`, this also reaches the formats that only a model's weights get.
        for format in registry_of(dev).preferred_formats(op._definition, name, tensors[0].dtype, all_attrs):
            if not format.holds_bfloat16 or tensors[at].dtype == np.float32:
                variants.append(
                    [*tensors[:at], converted(Planner(dev), tensors[at], format), *tensors[at + 1 :]]
                )
    for mode, inputs in itertools.product(modes, variants):
        yield mode, op.plan(*inputs, impl_mode=mode, **attrs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "profile"),
    [
        *(("checked_tuned", f"vector_width={width}") for width in (4, 8, 16)),
        *(("checked_library", profile) for profile in ("vector_width=4", "ascend_vector", "gpu")),
    ],
)
def test_every_tiling_key(backend, profile, monkeypatch):
    monkeypatch.setenv("OPDOCK_DEVICE_PROFILE", profile)
    shrink_constants(monkeypatch)
    with od.open(backend) as dev:
        width, is_tuned = dev.info.vector_width, backend == "checked_tuned"
        implementations = tuned.implementations(width) if is_tuned else registry_of(dev).implementations
    random, ran = np.random.default_rng(width), set()
    modes = defaultdict(dict)  # any other mode would plan the default's kernels again
    for each in implementations:
        modes[each.op_type][each.impl_mode] = None
    with od.open(backend, fallback="error") as dev:
        for dtype in map(dtype_of, DTYPES):
            for op, shapes, attrs in calls(width):
                arrays = arrays_for(shapes, dtype, random)
                for at, array in enumerate(arrays[1 : 1 + len(PACKED_INPUTS.get(op, ()))], 1):
                    if array.dtype == np.float32:
                        arrays[at] = array.astype(dtype_of("bfloat16")).astype(np.float32)
                try:
                    op.formula(*arrays, **attrs)
                except od.ArgumentError:  # the operator lacks this dtype
                    continue
                for mode, plan in plans(dev, op, arrays, attrs, modes[op.op_type]):
                    if (
                        keys := {(identity(plan._prepared.implementation), key) for key in plan.tiling_keys}
                    ) - ran:
                        ran |= keys
                        results = op.formula(*arrays, impl_mode=mode, **attrs), plan.run()
                        for wanted, got in zip(
                            *(x if isinstance(x, tuple) else [x] for x in results), strict=True
                        ):
                            wide = [x.astype(np.float64) for x in (got.numpy(), wanted)]
                            assert_close(*wide, 2**-7 if wanted.itemsize == 2 else 1e-4)
                if op in PACKED_INPUTS:
                    ran |= {
                        (prepared.implementation, key)
                        for prepared in dev._context.calls.entries.values()
                        if prepared.call.definition.op_type == "TransData"
                        for key in prepared.tiling_keys
                    }
    unreached = [
        (each.op_type, each.impl_mode.text, kernel.name, int(key))
        for each in implementations
        for key, kernel in each.kernels.items()
        # All operators that copy share the kernels for thin transposes, which some of them never need.
        if each.op_type == "Transpose" or not kernel.name.endswith("interleave")
        # Whole tensors of 8-byte elements are always copied by vectors.
        if (identity(each), key) not in ran and (kernel.name, each.dtypes) != ("copy_scalars", ("uint64",))
    ]
    assert not unreached, "\n".join(map(str, unreached))
