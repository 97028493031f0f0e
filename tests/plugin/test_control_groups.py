"""A device on the host keeps to the limits of the process's control groups. All the files are made up."""

import os
from pathlib import Path

import pytest

import opdock as od
from opdock.plugin import cgroups

PHYSICAL_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
NO_V1_LIMIT = "9223372036854771712"


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.fixture
def live_in(tmp_path, monkeypatch):
    def live_in(membership, files, mounted_group="/"):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        proc = {
            "/proc/self/cgroup": membership + "\n",
            "/proc/self/mountinfo": f"37 36 0:33 {mounted_group} {tmp_path}/cpu rw - cgroup cgroup rw,cpu\n",
        }
        read_bytes = Path.read_bytes
        monkeypatch.setattr(
            Path,
            "read_bytes",
            lambda path: proc[str(path)].encode() if str(path) in proc else read_bytes(path),
        )

    monkeypatch.setattr(cgroups, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return live_in


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/b/cpu.max": "200000 100000", "a/cpu.max": "max 100000", "c/cpu.max": "1 1"}, 2),
        ("0::/a/b:c", {"a/b:c/cpu.max": "800000 100000", "a/cpu.max": "150000 50000"}, 3),
        ("0::/not/mounted", {"cpu.max": "400000 100000"}, 4),
        ("0::/../outside", {"cpu.max": "400000 100000"}, 64),
        ("0::/a", {"a/cpu.max": "", "cpu.max": "5 0"}, 64),
        ("1:cpu:/", v1_quota("cpu", "50000"), 1),
        ("1:cpu:/", v1_quota("cpu", "-1"), 64),
        ("2:cpuset:/c\n1:cpu:/a/b\n0::/", v1_quota("cpu/a", "500000") | v1_quota("cpu/c", "1000"), 5),
        ("1:cpu,cpuacct:/a/b", v1_quota("cpu,cpuacct/a/b", "200000") | v1_quota("cpu,cpuacct/a", "-1"), 2),
        ("", {}, 64),
    ],
)
def test_threads_follow_the_smallest_quota_around_the_process(live_in, membership, files, threads):
    live_in(membership, files)
    with od.open("numba_fast") as dev:
        assert dev.info.cores == threads


def test_a_container_may_mount_only_its_own_group(live_in):
    live_in("1:cpu:/docker/id/job", v1_quota("cpu/job", "200000") | v1_quota("cpu", "800000"), "/docker/id")
    with od.open("numba_fast") as dev:
        assert dev.info.cores == 2


@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast"])
@pytest.mark.parametrize(
    ("membership", "files", "nbytes"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": str(2**27), "memory.max": str(2**28)}, 2**27),
        ("0::/", {"memory.max": "max"}, PHYSICAL_BYTES),
        ("4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": str(2**28)}, 2**28),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": NO_V1_LIMIT}, PHYSICAL_BYTES),
    ],
)
def test_memory_follows_the_smallest_limit_around_the_process(live_in, backend, membership, files, nbytes):
    live_in(membership, files)
    with od.open(backend) as dev:
        assert dev.info.memory_bytes == nbytes
        with pytest.raises(od.OutOfMemoryError):
            dev.empty(nbytes + 1, "uint8")
