"""The contract of `WaitingQueue.prepare_wait`."""

import gc
import time
from collections.abc import Callable
from dataclasses import replace

from opdock.conformance.checks.failures import count_or_fail
from opdock.conformance.tallies import (
    BLOCKED_SECONDS,
    BUSY_SECONDS,
    LARGE,
    WAIT_SECONDS,
    DrivenQueue,
    Tally,
    queue_sum,
)
from opdock.conformance.trials import NotProvidedError, Trial, check, expect
from opdock.plugin import Fault, Launch


def _waiting_tally(trial: Trial) -> Tally:
    """Return a slow tally, or raise `NotProvidedError` if the backend's queues cannot wait for each other."""
    tally = Tally(trial, LARGE)
    with tally.queue() as other, tally.queue() as queue:
        other.submit(tally.batch(1))
        other.finish_all()
        queue.prepare_wait(other, 1)
    return tally


def _failing_launches(trial: Trial, tally: Tally) -> list[Launch]:
    """Return launches that fail: a kernel that does so, or else an Add that overruns its timeout."""
    if trial.compiles_kernels:
        counts = trial.dev.tensor([0])
        return tally.captured(lambda stream: trial.dev.launch(count_or_fail, counts, 0, stream=stream))
    launches = [x._replace(config=replace(x.config, timeout=1e-9)) for x in tally.launches(1)]
    with tally.queue() as queue:
        queue.submit(tally.scheduler.prepare(launches))
        if not isinstance(queue.outcome(1), Fault):
            raise NotProvidedError("the kit has no way to make one of its launches fail")
    return launches


def _outcome_of_a_wait(trial: Trial, queue: DrivenQueue, situation: str) -> int | Fault:
    """Wait for a queue's only batch. If that never ends, the kit's report gives the situation."""
    trial.announce(f"a wait for a queue that {situation}, which must end")
    return queue.outcome(1)


def _expect_failed_wait(trial: Trial, queue: DrivenQueue, situation: str) -> None:
    outcome = _outcome_of_a_wait(trial, queue, situation)
    expect(
        isinstance(outcome, Fault) and outcome[:2] == (0, 0),
        f"a wait for a queue that {situation} gave {outcome!r}; "
        "fail it with a Fault for launch 0 of its own batch, since later work needs what was lost",
    )


def _expect_finished_wait(trial: Trial, queue: DrivenQueue, situation: str) -> None:
    outcome = _outcome_of_a_wait(trial, queue, situation)
    expect(
        outcome == 1,
        f"a wait for a queue that {situation} gave {outcome!r}; "
        "finish it if that queue has reached the count, whatever became of the queue afterwards",
    )


def _expect_not_held_up(tally: Tally, held_for: Callable[[int], float | None], problem: str) -> None:
    """Give the other queue ever more work, until something ends before that work does.

    `held_for` takes the amount of work. It returns None if the thing ended first, and else its seconds.
    """
    last_two = [0.0, 0.0]
    for amount in tally.growing_amounts(BLOCKED_SECONDS + 4 * WAIT_SECONDS):
        if (seconds := held_for(amount)) is None:
            return
        last_two = [last_two[1], seconds]
    expect(min(last_two) < BLOCKED_SECONDS, problem.format(seconds=last_two[1]))


@check
def a_wait_orders_two_queues(trial: Trial) -> None:
    tally, seen = _waiting_tally(trial), Tally(trial, LARGE)
    look = tally.scheduler.prepare(
        tally.captured(lambda stream: queue_sum(trial, stream, seen.counter, tally.counter))
    )
    with tally.queue() as other, tally.queue() as queue:
        for amount in tally.growing_amounts(BUSY_SECONDS):
            wanted, before = tally.value + 1 + amount, seen.value
            for batch in [tally.batch(1), tally.batch(amount)]:
                other.submit(batch)
            queue.submit(queue.prepare_wait(other, other.submitted))
            queue.submit(look)
            trial.announce("a wait and a batch behind it, which must count as two finished batches")
            queue.finish_all()
            expect(
                (got := seen.value - before) == wanted,
                f"a launch behind a wait for {other.submitted} batches of another queue read {got}, not "
                f"{wanted}; start nothing behind a wait until the other queue has finished that many",
            )
            other.finish_all()


@check
def a_wait_for_finished_batches_finishes(trial: Trial) -> None:
    tally = _waiting_tally(trial)
    with tally.queue() as other:
        for _ in range(2):
            other.submit(tally.batch(1))
        other.finish_all()
        for count in (2, 1):
            with tally.queue() as queue:
                queue.submit(queue.prepare_wait(other, count))
                _expect_finished_wait(trial, queue, f"had already finished 2 batches, with count {count},")


@check
def a_queue_may_wait_for_itself(trial: Trial) -> None:
    tally = _waiting_tally(trial)
    with tally.queue() as queue:
        queue.submit(tally.batch(tally.least_amount))
        queue.submit(queue.prepare_wait(queue, 1))
        trial.announce("a wait for an earlier batch of the same queue, which must end")
        outcome = queue.outcome(2)
    expect(
        outcome == 2,
        f"a wait for an earlier batch of the same queue gave {outcome!r}; "
        "finish it, since a stream may wait for its own event",
    )


