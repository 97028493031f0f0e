"""Lower a buffer's elements, attributes and methods."""

from collections.abc import Callable
from typing import Any

from opdock.kernels.ir.lowering import sequences, vectors
from opdock.kernels.ir.lowering.builder import Builder
from opdock.kernels.ir.lowering.scalars import binary
from opdock.kernels.ir.lowering.symbolic import (
    FLAT,
    NONE,
    NOT_PASSED,
    ZERO,
    Buffer,
    Conflict,
    Items,
    RefusalError,
    Shape,
    Symbolic,
    describe,
    integer,
    is_integer,
    is_scalar,
    type_of,
)
from opdock.kernels.ir.nodes import Constant, Operand
from opdock.kernels.ir.operations import ATOMICS, Op
from opdock.kernels.ir.types import ATOMIC_BUFFERS, BYTE_BUFFERS, VECTOR_BUFFERS, Type
from opdock.kernels.language.blocks import WRONG_INDEX_COUNT
from opdock.plugin import LanguagePart


def shape_of(builder: Builder, buffer: Buffer) -> Items | Shape:
    builder.need(LanguagePart.SHAPES)
    if buffer.shape is FLAT:
        return Items((builder.emit(Op.SIZE, Type.INT, buffer.data),))
    if buffer.shape is NOT_PASSED:
        raise RefusalError(
            "this needs a shape, but the kernel is declared flat; give a single index, or leave out flat=True"
        )
    if isinstance(buffer.shape, Conflict):
        raise RefusalError(
            "this needs the shape of a buffer that is local on some paths only, or differs in its axes; "
            "give it a single index, or use a variable for each buffer"
        )
    return buffer.shape  # type: ignore[no-any-return]


def _position(
    builder: Builder, buffer: Buffer, index: Symbolic, lanes: Symbolic | None = None, is_hint: bool = False
) -> Operand:
    """Return the position in C order of an index, or of one index for each axis.

    With `lanes`, the last index may lie outside its axis, since lanes that are left out may.
    """
    if type_of(index) is Type.INT_VECTOR:
        raise RefusalError("the index is an integer vector; write x.gather(0, indices), or scatter to store")
    if not isinstance(index, Items):
        return builder.as_integer(index, "the index")
    shape, count = shape_of(builder, buffer), len(index.values)
    ndim = sequences.length(builder, shape)
    if type(ndim) is Constant and ndim.value != count:
        raise RefusalError(WRONG_INDEX_COUNT.format(ndim.value, count))
    message = f"IndexError: {WRONG_INDEX_COUNT.format('{}', count)}"
    builder.fail_if(binary(builder, "!=", ndim, integer(count)), message, ndim)
    position: Operand = ZERO
    for axis, each in enumerate(index.values):
        along = builder.as_integer(each, "an index")
        extent = sequences.item_in_range(builder, shape, integer(axis))
        if not is_hint and (lanes is None or axis < count - 1):
            builder.emit_effect(Op.ASSUME_IN_RANGE, along, extent, buffer.data, attribute=f"axis {axis}")
        position = binary(builder, "+", binary(builder, "*", position, extent), along) if axis else along
    return position


def _require_writable(buffer: Buffer) -> None:
    if not buffer.is_writable:
        raise RefusalError("this writes to a buffer that is declared od.In; declare it od.Out or od.InOut")


# Elements


def read(builder: Builder, buffer: Buffer, index: Symbolic) -> Operand:
    return builder.emit(Op.LOAD, buffer.data.type.element, buffer.data, _position(builder, buffer, index))


def write(builder: Builder, buffer: Buffer, index: Symbolic, value: Symbolic) -> None:
    element = _element(builder, buffer, value)
    builder.emit_effect(Op.STORE, buffer.data, _position(builder, buffer, index), element)


def _element(builder: Builder, buffer: Buffer, value: Symbolic) -> Operand:
    """Return a value as the scalar that a buffer stores."""
    _require_writable(buffer)
    kind = buffer.data.type
    if not is_scalar(value):
        remedy = "write a vector with buffer.store(index, vector)" if vectors.has_lanes(value) else "give one"
        raise RefusalError(f"an element takes a scalar, but got {describe(value)}; {remedy}")
    if kind.element is Type.FLOAT:
        return builder.as_float(value, "an element")
    if is_integer(value):
        return builder.as_integer(value, "an element")
    if kind is Type.OPEN_BUFFER:
        return builder.emit(Op.CONVERT, Type.INT, builder.as_float(value, "an element"))
    raise RefusalError(
        f"cannot store a float in a buffer of {kind.dtype}; convert it with int(), "
        "or count lanes in integers, as in lang.where(mask, block.splat_int(1), 0)"
    )


