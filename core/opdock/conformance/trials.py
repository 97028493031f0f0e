"""What a check is given, and how it states its verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable

from opdock.operators.registry import registry_of
from opdock.plugin import DTYPES, PYTHON_FORM, CheckError, Implementation, LanguagePart, dtype_of
from opdock.runtime import device as devices
from opdock.testing.search import smallest_failure

T = TypeVar("T")
SLACK = 4
"""Unless the kit is strict, the error may be this many times numba_fast's, and this many units more."""


@dataclass(frozen=True, kw_only=True)
class Options:
    backend: str
    seed: int = 0
    examples: int = 30
    """For each property, and each dtype and mode of an operator."""
    max_elements: int = 100_000
    dtypes: Sequence[str] = ()
    """Of operators. Empty means all that the backend claims."""
    strict: bool = False


class NotProvidedError(Exception):
    """The backend lacks what a check is about, and says so. That is no failure."""


class Trial:
    """One check's run, on a device of its own."""

    def __init__(self, options: Options, announce: Callable[[str], None]) -> None:
        self.options = options
        self.announce = announce
        """Say what runs next, in case it never returns."""
        self.dev = self.open()

    def open(self, index: int = 0) -> devices.Device:
        return devices.open(self.options.backend, index, fallback="allow")

    @property
    def compiles_kernels(self) -> bool:
        return PYTHON_FORM in self.dev._context.backend.load().kernel_forms

    @property
    def dtypes(self) -> list[np.dtype[Any]]:
        return [dtype_of(name) for name in self.options.dtypes or DTYPES]

    def allowed_ulps(self, strictly: int) -> int:
        """Return the allowed error in units of the last place, given what a strict run allows."""
        return strictly if self.options.strict else SLACK * (strictly + 1)

    def need_kernels(self) -> None:
        if not self.compiles_kernels:
            raise NotProvidedError("it cannot run @od.kernel")

    def need_language_parts(self, *parts: LanguagePart) -> None:
        """Raise `NotProvidedError` unless the backend runs kernels and states all these parts."""
        for part in parts:
            if part not in self.dev._context.backend.load().language_parts:
                raise NotProvidedError(f"it does not state the part {part.value!r} of the kernel language")
        self.need_kernels()

    @property
    def implementations(self) -> list[Implementation]:
        return registry_of(self.dev).implementations

    def for_all(
        self,
        cases: st.SearchStrategy[T],
        attempt: Callable[[T], object],
        examples: int | None = None,
        shown: Callable[[T], str] = repr,
    ) -> None:
        def announced(case: T) -> None:
            self.announce(shown(case))
            attempt(case)

        try:
            failure = smallest_failure(cases, announced, examples or self.options.examples, self.options.seed)
        except Unsatisfiable:
            raise NotProvidedError("it serves none of the drawn cases") from None
        if failure:
            raise CheckError(f"{failure[1]}\n  smallest case: {shown(failure[0])}")


Check = Callable[[Trial], None]
CHECKS: dict[str, Check] = {}
"""By AREA/NAME, in the order in which they run."""


def check_in(area: str) -> Callable[[Check], Check]:
    """Return a decorator that adds a check to the end of an area."""

    def register(function: Check) -> Check:
        CHECKS[f"{area}/{function.__name__}"] = function
        return function

    return register


def check(function: Check) -> Check:
    """Add a check to the area that its module is named after."""
    return check_in(function.__module__.rpartition(".")[2])(function)


def expect(holds: object, problem: str) -> None:
    if not holds:
        raise CheckError(problem)


def expect_equal(got: Any, wanted: npt.ArrayLike, what: str) -> None:
    got, wanted = np.asarray(got), np.asarray(wanted)
    expect(got.shape == wanted.shape, f"{what} has shape {list(got.shape)}, not {list(wanted.shape)}")
    expect_where((got == wanted) | ((got != got) & (wanted != wanted)), got, wanted, what)


def expect_near(got: Any, wanted: npt.ArrayLike, ulps: int, what: str) -> None:
    """Require floats to be within `ulps` units of their own last place, and NaN where `wanted` is."""
    got, wanted = np.asarray(got), np.asarray(wanted, np.float64)
    allowed = ulps * np.spacing(np.abs(wanted).astype(got.dtype))
    expect_where((np.abs(got - wanted) <= allowed) | (np.isnan(got) & np.isnan(wanted)), got, wanted, what)


def expect_where(
    agrees: npt.ArrayLike, got: np.ndarray[Any, Any], wanted: np.ndarray[Any, Any], what: str
) -> None:
    if len(wrong := np.argwhere(~np.asarray(agrees))):
        first = tuple(wrong[0].tolist())
        if not first:
            raise CheckError(f"{what} is {got}, not {wanted}")
        raise CheckError(
            f"{what} is wrong in {len(wrong):,} of {got.size:,} elements; "
            f"at {list(first)} it is {got[first]}, not {wanted[first]}"
        )
