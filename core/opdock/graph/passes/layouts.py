"""Keep images as NHWC between the operators that slide over them, so that kernels can vectorise on channels.

Each such operator gets a transpose before and after it. Transposes then sink through the operators that work
in any layout, and cancel, until few are left but the first and the last. They sink through reshapes too, so a
1-D convolution, a channel shuffle or the phases of a transposed convolution stay in that layout.
"""

import math
from collections.abc import Sequence
from typing import Any

from opdock import ops
from opdock.graph.ir.building import inverse_permutation, reshape, transposed
from opdock.graph.ir.fused import ELEMENTWISE
from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.ir.own_operators import view
from opdock.graph.passes.rewriting import Rule, Uses, altered, rewritten
from opdock.graph.passes.target import Target
from opdock.graph.sizes.dims import are_always_equal, hint_of
from opdock.operators.operator import Operator

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_SLIDING = ops.conv2d, ops.conv2d_int8, ops.max_pool2d, ops.avg_pool2d
_REDUCING = ops.reduce_mean, ops.reduce_sum, ops.reduce_max
_BY_AXES = ops.concat, ops.slice, ops.batch_norm, ops.pad, ops.resize, *_REDUCING

Perm = Sequence[int]


def assign_image_layouts(graph: Graph, target: Target) -> Graph:
    """Make images NHWC, if the backend prefers that or has a kernel for nothing else."""

    def has_kernel(value: Value, layout: str) -> bool:
        return target.has_kernel(value.op, value.inputs[0].dtype, {**value.attrs, "layout": layout})

    def slide(value: Value, uses: Uses) -> Value | None:
        as_nchw, as_nhwc = has_kernel(value, "NCHW"), has_kernel(value, "NHWC")
        is_better = target.prefers_channels_last if as_nchw == as_nhwc else as_nhwc
        return sinker.slide_in_nhwc(value) if is_better and value.attrs["layout"] == "NCHW" else None

    if not any(value.op in _SLIDING for value in graph.computed):
        return graph
    sinker = _Sinker()
    rules: dict[Operator, list[Rule]] = {op: [sinker.past_operator] for op in (*ELEMENTWISE, *_BY_AXES)}
    rules |= {view: [sinker.past_reshape], ops.transpose: [sinker.into_transpose]}
    return rewritten(graph, rules | {op: [slide] for op in _SLIDING})


def simplify_transposes(graph: Graph, target: Target) -> Graph:
    """Make one transpose of two in a row, and a view of one that moves only axes of size 1."""
    return rewritten(
        graph, {ops.transpose: [lambda value, _: _transposed_or_view(value.inputs[0], _perm_of(value))]}
    )


class _Sinker:
    """The rules that move a transpose behind the node that uses it. They remember the ones that they make."""

    def __init__(self) -> None:
        self._sinking: set[Value] = set()

    def slide_in_nhwc(self, value: Value) -> Value:
        """Return a convolution or a pool as one on NHWC images, with transposes around it."""
        names = value.op._definition.input_names
        inputs = [
            _transposed_or_view(x, TO_NHWC) if x and name in ("x", "residual") else x
            for name, x in zip(names, value.inputs, strict=True)
        ]
        return self._sinking_transpose(altered(value, *inputs, layout="NHWC"), TO_NCHW)

    def past_operator(self, value: Value, uses: Uses) -> Value | None:
        """Apply an operator before the transpose of its largest input, if that costs its others nothing."""
        images = value.inputs[:1] if value.op is ops.batch_norm else value.inputs
        rank = max(x.rank for x in images)
        if not (sinking := [x for x in images if self._is_sinking(x) and x.rank == rank]):
            return None
        perm = _perm_of(max(sinking, key=lambda x: math.prod(map(hint_of, x.shape))))
        aligned = [reshape(x, (1,) * (rank - x.rank) + x.shape) for x in images]
        if (attrs := _attributes_before(value, perm)) is None or not all(
            x.follows_from_sizes or _moves_nothing(x, inverse_permutation(perm)) for x in aligned
        ):
            return None
        inputs = (
            *(_transposed_or_view(x, inverse_permutation(perm)) for x in aligned),
            *value.inputs[len(images) :],
        )
        result = altered(value, *inputs, **attrs)
        if result.rank < rank:  # a reduction has dropped its axes
            kept = [axis for axis in perm if axis not in attrs["axes"]]
            perm = [*map(sorted(kept).index, kept)]
        return self._sinking_transpose(result, perm)

    def past_reshape(self, value: Value, uses: Uses) -> Value | None:
        """Reshape before the transpose, after a smaller one that brings together the axes which it joins."""
        (x,) = value.inputs
        if not self._is_sinking(x) or not (groups := _groups_of_axes(x.shape, value.shape)):
            return None
        source, perm = x.inputs[0], _perm_of(x)
        groups.sort(key=lambda group: min(perm[axis] for axis in group[0]))
        together = _with_unit_axes([perm[axis] for old, _ in groups for axis in old], source.rank)
        order = [axis for _, new in groups for axis in new]
        channels_last = inverse_permutation(_to_channels_first(value.rank))
        if order == [axis for axis in channels_last if axis in order]:
            order = [*channels_last]
        elif not _moves_nothing(source, together):
            return None
        order = _with_unit_axes(order, value.rank)
        reshaped = reshape(_transposed_or_view(source, together), [value.shape[axis] for axis in order])
        return self._sinking_transpose(reshaped, inverse_permutation(order))

    def into_transpose(self, value: Value, uses: Uses) -> Value | None:
        """Merge one of the model's own transposes with the one before it, and let both sink on."""
        (x,) = value.inputs
        return self._sinking_transpose(x, _perm_of(value)) if self._is_sinking(x) else None

    def _sinking_transpose(self, x: Value, perm: Perm) -> Value:
        if (result := transposed(x, perm)).op is ops.transpose:
            self._sinking.add(result)
        return result

    def _is_sinking(self, x: Value) -> bool:
        """Return whether a value is a transpose that this pass has made, or the model's own to NCHW."""
        is_transpose = x.op is ops.transpose and not x.follows_from_sizes
        return is_transpose and (x in self._sinking or _perm_of(x) == _to_channels_first(x.rank))


