"""Translate the operations that make vectors, that work across their lanes, or that keep them in tables."""

import numpy as np

from opdock.kernels.ir import Constant, Instruction, Op
from opdock_numba_fast.codegen.writer import (
    Term,
    Writer,
    constant_lanes,
    int64,
    is_float,
    lane_count,
    rule,
    splat_constant,
    vector_type,
    with_elements,
)

LANE_BYTES = 4


@rule(Op.SPLAT)
def _splat(out: Writer, instruction: Instruction, scalar: Term) -> Term:
    known = instruction.operands[0]
    if not is_float(instruction):
        return out.splat(out.cast("trunc", scalar, "i32"))
    if not isinstance(known, Constant):
        return out.splat(out.cast("fptrunc", scalar, "float"))
    with np.errstate(all="ignore"):
        return splat_constant(vector_type(out.width, "float"), float(np.float32(known.value)))


def first_lanes(out: Writer, count: Term, width: int) -> Term:
    """Return a mask of `width` lanes that is true in the first `count`, for any int64 count."""
    limit = out.splat(out.cast("trunc", out.clamp(count, 0, width), "i32"), width)
    return out.compare("icmp slt", constant_lanes("i32", range(width)), limit)


@rule(Op.FIRST_LANES)
def _first_lanes(out: Writer, instruction: Instruction, count: Term) -> Term:
    return first_lanes(out, count, out.width)


@rule(Op.LANE_NUMBERS)
def _lane_numbers(out: Writer, instruction: Instruction) -> Term:
    return constant_lanes("i32", range(out.width))


def _as_scalar(out: Writer, instruction: Instruction, vector: Term, lane: Term) -> Term:
    element = out.emit("float" if is_float(instruction) else "i32", f"extractelement {vector}, {lane}")
    return out.cast("fpext", element, "double") if is_float(instruction) else out.cast("sext", element, "i64")


rule(Op.LANE)(_as_scalar)


@rule(Op.MAXIMUM, Op.MINIMUM)
def _extreme(out: Writer, instruction: Instruction, a: Term, b: Term) -> Term:
    is_least = instruction.op is Op.MINIMUM
    if not is_float(instruction):
        return out.intrinsic("smin" if is_least else "smax", a.type, a, b)
    ordinary = out.select(out.compare("fcmp olt" if is_least else "fcmp ogt", a, b), a, b)
    return out.select(out.compare("fcmp uno", a, a), a, ordinary)


@rule(Op.SUM_LANES, Op.MAX_LANES)
def _reduce(out: Writer, instruction: Instruction, vector: Term) -> Term:
    is_sum = instruction.op is Op.SUM_LANES
    if is_sum and not is_float(instruction):
        return out.intrinsic(
            "vector.reduce.add", "i64", out.cast("sext", vector, with_elements(vector, "i64"))
        )
    while half := lane_count(vector) // 2:
        low, high = (out.shuffle(vector, vector, range(start, start + half)) for start in (0, half))
        combined = out.binary("fadd", low, high) if is_sum else _extreme(out, instruction, low, high)
        assert isinstance(combined, Term)
        vector = combined
    return _as_scalar(out, instruction, vector, int64(0))


def _shifted(out: Writer, vector: Term, distance: int, fill: Term) -> Term:
    width = out.width
    sources = [lane - distance if 0 <= lane - distance < width else width + lane for lane in range(width)]
    return out.shuffle(vector, fill, sources)


@rule(Op.SHIFT_LANES)
def _shift_lanes(out: Writer, instruction: Instruction, vector: Term, distance: Term, fill: Term) -> Term:
    if isinstance(known := instruction.operands[1], Constant):
        return _shifted(out, vector, known.value, fill)
    # The result is a window on three vectors in a row. Where LLVM finds the distance, it makes a shuffle.
    row = out.allocate(f"[3 x {vector.type}]")
    for position, each in enumerate((fill, vector, fill)):
        out.write(f"store {each}, {out.offset(row, vector.type, int64(position))}")
    start = out.binary("sub", int64(out.width), out.clamp(distance, -out.width, out.width))
    return out.emit(vector.type, f"load {vector.type}, {out.offset(row, 'i32', start)}, align {LANE_BYTES}")


@rule(Op.CUMSUM_LANES)
def _cumsum_lanes(out: Writer, instruction: Instruction, vector: Term) -> Term:
    name, neutral = ("fadd", -0.0) if is_float(instruction) else ("add", 0)  # adding 0.0 would change -0.0
    for doublings in range(out.width.bit_length() - 1):
        vector = out.binary(
            name, vector, _shifted(out, vector, 2**doublings, splat_constant(vector.type, neutral))
        )
    return vector


@rule(Op.INTERLEAVE)
def _interleave(out: Writer, instruction: Instruction, a: Term, b: Term) -> list[Term]:
    order = [lane // 2 + lane % 2 * out.width for lane in range(2 * out.width)]
    return [out.shuffle(a, b, order[: out.width]), out.shuffle(a, b, order[out.width :])]


@rule(Op.POWER_OF_TWO)
def _power_of_two(out: Writer, instruction: Instruction, exponents: Term) -> Term:
    # Adding 1.5 * 2**23 + 127 leaves the biased exponent in the low bits.
    bits = out.cast("bitcast", out.binary("fadd", exponents, 12583039.0), with_elements(exponents, "i32"))
    return out.cast("bitcast", out.binary("shl", bits, 23), exponents.type)


# A table of registers is stack memory, which LLVM moves to registers once it has unrolled the loops over it.


@rule(Op.REGISTERS)
def _registers(out: Writer, instruction: Instruction, count: Term) -> Term:
    (element,) = out.llvm_types(instruction.results[0].type.element)
    table_type = f"[{instruction.attribute} x {element}]"
    table = out.allocate(table_type)
    nbytes = out.binary("mul", count, LANE_BYTES * out.width)
    out.write(f"call void @llvm.memset({table}, i8 0, {nbytes}, i1 false)")
    return table


@rule(Op.GET_REGISTER)
def _get_register(out: Writer, instruction: Instruction, table: Term, number: Term) -> Term:
    (element,) = out.llvm_types(instruction.results[0].type)
    return out.emit(element, f"load {element}, {out.offset(table, element, number)}")


@rule(Op.SET_REGISTER)
def _set_register(out: Writer, instruction: Instruction, table: Term, number: Term, vector: Term) -> None:
    out.write(f"store {vector}, {out.offset(table, vector.type, number)}")
