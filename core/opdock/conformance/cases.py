"""Calls of each built-in operator, around the edges of vectors, tiles and blocks."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from opdock import ops
from opdock.kernels import DTYPES
from opdock.operators.definition import Array, spec_of
from opdock.operators.operator import Operator
from opdock.plugin import OpImplMode
from opdock.testing import arrays, shapes

Shape = tuple[int, ...]
SMALL = 1000
"""A limit on elements below this is for an interpreter, so images are kept tiny too."""


@dataclass(frozen=True)
class Case:
    inputs: Sequence[Array | None]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    ulps: float | None = None
    """The error of numba_fast's kernels, in units of the result plus `magnitude`. None is for exact moves."""
    magnitude: Array | float = 0.0
    prepack: str | None = None
    """The second input's name, if it is to be packed."""
    has_rough_kernel: bool = False

    def shown(self, op_type: str, mode: OpImplMode) -> str:
        inputs = (
            "None" if x is None else f"{spec_of(x)}" + (f" = {x.ravel().tolist()}" if x.size <= 4 else "")
            for x in self.inputs
        )
        attrs = (f"{name}={value}" for name, value in self.attrs.items())
        notes = [f"impl_mode={mode.text}"] * (mode not in (OpImplMode.DEFAULT, OpImplMode.HIGH_PRECISION))
        return f"{op_type}({', '.join([*inputs, *attrs, *notes])})" + (
            f", {self.prepack} prepacked" if self.prepack else ""
        )


class _Drawer:
    def __init__(self, draw: st.DrawFn, dtype: np.dtype[Any], most: int, mode: OpImplMode) -> None:
        self.draw, self.dtype, self.most, self.mode = draw, dtype, most, mode

    def one_of(self, *choices: Any) -> Any:
        return self.draw(st.sampled_from(choices))

    def shape(self, most: int | None = None, min_rank: int = 0, max_rank: int = 4) -> Shape:
        return self.draw(shapes(min_rank, max_rank, max_elements=max(most or self.most, 1)))

    def array(self, shape: Shape | None = None, special: bool = True) -> Array:
        return self.draw(arrays(self.shape() if shape is None else shape, self.dtype, special=special))

    def axis(self, rank: int) -> int:
        return self.draw(st.integers(-rank, rank - 1))

    def broadcast_part(self, shape: Shape) -> Shape:
        tail = shape[self.draw(st.integers(0, len(shape))) :] if self.draw(st.booleans()) else shape
        return tuple(self.one_of(size, size, 1) for size in tail)


class Family(NamedTuple):
    make: Callable[[Operator, _Drawer], Case]
    op: Operator
    kinds: str
    effort: int = 1

    def draw(self, dtype: np.dtype[Any], most: int, mode: OpImplMode) -> st.SearchStrategy[Case]:
        @st.composite
        def cases(draw: st.DrawFn) -> Case:
            with np.errstate(all="ignore"):
                return self.make(self.op, _Drawer(draw, dtype, most, mode))

        return cases()


def _wide(x: Array) -> Array:
    return np.asarray(np.abs(x.astype(np.float64)))


def _arithmetic(op: Operator, d: _Drawer) -> Case:
    shape = d.shape()
    return Case([d.array(d.broadcast_part(shape)) for _ in "ab"], ulps=0)


