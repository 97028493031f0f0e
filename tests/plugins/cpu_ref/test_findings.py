"""What findings say, and what must raise none."""

import re
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
import support
from support import kernels
from support.findings import finding_of

LOWEST, HIGHEST = -(2**63), 2**63 - 1


@pytest.fixture
def dev():
    with od.open("cpu_ref") as device:
        yield device


def neighbour(é, i):
    return 2 * é[i + 1]  # marked


def test_a_finding_reads_like_a_compilers(dev):
    @od.kernel
    def smooth(block: od.Block, x: od.In, y: od.Out) -> None:
        y[block.index] = neighbour(x, block.index)  # calling

    site = support.next_line()
    dev.launch(smooth, dev.tensor([1, 2]), dev.empty(2), block_dim=2)
    assert finding_of(dev.synchronize).splitlines() == [
        "kernel smooth failed: out-of-bounds read of x[2]; it has 2 elements, and indices do not wrap around",
        f"  in block 1, at {support.line_with(neighbour, 'marked')}",
        "      return 2 * é[i + 1]  # marked",
        "                 ^^^^^^^^",
        f"  called from {support.line_with(smooth._function, 'calling')}",
        "      y[block.index] = neighbour(x, block.index)  # calling",
        "                       ^^^^^^^^^^^^^^^^^^^^^^^^^",
        f"  launched at {site}",
    ]


@pytest.mark.parametrize("delayed", ["neither", "writer", "reader"])
def test_a_race_names_both_sides_at_the_readers_wait_whichever_is_slower(dev, delayed):
    x, y, streams = dev.empty(8), dev.empty(2), {"writer": dev.stream(), "reader": dev.stream()}
    if delayed in streams:
        streams[delayed].call(time.sleep, 0.2)
    first = support.next_line()
    dev.launch(kernels.fill, x, 1, block_dim=4, stream=streams["writer"])
    second = support.next_line()
    dev.launch(kernels.scale, x[5:7], y, 2.0, stream=streams["reader"])
    assert [line for line in finding_of(y.numpy).splitlines()[1:] if not line.startswith("   ")] == [
        f"  on stream 1, kernel fill, launched at {first}, writes y[5]",
        f"  in block 2, at {support.line_with(kernels.fill._function, 'y[i] =')}",
        "  on stream 2, this one reads x[0]",
        f"  in block 0, at {support.line_with(kernels.scale._function, 'y[i] =')}",
        f"  launched at {second}",
    ]


@pytest.mark.parametrize("is_fresh", [False, True])
def test_a_race_is_found_when_its_first_side_is_held_back_until_the_second_is_over(dev, is_fresh):
    x, y, side, gate = (
        dev.empty(2) if is_fresh else dev.tensor([0, 0], "f4"),
        dev.empty(2),
        dev.stream(),
        od.Notify(),
    )
    side.wait(gate)
    dev.launch(kernels.fill, x, 1, stream=side)
    dev.launch(kernels.scale, x, y, 2.0)
    while not dev.default_stream._timeline.is_idle:  # a wait that gives no order
        time.sleep(0.001)
    dev.stream().signal(gate)
    finding = finding_of(dev.synchronize)
    assert re.search(r"kernel fill.*race" if is_fresh else r"race.*kernel scale", finding, re.DOTALL)


def test_finished_work_and_reused_memory_give_no_order_and_no_values(dev):
    x, side = dev.tensor([1]), dev.stream()
    dev.launch(kernels.fill, x, 2)
    time.sleep(0.05)
    dev.memory_stats()
    side.memset(x, 0)
    assert "write-write race" in finding_of(side.synchronize)
    dev.synchronize()
    del x
    assert dev.memory_stats().allocated == 0
    assert "uninitialised" in finding_of(dev.empty(1, np.int64).numpy)


def test_a_stream_that_waits_for_a_faulty_one_raises_its_finding(dev):
    side = dev.stream()
    dev.launch(kernels.scale, dev.empty(1), dev.empty(1), 1.0)
    side.wait(dev.default_stream.record())
    assert "uninitialised x[0]" in finding_of(side.synchronize)
    assert "uninitialised x[0]" in finding_of(dev.default_stream.synchronize)


@pytest.mark.parametrize("how", ["stream", "event"])
def test_a_query_that_says_yes_is_a_host_wait(dev, how):
    x = dev.tensor([1])
    dev.launch(kernels.fill, x, 2)
    asked = dev.default_stream if how == "stream" else dev.default_stream.record()
    while not asked.query():
        time.sleep(0.001)
    dev.launch(kernels.fold_in, x, x, 0, stream=dev.stream())
    assert x.numpy() == 64


def test_order_passes_through_streams_that_are_gone_and_through_other_devices(dev):
    x, there, back, side = dev.tensor([1]), od.Notify(), od.Notify(), dev.stream()
    dev.launch(kernels.fill, x, 2, stream=dev.stream())
    time.sleep(0.05)
    dev.stream()
    dev.synchronize()
    dev.launch(kernels.fill, x, 3)
    dev.default_stream.signal(there)
    with od.open("cpu_ref") as other:
        other.default_stream.wait(there)
        other.default_stream.signal(back)
    side.wait(back)
    side.memset(x, 0)
    assert x.numpy() == 0


