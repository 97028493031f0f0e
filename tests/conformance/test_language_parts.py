"""The kit's checks of the optional parts of the kernel language."""

import contextlib
import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest

import opdock as od
from opdock import lang, plugin
from opdock.conformance.checks import NAMES
from opdock.conformance.trials import CHECKS, NotProvidedError, Options, Trial
from opdock.plugin import LanguagePart as Part
from support import backends
from support.faulty_language_parts import FAULTS

ALL = [name.removeprefix("language/") for name in NAMES if name.startswith("language/")]
PREREQUISITES = {
    Part.DOT_PRODUCTS: [Part.INTEGER_VECTORS],
    Part.LANES: [Part.INTEGER_VECTORS],
    Part.MASKED_MEMORY: [Part.INTEGER_VECTORS],
    Part.VECTOR_MATH: [Part.INTEGER_VECTORS, Part.LANES, Part.EXTENDED_SYNTAX],
}


def verdict(check, backend="opaque", strict=True, **options):
    """Run one check in this process, and return "passed", or its outcome and why."""
    trial = Trial(Options(backend=backend, strict=strict, **options), str)
    try:
        CHECKS[f"language/{check}"](trial)
    except NotProvidedError as lack:
        return f"unsupported: {lack}"
    except od.Error as error:
        return f"wrong: {error}"
    finally:
        with contextlib.suppress(od.Error):
            trial.dev.close()
    return "passed"


@pytest.fixture
def state_only(monkeypatch):
    """Give a function that makes `opaque` state just these parts."""
    info = backends.opaque.opdock_describe()

    def state(*parts):
        describe = plugin.hookimpl(lambda self: dataclasses.replace(info, language_parts=parts))
        monkeypatch.setattr(backends.Opaque, "opdock_describe", describe)

    return state


def checks_of(part):
    names = [name for name in ALL if name.startswith(part)]
    assert names
    return names


@pytest.mark.parametrize("check", ALL)
def test_each_planted_fault_is_found(check):
    assert verdict(check) == "passed"
    assert FAULTS[check]
    missed = {}
    for name, plant in FAULTS[check].items():
        with pytest.MonkeyPatch.context() as patch:
            plant(patch)
            said = verdict(check)
        # A slip in a fault's own code would fail any check.
        if not said.startswith("wrong") or re.search("TypeError|AttributeError|NameError", said):
            missed[name] = said
    assert missed == {}


@pytest.mark.parametrize(
    ("fault", "is_allowed"),
    [("sin", True), ("overflowing sigmoid", True), ("large sin", False), ("round half up", False)],
)
def test_a_run_that_is_not_strict_allows_only_small_errors_and_flushing(monkeypatch, fault, is_allowed):
    (check,) = checks_of(Part.VECTOR_MATH)
    FAULTS[check][fault](monkeypatch)
    assert (verdict(check, strict=False) == "passed") == is_allowed


def test_a_dtype_that_is_left_out_is_not_checked(monkeypatch):
    check = "more_atomics_update_and_return_the_old_value"
    FAULTS[check]["signed uint32"](monkeypatch)
    assert verdict(check, dtypes=["float32"]) == "passed"
    assert "on a uint32 of" in verdict(check, dtypes=["uint32"])


def test_a_backend_with_no_parts_skips_each_check_and_names_its_part(state_only):
    state_only()
    reason = "unsupported: it does not state the part '{}' of the kernel language"
    wanted = {check: reason.format(part) for part in Part for check in checks_of(part)}
    wanted["all_parts_work_together"] = reason.format("shapes")
    assert {check: verdict(check) for check in ALL} == wanted


@pytest.mark.parametrize("part", Part)
def test_a_part_and_its_prerequisites_are_enough_for_its_checks(state_only, part):
    state_only(part, *PREREQUISITES.get(part, ()))
    assert {verdict(check, dtypes=["float32"]) for check in checks_of(part)} == {"passed"}
    assert verdict("all_parts_work_together").startswith("unsupported")


@pytest.mark.parametrize(
    ("part", "lacking"), [(part, each) for part, needed in PREREQUISITES.items() for each in needed]
)
def test_a_part_without_a_prerequisite_fails(state_only, part, lacking):
    state_only(*{*Part} - {lacking})
    assert re.match(f"wrong: .* needs the part '{lacking}'", verdict(checks_of(part)[0]))


@pytest.mark.parametrize(
    "profile", ["ascend_vector", "vector_width=4,vector_alignment=64,max_block_dim=1", "vector_width=256"]
)
def test_the_checks_suit_other_devices(monkeypatch, profile):
    monkeypatch.setenv("OPDOCK_DEVICE_PROFILE", profile)
    verdicts = {check: verdict(check, "cpu_ref", dtypes=["float16", "int8"]) for check in ALL}
    assert verdicts == dict.fromkeys(ALL, "passed")


@od.kernel
def needs_shapes(block: od.Block, y: od.InOut) -> None:
    y[0] = y.ndim


@od.kernel
def needs_extended_syntax(block: od.Block, y: od.InOut) -> None:
    y[0] = y[0] ** 3


@od.kernel
def needs_parallel_loops(block: od.Block, y: od.InOut) -> None:
    for i in block.parallel(range(2)):
        y[i] = 1.0


@od.kernel
def needs_more_atomics(block: od.Block, y: od.InOut) -> None:
    y.atomic_max(0, 1.0)


@od.kernel
def needs_integer_vectors(block: od.Block, y: od.InOut) -> None:
    y.store(0, lang.to_floats(block.splat_int(1)))


@od.kernel
def needs_dot_products(block: od.Block, y: od.InOut) -> None:
    y[0] = lang.max_lanes(lang.dot_s8(block.splat_int(0), block.splat_int(1), block.splat_int(1)))


@od.kernel
def needs_lanes(block: od.Block, y: od.InOut) -> None:
    y[0] = block.splat(1.0)[0]


@od.kernel
def needs_masked_memory(block: od.Block, y: od.InOut) -> None:
    y.store(0, block.splat(1.0), block.mask(1))


@od.kernel
def needs_vector_math(block: od.Block, y: od.InOut) -> None:
    y.store(0, lang.cos(block.splat(0.0)))


@pytest.mark.parametrize("part", Part)
def test_a_kernel_that_needs_an_unstated_part_is_refused_at_its_line(state_only, part):
    kernel = globals()[f"needs_{part}"]
    lines = Path(__file__).read_text().splitlines()
    line = lines.index(f"def needs_{part}(block: od.Block, y: od.InOut) -> None:") + 2
    state_only(*{*Part} - {part})
    refusal = re.escape(f"{__file__}:{line}: kernel needs_{part} needs the part '{part}'")
    with od.open("opaque") as dev, pytest.raises(od.UnsupportedError, match=refusal):
        dev.launch(kernel, dev.tensor(np.ones(256, np.float32)))
    state_only()
    with od.open("opaque") as dev, pytest.raises(od.UnsupportedError, match=re.escape(f"{__file__}:{line}:")):
        dev.launch(kernel, dev.tensor(np.ones(256, np.float32)))
    state_only(part, *PREREQUISITES.get(part, ()))
    with od.open("opaque") as dev:
        dev.launch(kernel, y := dev.tensor(np.ones(256, np.float32)))
        assert y.numpy()[0] == 1
