"""A run of the kit, as pytest tests."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from opdock import backends
from opdock.conformance.checks import AREAS, NAMES
from opdock.conformance.trials import Options
from opdock.conformance.workers import Worker
from opdock.kernels.binaries.files import FilePath, checked_path, read_file
from opdock.plugin import ArgumentError
from opdock.runtime.tensors.specs import checked_dtype

FAILURES = "wrong", "crashed", "hung"
MOST_HANGS = 3
TIMEOUT = 60
MAX_KNOWN_BYTES = 2**20


class Result(NamedTuple):
    name: str
    outcome: str
    """passed, unsupported, known, not run, or one of `FAILURES`."""
    detail: str
    seconds: float


class Session:
    def __init__(
        self, options: Options, known_failures: FilePath | None, only: Sequence[str], timeout: float
    ) -> None:
        for name, value, least in [
            ("seed", options.seed, 0),
            ("examples", options.examples, 1),
            ("max_elements", options.max_elements, 100),
        ]:
            if not isinstance(value, int) or value < least:
                raise ArgumentError(f"{name} is {value!r}; give an integer from {least}")
        if not isinstance(timeout, int | float) or not 0 < timeout <= 86400:
            raise ArgumentError(f"timeout is {timeout!r}; give seconds above 0 and up to a day")
        if isinstance(only, str):
            raise ArgumentError(f"only is {only!r}; give a list of patterns")
        self.options = replace(options, dtypes=[checked_dtype(dtype).name for dtype in options.dtypes])
        chosen = {name for pattern in only or ["*"] for name in _matching(pattern, "the selection")}
        self.names = [name for name in NAMES if name in chosen]
        self.results: list[Result] = []
        self._known = _read_known(known_failures) if known_failures else {}
        self._timeout = timeout
        self._worker: Worker | None = None
        self._failures: dict[str, str] = {}  # the known ones too

    def test(self, name: str) -> None:
        """Run a check, and tell pytest how it went."""
        import pytest  # slow to import, and the worker processes do without it

        self.results.append(result := self._run(name))
        if result.outcome in ("unsupported", "not run"):
            pytest.skip(f"{result.outcome}: {result.detail}")
        if result.outcome == "known":
            pytest.xfail(result.detail)
        if result.outcome in FAILURES:
            pytest.fail(f"{result.outcome}: {result.detail}\n  {self.how_to_repeat(name)}", pytrace=False)

    def how_to_repeat(self, name: str) -> str:
        options, usual = self.options, Options(backend="")
        flags = [
            f"--only {name}",
            f"--seed {options.seed}",
            *(f"--dtype {dtype}" for dtype in options.dtypes),
        ]
        flags += [f"--examples {options.examples}"] * (options.examples != usual.examples)
        flags += [f"--max-elements {options.max_elements}"] * (options.max_elements != usual.max_elements)
        flags += ["--strict"] * options.strict
        flags += [f"--timeout {self._timeout:g}"] * (self._timeout != TIMEOUT)
        return f"again: OPDOCK_BACKEND={options.backend} opdock conform {' '.join(flags)}"

    @property
    def conforms(self) -> bool:
        """A run that checked nothing, or stopped early, shows nothing."""
        outcomes = {result.outcome for result in self.results}
        return not outcomes & {*FAILURES, "not run"} and outcomes != {"unsupported"}

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = None

    def _run(self, name: str) -> Result:
        if cause := self._reason_to_stop():
            return Result(name, "not run", cause, 0)
        start, outcome = time.perf_counter(), "crashed"
        self._worker = self._worker or Worker(self.options)
        try:
            outcome, detail = self._worker.run(name, self._timeout)
        finally:
            if outcome in FAILURES or name == self.names[-1]:  # a fault may have damaged the process
                self.stop()
        if outcome in FAILURES:
            self._failures[name] = outcome
        if name in self._known and outcome in FAILURES:
            outcome, detail = "known", self._known[name]
        elif name in self._known and outcome == "passed":
            detail = "it is listed as a known failure; take it off the list, or narrow the pattern"
        return Result(name, outcome, detail, time.perf_counter() - start)

    def _reason_to_stop(self) -> str | None:
        if NAMES[0] in self._failures:
            return "the device does not open and close properly"
        is_hopeless = list(self._failures.values()).count("hung") >= MOST_HANGS
        return f"{MOST_HANGS} checks have hung" if is_hopeless else None


def suite(
    backend: str | None = None,
    *,
    known_failures: FilePath | None = None,
    only: Sequence[str] = (),
    seed: int = 0,
    examples: int = 30,
    max_elements: int = 100_000,
    dtypes: Sequence[str] = (),
    strict: bool = False,
    timeout: float = TIMEOUT,
) -> Callable[..., None]:
    """A pytest test for each check. Give the result a name that starts with `test_`.

    The arguments are the options of `opdock conform`. Without a backend, `OPDOCK_BACKEND` chooses.
    """
    import pytest

    options = Options(
        backend=backends.chosen_name(backend),
        seed=seed,
        examples=examples,
        max_elements=max_elements,
        dtypes=dtypes,
        strict=strict,
    )
    session = Session(options, known_failures, only, timeout)

    @pytest.mark.parametrize("check", session.names)
    def test_conformance(check: str) -> None:
        session.test(check)

    return test_conformance


def _matching(pattern: str, origin: str) -> list[str]:
    folded = pattern.strip().lower()
    if found := [
        name
        for name in NAMES
        if any(fnmatchcase(name.lower(), each) for each in (folded, f"{folded.rstrip('/')}/*"))
    ]:
        return found
    raise ArgumentError(
        f"{origin} names {pattern!r}, which is no check; "
        f"give AREA or AREA/NAME, with * for any text. The areas are {', '.join(AREAS)}"
    )


def _read_known(file: FilePath) -> dict[str, str]:
    """Each line is a check, or a pattern, and then the reason."""
    path = checked_path(file, "known_failures")
    known: dict[str, str] = {}
    for number, line in enumerate(
        read_file(path, MAX_KNOWN_BYTES).decode("utf-8-sig", "replace").splitlines(), 1
    ):
        pattern, *rest = line.split(maxsplit=1) or ["#"]
        if not pattern.startswith("#"):
            if not (reason := "".join(rest).lstrip("#:-= \t").strip()):
                raise ArgumentError(
                    f"line {number} of {path} gives no reason for {pattern!r}; write one after it, in UTF-8"
                )
            known |= dict.fromkeys(_matching(pattern.rstrip(":"), f"line {number} of {path}"), reason)
    return known
