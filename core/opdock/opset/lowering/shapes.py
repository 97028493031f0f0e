"""Rules for the ONNX operators that make, reshape or move tensors."""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, get_args

import numpy as np

from opdock import ops
from opdock.graph.ir.building import (
    apply,
    cast,
    constant,
    from_sizes,
    function_of_sizes,
    indices_below,
    like,
    reinterpreted,
    reshape,
    widen,
)
from opdock.graph.ir.nodes import Value
from opdock.graph.sizes.dims import is_symbolic
from opdock.operators.operator import Operator
from opdock.ops.data_dependent import range_length
from opdock.ops.indexing import Reduction
from opdock.ops.rules import NUMBERS, broadcast, checked_axes, checked_axis, common_dtype, with_extent
from opdock.opset.element_types import numpy_dtype
from opdock.opset.lowering.small_dtypes import is_small_dtype
from opdock.opset.nodes import Node, Rule, deferred_operator, numbers, require_known
from opdock.plugin import UnsupportedError
from opdock.runtime.tensors.specs import is_tensor_dtype


def tensor_dtype(code: int) -> np.dtype[Any]:
    if not is_tensor_dtype(dtype := numpy_dtype("its result", code)):
        raise UnsupportedError(f"no tensor holds its result of {dtype}")
    return dtype


def _constant_of_shape(node: Node, shape: Value) -> Value:
    fill = node.attrs.get("value", np.zeros(1, np.float32)).reshape(())
    extents = node.sizes("shape", shape)
    if is_symbolic(extents) and is_tensor_dtype(fill.dtype):
        return apply(ops.expand, constant(fill), shape=extents)
    extents = [*map(int, extents)]
    return constant(np.broadcast_to(fill, extents), key=f"{extents} of {constant(fill).key}")


def _shape(node: Node, x: Value) -> Value:
    return from_sizes(x.shape[node.attrs.get("start") : node.attrs.get("end")])


def _dropout(node: Node, x: Value, ratio: Value | None = None, training: Value | None = None) -> list[Value]:
    if any(node.integers("training_mode", training) or ()) and (not ratio or any(numbers(ratio))):
        raise UnsupportedError("it is in training mode")
    kept = constant(True) if node.opset >= 10 else like(x, 1)
    return [x, apply(ops.expand, kept, shape=x.shape)] if len(node.outputs) > 1 else [x]


def _reshape(node: Node, x: Value, shape: Value) -> Value:
    extents = node.integers("shape", shape) or []
    if not node.attrs.get("allowzero"):
        if 0 in extents[x.rank :]:
            raise ValueError(
                f"its shape is {extents}, where a 0 copies the input's size on that axis, but the input has "
                f"rank {x.rank}; give the size itself, or set allowzero for a size of 0"
            )
        extents = [extent or x.shape[axis] for axis, extent in enumerate(extents)]
    elif 0 in x.shape and 0 in extents and -1 in extents:
        # The specification leaves this open. As in ONNX Runtime, the sizes other than 0 decide the -1.
        whole, known = (math.prod(size for size in sizes if size > 0) for sizes in (x.shape, extents))
        if not whole % known:
            extents[extents.index(-1)] = whole // known
    return reshape(x, extents)


def as_matrix(x: Value, axis: int) -> Value:
    """Reshape `x` so that the axes before `axis` become the rows, and the others the columns."""
    axis = axis if axis == x.rank else checked_axis(axis, x.rank)
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(node: Node, x: Value, axes: Value | None = None) -> Value:
    named = node.integers("axes", axes)
    gone = checked_axes(named, x.rank) if named else [axis for axis in range(x.rank) if x.shape[axis] == 1]
    if any(x.shape[axis] != 1 for axis in gone):
        raise ValueError(f"its input is {x.spec}, and its axes are {named}; give only axes of size 1")
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in gone])


def _unsqueeze(node: Node, x: Value, axes: Value | None = None) -> Value:
    named = node.integers("axes", axes) or []
    shape = list(x.shape)
    for axis in sorted(checked_axes(named, x.rank + len(named))):
        shape.insert(axis, 1)
    return reshape(x, shape)


