"""Fallbacks for the nodes that compute on numbers."""

from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.ops.rules import checked_axis, widened
from opdock.opset.fallback.forms import Fallback, TrustedForms
from opdock.opset.nodes import Node


def _in_float64(function: np.ufunc) -> Fallback:
    return lambda node, x: function(widened(x)).astype(x.dtype)


def _cumulative_product(node: Node, x: Array, given_axis: Array) -> Any:
    axis = checked_axis(given_axis.item(), x.ndim)
    is_reversed = node.attrs.get("reverse", 0)
    factors = widened(np.flip(x, axis) if is_reversed else x)
    from_one = np.cumulative_prod(factors, axis=axis, dtype=factors.dtype, include_initial=True)
    products = np.delete(from_one, -1 if node.attrs.get("exclusive", 0) else 0, axis)
    return (np.flip(products, axis) if is_reversed else products).astype(x.dtype)


def _is_inf(node: Node, x: Array) -> Any:
    """Compute IsInf for the float8 dtypes, which no tensor holds."""
    wide = x.astype(np.float32)
    is_detected = np.where(
        wide > 0, node.attrs.get("detect_positive", 1), node.attrs.get("detect_negative", 1)
    )
    return np.isinf(wide) & (is_detected != 0)


FALLBACKS: dict[str, Fallback] = {
    "Acos": _in_float64(np.arccos),
    "Asin": _in_float64(np.arcsin),
    "Atan": _in_float64(np.arctan),
    "CumProd": _cumulative_product,
    "Det": TrustedForms(versions=(11, 22), dtypes=("float32", "float64")),
    "Equal": lambda node, a, b: a == b,
    "IsInf": _is_inf,
    "IsNaN": lambda node, x: np.isnan(x.astype(np.float32)),
}
