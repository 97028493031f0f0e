"""Check vectors of int32: their operators, conversions, loads and stores."""

import itertools
import math

import numpy as np

from opdock.conformance.checks.language.rows import (
    ROW,
    UNWRITTEN,
    Rows,
    blank_rows,
    expect_rows,
    first_aligned_index,
    in_vectors,
    integer_dtypes,
    loadable,
    store_rows,
)
from opdock.conformance.checks.language.verdicts import check_of
from opdock.conformance.trials import Trial
from opdock.kernels import Block, In, Out, kernel
from opdock.kernels.language import lang
from opdock.plugin import LanguagePart, TensorSpec

check = check_of(LanguagePart.INTEGER_VECTORS)
LOWEST, HIGHEST = -(2**31), 2**31 - 1
PAIRS = np.array([*itertools.product([HIGHEST, LOWEST, -7, 0, 3, 123_456_789], repeat=2)], np.int32).T
"""Its two rows pair each of some edge values with each."""


@kernel
def compute_integer_vectors(block: Block, first: In, second: In, y: Out, s: int) -> None:
    a, b = first.load_int(0), second.load_int(0)
    arithmetic = a + b, a - b, a * b, a & b, a | b, a ^ b, +a, -a, ~a, abs(a)
    shifts = a << (b & 31), a >> (b & 31), a << 5, a >> (s & 31), s << (b & 31), s >> (b & 31)
    with_scalars = a + s, s + a, s - a, s * a, s & a, s | a, s ^ a, block.splat_int(s)
    store_rows(y, arithmetic + shifts + with_scalars)


@check
def integer_vectors_compute_and_wrap_around(trial: Trial) -> None:
    scalar = 2**40 + 2**31 + 77
    s = np.int64(scalar).astype(np.int32)
    for a, b in in_vectors(trial, *PAIRS):
        wanted: Rows = {
            "a + b": a + b,
            "a - b": a - b,
            "a * b": a * b,
            "a & b": a & b,
            "a | b": a | b,
            "a ^ b": a ^ b,
            "+a": a,
            "-a": -a,
            "~a": ~a,
            "abs(a)": abs(a),
            "a << (b & 31)": a << (b & 31),
            "a >> (b & 31)": a >> (b & 31),
            "a << 5": a << 5,
            "a >> (s & 31)": a >> (s & 31),
            "s << (b & 31)": s << (b & 31),
            "s >> (b & 31)": s >> (b & 31),
            "a + s": a + s,
            "s + a": s + a,
            "s - a": s - a,
            "s * a": s * a,
            "s & a": s & a,
            "s | a": s | a,
            "s ^ a": s ^ a,
            "block.splat_int(s)": s,
        }
        y = blank_rows(trial, len(wanted), np.int32)
        trial.dev.launch(compute_integer_vectors, trial.dev.tensor(a), trial.dev.tensor(b), y, scalar)
        expect_rows(trial, y, wanted, a=a, b=b, s=scalar)


@kernel
def compare_integer_vectors(block: Block, first: In, second: In, truths: Out, y: Out, totals: Out) -> None:
    a, b = first.load_int(0), second.load_int(0)
    start = 0
    for mask in (a < b, a <= b, a > b, a >= b, a == b, a != b, a < 3):
        truths.store(start, lang.where(mask, 1.0, 0.0))
        start += ROW
    extremes = lang.maximum(a, b), lang.minimum(a, b), lang.maximum(a, -2), lang.minimum(2, a)
    choices = lang.where(a < b, b, a), lang.where(a < b, a, -5), lang.where(a < b, 5, b)
    store_rows(y, extremes + choices + lang.interleave(a, b))
    totals[0], totals[ROW] = lang.sum_lanes(a), lang.max_lanes(b)


@check
def integer_vectors_are_compared_chosen_and_reduced(trial: Trial) -> None:
    dev, width = trial.dev, trial.dev.info.vector_width
    all_negative = np.arange(width, dtype=np.int32) + LOWEST
    for a, b in [*in_vectors(trial, *PAIRS), (all_negative[::-1].copy(), all_negative)]:
        truths: Rows = {
            "a < b": a < b,
            "a <= b": a <= b,
            "a > b": a > b,
            "a >= b": a >= b,
            "a == b": a == b,
            "a != b": a != b,
            "a < 3": a < 3,
        }
        low, high = np.column_stack([a, b]).reshape(2, width)
        vectors: Rows = {
            "lang.maximum(a, b)": np.maximum(a, b),
            "lang.minimum(a, b)": np.minimum(a, b),
            "lang.maximum(a, -2)": np.maximum(a, -2),
            "lang.minimum(2, a)": np.minimum(2, a),
            "lang.where(a < b, b, a)": np.where(a < b, b, a),
            "lang.where(a < b, a, -5)": np.where(a < b, a, -5),
            "lang.where(a < b, 5, b)": np.where(a < b, 5, b),
            "lang.interleave(a, b)[0]": low,
            "lang.interleave(a, b)[1]": high,
        }
        totals: Rows = {"lang.sum_lanes(a)": [a.sum(dtype=np.int64)], "lang.max_lanes(b)": [b.max()]}
        groups = [(truths, np.float32), (vectors, np.int32), (totals, np.int64)]
        outputs = [blank_rows(trial, len(wanted), dtype) for wanted, dtype in groups]
        dev.launch(compare_integer_vectors, dev.tensor(a), dev.tensor(b), *outputs)
        for y, (wanted, _) in zip(outputs, groups, strict=True):
            expect_rows(trial, y, wanted, a=a, b=b)