def _atomic(op: Op) -> Callable[..., Symbolic]:
    def lower(builder: Builder, buffer: Buffer, index: Symbolic, *values: Symbolic) -> Symbolic:
        kind = buffer.data.type
        if kind not in ATOMIC_BUFFERS:
            raise RefusalError(
                f"{op.name.lower()} needs 32 or 64 bits, but the buffer is {kind.dtype}; widen it"
            )
        elements = [_element(builder, buffer, value) for value in values]
        return builder.emit(op, kind.element, buffer.data, _position(builder, buffer, index), *elements)

    return lower


def _prefetch(builder: Builder, buffer: Buffer, index: Symbolic) -> Symbolic:
    builder.emit_effect(Op.PREFETCH, buffer.data, _position(builder, buffer, index, is_hint=True))
    return NONE


# Vectors


def _require_lanes_of(buffer: Buffer, vector_type: Type) -> None:
    if (kind := buffer.data.type) in VECTOR_BUFFERS[vector_type]:
        return
    if vector_type is Type.INT_VECTOR:
        raise RefusalError(
            f"integer vectors need a buffer of integers, but this one is {kind.dtype}; "
            "load or store floats, and convert them with lang.to_ints or lang.to_floats"
        )
    remedy = "use scalars" if kind.element is Type.FLOAT else "use load_int, gather_int and lang.to_ints"
    raise RefusalError(
        f"vectors need a float32, float16 or bfloat16 buffer, but this one is {kind.dtype}; {remedy}"
    )


def _masks(builder: Builder, lanes: Any) -> list[Operand]:
    """Return the mask of an access, or none if all lanes take part."""
    if type_of(lanes) is Type.MASK:
        builder.need(LanguagePart.MASKED_MEMORY)
        return [lanes]
    if lanes is None:
        return []
    count, width = builder.as_integer(lanes, "the count of lanes"), builder.kernel.vector_width
    is_whole = type(count) is Constant and width and count.value >= width
    return [] if is_whole else [builder.emit(Op.FIRST_LANES, Type.MASK, count)]


def _loaded(
    builder: Builder,
    op: Op,
    vector_type: Type,
    place: list[Operand],
    lanes: Symbolic | None,
    fill: Symbolic | None,
) -> Operand:
    masks = _masks(builder, lanes)
    loaded = builder.emit(op, vector_type, *place, *masks)
    filler = fill and vectors.splat(builder, fill, vector_type, "the fill of a load")
    return builder.emit(Op.SELECT, vector_type, masks[0], loaded, filler) if masks and filler else loaded


def _load(vector_type: Type) -> Callable[..., Symbolic]:
    def lower(
        builder: Builder, buffer: Buffer, index: Symbolic, lanes: Any = None, fill: Any = None
    ) -> Symbolic:
        _require_lanes_of(buffer, vector_type)
        place = [buffer.data, _position(builder, buffer, index, lanes)]
        return _loaded(builder, Op.LOAD_VECTOR, vector_type, place, lanes, fill)

    return lower


def _offsets(builder: Builder, offsets: Symbolic) -> Operand:
    if type_of(offsets) is not Type.INT_VECTOR:
        raise RefusalError(
            f"the offsets are {describe(offsets)}; after the index, give an integer vector, "
            "such as block.lane_numbers() or the result of load_int"
        )
    return offsets  # type: ignore[return-value]


def _gather(vector_type: Type) -> Callable[..., Symbolic]:
    def lower(
        builder: Builder,
        buffer: Buffer,
        index: Symbolic,
        offsets: Symbolic,
        lanes: Any = None,
        fill: Any = None,
    ) -> Symbolic:
        _require_lanes_of(buffer, vector_type)
        steps = _offsets(builder, offsets)
        place = [buffer.data, _position(builder, buffer, index, lanes), steps]
        return _loaded(builder, Op.GATHER, vector_type, place, lanes, fill)

    return lower


