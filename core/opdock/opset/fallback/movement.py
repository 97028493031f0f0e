"""Fallbacks for the nodes that move elements, above all strings and the dtypes that no tensor holds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir.building import constant
from opdock.graph.ir.evaluation import evaluate
from opdock.graph.ir.nodes import Value
from opdock.operators.definition import Array, spec_of
from opdock.ops.rules import checked_axis, widened
from opdock.opset.fallback.forms import Fallback
from opdock.opset.lowering import shapes
from opdock.opset.nodes import Node
from opdock.plugin import kind_of

_COMBINATIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "mean": np.add}


def _zero(dtype: np.dtype[Any]) -> Array:
    return np.full((), "" if dtype.kind == "O" else 0, dtype)


def _move_by_lowering_rule(node: Node, *inputs: Array | None) -> tuple[Array, ...]:
    """Move elements of any dtype, by running the node's lowering rule on their indices.

    The inputs that hold elements are joined in one flat pool, and the rule gets integer indices into that
    in their place. Index 0 holds the dtype's zero, which is what the rules fill with.
    """
    schema = node.standard_schema
    pool: list[Array] = []
    stand_ins = list(inputs)
    for index, array in enumerate(inputs):
        kind = schema.input_kinds[min(index, len(schema.input_kinds) - 1)]
        if array is not None and kind == schema.output_kinds[0]:
            pool = pool or [_zero(array.dtype).reshape(1)]
            if array.dtype != pool[0].dtype:
                raise ValueError(f"its inputs are {pool[0].dtype} and {array.dtype}; cast them to one dtype")
            stand_ins[index] = (sum(map(len, pool)) + np.arange(array.size)).reshape(array.shape)
            pool.append(array.ravel())
    elements = np.concatenate(pool)
    return tuple(_taken(elements, positions) for positions in _evaluated(node, stand_ins))


def _evaluated(node: Node, inputs: Sequence[Array | None]) -> list[Array]:
    """Compute a node's lowering rule on the host."""
    lowered: Any = shapes.RULES[node.op_type](node, *(None if x is None else constant(x) for x in inputs))
    return evaluate([lowered] if isinstance(lowered, Value) else lowered)


def _taken(elements: Array, positions: Array) -> Array:
    """Return the elements at these positions, as an array even at rank 0."""
    return elements[positions.ravel()].reshape(positions.shape)


def _positions(x: Array) -> Array:
    """Return the flat index of each element, in the shape of `x`."""
    return np.arange(x.size).reshape(x.shape)


def _compress(node: Node, x: Array, condition: Array) -> Array:
    kept: Any = ops.compress.formula(_positions(x), condition, **node.attrs)
    return _taken(x.ravel(), kept)


def _unique(node: Node, x: Array) -> tuple[Array, ...]:
    """Find the distinct strings or slices from their ranks, which sort as they do."""
    distinct, ranks = np.unique(x.ravel(), return_inverse=True)
    found, *others = ops.unique.formula(ranks.reshape(x.shape), **node.attrs)
    return _taken(distinct, found), *others


def _places_of_elements(node: Node, x: Array, indices: Array) -> Any:
    return ops.gather_elements.formula(_positions(x), indices, axis=node.attrs.get("axis", 0))


def _places_of_slices(node: Node, x: Array, indices: Array) -> Any:
    if indices.shape[-1:] == (0,):  # an index with no coordinates addresses all of x
        return np.broadcast_to(_positions(x), indices.shape[:-1] + x.shape)
    return ops.gather_nd.formula(_positions(x), indices)


def _scatter(find_places: Callable[[Node, Array, Array], Array]) -> Fallback:
    """Make a scatter's formula. `find_places` gives the flat position that each update goes to."""

    def formula(node: Node, x: Array, indices: Array, updates: Array) -> Array:
        places, reduction = find_places(node, x, indices), node.attrs.get("reduction") or "none"
        if (updates.shape, updates.dtype) != (places.shape, x.dtype):
            raise ValueError(
                f"the updates are {spec_of(updates)}; give {x.dtype} of shape {list(places.shape)}"
            )
        return _scattered(x.ravel(), places.ravel(), updates.ravel(), reduction).reshape(x.shape)

    return formula


