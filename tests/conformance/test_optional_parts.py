"""The kit's checks of binders, transfers, waits and wrapped memory: what passes them, and what they find."""

import contextlib
import json
import re
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import opdock as od
import support
from opdock import conformance, plugin
from opdock.cli import app
from opdock.conformance.checks import NAMES
from opdock.conformance.trials import CHECKS, NotProvidedError, Options, Trial
from support import faulty_parts

AREAS = "binding", "resizing", "transfers", "wrapping", "waits"
PARTS = [name for name in NAMES if name.startswith(AREAS)]
NO_MAP = "wrapping/a_map_of_wrapped_memory_is_the_hosts_own"
NEED_KERNELS = [
    "binding/a_binder_replaces_the_listed_scalars_and_no_others",
    "binding/a_binder_keeps_the_blocks_and_the_config",
    "resizing/a_resized_launch_takes_new_counts_and_tiling_data",
    "resizing/a_resized_launch_takes_a_new_number_of_blocks",
]
READ_ONLY = "wrapping/read_only_pages_can_be_wrapped"


@pytest.fixture(scope="module", autouse=True)
def backends(tmp_path_factory):
    site = tmp_path_factory.mktemp("optional_parts")
    targets = {name: f"support.faulty_parts:BACKENDS.{name}" for name in faulty_parts.FAULTS}
    targets |= {
        name: f"conformance.complete_backend:{name}" for name in ("complete", "complete_add", "declining")
    }
    support.install(
        site, "optional_parts", **targets, wrap_touches_pages="support.faulty_parts:wrap_touches_pages"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site), prepend=":")
        patch.setattr(sys, "path", [*sys.path, str(site)])
        yield


def verdict(check, backend):
    """Run one check in this process, and return "passed", "unsupported" or its complaint."""
    trial = Trial(Options(backend=backend), str)
    try:
        CHECKS[check](trial)
    except NotProvidedError:
        return "unsupported"
    except od.Error as error:
        return str(error)
    finally:
        with contextlib.suppress(od.Error):
            trial.dev.close()
    return "passed"


def not_passed(backend):
    return {name: said for name in PARTS if (said := verdict(name, backend)) != "passed"}


def test_a_backend_with_only_an_add_is_checked_too():
    assert not_passed("complete_add") == dict.fromkeys([*NEED_KERNELS, NO_MAP], "unsupported")


@pytest.mark.slow
def test_a_backend_in_plain_python_passes_every_check():
    assert not_passed("complete") == {NO_MAP: "unsupported"}


@pytest.mark.parametrize("backend", ["opaque", "declining"])
def test_a_backend_without_the_parts_is_not_blamed(backend):
    assert not_passed(backend) == dict.fromkeys(PARTS, "unsupported")


def test_numba_fast_has_every_part():
    one_of_each = [
        "binding/run_if_idle_takes_a_bound_batch",
        "order/run_if_brief_runs_all_launches_and_overtakes_nothing",
        "failures/a_batch_that_fails_in_run_if_brief_does_not_run_again",
        "resizing/a_joined_batch_runs_each_part_in_order",
        "transfers/a_copy_may_stay_within_one_allocation",
        "transfers/a_fill_takes_any_byte",
        "wrapping/wrapping_keeps_the_bytes",
        "waits/a_wait_for_finished_batches_finishes",
    ]
    report = support.command("conform", "--backend=numba_fast", *(f"--only={name}" for name in one_of_each))
    assert f"conforms: {len(one_of_each)} passed" in report


# The core takes other paths for a backend with these parts, and the rest of the kit runs through those.
THE_REST = ["device", "memory", "op_types", "order", "lifetimes", "failures"]
test_the_core_on_a_complete_backend = pytest.mark.slow(
    conformance.suite("complete_add", only=[*THE_REST, "operators/Add"], examples=6, max_elements=1000)
)
test_the_core_on_a_declining_backend = pytest.mark.slow(
    conformance.suite("declining", only=["order/copies*", "order/events*", "order/a_graph*"])
)


def test_the_complete_backend_needs_only_public_names():
    source = Path(__file__).with_name("complete_backend.py").read_text()
    imports = set(re.findall(r"^(?:from|import) opdock.*", source, re.MULTILINE))
    assert imports == {"from opdock import plugin", "import opdock_cpu_ref"}
    parts = {"Binder", "Binding", "BindingScheduler", "TransferScheduler", "UnboundLaunch", "WaitingQueue"}
    assert parts | set(re.findall(r"\bplugin\.(\w+)", source)) <= set(plugin.__all__)


def test_every_check_has_a_planted_fault():
    assert {fault.check for fault in faulty_parts.FAULTS.values()} | {READ_ONLY} == set(PARTS)


@pytest.mark.slow
@pytest.mark.parametrize("backend", faulty_parts.FAULTS)
def test_a_planted_fault_is_the_first_failure_of_its_area(backend):
    check, said = faulty_parts.FAULTS[backend]
    area = check.partition("/")[0]
    earlier = {name: verdict(name, backend) for name in PARTS[: PARTS.index(check)] if name.startswith(area)}
    assert set(earlier.values()) <= {"passed", "unsupported"}, earlier
    assert said in verdict(check, backend)


@pytest.mark.slow
def test_a_write_to_read_only_pages_is_the_first_failure_of_its_area():
    done = CliRunner().invoke(app, ["conform", "--backend=wrap_touches_pages", "--only=wrapping", "--json"])
    *earlier, last = json.loads(done.stdout)["checks"]
    assert {each["outcome"] for each in earlier} <= {"passed", "unsupported"}
    assert (last["name"], last["outcome"]) == (READ_ONLY, "crashed")
    assert "mapped read-only" in last["detail"]
