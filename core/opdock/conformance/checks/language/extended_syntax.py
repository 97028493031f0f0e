"""Check bool parameters, named tuples, `**`, `^` on masks, and the functions that come with them."""

import math
from typing import NamedTuple

import numpy as np

from opdock.conformance.checks.language.rows import Rows, blank_rows, expect_rows, in_vectors, store_rows
from opdock.conformance.checks.language.verdicts import check_of, expect_failure, expect_within
from opdock.conformance.trials import Trial, expect_equal
from opdock.kernels import Block, In, Out, kernel
from opdock.kernels.language import lang
from opdock.plugin import LanguagePart

check = check_of(LanguagePart.EXTENDED_SYNTAX)


@kernel
def use_bools(block: Block, first: bool, y: Out, second: bool) -> None:
    y[0], y[1], y[2] = first, 10 if second else 20, first + (not second)


@check
def extended_syntax_has_bool_parameters(trial: Trial) -> None:
    for first, second in [(True, False), (False, True), (True, True)]:
        y = trial.dev.tensor([-1] * 3)
        trial.dev.launch(use_bools, first, y, second)
        what = f"[a, 10 if b else 20, a + (not b)], for a = {first} and b = {second},"
        expect_equal(y.numpy(), [first, 10 if second else 20, first + (not second)], what)


class Tile(NamedTuple):
    rows: int
    columns: int
    scale: float = 0.5


CONSTANT_TILE = Tile(3, 5, 0.25)


def _transposed(tile: Tile) -> Tile:
    return Tile(columns=tile.rows, scale=tile.scale, rows=tile.columns)


@kernel
def use_named_tuples(block: Block, y: Out, n: int) -> None:
    tile = Tile(n, n + 1)
    y[0], y[1], y[2] = tile.rows, tile[1], tile.scale
    y[3], y[4], y[5] = _transposed(tile)
    y[6], y[7] = CONSTANT_TILE.columns, _transposed(CONSTANT_TILE).scale


@check
def extended_syntax_has_named_tuples(trial: Trial) -> None:
    y = trial.dev.tensor([-1.0] * 8)
    trial.dev.launch(use_named_tuples, y, 7)
    expect_equal(y.numpy()[:3], [7, 8, 0.5], "a named tuple's items, by name, by index and by default,")
    expect_equal(y.numpy()[3:6], [8, 7, 0.5], "a named tuple that a function makes by keywords and returns")
    expect_equal(y.numpy()[6:], [5, 0.25], "the fields of a constant named tuple")


@kernel
def compute_with_integers(block: Block, y: Out, a: int, exponent: int, divisor: int) -> None:
    y[0], y[1], y[2] = a**exponent, a**2, (-2) ** exponent
    y[3], y[4] = divmod(a, divisor)


@check
def extended_syntax_has_integer_powers_and_divmod(trial: Trial) -> None:
    y = trial.dev.tensor([-1] * 5)
    # A float64 cannot hold 3**39, and -2**63 is the last power that fits.
    for a, n, b in [(3, 39, 2), (-7, 3, 2), (7, 1, -2), (0, 0, 5), (-1, 63, -4), (2**31 + 1, 2, 10)]:
        trial.dev.launch(compute_with_integers, y, a, n, b)
        what = f"[a ** n, a ** 2, (-2) ** n, *divmod(a, b)], for a = {a}, n = {n} and b = {b},"
        expect_equal(y.numpy(), [a**n, a**2, (-2) ** n, *divmod(a, b)], what)
    expect_failure(trial, "an integer to a negative power", compute_with_integers, y, 2, -1, 1)
    expect_failure(trial, "divmod(2, 0)", compute_with_integers, y, 2, 1, 0)


@kernel
def compute_with_floats(block: Block, y: Out, a: float, b: float, n: int) -> None:
    y[0], y[1], y[2], y[3] = a**2, a**b, a**n, n**b
    y[4] = math.log2(a)
    y[5], y[6] = divmod(b, 0.75)


@check
def extended_syntax_has_float_powers_and_log2(trial: Trial) -> None:
    y = trial.dev.tensor([-1.0] * 7)
    ordinary = [(2.7, 1.3, 3), (-1.1, 3.0, -2), (1024.0, -0.5, 2)]
    special = [(-8.0, 0.5, 0), (0.0, -1.0, -3), (-0.0, -3.0, 3), (1e200, 2.5, 5), (math.nan, 0.0, 1)]
    for a, b, n in ordinary + special:
        trial.dev.launch(compute_with_floats, y, a, b, n)
        wanted = {
            "a ** 2": (a * a, 0),
            "a ** b": (np.power(a, b), 2),
            "a ** n": (np.power(a, float(n)), 2),
            "n ** b": (np.power(float(n), b), 2),
            "math.log2(a)": (np.log2(a), 2),
            "divmod(b, 0.75)[0]": (b // 0.75, 0),
            "divmod(b, 0.75)[1]": (b % 0.75, 0),
        }
        for got, (name, (value, ulps)) in zip(y.numpy(), wanted.items(), strict=True):
            expect_within(got, value, trial.allowed_ulps(ulps), f"{name}, for a = {a}, b = {b} and n = {n},")


@kernel
def compute_with_vectors(block: Block, x: In, y: Out) -> None:
    a = x.load(0)
    store_rows(y, (a**1, a**2, a**3, a**7, a**16, lang.where((a > 0.0) ^ (abs(a) > 1.0), 1.0, 0.0)))


@check
def extended_syntax_has_vector_powers_and_xor_of_masks(trial: Trial) -> None:
    values = np.array([1.1, -1.7, 0.3, -0.9, -0.0, 1e10, -math.inf, math.nan], np.float32)
    for (a,) in in_vectors(trial, values):
        powers = np.cumprod([a] * 16, axis=0)  # each product is rounded to float32 in turn
        wanted: Rows = {
            **{f"a ** {n}": powers[n - 1] for n in (1, 2, 3, 7, 16)},
            "(a > 0.0) ^ (abs(a) > 1.0)": (a > 0) ^ (abs(a) > 1),
        }
        y = blank_rows(trial, len(wanted), np.float32)
        trial.dev.launch(compute_with_vectors, trial.dev.tensor(a), y)
        expect_rows(trial, y, wanted, a=a)


@kernel
def measure_and_reverse(block: Block, y: Out, start: int, stop: int, step: int) -> None:
    indices, items = range(start, stop, step), (start, stop, step)
    y[0], y[1] = len(indices), len(items)
    position = 2
    for item in reversed(items):
        y[position] = item
        position += 1
    for index in reversed(indices):
        y[position] = index
        position += 1


@check
def extended_syntax_has_len_and_reversed(trial: Trial) -> None:
    for items in [(0, 4, 1), (2, 12, 3), (9, -2, -4), (5, 5, 1), (7, 2, 2)]:
        indices = range(*items)
        wanted = [len(indices), len(items), *reversed(items), *reversed(indices), -99]
        y = trial.dev.tensor([-99] * len(wanted))
        trial.dev.launch(measure_and_reverse, y, *items)
        what = f"[len(r), len(t), *reversed(t), *reversed(r)], for t = {items} and r = range(*t),"
        expect_equal(y.numpy(), wanted, what)
