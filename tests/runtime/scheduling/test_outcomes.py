"""A thread is told that its own work failed, whichever thread has seen the failure first."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import opdock as od
from support import kernels

WAITS = {
    "device": lambda stream: stream.device.synchronize(),
    "stream": lambda stream: stream.synchronize(),
    "event": lambda stream: stream.record().synchronize(),
    "timed event": lambda stream: stream.record(timing=True).synchronize(),
}


@pytest.fixture
def elsewhere():
    """Give a function that makes a call on one other thread, and returns its error or None."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda function, *args: thread.submit(function, *args).exception()


def fail(stream):
    dev = stream.device
    dev.launch(kernels.positive_copy, dev.tensor([-1]), y := dev.tensor([0]), stream=stream)
    return y


@pytest.mark.parametrize("theirs", ["device", "stream"])
@pytest.mark.parametrize("mine", WAITS)
def test_a_failure_is_raised_once_in_its_own_thread_too(dev, elsewhere, theirs, mine):
    stream, later = dev.stream(), dev.tensor([0])
    fail(stream)
    assert "not positive" in str(elsewhere(WAITS[theirs], stream))
    assert elsewhere(WAITS[theirs], stream) is None
    dev.launch(kernels.fill, later, 1, stream=stream)
    with pytest.raises(od.LaunchError, match="not positive"):
        WAITS[mine](stream)
    WAITS[mine](stream)
    assert later.item() == 1


def test_another_threads_read_does_not_take_the_failure(dev, elsewhere):
    assert "not positive" in str(elsewhere(fail(dev.default_stream).numpy))
    with pytest.raises(od.LaunchError, match="not positive"):
        dev.synchronize()


@pytest.mark.parametrize("has_later_work", [False, True])
def test_a_stream_that_waits_for_my_event_shares_a_failure_that_another_thread_has_seen(
    dev, elsewhere, has_later_work
):
    stream, waiter, calls = dev.stream(), dev.stream(), []
    fail(stream)
    assert "not positive" in str(elsewhere(stream.synchronize))
    if has_later_work:
        dev.launch(kernels.fill, dev.tensor([0]), 1, stream=stream)
    waiter.wait(stream.record())
    waiter.call(calls.append, "too early")
    with pytest.raises(od.LaunchError, match="not positive"):
        waiter.synchronize()
    waiter.wait(stream.record())
    waiter.call(calls.append, "afterwards")
    dev.synchronize()
    assert calls == ["afterwards"]


def test_everyone_who_waits_for_one_event_gets_its_failure(dev, elsewhere):
    fail(stream := dev.stream())
    assert "not positive" in str(elsewhere(stream.synchronize))
    event = stream.record()
    assert "not positive" in str(elsewhere(event.synchronize))
    dev.default_stream.wait(event)
    with pytest.raises(od.LaunchError, match="not positive"):
        dev.synchronize()


def test_a_failure_outlives_its_stream_until_its_own_thread_has_seen_it(dev, elsewhere):
    fail(dev.stream())
    assert "not positive" in str(elsewhere(dev.synchronize))
    dev.stream()  # which clears away the streams that were dropped
    with pytest.raises(od.LaunchError, match="not positive"):
        dev.synchronize()


@pytest.mark.parametrize("has_failed_already", [False, True])
def test_a_thread_is_told_that_anothers_failure_has_skipped_its_work(dev, elsewhere, has_failed_already):
    stream, gate = dev.stream(), od.Notify()
    stream.wait(gate)
    assert elsewhere(stream.call, int, "not a number") is None
    if has_failed_already:
        dev.default_stream.signal(gate)
        while not stream.query():
            pass
    dev.launch(kernels.fill, dev.tensor([0]), 1, stream=stream)
    dev.default_stream.signal(gate)
    assert "not a number" in str(elsewhere(stream.synchronize))
    with pytest.raises(od.LaunchError, match="not a number"):
        stream.synchronize()


def test_a_thread_whose_work_came_before_or_after_a_failure_is_not_told_of_it(dev, elsewhere):
    stream, before, after = dev.stream(), dev.tensor([0]), dev.tensor([0])
    dev.launch(kernels.fill, before, 1, stream=stream)
    assert elsewhere(fail, stream) is None
    assert "not positive" in str(elsewhere(stream.synchronize))
    dev.launch(kernels.fill, after, 2, stream=stream)
    dev.synchronize()
    assert (before.item(), after.item()) == (1, 2)


def test_no_failure_is_lost_while_another_thread_keeps_waiting(real, switch_threads_every):
    stream, y = real.stream(), real.tensor([0])

    def fail_often():
        for number in range(100):
            fail(stream)
            with pytest.raises(od.LaunchError, match="not positive"):
                stream.synchronize()
            real.launch(kernels.fill, y, number, stream=stream)
            assert y.item() == number

    switch_threads_every(1e-5)
    with ThreadPoolExecutor(1) as thread:
        failing = thread.submit(fail_often)
        while not failing.done():
            try:
                real.synchronize()
            except od.LaunchError as error:
                assert "not positive" in str(error)  # noqa: PT017
        failing.result()


@pytest.mark.parametrize("wait", ["synchronize", "close"])
def test_the_failure_of_a_thread_that_has_ended_is_raised(dev, wait):
    gate = od.Notify()
    dev.default_stream.wait(gate)
    thread = threading.Thread(target=od.ops.gather, args=(dev.ones(2), dev.tensor([5])))
    thread.start()
    thread.join()
    dev.stream().signal(gate)
    with pytest.raises(od.LaunchError, match="out of range"):
        getattr(dev, wait)()


def test_a_thread_that_waits_for_anothers_events_sees_each_failure_once(dev):
    x, seen = dev.ones(2), []
    with ThreadPoolExecutor(1) as waiter:
        for index in (0, 5, 0, 0):
            od.ops.gather(x, dev.tensor([index]))
            seen.append(bool(waiter.submit(dev.default_stream.record().synchronize).exception()))
    assert seen == [False, True, False, False]


def test_a_failure_at_the_end_of_a_block_tells_of_the_blocks_own_exception():
    def block():
        with od.open("cpu_ref") as dev:
            dev.default_stream.call(int, "x")
            raise ZeroDivisionError

    with pytest.raises(od.LaunchError) as failure:
        block()
    assert "ZeroDivisionError" in failure.value.__notes__[-1]
