"""Lower what tuples, shapes and ranges have in common: a length, items, and loops over them."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

from opdock.kernels.ir.lowering.builder import Builder, require_one_kind
from opdock.kernels.ir.lowering.scalars import binary, is_outside
from opdock.kernels.ir.lowering.symbolic import (
    FALSE,
    ONE,
    ZERO,
    Buffer,
    Hole,
    Items,
    ParallelIterator,
    ParallelRange,
    Range,
    RangeIterator,
    RefusalError,
    SequenceIterator,
    Shape,
    Symbolic,
    describe,
    integer,
)
from opdock.kernels.ir.lowering.templates import filled, joined
from opdock.kernels.ir.nodes import Constant, Operand
from opdock.kernels.ir.operations import Op
from opdock.kernels.ir.types import Type

Iterator = RangeIterator | ParallelIterator | SequenceIterator


def length(builder: Builder, sequence: Items | Shape | Range) -> Operand:
    if isinstance(sequence, Items):
        return integer(len(sequence.values))
    if isinstance(sequence, Shape):
        return builder.emit(Op.SIZE, Type.INT, sequence.extents)
    return builder.emit(Op.RANGE_LENGTH, Type.INT, *sequence.parts())


def item(builder: Builder, sequence: Items | Shape, index: Symbolic) -> Any:
    """Return the item at an index, which counts from the end if it is negative."""
    position = builder.as_integer(index, "the index into a tuple or a shape")
    count = length(builder, sequence)
    position = builder.select(
        binary(builder, "<", position, ZERO), binary(builder, "+", position, count), position
    )
    is_wrong = is_outside(builder, position, ZERO, count)
    if isinstance(sequence, Items) and (
        not sequence.values or (type(is_wrong) is Constant and is_wrong.value)
    ):
        builder.fail("IndexError: tuple index out of range")
    builder.fail_if(is_wrong, "IndexError: tuple index out of range")
    return item_in_range(builder, sequence, position)


def item_in_range(builder: Builder, sequence: Items | Shape, position: Operand) -> Any:
    if isinstance(sequence, Shape):
        return builder.emit(Op.LOAD_CONSTANT, Type.INT, sequence.extents, position)
    if type(position) is Constant:
        return sequence.values[position.value]
    template = require_one_kind(
        reduce(joined, sequence.values),
        "a tuple that is looped over, or indexed by a variable, must hold values of one kind, but this gives",
    )
    columns = zip(*(builder.operands_for(template, value) for value in sequence.values), strict=True)
    return filled(template, iter([builder.emit(Op.PICK, each[0].type, position, *each) for each in columns]))


def unpacked(builder: Builder, value: Symbolic, count: int) -> tuple[Any, ...]:
    """Return the items of a value that must have `count` of them."""
    if isinstance(value, Shape):
        ndim = length(builder, value)
        builder.fail_if(
            binary(builder, "!=", ndim, integer(count)),
            f"ValueError: a shape of {{}} axes is unpacked into {count} variables; reshape the tensor",
            ndim,
        )
        return tuple(item_in_range(builder, value, integer(axis)) for axis in range(count))
    if not isinstance(value, Items) or len(value.values) != count:
        raise RefusalError(f"{describe(value)} is unpacked into {count} variables; give a tuple of {count}")
    return value.values


def reversed_range(builder: Builder, indices: Range) -> Range:
    """Return a range with the same items, the last first."""
    steps = binary(builder, "-", length(builder, indices), ONE)
    # The distance may not fit int64, though the last item does.
    distance = builder.emit(Op.WRAPPING_MULTIPLY, Type.INT, steps, indices.step)
    last = builder.emit(Op.WRAPPING_ADD, Type.INT, indices.start, distance)
    stop, step = (binary(builder, "-", each, indices.step) for each in (indices.start, ZERO))
    return Range(last, stop, step)


def iterator_over(builder: Builder, value: Symbolic) -> Iterator:
    if isinstance(value, Items | Shape):
        return SequenceIterator(ZERO, value)
    if isinstance(value, ParallelRange):
        return ParallelIterator(ZERO, length(builder, value.range), value.range)
    if not isinstance(value, Range):
        remedy = "range(x.size)" if isinstance(value, Buffer) else "a range or a tuple"
        raise RefusalError(f"{describe(value)} cannot be iterated; loop over {remedy}")
    # With any other step, the position after the last might overflow, so the items are counted.
    has_unit_step = value.step == ONE
    limit = value.stop if has_unit_step else length(builder, value)
    return RangeIterator(value.start, limit, value.step, has_unit_step)


def iterator_template(iterator: Iterator) -> Iterator:
    """Return the template that an iterator fits in every turn of its loop."""
    if isinstance(iterator, RangeIterator) and not iterator.has_unit_step:
        iterator = replace(iterator, limit=Hole(Type.INT))
    return replace(iterator, position=Hole(Type.INT))


def advance(builder: Builder, iterator: Iterator) -> tuple[Operand, Callable[[], tuple[Iterator, Any]]]:
    """Return whether an item is left, and a function that then gives the advanced iterator and the item."""
    position = iterator.position

    def by_one() -> Any:
        return replace(iterator, position=binary(builder, "+", position, ONE))

    if isinstance(iterator, SequenceIterator):
        count, sequence = length(builder, iterator.sequence), iterator.sequence
        has_item = FALSE if count == ZERO else binary(builder, "<", position, count)
        return has_item, lambda: (by_one(), item_in_range(builder, sequence, position))
    if isinstance(iterator, ParallelIterator):
        start, step = iterator.range.start, iterator.range.step

        def index() -> Any:
            if step == ONE:
                return binary(builder, "+", start, position)
            distance = builder.emit(Op.WRAPPING_MULTIPLY, Type.INT, position, step)
            return builder.emit(Op.WRAPPING_ADD, Type.INT, start, distance)

        return binary(builder, "<", position, iterator.count), lambda: (by_one(), index())
    limit, step = iterator.limit, iterator.step
    if iterator.has_unit_step:
        return binary(builder, "<", position, limit), lambda: (by_one(), position)

    def by_step() -> tuple[Iterator, Any]:
        following = builder.emit(Op.WRAPPING_ADD, Type.INT, position, step)
        return replace(iterator, position=following, limit=binary(builder, "-", limit, ONE)), position

    return binary(builder, "!=", limit, ZERO), by_step
