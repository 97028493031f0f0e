"""Calls of the operators that move elements."""

from typing import Any, get_args

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from opdock import ops
from opdock.conformance.cases.drawing import Case, Drawer, Family, Shape, sizes_of
from opdock.operators.definition import Array
from opdock.operators.operator import Operator
from opdock.ops.indexing import Reduction
from opdock.ops.resizing import Coordinates, Mode, Rounding
from opdock.plugin import OpImplMode, kind_of
from opdock.testing import shapes


def _transpose(op: Operator, d: Drawer) -> Case:
    x = d.array(d.shape(max_rank=5))
    return Case([x], {"perm": d.draw(st.none() | st.permutations(range(-x.ndim, 0)))})


def _slice(op: Operator, d: Drawer) -> Case:
    x = d.array()
    axes = d.draw(hnp.valid_tuple_axes(x.ndim))
    starts, stops = ([d.one_of(0, 1, -1, 2, -3, 17, 2**63 - 1, -(2**63)) for _ in axes] for _ in "ab")
    return Case(
        [x],
        {
            "starts": starts,
            "stops": stops,
            "steps": [d.one_of(1, 1, -1, 2, -3, 2**62) for _ in axes],
            "axes": axes,
        },
    )


def _concat(op: Operator, d: Drawer) -> Case:
    others = d.shape(d.most // 10, max_rank=3)
    axis, extents = (
        d.draw(st.integers(0, len(others))),
        d.draw(st.lists(st.sampled_from([0, 1, 3, 17]), min_size=1, max_size=4)),
    )
    parts = [d.array((*others[:axis], extent, *others[axis:])) for extent in extents]
    return Case(parts, {"axis": axis - d.one_of(0, len(others) + 1)})


def _split(op: Operator, d: Drawer) -> Case:
    x = d.array(d.shape(min_rank=1))
    axis = d.axis(x.ndim)
    cuts = sorted(d.draw(st.lists(st.integers(0, x.shape[axis]), max_size=3)))
    return Case([x], {"sizes": np.diff([0, *cuts, x.shape[axis]]).tolist(), "axis": axis})


def _expand(op: Operator, d: Drawer) -> Case:
    shape = d.shape()
    return Case([d.array(d.broadcast_part(shape))], {"shape": d.broadcast_part(shape)})


def _pad(op: Operator, d: Drawer) -> Case:
    x = d.array(d.shape(d.most // 20, max_rank=3))
    before, after = ([d.one_of(0, 0, 1, 3) for _ in x.shape] for _ in "ab")
    mode = d.one_of("constant", "constant", "edge", "reflect", "wrap") if x.size else "constant"
    return Case([x], {"before": before, "after": after, "mode": mode, "value": d.one_of(0, 1)})


def _resize(op: Operator, d: Drawer) -> Case:
    x = d.array(d.draw(shapes(1, 3, min_size=1, max_elements=d.most // 20)), special=False)
    scales = [d.one_of(1.0, 1.0, 2.0, 0.5, 1.7) for _ in x.shape]
    attrs = {
        "shape": [max(int(size * scale), 1) for size, scale in zip(x.shape, scales, strict=True)],
        "mode": d.one_of(*get_args(Mode)) if kind_of(d.dtype) == "f" else "nearest",
        "coordinates": d.one_of(*get_args(Coordinates)),
        "rounding": d.one_of(*get_args(Rounding)),
        "scales": d.one_of(None, scales),
    }
    return Case([x], attrs, None if attrs["mode"] == "nearest" else 16, float(sizes_of(x).max()))


def _gather(op: Operator, d: Drawer) -> Case:
    x = d.array(d.shape(d.most // 4, min_rank=1))
    axis = d.axis(x.ndim)
    reach = x.shape[axis] + 2 * (d.mode == OpImplMode.SUPPORT_OUT_OF_BOUND_INDEX)
    shape = d.draw(hnp.array_shapes(min_dims=0, max_dims=2, min_side=0)) if reach else (0,)
    indices = d.draw(
        hnp.arrays(d.one_of(np.int64, np.int32), shape, elements=st.integers(-reach, max(reach - 1, 0)))
    )
    return Case([x, indices], {"axis": axis})


def _indices(d: Drawer, shape: Shape, extents: Any) -> Array:
    random = np.random.default_rng(d.draw(st.integers(0, 2**16)))
    return random.integers(np.negative(extents), extents, shape, d.one_of(np.int64, np.int32))


def _indexed(op: Operator, d: Drawer, x: Array, indices: Array, taken: Shape, attrs: dict[str, Any]) -> Case:
    if "reduction" not in op._definition.attribute_names:
        return Case([x, indices], attrs)
    reduction = "none" if d.dtype == np.bool_ else d.one_of(*get_args(Reduction))
    return Case([x, indices, d.array(taken)], attrs | {"reduction": reduction})


def _elements(op: Operator, d: Drawer) -> Case:
    x = d.array(d.draw(shapes(1, min_size=1, max_elements=d.most // 4)))
    axis = d.axis(x.ndim)
    shape = [d.one_of(size, size, size - 1) for size in x.shape]
    shape[axis] = d.one_of(1, 2, 3)
    return _indexed(op, d, x, _indices(d, tuple(shape), x.shape[axis]), tuple(shape), {"axis": axis})


def _slices(op: Operator, d: Drawer) -> Case:
    x = d.array(d.draw(shapes(1, min_size=1, max_elements=d.most // 6)))
    attrs = {"batch_dims": d.draw(st.integers(0, x.ndim - 1))} if op is ops.gather_nd else {}
    first = attrs.get("batch_dims", 0)
    rows, count = (
        (*x.shape[:first], *d.one_of((), (3,), (2, 3), (0,))),
        d.draw(st.integers(1, x.ndim - first)),
    )
    indices = _indices(d, (*rows, count), x.shape[first : first + count])
    return _indexed(op, d, x, indices, (*rows, *x.shape[first + count :]), attrs)


FAMILIES = [
    Family(_transpose, ops.transpose, "fiub", effort=2),
    Family(_slice, ops.slice, "fiub"),
    Family(_concat, ops.concat, "fiub"),
    Family(_split, ops.split, "fiub"),
    Family(_expand, ops.expand, "fiub"),
    Family(_pad, ops.pad, "fiub"),
    Family(_resize, ops.resize, "fiub"),
    Family(_gather, ops.gather, "fiub"),
    *(Family(_elements, op, "fiub") for op in (ops.gather_elements, ops.scatter_elements)),
    *(Family(_slices, op, "fiub") for op in (ops.gather_nd, ops.scatter_nd)),
]
