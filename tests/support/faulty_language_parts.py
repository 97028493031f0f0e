"""Faults to plant in the interpreter for each optional part of the language, by the check that must fail."""

import math
import operator

import numpy as np

from opdock import lang
from opdock.kernels.language import vector_math
from opdock_cpu_ref import adapting, blocks
from opdock_cpu_ref.blocks import CheckedBlock
from opdock_cpu_ref.buffers import CheckedBuffer
from opdock_cpu_ref.integers import Int64, Range, checked, plain
from opdock_cpu_ref.operators import Operators
from support.faulty_language import dunders, function, functions, inverted, lacking, method, off_by_one

Ints, Floats = lang.IntVector, lang.Vector
ATOMICS = "atomic_max atomic_min atomic_exchange atomic_cas"


def attribute(name, spoil):
    """`spoil` takes a buffer and the attribute's real value."""
    real = getattr(CheckedBuffer, name).fget
    return lambda patch: patch.setattr(CheckedBuffer, name, property(lambda x: spoil(x, real(x))))


def methods(names, spoil, label=""):
    return {f"{name} {label}": method(CheckedBuffer, name, spoil) for name in names.split()}


def constant(applies, spoil):
    """Change those globals of a kernel that `applies` picks. `spoil` takes the adapted one."""
    real = adapting._adapted
    return lambda patch: patch.setattr(
        adapting, "_adapted", lambda value: spoil(real(value)) if applies(value) else real(value)
    )


def written_in_the_language(name, spoil):
    """`spoil` takes the lanes of the function's argument and those of its real result."""

    def applies(value):
        code = getattr(value, "__code__", None)
        return code and (code.co_filename, code.co_name) == (vector_math.__file__, name)

    return constant(applies, lambda real: lambda x: Floats(np.float32(spoil(x.lanes, real(x).lanes))))


def power(applies, spoil):
    def compute(real, self, operands):
        return spoil(*operands) if applies(*map(plain, operands)) else real(self, operands)

    return method(Operators, "__rpow__", compute)


def on(kind, spoil):
    """Spoil only the calls that have an argument of this type."""
    return lambda real, *values: (
        spoil(real, *values) if any(isinstance(each, kind) for each in values) else real(*values)
    )


def with_dtype(name, spoil):
    return lambda real, x, *values: spoil(real, x, *values) if x._dtype == name else real(x, *values)


def taking(count):
    """Ignore the arguments after so many."""
    return lambda real, *arguments: real(*arguments[:count])


def flipped_bit(real, *arguments):
    return Ints(real(*arguments).lanes ^ 1)


def saturated(lanes):
    return Ints(np.clip(lanes, -(2**31), 2**31 - 1).astype(np.int32))


def wide(value):
    return value.lanes.astype(np.int64) if isinstance(value, Ints) else operator.index(value)


def from_the_origin(real, x, index, *rest):
    return real(x, (0,) * len(index) if isinstance(index, tuple) else index, *rest)


def in_fortran_order(real, x, index):
    if not isinstance(index, tuple):
        return real(x, index)
    return int(np.ravel_multi_index([*map(operator.index, index)], x._shape_for(index), order="F"))


def forgiving_indices(compare):
    def position(real, x, index):
        return 0 if isinstance(index, tuple) and compare(len(index), len(x.shape)) else real(x, index)

    return method(CheckedBuffer, "_position", position)


def is_named_tuple_class(value):
    return isinstance(value, type) and issubclass(value, tuple)


def spoilt_parallel(spoil):
    return method(CheckedBlock, "parallel", lambda real, block, indices: real(block, spoil(indices)))


def without_a_barrier(patch):
    """Count the iterations of all loops as one loop's, so that the checker sees them race."""
    loop = blocks.ParallelLoop(0)
    patch.setattr(blocks, "ParallelLoop", lambda block: loop)


def extreme(dtype, key):
    def choose(real, x, pick, old, new):
        return pick(old, new, key=key) if x._dtype == dtype else real(x, pick, old, new)

    return method(CheckedBuffer, "_extreme", choose)


def returning_the_new_value(real, x, index, *values):
    real(x, index, *values)
    return x[index]


def reading_before_another_block_writes(real, x, index, *values):
    """Return what a separate read would have seen, had it come before the first block's work."""
    old = real(x, index, *values)
    is_first = not vars(x).setdefault("has used", {}).get(real)
    vars(x)["has used"][real] = True
    return old * 0 if is_first else old


def bytes_of(quads, dtype):
    return quads.lanes.view(dtype).astype(np.int64)


