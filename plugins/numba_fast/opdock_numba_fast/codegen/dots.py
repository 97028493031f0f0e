"""Translate the dot products of bytes to each processor's own instructions.

LLVM does not find those by itself. Every form is exact, so all give the same bits.
"""

from collections.abc import Callable

from opdock.kernels.ir import Instruction, Op
from opdock_numba_fast.codegen.writer import Term, Writer, lane_count, rule, splat_constant, vector_type
from opdock_numba_fast.machine import Processor

Form = Callable[[Writer, Op, Term, Term, Term], Term]
"""It takes the sums and the two factors, all as int32 lanes that fill one of the processor's registers."""

TOP_BITS = -0x7F7F7F80
"""This is 0x80808080 as an int32: 128 in each unsigned byte, and -128 in each signed one."""
_MULTIPLY_WORDS = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_MULTIPLY_BYTES = {4: "x86.ssse3.pmadd.ub.sw.128", 8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}


@rule(Op.DOT_U8, Op.DOT_S8, Op.DOT_SMALL)
def _dot(out: Writer, instruction: Instruction, *operands: Term) -> Term:
    form, most_lanes = _best_form(out.options.processor, out.width)
    lanes = min(most_lanes, out.width)
    pieces = [
        form(out, instruction.op, *(out.shuffle(x, x, range(start, start + lanes)) for x in operands))
        for start in range(0, out.width, lanes)
    ]
    while len(pieces) > 1:
        both = range(2 * lane_count(pieces[0]))
        pieces = [out.shuffle(low, high, both) for low, high in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def _best_form(processor: Processor, width: int) -> tuple[Form, int]:
    """Return the fastest form, and the most lanes that it takes at once."""
    if processor.has("avx512vnni", "avx512vl"):
        return _with_vnni, 16
    if processor.has("avxvnni"):
        return _with_vnni, 8
    if processor.has("ssse3"):
        return _with_words, 16 if processor.has("avx512bw") else 8 if processor.has("avx2") else 4
    if processor.has("dotprod"):
        return _with_sdot, 4
    return _plain, width


def _split(out: Writer, quads: Term, bits: int) -> Term:
    """Return int32 lanes as more lanes of fewer bits."""
    return out.cast("bitcast", quads, vector_type(lane_count(quads) * 32 // bits, f"i{bits}"))


def _with_other_sign(out: Writer, name: str, sums: Term, a: Term, b: Term, *, is_native: bool) -> Term:
    """Call a dot instruction, whose first factor has the wanted signedness only if `is_native`.

    Flipping a byte's top bit and reading it with the other signedness adds to it what the instruction reads
    in a byte of 0x80. A second product takes that away again.
    """

    def dot(start: Term, first: Term) -> Term:
        return out.intrinsic(name, start.type, start, _split(out, first, 8), _split(out, b, 8))

    if is_native:
        return dot(sums, a)
    excess = dot(splat_constant(sums.type, 0), splat_constant(a.type, TOP_BITS))
    return out.binary("sub", dot(sums, out.binary("xor", a, TOP_BITS)), excess)


def _with_vnni(out: Writer, op: Op, sums: Term, a: Term, b: Term) -> Term:
    name = f"x86.avx512.vpdpbusd.{32 * lane_count(sums)}"
    return _with_other_sign(out, name, sums, a, b, is_native=op is not Op.DOT_S8)


def _with_sdot(out: Writer, op: Op, sums: Term, a: Term, b: Term) -> Term:
    if op is not Op.DOT_S8 and out.options.processor.has("i8mm"):
        return _with_other_sign(out, "aarch64.neon.usdot", sums, a, b, is_native=True)
    return _with_other_sign(out, "aarch64.neon.sdot", sums, a, b, is_native=op is Op.DOT_S8)


def _with_words(out: Writer, op: Op, sums: Term, a: Term, b: Term) -> Term:
    lanes = lane_count(sums)

    def add_products(total: Term, first: Term, second: Term) -> Term:
        return out.binary("add", total, out.intrinsic(_MULTIPLY_WORDS[lanes], total.type, first, second))

    if op is Op.DOT_SMALL:  # this instruction saturates each pair's sum, so only that promise makes it exact
        words = vector_type(2 * lanes, "i16")
        pairs = out.intrinsic(_MULTIPLY_BYTES[lanes], words, _split(out, a, 8), _split(out, b, 8))
        return add_products(sums, pairs, splat_constant(words, 1))
    extend = "ashr" if op is Op.DOT_S8 else "lshr"
    for up in (8, 0):  # the even bytes, and then the odd ones
        first, second = (out.binary("shl", _split(out, each, 16), up) for each in (a, b))
        sums = add_products(sums, out.binary(extend, first, 8), out.binary("ashr", second, 8))
    return sums


def _plain(out: Writer, op: Op, sums: Term, a: Term, b: Term) -> Term:
    extend = "ashr" if op is Op.DOT_S8 else "lshr"
    for up in (24, 16, 8, 0):
        first, second = (out.binary("shl", each, up) for each in (a, b))
        product = out.binary("mul", out.binary(extend, first, 24), out.binary("ashr", second, 24))
        sums = out.binary("add", sums, product)
    return sums
