"""The kernel cache of numba_fast. Importing Numba is slow, so only what needs a new process gets one."""

import fcntl
import logging
import os
import runpy
import shutil
import stat
import subprocess
import sys

import pytest

import opdock as od
import support
from opdock import plugin
from opdock.plugin import KernelCache, cache

PROGRAM = """
import sys
import opdock as od
import cached_helpers

def result(closed_over):
    @od.kernel
    def write(block: od.Block, y: od.Out) -> None:
        y[0] = cached_helpers.value() + closed_over

    with od.open("numba_fast") as dev:
        y = dev.empty(1, "int64")
        dev.launch(write, y)
        return y.numpy()[0]

if __name__ == "__main__":
    print(result(1), "compiled" if "numba" in sys.modules or "opdock.kernels.ir" in sys.modules else "cached")
"""
HELPERS = "BASE = 10\ndef value(): return BASE"
KERNEL, RUNTIME = "compiling kernel write", "compiling the thread pool"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "cached_helpers.py").write_text(HELPERS)
    return tmp_path


@pytest.fixture
def run(project, caplog):
    """Run the program afresh in this process, and give its result and what it logged."""

    def run(closed_over=1):
        caplog.clear()
        with caplog.at_level(logging.INFO, "opdock"):
            result = runpy.run_path(str(project / "program.py"))["result"](closed_over)
        del sys.modules["cached_helpers"]
        return result, set(caplog.messages)

    return run


def objects_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("numba_fast/*.o")}


def test_the_cache_is_keyed_on_all_content(project, run):
    assert [run(), run(), run(2)] == [(11, {KERNEL, RUNTIME}), (11, set()), (12, {KERNEL})]
    (project / "cached_helpers.py").write_text("BASE = 20\ndef value(): return BASE")
    assert run() == (21, {KERNEL})
    (project / "cached_helpers.py").write_text("BASE = 20\ndef value(): return-BASE")
    assert run() == (-19, {KERNEL})


@pytest.mark.slow
def test_processes_that_start_together_compile_once_and_damage_is_rebuilt_bit_for_bit(project, run):
    logging_run = (
        "import logging, runpy; logging.basicConfig(level='INFO'); runpy.run_path(%r, None, '__main__')"
    )
    command = [sys.executable, "-c", logging_run % str(project / "program.py")]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": project}
    racers = [subprocess.Popen(command, **options) for _ in range(4)]
    outputs, logs = zip(*(racer.communicate() for racer in racers), strict=True)
    assert sorted(outputs)[:2] == ["11 cached\n"] * 2
    assert {output.split()[0] for output in outputs} == {"11"}
    assert ["".join(logs).count(each) for each in (KERNEL, RUNTIME)] == [1, 1]
    assert sorted(path.suffix for path in project.glob("cache/*/*")) == [".o", ".o", ".sha256", ".sha256"]

    built = objects_in(project / "cache")
    for name, image in built.items():
        (project / "cache" / "numba_fast" / name).write_bytes(image[:200])
    assert [run(), run()] == [(11, {KERNEL, RUNTIME}), (11, set())]
    assert objects_in(project / "cache") == built


@pytest.mark.skipif(plugin.native_vector_width() < 8, reason="it needs a processor of level x86-64-v3")
@pytest.mark.slow
def test_a_cache_from_another_cpu_is_not_used(project, run):
    run()
    assert support.output_of(project / "program.py", OPDOCK_CPU="x86-64-v3") == "11 compiled\n"
    assert len(objects_in(project / "cache")) == 4
    assert "OPDOCK_CPU is 'z80'" in support.python(project / "program.py", OPDOCK_CPU="z80").stderr


@pytest.mark.parametrize("folder", ["program.py/cache", "~nosuchuser/cache"])
def test_without_a_usable_cache_it_compiles_in_memory_and_says_so(project, run, monkeypatch, caplog, folder):
    monkeypatch.chdir(project)
    monkeypatch.setenv("OPDOCK_CACHE_DIR", folder)
    assert run()[0] == 11
    (warning,) = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert folder in warning
    assert "set OPDOCK_CACHE_DIR" in warning
    assert run() == (11, set())
    assert sorted(path.name for path in project.iterdir()) == ["cached_helpers.py", "program.py"]


@pytest.mark.parametrize("umask", [0, 0o002, 0o277])
def test_its_folders_are_private_whatever_the_umask(tmp_path, monkeypatch, umask):
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path / "new" / "cache"))
    tmp_path.chmod(0o755)
    before = os.umask(umask)
    try:
        KernelCache("numba_fast").get("key", lambda: b"code")
    finally:
        os.umask(before)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert [mode for path, mode in modes.items() if path.is_dir()] == [0o700] * 3
    assert [mode & 0o622 for path, mode in modes.items() if path.is_file()] == [0o600] * 2
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_a_folder_that_others_could_write_is_closed_and_its_objects_are_not_used(project):
    KernelCache("numba_fast").get("key", lambda: b"planted")
    (folder := project / "cache" / "numba_fast").chmod(0o775)
    assert KernelCache("numba_fast").get("key", lambda: b"code") == b"code"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_process_that_never_finishes_an_entry_holds_up_no_other_for_ever(project, monkeypatch):
    monkeypatch.setattr(cache, "LONGEST_WAIT_SECONDS", 0.05)
    (folder := project / "cache" / "numba_fast").mkdir(parents=True)
    with (folder / "key.lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert KernelCache("numba_fast").get("key", lambda: b"code") == b"code"


def test_it_may_be_deleted_during_a_compilation(project):
    def build():
        shutil.rmtree(project / "cache")
        return b"code"

    assert KernelCache("numba_fast").get("key", build) == b"code"
    assert KernelCache("numba_fast").get("key", lambda: b"other") == b"code"


def test_without_numba_the_error_names_the_kernel_and_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(od.BackendError, match=r"needs Numba to compile .*`fast` extra"):
        run()
