"""After a failure, each wait for a notify still belongs to the signal that it would have had."""

import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od


def fail():
    raise ValueError("planted")


def errors_of(*streams):
    errors = []
    for stream in streams:
        try:
            stream.synchronize(timeout=20)
        except od.LaunchError as error:
            errors.append(str(error))
    return errors


def assert_needs_exactly_one_signal(notify, signaller, waiter):
    waiter.wait(notify, timeout=0.01)
    with pytest.raises(od.TimeoutError, match="no signal came"):
        waiter.synchronize()
    signaller.signal(notify)
    waiter.wait(notify, timeout=20)
    waiter.synchronize()


@pytest.mark.parametrize("is_signal_late", [False, True])
def test_a_skipped_wait_takes_its_signal(dev, is_signal_late):
    producer, consumer, ready, gate = dev.stream(), dev.stream(), od.Notify(), threading.Event()
    if is_signal_late:
        producer.call(gate.wait)
    producer.signal(ready)
    if not is_signal_late:
        producer.synchronize()
    consumer.call(fail)
    consumer.wait(ready)
    errors = errors_of(consumer)
    gate.set()
    assert len(errors + errors_of(producer)) == 1
    assert_needs_exactly_one_signal(ready, producer, consumer)


@given(st.integers(1, 4), st.sets(st.tuples(st.integers(0, 3), st.booleans())), st.booleans())
def test_streams_that_take_turns_are_in_step_after_any_failures(rounds, failures, is_queued_slowly):
    with od.open("numba_fast") as dev:
        producer, consumer, full, empty = dev.stream(), dev.stream(), od.Notify(), od.Notify()
        for number in range(rounds):
            producer.call(fail if (number, True) in failures else int)
            producer.signal(full)
            consumer.wait(full)
            consumer.call(fail if (number, False) in failures else int)
            consumer.signal(empty)
            producer.wait(empty)
            time.sleep(0.001 * is_queued_slowly)
        assert bool(errors_of(producer, consumer)) == any(number < rounds for number, _ in failures)
        assert_needs_exactly_one_signal(full, producer, consumer)
        assert_needs_exactly_one_signal(empty, consumer, producer)


def test_a_signal_that_is_queued_once_the_failure_is_known_is_for_a_new_wait(dev):
    producer, consumer, ready = dev.stream(), dev.stream(), od.Notify()
    consumer.call(fail)
    consumer.wait(ready)
    assert errors_of(consumer)
    assert_needs_exactly_one_signal(ready, producer, consumer)


def test_a_wait_that_timed_out_leaves_its_late_signal_to_the_next(dev):
    producer, consumer, ready, gate = dev.stream(), dev.stream(), od.Notify(), threading.Event()
    producer.call(gate.wait, 20)
    producer.signal(ready)
    consumer.wait(ready, timeout=0.01)
    with pytest.raises(od.TimeoutError):
        consumer.synchronize()
    gate.set()
    consumer.wait(ready, timeout=20)
    assert not errors_of(consumer)
