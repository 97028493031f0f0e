"""Real signals during waits, and idling."""

import contextlib
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import opdock as od
import support
from support import kernels


@contextlib.contextmanager
def ctrl_c_soon():
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_ctrl_c_returns_while_a_block_runs_and_no_further_block_starts(real):
    y = real.tensor([0])
    with support.blocked(real, block_dim=1000) as (_, started):
        real.launch(kernels.fill, y, 9)
        for _ in range(2):
            with ctrl_c_soon():
                real.synchronize()
        with pytest.raises(od.LaunchError, match="cancelled"):
            y.numpy()
        time.sleep(0.1)
    real.launch(kernels.fill, y, 2)
    assert y.numpy() == [2]
    assert started[0] <= real.info.cores


@pytest.mark.parametrize("by_notify", [False, True])
@pytest.mark.parametrize("interrupted", ["the device", "the first stream"])
def test_streams_that_waited_for_cancelled_work_run_their_next_work(dev, by_notify, interrupted):
    first, second, third, bystander = streams = [dev.stream() for _ in range(4)]
    release, ready, log = threading.Event(), od.Notify(), []

    def hand_over():
        if by_notify:
            first.signal(ready)
        second.wait(ready if by_notify else first.record())
        third.wait(second.record())

    for stream in (first, bystander):
        stream.call(release.wait, 60)
    hand_over()
    third.call(log.append, "cancelled")
    bystander.call(log.append, "bystander")
    with ctrl_c_soon():
        (dev if interrupted == "the device" else first).synchronize()
    release.set()
    bystander.synchronize()
    hand_over()
    for stream in streams:
        stream.call(log.append, "new")
    dev.synchronize()
    assert log == ["bystander"] * (interrupted != "the device") + ["new"] * 4


def test_cancelled_work_cannot_overwrite_what_the_host_writes_later(dev):
    release = threading.Event()

    @od.operator("Slow", shape=lambda x: x)
    def slow(x):
        release.wait(30)
        return x + 100

    y = slow(dev.tensor([1.0]))
    with ctrl_c_soon():
        y.numpy()
    threading.Timer(0.05, release.set).start()
    dev.copy(y, [7.0])
    dev.synchronize()
    assert y.numpy() == [7]


def test_ctrl_c_releases_a_stream_that_waits_for_another(dev):
    stuck, waiting, notify = dev.stream(), dev.stream(), od.Notify()
    stuck.wait(notify)
    waiting.wait(stuck.record())
    with ctrl_c_soon():
        waiting.synchronize()
    assert od.ops.relu(dev.tensor([1]), stream=waiting).numpy() == [1]
    waiting.signal(notify)


@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast"])
def test_ctrl_c_ends_a_program_whose_kernel_never_does(backend):
    """Each ending runs in a forked child, so that all of them share the imports."""
    program = f"""
import os, signal, time, opdock as od
from support import kernels
for ending in ["with dev: dev.synchronize()", "with dev: time.sleep(99)", "time.sleep(99)", "dev.close()"]:
    is_launched, says_so = os.pipe()
    if (child := os.fork()) == 0:
        dev = od.open("{backend}")
        flag = dev.tensor([0])
        shared = flag.__dlpack__()  # so the host could still end it
        dev.launch(kernels.held_blocks, flag, dev.tensor([0]), block_dim=4)
        signal.alarm(30)
        os.write(says_so, b".")
        exec(ending)
        break
    os.close(says_so)
    os.read(is_launched, 1)
    time.sleep(0.1)
    os.kill(child, signal.SIGINT)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
    assert support.output_of("-c", program).split() == [str(-signal.SIGINT)] * 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads the scheduler's counts from /proc")
def test_the_threads_of_an_idle_device_are_never_scheduled(real):
    def counts():
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("opdock")]
        states = [
            Path(f"/proc/self/task/{thread.native_id}/status").read_text().splitlines() for thread in threads
        ]
        return [
            line for lines in states for line in lines if line.startswith("State") or "ctxt_switches" in line
        ]

    od.ops.unique(od.ops.exp(real.tensor(np.zeros(100_000, np.float32))))
    real.synchronize()
    time.sleep(1.5)
    before = counts()
    time.sleep(0.5)
    assert counts() == before
    assert not any("running" in line for line in before)


def test_ctrl_c_as_a_streams_thread_starts_leaves_its_work_in_order(dev, monkeypatch):
    start, stream, log = threading.Thread.start, dev.stream(), []

    def start_and_be_interrupted(thread):
        start(thread)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(threading.Thread, "start", start_and_be_interrupted)
        stream.call(log.append, 0)
    stream.call(lambda: (log.append(1), time.sleep(0.05)))
    stream.call(log.append, 2)
    stream.synchronize()
    assert log == [1, 2]
