"""Translate arithmetic, comparisons, choices and conversions, on scalars and on vectors alike."""

from opdock.kernels.ir import Constant, Instruction, Op, Type
from opdock_numba_fast.codegen.writer import (
    Term,
    Writer,
    int64,
    is_float,
    rule,
    splat_constant,
    with_elements,
)

LONGEST_CHAIN = 16
"""A choice among more constants than this is a load from a table."""

_ARITHMETIC = {Op.ADD: "add", Op.SUBTRACT: "sub", Op.MULTIPLY: "mul", Op.DIVIDE: "div"}
_ON_BITS = {
    Op.WRAPPING_ADD: "add",
    Op.WRAPPING_SUBTRACT: "sub",
    Op.WRAPPING_MULTIPLY: "mul",
    Op.AND: "and",
    Op.OR: "or",
    Op.XOR: "xor",
}
_PREDICATES = {
    Op.EQUAL: ("icmp eq", "fcmp oeq"),
    Op.NOT_EQUAL: ("icmp ne", "fcmp une"),
    Op.LESS: ("icmp slt", "fcmp olt"),
    Op.LESS_EQUAL: ("icmp sle", "fcmp ole"),
    Op.GREATER: ("icmp sgt", "fcmp ogt"),
    Op.GREATER_EQUAL: ("icmp sge", "fcmp oge"),
}
_EXACT_FUNCTIONS = {
    Op.SQRT: "sqrt",
    Op.FLOOR: "floor",
    Op.CEIL: "ceil",
    Op.ROUND: "rint",
    Op.COPYSIGN: "copysign",
    Op.FMA: "fma",
}
_C_FUNCTIONS = Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.LOG2, Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.POW, Op.FMOD


@rule(*_ARITHMETIC)
def _arithmetic(out: Writer, instruction: Instruction, left: Term, right: Term) -> Term:
    name = _ARITHMETIC[instruction.op]
    if is_float(instruction):
        return out.binary(f"f{name}", left, right)
    return out.binary(f"{name} nsw" if left.type == "i64" else name, left, right)


@rule(*_ON_BITS)
def _on_bits(out: Writer, instruction: Instruction, left: Term, right: Term) -> Term:
    return out.binary(_ON_BITS[instruction.op], left, right)


@rule(Op.NOT)
def _not(out: Writer, instruction: Instruction, value: Term) -> Term:
    return out.binary("xor", value, -1)


@rule(Op.SHIFT_LEFT, Op.SHIFT_RIGHT)
def _shift(out: Writer, instruction: Instruction, value: Term, count: Term) -> Term:
    return out.binary("shl" if instruction.op is Op.SHIFT_LEFT else "ashr", value, count)


@rule(Op.NEGATE)
def _negate(out: Writer, instruction: Instruction, value: Term) -> Term:
    if is_float(instruction):
        return out.emit(value.type, f"fneg {value}")
    return out.binary("sub", splat_constant(value.type, 0), value)


@rule(Op.ABSOLUTE)
def _absolute(out: Writer, instruction: Instruction, value: Term) -> Term:
    if is_float(instruction):
        return out.intrinsic("fabs", value.type, value)
    return out.intrinsic("abs", value.type, value, "i1 false")


@rule(Op.FLOOR_DIVIDE, Op.MODULO)
def _divide_integers(out: Writer, instruction: Instruction, dividend: Term, divisor: Term) -> Term:
    is_quotient, known = instruction.op is Op.FLOOR_DIVIDE, instruction.operands[1]
    if isinstance(known, Constant) and known.value > 0 and known.value.bit_count() == 1:
        bits = known.value.bit_length() - 1
        return (
            out.binary("ashr", dividend, bits)
            if is_quotient
            else out.binary("and", dividend, known.value - 1)
        )
    if isinstance(known, Constant):
        return _divide_signed(out, dividend, divisor, is_quotient)
    # Kernels mostly divide indices by sizes, for which one unsigned division gives both results.
    signed, unsigned, done = (out.new_label() for _ in range(3))
    out.branch_seldom(out.compare("icmp slt", out.binary("or", dividend, divisor), 0), signed, unsigned)
    incoming = []
    for label in (unsigned, signed):
        out.start(label)
        if label == signed:
            result = _divide_signed(out, dividend, divisor, is_quotient)
        else:
            result = out.binary("udiv" if is_quotient else "urem", dividend, divisor)
        incoming.append(f"[{result.name}, %{label}]")
        out.write(f"br label %{done}")
    out.start(done)
    return out.emit("i64", f"phi i64 {', '.join(incoming)}")


