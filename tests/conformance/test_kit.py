"""The kit itself: what it finds, and what it says."""

import contextlib
import json
import sys

import pytest
from typer.testing import CliRunner

import opdock as od
import support
from opdock import conformance
from opdock.cli import app
from opdock.conformance.checks import NAMES
from opdock.conformance.trials import CHECKS, NotProvidedError, Options, Trial
from support import faulty, faulty_language


@pytest.fixture(scope="module", autouse=True)
def faulty_backends(tmp_path_factory):
    site = tmp_path_factory.mktemp("faulty")
    targets = {name: f"support.faulty:BACKENDS.{name}" for name in faulty.FIRST_FAILURES}
    support.install(site, "faulty_backends", **targets)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site), prepend=":")
        patch.setattr(sys, "path", [*sys.path, str(site)])
        yield


def conform(backend, *options):
    """Run `opdock conform` in this process. Its checks still run in a process of their own."""
    return CliRunner().invoke(app, ["conform", *map(str, options)], env={"OPDOCK_BACKEND": backend})


def fails_here(check, backend, examples=12):
    """Run one check in this process, which spares starting another."""
    trial = Trial(Options(backend=backend, examples=examples, max_elements=100, dtypes=["float32"]), str)
    try:
        CHECKS[check](trial)
    except NotProvidedError:
        return False
    except od.Error:
        return True
    finally:
        with contextlib.suppress(od.Error):
            trial.dev.close()
    return False


def checks_before(check):
    """Those of its area, or for the checks that drive a queue themselves, those that do too."""
    return [
        name
        for name in NAMES[: NAMES.index(check)]
        if name.partition("/")[0] == check.partition("/")[0]
        and getattr(CHECKS[name], "__module__", None) == getattr(CHECKS[check], "__module__", None)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", [name for name, (_, how) in faulty.FIRST_FAILURES.items() if how == "wrong"]
)
def test_a_planted_fault_fails_its_own_check_and_none_before(backend):
    check, _ = faulty.FIRST_FAILURES[backend]
    assert [name for name in checks_before(check) if fails_here(name, backend)] == []
    assert fails_here(check, backend)


@pytest.mark.parametrize("check", faulty_language.FAULTS)
def test_a_fault_in_any_part_of_the_kernel_language_is_found(check):
    assert not fails_here(check, "opaque")
    missed = []
    for name, plant in faulty_language.FAULTS[check].items():
        with pytest.MonkeyPatch.context() as patch:
            plant(patch)
            missed += [] if fails_here(check, "opaque") else [name]
    assert missed == []


@pytest.mark.slow
def test_a_failure_is_shrunk_and_can_be_repeated():
    done = conform("wrong_tail", "--only=operators/add", "--only=launch/every*", "--seed=5")
    assert "wrong in 1 of 17 elements" in done.stdout
    assert "launch/every_block_runs_once ... unsupported" in done.stderr
    assert "does not conform" in done.stdout.splitlines()[-1]
    again = done.stdout.partition("again: OPDOCK_BACKEND=wrong_tail opdock conform ")[2].splitlines()[0]
    assert (
        done.stdout.partition("again")[0]
        == conform("wrong_tail", *again.split()).stdout.partition("again")[0]
    )


@pytest.mark.parametrize(
    ("backend", "timeout", "said"), [("crash", 60, "got signal 11"), ("hang", 2, "nothing happened for 2 s")]
)
def test_the_kit_outlives_a_backend(backend, timeout, said):
    check, outcome = faulty.FIRST_FAILURES[backend]
    done = conform(backend, f"--only={check}", "--only=sdma/has*", "--timeout", timeout, "--json")
    report = json.loads(done.stdout)
    first, later = report["checks"]
    assert (first["outcome"], later["outcome"]) == (outcome, "unsupported")
    assert said in first["detail"]
    assert "faulty.py" in first["detail"]
    assert (done.exit_code, report["conforms"]) == (1, False)


def test_a_backend_that_does_not_open_fails_once():
    report = json.loads(conform("nonesuch", "--json").stdout)
    assert [each["outcome"] for each in report["checks"]] == ["wrong"] + ["not run"] * (len(NAMES) - 1)


@pytest.mark.slow
def test_a_run_that_checks_nothing_does_not_pass(tmp_path):
    (known := tmp_path / "known.txt").write_text("device  no driver yet")
    for done in conform("bare", "--only=operators/Add"), conform("nonesuch", "--known-failures", known):
        assert done.exit_code == 1
        assert "is not shown to conform" in done.stdout


def test_known_failures_as_people_save_them(tmp_path):
    known = tmp_path / "known.txt"
    known.write_bytes("\ufeff# ours\r\n\r\n Memory/gives_back*:\tDMA ends at 4 KiB\r\n".encode())
    done = conform("shortcopy", "--only=memory/gives*", "--known-failures", known)
    assert done.exit_code == 0
    assert "known: DMA ends at 4 KiB" in done.stdout
    assert "take it off the list" in conform("bare", "--only=memory/gives*", "--known-failures", known).stdout


@pytest.mark.parametrize(
    ("line", "cause"), [("operators/Add", "line 1 .* no reason"), ("operators/Ad too slow", "no check")]
)
def test_a_known_failure_needs_a_check_and_a_reason(tmp_path, line, cause):
    (known := tmp_path / "known.txt").write_text(line)
    with pytest.raises(od.ArgumentError, match=cause):
        conformance.suite("bare", known_failures=known)


def test_it_runs_from_an_authors_pytest(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "from opdock import conformance\n"
        "chosen = ['device', 'launch/every*', 'op_types/every_op*']\n"
        "test_all = conformance.suite('misspelt_op_type', only=chosen)\n"
    )
    done = support.python("-m", "pytest", "-q", cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
    assert "1 failed, 3 passed, 1 skipped" in done.stdout
