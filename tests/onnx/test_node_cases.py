"""ONNX's own node cases, through `opdock.onnx.Backend`."""

import dataclasses
import re
import tomllib
import warnings
from functools import cache
from pathlib import Path

import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import opdock as od
import support
from opdock.onnx import Backend

REMAINING = tomllib.loads(Path(__file__).with_name("remaining_node_cases.toml").read_text())
LISTED = {name: group["outcome"] for group in REMAINING["group"] for name in group["cases"]}


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):  # some are made by overflowing
        return load_model_tests(kind="node")


def outcome(case, device, backend=Backend):
    """Anything but an `od.Error` is raised."""
    for data in case.data_sets:
        inputs, wanted = (
            [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in side]
            for side in data
        )
        try:
            got = backend.prepare(case.model, device).run(inputs)
        except od.Error:
            return "refused"
        if LISTED.get(case.name) == "random":
            return "random"
        try:
            Runner.assert_similar_outputs(wanted, got, case.rtol, case.atol)
        except (AssertionError, TypeError):
            return "differs"
    return "passes"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast"])
def test_all_pass_but_those_that_are_listed(backend):
    outcomes, fell_back = {}, []
    with od.open(backend, fallback="allow") as lenient:
        for case in cases():
            before = lenient.fallbacks
            outcomes[case.name] = outcome(case, lenient)
            if lenient.fallbacks != before:
                fell_back.append(case)
    assert {name: each for name, each in outcomes.items() if each != "passes"} == LISTED
    with od.open(backend, fallback="error") as strict:
        assert {outcome(case, strict) for case in fell_back} == {"refused"}
    passing = outcomes.keys() - LISTED.keys()
    counts = len(passing), len(outcomes), len(passing - {case.name for case in fell_back})
    assert counts == documented_counts()


class Reloaded(Backend):
    """Saves each model after one run, and runs what it loads from the file."""

    folder = None

    @classmethod
    def prepare(cls, model, device):
        prepared = Backend.prepare(model, device)
        run = prepared.run

        def run_reloaded(inputs):
            run(inputs)
            prepared._model.save(cls.folder / "case.opdock")
            prepared._model = od.load_model(cls.folder / "case.opdock", device)
            return run(inputs)

        prepared.run = run_reloaded
        return prepared


@pytest.mark.slow
def test_saved_models_pass_too_unless_the_reference_runs_them(tmp_path, monkeypatch):
    monkeypatch.setattr(Reloaded, "folder", tmp_path)
    with od.open("cpu_ref", fallback="allow") as device:
        outcomes = {case.name: outcome(case, device, Reloaded) for case in cases()}
    needing_reference = [
        x for x in cases() if {"Det", "DequantizePacked"} & {n.op_type for n in x.model.graph.node}
    ]
    refused = {case.name: "refused" for case in needing_reference}
    assert {name: each for name, each in outcomes.items() if each != "passes"} == LISTED | refused


def with_open_sizes(case):
    """Return a case whose model declares no size, so that each of 2 or more is a symbol."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for item in model.graph.input:
        for size in item.type.tensor_type.shape.dim:
            size.Clear()
    return dataclasses.replace(case, model=model)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast"])
def test_the_same_pass_with_symbolic_sizes(backend):
    with od.open(backend, fallback="allow") as device:
        outcomes = {case.name: outcome(with_open_sizes(case), device) for case in cases()}
    assert {name: each for name, each in outcomes.items() if each != "passes"} == LISTED


def documented_counts():
    """How many cases pass, of how many, and how many with no fallback. The test extra pins onnx for these."""
    text = " ".join((support.ROOT / "docs/onnx-support.md").read_text().split())
    counts = re.search(r"passes ([\d,]+) of the ([\d,]+) node cases .*? and ([\d,]+) with no fallback", text)
    return tuple(int(count.replace(",", "")) for count in counts.groups())
