"""Lower the block's attributes and methods."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from opdock.kernels.ir.lowering import registers, sequences, vectors
from opdock.kernels.ir.lowering.builder import Builder
from opdock.kernels.ir.lowering.scalars import binary, extreme, is_outside
from opdock.kernels.ir.lowering.symbolic import (
    FLAT,
    ONE,
    ZERO,
    Buffer,
    Items,
    ParallelRange,
    Range,
    RefusalError,
    Static,
    Symbolic,
    describe,
    integer,
    required_dtype,
)
from opdock.kernels.ir.nodes import Operand
from opdock.kernels.ir.operations import Op
from opdock.kernels.ir.types import Type
from opdock.kernels.ir.verification import MAX_SHOWN_INTEGERS
from opdock.kernels.language.blocks import NEGATIVE_EXTENT
from opdock.plugin import LanguagePart


def _range(builder: Builder, size: Symbolic, step: Symbolic = ONE) -> Symbolic:
    stop, stride = (builder.as_integer(each, "an argument of block.range") for each in (size, step))
    builder.fail_if(
        binary(builder, "<", stride, ONE), "ValueError: the step of block.range must be 1 or more"
    )
    steps = sequences.length(builder, Range(ZERO, stop, stride))
    index, count = builder.emit(Op.BLOCK_INDEX, Type.INT), builder.emit(Op.BLOCK_COUNT, Type.INT)
    each, spare = (builder.emit(op, Type.INT, steps, count) for op in (Op.FLOOR_DIVIDE, Op.MODULO))

    def start_of(block: Operand) -> Any:
        first = binary(builder, "+", binary(builder, "*", block, each), extreme(builder, "<", block, spare))
        start = first if stride == ONE else builder.emit(Op.WRAPPING_MULTIPLY, Type.INT, first, stride)
        return builder.select(binary(builder, "<", first, steps), start, stop)

    return Range(start_of(index), start_of(binary(builder, "+", index, ONE)), stride)


def _parallel(builder: Builder, indices: Symbolic) -> Symbolic:
    if not isinstance(indices, Range):
        raise RefusalError(
            f"block.parallel got {describe(indices)}; give it a range, such as block.range(size)"
        )
    return ParallelRange(indices)


def _bounded_product(builder: Builder, first: Operand, second: Operand) -> Any:
    """Multiply two sizes with no overflow. The product is exact, or else still too large for local memory."""
    return binary(builder, "*", *(extreme(builder, "<", size, integer(2**31)) for size in (first, second)))


def _local(builder: Builder, size: Symbolic, dtype: Symbolic) -> Symbolic:
    element = required_dtype(dtype, "block.local")
    given = size.values if isinstance(size, Items) else (size,)
    extents = tuple(builder.as_integer(each, "the size of block.local") for each in given)
    if isinstance(size, Items):
        builder.need(LanguagePart.SHAPES)
        for extent in extents:
            builder.fail_if(binary(builder, "<", extent, ZERO), f"ValueError: {NEGATIVE_EXTENT}", extent)
    count = reduce(partial(_bounded_product, builder), extents[1:], extents[0]) if extents else ONE
    free, itemsize = builder.emit(Op.FREE_LOCAL_BYTES, Type.INT), integer(element.itemsize)
    builder.fail_if(
        is_outside(builder, count, ZERO, binary(builder, "+", binary(builder, "//", free, itemsize), ONE)),
        "block.local asks for {} bytes, with {} of {} left; take less, and take it outside any loop",
        builder.emit(Op.WRAPPING_MULTIPLY, Type.INT, count, itemsize),
        free,
        builder.emit(Op.LOCAL_BYTES, Type.INT),
    )
    data = builder.emit(Op.LOCAL, Type.buffer_of(None if builder.kernel.has_open_dtypes else element), count)
    return Buffer(data, FLAT if len(extents) == 1 else Items(extents), is_writable=True)


def _mask(builder: Builder, count: Symbolic) -> Symbolic:
    return builder.emit(Op.FIRST_LANES, Type.MASK, builder.as_integer(count, "the count of block.mask"))


def _fail(builder: Builder, message: Symbolic, *values: Symbolic) -> Symbolic:
    if (
        not isinstance(message, Static)
        or not isinstance(message.value, str)
        or len(values) > MAX_SHOWN_INTEGERS
    ):
        raise RefusalError(
            f"block.fail takes a constant message and at most {MAX_SHOWN_INTEGERS} integers; "
            'write it as in block.fail("got {}", n)'
        )
    builder.fail(message.value, *(builder.as_integer(value, "a value of block.fail") for value in values))


ATTRIBUTES: dict[str, Callable[[Builder], Symbolic]] = {
    "index": lambda builder: builder.emit(Op.BLOCK_INDEX, Type.INT),
    "count": lambda builder: builder.emit(Op.BLOCK_COUNT, Type.INT),
    "local_bytes": lambda builder: builder.emit(Op.LOCAL_BYTES, Type.INT),
    "width": Builder.width,
}
METHODS: dict[str, Callable[..., Symbolic]] = {
    "range": _range,
    "parallel": _parallel,
    "local": _local,
    "splat": lambda builder, value: vectors.splat(builder, value, Type.VECTOR, "the value of block.splat"),
    "splat_int": lambda builder, value: vectors.splat(
        builder, value, Type.INT_VECTOR, "the value of block.splat_int"
    ),
    "lane_numbers": lambda builder: builder.emit(Op.LANE_NUMBERS, Type.INT_VECTOR),
    "mask": _mask,
    "fail": _fail,
    "registers": registers.make,
}
"""Each takes the builder and the call's arguments."""
