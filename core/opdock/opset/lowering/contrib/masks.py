"""Turn the masks of ONNX Runtime's attention nodes into numbers to add to the scores."""

from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, constant, indices_below, is_narrow, like, reshape, widen
from opdock.graph.ir.nodes import Value
from opdock.opset.lowering.contrib.operands import check_input
from opdock.opset.lowering.shapes import expanded
from opdock.opset.nodes import Node
from opdock.plugin import UnsupportedError

_DEFAULT_FILTER_VALUE = -10000.0


def additive_mask(node: Node, q: Value, keys: int, mask: Value | None, bias: Value | None) -> Value | None:
    """Return what a mask and a bias add to the scores of BHSD queries, or None if both are absent.

    A hidden key's score only gets `mask_filter_value` added, so a query with no other key still attends.
    The result has the dtype of the queries if that holds it exactly, and is float32 otherwise.
    """
    batch, heads, queries, _ = q.shape
    check_input("attention_bias", bias, *((b, h, queries, keys) for b in (batch, 1) for h in (heads, 1)))
    if not mask:
        return bias
    filter_value = node.attrs.get("mask_filter_value", _DEFAULT_FILTER_VALUE)
    needs_float32 = is_narrow(q) and (bias is not None or not _holds_exactly(q.dtype, filter_value))
    dtype = np.float32 if needs_float32 else q.dtype
    is_seen = _visible_keys(mask, batch, queries, keys)
    hiding = apply(ops.where, is_seen, constant(0, dtype), constant(filter_value, dtype))
    return apply(ops.add, hiding, widen(bias)) if bias else hiding


def _holds_exactly(dtype: np.dtype[Any], number: float) -> bool:
    with np.errstate(over="ignore"):
        return float(np.array(number).astype(dtype)) == number


def _visible_keys(mask: Value, batch: int, queries: int, keys: int) -> Value:
    """Return bools that broadcast to [batch, heads, queries, keys], and say which keys a query may see."""
    if mask.dtype.kind != "i":
        raise ValueError(f"its mask is {mask.spec}; give integers")
    if mask.rank == 4:
        raise UnsupportedError("a mask of rank 4")
    if mask.rank == 1:
        return reshape(_keys_within_bounds(mask, batch, keys), (batch, 1, 1, keys))
    check_input("mask", mask, (batch, keys), (batch, queries, keys), (batch, 1), (1, 1))
    by_query = reshape(mask, (mask.shape[0], 1, queries if mask.rank == 3 else 1, mask.shape[-1]))
    return expanded(apply(ops.greater, by_query, like(mask, 0)), [keys])


def _keys_within_bounds(bounds: Value, batch: int, keys: int) -> Value:
    """Read a mask that has the end of each row's keys, and perhaps after those the start of each row's.

    The longest form has running totals after the ends, which say nothing new.
    """
    check_input("mask", bounds, (batch,), (2 * batch,), (3 * batch + 2,))

    def column(first: int) -> Value:
        part = apply(ops.slice, bounds, starts=[first], stops=[first + batch])
        return reshape(cast(part, np.int64), (batch, 1))

    positions = indices_below(keys)
    is_before_end = apply(ops.less, positions, column(0))
    if bounds.shape[0] != 2 * batch:
        return is_before_end
    return apply(ops.bitwise_and, is_before_end, apply(ops.greater_equal, positions, column(batch)))
