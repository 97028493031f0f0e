"""Wherever an interrupt lands, the next call is right, no memory is lost, and `close` returns."""

import contextlib
import gc
import signal
import sys
import threading
import time

import numpy as np
import onnx.parser
import pytest

import opdock as od
import opdock.onnx
import opdock_numba_fast.toolchain
from support import kernels
from support.interrupts import close_in_time, interrupt_each_point

VALUES = np.float32([-1, 2, -3, 4])


class Deadline(BaseException):
    """Like gevent's Timeout, or the SystemExit of a handler of SIGTERM."""


@pytest.fixture(params=["cpu_ref", "numba_fast"])
def device(request):
    """A device that must end the test with no memory taken, and must then close."""
    opened = od.open(request.param, fallback="allow")
    gc.collect()
    gc.disable()  # else the finalisers of other tests' garbage would be among the points
    try:
        yield opened
    finally:
        gc.enable()
    gc.collect()
    opened.synchronize(timeout=30)
    assert opened.memory_stats().allocated == 0
    close_in_time(opened)


def samples(quick):
    """Visit one point in so many in the quick tier, and every point in the slow one."""
    return pytest.mark.parametrize("one_in", [quick, pytest.param(1, marks=pytest.mark.slow)])


def assert_whole_or_cancelled(tensor, *allowed):
    try:
        assert tensor.numpy().tolist() in [values.tolist() for values in allowed]
    except od.LaunchError as error:
        assert "cancelled" in str(error)  # noqa: PT017


def test_copies(device):
    x, y, stream = device.tensor(VALUES), device.tensor(VALUES), device.stream()

    def call(array):
        device.copy(y, device.tensor(x.numpy()))
        device.memset(y, 0)
        stream.copy(y, x)
        stream.copy(array, y)

    def check(array):
        array[:] = 7
        stream.synchronize(timeout=30)
        assert array.tolist() == [7] * 4, "an abandoned copy wrote to the array"
        assert_whole_or_cancelled(y, VALUES, 0 * VALUES)
        device.copy(y, -VALUES)
        assert y.numpy().tolist() == (-VALUES).tolist()
        device.copy(y, x)

    assert len(interrupt_each_point(call, check, prepare=lambda: np.zeros(4, np.float32))) > 200


def test_writing_a_part_of_a_tensor(device):
    def check(x):
        device.copy(x, VALUES)
        assert x.numpy().tolist() == VALUES.tolist()

    places = interrupt_each_point(lambda x: device.memset(x[1:2], 0), check, prepare=lambda: device.empty(4))
    assert len(places) > 20


@samples(3)
def test_launches_operators_and_waits(device, one_in):
    x, y, side = device.tensor(VALUES), device.tensor(VALUES), device.stream()

    def call(_):
        device.launch(kernels.scale, x, y, 2.0, block_dim=2)
        od.ops.neg(y, out=y)
        side.wait(device.default_stream.record())
        od.ops.relu(y, stream=side)
        side.synchronize()
        device.synchronize()

    def check(_):
        device.synchronize(timeout=30)
        assert_whole_or_cancelled(y, VALUES, 2 * VALUES, -2 * VALUES)
        device.copy(y, -VALUES)
        assert od.ops.neg(y, out=y).numpy().tolist() == VALUES.tolist()

    call(None)
    check(None)
    assert len(interrupt_each_point(call, check, kind=Deadline, one_in=one_in)) > 300 / one_in


@samples(6)
def test_reusing_memory_and_waiting_for_it(device, one_in, monkeypatch):
    # No queue then counts as able to run brief work at once, which would leave nothing to wait for.
    monkeypatch.setattr("opdock.runtime.driver.schedulers.BriefWorkQueue", type(None))
    values = np.arange(2**13)
    x, side, made = device.tensor(values), device.stream(), []

    def call(_):
        made[:] = [(x + x) + x + x]
        for _ in range(6):
            side.wait(device.default_stream.record())
            made[:] = [od.ops.relu(made[0], out=device.empty(x.shape, x.dtype), stream=side)]
        side.synchronize()

    def check(_):
        fresh = [x + x, od.ops.relu(x, stream=side), device.tensor(-values)]
        device.synchronize(timeout=30)
        np.testing.assert_array_equal([each.numpy() for each in fresh], [2 * values, values, -values])
        for result in made:
            assert_whole_or_cancelled(result, 4 * values)
        made.clear()

    check(call(None))
    assert len(interrupt_each_point(call, check, one_in=one_in)) > 200 // one_in


def test_finding_a_failure_loses_no_damage(device):
    x, index = device.tensor(VALUES), device.tensor([9])

    def call(y):
        od.ops.gather(x, index, out=y)
        queued.append(True)
        with contextlib.suppress(od.LaunchError):
            y.numpy()

    def check(y):
        with contextlib.suppress(od.LaunchError):
            device.synchronize(timeout=30)
        if queued:
            with pytest.raises(od.LaunchError, match="holds no result"):
                y.numpy()
        queued.clear()
        assert od.ops.neg(x).numpy().tolist() == (-VALUES).tolist()

    queued = []
    call(first := device.tensor(VALUES[:1]))
    check(first)
    assert len(interrupt_each_point(call, check, prepare=lambda: device.tensor(VALUES[:1]), one_in=4)) > 40


