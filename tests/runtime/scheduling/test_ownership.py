"""A result, a failure and an error each go to the call that they belong to."""

import _thread
import contextlib
import ctypes
import errno
import gc
import platform
import sys
import threading
import time
import tracemalloc

import numpy as np
import onnx.parser
import pytest

import opdock as od
import opdock.onnx
import opdock_cpu_ref.checker
from opdock_numba_fast.queues import NativeQueue
from support import kernels

GATHER = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 17]>
    g (float[n] table, int64[1] i) => (float[1] y) { y = Gather(table, i) }
""")
TABLE = np.float32([10, 20, 30, 40])


def at_nth_call(number, action):
    """Call `action` at this thread's nth call of opdock's functions. Gives a list that then has an item."""
    calls, fired = iter(range(1, 10**9)), []

    def hook(frame, event, _):
        if event == "call" and "opdock" in frame.f_code.co_filename and next(calls) == number:
            sys.setprofile(None)
            fired.append(action())

    sys.setprofile(hook)
    return fired


def test_only_the_run_that_failed_raises_wherever_the_device_is_waited_for(real):
    def wait():
        with contextlib.suppress(od.TimeoutError):  # the run may hold a lock that its work needs
            real.synchronize(timeout=0.01)

    with opdock.onnx.load(GATHER, real) as model:
        for number in range(1, 1000, 2):
            assert model.run({"table": TABLE, "i": [1]})["y"] == 20
            waiter = threading.Thread(target=wait)
            fired = at_nth_call(number, lambda waiter=waiter: (waiter.start(), waiter.join(0.02)))
            try:
                model.run({"table": TABLE, "i": [9]})
            except od.LaunchError as error:
                message = str(error)
            else:
                message = "the run gave a result"
            sys.setprofile(None)
            assert "index 9" in message
            if not fired:
                break
            waiter.join()  # an error there fails the test as an unhandled exception
        assert 20 < number < 999


def test_a_close_during_planning_is_a_closed_device():
    for number in range(1, 10_000, 53):
        dev = od.open("numba_fast")
        model, closer = opdock.onnx.load(GATHER, dev), threading.Thread(target=dev.close)
        fired = at_nth_call(number, lambda closer=closer: (closer.start(), closer.join(0.02)))
        try:
            assert model.run({"table": TABLE, "i": [1]})["y"] == 20
        except od.ArgumentError as error:
            assert "the device is closed" in str(error)  # noqa: PT017
        finally:
            sys.setprofile(None)
        if not fired:
            break
        closer.join()
    assert number > 300


def test_a_closed_model_holds_no_weights(real):
    text = '<ir_version: 8, opset_import: ["": 17]> g (int64[1] i) => (float[1] y) { y = Gather(w, i) }'
    proto = onnx.parser.parse_model(text)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2**20, np.float32), "w"))
    with opdock.onnx.load(proto, real) as first:  # for the imports and the compilation
        first.run({"i": [0]})
    tracemalloc.start()
    try:
        with opdock.onnx.load(proto, real) as model:
            model.run({"i": [0]})
            assert tracemalloc.get_traced_memory()[0] > 2**22
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 2**20
    finally:
        tracemalloc.stop()
    assert (model.output_names, real.memory_stats().reserved) == (["y"], 0)


def test_a_block_that_raises_is_still_dumped_and_profiled(dev, tmp_path):
    x, marked = dev.tensor(np.float32([-1, 2])), od.LaunchConfig(dump=True)
    with pytest.raises(KeyError), dev.profile() as profile, dev.dump(tmp_path) as files:  # noqa: PT012
        dev.default_stream.call(time.sleep, 0.05)
        od.ops.neg(x, config=marked)
        raise KeyError
    assert [np.load(file)["output_0"].tolist() for file in files] == [[1, -2]]
    assert "Neg" in [record.name for record in profile.records]


def test_a_dump_gets_the_launch_that_its_block_left_waiting(tmp_path):
    with od.open("cpu_ref") as dev:
        x, marked, ready = dev.tensor([1]), od.LaunchConfig(dump=True), od.Notify()
        with pytest.raises(KeyError), dev.dump(tmp_path) as files:  # noqa: PT012
            dev.default_stream.wait(ready)
            od.ops.neg(x, config=marked)
            raise KeyError
        od.ops.relu(x, config=marked)
        dev.stream().signal(ready)
    assert [file.name for file in files] == ["000000.Neg.npz"]


@pytest.mark.parametrize("spare_threads", range(0, 9, 2))
def test_threads_that_cannot_start_are_named_and_leave_the_device_usable(spare_threads, monkeypatch):
    def limited(start, allowed=iter(range(spare_threads))):  # noqa: B008
        def start_or_fail(*arguments, **options):
            if next(allowed, None) is None:
                raise RuntimeError("can't start new thread")
            return start(*arguments, **options)

        return start_or_fail

    monkeypatch.setenv("OPDOCK_THREADS", "7")
    with od.open("numba_fast") as dev:
        y = dev.tensor([0])
        with monkeypatch.context() as patch, pytest.raises(od.UnsupportedError, match="another thread"):  # noqa: PT012
            patch.setattr(_thread, "start_new_thread", limited(_thread.start_new_thread))
            patch.setattr(threading.Thread, "start", limited(threading.Thread.start))
            dev.launch(kernels.fill, y, 1)
            dev.synchronize()
        dev.launch(kernels.fill, y, 2)
        assert y.numpy() == 2


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        (OSError(errno.EMFILE, "Too many open files"), od.UnsupportedError),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), od.OutOfMemoryError),
        (DeprecationWarning("made an error"), DeprecationWarning),
    ],
)
def test_a_backend_is_not_blamed_for_the_systems_limits(monkeypatch, cause, kind):
    def refuse(*_):
        raise cause

    monkeypatch.setattr(opdock_cpu_ref.checker.Checker, "__init__", refuse)
    with pytest.raises(kind) as caught:
        od.open("cpu_ref")
    assert str(cause) in str(caught.value)
    assert "reinstall" not in str(caught.value)


def test_a_tiny_launch_with_a_short_timeout_goes_to_the_queue_that_times_it(monkeypatch):
    offers, start = [], NativeQueue.__init__

    def start_and_watch(queue, pool):
        start(queue, pool)
        queue.run_if_idle = offers.append  # which gives None, and so declines

    monkeypatch.setattr(NativeQueue, "__init__", start_and_watch)
    with od.open("numba_fast") as dev:
        for timeout, offers_so_far in [(5, 0), (0, 3)]:
            plan = od.ops.neg.plan(dev.tensor(np.float32([1])), config=od.LaunchConfig(timeout=timeout))
            assert [plan.run().numpy() for _ in range(3)] == [-1] * 3
            assert len(offers) == offers_so_far


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="edits an fenv_t")
@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast"])
def test_no_kernel_takes_the_callers_flush_to_zero_flag(backend, monkeypatch):
    monkeypatch.setenv("OPDOCK_THREADS", "5")  # a new pool, whose threads start with the flag set
    libm, environment, results = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)(), []
    subnormals = np.ones(2**16, np.uint32).view(np.float32)

    def with_the_flags_set():
        libm.fegetenv(environment)
        environment[7] |= 0x8040  # flush to zero, and denormals are zero
        libm.fesetenv(environment)
        assert not (subnormals + subnormals).view(np.uint32).any()
        with od.open(backend) as dev:
            for x in dev.tensor(subnormals[:4]), dev.tensor(subnormals):
                plan = od.ops.add.plan(x, x)
                results.extend(plan.run().numpy().view(np.uint32) for _ in range(3))

    thread = threading.Thread(target=with_the_flags_set)
    thread.start()
    thread.join()
    assert [set(result.tolist()) for result in results] == [{2}] * 6
