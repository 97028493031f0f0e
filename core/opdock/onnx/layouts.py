"""Keep images as NHWC between the operators that slide over them, so that kernels can vectorise on channels.

Each such operator gets a transpose before and after it. Transposes then sink through the operators
that work in any layout, and cancel, until few are left but the first and the last.
"""

from collections.abc import Sequence
from typing import Any

from opdock import ops
from opdock.onnx.rewriting import Uses, altered, rewritten
from opdock.onnx.values import Value, apply, reshape
from opdock.operators.operator import Operator
from opdock.ops import activations, elementwise, functions

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_ELEMENTWISE = {
    op
    for module in (activations, elementwise, functions)
    for op in vars(module).values()
    if isinstance(op, Operator)
}


def channels_last(outputs: Sequence[Value]) -> list[Value]:
    return rewritten(rewritten(outputs, _slide_in_nhwc, _sink), _simpler_transpose)


def transposed(x: Value, perm: Sequence[int]) -> Value:
    if x.op is ops.transpose:
        x, perm = x.inputs[0], [x.attrs["perm"][axis] for axis in perm]
    return x if list(perm) == list(range(x.rank)) else apply(ops.transpose, x, perm=perm)


def _slide_in_nhwc(value: Value, uses: Uses) -> Value | None:
    if value.op not in (ops.conv2d, ops.max_pool2d, ops.avg_pool2d) or value.attrs["layout"] != "NCHW":
        return None
    images = 0, 3  # the input, and a convolution's residual
    inputs = [transposed(x, TO_NHWC) if x and i in images else x for i, x in enumerate(value.inputs)]
    return transposed(altered(value, *inputs, layout="NHWC"), TO_NCHW)


def _attributes_in_nhwc(value: Value) -> dict[str, Any] | None:
    """Those that must change. None if the operator is tied to its layout."""
    attrs = value.attrs
    if value.op in (ops.concat, ops.batch_norm):
        return {"axis": TO_NCHW[attrs["axis"]]}
    if value.op in (ops.reduce_mean, ops.reduce_sum, ops.reduce_max) and attrs["keepdims"] and attrs["axes"]:
        return {"axes": [TO_NCHW[axis] for axis in attrs["axes"]]}
    if value.op in (ops.pad, ops.resize):
        by_axis = ("before", "after") if value.op is ops.pad else ("shape", "scales")
        return {name: attrs[name] and [attrs[name][axis] for axis in TO_NHWC] for name in by_axis}
    return {} if value.op in _ELEMENTWISE else None


def _sink(value: Value, uses: Uses) -> Value | None:
    if value.rank != 4 or (attrs := _attributes_in_nhwc(value)) is None:
        return None
    images = value.inputs[:1] if value.op is ops.batch_norm else value.inputs
    if not all(x.key or (x.op is ops.transpose and x.attrs["perm"] == TO_NCHW) for x in images):
        return None
    moved = [transposed(reshape(x, (1,) * (4 - x.rank) + x.shape), TO_NHWC) for x in images]
    return transposed(altered(value, *moved, *value.inputs[len(images) :], **attrs), TO_NCHW)


def _simpler_transpose(value: Value, uses: Uses) -> Value | None:
    """Two in a row are one, and one that moves only axes of size 1 is a view."""
    if value.op is not ops.transpose:
        return None
    if (value := transposed(value.inputs[0], value.attrs["perm"])).op is not ops.transpose:
        return value
    (x,) = value.inputs
    moved = [axis % x.rank for axis in value.attrs["perm"] if x.shape[axis] != 1]
    return reshape(x, value.shape) if moved == sorted(moved) else value
