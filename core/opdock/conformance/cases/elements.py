"""Calls of the elementwise operators."""

from typing import Any

import numpy as np

from opdock import ops
from opdock.conformance.cases.drawing import Case, Drawer, Family, sizes_of
from opdock.operators.operator import Operator
from opdock.plugin import DTYPES, OpImplMode, kind_of
from opdock.testing import arrays


def _arithmetic(op: Operator, d: Drawer) -> Case:
    shape = d.shape()
    return Case([d.array(d.broadcast_part(shape)) for _ in "ab"], ulps=0)


def _comparison(op: Operator, d: Drawer) -> Case:
    """Whole numbers, so that some are equal."""
    shape = d.shape()
    pair = [d.array(d.broadcast_part(shape)) for _ in "ab"]
    return Case([np.asarray(np.rint(x)) if kind_of(d.dtype) == "f" else x for x in pair])


def _power(op: Operator, d: Drawer) -> Case:
    shape, exponent = d.shape(d.most // 10), d.one_of(None, 2, 0.5, 3, -1, 0)
    exponents = d.array(d.broadcast_part(shape)) if exponent is None else np.array(exponent).astype(d.dtype)
    return Case([d.array(d.broadcast_part(shape)), exponents], ulps=1)


def _exact(op: Operator, d: Drawer) -> Case:
    return Case([d.array()], ulps=0)


def _function(op: Operator, d: Drawer) -> Case:
    return Case([d.array()], ulps=2, has_rough_kernel=op is ops.exp)


def _coefficients(op: Operator, d: Drawer) -> dict[str, float]:
    return {name: d.one_of(1.0, 0.25, 1.75, -0.5) for name in op._definition.attribute_names}


def _activation(op: Operator, d: Drawer) -> Case:
    return Case([d.array()], _coefficients(op, d), 0 if op in (ops.clip, ops.leaky_relu) else 4)


def _gate(op: Operator, d: Drawer) -> Case:
    """The negative tail is a difference, or has a rounded exponent, so it is accurate only relative to x."""
    x = d.array(special=d.mode != OpImplMode.HIGH_PERFORMANCE)
    return Case([x], _coefficients(op, d), 2, sizes_of(x), has_rough_kernel=op is ops.gelu)


def _where(op: Operator, d: Drawer) -> Case:
    shape = d.shape()
    condition = d.draw(arrays(d.broadcast_part(shape), np.bool_))
    return Case([condition, *(d.array(d.broadcast_part(shape)) for _ in "ab")])


def _cast(op: Operator, d: Drawer) -> Case:
    return Case([d.array()], {"dtype": d.one_of(*DTYPES)})


def _families(make: Any, kinds: str, names: str) -> list[Family]:
    return [Family(make, getattr(ops, name), kinds) for name in names.split()]


FAMILIES = [
    *_families(_arithmetic, "fiu", "add sub mul div mod fmod maximum minimum"),
    *_families(_arithmetic, "iub", "bitwise_and bitwise_or bitwise_xor"),
    *_families(_arithmetic, "iu", "shift_left shift_right"),
    Family(_power, ops.pow, "fiu"),
    Family(_comparison, ops.equal, "fiub"),
    *_families(_comparison, "fiu", "less less_equal greater greater_equal"),
    *_families(_exact, "fiu", "relu neg abs sign"),
    *_families(_exact, "f", "sqrt reciprocal floor ceil round isnan isinf"),
    Family(_exact, ops.bitwise_not, "iub"),
    *_families(_function, "f", "exp expm1 log log1p sin cos tanh erf softplus"),
    *_families(_activation, "f", "clip leaky_relu elu sigmoid hard_sigmoid"),
    *_families(_gate, "f", "gelu gelu_tanh swish hard_swish"),
    Family(_where, ops.where, "fiub"),
    Family(_cast, ops.cast, "fiub"),
]
