"""Starting jobs, and how they end."""

import os
import re
import signal
import subprocess
import sys
import time
import uuid
from functools import cache
from pathlib import Path

import pytest

import opdock as od
import support
from support import jobs

slow = pytest.mark.slow
LAUNCHERS = ["spawn", pytest.param("mpiexec", marks=slow), pytest.param("hosts", marks=slow)]
EXAMPLES = support.ROOT / "examples/shmem"


@pytest.fixture
def run(tmp_path):
    def run(source, *arguments, launcher="spawn", n_pes=3, backend="cpu_ref", **variables):
        program = jobs.program(tmp_path, source)
        return jobs.finish(jobs.start(launcher, n_pes, backend, program, *arguments, variables=variables))

    return run


@cache
def output_alone(example, backend):
    return example_output(jobs.finish(jobs.start("python", 1, backend, EXAMPLES / example)))


def example_output(done):
    assert done.returncode == 0, done.stderr
    result, difference = done.stdout.splitlines()
    assert float(difference.split()[-1]) < 1e-5
    return result.partition(":")[2]


@pytest.mark.parametrize("example", ["halo_stencil.py", "parallel_mlp.py"])
@pytest.mark.parametrize("backend", ["cpu_ref", pytest.param("numba_fast", marks=slow)])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_an_example_equals_its_one_process_result(launcher, backend, example):
    n_pes = 7 if launcher == "spawn" and backend != "cpu_ref" else 3
    together = jobs.finish(jobs.start(launcher, n_pes, backend, EXAMPLES / example))
    assert example_output(together) == output_alone(example, backend)


@pytest.mark.extras
@pytest.mark.skipif(os.geteuid() != 0, reason="making network namespaces needs root")
def test_between_two_network_namespaces(tmp_path):
    """They have their own host names, and only a virtual cable between them."""
    names, addresses = [f"od{uuid.uuid4().hex[:8]}" for _ in range(2)], ["192.0.2.1", "192.0.2.2"]

    def ip(*arguments):
        return subprocess.check_output(["ip", *arguments], text=True, timeout=30)

    remote_shell = tmp_path / "enter"
    remote_shell.write_text(
        f'#!/bin/sh\nwhile [ "${{1#-}}" != "$1" ]; do shift; done\nhost=$1; shift\n'
        f'[ "$host" = {addresses[0]} ] && name={names[0]} || name={names[1]}\n'
        'exec ip netns exec $name unshare --uts sh -c "hostname $host; $*"\n'
    )
    remote_shell.chmod(0o755)
    report = 'print(shmem.TEAM_SHARED.n_pes(), os.readlink("/proc/self/ns/net"))'
    try:
        for name in names:
            ip("netns", "add", name)
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for name, address in zip(names, addresses, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("cable", "lo"):
                ip("-n", name, "link", "set", link, "up")
        while not all("state UP" in ip("-n", name, "link", "show", "cable") for name in names):
            time.sleep(0.1)
        command = ["ip", "netns", "exec", names[0], jobs.SCRIPTS / "mpiexec", "-launcher", "ssh"]
        command += ["-launcher-exec", remote_shell, "-iface", "cable"]
        command += ["-hosts", ",".join(addresses), "-n", "2"]
        variables = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "cable", "OPDOCK_SHMEM_TIMEOUT": "60"}
        places, *examples = (
            subprocess.run(
                [*command, sys.executable, program],
                env=os.environ | variables,
                capture_output=True,
                text=True,
                timeout=120,
            )
            for program in [jobs.program(tmp_path, report), *sorted(EXAMPLES.glob("*.py"))]
        )
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)
    assert len(set(re.findall(r"^1 (net:.*)", places.stdout, re.MULTILINE))) == 2, places
    for done, example in zip(examples, sorted(EXAMPLES.glob("*.py")), strict=True):
        assert example_output(done) == output_alone(example.name, "cpu_ref")


def test_ranks_that_learn_their_number_from_mpi_alone_form_one_job(tmp_path):
    """With -pmi-port, no variable gives the size of the job."""
    command = [jobs.SCRIPTS / "mpiexec", "-pmi-port", "-localhost", "127.0.0.1", "-n", "2", sys.executable]
    program = jobs.program(tmp_path, "print(me, shmem.n_pes())")
    done = subprocess.run([*command, program], capture_output=True, text=True, timeout=120)
    assert sorted(done.stdout.splitlines()) == ["0 2", "1 2"], done.stderr