def _divide_signed(out: Writer, dividend: Term, divisor: Term, is_quotient: bool) -> Term:
    # Dividing the lowest integer by -1 would end the process.
    is_minus_one = out.compare("icmp eq", divisor, -1)
    safe = out.select(is_minus_one, int64(1), divisor)
    remainder = out.binary("srem", dividend, safe)
    # The processor rounds towards zero, which is one too high where the signs differ.
    signs_differ = out.compare("icmp slt", out.binary("xor", remainder, divisor), 0)
    is_too_high = out.binary("and", signs_differ, out.compare("icmp ne", remainder, 0))
    if not is_quotient:
        return out.binary("add", remainder, out.select(is_too_high, divisor, int64(0)))
    quotient = out.binary("add", out.binary("sdiv", dividend, safe), out.cast("sext", is_too_high, "i64"))
    return out.select(is_minus_one, out.binary("sub", int64(0), dividend), quotient)


@rule(Op.RANGE_LENGTH)
def _range_length(out: Writer, instruction: Instruction, start: Term, stop: Term, step: Term) -> Term:
    rises = out.compare("icmp sgt", step, 0)
    low, high = out.select(rises, start, stop), out.select(rises, stop, start)
    span = out.binary("sub", out.binary("sub", high, low), 1)  # as an unsigned number, it cannot overflow
    steps = out.binary("udiv", span, out.intrinsic("abs", "i64", step, "i1 false"))
    return out.select(out.compare("icmp slt", low, high), out.binary("add", steps, 1), int64(0))


@rule(*_PREDICATES)
def _compare(out: Writer, instruction: Instruction, left: Term, right: Term) -> Term:
    return out.compare(_PREDICATES[instruction.op][is_float(instruction)], left, right)


@rule(Op.SELECT)
def _select(out: Writer, instruction: Instruction, condition: Term, *_: Term) -> list[Term]:
    pairs = zip(*map(out.terms, instruction.operands[1:]), strict=True)
    return [out.select(condition, if_true, if_false) for if_true, if_false in pairs]


@rule(Op.PICK)
def _pick(out: Writer, instruction: Instruction, index: Term, *terms: Term) -> Term | list[Term]:
    options = instruction.operands[1:]
    if len(options) > LONGEST_CHAIN and all(isinstance(x, Constant) and x.type.is_scalar for x in options):
        element = terms[0].type
        table = out.module.constant(f"[{len(terms)} x {element}] [{', '.join(map(str, terms))}]")
        return out.emit(element, f"load {element}, {out.offset(table, element, index)}")
    chosen = out.terms(options[0])
    for position, option in enumerate(options[1:], 1):
        is_this = out.compare("icmp eq", index, position)
        chosen = [out.select(is_this, new, old) for new, old in zip(out.terms(option), chosen, strict=True)]
    return chosen


@rule(Op.CONVERT)
def _convert(out: Writer, instruction: Instruction, value: Term) -> Term:
    source, (result_type,) = instruction.operands[0].type, out.llvm_types(instruction.results[0].type)
    if source is Type.FLOAT:
        return out.intrinsic("fptosi.sat", result_type, value)
    if source is not Type.VECTOR:
        return out.cast("zext" if source is Type.BOOL else "sitofp", value, result_type)
    # On x86, LLVM would convert with saturation lane by lane.
    converted = out.cast("fptosi", value, result_type)
    for predicate, limit, result in (
        ("oge", 2.0**31, 2**31 - 1),
        ("olt", -(2.0**31), -(2**31)),
        ("uno", 0.0, 0),
    ):
        is_beyond = out.compare(f"fcmp {predicate}", value, limit)
        converted = out.select(is_beyond, splat_constant(result_type, result), converted)
    return converted


@rule(Op.BIT_CAST)
def _bit_cast(out: Writer, instruction: Instruction, value: Term) -> Term:
    return out.cast("bitcast", value, with_elements(value, "i32" if is_float(instruction) else "float"))


@rule(*_EXACT_FUNCTIONS)
def _exact_function(out: Writer, instruction: Instruction, *arguments: Term) -> Term:
    return out.intrinsic(_EXACT_FUNCTIONS[instruction.op], arguments[0].type, *arguments)


@rule(*_C_FUNCTIONS)
def _c_function(out: Writer, instruction: Instruction, *arguments: Term) -> Term:
    """Call what Python calls. `nobuiltin` keeps LLVM from putting a function with other last bits there."""
    name, parameters = instruction.op.name.lower(), ", ".join(["double"] * len(arguments))
    out.module.declare(f"declare double @{name}({parameters}) nobuiltin nounwind willreturn memory(none)")
    return out.emit("double", f"call double @{name}({', '.join(map(str, arguments))})")
