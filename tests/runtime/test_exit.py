"""What becomes of queued work and of unseen failures as a process ends."""

import subprocess
import sys

import pytest

import support

START = """
import multiprocessing, os, sys, threading, time
import opdock as od

def save():
    stream = od.open().default_stream
    stream.call(time.sleep, 0.1)
    stream.call(os.write, 1, b"saved ")
    return stream

def fail():
    stream = od.open().default_stream
    stream.call(int, "not a number")
    return stream

def catch_where_it_was_passed_on():
    failed = fail()
    waiting = failed.device.stream()
    waiting.wait(failed.record())
    try:
        waiting.synchronize()
    except od.LaunchError:
        return failed

"""


def test_queued_work_finishes_after_an_earlier_error_at_the_prompt():
    typed = START + "a_typo\nraise KeyboardInterrupt\nkept = save()\n"
    done = subprocess.run([sys.executable, "-i"], input=typed, text=True, capture_output=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "saved ")


def test_a_child_of_multiprocessing_finishes_its_work_and_reports_its_failures():
    program = """
kept = []

def save_from_a_later_thread():
    stream = od.open().default_stream
    threading.Timer(0.1, stream.call, [os.write, 1, b"saved "]).start()

for work in (save, lambda: kept.append(save()), save_from_a_later_thread, fail, lambda: kept.append(fail())):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    print(child.exitcode, flush=True)
"""
    assert support.output_of("-c", START + program).splitlines() == ["saved 0"] * 3 + ["1"] * 2


def test_the_status_says_whether_work_failed_unseen(tmp_path):
    """Each ending runs in a forked child, which leaves through Python's ordinary exit."""
    endings = {
        "kept = fail()": 1,
        "fail()": 1,
        "kept = fail(); time.sleep(0.1); del kept": 1,
        "kept = fail(); sys.exit(0)": 1,
        "kept = fail()\ntry: kept.synchronize()\nexcept od.LaunchError: pass": 0,
        "kept = catch_where_it_was_passed_on()": 0,
        "kept = catch_where_it_was_passed_on(); kept.call(print, 'skipped')": 1,
        "kept = save(); sys.exit(3)": 3,
        "kept = save(); 1 / 0": 1,
    }
    program = f"""
for number, ending in enumerate({list(endings)}):
    if os.fork() == 0:
        unflushed = open(os.path.join(sys.argv[1], str(number)), "w")
        unflushed.write("kept")
        exec(ending)
        break
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
    done = support.python("-W", "always", "-c", START + program, tmp_path)
    assert done.stdout.splitlines() == [
        f"{'saved ' * ('save' in ending)}{status}" for ending, status in endings.items()
    ]
    assert done.stderr.count("failure unseen: callback int failed: ValueError: invalid literal") == 5
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"] * len(endings)


def test_a_child_forked_during_a_launch_and_a_models_run_opens_its_own_device():
    program = """
import os, sys, threading
import numpy as np, onnx.parser
import opdock as od, opdock.onnx
import support
from support import kernels

@od.operator("Slow", shape=lambda x: x)
def slow(x):
    started.set()
    finish.wait(60)
    return x

text = '<ir_version: 8, opset_import: ["my": 1]> g (float[2] x) => (float[2] y) { y = my.Slow(x) }'
for backend in ("cpu_ref", "numba_fast"):
    dev, started, finish = od.open(backend, fallback="allow"), threading.Event(), threading.Event()
    y = dev.tensor([0] * 8)
    dev.launch(kernels.fill, y, 1, block_dim=4)
    dev.synchronize()
    model = opdock.onnx.load(onnx.parser.parse_model(text), dev)
    (running := threading.Thread(target=model.run, args=[{"x": np.ones(2, "f")}])).start()
    started.wait(60)
    busy = support.blocked(dev, dev.stream(), block_dim=4)
    busy.__enter__()
    if os.fork() == 0:
        for use in (y.numpy, lambda: model.run({"x": np.ones(2, "f")})):
            try:
                use()
            except od.Error as error:
                print("forked" in str(error))
        model.close()
        own = od.open(backend).tensor([0] * 8)
        own.device.launch(kernels.fill, own, 2, block_dim=4)
        print(own.numpy().sum())
        sys.exit()
    print(os.wait()[1], y.numpy().sum(), flush=True)
    finish.set()
    busy.__exit__(None, None, None)
    running.join()
"""
    assert support.output_of("-c", program).split() == ["True", "True", "16", "0", "8"] * 2


SKIPPED_BEHIND_A_WAIT = """
import contextlib, numpy as np, opdock as od
from support import kernels
dev = od.open("numba_fast")
first, second = dev.stream(), dev.stream()
flag, started, x = (dev.tensor([0]) for _ in range(3))
gate = np.from_dlpack(flag)
dev.launch(kernels.fill, x, 1, stream=second)
second.synchronize()
dev.launch(kernels.held_blocks, flag, started, stream=first)
dev.launch(kernels.positive_copy, dev.tensor([-1]), dev.tensor([0]), stream=first)
second.wait(first.record())
gate[0] = 1
with contextlib.suppress(od.LaunchError):
    first.synchronize()
if {queues_more}:
    dev.launch(kernels.fill, x, 7, stream=second)
"""


@pytest.mark.parametrize("queues_more", [False, True])
def test_new_work_that_is_skipped_behind_a_queues_own_wait_is_reported(queues_more):
    program = SKIPPED_BEHIND_A_WAIT.format(queues_more=queues_more)
    ended = subprocess.run([sys.executable, "-c", program], cwd=support.ROOT / "tests", capture_output=True)
    assert (ended.returncode, b"failure unseen" in ended.stderr) == (queues_more, queues_more)
