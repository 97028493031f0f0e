"""Which work is offered to the caller's thread, and what becomes of its failures."""

import numpy as np
import pytest

import opdock as od
from opdock import ops
from opdock_numba_fast import queues
from support import kernels

ROUNDS = 200
"""A busy machine may stretch any one run, which then no longer counts as brief."""


class Watcher:
    """Notes what `run_if_brief` answers, and can raise as a Ctrl-C does that arrived during that call."""

    def __init__(self):
        self.answers, self.interrupts = [], False

    def around(self, run_if_brief):
        def watched(batch):
            self.answers.append(bool(run_if_brief(batch)))
            if self.interrupts:
                self.interrupts = False
                raise KeyboardInterrupt
            return self.answers[-1]

        return watched


@pytest.fixture
def watcher(monkeypatch):
    watcher, initialise = Watcher(), queues.NativeQueue.__init__

    def initialise_watched(queue, *arguments):
        initialise(queue, *arguments)
        queue.run_if_brief = watcher.around(queue.run_if_brief)

    monkeypatch.setattr(queues.NativeQueue, "__init__", initialise_watched)
    return watcher


@pytest.fixture
def fast(watcher):
    with od.open("numba_fast", fallback="error") as device:
        yield device


def test_a_brief_operator_comes_to_run_within_its_call(fast, watcher):
    out = fast.empty(20_000)
    plan, seen = ops.neg.plan(fast.ones(20_000), out=out), np.from_dlpack(out)
    for _ in range(ROUNDS):
        fast.synchronize()
        seen[...] = 0
        plan.run()
        if watcher.answers[-1:] == [True]:
            assert (seen == -1).all()
            return
    pytest.fail("every run went to the queue's thread")


def test_what_might_wait_or_never_end_is_not_offered(fast, watcher):
    x, y = fast.ones(20_000), fast.empty(20_000)
    in_batch_mode = ops.neg.plan(x, config=od.LaunchConfig(schedule_mode="batch"))
    for _ in range(3):
        in_batch_mode.run()
        fast.launch(kernels.scale, x, y, 2.0, block_dim=2)
        fast.synchronize()
    assert not watcher.answers


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_failure_within_the_call_reaches_no_other_work(fast, watcher, is_interrupted):
    indices = fast.tensor([1] * 64)
    plan = ops.gather.plan(fast.ones((64, 512)), indices)
    for _ in range(ROUNDS):
        plan.run()
        fast.synchronize()
    np.from_dlpack(indices)[...] = 999
    watcher.interrupts = is_interrupted
    with pytest.raises(KeyboardInterrupt if is_interrupted else od.LaunchError):
        plan.run().numpy()
    assert ops.neg(fast.ones(10**5)).numpy().max() == -1
