"""Rules for the operators that make, reshape or move tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, indices_below, reshape, transposed
from opdock.graph.ir.evaluation import evaluate
from opdock.graph.ir.nodes import Value
from opdock.ops.rules import with_extent
from opdock.opset.lowering.shapes import expanded, padded, parts_along, tiled
from opdock.plugin import UnsupportedError
from opdock.torch.lowering.calls import Call, Operand, Rule, aten, axis_of, operand

TO_THE_END = 2**62
"""torch gives at least this as the end of a slice that has none."""


def _same(call: Call, x: Value, **layout: Any) -> Value:
    """Return the input. Our values have no strides, and the caller casts to the node's dtype."""
    return x


def _full(call: Call, shape: Sequence[int], number: Operand, **layout: Any) -> Value:
    return expanded(operand(number, call.dtype), shape)


def _arange(call: Call, start: Any, end: Any, step: Any = 1, **layout: Any) -> Value:
    if call.dtype.kind in "iu":
        start, end, step = (
            int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, end, step)
        )
    is_whole = not any(isinstance(each, float) for each in (start, end, step))
    count = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    if not is_whole and call.dtype.kind in "iu":
        raise UnsupportedError("it counts integers between floats")
    dtype = np.dtype(np.int64 if is_whole else np.float64)
    numbers = cast(indices_below(count), dtype)
    numbers = numbers if step == 1 else apply(ops.mul, numbers, operand(step, dtype))
    return apply(ops.add, numbers, operand(start, dtype)) if start else numbers


def _squeeze(call: Call, x: Value, dims: Sequence[int]) -> Value:
    axes = {axis_of(x, dim) for dim in dims}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes or size != 1])


def _unsqueeze(call: Call, x: Value, dim: int) -> Value:
    axis = dim % (x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _expand(call: Call, x: Value, shape: Sequence[int], implicit: bool = False) -> Value:
    own = (1,) * (len(shape) - x.rank) + x.shape
    return expanded(x, [old if size < 0 else size for old, size in zip(own, shape, strict=True)])


def sliced(call: Call, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    """Lower slice, whose bounds may be absent."""
    start, end = 0 if start is None else start, TO_THE_END if end is None else end
    if type(end) is int and end >= TO_THE_END:
        end = x.shape[dim]
        if type(start) is int and not start and step == 1:
            return x
    return apply(ops.slice, x, starts=[start], stops=[end], steps=[step], axes=[dim])


def _select(call: Call, x: Value, dim: int, index: int) -> Value:
    start = index + x.shape[dim] if index < 0 else index
    return reshape(sliced(call, x, dim, start, start + 1), with_extent(x.shape, dim))


def joined(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    """Lower cat, which skips empty vectors whatever the rank of the others."""
    ranked = [x for x in parts if x.shape != (0,)] or parts[:1]
    kept = [cast(x, call.dtype) for x in [x for x in ranked if x.shape[dim % x.rank]] or ranked[:1]]
    return apply(ops.concat, *kept, axis=dim % kept[0].rank) if len(kept) > 1 else kept[0]


def _flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    if not (count := len(dims)) or not x.rank:
        return x
    return apply(
        ops.slice, x, starts=[-1] * count, stops=[-TO_THE_END] * count, steps=[-1] * count, axes=dims
    )


def _repeat(call: Call, x: Value, counts: Sequence[int]) -> Value:
    return tiled(reshape(x, (1,) * (len(counts) - x.rank) + x.shape), counts)


def _pad(call: Call, x: Value, counts: Sequence[int], value: float = 0) -> Value:
    """Lower constant_pad_nd, whose counts come in pairs from the last axis on."""
    pairs = [*itertools.islice(itertools.chain(counts, itertools.repeat(0)), 2 * x.rank)]
    (fill,) = evaluate([operand(value, x.dtype)])  # this fixes a symbolic one by a guard
    return padded(x, pairs[::2][::-1], pairs[1::2][::-1], value=fill.item())


RULES: dict[Any, Rule] = {
    **dict.fromkeys(
        (aten.alias.default, aten.clone.default, aten.lift_fresh_copy.default, aten._to_copy.default), _same
    ),
    aten.arange.start_step: _arange,
    aten.cat.default: joined,
    aten.constant_pad_nd.default: _pad,
    aten.copy.default: lambda call, x, source, non_blocking=False: expanded(source, x.shape),
    aten.empty.memory_format: lambda call, shape, **layout: _full(call, shape, 0),
    aten.empty_permuted.default: lambda call, shape, order, **layout: _full(call, shape, 0),
    aten.expand.default: _expand,
    aten.flip.default: _flip,
    aten.full.default: _full,
    aten.full_like.default: lambda call, x, number, **layout: _full(call, x.shape, number),
    aten.permute.default: lambda call, x, dims: transposed(x, [axis_of(x, dim) for dim in dims]),
    aten.repeat.default: _repeat,
    aten.scalar_tensor.default: lambda call, number, **layout: operand(number, call.dtype),
    aten.select.int: _select,
    aten.slice.Tensor: sliced,
    aten.split_with_sizes.default: lambda call, x, sizes, dim=0: parts_along(x, dim, sizes),
    aten.squeeze.dims: _squeeze,
    aten.unsqueeze.default: _unsqueeze,
    aten.view.default: lambda call, x, shape: reshape(x, shape),
}
