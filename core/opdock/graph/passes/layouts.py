"""Keep images as NHWC between the operators that slide over them, so that kernels can vectorise on channels.

Each such operator gets a transpose before and after it. Transposes then sink through the operators
that work in any layout, and cancel, until few are left but the first and the last.
"""

from typing import Any

from opdock import ops
from opdock.graph.ir.building import reshape, transposed
from opdock.graph.ir.fused import ELEMENTWISE
from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.passes.rewriting import Rule, Uses, altered, rewritten
from opdock.graph.passes.target import Target
from opdock.operators.operator import Operator

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_SLIDING = ops.conv2d, ops.conv2d_int8, ops.max_pool2d, ops.avg_pool2d
_BY_AXES = ops.concat, ops.batch_norm, ops.reduce_mean, ops.reduce_sum, ops.reduce_max, ops.pad, ops.resize


def assign_image_layouts(graph: Graph, target: Target) -> Graph:
    """Make images NHWC, if the backend prefers that or has a kernel for nothing else."""

    def has_kernel(value: Value, layout: str) -> bool:
        return target.has_kernel(value.op, value.inputs[0].dtype, {**value.attrs, "layout": layout})

    def slide(value: Value, uses: Uses) -> Value | None:
        as_nchw, as_nhwc = has_kernel(value, "NCHW"), has_kernel(value, "NHWC")
        is_better = target.prefers_channels_last if as_nchw == as_nhwc else as_nhwc
        return _slide_in_nhwc(value) if is_better and value.attrs["layout"] == "NCHW" else None

    if not any(value.op in _SLIDING for value in graph.computed):
        return graph
    rules: dict[Operator, list[Rule]] = {op: [_sink] for op in (*ELEMENTWISE, *_BY_AXES)}
    return rewritten(graph, rules | {op: [slide] for op in _SLIDING})


def simplify_transposes(graph: Graph, target: Target) -> Graph:
    """Make one transpose of two in a row, and a view of one that moves only axes of size 1."""
    return rewritten(graph, {ops.transpose: [_simpler_transpose]})


def _slide_in_nhwc(value: Value) -> Value:
    names = value.op._definition.input_names
    inputs = [
        transposed(x, TO_NHWC) if x and name in ("x", "residual") else x
        for name, x in zip(names, value.inputs, strict=True)
    ]
    return transposed(altered(value, *inputs, layout="NHWC"), TO_NCHW)


def _attributes_in_nhwc(value: Value) -> dict[str, Any] | None:
    """Return the attributes that must change, or None if the operator is tied to its layout."""
    attrs = value.attrs
    if value.op in (ops.concat, ops.batch_norm):
        return {"axis": TO_NCHW[attrs["axis"]]}
    if value.op in (ops.reduce_mean, ops.reduce_sum, ops.reduce_max) and attrs["keepdims"] and attrs["axes"]:
        return {"axes": [TO_NCHW[axis] for axis in attrs["axes"]]}
    if value.op in (ops.pad, ops.resize):
        by_axis = ("before", "after") if value.op is ops.pad else ("shape", "scales")
        return {name: attrs[name] and [attrs[name][axis] for axis in TO_NHWC] for name in by_axis}
    return {} if value.op in ELEMENTWISE else None


def _sink(value: Value, uses: Uses) -> Value | None:
    if value.rank != 4 or (attrs := _attributes_in_nhwc(value)) is None:
        return None
    images = value.inputs[:1] if value.op is ops.batch_norm else value.inputs
    is_nhwc = [
        x.op is ops.transpose and x.attrs["perm"] == TO_NCHW for x in images if not x.follows_from_sizes
    ]
    if not is_nhwc or not all(is_nhwc):
        return None
    moved = [transposed(reshape(x, (1,) * (4 - x.rank) + x.shape), TO_NHWC) for x in images]
    return transposed(altered(value, *moved, *value.inputs[len(images) :], **attrs), TO_NCHW)


def _simpler_transpose(value: Value, uses: Uses) -> Value | None:
    if (value := transposed(value.inputs[0], value.attrs["perm"])).op is not ops.transpose:
        return value
    (x,) = value.inputs
    moved = [axis % x.rank for axis in value.attrs["perm"] if x.shape[axis] != 1]
    return reshape(x, value.shape) if moved == sorted(moved) else value
