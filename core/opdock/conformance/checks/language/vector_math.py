"""Check the further functions on vectors of floats, to their stated errors."""

import math
from collections.abc import Callable

import numpy as np

from opdock.conformance.checks.language.verdicts import are_identical, are_within, check_of
from opdock.conformance.trials import Trial, expect
from opdock.kernels import Block, In, Out, kernel
from opdock.kernels.language import lang
from opdock.operators.definition import Array
from opdock.plugin import LanguagePart

check = check_of(LanguagePart.VECTOR_MATH)
SMALLEST_NORMAL = 2.0**-126
FORMULAS: dict[str, tuple[Callable[[Array], Array], int]] = {
    "floor": (np.floor, 0),
    "round": (np.rint, 0),
    "log": (np.log, 1),
    "tanh": (np.tanh, 2),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
}
"""Each function of `lang` has its formula, and its stated error in units of the last place."""


@kernel
def apply_functions(block: Block, x: In, y: Out, pitch: int) -> None:
    for i in block.range(x.size, pitch):
        v, position = x.load(i), i
        for result in (
            lang.floor(v),
            lang.round(v),
            lang.log(v),
            lang.tanh(v),
            lang.sigmoid(v),
            lang.rsqrt(v),
            lang.sin(v),
            lang.cos(v),
        ):
            y.store(position, result)
            position += x.size


def _arguments(trial: Trial) -> Array:
    """Return 256 arguments, which fill whole vectors at every width."""
    random = np.random.default_rng(trial.options.seed)
    ends = [0.0, math.inf, math.nan, 3.4e38, SMALLEST_NORMAL, 1e-39, 1e-42, 1e-45]
    halves = [0.5, 0.49999997, 1.5, 2.5, 2.0**23 - 0.5, 2.0**23 + 1, 3e9]
    cancelling = [1.0, 1.0000001, 0.99999994, 1.001, 1e-4, 0.01, 0.62, 0.63]
    saturating = [9.0, 20.0, 50.0, 87.0, 89.0, 100.0, 200.0]
    angles = [*(math.pi / 2 * np.array([1, 2, 3, 4, 113 * 2, 1001, 63_000])), 99_999.0, 100_001.0, 1e7, 1e22]
    chosen = np.array([*ends, *halves, *cancelling, *saturating, *angles])
    drawn = [*random.uniform(0, 8, 48), *np.exp(random.uniform(-80, 80, 80 - len(chosen)))]
    sizes = np.append(chosen, drawn).astype(np.float32)
    return random.permutation(np.append(sizes, -sizes))  # large and small angles must share vectors


def _flushed(values: Array) -> Array:
    return np.where(np.abs(values) < SMALLEST_NORMAL, np.copysign(0, values), values)


@check
def vector_math_keeps_to_its_stated_errors(trial: Trial) -> None:
    dev, width, x = trial.dev, trial.dev.info.vector_width, _arguments(trial)
    pitch = max(width, dev.info.vector_alignment // x.itemsize)
    vectors = np.pad(x.reshape(-1, width), [(0, 0), (0, pitch - width)])
    y = dev.tensor(np.zeros((len(FORMULAS), *vectors.shape), np.float32))
    dev.launch(apply_functions, dev.tensor(vectors), y, pitch)
    wide, results = x.astype(np.float64), y.numpy()[..., :width].reshape(len(FORMULAS), -1)
    for got, (name, (formula, stated)) in zip(results, FORMULAS.items(), strict=True):
        wanted, ulps = formula(wide), trial.allowed_ulps(stated) if stated else 0
        agrees = are_within(got, wanted, ulps)
        if not trial.options.strict:
            agrees |= are_identical(got, _flushed(formula(_flushed(wide))))
        i = np.argmin(agrees)
        problem = f"lang.{name}({x[i]!s}) is {got[i]!s}, not {wanted[i]} to {ulps} units in the last place"
        expect(agrees.all(), problem)
