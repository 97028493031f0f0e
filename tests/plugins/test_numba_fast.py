import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import opdock as od
import support
from opdock import plugin
from opdock_numba_fast import machine
from support import kernels

PROGRAM = """
import sys
import opdock as od
import helpers

def make(closed_over):
    @od.kernel
    def write(block: od.Block, y: od.Out) -> None:
        y[0] = helpers.value() + closed_over
    return write

with od.open("numba_fast") as dev:
    y = dev.empty(1, "int64")
    dev.launch(make(int(sys.argv[1])), y)
    print(y.numpy()[0], "compiled" if "numba" in sys.modules else "cached")
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("OPDOCK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "helpers.py").write_text("BASE = 10\ndef value(): return BASE")
    return tmp_path


def run(project, closed_over=1, **variables):
    return support.output_of(project / "program.py", closed_over, **variables).strip()


def test_the_cache_is_keyed_on_all_content(project):
    assert [run(project), run(project), run(project, 2)] == ["11 compiled", "11 cached", "12 compiled"]
    (project / "helpers.py").write_text("BASE = 20\ndef value(): return BASE")
    assert run(project) == "21 compiled"
    (project / "helpers.py").write_text("BASE = 20\ndef value(): return-BASE")
    assert run(project) == "-19 compiled"


def test_processes_start_cold_together_and_damaged_entries_are_rebuilt(project):
    command = [sys.executable, project / "program.py", "1"]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    assert [racer.communicate()[0].split()[0] for racer in racers] == ["11"] * 8
    assert run(project) == "11 cached"
    objects = list(project.glob("cache/**/*.o"))
    assert len(objects) == 2  # the kernel and the thread pool
    for path in objects:
        path.write_bytes(path.read_bytes()[:200])
    assert [run(project), run(project)] == ["11 compiled", "11 cached"]


@pytest.mark.skipif(plugin.native_vector_width() < 8, reason="it needs a processor of level x86-64-v3")
def test_a_cache_from_another_cpu_is_not_used_and_builds_repeat_bit_for_bit(project):
    assert [run(project), run(project, OPDOCK_CPU="x86-64-v3")] == ["11 compiled"] * 2
    run(project, OPDOCK_CACHE_DIR=project / "again")
    first, again = (
        {path.read_bytes() for path in project.glob(f"{name}/**/*.o")} for name in ("cache", "again")
    )
    assert again < first
    assert "OPDOCK_CPU is 'z80'" in support.python(project / "program.py", 1, OPDOCK_CPU="z80").stderr


def test_without_a_writable_cache_it_compiles_in_memory_and_says_so(project):
    done = support.python(project / "program.py", 1, OPDOCK_CACHE_DIR=project / "helpers.py" / "cache")
    assert done.stdout == "11 compiled\n"
    assert done.stderr.count("set OPDOCK_CACHE_DIR") == 1


def test_blocks_run_at_once_on_threads_that_end_with_their_device(monkeypatch):
    monkeypatch.setenv("OPDOCK_THREADS", "5")
    before = set(threading.enumerate())
    with od.open("numba_fast") as dev:
        arrived = dev.tensor([0])
        dev.launch(kernels.meet, arrived, block_dim=5)
        assert arrived.numpy() == [5]
        started = set(threading.enumerate()) - before
    assert len(started) == 5
    for thread in started:
        thread.join(30)
        assert not thread.is_alive()


def test_every_block_runs_exactly_once_while_streams_compete_for_the_pool(monkeypatch):
    monkeypatch.setenv("OPDOCK_THREADS", "3")
    with od.open("numba_fast") as dev:
        runs = []
        for blocks in (2, 3, 17, 64):
            stream, counts = dev.stream(), dev.tensor(np.zeros(blocks, np.int64))
            with stream.capture() as graph:
                for _ in range(500):
                    dev.launch(kernels.count_blocks, counts, block_dim=blocks, stream=stream)
            runs.append((graph, stream, counts))
        for graph, stream, _ in runs * 40:
            graph.run(stream)
        assert [set(counts.numpy()) for *_, counts in runs] == [{20_000}] * 4


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_threads_follow_the_containers_quota(tmp_path, monkeypatch, files, threads):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert od.open("numba_fast").info.cores == threads
