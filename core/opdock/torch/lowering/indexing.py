"""Rules for gathers and scatters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir.building import (
    apply,
    cast,
    indices_below,
    inverse_permutation,
    like,
    reshape,
    transposed,
)
from opdock.graph.ir.nodes import Value
from opdock.ops.rules import broadcast
from opdock.opset.lowering.shapes import expanded
from opdock.plugin import UnsupportedError
from opdock.torch.lowering.calls import Call, Operand, Rule, aten, operand, working_dtype
from opdock.torch.lowering.shapes import joined, sliced

NEGATIVE_INDEX_NOTE = (
    "torch's embedding, gather, scatter and index_select take no negative index, and one that was given "
    "to those is shown here as the size of its axis."
)
Indices = Sequence[Value | None]


def _refusing_negatives(indices: Value, extent: int) -> Value:
    """Move negative indices out of range. These operators refuse them, where ours count from the end."""
    return apply(
        ops.where, apply(ops.less, indices, like(indices, 0)), operand(extent, indices.dtype), indices
    )


def _embedding(call: Call, table: Value, indices: Value, *for_training: Any) -> Value:
    return apply(ops.gather, table, _refusing_negatives(indices, table.shape[0]))


def _index_select(call: Call, x: Value, dim: int, indices: Value) -> Value:
    return apply(
        ops.gather, x, _refusing_negatives(reshape(indices, [indices.spec.size]), x.shape[dim]), axis=dim
    )


def _gather(call: Call, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    return apply(ops.gather_elements, x, _refusing_negatives(indices, x.shape[dim]), axis=dim)


def _scatter(reduction: str) -> Rule:
    def rule(call: Call, x: Value, dim: int, indices: Value, source: Operand) -> Value:
        dtype = x.dtype if reduction == "none" else working_dtype(x.dtype)
        updates = operand(source, dtype)
        if updates.rank:  # torch uses only as much of the source as there are indices
            updates = apply(ops.slice, updates, starts=[0] * x.rank, stops=indices.shape)
        inputs = cast(x, dtype), _refusing_negatives(indices, x.shape[dim]), expanded(updates, indices.shape)
        return apply(ops.scatter_elements, *inputs, axis=dim, reduction=reduction)

    return rule


class _AdvancedIndex:
    """A list of index tensors, with None for each axis that is taken whole, as in `x[:, i, j]`."""

    def __init__(self, x: Value, indices: Indices) -> None:
        self.axes = [axis for axis, each in enumerate(indices) if each]
        given = [each for each in indices if each]
        if any(each.dtype not in (np.int32, np.int64) for each in given):
            raise UnsupportedError("it indexes by a mask")
        self.shape = broadcast(*(each.shape for each in given))
        self.indices = [reshape(each, (1,) * (len(self.shape) - each.rank) + each.shape) for each in given]
        self.to_front = [*self.axes, *(axis for axis in range(x.rank) if axis not in self.axes)]
        """The order of `x`'s axes in which `gather_nd` and `scatter_nd` take it."""
        self.are_adjacent = self.axes[-1] - self.axes[0] < len(self.axes)
        rank, count = len(self.shape) + x.rank - len(given), len(self.shape)
        leading = range(count, count + self.axes[0] if self.are_adjacent else count)
        self.to_result = [*leading, *range(count), *range(leading.stop, rank)]
        """torch's order for the axes of `gather_nd`'s result, in which adjacent indices keep their place."""

    @property
    def is_grid(self) -> bool:
        """Whether each index runs along an axis of its own, in order, as those of an interpolation do."""
        return (
            self.are_adjacent
            and len(self.shape) == len(self.indices)
            and all(
                size == 1
                for own, each in enumerate(self.indices)
                for axis, size in enumerate(each.shape)
                if axis != own
            )
        )

    def coordinates(self) -> Value:
        """Return the indices side by side along a new last axis."""
        spread = (expanded(cast(each, np.int64), self.shape) for each in self.indices)
        return apply(ops.concat, *(reshape(each, (*self.shape, 1)) for each in spread), axis=-1)


def _index(call: Call, x: Value, indices: Indices) -> Value:
    index = _AdvancedIndex(x, indices)
    if len(index.axes) == 1:
        return apply(ops.gather, x, index.indices[0], axis=index.axes[0])
    if index.is_grid:
        for axis, each in reversed([*zip(index.axes, index.indices, strict=True)]):
            x = apply(ops.gather, x, reshape(each, [each.spec.size]), axis=axis)
        return x
    return transposed(
        apply(ops.gather_nd, transposed(x, index.to_front), index.coordinates()), index.to_result
    )


def _index_put(call: Call, x: Value, indices: Indices, new: Value, accumulate: bool = False) -> Value:
    mask, *others = indices
    if mask and mask.dtype == np.bool_ and not (others or accumulate or new.rank):
        spread = reshape(mask, mask.shape + (1,) * (x.rank - mask.rank))
        return apply(ops.where, spread, cast(new, x.dtype), x)
    index, dtype = _AdvancedIndex(x, indices), working_dtype(x.dtype) if accumulate else x.dtype
    moved = transposed(cast(x, dtype), index.to_front)
    taken = (*index.shape, *moved.shape[len(index.axes) :])
    updates = expanded(cast(new, dtype), [taken[axis] for axis in index.to_result])
    updates = transposed(
        reshape(updates, updates.shape[updates.rank - len(taken) :]), inverse_permutation(index.to_result)
    )
    result = apply(
        ops.scatter_nd, moved, index.coordinates(), updates, reduction="add" if accumulate else "none"
    )
    return transposed(result, inverse_permutation(index.to_front))


def _slice_scatter(
    call: Call, x: Value, new: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    before = sliced(call, x, dim, 0, 0 if start is None else start)
    if step == 1:
        return joined(call, [before, new, sliced(call, x, dim, before.shape[dim] + new.shape[dim])], dim)
    places = sliced(call, indices_below(x.shape[dim]), 0, start, end, step)
    return _index_put(call, x, [*[None] * (dim % x.rank), places], new)


RULES: dict[Any, Rule] = {
    aten.embedding.default: _embedding,
    aten.gather.default: _gather,
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten.index_select.default: _index_select,
    aten.scatter.src: _scatter("none"),
    aten.scatter.value: _scatter("none"),
    aten.scatter_add.default: _scatter("add"),
    aten.slice_scatter.default: _slice_scatter,
}