def test_one_grid_may_be_split_over_two_streams(dev):
    y = dev.empty(3000, np.int8)
    for half, stream in enumerate([dev.stream(), dev.stream()]):
        dev.launch(
            kernels.fill, y, 5, stream=stream, config=od.LaunchConfig(block_offset=half, total_blocks=2)
        )
    assert (y.numpy() == 5).all()


@pytest.mark.slow
def test_a_race_among_more_blocks_than_sixteen_bits_can_number(monkeypatch):
    @od.kernel
    def mark(block: od.Block, y: od.Out) -> None:
        y[min(block.index, 65_998)] = 1

    monkeypatch.setenv("OPDOCK_DEVICE_PROFILE", "max_block_dim=66000")
    dev = od.open("cpu_ref")
    dev.launch(mark, dev.empty(66_000), block_dim=66_000)
    assert "between blocks 65998 and 65999 on y[65998]" in finding_of(dev.synchronize)


def test_long_loops_that_end_are_left_alone(dev):
    @od.kernel
    def patient(block: od.Block, x: od.In, y: od.Out) -> None:
        for _ in range(100):
            for _ in range(100):
                x[0]
        tries, table = 0, block.registers(1, 1)
        while tries < 10_000 * x[0]:
            tries += 1
        while od.lang.max_lanes(table[0, 0]) < 3000 * x[0]:
            table[0, 0] += 1.0
        y[0] = tries

    dev.launch(patient, dev.tensor([1]), y := dev.empty(1))
    assert y.numpy() == 10_000


NEVER_SIGNALLED = """
import threading, time, opdock as od
from opdock.runtime.scheduling import deadlocks
deadlocks.PATIENCE = 0.5
dev, notify = od.open(), od.Notify()
{start}
dev.default_stream.wait(notify)
dev.synchronize()
print("signalled")
"""
SIGNAL_DURING_THE_LOOK = """
def look_slowly(watch, look=deadlocks.DeadlockWatch._stalls):
    found = look(watch)
    if found and watch._seen:
        may_signal.set()
        signaller.join()
    return found
deadlocks.DeadlockWatch._stalls, may_signal, side = look_slowly, threading.Event(), dev.stream()
(signaller := threading.Thread(target=lambda: may_signal.wait() and side.signal(notify))).start()
"""


@pytest.mark.parametrize(
    ("start", "is_signalled"),
    [
        ("", False),
        ("threading.Thread(target=time.sleep, args=[99], daemon=True).start()", False),
        ("threading.Timer(1, dev.stream().signal, [notify]).start()", True),
        (SIGNAL_DURING_THE_LOOK, True),
        ("side = dev.stream(); side.call(time.sleep, 1); side.signal(notify)", True),
    ],
)
def test_a_wait_is_hopeless_only_when_no_thread_or_stream_could_signal(start, is_signalled):
    done = support.python("-c", NEVER_SIGNALLED.format(start=start))
    assert (done.stdout == "signalled\n", "CheckError" in done.stderr and "never end" in done.stderr) == (
        is_signalled,
        not is_signalled,
    )


def test_a_host_wait_with_a_timeout_ends_by_itself(dev):
    side, notify = dev.stream(), od.Notify()
    side.wait(notify)
    with pytest.raises(od.TimeoutError):
        side.synchronize(0.4)
    dev.default_stream.signal(notify)


def test_a_callback_may_write_exported_memory_in_its_turn(dev):
    x, y, z = dev.tensor([1.0]), dev.empty(1), dev.empty(1)
    shared = np.from_dlpack(x)
    dev.launch(kernels.scale, x, y, 1.0)
    dev.default_stream.call(shared.fill, 5)
    dev.launch(kernels.scale, x, z, 1.0)
    assert (y.numpy(), z.numpy()) == (1, 5)
    shared[0] = 6
    dev.launch(kernels.scale, x, x, 2.0, stream=dev.stream())
    assert x.numpy() == shared == 12


def test_an_export_may_fill_fresh_memory_but_not_under_a_queued_writer(dev):
    x = dev.empty(2)
    np.from_dlpack(x)[:] = 3
    assert od.ops.relu(x).numpy().tolist() == [3, 3]
    shared = np.from_dlpack(x)
    dev.launch(kernels.fill, x, 1)
    time.sleep(0.05)
    shared[1] = 4
    assert "write-write race" in finding_of(dev.synchronize)


