"""Rules for ONNX Runtime's nodes on weights of a few bits, which have a scale for each block."""

import math

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, cast, constant, like, reshape, transposed
from opdock.graph.ir.nodes import Value
from opdock.graph.ir.quantisation import for_each_element, pack_columns
from opdock.library.quantised.nbits_products import BITS
from opdock.ops.nbits import BLOCK_SIZES
from opdock.ops.rules import with_extent
from opdock.opset.lowering.quantisation import check_zero_point, checked_scale
from opdock.opset.lowering.small_dtypes import decoded
from opdock.opset.nodes import Node, Rule, malformed
from opdock.opset.rounding import INT8_ACCURACY_LEVEL
from opdock.plugin import UnsupportedError, kind_of


def _bits_and_block_size(node: Node) -> tuple[int, int]:
    bits, block_size = node.attrs.get("bits", 4), node.attrs.get("block_size", 128)
    if bits not in BITS:
        raise UnsupportedError(f"the attribute bits={bits}")
    if block_size not in BLOCK_SIZES:
        raise malformed(
            node,
            f"its block_size is {block_size}; give a power of two from {BLOCK_SIZES[0]} to {BLOCK_SIZES[-1]}",
        )
    return bits, block_size


def _unpacked(packed: Value, bits: int, count: int) -> Value:
    """Return the first `count` numbers that bytes hold along their last axis, with the lowest bits first."""
    if bits == 8:
        return packed
    shifted = apply(ops.shift_right, reshape(packed, (*packed.shape, 1)), like(packed, range(0, 8, bits)))
    numbers = apply(ops.bitwise_and, shifted, like(packed, 2**bits - 1))
    in_rows = reshape(numbers, (*packed.shape[:-1], packed.shape[-1] * 8 // bits))
    return apply(ops.slice, in_rows, starts=[0], stops=[count], axes=[-1])


def _shaped(node: Node, name: str, given: Value, *shape: int) -> Value:
    """Return an input with this shape, which it must have, though older files store it flat."""
    if given.shape not in (shape, (math.prod(shape),)):
        settings = ", ".join(
            f"{key}={node.attrs[key]}" for key in ("K", "N", "bits", "block_size") if key in node.attrs
        )
        raise malformed(
            node, f"its {name} has shape {list(given.shape)}; with {settings}, give {list(shape)}"
        )
    return reshape(given, shape)


def _matmul(
    node: Node,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    group_indices: None = None,
    bias: Value | None = None,
) -> Value:
    (bits, block_size), depth, columns = _bits_and_block_size(node), node.attrs["K"], node.attrs["N"]
    if not 0 <= (level := node.attrs.get("accuracy_level", 0)) <= INT8_ACCURACY_LEVEL:
        raise malformed(node, f"its accuracy_level is {level}; give one from 0 to {INT8_ACCURACY_LEVEL}")
    if b.dtype != np.uint8 or scales.dtype != a.dtype:
        raise malformed(
            node, f"its B is {b.dtype} and its scales are {scales.dtype}; give uint8 and A's {a.dtype}"
        )
    if a.shape[-1:] != (depth,):
        raise ValueError(f"its input is {a.spec}; give one whose last size is its K, {depth}")
    blocks = -(-depth // block_size)
    b = _shaped(node, "B", b, columns, blocks, block_size * bits // 8)
    scales = checked_scale(node, "scales", _shaped(node, "scales", scales, columns, blocks))
    if zero_points and zero_points.dtype == np.uint8:
        packed = _shaped(node, "zero_points", zero_points, columns, -(-blocks * bits // 8))
        zero_points = cast(_unpacked(packed, bits, blocks), a.dtype)
    elif zero_points:
        check_zero_point(node, "zero_points, unless packed as uint8,", zero_points, a.dtype)
        zero_points = checked_scale(
            node, "zero_points", _shaped(node, "zero_points", zero_points, columns, blocks)
        )
    bias = bias and _shaped(node, "bias", bias, columns)
    return apply(
        ops.matmul_nbits, a, b, scales, zero_points, bias, bits=bits, quantize_a=level == INT8_ACCURACY_LEVEL
    )


def _gathered_integers(data: Value, indices: Value, axis: int, bits: int, length: int) -> Value:
    """Gather, as float32, from a table whose last axis has `length` integers. The table stays packed."""
    if data.dtype == np.uint8:
        return cast(_unpacked(apply(ops.gather, data, indices, axis=axis), bits, length), np.float32)
    integers = decoded(data)
    if axis == data.rank - 1 or not data.is_constant or not data.spec.size:
        return cast(apply(ops.gather, integers, indices, axis=axis), np.float32)
    columns, even_length = transposed(reshape(integers, (-1, length)), (1, 0)), length + length % 2
    packed = reshape(apply(pack_columns, columns, bits=bits, block_size=even_length), (*data.shape[:-1], -1))
    unsigned = _gathered_integers(packed, indices, axis, bits, length)
    return (
        apply(ops.sub, unsigned, like(unsigned, 2 ** (bits - 1))) if integers.dtype.kind == "i" else unsigned
    )


def _gather(
    node: Node, data: Value, indices: Value, scales: Value, zero_points: Value | None = None
) -> Value:
    (bits, block_size), is_packed = _bits_and_block_size(node), data.dtype == np.uint8
    if data.dtype.name not in ("uint8", "int4", "uint4"):
        raise UnsupportedError(f"data of {data.dtype}")
    axes = node.attrs.get("gather_axis", 0), node.attrs.get("quantize_axis", 1)
    if not all(-data.rank <= axis < data.rank for axis in axes) or (not is_packed and bits != 4):
        raise malformed(
            node, f"its axes are {list(axes)} and its bits {bits}; give those of its data, {data.spec}"
        )
    (axis, blocked_axis), per_byte = (each % data.rank for each in axes), 8 // bits if is_packed else 1
    if per_byte > 1 and axis == data.rank - 1:
        raise malformed(node, f"its gather_axis is {axis}, along which its data are packed; give another")
    shape = (*data.shape[:-1], data.shape[-1] * per_byte)
    by_block = with_extent(shape, blocked_axis, -(-shape[blocked_axis] // block_size))
    if kind_of(scales.dtype) != "f":
        raise malformed(node, f"its scales are {scales.dtype}; give floats")
    scales = checked_scale(node, "scales", _shaped(node, "scales", scales, *by_block))
    check_zero_point(node, "zero_points", zero_points, data.dtype)

    # Unlike Gather, this node gives zeros for an index that is out of range.
    indices = cast(indices, np.int64)
    extent, zero = constant(shape[axis], np.int64), like(indices, 0)
    wrapped = apply(ops.where, apply(ops.less, indices, zero), apply(ops.add, indices, extent), indices)
    rows = apply(ops.maximum, apply(ops.minimum, wrapped, apply(ops.sub, extent, like(extent, 1))), zero)
    is_inside = reshape(apply(ops.equal, rows, wrapped), (*indices.shape, *[1] * (data.rank - 1 - axis)))

    integers = _gathered_integers(data, rows, axis, bits, shape[-1])
    block_rows = apply(ops.div, rows, like(rows, block_size)) if axis == blocked_axis else rows

    def spread(parameter: Value) -> Value:
        if axis == blocked_axis:
            return parameter
        return for_each_element(
            parameter, integers, blocked_axis + (indices.rank - 1) * (blocked_axis > axis), block_size
        )

    zeros = like(integers, 2 ** (bits - 1) if is_packed else 0)
    if zero_points:
        stored = _shaped(node, "zero_points", zero_points, *by_block[:-1], -(-by_block[-1] // per_byte))
        zeros = spread(_gathered_integers(stored, block_rows, axis, bits, by_block[-1]))
    gains = spread(cast(apply(ops.gather, scales, block_rows, axis=axis), np.float32))
    values = apply(ops.mul, apply(ops.sub, integers, zeros), gains)
    return cast(apply(ops.where, is_inside, values, like(values, 0)), scales.dtype)


RULES: dict[str, Rule] = {"GatherBlockQuantized": _gather, "MatMulNBits": _matmul}
