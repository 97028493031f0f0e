import contextlib
import dataclasses
import gc
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import opdock as od
import support
from support import backends, kernels


def fail(dev, target, stream=None):
    dev.launch(kernels.positive_copy, dev.tensor([-1] * target.size), target, stream=stream)


def test_a_failure_names_its_kernel_line_block_and_launch_site(dev):
    x, y = dev.tensor([1, 1, -1, 1]), dev.tensor([0] * 4)
    site = support.next_line()
    dev.launch(kernels.positive_copy, x, y, block_dim=4)
    dev.launch(kernels.fill, y, 0)
    with pytest.raises(od.LaunchError) as failure:
        dev.synchronize()
    line = support.line_with(kernels.positive_copy._function, "assert")
    # The interpreter quotes the source too.
    assert re.sub(r"\n {6}.*", "", str(failure.value)) == (
        f"kernel positive_copy failed: AssertionError: not positive\n"
        f"  in block 2, at {line}\n  launched at {site}"
    )


def test_later_work_is_skipped_until_a_wait_reports_the_failure(dev):
    before, failed, skipped, untouched = (dev.tensor([0]) for _ in range(4))
    dev.launch(kernels.fill, before, 1)
    fail(dev, failed)
    dev.launch(kernels.fold_in, failed, skipped, 0)
    od.ops.relu(skipped, out=skipped)
    assert (before.numpy(), untouched.numpy()) == ([1], [0])
    with pytest.raises(od.LaunchError, match="not positive"):
        dev.default_stream.synchronize()
    dev.synchronize()
    for damaged in (failed, skipped):
        with pytest.raises(od.LaunchError, match="holds no result"):
            damaged.numpy()
        with pytest.raises(od.LaunchError, match="holds no result"):
            dev.launch(kernels.fold_in, damaged, untouched, 0)
    dev.launch(kernels.fill, failed, 2)
    dev.copy(skipped, [3])
    assert (failed.numpy(), skipped.numpy(), untouched.numpy()) == ([2], [3], [0])


def test_only_the_bytes_that_are_written_again_recover(dev):
    tensor = dev.tensor([5, 5, 5, 5])
    fail(dev, tensor[1:])
    with pytest.raises(od.LaunchError):
        tensor.numpy()
    dev.launch(kernels.fill, tensor[2:3], 7)
    assert (tensor[0].numpy(), tensor[2].numpy()) == (5, 7)
    for position in (1, 3):
        with pytest.raises(od.LaunchError):
            tensor[position].numpy()


def test_a_failure_reaches_what_waits_for_it_and_nothing_else(dev):
    failed, dependent, independent = (dev.tensor([0]) for _ in range(3))
    first, second, third = dev.stream(), dev.stream(), dev.stream()
    third.wait(first.record())
    fail(dev, failed, first)
    event = first.record()
    second.wait(event)
    dev.launch(kernels.fill, dependent, 1, stream=second)
    dev.launch(kernels.fill, independent, 1, stream=third)
    for wait in (second.synchronize, event.synchronize, dependent.numpy):
        with pytest.raises(od.LaunchError, match="not positive"):
            wait()
    assert independent.numpy() == [1]
    second.wait(first.record())
    dev.launch(kernels.fill, dependent, 2, stream=second)
    assert dependent.numpy() == [2]


def test_close_reports_the_failure_of_a_stream_that_was_dropped(dev):
    fail(dev, dev.tensor([0]), dev.stream())
    dev.stream()
    with pytest.raises(od.LaunchError, match="not positive"):
        dev.close()
    dev.close()


def test_a_failure_holds_no_memory(dev):
    x = dev.tensor([0] * 100_000)
    with pytest.raises(od.LaunchError):
        od.ops.gather(x, dev.tensor([10**7])).numpy()
    del x
    gc.collect()
    assert dev.memory_stats().allocated == 0


def test_a_graph_never_resumes_after_a_failure_that_another_thread_reports(dev, switch_threads_every):
    switch_threads_every(1e-5)
    stream, y, z = dev.stream(), dev.tensor([1]), dev.tensor([1])
    with stream.capture() as graph:
        fail(dev, y, stream)
        for _ in range(50):
            stream.call(int)
            dev.launch(kernels.fill, z, 1, stream=stream)

    def run():
        for _ in range(200):
            graph.run(stream)
            with pytest.raises(od.LaunchError):
                z.numpy()

    with ThreadPoolExecutor(1) as thread:
        runs = thread.submit(run)
        while not runs.done():
            with contextlib.suppress(od.LaunchError):
                stream.synchronize()
        runs.result()


@pytest.mark.parametrize("method", ["wait", "submit"])
def test_a_queue_that_raises_fails_the_work_and_hangs_nothing(monkeypatch, method):
    sound, is_lost = getattr(backends.LazyQueue, method), False

    def fragile(*arguments):
        if is_lost:
            raise OSError("device lost")
        return sound(*arguments)

    monkeypatch.setattr(backends.LazyQueue, method, fragile)
    with od.open("opaque", fallback="allow") as dev:
        early, late = dev.tensor([0]), dev.tensor([0])
        dev.launch(kernels.fill, early, 1)
        is_lost = True
        dev.launch(kernels.fill, late, 1)
        with pytest.raises(od.LaunchError, match="OSError: device lost"):
            od.ops.relu(late).numpy()
        is_lost = False
        dev.launch(kernels.fill, late, 2)
        assert late.numpy() == [2]
        assert method == "wait" or early.numpy() == [1]


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    pass


class UnprintableError(Exception):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize("error", [FrozenError(), UnprintableError(), SystemExit(1)], ids=repr)
def test_any_exception_of_a_callback_is_reported_with_its_line(dev, error):
    def throw():
        raise error

    dev.default_stream.call(throw)
    with pytest.raises(od.LaunchError, match=f"(?s){type(error).__name__}.*raise error"):
        dev.synchronize(timeout=30)


def test_a_failure_travels_through_a_notify(dev):
    notify, waiter, source, copied = od.Notify(), dev.stream(), dev.tensor([0]), dev.tensor([0])
    waiter.wait(notify)
    waiter.copy(copied, source)
    dev.default_stream.call(int, "not a number")
    dev.default_stream.signal(notify)
    for wait in (dev.synchronize, copied.numpy):
        with pytest.raises(od.LaunchError, match="not a number"):
            wait()


def test_every_thread_that_waits_for_failed_work_sees_the_failure(dev):
    stream, release = dev.stream(), threading.Event()
    stream.call(lambda: release.wait(30) / 0)
    with ThreadPoolExecutor(4) as threads:
        waits = [threads.submit(waiter.synchronize) for waiter in (stream, stream, dev, dev)]
        time.sleep(0.3)
        release.set()
    assert [type(wait.exception()) for wait in waits] == [od.LaunchError] * 4


def test_streams_that_fail_together_both_mark_their_skipped_parts_of_one_tensor(switch_threads_every):
    def fail_together(barrier):
        barrier.wait(20)
        raise ValueError

    switch_threads_every(1e-6)
    with od.open("numba_fast") as dev:
        streams, rows, barrier = [dev.stream(), dev.stream()], list(dev.zeros((400, 1))), threading.Barrier(3)
        for first, stream in enumerate(streams):
            stream.call(fail_together, barrier)
            for row in rows[first::2]:
                stream.memset(row, 1)
        barrier.wait(20)
        for stream in streams:
            with pytest.raises(od.LaunchError):
                stream.synchronize()
        for row in rows:
            with pytest.raises(od.LaunchError, match="holds no result"):
                row.numpy()
