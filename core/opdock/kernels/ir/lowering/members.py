"""Lower attributes and subscripts, by the kind of value that they are taken from."""

from typing import Any

from opdock.kernels.ir.lowering import blocks, buffers, registers, sequences, vectors
from opdock.kernels.ir.lowering.builder import Builder
from opdock.kernels.ir.lowering.symbolic import (
    BLOCK,
    PRINTABLE,
    Buffer,
    Items,
    Method,
    Range,
    RefusalError,
    Registers,
    Shape,
    Static,
    Symbolic,
    constant,
    describe,
)
from opdock.kernels.language.blocks import BLOCK_ATTRIBUTES, BUFFER_ATTRIBUTES
from opdock.kernels.language.freezing import FrozenModule
from opdock.plugin import LanguagePart


def attribute(builder: Builder, owner: Symbolic, name: str) -> Any:
    """Return an attribute or a method of a value."""
    names: tuple[str, ...] = ()
    match owner:
        case Static(FrozenModule(_, members)) if name in members:
            return constant(members[name])
        case Buffer() if name in (names := BUFFER_ATTRIBUTES):
            return (
                buffers.ATTRIBUTES[name](builder, owner)
                if name in buffers.ATTRIBUTES
                else Method(owner, name)
            )
        case Range() if name in (names := Range.PARTS):
            return getattr(owner, name)
        case Items(values, named) if named and name in (names := named._fields):
            builder.need(LanguagePart.EXTENDED_SYNTAX)
            return values[names.index(name)]
        case _ if owner is BLOCK and name in (names := BLOCK_ATTRIBUTES):
            return blocks.ATTRIBUTES[name](builder) if name in blocks.ATTRIBUTES else Method(owner, name)
        case _ if owner is PRINTABLE or (vectors.has_lanes(owner) and name == "lanes"):
            return builder.printable()
        case Static(str()) if name == "format":
            return builder.printable()
    remedy = f"it has {', '.join(names)}" if names else "check that it is taken from the right value"
    if vectors.has_lanes(owner):
        remedy = "for vectors, call the functions of od.lang"
    raise RefusalError(f"{describe(owner)} has no attribute {name}; {remedy}")


def read_item(builder: Builder, container: Symbolic, index: Symbolic) -> Any:
    if isinstance(container, Buffer):
        return buffers.read(builder, container, index)
    if isinstance(container, Registers):
        return registers.read(builder, container, index)
    if isinstance(container, Items | Shape):
        return sequences.item(builder, container, index)
    if vectors.has_lanes(container):
        return vectors.lane(builder, container, index)
    if container is PRINTABLE:
        return builder.printable()
    raise RefusalError(
        f"{describe(container)} has no items; index a buffer, as in x[i] or x[i, j], or a tuple"
    )


def write_item(builder: Builder, container: Symbolic, index: Symbolic, value: Symbolic) -> None:
    if isinstance(container, Buffer):
        buffers.write(builder, container, index, value)
    elif isinstance(container, Registers):
        registers.write(builder, container, index, value)
    else:
        remedy = "store in a buffer, as in y[i] or y[i, j], which may be one from block.local"
        if vectors.has_lanes(container):
            remedy = "change a lane with lang.where(block.lane_numbers() == lane, value, vector)"
        raise RefusalError(f"{describe(container)} has no items to assign; {remedy}")
