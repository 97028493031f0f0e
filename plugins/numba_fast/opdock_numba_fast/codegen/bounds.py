"""Write the checks of `OPDOCK_CHECK=bounds`. Without that setting, these functions write nothing."""

from opdock.kernels.ir import Instruction, Op
from opdock_numba_fast import abi
from opdock_numba_fast.codegen.writer import Term, Writer, constant_lanes, int64, lane_count, rule

_READS = Op.LOAD, Op.LOAD_VECTOR, Op.LOAD_STRIDED, Op.GATHER, Op.LOAD_QUADS, Op.SPLAT_QUAD
_WRITES = Op.STORE, Op.STORE_VECTOR, Op.STREAM, Op.SCATTER, Op.STORE_QUADS


def check_span(out: Writer, instruction: Instruction, count: Term) -> None:
    """Check an access to `count` consecutive elements, from the instruction's index on."""
    if not out.options.checks_bounds:
        return
    size, index = out.terms(instruction.operands[0])[1], out.term(instruction.operands[1])
    # This leaves one comparison for each access, since a negative index counts as a huge one.
    limit = out.intrinsic("usub.sat", "i64", size, out.binary("sub", count, 1))
    is_outside = out.binary("and", out.compare("icmp uge", index, limit), out.compare("icmp sgt", count, 0))
    with out.failing_if(is_outside):
        _report(out, instruction, out.select(out.compare("icmp uge", index, size), index, size))


def check_row(out: Writer, instruction: Instruction, mask: Term) -> None:
    """Check the consecutive lanes of a mask. They are looked at only if a whole vector would not fit."""
    if not out.options.checks_bounds:
        return
    size, index = out.terms(instruction.operands[0])[1], out.term(instruction.operands[1])
    limit = out.intrinsic("usub.sat", "i64", size, int64(out.width - 1))
    near_an_end, done = out.new_label(), out.new_label()
    out.branch_seldom(out.compare("icmp uge", index, limit), near_an_end, done)
    out.start(near_an_end)
    check_lanes(out, instruction, constant_lanes("i64", range(out.width)), mask)
    out.write(f"br label %{done}")
    out.start(done)


def check_lanes(out: Writer, instruction: Instruction, offsets: Term, mask: Term) -> None:
    """Check the lanes of a mask, which lie at these int64 offsets from the index."""
    if not out.options.checks_bounds:
        return
    size, index = out.terms(instruction.operands[0])[1], out.term(instruction.operands[1])
    indices = out.binary("add", out.splat(index), offsets)
    outside = out.binary("and", mask, out.compare("icmp uge", indices, out.splat(size)))
    bits = out.cast("bitcast", outside, f"i{lane_count(outside)}")
    with out.failing_if(out.compare("icmp ne", bits, 0)):
        first = out.intrinsic("cttz", bits.type, bits, "i1 false")
        _report(out, instruction, out.emit("i64", f"extractelement {indices}, {first}"))


def _report(out: Writer, instruction: Instruction, index: Term) -> None:
    op, (_, size, name) = instruction.op, out.terms(instruction.operands[0])
    access = "read" if op in _READS else "write" if op in _WRITES else op.name.lower()
    out.fail(
        f"{abi.CHECK_MARK}out-of-bounds {access} of {abi.NAME_MARK}[{abi.VALUE_MARK}]; "
        f"it has {abi.VALUE_MARK} elements, and indices do not wrap around",
        [name, index, size],
    )


@rule(Op.ASSUME_IN_RANGE)
def _check_index(out: Writer, instruction: Instruction, index: Term, extent: Term, *_: Term) -> None:
    if not out.options.checks_bounds:
        return
    names = [out.terms(buffer)[2] for buffer in instruction.operands[2:]]
    subject = f"{instruction.attribute} of {abi.NAME_MARK}" if names else instruction.attribute
    with out.failing_if(out.compare("icmp uge", index, extent)):
        out.fail(
            f"{abi.CHECK_MARK}out-of-bounds index {abi.VALUE_MARK} into {subject}; "
            f"the size there is {abi.VALUE_MARK}, and indices do not wrap around",
            [index, *names, extent],
        )
