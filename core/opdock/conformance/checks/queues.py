"""The contract of a scheduler and its queues, method by method."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from opdock.conformance.checks.failures import count_or_fail
from opdock.conformance.tallies import BLOCKED_SECONDS, BUSY_SECONDS, LARGE, WAIT_SECONDS, DrivenQueue, Tally
from opdock.conformance.trials import NotProvidedError, Trial, check_in, expect
from opdock.kernels import Block, InOut, kernel
from opdock.plugin import CheckError, Fault

CLOCK_SLACK_NS = 10**6
REHEARSALS = 20
"""A queue may need to see a batch run so many times before it takes that for brief."""


@check_in("order")
def a_queue_counts_its_finished_batches(trial: Trial) -> None:
    tally = Tally(trial)
    batch = tally.scheduler.prepare(tally.launches(1) * 2)
    for earlier in (0, 6):  # any queue can run a batch, and each counts from 0
        with tally.queue() as queue:
            expect(queue.wait(0, 0) == 0, "a new queue does not say that 0 batches have finished")
            for _ in range(3):
                queue.submit(batch)
            for count in (1, 3):
                finished = queue.finish(count)
                ran = tally.value - earlier
                expect(
                    2 * finished <= ran <= 6,
                    f"wait counts {finished} of 3 batches of 2 launches each, but {ran} launches ran",
                )
            expect(queue.wait(1, 0) == 3, "wait(1, 0) does not give 3, once 3 batches have finished")


@check_in("order")
def a_submit_and_a_poll_do_not_wait(trial: Trial) -> None:
    tally, seconds = Tally(trial, LARGE), 0.0
    with tally.queue() as queue:
        for count, amount in enumerate(tally.growing_amounts(BLOCKED_SECONDS), 1):
            batch = tally.scheduler.prepare(tally.launches(amount))
            start = time.monotonic()
            queue.submit(batch)
            has_waited = queue.wait(count, 0) == count
            seconds = time.monotonic() - start
            queue.finish(count)
            if not has_waited:
                return
    expect(
        seconds < BLOCKED_SECONDS,
        f"submit and wait(count, 0) took {seconds:.1f} s, as long as the batch; neither may wait for it",
    )


@check_in("order")
def run_if_idle_runs_at_once_and_overtakes_nothing(trial: Trial) -> None:
    tiny, slow = Tally(trial), Tally(trial, LARGE)
    launches = tiny.launches(1)
    if [launch.block_dim for launch in launches] != [1]:
        raise NotProvidedError("its smallest Add is more than one block")
    batch = tiny.scheduler.prepare(launches)
    with tiny.queue() as queue:
        runs = int(bool(queue.run_if_idle(batch)))
        expect(
            tiny.value == runs, f"run_if_idle gave {bool(runs)}, and its launch has run {tiny.value} times"
        )
        if not runs:
            raise NotProvidedError("it has no run_if_idle")
        expect(queue.wait(0, 0) == 0, "the batch of run_if_idle counts among the finished ones")
        for count, amount in enumerate(slow.growing_amounts(BUSY_SECONDS), 1):
            wanted = slow.value + amount
            queue.submit(slow.scheduler.prepare(slow.launches(amount)))
            has_run = bool(queue.run_if_idle(batch))
            expect(
                not has_run or slow.value == wanted, "run_if_idle ran before an unfinished batch; give False"
            )
            queue.finish(count)
            runs += has_run
            expect(tiny.value == runs, f"run_if_idle gave True {runs} times, but ran {tiny.value} times")


def _rehearse(queue: DrivenQueue, batch: object) -> None:
    """Submit a batch again and again, until `run_if_brief` has run it once."""
    for count in range(1, REHEARSALS + 1):
        if queue.run_if_brief(batch):
            return
        queue.submit(batch)
        queue.finish(count)
    raise NotProvidedError("it has no run_if_brief")


@check_in("order")
def run_if_brief_runs_all_launches_and_overtakes_nothing(trial: Trial) -> None:
    brief, slow = Tally(trial), Tally(trial, LARGE)
    batch = brief.scheduler.prepare(brief.launches(1) * 2)
    with brief.queue() as queue:
        _rehearse(queue, batch)
        runs = queue.submitted + 1
        expect(brief.value == 2 * runs, f"{runs} runs of a batch of 2 launches ran {brief.value} of them")
        expect(queue.wait(0, 0) == runs - 1, "the batch of run_if_brief counts among the finished ones")
        for amount in slow.growing_amounts(BUSY_SECONDS):
            wanted = slow.value + amount
            queue.submit(slow.batch(amount))
            if queue.run_if_brief(batch):
                expect(slow.value == wanted, "run_if_brief ran before an unfinished batch; give False")
            else:
                queue.submit(batch)
            queue.finish(queue.submitted)


@check_in("order")
def a_timed_batch_gives_each_launch_its_times(trial: Trial) -> None:
    tally = Tally(trial)
    if not tally.scheduler.keeps_time:
        raise NotProvidedError("it has no prepare_timed")
    launches = tally.launches(1) * 3
    times = np.zeros((len(launches), 2), np.int64)
    batch = tally.scheduler.prepare(launches, times)
    with tally.queue() as queue:
        start = time.monotonic_ns()
        queue.submit(batch)
        queue.finish(1)
        stop = time.monotonic_ns()
    expect(tally.value == 3, f"a timed batch of 3 launches ran {tally.value}")
    edges = [start - CLOCK_SLACK_NS, *times.ravel().tolist(), stop + CLOCK_SLACK_NS]
    expect(
        edges == sorted(edges),
        f"the starts and ends of its launches are {times.tolist()}; they must rise, "
        f"from {start} to {stop} on the clock of time.monotonic_ns",
    )


@check_in("lifetimes")
def a_queue_closes_only_once_nothing_runs(trial: Trial) -> None:
    tally = Tally(trial, LARGE)
    for amount in tally.growing_amounts(BUSY_SECONDS):
        before = tally.value
        with ThreadPoolExecutor(1) as thread, tally.queue() as queue:
            queue.submit(tally.scheduler.prepare(tally.launches(amount)))
            waiter = thread.submit(queue.finish, 1)  # a queue may run its work only during a wait
            deadline = time.monotonic() + WAIT_SECONDS
            while tally.value == before and time.monotonic() < deadline:
                time.sleep(1e-4)
            queue.close()
            at_close = tally.value
            waiter.result()
        time.sleep(BUSY_SECONDS / 10)
        expect(
            tally.value == at_close,
            "a launch went on writing after the queue's close had returned; "
            "close must wait for running work, since the core then frees its memory",
        )


@check_in("lifetimes")
def a_closed_queue_still_answers_a_wait(trial: Trial) -> None:
    tally = Tally(trial)
    with tally.queue() as queue:
        queue.submit(tally.scheduler.prepare(tally.launches(1)))
        queue.finish(1)
    for timeout in (0, WAIT_SECONDS):
        finished = queue.wait(1, timeout)
        expect(finished == 1, f"wait gives {finished!r} after close, though 1 batch had finished")


@check_in("failures")
def a_queue_keeps_its_fault(trial: Trial) -> None:
    trial.need_kernels()
    tally, counts = Tally(trial), trial.dev.tensor([0])
    good = tally.launches(1)
    failing = tally.captured(lambda stream: trial.dev.launch(count_or_fail, counts, 0, stream=stream))
    with tally.queue() as queue:
        for launches in (good, good * 2 + failing + good):
            queue.submit(tally.scheduler.prepare(launches))
        answers = {"wait": queue.outcome(2), "a second wait": queue.wait(2, 0)}
        if queue.run_if_idle(tally.scheduler.prepare(good)):
            raise CheckError("run_if_idle ran after a fault; give False")
    for name, answer in {**answers, "a wait after close": queue.wait(2, 0)}.items():
        expect(
            isinstance(answer, Fault) and answer[:2] == (1, 2),
            f"{name} gives {answer!r}, and not the Fault of launch 2 in batch 1",
        )


@check_in("failures")
def run_if_idle_gives_false_for_a_failure(trial: Trial) -> None:
    trial.need_kernels()
    tally, counts = Tally(trial), trial.dev.tensor([0])
    failing = tally.captured(lambda stream: trial.dev.launch(count_or_fail, counts, 0, stream=stream))
    with tally.queue() as queue:
        if not queue.run_if_idle(tally.scheduler.prepare(tally.launches(1))):
            raise NotProvidedError("it has no run_if_idle")
        batch = tally.scheduler.prepare(failing)
        expect(not queue.run_if_idle(batch), "run_if_idle gave True for a launch that failed; give False")
        queue.submit(batch)
        expect(isinstance(queue.outcome(1), Fault), "the launch gave no Fault when it was then submitted")


@kernel
def fail_unless_zero(block: Block, flag: InOut) -> None:
    if flag[0]:
        block.fail("planned failure")


@check_in("failures")
def a_batch_that_fails_in_run_if_brief_does_not_run_again(trial: Trial) -> None:
    trial.need_kernels()
    tally, flag = Tally(trial), trial.dev.tensor([0])
    failing = tally.captured(lambda stream: trial.dev.launch(fail_unless_zero, flag, stream=stream))
    batch = tally.scheduler.prepare(tally.launches(1) + failing)
    with tally.queue() as queue:
        _rehearse(queue, batch)
        trial.dev.copy(flag, np.array([1]))
        earlier = tally.value
        expect(not queue.run_if_brief(batch), "run_if_brief gave True for a batch that failed; give False")
        queue.submit(batch)
        answer = queue.outcome(queue.submitted)
        expect(
            isinstance(answer, Fault) and answer[:2] == (queue.submitted - 1, 1),
            f"wait gives {answer!r}, and not the Fault of launch 1 in the batch that was submitted last",
        )
        runs = tally.value - earlier
        expect(runs == 1, f"the launch before the one that failed has run {runs} times, and not once")
