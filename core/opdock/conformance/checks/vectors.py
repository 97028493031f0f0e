"""The vectors of the kernel language: each way to move them, each operation, and tables of registers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from opdock.conformance.trials import Trial, check_in, expect_equal, expect_near
from opdock.kernels import Block, In, Out, kernel
from opdock.kernels.language import lang
from opdock.operators.definition import Array
from opdock.plugin import kind_of

check = check_in("launch")
UNWRITTEN = 99
TILE_ROWS = 2


def _vector_dtypes(trial: Trial) -> list[np.dtype[Any]]:
    narrow = [dtype for dtype in trial.dtypes if kind_of(dtype) == "f" and dtype.itemsize == 2]
    return [np.dtype(np.float32), *narrow]


def _expect_rows(got: Array, wanted: Mapping[str, npt.ArrayLike], context: str = "") -> None:
    """The kernel has stored one vector for each entry of `wanted`, in order."""
    for row, (name, lanes) in zip(got.reshape(len(wanted), -1), wanted.items(), strict=True):
        expect_equal(row.astype(np.float64), np.broadcast_to(lanes, row.shape), f"{name}{context}")


@kernel
def move_whole_vectors(block: Block, x: In, y: Out, offset: int) -> None:
    for index in (-1000, offset, x.size + 1000):
        x.prefetch(index)
    y.store(offset, x.load(offset + block.width))
    y.stream(offset + block.width, x.load(offset))


@check
def whole_vectors_are_loaded_stored_and_streamed(trial: Trial) -> None:
    trial.need_kernels()
    dev, width = trial.dev, trial.dev.info.vector_width
    for dtype in _vector_dtypes(trial):
        for offset in (0, max(dev.info.vector_alignment // dtype.itemsize, 1)):
            x = (np.arange(offset + 2 * width + 1) % 97).astype(dtype)
            y = dev.tensor(wanted := np.full_like(x, UNWRITTEN))
            dev.launch(move_whole_vectors, dev.tensor(x), y, offset)
            wanted[offset:-1] = np.roll(x[offset:-1], width)
            expect_equal(y.numpy(), wanted, f"a {dtype} store from [{offset}] on, with a stream after it,")


@kernel
def use_first_lanes(block: Block, x: In, y: Out, count: int, start: int, stride: int) -> None:
    width = block.width
    y.store(0, x.load(0, count))
    y.store(width, x.load(0, count, -2.0))
    y.store(2 * width, x.load_strided(start, stride, count))
    y.store(3 * width, lang.where(block.mask(count), 1.0, 0.0))
    y.store(4 * width, block.splat(stride), count)
    y.store(5 * width, block.splat(0.5))


@check
def counts_fills_strides_and_masks_choose_lanes(trial: Trial) -> None:
    trial.need_kernels()
    dev, width = trial.dev, trial.dev.info.vector_width
    lanes = np.arange(width)
    cases = [(width, 1, 3), (width - 1, 3 * width, -2), (1, 5, 1), (width + 5, 2, 0), (0, 0, 1), (-3, 0, 1)]
    for dtype in _vector_dtypes(trial):
        x = np.arange(3 * width + 3) % 97 + 1
        for count, start, stride in cases:
            y = dev.tensor(np.full(6 * width, UNWRITTEN).astype(dtype))
            dev.launch(use_first_lanes, dev.tensor(x.astype(dtype)), y, count, start, stride)
            is_chosen = lanes < count
            wanted: dict[str, npt.ArrayLike] = {
                "load(0, count)": np.where(is_chosen, x[lanes], 0),
                "load(0, count, -2.0)": np.where(is_chosen, x[lanes], -2),
                f"load_strided({start}, {stride}, count)": np.where(is_chosen, x[start + stride * lanes], 0),
                "block.mask(count)": is_chosen,
                "store(i, block.splat(stride), count)": np.where(is_chosen, stride, UNWRITTEN),
                "block.splat(0.5)": 0.5,
            }
            _expect_rows(y.numpy(), wanted, f", on {dtype} with a count of {count},")


@kernel
def compare_vectors(block: Block, first: In, second: In, y: Out) -> None:
    a, b = first.load(0), second.load(0)
    row = 0
    for mask in (
        a < b,
        a <= b,
        a > b,
        a >= b,
        a == b,
        a != b,
        (a > 0) & (b > 0),
        (a > 0) | (b > 0),
        ~(a < b),
    ):
        y.store(row, lang.where(mask, 1.0, 0.0))
        row += block.width
    low, high = lang.interleave(a, b)
    for vector in (lang.maximum(a, b), lang.minimum(a, b), lang.where(a < b, a, b), low, high):
        y.store(row, vector)
        row += block.width
    y.store(row, block.splat(lang.max_lanes(a)))


@check
def vectors_are_compared_and_their_lanes_chosen(trial: Trial) -> None:
    trial.need_kernels()
    dev, width = trial.dev, trial.dev.info.vector_width
    ordinary = np.array([[1, -2, 3, 0], [2, -2, -1, 5]])
    special = np.array([[1, math.nan, 3, -math.inf], [math.nan, 2, 3, 1]])
    for patterns in (ordinary, special):
        a, b = np.array([np.resize(each, width) * np.arange(1, width + 1) for each in patterns], np.float32)
        low, high = np.column_stack([a, b]).reshape(2, width)
        wanted: dict[str, npt.ArrayLike] = {
            "a < b": a < b,
            "a <= b": a <= b,
            "a > b": a > b,
            "a >= b": a >= b,
            "a == b": a == b,
            "a != b": a != b,
            "(a > 0) & (b > 0)": (a > 0) & (b > 0),
            "(a > 0) | (b > 0)": (a > 0) | (b > 0),
            "~(a < b)": ~(a < b),
            "lang.maximum(a, b)": np.maximum(a, b),
            "lang.minimum(a, b)": np.minimum(a, b),
            "lang.where(a < b, a, b)": np.where(a < b, a, b),
            "lang.interleave(a, b)[0]": low,
            "lang.interleave(a, b)[1]": high,
            "lang.max_lanes(a)": a.max(),
        }
        y = dev.tensor(np.zeros(len(wanted) * width, np.float32))
        dev.launch(compare_vectors, dev.tensor(a), dev.tensor(b), y)
        _expect_rows(y.numpy(), wanted, f", for a = {a[:4].tolist()}... and b = {b[:4].tolist()}...,")


@kernel
def compute_vectors(block: Block, first: In, second: In, y: Out) -> None:
    a, b = first.load(0), second.load(0)
    row = 0
    for vector in (
        a + b,
        a - b,
        a * b,
        a / b,
        0.1 + a,
        3 - a,
        0.1 * a,
        3 / a,
        -a,
        abs(a),
        lang.fma(a, a, -(a * a)),
        lang.sqrt(abs(a)),
        lang.power_of_two(b),
        block.splat(lang.sum_lanes(abs(b))),
        lang.exp(a),
        lang.erf(a),
    ):
        y.store(row, vector)
        row += block.width


@check
def vectors_compute_in_float32(trial: Trial) -> None:
    trial.need_kernels()
    dev, width = trial.dev, trial.dev.info.vector_width
    random = np.random.default_rng(trial.options.seed)
    signs = np.resize([1, -1, -1, 1], width)
    a = (signs * random.uniform(0.5, 3, width)).astype(np.float32)
    b = (np.roll(signs, 1) * random.integers(2, 20, width)).astype(np.float32)
    exact: dict[str, npt.ArrayLike] = {
        "a + b": a + b,
        "a - b": a - b,
        "a * b": a * b,
        "a / b": a / b,
        "0.1 + a": 0.1 + a,
        "3 - a": 3 - a,
        "0.1 * a": 0.1 * a,
        "3 / a": 3 / a,
        "-a": -a,
        "abs(a)": abs(a),
        "lang.fma(a, a, -(a * a)), which rounds once,": a.astype(np.float64) ** 2 - a * a,
        "lang.sqrt(abs(a))": np.sqrt(abs(a)),
        "lang.power_of_two(b)": np.ldexp(1.0, b.astype(np.int32)),
        "lang.sum_lanes(abs(b))": np.full(width, abs(b).sum()),
    }
    approximate = {"lang.exp(a)": [*map(math.exp, a)], "lang.erf(a)": [*map(math.erf, a)]}
    y = dev.tensor(np.zeros((len(exact) + len(approximate), width), np.float32))
    dev.launch(compute_vectors, dev.tensor(a), dev.tensor(b), y)
    for row, (name, wanted) in zip(y.numpy(), {**exact, **approximate}.items(), strict=True):
        expect_near(row, wanted, trial.allowed_ulps(2 if name in approximate else 0), name)


def _count_into(table: lang.Registers, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(columns):
            table[row, column] += 10 * row + column + 1


@kernel
def use_registers(block: Block, y: Out) -> None:
    for _ in range(2):  # each table starts from zeros, though it may lie where the last one did
        literal, computed = block.registers(2, 3), block.registers(TILE_ROWS * 2, 1)
        _count_into(literal, 2, 3)
        _count_into(computed, 4, 1)
        for i in range(6):
            y.store(i * block.width, literal[i // 3, i % 3])
        y.store(6 * block.width, computed[3, 0])


@check
def registers_start_from_zero_and_keep_their_vectors(trial: Trial) -> None:
    trial.need_kernels()
    wanted = {
        f"register [{row}, {column}]": 10 * row + column + 1 for row, column in [*np.ndindex(2, 3), (3, 0)]
    }
    y = trial.dev.tensor(np.zeros(len(wanted) * trial.dev.info.vector_width, np.float32))
    trial.dev.launch(use_registers, y)
    _expect_rows(y.numpy(), wanted)
