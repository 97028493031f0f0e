"""Calls of the operators that reduce, search or normalise along axes."""

from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from opdock import ops
from opdock.conformance.cases.drawing import Case, Drawer, Family, sizes_of
from opdock.operators.definition import Array
from opdock.operators.operator import Operator
from opdock.plugin import kind_of
from opdock.testing import shapes


def _reducing(d: Drawer, x: Array) -> dict[str, Any]:
    return {"axes": d.draw(st.none() | hnp.valid_tuple_axes(x.ndim)), "keepdims": d.draw(st.booleans())}


def _sum(op: Operator, d: Drawer) -> Case:
    attrs = _reducing(d, x := d.array())
    return Case([x], attrs, 8, op.formula(sizes_of(x), **attrs))


def _extreme(op: Operator, d: Drawer) -> Case:
    return Case([x := d.array()], _reducing(d, x))


def _product(op: Operator, d: Drawer) -> Case:
    """Few enough factors that none of the partial products overflows."""
    return Case([x := d.array(d.shape(100))], _reducing(d, x), x.size + 1)


def _flags(op: Operator, d: Drawer, x: Array) -> dict[str, Any]:
    flags = {name: d.draw(st.booleans()) for name in op._definition.attribute_names}
    return flags | {"axis": d.axis(max(x.ndim, 1))}


def _search(op: Operator, d: Drawer) -> Case:
    x = d.array(d.draw(shapes(1, min_size=1, max_elements=d.most)))
    x = np.rint(x) if kind_of(d.dtype) == "f" and d.draw(st.booleans()) else x
    attrs = _flags(op, d, x)
    if op is ops.top_k:
        attrs["k"] = d.draw(st.integers(0, x.shape[attrs["axis"]]))
    return Case([x], attrs)


def _cumsum(op: Operator, d: Drawer) -> Case:
    attrs = _flags(op, d, x := d.array())
    return Case([x], attrs, 1, op.formula(sizes_of(x), **attrs))


def _softmax(op: Operator, d: Drawer) -> Case:
    x = d.array()
    finite = x[np.isfinite(x)].astype(np.float64)
    # Rounding x - max(x) costs up to half its size in units of the last place.
    spread = float(np.ptp(finite)) if finite.size else 0
    return Case([x], {"axis": d.axis(max(x.ndim, 1))}, 16 + spread / 2, has_rough_kernel=True)


def _layer_norm(op: Operator, d: Drawer) -> Case:
    x = d.array(d.shape(min_rank=1), special=False)
    axis = d.axis(x.ndim)
    scale, bias = (d.array(x.shape[axis:], special=False) for _ in "sb")
    return Case(
        [x + d.one_of(0, 1000), scale, d.one_of(None, bias)],
        {"axis": axis},
        8,
        sizes_of(scale) + sizes_of(bias),
    )


def _rms_norm(op: Operator, d: Drawer) -> Case:
    x = d.array(d.shape(min_rank=1))
    axis = d.axis(x.ndim)
    return Case([x, d.array(x.shape[axis:], special=False)], {"axis": axis}, 8)


def _batch_norm(op: Operator, d: Drawer) -> Case:
    x = d.array(d.shape(min_rank=1))
    axis, dtype = d.axis(x.ndim), d.one_of(d.dtype, np.float32)
    scale, bias, mean, variance = (d.array((x.shape[axis],), special=False).astype(dtype) for _ in range(4))
    attrs = {"axis": axis, "activation": d.one_of("none", "relu")}
    return Case([x, scale, bias, mean, np.abs(variance)], attrs, 4, float(sizes_of(bias).max(initial=0)))


def _lrn(op: Operator, d: Drawer) -> Case:
    x = d.array()
    attrs = {"size": d.one_of(1, 2, 3, 5), "alpha": 0.5, "beta": d.one_of(0.75, 0.5), "bias": 2.0}
    return Case([x], attrs | {"axis": d.axis(max(x.ndim, 1))}, 4)


FAMILIES = [
    Family(_sum, ops.reduce_sum, "fiu", effort=2),
    Family(_sum, ops.reduce_mean, "f", effort=2),
    Family(_product, ops.reduce_prod, "fiu"),
    *(Family(_extreme, op, "fiub") for op in (ops.reduce_max, ops.reduce_min)),
    *(Family(_search, op, "fiu") for op in (ops.argmax, ops.argmin, ops.top_k)),
    Family(_cumsum, ops.cumsum, "fiu"),
    Family(_softmax, ops.softmax, "f", effort=2),
    Family(_layer_norm, ops.layer_norm, "f"),
    Family(_rms_norm, ops.rms_norm, "f"),
    Family(_batch_norm, ops.batch_norm, "f"),
    Family(_lrn, ops.lrn, "f"),
]
