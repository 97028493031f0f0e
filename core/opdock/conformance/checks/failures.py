"""A failure is reported, stops its stream's later work, and leaves the device usable."""

import time

import numpy as np

from opdock.conformance.chains import Chain
from opdock.conformance.tallies import dawdle
from opdock.conformance.trials import NotProvidedError, Trial, check, expect, expect_equal
from opdock.kernels import Block, InOut, kernel
from opdock.ops import gather
from opdock.plugin import CheckError, CoreType, Error, LaunchConfig, TimeoutError
from opdock.runtime.streams.stream import Stream

OVERRUN_SECONDS = 0.1


@kernel
def count_or_fail(block: Block, counts: InOut, failing: int) -> None:
    if block.index == failing:
        block.fail("planned failure {}", failing)
    counts[block.index] += 1


def _failure_of(stream: Stream, what: str) -> Error:
    try:
        stream.synchronize()
    except Error as error:
        return error
    raise CheckError(
        f"{what}, but synchronize raised nothing; raise it, or return a Fault from the queue's wait"
    )


def _expect_recovery(trial: Trial, stream: Stream) -> None:
    chain = Chain(trial, size=100)
    chain.advance(stream, 4)
    chain.expect_result("work that was queued after a failure")


@check
def a_failing_block_is_reported(trial: Trial) -> None:
    trial.need_kernels()
    blocks, stream = min(5, trial.dev.info.max_block_dim), trial.dev.stream()
    for failing in {0, blocks - 1}:
        trial.dev.launch(
            count_or_fail, trial.dev.tensor([0] * blocks), failing, block_dim=blocks, stream=stream
        )
        error = _failure_of(stream, f"block {failing} of {blocks} called block.fail")
        expect(f"planned failure {failing}" in str(error), f"the kernel's message is lost: {error}")
        _expect_recovery(trial, stream)


@check
def a_failure_in_a_graph_names_its_launch_and_stops_the_rest(trial: Trial) -> None:
    trial.need_kernels()
    dev, stream = trial.dev, trial.dev.stream()
    before, failed, after = (dev.tensor([0]) for _ in range(3))
    with stream.capture() as graph:
        for counts, failing in [(before, -1), (failed, 0), (after, -1)]:
            dev.launch(count_or_fail, counts, failing, stream=stream)
    graph.run(stream)
    graph.run(stream)
    _failure_of(stream, "the second of three launches failed")
    # The core refuses to read what skipped work should have written, so this looks past it.
    for tensor in (before, after):
        tensor._lease().set_damage(())
    expect_equal(before.numpy(), [1], "the count of runs of the launch before the failure")
    expect_equal(after.numpy(), [0], "the count of runs of the launch after the failure")
    dev.launch(count_or_fail, dev.tensor([0]), -1, stream=stream)
    with stream.capture() as graph:
        dev.launch(count_or_fail, before, -1, stream=stream)
        dev.launch(count_or_fail, dev.tensor([0]), 0, stream=stream)
    graph.run(stream)
    _failure_of(stream, "the last launch of a graph failed")
    expect(
        not before._lease().damage,
        "the Fault blames a launch that succeeded; count its batch and launch from 0",
    )


@check
def a_launch_that_overruns_its_timeout_fails(trial: Trial) -> None:
    trial.need_kernels()
    blocks, stream, config = (
        min(64, trial.dev.info.max_block_dim),
        trial.dev.stream(),
        LaunchConfig(timeout=1e-3),
    )
    turns, seconds = 1, 0.0
    while seconds < OVERRUN_SECONDS:  # far beyond the timeout, and beyond a tick of any clock
        turns *= 2
        trial.dev.launch(dawdle, trial.dev.tensor([0]), turns, block_dim=blocks, stream=stream)
        stream.synchronize()
        start = time.perf_counter()
        trial.dev.launch(dawdle, trial.dev.tensor([0]), turns, block_dim=blocks, stream=stream)
        stream.synchronize()
        seconds = time.perf_counter() - start
    trial.dev.launch(dawdle, trial.dev.tensor([0]), 8 * turns, block_dim=blocks, stream=stream, config=config)
    error = _failure_of(stream, "a launch far overran a timeout of 1 ms")
    expect(
        isinstance(error, TimeoutError), f"an overrun raised {type(error).__name__}; raise config.overrun()"
    )
    _expect_recovery(trial, stream)


@kernel
def fail_by(block: Block, y: InOut, means: int) -> None:
    assert means != 0, "planned assertion"
    if means == 1:
        raise ValueError("planned exception")
    y[0] = 7 // (means - 2) + 7 % (means - 3) + 7.0 / (means - 4)


@check
def assert_raise_and_division_by_zero_fail_the_launch(trial: Trial) -> None:
    trial.need_kernels()
    stream = trial.dev.stream()
    messages = {"assert": "planned assertion", "raise": "planned exception", "// 0": "", "% 0": "", "/ 0": ""}
    for means, (name, message) in enumerate(messages.items()):
        trial.dev.launch(fail_by, trial.dev.tensor([0.0]), means, stream=stream)
        error = _failure_of(stream, f"a kernel ran into `{name}`")
        expect(message in str(error), f"the kernel's message is lost: {error}")


@check
def an_index_out_of_range_is_an_error(trial: Trial) -> None:
    dev, stream = trial.dev, trial.dev.stream()
    for index in (3, -4, 2**40):
        plan = gather.plan(dev.tensor(np.zeros((3, 2), np.float32)), dev.tensor([0, index]))
        if plan.core_type == CoreType.AI_CPU:
            raise NotProvidedError("it has no kernel for Gather")
        trial.announce(f"index {index} of 3")
        plan.run(stream=stream)
        _failure_of(stream, f"a gather got index {index} of 3")
    _expect_recovery(trial, stream)


@check
def a_stream_works_again_after_a_failure_on_the_host(trial: Trial) -> None:
    stream, earlier = trial.dev.stream(), Chain(trial)
    for _ in range(2):
        earlier.advance(stream, 4)
        stream.call(divmod, 1, 0)
        Chain(trial, size=100).advance(stream, 2)
        _failure_of(stream, "a callback raised")
        earlier.expect_result("work that was queued before a failure")
        _expect_recovery(trial, stream)
