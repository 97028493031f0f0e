"""Keep images as NHWC between the operators that slide over them, so that kernels can vectorise on channels.

Each such operator gets a transpose before and after it. Transposes then sink through elementwise
operators and cancel, until few are left but the first and the last.
"""

from collections.abc import Sequence

from opdock import ops
from opdock.onnx.rewriting import Uses, altered, rewritten
from opdock.onnx.values import Value, apply, reshape

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_ELEMENTWISE = ops.add, ops.sub, ops.mul, ops.div, ops.relu, ops.gelu


def channels_last(outputs: Sequence[Value]) -> list[Value]:
    return rewritten(rewritten(outputs, _slide_in_nhwc, _sink), _drop_idle_transpose)


def _transposed(x: Value, perm: Sequence[int]) -> Value:
    if x.op is ops.transpose:
        x, perm = x.inputs[0], [x.attrs["perm"][axis] for axis in perm]
    return x if list(perm) == list(range(x.rank)) else apply(ops.transpose, x, perm=perm)


def _slide_in_nhwc(value: Value, uses: Uses) -> Value | None:
    if value.op not in (ops.conv2d, ops.max_pool2d, ops.avg_pool2d):
        return None
    images = 0, 3  # the input, and a convolution's residual
    inputs = [_transposed(x, TO_NHWC) if x and i in images else x for i, x in enumerate(value.inputs)]
    return _transposed(altered(value, *inputs, layout="NHWC"), TO_NCHW)


def _sink(value: Value, uses: Uses) -> Value | None:
    if value.op not in _ELEMENTWISE or value.rank != 4:
        return None
    if not all(x.key or (x.op is ops.transpose and x.attrs["perm"] == TO_NCHW) for x in value.inputs):
        return None
    inputs = [_transposed(reshape(x, (1,) * (4 - x.rank) + x.shape), TO_NHWC) for x in value.inputs]
    return _transposed(altered(value, *inputs), TO_NCHW)


def _drop_idle_transpose(value: Value, uses: Uses) -> Value | None:
    """A transpose that moves only axes of size 1 is a view."""
    if value.op is not ops.transpose:
        return None
    (x,) = value.inputs
    moved = [axis % x.rank for axis in value.attrs["perm"] if x.shape[axis] != 1]
    return reshape(x, value.shape) if moved == sorted(moved) else None
