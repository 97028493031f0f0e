"""Translate the accesses to buffers, and the block's own values."""

from opdock.kernels.ir import Instruction, Op, Type
from opdock.plugin import ALIGNMENT
from opdock_numba_fast.codegen import bounds
from opdock_numba_fast.codegen.elements import element_type, narrowed, widened
from opdock_numba_fast.codegen.lanes import first_lanes
from opdock_numba_fast.codegen.writer import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    LOCAL,
    LOCAL_BYTES,
    LOCAL_USED,
    Term,
    Writer,
    constant_lanes,
    int64,
    rule,
    splat_constant,
    vector_type,
    with_elements,
)

QUAD = 4
SECOND_LEVEL_CACHE = 2
_BLOCK_VALUES = {Op.BLOCK_INDEX: BLOCK_INDEX, Op.BLOCK_COUNT: BLOCK_COUNT, Op.LOCAL_BYTES: LOCAL_BYTES}
_ATOMICS = {
    Op.ATOMIC_ADD: {"f": "fadd", "i": "add", "u": "add"},
    Op.ATOMIC_MAX: {"f": "fmaximum", "i": "max", "u": "umax"},
    Op.ATOMIC_MIN: {"f": "fminimum", "i": "min", "u": "umin"},
    Op.ATOMIC_EXCHANGE: dict.fromkeys("fiu", "xchg"),
}
"""These are LLVM's names for each kind of dtype."""


# The block


@rule(*_BLOCK_VALUES)
def _block_value(out: Writer, instruction: Instruction) -> Term:
    return _BLOCK_VALUES[instruction.op]


@rule(Op.FREE_LOCAL_BYTES)
def _free_local_bytes(out: Writer, instruction: Instruction) -> Term:
    return out.intrinsic("usub.sat", "i64", LOCAL_BYTES, out.emit("i64", f"load i64, {LOCAL_USED}"))


@rule(Op.LOCAL)
def _local(out: Writer, instruction: Instruction, size: Term) -> list[Term]:
    (buffer,), used = instruction.results, out.emit("i64", f"load i64, {LOCAL_USED}")
    nbytes = out.binary("mul", size, buffer.type.dtype.itemsize)
    taken = out.binary("and", out.binary("add", nbytes, ALIGNMENT - 1), -ALIGNMENT)
    out.write(f"store {out.binary('add', used, taken)}, {LOCAL_USED}")
    return buffer_terms(out, out.offset(LOCAL, "i8", used), size, buffer.name or "local")


def buffer_terms(out: Writer, address: Term, size: Term, name: str) -> list[Term]:
    return [address, size, out.module.string(name)] if out.options.checks_bounds else [address, size]


@rule(Op.SIZE)
def _size(out: Writer, instruction: Instruction, address: Term) -> Term:
    return out.terms(instruction.operands[0])[1]


# Elements


class _Access:
    """Where an instruction's buffer and index lead."""

    def __init__(self, out: Writer, instruction: Instruction) -> None:
        buffer, index = instruction.operands[:2]
        self.buffer = buffer.type
        self.element = element_type(buffer.type)
        self.lanes_type = vector_type(out.width, self.element)
        self.align = f"align {buffer.type.dtype.itemsize}"
        self.address = out.offset(out.term(buffer), self.element, out.term(index))


@rule(Op.LOAD)
def _load(out: Writer, instruction: Instruction, *_: Term) -> Term:
    bounds.check_span(out, instruction, int64(1))
    at = _Access(out, instruction)
    return widened(out, out.emit(at.element, f"load {at.element}, {at.address}"), at.buffer)


@rule(Op.LOAD_CONSTANT)
def _load_constant(out: Writer, instruction: Instruction, *_: Term) -> Term:
    at = _Access(out, instruction)
    return widened(
        out, out.emit(at.element, f"load {at.element}, {at.address}, !invariant.load !{{}}"), at.buffer
    )


@rule(Op.STORE)
def _store(out: Writer, instruction: Instruction, address: Term, index: Term, value: Term) -> None:
    bounds.check_span(out, instruction, int64(1))
    at = _Access(out, instruction)
    out.write(f"store {narrowed(out, value, at.buffer)}, {at.address}")


@rule(Op.PREFETCH)
def _prefetch(out: Writer, instruction: Instruction, *_: Term) -> None:
    address = _Access(out, instruction).address
    out.write(f"call void @llvm.prefetch({address}, i32 0, i32 {SECOND_LEVEL_CACHE}, i32 1)")


@rule(*_ATOMICS)
def _atomic(out: Writer, instruction: Instruction, address: Term, index: Term, value: Term) -> Term:
    bounds.check_span(out, instruction, int64(1))
    at = _Access(out, instruction)
    name, operand = _ATOMICS[instruction.op][at.buffer.dtype.kind], narrowed(out, value, at.buffer)
    return widened(out, out.emit(at.element, f"atomicrmw {name} {at.address}, {operand} seq_cst"), at.buffer)


@rule(Op.ATOMIC_CAS)
def _compare_and_swap(
    out: Writer, instruction: Instruction, address: Term, index: Term, *values: Term
) -> Term:
    bounds.check_span(out, instruction, int64(1))
    at = _Access(out, instruction)
    word = f"i{8 * at.buffer.dtype.itemsize}"
    expected, new = (out.cast("bitcast", narrowed(out, value, at.buffer), word) for value in values)
    outcome = out.emit(f"{{{word}, i1}}", f"cmpxchg {at.address}, {expected}, {new} seq_cst seq_cst")
    old = out.emit(word, f"extractvalue {outcome}, 0")
    return widened(out, out.cast("bitcast", old, at.element), at.buffer)


