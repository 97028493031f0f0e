"""Check lane numbers, the value of one lane, and shifts and scans across lanes."""

import math

import numpy as np

from opdock.conformance.checks.language.rows import ROW, Rows, blank_rows, expect_rows, store_rows
from opdock.conformance.checks.language.verdicts import check_of
from opdock.conformance.trials import Trial
from opdock.kernels import Block, In, Out, kernel
from opdock.kernels.language import lang
from opdock.kernels.language.vectors import AnyVector
from opdock.operators.definition import Array
from opdock.plugin import LanguagePart

check = check_of(LanguagePart.LANES)


def _vectors(trial: Trial) -> tuple[Array, Array]:
    """Return floats whose sums round, and integers that no float32 holds and whose sums wrap around."""
    random, width = np.random.default_rng(trial.options.seed), trial.dev.info.vector_width
    x = random.standard_normal(width, np.float32)
    x[:4] = 2.0**24, 1, 1, 1  # added one by one, each 1 would be rounded away
    return x, random.integers(2**30, 2**31, width, np.int32) | 1


@kernel
def read_lanes(block: Block, floats: In, integers: In, y: Out, z: Out) -> None:
    x, n = floats.load(0), integers.load_int(0)
    for lane in range(block.width):
        y[lane], z[lane] = x[lane], n[lane]
    y[ROW], z[ROW] = x[3], n[3]
    z.store(2 * ROW, block.lane_numbers())


@check
def lanes_are_numbered_and_read(trial: Trial) -> None:
    x, n = _vectors(trial)
    x[1:3], n[1] = (-0.0, math.nan), -5
    y, z = blank_rows(trial, 2, np.float64), blank_rows(trial, 3, np.int64)
    trial.dev.launch(read_lanes, trial.dev.tensor(x), trial.dev.tensor(n), y, z)
    expect_rows(trial, y, {"x[lane]": x, "x[3]": x[3:4]}, x=x)
    expect_rows(trial, z, {"n[lane]": n, "n[3]": n[3:4], "block.lane_numbers()": np.arange(len(n))}, n=n)


def _store_shifts(y: Out, v: AnyVector, distance: int, fill: float) -> None:
    # A compiler may treat a constant distance quite differently.
    by_constants = lang.shift_lanes(v, 1, fill), lang.shift_lanes(v, -3, fill), lang.shift_lanes(v, 300, fill)
    by_variables = lang.shift_lanes(v, distance), lang.shift_lanes(v, distance, fill)
    store_rows(y, by_variables + by_constants)


@kernel
def shift_vectors(block: Block, floats: In, integers: In, y: Out, z: Out, distance: int) -> None:
    _store_shifts(y, floats.load(0), distance, -2.5)
    _store_shifts(z, integers.load_int(0), distance, 2**30 + 1)


def _shifted(v: Array, distance: int, fill: float) -> list[float]:
    return [v[lane - distance] if 0 <= lane - distance < len(v) else fill for lane in range(len(v))]


@check
def lanes_are_shifted_by_any_distance(trial: Trial) -> None:
    (x, n), width = _vectors(trial), trial.dev.info.vector_width
    near = [sign * size for size in (1, width // 2, width - 1, width, width + 1) for sign in (1, -1)]
    for distance in (0, *near, 2**32 + 1, 2**63 - 1, -(2**63)):
        y, z = blank_rows(trial, 5, np.float32), blank_rows(trial, 5, np.int32)
        trial.dev.launch(shift_vectors, trial.dev.tensor(x), trial.dev.tensor(n), y, z, distance)
        for got, v, fill in [(y, x, -2.5), (z, n, 2**30 + 1)]:
            wanted: Rows = {
                "lang.shift_lanes(v, distance)": _shifted(v, distance, 0),
                "lang.shift_lanes(v, distance, fill)": _shifted(v, distance, fill),
                **{f"lang.shift_lanes(v, {by}, fill)": _shifted(v, by, fill) for by in (1, -3, 300)},
            }
            expect_rows(trial, got, wanted, dtype=v.dtype, distance=distance, fill=fill)


@kernel
def scan_vectors(block: Block, floats: In, integers: In, y: Out, z: Out) -> None:
    y.store(0, lang.cumsum_lanes(floats.load(0)))
    z.store(0, lang.cumsum_lanes(integers.load_int(0)))


def _tree_sum(x: Array, last: int, span: int) -> np.float32:
    """Add the `span` lanes that end at `last`, in the order that `lang.cumsum_lanes` states."""
    if span == 1:
        return np.float32(x[last])
    upper = _tree_sum(x, last, half := span // 2)
    return upper if last < half else upper + _tree_sum(x, last - half, half)


@check
def lanes_are_summed_in_the_stated_order(trial: Trial) -> None:
    ordinary, n = _vectors(trial)
    special = np.full_like(ordinary, -0.0)  # adding a 0.0 that was shifted in would lose the sign
    special[-2:] = math.inf, -math.inf
    for x in (ordinary, special):
        y, z = blank_rows(trial, 1, np.float32), blank_rows(trial, 1, np.int32)
        trial.dev.launch(scan_vectors, trial.dev.tensor(x), trial.dev.tensor(n), y, z)
        sums = [_tree_sum(x, lane, len(x)) for lane in range(len(x))]
        expect_rows(trial, y, {"lang.cumsum_lanes(x)": sums}, x=x)
        expect_rows(trial, z, {"lang.cumsum_lanes(n)": np.cumsum(n, dtype=np.int32)}, n=n)
