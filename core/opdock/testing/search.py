"""Let Hypothesis find the smallest case that fails."""

import random
from collections.abc import Callable
from typing import TypeVar

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import Flaky, NoSuchExample

from opdock.plugin import Error

T = TypeVar("T")


def smallest_failure(
    cases: st.SearchStrategy[T], attempt: Callable[[T], object], max_examples: int, seed: int
) -> tuple[T, Error] | None:
    """An attempt fails by raising an `Error`. If it rejects every case, Hypothesis raises `Unsatisfiable`."""
    failures: list[tuple[T, Error]] = []

    def fails(case: T) -> bool:
        try:
            attempt(case)
        except Error as error:
            failures[:] = [(case, error)]
            return True
        return False

    settings = hypothesis.settings(
        max_examples=max_examples,
        deadline=None,
        database=None,
        derandomize=False,
        verbosity=hypothesis.Verbosity.quiet,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    try:
        hypothesis.find(cases, fails, settings=settings, random=random.Random(seed))
    except NoSuchExample:
        return None
    except Flaky:
        if not failures:  # else it fails on some runs only, and the last failure will do
            raise
    return failures[0]