@kernel
def convert_vectors(block: Block, floats: In, integers: In, as_integers: Out, as_floats: Out) -> None:
    x, n = floats.load(0), integers.load_int(0)
    store_rows(as_integers, (lang.to_ints(x), lang.to_bits(x)))
    store_rows(as_floats, (lang.to_floats(n), lang.from_bits(n)))


@check
def integer_vectors_are_converted_and_bit_cast(trial: Trial) -> None:
    dev = trial.dev
    floats = [2.7, -2.7, -0.0, -0.5, 2.0**31 - 128, 2.0**31, -(2.0**31), -3e9, math.inf, -math.inf, math.nan]
    # From 2**24 on a float32 cannot hold an odd integer, and a tie goes to the even neighbour.
    integers = [0, -(2**24) - 3, 2**24 + 1, 2**24 + 3, 2**25 + 3, LOWEST, HIGHEST, -1, 0x3FC00000, 0x7F800000]
    for x, n in in_vectors(trial, np.array(floats, np.float32), np.array([*integers, -(2**30)], np.int32)):
        truncated = [0 if math.isnan(each) else int(max(LOWEST, min(each, HIGHEST))) for each in x.tolist()]
        as_integers, as_floats = blank_rows(trial, 2, np.int32), blank_rows(trial, 2, np.float32)
        dev.launch(convert_vectors, dev.tensor(x), dev.tensor(n), as_integers, as_floats)
        wanted: Rows = {"lang.to_ints(x)": truncated, "lang.to_bits(x)": x.view(np.int32)}
        expect_rows(trial, as_integers, wanted, x=x)
        wanted = {"lang.to_floats(n)": n.astype(np.float32), "lang.from_bits(n)": n.view(np.float32)}
        expect_rows(trial, as_floats, wanted, n=n)


@kernel
def move_integers(block: Block, x: In, loaded: Out, values: In, y: Out, i: int, count: int) -> None:
    store_rows(loaded, (x.load_int(i), x.load_int(i, count), x.load_int(i, count, -300)))
    v = values.load_int(0)
    y.store(i, v)
    y.stream(ROW + i, v)
    y.store(2 * ROW + i, v, count)


@check
def integer_vectors_widen_on_loads_and_wrap_on_stores(trial: Trial) -> None:
    dev, width = trial.dev, trial.dev.info.vector_width
    v = np.resize(np.array([-1, 0, 256, 70_000, LOWEST, HIGHEST, -129, 200], np.int32), width)
    for dtype in integer_dtypes(trial):
        i = first_aligned_index(trial, dtype)
        elements, lanes = loadable(dtype, i + width)
        x, lanes, before = dev.tensor(elements), lanes[i:], np.full(i, UNWRITTEN)
        if dtype == np.bool_:  # any byte but 0 loads as 1
            x = dev.tensor(elements * np.uint8(254))._view(0, TensorSpec(elements.shape, dtype))
        for count in (width - 1, 1, 0, -3, width + 5):
            loaded, y = blank_rows(trial, 3, np.int32), blank_rows(trial, 3, dtype)
            dev.launch(move_integers, x, loaded, dev.tensor(v), y, i, count)
            is_chosen = np.arange(width) < count
            loads: Rows = {
                "load_int(i)": lanes,
                "load_int(i, count)": np.where(is_chosen, lanes, 0),
                "load_int(i, count, -300)": np.where(is_chosen, lanes, -300),
            }
            stores: Rows = {
                "the buffer after store(i, v)": np.append(before, v),
                "the buffer after stream(i, v)": np.append(before, v),
                "the buffer after store(i, v, count)": np.append(before, v[is_chosen]),
            }
            expect_rows(trial, loaded, loads, dtype=dtype, i=i, count=count)
            expect_rows(trial, y, stores, dtype=dtype, i=i, count=count)


@kernel
def use_integer_registers(block: Block, y: Out, n: int) -> None:
    for _ in range(2):  # each table starts from zeros, though it may lie where the last one did
        table = block.registers(2, 2, np.int32)
        table[0, 1] += n
        table[1, 0] -= table[0, 1] + 2
        store_rows(y, (table[0, 0], table[0, 1], table[1, 0]))


@check
def integer_vectors_are_kept_in_registers(trial: Trial) -> None:
    y, n = blank_rows(trial, 3, np.int32), 2**30 + 1
    trial.dev.launch(use_integer_registers, y, n)
    expect_rows(trial, y, {"a new register": 0, "a register plus n": n, "one minus n + 2": -n - 2}, n=n)
