"""The kit itself: what it finds, and what it says."""

import json
import sys

import pytest

import opdock as od
import support
from opdock import conformance
from opdock.conformance.checks import NAMES
from support import faulty

SMALL = "--examples", 12, "--max-elements", 100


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
    return support.python("-m", "opdock", "conform", *options, OPDOCK_BACKEND=backend)


@pytest.mark.slow
@pytest.mark.parametrize("backend", faulty.FIRST_FAILURES)
def test_a_planted_fault_fails_its_own_check_and_none_before(backend):
    check, outcome = faulty.FIRST_FAILURES[backend]
    chosen = [f"--only={name}" for name in NAMES[: NAMES.index(check) + 1]]
    timeout = 3 if outcome == "hung" else 60
    done = conform(backend, *chosen, *SMALL, "--dtype=float32", "--timeout", timeout, "--json")
    report = json.loads(done.stdout)
    failed = [each for each in report["checks"] if each["outcome"] not in ("passed", "unsupported")]
    assert [(each["name"], each["outcome"]) for each in failed] == [(check, outcome)]
    assert (done.returncode, report["conforms"]) == (1, False)


def test_a_failure_is_shrunk_and_can_be_repeated():
    done = conform("wrong_tail", "--only=operators/add", "--only=operators/Sub", "--seed=5")
    assert "wrong in 1 of 17 elements" in done.stdout
    assert "operators/Sub ... unsupported" in done.stderr
    assert "does not conform" in done.stdout.splitlines()[-1]
    again = done.stdout.partition("again: OPDOCK_BACKEND=wrong_tail opdock conform ")[2].splitlines()[0]
    assert (
        done.stdout.partition("again")[0]
        == conform("wrong_tail", *again.split()).stdout.partition("again")[0]
    )


@pytest.mark.parametrize(
    ("backend", "said"), [("crash", "got signal 11"), ("hang", "nothing happened for 2 s")]
)
def test_the_kit_outlives_a_backend(backend, said):
    chosen = "--only=launch/every*", "--only=operators/Relu"
    first, later = json.loads(conform(backend, *chosen, "--timeout=2", "--json").stdout)["checks"]
    assert said in first["detail"]
    assert "faulty.py" in first["detail"]
    assert later["outcome"] == "unsupported"


def test_a_backend_that_does_not_open_fails_once():
    report = json.loads(conform("nonesuch", "--json").stdout)
    assert [each["outcome"] for each in report["checks"]] == ["wrong"] + ["not run"] * (len(NAMES) - 1)


def test_a_run_that_checks_nothing_does_not_pass(tmp_path):
    (known := tmp_path / "known.txt").write_text("device  no driver yet")
    for done in conform("bare", "--only=operators/Add"), conform("nonesuch", "--known-failures", known):
        assert done.returncode == 1
        assert "is not shown to conform" in done.stdout


def test_known_failures_as_people_save_them(tmp_path):
    known = tmp_path / "known.txt"
    known.write_bytes("\ufeff# ours\r\n\r\n Memory/gives_back*:\tDMA ends at 4 KiB\r\n".encode())
    done = conform("shortcopy", "--only=memory/gives*", "--known-failures", known)
    assert done.returncode == 0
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
        "test_all = conformance.suite('wrong_tail', only=['device', 'operators/Add', 'operators/Sub'])\n"
    )
    assert "1 failed, 3 passed, 1 skipped" in support.python("-m", "pytest", "-q", cwd=tmp_path).stdout
