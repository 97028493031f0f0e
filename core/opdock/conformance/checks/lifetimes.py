"""Queued work outlives what its user has let go of."""

import gc

import numpy as np

from opdock.conformance.chains import Chain
from opdock.conformance.trials import Trial, check


def _churn(trial: Trial, size: int) -> None:
    """Take whatever memory is free, and spoil it."""
    gc.collect()
    trial.dev.set_memory_limit(None)
    for tensor in [trial.dev.empty(size) for _ in range(4)]:
        trial.dev.copy(tensor, np.full(size, np.nan, np.float32))


@check
def tensors_may_be_freed_under_queued_work(trial: Trial) -> None:
    chain, stream = Chain(trial), trial.dev.stream()
    for _ in range(4):
        chain.advance(stream, 4)
        chain.move_on(stream)
        _churn(trial, chain.size)
    chain.expect_result("a chain whose earlier tensors were freed as it ran")


@check
def a_graph_outlives_its_plans_and_its_stream(trial: Trial) -> None:
    chain, stream = Chain(trial), trial.dev.stream()
    with stream.capture() as graph:
        chain.queue(stream, 4)
    del stream
    chain.forget_plans()
    trial.dev.clear_plan_cache()
    _churn(trial, chain.size)
    graph.run()
    chain.count(4)
    chain.expect_result("a replay after the plan cache was cleared")


@check
def kernels_load_again_after_they_were_let_go(trial: Trial) -> None:
    chain = Chain(trial)
    for _ in range(3):
        chain.advance(trial.dev.default_stream, 2)
        chain.forget_plans()
        trial.dev.clear_plan_cache()
        chain.expect_result("the result of a kernel that was loaded again")


@check
def streams_come_and_go(trial: Trial) -> None:
    chain = Chain(trial, size=8)
    for _ in range(40):
        chain.add_ones(trial.dev.stream(), 1)
        chain.expect_result("the result of a short-lived stream")


@check
def closing_waits_and_spares_other_devices(trial: Trial) -> None:
    kept = Chain(trial)
    kept.advance(trial.dev.default_stream, 12)
    with trial.open() as other:
        Chain(trial, other).advance(other.stream(), 12)
    kept.advance(trial.dev.default_stream, 2)
    kept.expect_result("a chain that ran while another device closed")