def _power(op: Operator, d: _Drawer) -> Case:
    shape, exponent = d.shape(d.most // 10), d.one_of(None, 2, 0.5, 3, -1, 0)
    exponents = d.array(d.broadcast_part(shape)) if exponent is None else np.array(exponent, d.dtype)
    return Case([d.array(d.broadcast_part(shape)), exponents], ulps=1)


def _unary(op: Operator, d: _Drawer) -> Case:
    x = d.array(special=d.mode != OpImplMode.HIGH_PERFORMANCE or op is not ops.gelu)
    # GELU's negative tail is a difference, so it is accurate only relative to x.
    return Case(
        [x],
        {},
        0 if op in (ops.relu, ops.sqrt) else 2,
        _wide(x) if op is ops.gelu else 0.0,
        has_rough_kernel=True,
    )


def _cast(op: Operator, d: _Drawer) -> Case:
    return Case([d.array()], {"dtype": d.one_of(*sorted(dtype.name for dtype in DTYPES))})


def _reduction(op: Operator, d: _Drawer) -> Case:
    x = d.array()
    attrs: dict[str, Any] = {
        "axes": d.draw(st.none() | hnp.valid_tuple_axes(x.ndim)),
        "keepdims": d.draw(st.booleans()),
    }
    return Case([x], attrs, 8, op.formula(_wide(x), **attrs))


def _softmax(op: Operator, d: _Drawer) -> Case:
    x = d.array()
    # Rounding x - max(x) costs up to half its size in units of the last place.
    spread = float(np.ptp(x[np.isfinite(x)])) if np.isfinite(x).any() else 0
    return Case([x], {"axis": d.axis(max(x.ndim, 1))}, 16 + spread / 2, has_rough_kernel=True)


def _layer_norm(op: Operator, d: _Drawer) -> Case:
    x = d.array(d.shape(min_rank=1), special=False)
    axis = d.axis(x.ndim)
    scale, bias = (d.array(x.shape[axis:], special=False) for _ in "sb")
    return Case(
        [x + d.one_of(0, 1000), scale, d.one_of(None, bias)], {"axis": axis}, 8, _wide(scale) + _wide(bias)
    )


def _transpose(op: Operator, d: _Drawer) -> Case:
    x = d.array(d.shape(max_rank=5))
    return Case([x], {"perm": d.draw(st.none() | st.permutations(range(-x.ndim, 0)))})


def _slice(op: Operator, d: _Drawer) -> Case:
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


def _concat(op: Operator, d: _Drawer) -> Case:
    others = d.shape(d.most // 10, max_rank=3)
    axis, extents = (
        d.draw(st.integers(0, len(others))),
        d.draw(st.lists(st.sampled_from([0, 1, 3, 17]), min_size=1, max_size=4)),
    )
    parts = [d.array((*others[:axis], extent, *others[axis:])) for extent in extents]
    return Case(parts, {"axis": axis - d.one_of(0, len(others) + 1)})


def _gather(op: Operator, d: _Drawer) -> Case:
    x = d.array(d.shape(d.most // 4, min_rank=1))
    axis = d.axis(x.ndim)
    reach = x.shape[axis] + 2 * (d.mode == OpImplMode.SUPPORT_OUT_OF_BOUND_INDEX)
    shape = d.draw(hnp.array_shapes(min_dims=0, max_dims=2, min_side=0)) if reach else (0,)
    indices = d.draw(
        hnp.arrays(d.one_of(np.int64, np.int32), shape, elements=st.integers(-reach, max(reach - 1, 0)))
    )
    return Case([x, indices], {"axis": axis})


def _product(op: Operator, d: _Drawer, a: Array, b: Array, bias: Shape, attrs: Mapping[str, Any]) -> Case:
    """Each of the terms is allowed a few roundings of its size."""
    shape = op.formula(a, b, **attrs).shape
    inputs = [
        a,
        b,
        *(d.array(each, special=False) if d.draw(st.booleans()) else None for each in (bias, shape)),
    ]
    magnitude = op.formula(*(None if x is None else _wide(x) for x in inputs), **attrs)
    activation = d.one_of("none", "relu", "gelu")
    return Case(
        inputs,
        {**attrs, "activation": activation},
        8,
        magnitude,
        d.one_of(None, op._definition.input_names[1]),
    )


def _matmul(op: Operator, d: _Drawer) -> Case:
    batch = d.one_of((), (), (2,), (3, 2), (0,))
    rows, depth, columns = d.shape(d.most * 8 // max(math.prod(batch), 1), 3, 3)
    a_shape, b_shape = (
        d.one_of(*[(*d.broadcast_part(batch), *matrix)] * 4, (depth,))
        for matrix in [(rows, depth), (depth, columns)]
    )
    return _product(op, d, d.array(a_shape), d.array(b_shape, special=False), b_shape[1:][-1:], {})


def _image(d: _Drawer, batch: int, channels: int, most_side: int) -> tuple[Array, Shape, dict[str, Any]]:
    """An image, a window that fits it, and how that slides."""

    def pair(low: int, high: int) -> Shape:
        return d.draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    window, dilations, pads, layout = (
        pair(1, 3),
        pair(1, 2),
        pair(0, 2) + pair(0, 2),
        d.one_of("NCHW", "NHWC"),
    )
    least = [max((window[i] - 1) * dilations[i] + 1 - pads[i] - pads[i + 2], 1) for i in (0, 1)]
    sides = [side + extra for side, extra in zip(least, pair(0, most_side), strict=True)]
    x = d.array((batch, channels, *sides) if layout == "NCHW" else (batch, *sides, channels))
    return x, window, {"strides": pair(1, 3), "pads": pads, "dilations": dilations, "layout": layout}


def _conv(op: Operator, d: _Drawer) -> Case:
    groups, (channels, filters) = d.one_of(1, 1, 1, 2, 3), d.shape(d.most // 20, 2, 2)
    x, window, attrs = _image(d, d.one_of(1, 1, 1, 2, 0), channels * groups, 1 if d.most < SMALL else 18)
    w = d.array((filters * groups, channels, *window), special=False)
    return _product(op, d, x, w, w.shape[:1], attrs | {"groups": groups})


def _pool(op: Operator, d: _Drawer) -> Case:
    batch, channels = d.shape(9 if d.most < SMALL else 200, 2, 2)
    x, window, attrs = _image(d, batch, channels, 3 if d.most < SMALL else 18)
    attrs |= {"window": window, "ceil_mode": d.draw(st.booleans())}
    if op is ops.max_pool2d:
        return Case([x], attrs)
    attrs |= {"count_pads": d.draw(st.booleans())}
    return Case([x], attrs, 4, op.formula(_wide(x), **attrs))


CASES = {
    family.op: family
    for family in [
        *(Family(_arithmetic, op, "fiu") for op in (ops.add, ops.sub, ops.mul, ops.div)),
        Family(_power, ops.pow, "f"),
        *(Family(_unary, op, "f") for op in (ops.sqrt, ops.exp, ops.erf, ops.gelu)),
        Family(_unary, ops.relu, "fiu"),
        Family(_cast, ops.cast, "fiub"),
        Family(_reduction, ops.reduce_sum, "fiu", effort=2),
        Family(_reduction, ops.reduce_mean, "f", effort=2),
        Family(_softmax, ops.softmax, "f", effort=2),
        Family(_layer_norm, ops.layer_norm, "f"),
        Family(_matmul, ops.matmul, "fiu", effort=2),
        Family(_conv, ops.conv2d, "f", effort=2),
        *(Family(_pool, op, "f") for op in (ops.max_pool2d, ops.avg_pool2d)),
        Family(_transpose, ops.transpose, "fiub", effort=2),
        Family(_slice, ops.slice, "fiub"),
        Family(_concat, ops.concat, "fiub"),
        Family(_gather, ops.gather, "fiub"),
    ]
}