def _slice(
    node: Node,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    require_known(starts, ends, axes, steps)
    firsts = node.integers("starts", starts) or []
    sliced = checked_axes(node.integers("axes", axes) or range(len(firsts)), x.rank)
    if len(firsts) != len(sliced):
        raise ValueError(f"its starts is {firsts}, and its axes are {list(sliced)}; give one for each axis")
    # Going backwards from before the first element, Python takes nothing, but ONNX takes that element.
    firsts = [max(first, -x.shape[axis]) for first, axis in zip(firsts, sliced, strict=True)]
    return apply(
        ops.slice,
        x,
        starts=firsts,
        stops=node.integers("ends", ends),
        steps=node.integers("steps", steps),
        axes=sliced,
    )


def _concat(node: Node, *parts: Value) -> Value:
    """Lower Concat. As in ONNX Runtime, an empty input that adds nothing need not have the others' sizes."""
    template = next((x for x in parts if x.spec.size), parts[0])
    axis = checked_axis(node.attrs["axis"], template.rank)

    def fitted(x: Value) -> Value:
        if x.spec.size or x.rank <= axis:
            return x
        shape = with_extent(template.shape, axis, x.shape[axis])
        return x if shape == x.shape or 0 not in shape else like(x, np.empty(shape))

    return apply(ops.concat, *map(fitted, parts), **node.attrs)


def _split(node: Node, x: Value, sizes: Value | None = None) -> list[Value]:
    """Split into slices, each of which can be dropped if it is of no use."""
    axis, count = checked_axis(node.attrs.get("axis", 0), x.rank), len(node.outputs)
    extent, each = x.shape[axis], -(-x.shape[axis] // count)
    given = node.integers("split", sizes)
    if given and (sum(given) != extent or any(size < 0 for size in given) or len(given) != count):
        raise ValueError(f"split is {given}; give {count} sizes that add up to {extent}")
    return parts_along(x, axis, given or [each] * count)


def parts_along(x: Value, axis: int, sizes: Iterable[int]) -> list[Value]:
    """Cut `x` along an axis into consecutive slices of these sizes."""
    edges = itertools.accumulate(sizes, initial=0)
    return [apply(ops.slice, x, starts=[a], stops=[b], axes=[axis]) for a, b in itertools.pairwise(edges)]


def expanded(x: Value, shape: Any) -> Value:
    """Broadcast `x` with a shape, which moves nothing if that adds no element."""
    wanted = broadcast(x.shape, tuple(shape))
    adds_nothing = wanted == (1,) * (len(wanted) - x.rank) + x.shape and 0 not in wanted
    return reshape(x, wanted) if adds_nothing else apply(ops.expand, x, shape=wanted)


def _tile(node: Node, x: Value, repeats: Value) -> Value:
    counts = node.sizes("repeats", repeats)
    if len(counts) != x.rank:
        raise ValueError(f"its repeats is {counts}, and its input has rank {x.rank}; give one for each axis")
    return tiled(x, counts)


def tiled(x: Value, counts: Sequence[int]) -> Value:
    """Repeat `x` along each axis, as `numpy.tile` does."""
    pairs = list(zip(counts, x.shape, strict=True))
    spread = expanded(reshape(x, [n for size in x.shape for n in (1, size)]), itertools.chain(*pairs))
    return reshape(spread, map(math.prod, pairs))


def _pad(
    node: Node, x: Value, pads: Value | None = None, fill: Value | None = None, axes: Value | None = None
) -> Value:
    require_known(pads, fill, axes)
    named, counts = checked_axes(node.integers("axes", axes), x.rank), node.integers("pads", pads) or []
    if len(counts) != 2 * len(named):
        raise ValueError(f"pads is {counts}, but needs two for each of {len(named)} axes")
    before, after = (
        [dict(zip(named, side, strict=False)).get(axis, 0) for axis in range(x.rank)]
        for side in (counts, counts[len(named) :])
    )
    if "value" in node.attrs:  # before opset 11; a float32 that overflows float16 pads with infinity
        fill = cast(constant(node.attrs["value"]), x.dtype)
    if fill and fill.spec.size > 1:
        raise ValueError(f"its constant_value is {fill.spec}; give one element")
    (value,) = numbers(fill) if fill and fill.spec.size else [0]
    return padded(x, before, after, mode=node.attrs.get("mode", "constant"), value=value)


def padded(x: Value, before: list[int], after: list[int], **attrs: Any) -> Value:
    """Pad each axis of `x` by these counts, of which a negative one crops."""
    if any(count < 0 for count in before + after):
        stops = [max(size + min(count, 0), 0) for size, count in zip(x.shape, after, strict=True)]
        shape = [a + size + b for a, size, b in zip(before, x.shape, after, strict=True)]
        if any(size < 0 for size in shape):
            axis = shape.index(min(shape))
            raise ValueError(
                f"the pads {before[axis]} and {after[axis]} crop more than the {x.shape[axis]} elements of "
                f"axis {axis}; give pads that leave a size from 0"
            )
        x = apply(ops.slice, x, starts=[max(-count, 0) for count in before], stops=stops)
        before = [min(max(count, 0), size) for count, size in zip(before, shape, strict=True)]
        after = [size - a - kept for size, a, kept in zip(shape, before, x.shape, strict=True)]
    return apply(ops.pad, x, before=before, after=after, **attrs) if any(before + after) else x


def _centre_crop_pad(node: Node, x: Value, shape: Value) -> Value:
    """Lower CenterCropPad, whose function body in ONNX does not take a shape of int32."""
    axes, wanted = checked_axes(node.attrs.get("axes") or None, x.rank), node.sizes("shape", shape)
    if len(wanted) != len(axes):
        raise ValueError(f"its shape is {wanted}, and its axes are {list(axes)}; give one size for each axis")
    sizes = dict(zip(axes, wanted, strict=True))
    changes = [sizes.get(axis, size) - size for axis, size in enumerate(x.shape)]
    before = [math.trunc(change / 2) for change in changes]
    return padded(x, before, [change - count for change, count in zip(changes, before, strict=True)])


def _diagonal_columns(rows: int, columns: int, diagonal: int) -> Value:
    """Return, with the shape [rows, 1], the column in which a diagonal crosses each row of a matrix."""
    offset = max(min(diagonal, columns), -rows)  # a farther one misses the matrix too, and might overflow
    return apply(ops.add, reshape(indices_below(rows), (rows, 1)), from_sizes([offset], ()))


def _trilu(node: Node, x: Value, k: Value | None = None) -> Value:
    rows, columns = x.shape[-2:]
    diagonal = node.integer("k", k if k and k.spec.size else None, 0)
    comparison = ops.greater_equal if node.attrs.get("upper", 1) else ops.less_equal
    is_kept = apply(comparison, indices_below(columns), _diagonal_columns(rows, columns, diagonal))
    return apply(ops.where, is_kept, x, like(x, 0))


def _range(node: Node, *bounds: Value) -> Value:
    require_known(*bounds)
    if all(bound.is_constant for bound in bounds) or any(bound.spec.size != 1 for bound in bounds):
        return apply(ops.range, *bounds)
    # The length is symbolic, so each run computes the elements.
    start, _, delta = (reshape(bound, ()) for bound in bounds)
    dtype = common_dtype(NUMBERS, *(bound.spec for bound in bounds))
    if dtype.kind in "iu" and (step := numbers(delta)[0]):
        first, limit = (numbers(bound)[0] for bound in bounds[:2])
        steps = cast(indices_below(max(-((first - limit) // step), 0)), dtype)
        scaled = steps if step == 1 else apply(ops.mul, steps, delta)
        return apply(ops.add, start, scaled) if first else scaled
    steps = cast(indices_below(function_of_sizes(range_length, *bounds)), np.float64)
    scaled = apply(ops.mul, steps, cast(delta, np.float64))
    return cast(apply(ops.add, cast(start, np.float64), scaled), dtype)


def _transpose(node: Node, x: Value) -> Value:
    perm = checked_axes(node.attrs.get("perm") or range(x.rank)[::-1], x.rank)
    movable = reinterpreted(x, np.uint8) if is_small_dtype(x.dtype) else x
    return reinterpreted(apply(ops.transpose, movable, perm=perm), x.dtype)


def _scatter(op: Operator, node: Node, x: Value, indices: Value, updates: Value) -> Value:
    dtype, reduction = x.dtype, node.attrs.get("reduction") or "none"
    if reduction not in get_args(Reduction):
        raise UnsupportedError(f"its reduction is {reduction!r}")
    if op is ops.scatter_nd and indices.shape[-1:] == (0,):
        raise UnsupportedError("its indices have no coordinates")
    if reduction in ("add", "mul"):  # several updates may meet at one element
        x, updates = widen(x), widen(updates)
    return cast(apply(op, x, indices, updates, **node.attrs | {"reduction": reduction}), dtype)


def _where(node: Node, condition: Value, if_true: Value, if_false: Value) -> Value:
    """Lower Where. A constant condition that is the same everywhere chooses its input at no cost."""
    chosen = apply(ops.where, condition, if_true, if_false)
    if (known := condition.array) is None or (known.any() and not known.all()):
        return chosen
    return expanded(if_true if known.any() else if_false, chosen.shape)


def _one_hot(node: Node, indices: Value, depth: Value, values: Value) -> Value:
    sizes = [int(size) for size in numbers(depth)]
    if len(sizes) != 1 or sizes[0] < 0 or values.shape != (2,):
        raise ValueError(
            f"depth is {sizes} and values {values.spec}; give one depth from 0 up, and two values"
        )
    axis = checked_axis(node.attrs.get("axis", -1), indices.rank + 1)
    labels = reshape(cast(indices, np.int64), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    if node.opset >= 11 and indices.dtype.kind != "u":  # a negative index counts from the end
        is_negative = apply(ops.less, labels, like(labels, 0))
        labels = apply(ops.where, is_negative, apply(ops.add, labels, like(labels, sizes[0])), labels)
    classes = reshape(indices_below(sizes[0]), (sizes[0], *[1] * (indices.rank - axis)))
    off, on = (reshape(apply(ops.slice, values, starts=[i], stops=[i + 1]), ()) for i in range(2))
    return apply(ops.where, apply(ops.equal, labels, classes), on, off)


def _eye_like(node: Node, x: Value) -> Value:
    if x.rank != 2:
        raise ValueError(f"its input has rank {x.rank}; give a matrix")
    rows, columns = x.shape
    ones_at = _diagonal_columns(rows, columns, node.attrs.get("k", 0))
    dtype = tensor_dtype(node.attrs["dtype"]) if "dtype" in node.attrs else x.dtype
    return cast(apply(ops.equal, indices_below(columns), ones_at), dtype)


def with_attributes(op: Operator) -> Rule:
    """Make the rule of a node whose inputs and attributes are the operator's own."""
    return lambda node, *inputs: apply(op, *inputs, **{**node.standard_schema.float_defaults, **node.attrs})


def _data_dependent(op: Operator) -> Rule:
    return lambda node, *inputs: deferred_operator(node, op, **node.attrs)


def _element_of(node: Node, x: Value | None) -> Value:
    if x is None:
        raise ValueError("its optional is empty; test that with OptionalHasElement first")
    return x


RULES: dict[str, Rule] = {
    **{op.op_type: with_attributes(op) for op in (ops.gather, ops.gather_elements, ops.gather_nd)},
    **{op.op_type: partial(_scatter, op) for op in (ops.scatter_elements, ops.scatter_nd)},
    **{op.op_type: _data_dependent(op) for op in (ops.compress, ops.nonzero, ops.unique)},
    "CenterCropPad": _centre_crop_pad,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Dropout": _dropout,
    "Expand": lambda node, x, shape: expanded(x, node.sizes("shape", shape)),
    "EyeLike": _eye_like,
    "Flatten": lambda node, x: as_matrix(x, node.attrs.get("axis", 1)),
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Scatter": with_attributes(ops.scatter_elements),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
    "Where": _where,
}

FOR_SMALL_DTYPES = "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"
"""The rules of these op types take the small dtypes too."""

FOR_ANY_VALUE: dict[str, Rule] = {
    "Identity": lambda node, x: [x],
    "Optional": lambda node, x=None: [x],
    "OptionalGetElement": _element_of,
    "OptionalHasElement": lambda node, x=None: constant(x is not None),
    "Shape": _shape,
    "Size": lambda node, x: from_sizes([x.spec.size], ()),
}
"""These compute nothing, so they serve the values that stay on the host too."""
