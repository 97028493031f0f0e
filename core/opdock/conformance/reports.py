"""Run a session under pytest for the command line, and sum it up."""

import json
import os
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest.mock import patch

import pytest

from opdock.conformance.checks import NAMES
from opdock.conformance.sessions import FAILURES, Result, Session
from opdock.plugin import Error

OUTCOMES = "passed", "unsupported", "known", *FAILURES, "not run"


class _Plugin:
    def __init__(self, session: Session) -> None:
        self._session = session

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize("check", self._session.names)

    @pytest.fixture
    def run_check(self) -> Callable[[str], None]:
        return self._run

    def _run(self, name: str) -> None:
        session, total = self._session, len(self._session.names)
        print(
            f"[{len(session.results) + 1:>{len(str(total))}}/{total}] {name} ... ",
            end="",
            file=sys.stderr,
            flush=True,
        )
        try:
            session.test(name)
        finally:
            print(
                session.results[-1].outcome
                if session.results and session.results[-1].name == name
                else "stopped",
                file=sys.stderr,
            )


def run_with_progress(session: Session) -> None:
    suite = Path(__file__).with_name("collected.py")
    # The user's own pytest settings and plugins are for the user's own tests.
    alone = [
        "-c",
        os.devnull,
        "--noconftest",
        "--capture=no",
        "--assert=plain",
        "--import-mode=importlib",
        "-p",
        "no:terminal",
        "-p",
        "no:cacheprovider",
    ]
    try:
        with patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS=""):
            status = pytest.main([*alone, f"--rootdir={suite.parent}", str(suite)], [_Plugin(session)])
    finally:
        session.stop()
    if len(session.results) != len(session.names):
        raise Error(
            f"the kit stopped after {len(session.results)} of {len(session.names)} checks ({status!r}); "
            "run it again"
        )


def as_json(session: Session) -> str:
    return json.dumps(
        {
            "backend": session.options.backend,
            "seed": session.options.seed,
            "conforms": session.conforms,
            "checks": [
                result._asdict() | {"seconds": round(result.seconds, 2)} for result in session.results
            ],
        },
        indent=2,
    )


def as_table(session: Session) -> Iterator[str]:
    results, failed = session.results, _failed(session)
    for result in failed:
        yield from (
            "",
            f"{result.name}: {result.outcome}",
            *(f"  {line}" for line in result.detail.splitlines()),
        )
        yield f"  {session.how_to_repeat(result.name)}"
    notes: dict[tuple[str, str], list[str]] = {}
    for result in results:
        if result.detail and result.outcome not in FAILURES:
            notes.setdefault((result.outcome, result.detail), []).append(result.name)
    for (outcome, detail), names in notes.items():
        yield from (
            "",
            f"{outcome}: {detail}",
            *textwrap.wrap(", ".join(names), 100, initial_indent="  ", subsequent_indent="  "),
        )
    counts = Counter((result.name.partition("/")[0], result.outcome) for result in results)
    yield from ("", f"{'':<10}" + "".join(f"{outcome:>{len(outcome) + 2}}" for outcome in OUTCOMES))
    for area in dict.fromkeys(area for area, _ in counts):
        yield f"{area:<10}" + "".join(
            f"{counts[area, outcome] or '.':>{len(outcome) + 2}}" for outcome in OUTCOMES
        )
    totals = Counter(result.outcome for result in results) + Counter({"left out": len(NAMES) - len(results)})
    verdict = (
        f"does not conform: {len(failed)} failed, so start with {failed[0].name}"
        if failed
        else "conforms: " + ", ".join(f"{count} {outcome}" for outcome, count in totals.items())
        if session.conforms
        else "is not shown to conform: checks were not run, or all were unsupported"
    )
    yield from (
        "",
        f"{session.options.backend} {verdict} ({sum(result.seconds for result in results):.0f} s, "
        f"seed {session.options.seed})",
    )


def _failed(session: Session) -> list[Result]:
    return [result for result in session.results if result.outcome in FAILURES]
