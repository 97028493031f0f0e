"""A short run of the soak passes, and its checks find the faults that they are for."""

import contextlib
import gc
import signal

import pytest

import opdock as od
import soak


@pytest.fixture(autouse=True)
def _no_collection():
    """Keep interrupts out of Hypothesis's callback of the collector, and of other tests' finalisers."""
    gc.disable()
    yield
    gc.enable()


def test_a_short_soak_loses_no_failure_and_leaks_no_device_memory(dev):
    run = soak.Soak(dev)
    before = dev.memory_stats().allocated
    for _ in range(3):
        run.run_round(600)
    assert (run.counts["failures"], dev.memory_stats().allocated) == (9, before)


@pytest.mark.parametrize("interrupts", [5, pytest.param(60, marks=pytest.mark.slow)])
def test_a_short_soak_with_interrupts_does_neither(real, interrupts):
    run = soak.Soak(real)
    run.run_round(200)
    before = real.memory_stats().allocated
    for _ in range(interrupts):
        run.run_until_interrupted()
    run.run_round(100)
    assert soak.Memory.of(real).device_bytes == before


def test_the_soak_finds_a_wait_that_swallows_a_failure(monkeypatch):
    synchronize = od.Stream.synchronize

    def forgetful(stream, timeout=None):
        with contextlib.suppress(od.LaunchError):
            synchronize(stream, timeout)

    monkeypatch.setattr(od.Stream, "synchronize", forgetful)
    with od.open("cpu_ref") as dev, pytest.raises(soak.SoakError, match="failure was lost"):
        soak.Soak(dev).run_round(10)


def test_the_soak_finds_an_interrupt_that_is_swallowed():
    handler = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        with od.open("cpu_ref") as dev, pytest.raises(soak.SoakError, match="interrupt was lost"):
            soak.Soak(dev).run_until_interrupted()
    finally:
        signal.signal(signal.SIGINT, handler)


def test_the_soak_finds_a_tensor_that_stays():
    with od.open("cpu_ref") as dev:
        before = soak.Memory.of(dev)
        assert before.is_flat_since(before)
        kept = dev.empty(1)
        assert not soak.Memory.of(dev).is_flat_since(before)
        kept.free()
