"""Test which calls a package serves, and with which of its binaries."""

import json
import os

import numpy as np
import pytest

import opdock as od
import opdock.onnx
from support import command, edit_json, graphs
from support.packages import KERNELS, SOURCE, STEP, build, kernel_json, sqrt


@pytest.mark.usefixtures("package")
def test_it_overrides_the_calls_that_it_serves_and_no_others():
    assert [sqrt(), sqrt(size=1), sqrt("f2"), sqrt("f8")] == [10, 11, 10, 2]
    assert [sqrt(dtype, impl_mode="high_performance") for dtype in ("f4", "f2")] == [12, 10]
    dev = od.open(fallback="error")
    x, indices = dev.tensor([1, 2], np.float32), dev.tensor([0, 7])
    assert [od.ops.concat(*[x] * n).numpy()[0] for n in (1, 3)] == [10, 10]
    assert od.ops.gather(x, indices).numpy().tolist() == [10, 10]
    assert od.ops.gather(x, indices, impl_mode="support_out_of_bound_index").numpy().tolist() == [1, 0]


def test_building_and_using_it_changes_nothing_for_other_devices(package, monkeypatch):
    assert sqrt() == 10
    monkeypatch.delenv("OPDOCK_OPP_PATH")
    assert sqrt() == 2


def test_the_first_package_that_serves_a_call_wins(package, tmp_path, monkeypatch):
    other = build(
        tmp_path,
        "MARK = 20"
        + SOURCE.partition("od.ops.sqrt.implement({0: marking(MARK + 2)}")[0].replace(', "f2"', ""),
    )
    for first, second, wanted in [(package, other, [10, 10]), (other, package, [20, 10])]:
        monkeypatch.setenv("OPDOCK_OPP_PATH", os.pathsep.join(["", f" {first}", str(second), ""]))
        assert [sqrt(), sqrt("f2")] == wanted


@pytest.mark.usefixtures("package")
def test_a_model_does_not_pack_its_weights_away_from_it():
    graph = graphs.one_node("MatMul", x := graphs.normal(2, 3), graphs.normal(3, 4))
    assert (opdock.onnx.load(graph).run({"x": x})["y"] == 10).all()


def test_an_operator_that_it_defines_is_cleaned_as_its_kernel_json_says(package):
    count, x = od.find_operator("../High Performance"), od.open(fallback="error").tensor([0, 0, 0])
    plan = count.plan(x)
    assert [plan.run().numpy()[0], plan.run().numpy()[0], count.formula([0, 0, 0])[0]] == [8, 8, 8]
    with pytest.raises(od.UnsupportedError, match=r"\.o: deterministic is true, but it takes false"):
        count(x, deterministic=True)
    (described,) = package.glob(f"{KERNELS}/numba_fast/high*/*.json")
    edit_json(described, lambda document: document["kernelList"][0]["parameters"][0].update(init_value=100))
    assert count(od.open().tensor([0, 0, 0])).numpy()[0] == 103


def test_a_backend_that_it_is_not_for_says_so(package):
    with pytest.warns(od.FallbackWarning, match="my package is for backend 'numba_fast'"):
        assert od.ops.sqrt(od.open("cpu_ref").tensor([4.0])).numpy() == 2


def test_two_packages_of_one_definition_select_as_their_source_does(tmp_path_factory, monkeypatch):
    packages = [
        build(tmp_path_factory.mktemp("step"), STEP.replace("DTYPE", dtype)) for dtype in ("f4", "f8")
    ]
    monkeypatch.setenv("OPDOCK_OPP_PATH", os.pathsep.join(map(str, packages)))
    step, x = od.find_operator("Step"), od.open("numba_fast", fallback="error").tensor([5.0])
    assert step(x).numpy() == 6
    assert [step(x, impl_mode="high_performance", deterministic=flag).numpy() for flag in (False, True)] == [
        105,
        6,
    ]
    assert od.find_operator("OnlyFormula").formula([1]) == -1
    with pytest.raises(od.PackageError, match="defines Step with another formula"):
        od.operator("Step", shape=lambda x: x)(lambda x: x * 2)(x)


def test_inspect_and_explain_load_no_code(package, tmp_path, monkeypatch):
    monkeypatch.setenv("WITNESS", str(tmp_path / "witness"))
    for path in [package, *package.rglob("*.json")]:
        assert "note" not in command("inspect", path)
    answer = json.loads(command("explain", "Sqrt", "--input", "float32", "--json"))
    assert answer["chosen"] == str(kernel_json(package).with_suffix(".o"))
    assert [[m["field"] for m in each["mismatches"]] for each in answer["candidates"]] == [
        ["impl_mode"], [], ["inputs[0].dtype", "outputs[0].dtype"], [], ["inputs[0].dtype"],
    ]  # fmt: skip
    assert not (tmp_path / "witness").exists()
    assert sqrt() == 10
    assert (tmp_path / "witness").exists()


@pytest.mark.usefixtures("package")
def test_a_key_that_no_example_of_its_mode_reached_is_named():
    with pytest.raises(od.PackageError, match=rf"needs the tiling key {2**64 - 1}.*examples"):
        sqrt(size=1, impl_mode="high_performance")