# Consecutive lanes


def _load_lanes(out: Writer, at: _Access, loaded_type: str, mask: Term | None) -> Term:
    if mask is None:
        return out.emit(loaded_type, f"load {loaded_type}, {at.address}, {at.align}")
    zeros = Term(loaded_type, "zeroinitializer")
    return out.intrinsic("masked.load", loaded_type, f"ptr {at.align} {at.address.name}", mask, zeros)


def _store_lanes(out: Writer, at: _Access, stored: Term, mask: Term | None) -> None:
    if mask is None:
        out.write(f"store {stored}, {at.address}, {at.align}")
    else:
        out.write(f"call void @llvm.masked.store({stored}, ptr {at.align} {at.address.name}, {mask})")


def _checked_row(out: Writer, instruction: Instruction, mask: Term | None) -> _Access:
    if mask is None:
        bounds.check_span(out, instruction, int64(out.width))
    else:
        bounds.check_row(out, instruction, mask)
    return _Access(out, instruction)


@rule(Op.LOAD_VECTOR)
def _load_vector(
    out: Writer, instruction: Instruction, address: Term, index: Term, mask: Term | None = None
) -> Term:
    at = _checked_row(out, instruction, mask)
    return widened(out, _load_lanes(out, at, at.lanes_type, mask), at.buffer)


@rule(Op.STORE_VECTOR)
def _store_vector(
    out: Writer, instruction: Instruction, address: Term, index: Term, value: Term, mask: Term | None = None
) -> None:
    at = _checked_row(out, instruction, mask)
    _store_lanes(out, at, narrowed(out, value, at.buffer), mask)


@rule(Op.STREAM)
def _stream(out: Writer, instruction: Instruction, address: Term, index: Term, value: Term) -> None:
    at = _checked_row(out, instruction, None)
    stored, nbytes = narrowed(out, value, at.buffer), out.width * at.buffer.dtype.itemsize
    misalignment = out.binary("and", out.cast("ptrtoint", at.address, "i64"), nbytes - 1)
    aligned, otherwise, done = (out.new_label() for _ in range(3))
    out.branch_seldom(out.compare("icmp ne", misalignment, 0), otherwise, aligned)
    out.start(aligned)
    out.write(f"store {stored}, {at.address}, align {nbytes}, !nontemporal !{{i32 1}}")
    out.write('call void asm sideeffect "", ""()')  # or else LLVM merges the two stores into a plain one
    out.write(f"br label %{done}")
    out.start(otherwise)
    _store_lanes(out, at, stored, None)
    out.write(f"br label %{done}")
    out.start(done)


# Lanes that lie apart


def _scattered(
    out: Writer, instruction: Instruction, offsets: Term, mask: Term | None
) -> tuple[_Access, str]:
    """Return the access, and the arguments that give LLVM each lane's address and the mask."""
    mask = mask or splat_constant(with_elements(offsets, "i1"), 1)
    offsets = out.cast("sext", offsets, with_elements(offsets, "i64"))
    bounds.check_lanes(out, instruction, offsets, mask)
    at = _Access(out, instruction)
    addresses = out.offset(at.address, at.element, offsets)
    return at, f"{addresses.type} {at.align} {addresses.name}, {mask}"


@rule(Op.GATHER, Op.LOAD_STRIDED)
def _gather(
    out: Writer, instruction: Instruction, address: Term, index: Term, offsets: Term, mask: Term | None = None
) -> Term:
    if instruction.op is Op.LOAD_STRIDED:
        offsets = out.binary("mul", out.splat(offsets), constant_lanes("i64", range(out.width)))
    at, arguments = _scattered(out, instruction, offsets, mask)
    loaded = out.intrinsic("masked.gather", at.lanes_type, arguments, Term(at.lanes_type, "zeroinitializer"))
    return widened(out, loaded, at.buffer)


@rule(Op.SCATTER)
def _scatter(
    out: Writer,
    instruction: Instruction,
    address: Term,
    index: Term,
    offsets: Term,
    value: Term,
    mask: Term | None = None,
) -> None:
    at, arguments = _scattered(out, instruction, offsets, mask)
    out.write(f"call void @llvm.masked.scatter({narrowed(out, value, at.buffer)}, {arguments})")


# Quads


def _checked_bytes(out: Writer, instruction: Instruction, count: Term | None) -> tuple[_Access, Term | None]:
    nbytes = QUAD * out.width
    bounds.check_span(out, instruction, out.clamp(count, 0, nbytes) if count else int64(nbytes))
    return _Access(out, instruction), first_lanes(out, count, nbytes) if count else None


@rule(Op.LOAD_QUADS)
def _load_quads(
    out: Writer, instruction: Instruction, address: Term, index: Term, count: Term | None = None
) -> Term:
    at, mask = _checked_bytes(out, instruction, count)
    loaded = _load_lanes(out, at, vector_type(QUAD * out.width, "i8"), mask)
    return out.cast("bitcast", loaded, *out.llvm_types(Type.INT_VECTOR))


@rule(Op.STORE_QUADS)
def _store_quads(
    out: Writer, instruction: Instruction, address: Term, index: Term, quads: Term, count: Term | None = None
) -> None:
    at, mask = _checked_bytes(out, instruction, count)
    _store_lanes(out, at, out.cast("bitcast", quads, vector_type(QUAD * out.width, "i8")), mask)


@rule(Op.SPLAT_QUAD)
def _splat_quad(out: Writer, instruction: Instruction, *_: Term) -> Term:
    bounds.check_span(out, instruction, int64(QUAD))
    return out.splat(_load_lanes(out, _Access(out, instruction), "i32", None))