def saturating_pairs(real, sums, a, b):
    pairs = (bytes_of(a, np.uint8) * bytes_of(b, np.int8)).reshape(-1, 2, 2).sum(axis=2)
    return sums + Ints(np.clip(pairs, -(2**15), 2**15 - 1).sum(axis=1).astype(np.int32))


def moving_the_sign(real, sums, a, b):
    """Multiply |a| by b with a's sign, as x86's vpsignb allows, which is wrong for a b of -128."""
    left = bytes_of(a, np.int8)
    products = abs(left) * (np.sign(left) * bytes_of(b, np.int8)).astype(np.int8)
    return sums + Ints(products.reshape(-1, 4).sum(axis=1).astype(np.int32))


def saturating_sums(real, sums, a, b):
    return saturated(wide(sums) + wide(real(sums * 0, a, b)))


def whole_quads(real, x, *arguments):
    has_count = len(arguments) > 1 and isinstance(arguments[-1], Int64)
    return real(x, *arguments[:-1], arguments[-1] // 4 * 4) if has_count else real(x, *arguments)


def as_a_count(real, *arguments):
    return real(*(Int64(int(x.lanes.sum())) if isinstance(x, lang.Mask) else x for x in arguments))


def touching_all_lanes(real, x, index, *arguments):
    """Read the lanes that take no part too, and drop them afterwards."""
    has_offsets = real.__name__ in ("gather", "scatter")
    if has_offsets or any(isinstance(each, lang.Mask) for each in arguments):
        offsets = arguments[0].lanes if has_offsets else range(x._device.vector_width)
        for offset in offsets:
            x._checked_index("vector access", x._position(index) + int(offset))
    return real(x, index, *arguments)


def first_lane_wins(real, y, index, offsets, value, *lanes):
    real(y, index, offsets, value, *lanes)
    if not lanes:
        real(y, index, Ints(offsets.lanes[::-1]), type(value)(value.lanes[::-1]))


def off_by_ulps(count):
    return lambda x, y: np.where(np.isfinite(y) & (y != 0), y + count * np.spacing(y), y)


def reduced_in_float32(formula):
    return lambda x, y: np.where(abs(x) > 1e5, formula(x % np.float32(2 * math.pi)), y)


STATED_ULPS = {"log": 1, "tanh": 2, "sigmoid": 3, "rsqrt": 2, "sin": 2, "cos": 2}
MASKED_FAULTS = {
    "first duplicate wins": method(CheckedBuffer, "scatter", first_lane_wins),
    "scatter without lanes": method(CheckedBuffer, "scatter", taking(4)),
    **methods("store scatter", as_a_count, "takes a mask as a count"),
    **methods("store scatter", touching_all_lanes, "touches all lanes"),
    "unsigned offsets": method(
        CheckedBuffer,
        "_scattered",
        lambda real, x, kind, frame, i, offsets, lanes: real(x, kind, frame, i, abs(offsets), lanes),
    ),
}


def masked_faults(load, gather, narrow):
    return {
        **MASKED_FAULTS,
        **methods(f"{load} {gather}", as_a_count, "takes a mask as a count"),
        **methods(f"{load} {gather}", touching_all_lanes, "touches all lanes"),
        **methods(load, taking(3), "has no fill"),
        **methods(gather, taking(4), "has no fill"),
        **methods(gather, lambda real, x, i, *rest: real(x, i + 1, *rest), "starts late"),
        **methods(f"{gather} scatter", with_dtype(narrow, lacking), f"lacks {narrow}"),
    }


FAULTS = {
    "shapes_are_those_of_the_arguments": {
        "reversed shape": attribute("shape", lambda x, shape: shape[::-1]),
        "no rank 0": attribute("shape", lambda x, shape: shape or checked((1,))),
        "ndim": attribute("ndim", lambda x, ndim: min(ndim, Int64(4))),
    },
    "shapes_give_an_index_to_each_axis": {
        "Fortran order": method(CheckedBuffer, "_position", in_fortran_order),
        **methods("__getitem__ __setitem__ atomic_add", from_the_origin),
    },
    "shapes_place_vectors": {
        **methods("load store stream load_strided", from_the_origin),
        "prefetch reads": method(CheckedBuffer, "prefetch", lambda real, x, i: x[i]),
    },
    "shapes_are_given_to_local_buffers": {
        "flat shape": attribute("shape", lambda x, shape: (x.size, *checked((1, 1)))),
        "Fortran order": method(CheckedBuffer, "_position", in_fortran_order),
        "negative sizes": method(
            CheckedBlock, "local", lambda real, block, shape, dtype: real(block, (*map(abs, shape),), dtype)
        ),
    },
    "shapes_refuse_a_wrong_number_of_indices": {
        "too few": forgiving_indices(operator.lt),
        "too many": forgiving_indices(operator.gt),
    },
    "extended_syntax_has_bool_parameters": {
        "true is -1": method(
            CheckedBuffer, "__setitem__", lambda real, y, i, value: real(y, i, -1 if value is True else value)
        ),
    },
    "extended_syntax_has_named_tuples": {
        "keywords": constant(is_named_tuple_class, lambda real: lambda *a, **k: real(*a, *k.values())),
        "defaults": constant(is_named_tuple_class, lambda real: lambda *a, **k: real(*a, **{"scale": 0} | k)),
        "constants": constant(
            lambda value: isinstance(value, tuple) and hasattr(value, "_fields"),
            lambda real: real._make(real[::-1]),
        ),
    },
    "extended_syntax_has_integer_powers_and_divmod": {
        "rounded": power(lambda a, n: n > 30, lambda a, n: checked(int(float(a) ** int(n)))),
        "negative power": power(lambda a, n: n < 0, lambda a, n: Int64(0)),
        "0 ** 0": power(lambda a, n: a == 0, lambda a, n: a),
        "truncating divmod": function(
            divmod, lambda real, a, b: (real(a, b)[0], checked(int(math.fmod(a, b))))
        ),
        "divmod by zero": function(divmod, lambda real, a, b: real(a, b or Int64(1))),
    },
    "extended_syntax_has_float_powers_and_log2": {
        "raising": power(lambda a, b: True, math.pow),
        "float32": power(lambda a, b: True, lambda a, b: float(np.float32(float(a)) ** np.float32(float(b)))),
        "inexact square": power(lambda a, b: b == 2, lambda a, b: math.nextafter(a * a, math.inf)),
        "by logarithms": power(lambda a, b: a < 0, lambda a, b: math.nan),
        "unsigned zero": power(lambda a, b: a == 0 and b < 0, lambda a, b: math.inf),
        "log2": function(math.log2, lambda real, x: real(x) * (1 + 1e-12)),
        "raising log2": function(math.log2, lambda real, x: math.log2(x)),
        "divmod": function(divmod, lambda real, a, b: (float(math.trunc(a / b)), math.fmod(a, b))),
    },
    "extended_syntax_has_vector_powers_and_xor_of_masks": {
        "up to 8": method(Floats, "__pow__", lambda real, a, n: real(a, min(int(n), 8))),
        "of the size": method(Floats, "__pow__", lambda real, a, n: real(abs(a), n)),
        "xor as or": method(lang.Mask, "__xor__", lambda real, a, b: a | b),
    },
    "extended_syntax_has_len_and_reversed": {
        "len of a tuple": function(len, on(tuple, off_by_one)),
        "len of a range": function(len, on(Range, lambda real, r: (r.stop - r.start) // r.step)),
        "reversed tuple": function(reversed, on(tuple, lambda real, items: items)),
        "reversed range": function(
            reversed, on(Range, lambda real, r: Range(r.stop - r.step, r.start - r.step, -r.step))
        ),
    },
    "parallel_loops_visit_each_index_once": {
        "one pass of the threads": spoilt_parallel(lambda indices: indices[:1024]),
        "no step": spoilt_parallel(lambda indices: Range(indices.start, indices.stop)),
        "rising only": spoilt_parallel(lambda indices: Range(indices.start, indices.stop, abs(indices.step))),
        "at least once": spoilt_parallel(lambda indices: indices if len(indices) else [indices.start]),
    },
    "parallel_loops_end_before_the_next_statement": {
        "no barrier": without_a_barrier,
        "lost failure": method(Int64, "__floordiv__", lambda real, a, b: real(a, b or Int64(1))),
    },
    "more_atomics_update_and_return_the_old_value": {
        **methods(ATOMICS, returning_the_new_value, "returns the new value"),
        **methods(ATOMICS, lambda real, x, index, *values: x[index], "only reads"),
        **methods(ATOMICS, with_dtype("float64", lacking), "lacks float64"),
        "signed uint32": extreme("uint32", lambda value: (value + 2**31) % 2**32),
        "signed uint64": extreme("uint64", lambda value: value),
        "unsigned int32": extreme("int32", lambda value: value % 2**32),
        "int64 as floats": extreme("int64", float),
        "NaN is lowest": extreme("float32", lambda x: (x == x, x if x == x else 0, math.copysign(1, x))),
        "equal zeros": method(
            CheckedBuffer, "_extreme", lambda real, x, pick, a, b: a if a == b else real(x, pick, a, b)
        ),
        "cas by value": method(CheckedBuffer, "_bits", lambda real, x, value: value),
    },
    "more_atomics_convert_their_operands_first": {
        "wide cas": method(
            CheckedBuffer,
            "atomic_cas",
            lambda real, x, i, expected, value: real(x, i, expected, value) if x[i] == expected else x[i],
        ),
        **methods(
            "atomic_max atomic_min atomic_exchange",
            with_dtype("int32", lambda real, x, i, value: real(x, i, min(value, Int64(2**31 - 1)))),
            "saturates",
        ),
    },
    "more_atomics_are_not_split_by_other_blocks": methods(ATOMICS, reading_before_another_block_writes),
    "integer_vectors_compute_and_wrap_around": {
        **dunders(Ints, "add sub mul and or xor lshift rshift pos neg invert abs", flipped_bit),
        **dunders(Ints, "radd rsub rmul rand ror rxor rlshift rrshift", flipped_bit),
        "saturating +": method(Ints, "__add__", lambda real, a, b: saturated(wide(a) + wide(a * 0 | b))),
        "saturating abs": method(Ints, "__abs__", lambda real, a: saturated(abs(wide(a)))),
        "logical >>": method(
            Ints, "__rshift__", lambda real, a, n: Ints(np.int32(wide(a) % 2**32 >> wide(n)))
        ),
        "splat_int": method(CheckedBlock, "splat_int", lambda real, block, s: real(block, min(s, 2**31 - 1))),
    },
    "integer_vectors_are_compared_chosen_and_reduced": {
        **dunders(Ints, "lt le gt ge eq ne", inverted),
        "unsigned >": method(Ints, "__gt__", lambda real, a, b: real(a ^ 2**31, b ^ 2**31)),
        **functions(lang, "maximum minimum where", on(Ints, flipped_bit)),
        "interleave": function(lang.interleave, lambda real, a, b: (a, b)),
        "wrapping sum": function(lang.sum_lanes, lambda real, a: checked(int(a.lanes.sum(dtype=np.int32)))),
        "max from 0": function(lang.max_lanes, lambda real, a: max(real(a), Int64(0))),
    },
    "integer_vectors_are_converted_and_bit_cast": {
        "rounding": function(lang.to_ints, lambda real, x: real(lang.round(x))),
        "NaN": function(lang.to_ints, lambda real, x: lang.where(x == x, real(x), -(2**31))),
        "overflow": function(lang.to_ints, lambda real, x: lang.where(x >= 2.0**31, -(2**31), real(x))),
        "to_bits": function(lang.to_bits, lambda real, x: real(x + 0.0)),
        "to_floats": function(lang.to_floats, lambda real, n: real(lang.where(n > 2**24, n & ~1, n))),
        "from_bits": function(lang.from_bits, lambda real, n: real(n) + 0.0),
    },
    "integer_vectors_widen_on_loads_and_wrap_on_stores": {
        "fill": method(CheckedBuffer, "load_int", taking(3)),
        "count of load": method(CheckedBuffer, "load_int", taking(2)),
        "count of store": method(CheckedBuffer, "store", taking(3)),
        "lost stream": method(CheckedBuffer, "stream", lambda *_: None),
        **methods("load_int", with_dtype("int8", lambda real, *rest: real(*rest) & 255), "unsigned"),
        **methods("load_int", with_dtype("uint16", lambda real, *rest: real(*rest) << 16 >> 16), "signed"),
        **methods("load_int", with_dtype("bool", lambda real, *rest: real(*rest) * 254), "raw bool"),
        **methods("load_int store stream", with_dtype("uint64", lacking), "lacks uint64"),
        **methods("store", with_dtype("bool", lambda real, y, i, v, *n: real(y, i, v & 255, *n)), "low byte"),
        **methods(
            "store",
            with_dtype("int16", lambda real, y, i, v, *n: real(y, i, lang.minimum(v, 2**15 - 1), *n)),
            "saturates",
        ),
    },
    "integer_vectors_are_kept_in_registers": {
        "dirty": method(
            CheckedBlock, "registers", lambda real, *args: vars(args[0]).setdefault("table", real(*args))
        ),
        "held as floats": method(
            blocks.CheckedRegisters,
            "__getitem__",
            lambda real, *arguments: lang.to_ints(lang.to_floats(real(*arguments))),
        ),
    },
    "dot_products_load_and_store_quads": {
        **methods("load_quads splat_quad", lambda real, *rest: Ints(real(*rest).lanes.byteswap()), "swaps"),
        **methods("load_quads store_quads", whole_quads, "counts whole quads"),
        **methods("load_quads splat_quad store_quads", with_dtype("uint8", lacking), "lacks uint8"),
        "count of load": method(CheckedBuffer, "load_quads", taking(2)),
        "count of store": method(CheckedBuffer, "store_quads", taking(3)),
        "aligned splat": method(CheckedBuffer, "splat_quad", lambda real, x, i: real(x, i // 4 * 4)),
    },
    "dot_products_are_exact": {
        **functions(lang, "dot_u8 dot_s8 dot_small", saturating_sums),
        "vpmaddubsw": function(lang.dot_u8, saturating_pairs),
        "vpsignb": function(lang.dot_s8, moving_the_sign),
        "signed dot_u8": function(lang.dot_u8, lambda real, *operands: lang.dot_s8(*operands)),
        "unsigned dot_s8": function(lang.dot_s8, lambda real, *operands: lang.dot_u8(*operands)),
        "signed dot_small": function(lang.dot_small, lambda real, *operands: lang.dot_s8(*operands)),
    },
    "lanes_are_numbered_and_read": {
        "lane_numbers": method(CheckedBlock, "lane_numbers", off_by_one),
        "a float's lane": method(Floats, "__getitem__", lambda real, x, lane: real(x, lane) + 0.0),
        "an int's lane": method(Ints, "__getitem__", lambda real, n, lane: real(n, lane) % 2**32),
    },
    "lanes_are_shifted_by_any_distance": {
        "fill": function(lang.shift_lanes, taking(2)),
        "up only": function(lang.shift_lanes, lambda real, v, by, *fill: real(v, abs(int(by)), *fill)),
        "32 bits": function(
            lang.shift_lanes, lambda real, v, by, *fill: real(v, np.int64(int(by)).astype(np.int32), *fill)
        ),
        "integers": function(lang.shift_lanes, on(Ints, flipped_bit)),
    },
    "lanes_are_summed_in_the_stated_order": {
        "one by one": function(lang.cumsum_lanes, on(Floats, lambda real, x: Floats(np.cumsum(x.lanes)))),
        "adding zeros": function(lang.cumsum_lanes, lambda real, x: real(x) + 0),
        "saturating": function(lang.cumsum_lanes, on(Ints, lambda real, n: saturated(np.cumsum(wide(n))))),
    },
    "masked_memory_moves_floats": masked_faults("load", "gather", "float16"),
    "masked_memory_moves_integers": masked_faults("load_int", "gather_int", "int8"),
    "vector_math_keeps_to_its_stated_errors": {
        **{name: written_in_the_language(name, off_by_ulps(ulps + 1)) for name, ulps in STATED_ULPS.items()},
        **{
            f"{name} of NaN": written_in_the_language(name, lambda x, y: np.where(x != x, 1, y))
            for name in STATED_ULPS
        },
        **{f"{name} of -0.0": written_in_the_language(name, lambda x, y: y + 0) for name in ("tanh", "sin")},
        "large sin": written_in_the_language("sin", reduced_in_float32(np.sin)),
        "large cos": written_in_the_language("cos", reduced_in_float32(np.cos)),
        "subnormal log": written_in_the_language("log", lambda x, y: np.where(abs(x) < 1e-38, -np.inf, y)),
        "log of 0": written_in_the_language("log", lambda x, y: np.where(x == 0, np.nan, y)),
        "overflowing sigmoid": written_in_the_language("sigmoid", lambda x, y: np.where(x < -88.8, 0, y)),
        "overflowing tanh": written_in_the_language("tanh", lambda x, y: np.where(x > 45, np.nan, y)),
        "truncating floor": function(lang.floor, lambda real, x: Floats(np.trunc(x.lanes))),
        "floor by int32": function(lang.floor, lambda real, x: lang.to_floats(lang.to_ints(real(x)))),
        "round half up": function(lang.round, lambda real, x: lang.floor(x + 0.5)),
        "round to 0.0": function(lang.round, lambda real, x: real(x) + 0.0),
    },
    "all_parts_work_together": {
        **methods(
            f"load_int gather_int scatter load_quads splat_quad store_quads {ATOMICS}", from_the_origin
        ),
        "len of a vector": function(len, on(Ints, off_by_one)),
        "len of a shape": function(len, on(tuple, off_by_one)),
    },
}