def _scattered(x: Array, places: Array, updates: Array, reduction: str) -> Array:
    if reduction == "none":
        result = x.copy()
        result[places] = updates
        return result
    if reduction not in _COMBINATIONS or (reduction == "mean" and kind_of(x.dtype) not in "fiu"):
        raise ValueError(
            f"{x.dtype} has no reduction {reduction!r}; give 'none' or one that ONNX defines for it"
        )
    # Python's integers cannot overflow on the way to a mean.
    is_integer_mean = reduction == "mean" and x.dtype.kind in "iu"
    if is_integer_mean:
        totals, terms = x.astype(object), updates.astype(object)
    else:
        totals, terms = widened(x).copy(), widened(updates)
    _COMBINATIONS[reduction].at(totals, places, terms)
    if reduction == "mean":
        counts = 1 + np.bincount(places, minlength=x.size)
        totals = totals // counts.astype(object) if is_integer_mean else totals / counts
    return totals.astype(x.dtype)


def _reverse_sequence(node: Node, x: Array, lengths: Array) -> Any:
    axes = node.attrs.get("batch_axis", 1), node.attrs.get("time_axis", 0)
    if sorted(axes) != [0, 1]:
        raise ValueError(f"batch_axis and time_axis are {axes}; make one of them 0 and the other 1")
    by_batch = np.moveaxis(x, axes, (0, 1))
    batch, steps = by_batch.shape[:2]
    if lengths.shape != (batch,) or ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"sequence_lens is {lengths}; give {batch} lengths from 0 to {steps}")
    times, ends = np.arange(steps), lengths[:, None]
    sources = np.where(times < ends, ends - 1 - times, times)
    return np.moveaxis(by_batch[np.arange(batch)[:, None], sources], (0, 1), axes)


def _tensor_scatter(node: Node, cache: Array, update: Array, starts: Array | None = None) -> Array:
    axis, mode = checked_axis(node.attrs.get("axis", -2), cache.ndim), node.attrs.get("mode", "linear")
    if not axis or mode not in ("linear", "circular"):
        raise ValueError(
            f"axis is {axis} and mode {mode!r}; give an axis after 0, and 'linear' or 'circular'"
        )
    result = cache.copy()
    target, source = np.moveaxis(result, axis, 1), np.moveaxis(update, axis, 1)
    (batch, capacity, *others), length = target.shape, source.shape[1]
    if (source.shape, source.dtype) != ((batch, length, *others), cache.dtype) or length > capacity:
        raise ValueError(
            f"the update is {spec_of(update)}, and the cache {spec_of(cache)}; "
            f"give an update that is like the cache, but for a length of at most {capacity} on axis {axis}"
        )
    starts = np.zeros(batch, np.int64) if starts is None else starts
    is_outside = mode == "linear" and ((starts < 0) | (starts > capacity - length)).any()
    if starts.shape != (batch,) or is_outside:
        raise ValueError(f"write_indices is {starts}; give {batch} indices from 0 to {capacity - length}")
    target[np.arange(batch)[:, None], (starts[:, None] + np.arange(length)) % capacity] = source
    return result


_MOVED_BY_LOWERING_RULE = (
    *("CenterCropPad", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "OneHot"),
    *("Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where"),
)

FALLBACKS: dict[str, Fallback] = {
    **dict.fromkeys(_MOVED_BY_LOWERING_RULE, _move_by_lowering_rule),
    "Compress": _compress,
    "NonZero": lambda node, x: ops.nonzero.formula(np.asarray(x != _zero(x.dtype))),
    "ReverseSequence": _reverse_sequence,
    "Scatter": _scatter(_places_of_elements),
    "ScatterElements": _scatter(_places_of_elements),
    "ScatterND": _scatter(_places_of_slices),
    "TensorScatter": _tensor_scatter,
    "Unique": _unique,
}