@samples(3)
def test_captures_dumps_and_profiles(device, one_in, tmp_path):
    x, y, stream, helper = device.tensor(VALUES), device.tensor(VALUES), device.stream(), device.stream()
    plan = od.ops.neg.plan(x, out=y)

    def call(_):
        with stream.capture() as graph:
            helper.wait(stream.record())
            plan.run(stream=helper)
            stream.wait(helper.record())
        with device.profile(), device.dump(tmp_path):
            graph.run(stream)

    def check(_):
        device.synchronize(timeout=30)
        device.copy(y, VALUES)
        assert plan.run(stream=helper).numpy().tolist() == (-VALUES).tolist()
        device.copy(y, VALUES)
        call(None)
        assert y.numpy().tolist() == (-VALUES).tolist()

    check(None)
    assert len(interrupt_each_point(call, check, one_in=one_in)) > 300 / one_in


@samples(6)
def test_compiling_and_loading(device, one_in):
    x, y = device.tensor(VALUES), device.tensor(VALUES)

    def launch(_):
        device.launch(kernels.scale, x, y, 3.0)

    def check(_):
        device.launch(kernels.scale, x, y, 2.0)
        assert y.numpy().tolist() == (2 * VALUES).tolist()
        assert len(device.binaries) == 1

    check(None)
    assert (
        len(interrupt_each_point(launch, check, prepare=device.clear_plan_cache, one_in=one_in))
        > 200 / one_in
    )
    gc.collect()
    device.clear_plan_cache()
    assert device.binaries == []


MODEL = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 17]>
    g (float[n] x) => (float[n] y) <float[1] half = {0.5}> { y = Mul(x, half) }
""")


def run_right(model, factor):
    assert model.run({"x": factor * VALUES})["y"].tolist() == (factor * VALUES / 2).tolist()


def test_a_models_replay(device):
    with opdock.onnx.load(MODEL, device) as model:
        run_right(model, 1)
        places = interrupt_each_point(lambda _: model.run({"x": VALUES}), lambda _: run_right(model, 3))
        assert len(places) > 100


@samples(16)
def test_a_models_first_run(device, one_in):
    def check(model):
        run_right(model, 3)
        model.close()

    with opdock.onnx.load(MODEL, device) as holder_of_the_binary:
        run_right(holder_of_the_binary, 1)
        places = interrupt_each_point(
            lambda model: model.run({"x": VALUES}),
            check,
            prepare=lambda: opdock.onnx.load(MODEL, device),
            one_in=one_in,
        )
    assert len(places) > 600 / one_in


def test_closing(device):
    def prepare():
        other = od.open(device.backend)
        other.default_stream.memset(other.tensor(VALUES), 0)
        return other

    assert len(interrupt_each_point(od.Device.close, close_in_time, prepare=prepare, one_in=4)) > 10


def test_dropping_things_runs_no_python_that_could_swallow_an_interrupt(device):
    x, y = device.tensor(VALUES), device.tensor(VALUES)
    for _ in range(2):
        od.ops.neg(x, out=y, impl_mode=od.OpImplMode.HIGH_PRECISION)
    model = opdock.onnx.load(MODEL, device)
    run_right(model, 1)
    dropped, calls = [x, y, model, od.ops.relu.plan(x), device.stream()], []
    device.synchronize()
    del x, y, model
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_qualname))
    dropped.clear()
    gc.collect()
    sys.setprofile(None)
    assert [name for name in calls if "hypothesis" not in name and "gc_callback" not in name] == []


def test_an_interrupt_while_a_dropped_device_closes_is_raised_afterwards():
    interrupt, devices = Deadline(), [od.open("cpu_ref")]

    def hook(frame, event, _):
        if frame.f_code.co_name == "opdock_close":
            raise interrupt

    with pytest.raises(Deadline) as caught:  # noqa: PT012
        sys.setprofile(hook)
        devices.clear()
        for _ in range(3000):
            time.sleep(0.01)
    assert caught.value is interrupt


def test_the_compiler_runs_where_no_signal_lands_and_its_wait_can_be_interrupted(monkeypatch):
    compile_now, go_on, finished = opdock_numba_fast.toolchain.NativeToolchain.compile, threading.Event(), []

    def compile_under_a_signal(*arguments):
        if not go_on.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)
            assert go_on.wait(30)
        image = compile_now(*arguments)
        finished.append(image)
        return image

    def expire(*_):
        raise TimeoutError("the user's own")

    monkeypatch.setattr(opdock_numba_fast.toolchain.NativeToolchain, "compile", compile_under_a_signal)
    previous = signal.signal(signal.SIGALRM, expire)
    try:
        with od.open("numba_fast") as dev:
            x, y = dev.tensor(VALUES), dev.tensor(VALUES)
            with pytest.raises(TimeoutError, match="the user's own"):
                dev.launch(kernels.scale, x, y, 2.0)
            go_on.set()
            dev.launch(kernels.scale, x, y, 2.0)
            assert y.numpy().tolist() == (2 * VALUES).tolist()
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert len(finished) == 2, "close() did not wait for the abandoned compilation"


def test_a_module_may_compile_while_it_is_being_imported(tmp_path, monkeypatch):
    """A compiler that imports the kernel's module would wait for ever on another thread."""
    compile_now = opdock_numba_fast.toolchain.NativeToolchain.compile

    def import_and_compile(*arguments):
        __import__("launches_on_import")
        return compile_now(*arguments)

    monkeypatch.setattr(opdock_numba_fast.toolchain.NativeToolchain, "compile", import_and_compile)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "launches_on_import.py").write_text(
        "import numpy as np, opdock as od, support\n"
        "with od.open('numba_fast') as dev:\n"
        "    x, y = dev.tensor(np.float32([1])), dev.empty(1)\n"
        "    dev.launch(support.kernels.scale, x, y, 2.0)\n"
        "    result = y.numpy().tolist()\n"
    )
    thread = threading.Thread(target=__import__, args=["launches_on_import"], daemon=True)
    thread.start()
    thread.join(120)
    assert sys.modules.pop("launches_on_import").result == [2]