def _load_strided(
    builder: Builder, buffer: Buffer, index: Symbolic, stride: Symbolic, count: Symbolic
) -> Symbolic:
    _require_lanes_of(buffer, Type.VECTOR)
    position, step = _position(builder, buffer, index, count), builder.as_integer(stride, "the stride")
    mask = builder.emit(Op.FIRST_LANES, Type.MASK, builder.as_integer(count, "the count of lanes"))
    return builder.emit(Op.LOAD_STRIDED, Type.VECTOR, buffer.data, position, step, mask)


def _stored(builder: Builder, buffer: Buffer, value: Symbolic) -> Operand:
    _require_writable(buffer)
    if is_scalar(value):
        raise RefusalError("store takes a vector; write a scalar with buffer[index] = value")
    lanes = vectors.vector(builder, "a store", value)
    _require_lanes_of(buffer, lanes.type)
    return lanes


def _store(builder: Builder, buffer: Buffer, index: Symbolic, value: Symbolic, lanes: Any = None) -> Symbolic:
    stored, position = _stored(builder, buffer, value), _position(builder, buffer, index, lanes)
    builder.emit_effect(Op.STORE_VECTOR, buffer.data, position, stored, *_masks(builder, lanes))
    return NONE


def _stream(builder: Builder, buffer: Buffer, index: Symbolic, value: Symbolic) -> Symbolic:
    stored = _stored(builder, buffer, value)
    builder.emit_effect(Op.STREAM, buffer.data, _position(builder, buffer, index), stored)
    return NONE


def _scatter(
    builder: Builder, buffer: Buffer, index: Symbolic, offsets: Symbolic, value: Symbolic, lanes: Any = None
) -> Symbolic:
    steps, stored = _offsets(builder, offsets), _stored(builder, buffer, value)
    position = _position(builder, buffer, index, lanes)
    builder.emit_effect(Op.SCATTER, buffer.data, position, steps, stored, *_masks(builder, lanes))
    return NONE


# Quads


def _first_byte(
    builder: Builder, buffer: Buffer, index: Symbolic, count: Symbolic | None = None
) -> list[Operand]:
    if (kind := buffer.data.type) not in BYTE_BUFFERS:
        raise RefusalError(
            f"quads need a buffer of int8 or uint8, but this one is {kind.dtype}; use load_int"
        )
    return [buffer.data, _position(builder, buffer, index, count)]


def _byte_counts(builder: Builder, count: Symbolic | None) -> list[Operand]:
    return [] if count is None else [builder.as_integer(count, "the count of bytes")]


def _load_quads(builder: Builder, buffer: Buffer, index: Symbolic, count: Any = None) -> Symbolic:
    place = _first_byte(builder, buffer, index, count)
    return builder.emit(Op.LOAD_QUADS, Type.INT_VECTOR, *place, *_byte_counts(builder, count))


def _splat_quad(builder: Builder, buffer: Buffer, index: Symbolic) -> Symbolic:
    return builder.emit(Op.SPLAT_QUAD, Type.INT_VECTOR, *_first_byte(builder, buffer, index))


def _store_quads(
    builder: Builder, buffer: Buffer, index: Symbolic, value: Symbolic, count: Any = None
) -> Symbolic:
    _require_writable(buffer)
    place = _first_byte(builder, buffer, index, count)
    quads = vectors.vector(builder, "store_quads", value, Type.INT_VECTOR)
    builder.emit_effect(Op.STORE_QUADS, *place, quads, *_byte_counts(builder, count))
    return NONE


ATTRIBUTES: dict[str, Callable[[Builder, Buffer], Symbolic]] = {
    "size": lambda builder, buffer: builder.emit(Op.SIZE, Type.INT, buffer.data),
    "shape": shape_of,
    "ndim": lambda builder, buffer: sequences.length(builder, shape_of(builder, buffer)),
}
METHODS: dict[str, Callable[..., Symbolic]] = {
    "load": _load(Type.VECTOR),
    "load_int": _load(Type.INT_VECTOR),
    "load_strided": _load_strided,
    "gather": _gather(Type.VECTOR),
    "gather_int": _gather(Type.INT_VECTOR),
    "store": _store,
    "stream": _stream,
    "scatter": _scatter,
    "load_quads": _load_quads,
    "splat_quad": _splat_quad,
    "store_quads": _store_quads,
    "prefetch": _prefetch,
    **{op.name.lower(): _atomic(op) for op in ATOMICS},
}
"""Each takes the builder, the buffer and the call's arguments."""