def test_host_kernels_arguments_and_copies_to_other_backends_are_checked_but_dumps_are_not(dev, tmp_path):
    assert "uninitialised element 0 of input 0" in finding_of(lambda: od.ops.nonzero(dev.empty(2)).numpy())
    y = dev.empty(2, np.int64)
    dev.load([kernels.fill]).function(0).launch(
        dev.empty(3, np.int64), block_dim=1, tensors={0: dev.empty(2)}
    )
    assert "arguments of kernel fill failed: read of uninitialised" in finding_of(dev.synchronize)
    with od.open("bare") as other:
        assert "uninitialised" in finding_of(lambda: other.copy(other.empty(2, np.int64), y))
    assert "uninitialised" in finding_of(lambda: dev.copy(np.empty(2, np.int64), y))
    with dev.dump(tmp_path) as files:
        dev.launch(kernels.fill, y, 1, config=od.LaunchConfig(total_blocks=2, dump=True))
    assert len(files) == 1


EDGES = st.sampled_from(
    [0, 1, -1, 2, 63, 64, 2**31, 2**32, 2**53, 2**53 + 1, 2**62, HIGHEST, LOWEST, LOWEST + 1]
)


def fits(value):
    return LOWEST <= value <= HIGHEST


def is_exact(*values):
    return all(int(float(value)) == value for value in values)


@pytest.mark.parametrize(
    ("expression", "is_defined"),
    [
        ("a + b", lambda a, b: fits(a + b)),
        ("a - b", lambda a, b: fits(a - b)),
        ("a * b", lambda a, b: fits(a * b)),
        ("True + a", lambda a, b: fits(a + 1)),
        ("-a", lambda a, b: fits(-a)),
        ("abs(a)", lambda a, b: fits(abs(a))),
        ("a // (b or 1)", lambda a, b: fits(a // (b or 1))),
        ("a << b", lambda a, b: 0 <= b < 64 and fits(a << b)),
        ("a >> b", lambda a, b: 0 <= b < 64),
        ("1 << a", lambda a, b: 0 <= a < 63),
        ("a / (b or 1) > 1", lambda a, b: is_exact(a, b)),
        ("1.5 < a", lambda a, b: is_exact(a)),
        ("max(a, 0.5) > 1", lambda a, b: is_exact(a)),
        ("int(0.5 * b) * 4", lambda a, b: fits(int(0.5 * b) * 4)),
        ("a % (b or 1) ^ ~a & b | 1", lambda a, b: True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@given(a=EDGES, b=EDGES)
def test_arithmetic_is_pythons_or_else_a_finding(dev, expression, is_defined, a, b):
    names = {"od": od}
    exec(f"def kernel(block: od.Block, y: od.Out, a: int, b: int): y[0] = {expression}", names)
    dev.launch(od.kernel(names["kernel"]), y := dev.empty(1, np.int64), a, b)
    if is_defined(a, b):
        assert y.numpy()[0] == eval(expression)
    else:
        assert "undefined arithmetic" in finding_of(y.numpy)


def test_exports_raise_no_false_alarm_as_they_are_dropped_refilled_or_copied_into(dev):
    streams, ring, y = (
        (dev.stream(), dev.stream()),
        dev.tensor(np.zeros((2, 2**18), "f4")),
        dev.empty((2, 2**18)),
    )
    for turn in range(100):
        shared = np.from_dlpack(ring)
        streams[0].memset(ring, turn)
        del shared
        streams[0].synchronize()
    shared = np.from_dlpack(ring)
    for turn in range(200):
        dev.copy(ring[turn % 2], np.full(2**18, turn, "f4"))
        streams[turn % 2].copy(y[turn % 2], ring[turn % 2])
    dev.synchronize()
    dev.copy(ring[0], dev.empty(2**18))
    shared[0] = 0
    assert (ring[0].numpy().max(), y.numpy()[:, 0].tolist()) == (0, [198, 199])


def test_a_host_race_is_found_past_a_later_callback_and_only_by_a_wait(dev):
    x, y = dev.tensor([1]), dev.tensor([0])
    site = support.next_line()
    shared, gate = np.from_dlpack(x), od.Notify()
    dev.default_stream.copy(y, x)
    dev.default_stream.wait(gate)
    dev.default_stream.call(int)
    time.sleep(0.05)
    shared[0] = 5
    dev.stream().signal(gate)
    assert dev.stream().query()
    assert f"exported at {site}" in finding_of(dev.synchronize)
    dev.stream().memset(x, 0)


def test_a_failure_that_a_notify_passes_on_orders_what_came_before_it(dev):
    x, first, second, notify = dev.tensor([1]), dev.stream(), dev.stream(), od.Notify()
    first.memset(x, 0)
    first.call(divmod, 1, 0)
    first.signal(notify)
    second.wait(notify)
    with pytest.raises(od.LaunchError):
        second.synchronize()
    second.memset(x, 0)
    second.synchronize()
    with pytest.raises(od.LaunchError):
        first.synchronize()


def test_only_the_wait_that_the_host_is_stuck_on_fails():
    program = """
import opdock as od
dev, go = od.open(), od.Notify()
bystander, stuck = dev.stream(), dev.stream()
bystander.wait(go)
stuck.wait(od.Notify())
try:
    stuck.synchronize()
except od.CheckError:
    stuck.signal(go)
    bystander.synchronize()
    print("spared")
"""
    assert support.output_of("-c", program) == "spared\n"
