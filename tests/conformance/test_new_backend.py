"""`opdock new-backend` and the tutorial, and then bad plugins, all really installed with pip."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import opdock as od
import support

TUTORIAL = (support.ROOT / "docs/backend-tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(("options", "most_lines"), [([], 99), (["--compiler", "cc"], 150)])
def test_the_scaffold_is_short_and_has_its_name(tmp_path, monkeypatch, options, most_lines):
    monkeypatch.chdir(tmp_path)
    support.command("new-backend", "My-NPU", *options)
    source = (tmp_path / "My-NPU/opdock_my_npu/__init__.py").read_text()
    assert len(source.splitlines()) <= most_lines
    assert 'name="my_npu"' in source


@pytest.mark.parametrize("name", ["", "../up", "9lives", 'a"b', "é", "x" * 41, "cpu_ref", "taken"])
def test_a_bad_name_writes_nothing(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken").mkdir()
    with pytest.raises(od.ArgumentError):
        support.command("new-backend", name)
    assert [path.name for path in tmp_path.rglob("*")] == ["taken"]


def test_the_tutorial_shows_the_real_file():
    assert blocks("py") == [(support.ROOT / "examples/tutorial/row_sums.py").read_text()]


def shell(folder, script, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    return subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    return folder, shell(folder, "\n".join(blocks("sh")), OPDOCK=str(support.ROOT))


@pytest.mark.extras
def test_the_tutorial_ends_in_a_passing_kit(tutorial):
    _, done = tutorial
    assert done.returncode == 0, done.stdout + done.stderr
    for shown in [*blocks("text"), "it failed"]:
        assert shown.strip() in done.stdout


@pytest.mark.extras
def test_the_scaffold_with_no_compiler_passes_its_own_tests(tutorial):
    folder, _ = tutorial
    steps = "opdock new-backend plain", "pip install ./plain", "pytest plain", "pip uninstall -y opdock-plain"
    done = shell(folder, "\n".join(f".venv/bin/{step}" for step in steps))
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.extras
def test_bad_plugins_beside_a_healthy_one(tutorial):
    folder, _ = tutorial
    changes = {
        "raises": ("import time\n", "raise RuntimeError('no driver')\n", "no driver"),
        "misspelt": ("def opdock_register_ops", "def opdock_register_op", "opdock_register_op"),
        "lacking": ("@plugin.hookimpl\ndef opdock_read", "def opdock_read", "required hook opdock_read"),
        "future": ("api_version=1", "api_version=2", "API version 2"),
        "nonsense": ("memory_bytes=2**32", "memory_bytes=None", "opdock_describe returned None"),
        "twin": ("", "", "opdock-rival (opdock_rival)"),
        "rival": ("", "", ""),
    }
    for name, (old, new, _) in changes.items():
        assert shell(folder, f".venv/bin/opdock new-backend {name}").returncode == 0
        source = folder / name / f"opdock_{name}/__init__.py"
        source.write_text(source.read_text().replace(old, new))
    project = folder / "rival/pyproject.toml"
    project.write_text(project.read_text().replace('\nrival = "', '\ntwin = "'))
    packages = " ".join(f"./{name}" for name in changes)
    assert (
        shell(
            folder,
            f".venv/bin/pip install hatchling && .venv/bin/pip install --no-build-isolation {packages}",
        ).returncode
        == 0
    )
    listing = json.dumps(json.loads(shell(folder, ".venv/bin/opdock backends --json").stdout))
    for name, (_, _, cause) in {**changes, "rival": ("", "", "nonsense, numba_fast, raises, toy")}.items():
        done = shell(folder, ".venv/bin/opdock run", OPDOCK_BACKEND=name)
        assert done.returncode != 0
        assert cause in done.stderr
        assert name == "rival" or cause in listing
    assert re.search(r"backend +toy", shell(folder, ".venv/bin/opdock run", OPDOCK_BACKEND=" TOY ").stdout)