@pytest.mark.parametrize(
    "variable", ["SLURM_STEP_NUM_TASKS", pytest.param("OMPI_COMM_WORLD_SIZE", marks=slow)]
)
def test_a_rank_that_mpi_does_not_join_to_the_others_does_not_run_alone(run, variable):
    done = run("print('ran')", launcher="python", **{variable: "2"})
    assert (done.returncode, done.stdout) == (1, "")
    assert f"{variable} is 2, but MPI sees this process alone" in done.stderr


def test_spawn_passes_arguments_shares_the_threads_and_sizes_the_heap(tmp_path):
    folder = tmp_path / "a földer"
    folder.mkdir()
    source = """
        import subprocess
        count = "from opdock import shmem; print(shmem.n_pes())"
        child = subprocess.check_output([sys.executable, "-c", count])
        print(sys.argv[1:], shmem.empty(300 * 2**20, "u1").size, shmem.device().info.cores, child)
    """
    arguments = ["--heap", " 0.5 GiB", jobs.program(folder, source), "-n", "5", "--help", "a b"]
    done = jobs.finish(jobs.start("spawn", 2, "numba_fast", *arguments))
    with od.open("numba_fast") as dev:
        assert done.stdout == f"{arguments[3:]} {300 * 2**20} {max(dev.info.cores // 2, 1)} b'1\\n'\n" * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", 0, __file__], "-n is 0; give an integer from 1 to 1024"),
        (["-n", 2, "python", __file__], "no file 'python'"),
        (["-n", 2, "--heap", "lots", __file__], "--heap is 'lots'; give a size such as"),
        (["-n", 2, "--heap", "9999T", __file__], "up to this host's"),
    ],
)
def test_a_bad_command_line(arguments, message):
    with pytest.raises(od.ArgumentError, match=message):
        support.command("spawn", *arguments)


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "PE 2 was killed by signal 9"),
        ("1 / 0", 1, "PE 2 raised ZeroDivisionError: division by zero"),
        ("os._exit(7)", 7, "PE 2 exited with status 7"),
    ],
)
def test_a_pe_that_fails_ends_the_job_and_is_named(run, fault, status, message):
    done = run(f"""
        if me == 2: {fault}
        shmem.barrier_all() if me else time.sleep(1000)
    """)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (status, f"error: {message}")
    assert f"JobError: the job has failed: {message}" in done.stderr


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize(
    ("first", "others", "messages"),
    [
        pytest.param(
            "raise KeyError(5)",
            "shmem.wait_until(a, '==', 1)",
            ["failed: PE 0 raised KeyError: 5"],
            marks=slow,
        ),
        ("pass", "shmem.barrier_all()", ["PE 0 has exited, but PE . waits for it in barrier_all"]),
        pytest.param("shmem.finalize()", "shmem.free(a)", ["PE 0 has called finalize, but"], marks=slow),
        pytest.param(
            "shmem.set_lock(lock); shmem.sync()",
            "shmem.sync(); shmem.set_lock(lock)",
            ["PE 0 has exited, but PE . waits for it in set_lock"],
            marks=slow,
        ),
        pytest.param(
            "shmem.set_lock(lock); shmem.sync()",
            "shmem.sync(); all(iter(lambda: shmem.test_lock(lock), False))",
            ["PE 0 has exited, but PE . waits for it in test_lock"],
            marks=slow,
        ),
        (
            "shmem.barrier_all()",
            "shmem.signal_wait_until_on_stream(a, '>', 4); shmem.device().synchronize()",
            [
                r"would wait for ever.*\n  PE 0 waits in barrier_all, at program.py:9\n",
                r"PE 2 waits until its uint64\[1\] at byte 0, which held \[0\], is > 4, at program.py:11",
            ],
        ),
    ],
)
def test_a_wait_that_cannot_end_says_why(run, launcher, first, others, messages):
    source = (
        f"\na, lock = shmem.new_signal(), shmem.new_lock()\nif me == 0:\n    {first}\nelse:\n    {others}"
    )
    done = run(source, launcher=launcher)
    assert done.returncode
    assert all(re.search(message, done.stderr) for message in messages), done.stderr


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_timeout_says_who_waits_for_whom(run, launcher):
    source = """
        from opdock.shmem.job import current
        current.job.waiter._timeout = 0.3  # the variable would also limit the start
        if me == 1:
            time.sleep(1.5)
        else:
            try:
                shmem.barrier_all()
            except od.TimeoutError as error:
                print(repr(str(error)), error.code)
        current.job.waiter._timeout = None
        shmem.barrier_all()
    """
    done = run(source, launcher=launcher, n_pes=2)
    assert done.returncode == 0, done.stderr
    assert re.match(
        r"'PE 0 has waited for PE 1 for 0.3 s.*PE 0 waits in barrier_all.*PE 1 is running.* -7", done.stdout
    )


