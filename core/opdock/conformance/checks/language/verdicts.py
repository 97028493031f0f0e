"""Register the checks of a part of the language, and state what they expect."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from opdock.conformance.trials import Check, Trial, check_in, expect_where
from opdock.kernels import Kernel
from opdock.operators.definition import Array
from opdock.plugin import CheckError, LanguagePart, LaunchError, kind_of


def check_of(*parts: LanguagePart) -> Callable[[Check], Check]:
    """Return a decorator that adds a check, which is unsupported unless the backend states these parts.

    Do not list a part's prerequisites: a backend that states the part without them must fail.
    """

    def register(function: Check) -> Check:
        @functools.wraps(function)
        def if_stated(trial: Trial) -> None:
            trial.need_language_parts(*parts)
            with np.errstate(all="ignore"):  # the oracles overflow and make NaN on purpose
                function(trial)

        return check_in("language")(if_stated)

    return register


def are_identical(got: Array, wanted: Array) -> Any:
    """Compare each pair of elements, such that all NaNs are alike and -0.0 differs from 0.0."""
    if kind_of(got.dtype) != "f":
        return got == wanted
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    return ((got == wanted) & (np.signbit(got) == np.signbit(wanted))) | (np.isnan(got) & np.isnan(wanted))


def are_within(got: Array, wanted: Array, ulps: int) -> Any:
    """Compare floats with exact results, to units in the last place. Zeros and infinities must be exact."""
    rounded = wanted.astype(got.dtype)
    is_near = np.abs(got - wanted) <= ulps * np.spacing(np.abs(rounded)).astype(np.float64)
    return are_identical(got, rounded) | (is_near & (wanted != 0))


def expect_within(got: Any, wanted: npt.ArrayLike, ulps: int, what: str) -> None:
    """Require floats to be within `ulps` units of their last place, by the rule of `are_within`."""
    got, wanted = np.asarray(got), np.asarray(wanted, np.float64)
    expect_where(are_within(got, wanted, ulps), got, wanted, what)


def expect_failure(trial: Trial, what: str, kernel: Kernel, *arguments: Any) -> None:
    """Require a launch to fail. It gets a stream of its own, so that the check can go on."""
    stream = trial.dev.stream()
    try:
        trial.dev.launch(kernel, *arguments, stream=stream)
        stream.synchronize()
    except (LaunchError, CheckError):  # a backend that checks kernels may raise the latter
        return
    raise CheckError(f"{what} did not fail the launch")
