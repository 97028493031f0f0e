"""Faults to plant in the interpreter, for each part of the kernel language, by the check that must fail."""

import math
import operator

import numpy as np

from opdock import lang
from opdock.kernels import STAND_INS
from opdock_cpu_ref import adapting, buffers
from opdock_cpu_ref.blocks import CheckedBlock, CheckedRegisters
from opdock_cpu_ref.buffers import CheckedBuffer
from opdock_cpu_ref.integers import Int64, Range, checked


def method(owner, name, spoil):
    """`spoil` takes the real method, and then its arguments."""
    real = getattr(owner, name)
    return lambda patch: patch.setattr(owner, name, lambda *arguments: spoil(real, *arguments))


def function(original, spoil):
    key = STAND_INS.get(original, original)
    real = adapting._FUNCTIONS.get(key, key)
    return lambda patch: patch.setitem(adapting._FUNCTIONS, key, lambda *arguments: spoil(real, *arguments))


def lacking(real, *arguments):
    raise NotImplementedError


def off_by_one(real, *arguments):
    return real(*arguments) + 1


def slightly_off(real, *arguments):
    return real(*arguments) * 1.0001


def inverted(real, *arguments):
    return lang.Mask(~real(*arguments).lanes)


def only_whole(real, buffer, *arguments):
    """Does nothing for a whole vector, and is right with a count."""
    return real(buffer, *arguments) if len(arguments) == 3 else None


def truncating_division(real, a, b):
    return checked(math.trunc(operator.index(a) / operator.index(b)))


def forgiving_zero(real, a, b):
    return real(a, b) if b != 0 else a


def unfused(real, a, b, c):
    return a * b + c


def dropping_nan(pick):
    return lambda real, a, b: lang.Vector(pick(a.lanes, b.lanes))


def shared_table(real, block, rows, columns):
    return vars(block).setdefault(f"table of {rows} by {columns}", real(block, rows, columns))


def dunders(owner, names, spoil):
    return {f"{owner.__name__}.{name}": method(owner, f"__{name}__", spoil) for name in names.split()}


def functions(module, names, spoil):
    return {name: function(getattr(module, name), spoil) for name in names.split()}


FAULTS = {
    "launch/integers_compute_as_pythons_do": {
        **dunders(Int64, "add sub mul mod lshift rshift and or xor invert neg abs", off_by_one),
        **dunders(Int64, "le ge ne", lambda real, a, b: not real(a, b)),
        **functions(lang, "wrapping_add wrapping_sub wrapping_mul", lambda real, a, b: real(a, b) ^ 1),
        "truncating //": method(Int64, "__floordiv__", truncating_division),
        "min": function(min, lambda real, *values: max(values)),
        "max of three": function(max, lambda real, *values: real(values[:2])),
        "bool": function(bool, lambda real, value: value),
    },
    "launch/floats_compute_in_float64_and_never_raise": {
        **functions(math, "sqrt exp expm1 log log1p pow sin cos tanh erf fabs fmod copysign", slightly_off),
        **functions(math, "floor ceil", lambda real, value: checked(math.trunc(value))),
        **functions(math, "isnan isinf isfinite", lambda real, value: not real(value)),
        "round half up": function(round, lambda real, value: checked(math.floor(value + 0.5))),
        "int of NaN": function(int, lambda real, value: real(value if value == value else -math.inf)),
        "raising log": function(math.log, lambda real, value: math.log(value)),
    },
    "launch/loads_widen_and_stores_round_or_wrap": {
        "raw bool": lambda patch: patch.delitem(buffers._LOADS, np.dtype(bool)),
        "saturating store": lambda patch: patch.setattr(
            buffers, "_wrapped", lambda value, _: np.clip(value, 0, 127)
        ),
        "local": method(
            CheckedBlock, "local", lambda real, block, size, _: real(block, size, np.dtype("i1"))
        ),
    },
    "launch/an_atomic_returns_the_old_value": {
        "new value": method(CheckedBuffer, "atomic_add", lambda real, y, i, value: real(y, i, value) + value),
    },
    "launch/blocks_share_a_range_evenly": {
        "cyclic shares": method(
            CheckedBlock,
            "range",
            lambda real, block, size, step: Range(block.index * step, size, block.count * step),
        ),
    },
    "launch/statements_and_calls_act_as_pythons_do": {
        "rising ranges only": function(range, lambda real, start, stop, step: real(start, stop, abs(step))),
    },
    "launch/whole_vectors_are_loaded_stored_and_streamed": {
        **{name: method(CheckedBuffer, name, lacking) for name in ("load", "stream", "prefetch")},
        "whole store": method(CheckedBuffer, "store", only_whole),
        "lost stream": method(CheckedBuffer, "stream", lambda *_: None),
        "prefetch reads": method(CheckedBuffer, "prefetch", lambda real, x, i: x[i]),
    },
    "launch/counts_fills_strides_and_masks_choose_lanes": {
        **{name: method(CheckedBlock, name, lacking) for name in ("splat", "mask")},
        "long mask": method(CheckedBlock, "mask", lambda real, block, count: real(block, count + 1)),
        "fill": method(CheckedBuffer, "load", lambda real, x, *arguments: real(x, *arguments[:2])),
        "count of store": method(CheckedBuffer, "store", lambda real, y, *arguments: real(y, *arguments[:2])),
        "stride": method(
            CheckedBuffer, "load_strided", lambda real, x, i, stride, count: real(x, i, 1, count)
        ),
    },
    "launch/vectors_are_compared_and_their_lanes_chosen": {
        **dunders(lang.Vector, "lt le gt ge eq ne", inverted),
        **dunders(lang.Mask, "and or invert", inverted),
        "maximum": function(lang.maximum, dropping_nan(np.fmax)),
        "minimum": function(lang.minimum, dropping_nan(np.fmin)),
        "where": function(lang.where, lambda real, mask, a, b: real(mask, b, a)),
        "interleave": function(lang.interleave, lambda real, a, b: (a, b)),
        "max_lanes": function(lang.max_lanes, lambda real, a: float(np.nanmax(a.lanes))),
    },
    "launch/vectors_compute_in_float32": {
        **dunders(lang.Vector, "truediv radd rsub rmul rtruediv", slightly_off),
        **dunders(
            lang.Vector, "add sub mul neg abs", lambda real, *operands: lang.Vector(-real(*operands).lanes)
        ),
        **functions(lang, "sqrt power_of_two sum_lanes", slightly_off),
        "fma": function(lang.fma, unfused),
        "minimum, inside exp and erf": function(lang.minimum, slightly_off),
    },
    "launch/registers_start_from_zero_and_keep_their_vectors": {
        "registers": method(CheckedBlock, "registers", lacking),
        "dirty registers": method(CheckedBlock, "registers", shared_table),
        "one column": method(CheckedRegisters, "_checked", lambda real, table, at: real(table, (at[0], 0))),
    },
    "failures/assert_raise_and_division_by_zero_fail_the_launch": {
        "// by zero": method(Int64, "__floordiv__", forgiving_zero),
        "% by zero": method(Int64, "__mod__", forgiving_zero),
    },
}
