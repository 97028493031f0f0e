"""A process that is at its limit of threads may get one again at any moment."""

import _thread

import opdock as od
from support import kernels
from support.interrupts import close_in_time


def test_close_returns_if_only_its_first_thread_cannot_start(monkeypatch):
    def fail_once(*arguments):
        monkeypatch.undo()
        raise RuntimeError("can't start new thread")

    dev = od.open("numba_fast")
    dev.launch(kernels.fill, dev.tensor([0]), 1)
    dev.synchronize()
    monkeypatch.setattr(_thread, "start_new_thread", fail_once)
    close_in_time(dev, seconds=10)