def test_a_lock_outlasts_a_timeout(run):
    source = """
        from opdock.shmem.job import current
        lock = shmem.Lock()
        me or lock.acquire()
        shmem.sync()
        if me:
            current.job.waiter._timeout = 0.1
            try:
                lock.acquire()
            except od.TimeoutError:
                current.job.waiter._timeout = 60
        shmem.sync()
        print(lock.acquire()) if me else lock.release()
    """
    assert run(source, n_pes=2).stdout == "True\n"


@slow
def test_a_thread_may_yet_end_a_wait_but_not_after_the_timeout(run):
    source = """
        import threading
        a = shmem.zeros(1, int)
        threading.Timer(1.5, shmem.atomic_set, [a, 1, 0]).start()
        shmem.wait_until(a, "==", 1)
        threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
        shmem.wait_until(a, "==", 2)
    """
    done = run(source, launcher="python", OPDOCK_SHMEM_TIMEOUT=" 2.5 ")
    assert re.search(r"TimeoutError: PE 0 has waited for 2.5 s.*\n.* is == 2", done.stderr)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_memory_outlives_its_pe_and_finalize(run, launcher):
    source = """
        a = shmem.full(2**16, me + 1)
        if me:
            time.sleep(0.3)
            shmem.get(a, a, 0)
            if os.fork() == 0:
                try:
                    shmem.my_pe()
                except shmem.JobError as error:
                    print("child", error.code, flush=True)
                os._exit(0)
            os.wait()
            shmem.finalize()
            try:
                shmem.barrier_all()
            except shmem.JobError as error:
                print(a.sum(), error.code)
    """
    done = run(source, launcher=launcher, n_pes=2)
    assert (done.returncode, done.stdout) == (0, "child -5\n65536 -5\n"), done.stderr


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_global_exit(run, launcher):
    done = run("shmem.global_exit(5) if me == 1 else time.sleep(1000)", launcher=launcher)
    assert done.returncode == 5


def test_all_pes_must_use_one_backend(tmp_path):
    (tmp_path / "mixed.py").write_text(
        "import os\n"
        "if os.environ['OPDOCK_SPAWNED_AS'].split()[2] == '1': os.environ['OPDOCK_BACKEND'] = 'bare'\n"
        "from opdock import shmem"
    )
    done = jobs.finish(jobs.start("spawn", 2, "cpu_ref", tmp_path / "mixed.py"))
    assert re.search("PE 0 called init on cpu_ref.*\n  PE 1 called init on bare", done.stderr)


def test_the_cores_own_atomics_need_no_numba_and_survive_their_locks_holder(run):
    source = """
        from opdock.shmem.job import current
        a = shmem.zeros(1, int)
        if me:
            current.job.transport._primitives.__enter__()
            a[0] = 1
            os._exit(0)
        while not shmem.ptr(a, 1)[0]:
            pass
        print(shmem.atomic_fetch_inc(a, 1), "numba" in sys.modules, "llvmlite" in sys.modules)
    """
    assert run(source, n_pes=2).stdout == "1 False False\n"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_the_heap_is_private_and_goes_with_a_killed_job(tmp_path, how):
    program = jobs.program(tmp_path, "print(os.getpid())\nshmem.barrier_all() if me else time.sleep(1000)")
    before = set(Path("/dev/shm").iterdir())
    process = jobs.start("spawn", 2, "cpu_ref", program, start_new_session=True)
    pes = [Path("/proc", process.stdout.readline().strip()) for _ in range(2)]
    shared = {line.split(None, 5)[5] for line in (pes[0] / "maps").read_text().splitlines() if "rw-s" in line}
    modes = {
        each.stat().st_mode & 0o777 for each in (pes[0] / "fd").iterdir() if "memfd" in str(each.readlink())
    }
    assert (shared, modes) == ({"/memfd:opdock-shmem (deleted)"}, {0o600})
    os.kill(process.pid, how) if how == signal.SIGKILL else os.killpg(process.pid, how)
    assert jobs.finish(process).returncode in (-9, 130)  # its pipes close only once every PE has gone
    assert set(Path("/dev/shm").iterdir()) <= before


@slow
@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast"])
def test_eight_pes_on_one_core_make_progress(run, backend):
    source = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        count, lock = shmem.zeros(1, int), shmem.Lock()
        for _ in range(500):
            with lock:
                shmem.atomic_inc(count, 0)
            shmem.barrier_all()
        print(shmem.atomic_fetch(count, 0))
    """
    assert run(source, n_pes=8, backend=backend).stdout == "4000\n" * 8