def _perm_of(transpose: Value) -> list[int]:
    return [axis % transpose.rank for axis in transpose.attrs["perm"]]


def _to_channels_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)] if rank > 1 else [*range(rank)]


def _with_unit_axes(axes: Perm, rank: int) -> list[int]:
    """Return an order of all axes, given that of those whose size is not 1."""
    return [*(axis for axis in range(rank) if axis not in axes), *axes]


def _moves_nothing(x: Value, perm: Perm) -> bool:
    """Return whether transposing a value gives, but for its shape, itself or what it is a transpose of."""
    if x.op is ops.transpose:
        x, perm = x.inputs[0], [*map(_perm_of(x).__getitem__, perm)]
    moved = [axis for axis in perm if x.shape[axis] != 1]
    return moved == sorted(moved)


def _transposed_or_view(x: Value, perm: Perm) -> Value:
    """Return a value transposed, as a view if that moves only axes of size 1."""
    if _moves_nothing(x, perm):
        return reshape(x.inputs[0] if x.op is ops.transpose else x, [x.shape[axis] for axis in perm])
    return transposed(x, perm)


def _groups_of_axes(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """Return the smallest runs of a reshape's old and new axes that hold the same elements.

    Axes of size 1 are left out. So from [2, 6, 1, 5] to [2, 3, 10], they are ([0], [0]) and ([1, 3], [1, 2]).
    """
    if 0 in old:
        return []
    old_axes, new_axes = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups: list[tuple[list[int], list[int]]] = []
    old_size = new_size = 1
    while old_axes or new_axes:
        if are_always_equal([old_size], [new_size]):
            groups.append(([], []))
            old_size = new_size = 1
        if old_axes and (not new_axes or hint_of(old_size) <= hint_of(new_size)):
            old_size *= old[old_axes[0]]
            groups[-1][0].append(old_axes.pop(0))
        else:
            new_size *= new[new_axes[0]]
            groups[-1][1].append(new_axes.pop(0))
    return groups if all(all(group) for group in groups) else []


def _attributes_before(value: Value, perm: Perm) -> dict[str, Any] | None:
    """Return the attributes that change if an operator comes before a transpose, or None if it cannot."""
    attrs = value.attrs
    if value.op in (ops.concat, ops.batch_norm):
        return {"axis": perm[attrs["axis"]]}
    if value.op is ops.slice:
        return {"axes": [perm[axis] for axis in attrs["axes"] or range(len(attrs["starts"]))]}
    if value.op in _REDUCING:
        return {"axes": [perm[axis] for axis in attrs["axes"]]} if attrs["axes"] else None
    if value.op in (ops.pad, ops.resize):
        by_axis = ("before", "after") if value.op is ops.pad else ("shape", "scales")
        return {
            name: attrs[name] and [attrs[name][axis] for axis in inverse_permutation(perm)]
            for name in by_axis
        }
    return {}