@check
def a_wait_fails_if_the_other_queue_fails_first(trial: Trial) -> None:
    tally = _waiting_tally(trial)
    failing = tally.scheduler.prepare(tally.launches(tally.least_amount) + _failing_launches(trial, tally))
    with tally.queue() as other:
        for batch in [tally.batch(1), failing, tally.batch(1)]:
            other.submit(batch)
        for count in (2, 3):  # the first wait may begin before the failure, and the second does not
            with tally.queue() as queue:
                queue.submit(queue.prepare_wait(other, count))
                _expect_failed_wait(trial, queue, f"fails in batch 1, with count {count},")


@check
def a_failing_wait_leaves_the_batches_before_it_alone(trial: Trial) -> None:
    tally = _waiting_tally(trial)
    failing = tally.scheduler.prepare(_failing_launches(trial, Tally(trial, LARGE)))
    with tally.queue() as other:
        other.submit(failing)
        other.outcome(1)
        for amount in tally.growing_amounts(BUSY_SECONDS):
            with tally.queue() as queue:
                wanted = tally.value + amount + 1
                for batch in [tally.batch(amount), tally.batch(1), queue.prepare_wait(other, 1)]:
                    queue.submit(batch)
                trial.announce("two batches and then a wait for a queue that has failed, which must end")
                outcome = queue.outcome(3)
            expect(
                isinstance(outcome, Fault) and outcome.batch == 2 and tally.value == wanted,
                f"two batches before a wait that fails gave {outcome!r}, and counted to {tally.value} of "
                f"{wanted}; fail a wait only in its turn",
            )


@check
def a_wait_is_not_failed_by_a_later_batch(trial: Trial) -> None:
    tally = _waiting_tally(trial)
    failing = tally.scheduler.prepare(_failing_launches(trial, tally))
    with tally.queue() as other, tally.queue() as queue:
        for batch in [tally.batch(1), failing]:
            other.submit(batch)
        other.outcome(2)
        queue.submit(queue.prepare_wait(other, 1))
        _expect_finished_wait(trial, queue, "failed only after the awaited batch")


@check
def a_wait_fails_if_the_other_queue_is_closed_first(trial: Trial) -> None:
    tally = _waiting_tally(trial)
    for amount in tally.growing_amounts(BUSY_SECONDS):
        with tally.queue() as other, tally.queue() as early, tally.queue() as late:
            for batch in [tally.batch(amount), tally.batch(1)]:
                other.submit(batch)
            early.submit(early.prepare_wait(other, 2))
            other.close()
            if other.wait(2, 0) != 2:  # else it was too quick, or cannot drop work
                _expect_failed_wait(trial, early, "was then closed with the awaited batch unfinished")
                late.submit(late.prepare_wait(other, 2))
                _expect_failed_wait(trial, late, "had been closed with the awaited batch unfinished")
                return


@check
def a_wait_outlives_the_other_queue(trial: Trial) -> None:
    tally = _waiting_tally(trial)
    with tally.queue() as queue:
        with tally.queue() as other:
            other.submit(tally.batch(1))
            batch = queue.prepare_wait(other, 1)
            other.finish_all()
        del other
        gc.collect()
        queue.submit(batch)
        _expect_finished_wait(trial, queue, "finished the awaited batch, and was then closed and dropped")


@check
def a_wait_does_not_wait_for_later_batches(trial: Trial) -> None:
    tally = _waiting_tally(trial)

    def held_for(amount: int) -> float | None:
        wanted = tally.value + 1 + amount
        with tally.queue() as other, tally.queue() as queue:
            for batch in [tally.batch(1), tally.batch(amount)]:
                other.submit(batch)
            start = time.monotonic()
            queue.submit(queue.prepare_wait(other, 1))
            queue.finish_all()
            return None if tally.value < wanted else time.monotonic() - start

    _expect_not_held_up(
        tally,
        held_for,
        "a wait for 1 batch took {seconds:.1f} s, as long as the batch after that one; "
        "finish it once the count is reached, and not once the other queue is idle",
    )


@check
def a_wait_does_not_hold_up_its_own_close(trial: Trial) -> None:
    tally, behind = _waiting_tally(trial), Tally(trial)

    def held_for(amount: int) -> float | None:
        wanted, before, follower = tally.value + amount, behind.value, behind.batch(1)
        with tally.queue() as other, tally.queue() as queue:
            other.submit(tally.batch(amount))
            queue.submit(queue.prepare_wait(other, 1))
            queue.submit(follower)
            queue.wait(1, WAIT_SECONDS)  # the wait begins meanwhile
            start = time.monotonic()
            queue.close()
            seconds, progress = time.monotonic() - start, queue.wait(1, 0)
            has_gone_on = behind.value != before or not (isinstance(progress, Fault) or progress == 0)
            if tally.value == wanted:
                return seconds
            expect(
                not has_gone_on,
                "close ended a wait early, and the queue counted it as finished or ran the batch behind it; "
                "drop both",
            )
            return None

    _expect_not_held_up(
        tally,
        held_for,
        "close took {seconds:.1f} s, as long as the batch of another queue that it was waiting for; "
        "make a running wait give up when its own queue is closed",
    )
