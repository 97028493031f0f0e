"""The contract of `BindingScheduler.prepare_unbound`.

The core sends every launch through a binder if there is one, so these checks come before those of launches.
They only compare a binder's batches with `prepare`'s, and leave it to later areas whether both are right.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from opdock import ops
from opdock.conformance.checks.launch import join_tables, keep_scalars, sign_in
from opdock.conformance.rebinding import Rebindable, numbered
from opdock.conformance.tallies import DrivenQueue, queue_sum
from opdock.conformance.trials import NotProvidedError, Trial, check
from opdock.plugin import ALIGNMENT, QUEUE_DEPTH, Binder, Binding, LaunchConfig
from opdock.runtime.streams.stream import Stream
from opdock.runtime.tensors.tensor import Tensor

SIZE = ALIGNMENT // 4
"""The elements of a sum. Parts of this size are all aligned alike, which a tiling may rely on."""
THREADS = 4
BATCHES_PER_THREAD = 16


def _sum(trial: Trial) -> Rebindable:
    """Return `y += x` on two whole tensors."""
    y, x = numbered(trial, SIZE), numbered(trial, SIZE)
    return Rebindable(trial, lambda stream: queue_sum(trial, stream, y, x), y, x)


def _tables_on_rows(trial: Trial, work: Rebindable, rows: int) -> tuple[Tensor, list[list[Binding]]]:
    """Return a new tensor, and for each of its rows a table that adds other values to that row."""
    y, x = numbered(trial, rows * SIZE), numbered(trial, rows * SIZE, 5000)
    return y, [work.table(y[at : at + SIZE], x[at : at + SIZE]) for at in range(0, y.size, SIZE)]


@check
def a_binder_uses_each_submissions_memory(trial: Trial) -> None:
    first, second = numbered(trial, SIZE), numbered(trial, SIZE)

    def there_and_back(stream: Stream) -> None:
        queue_sum(trial, stream, first, second)
        queue_sum(trial, stream, second, first)

    work = Rebindable(trial, there_and_back, first, second)

    def scenario(binder: Binder, queue: DrivenQueue) -> list[Tensor]:
        tensors = [numbered(trial, SIZE, 100 * number) for number in range(3)]
        for y, x in [(0, 1), (2, 0), (1, 2), (1, 0)]:
            queue.submit(binder(work.table(tensors[y], tensors[x]), b""))
            queue.finish_all()
        return tensors

    work.expect_same_as_prepare(
        scenario, "in every launch, take each buffer's memory from bindings[buffer.memory] of that call"
    )


@check
def a_binder_adds_the_bindings_offset_to_the_buffers(trial: Trial) -> None:
    y, x = numbered(trial, 3 * SIZE), numbered(trial, 3 * SIZE)
    work = Rebindable(trial, lambda stream: queue_sum(trial, stream, y[SIZE:-SIZE], x[-SIZE:]), y, x)
    step = 1 if trial.compiles_kernels else SIZE

    def scenario(binder: Binder, queue: DrivenQueue) -> list[Tensor]:
        one, other = numbered(trial, 12 * SIZE), numbered(trial, 12 * SIZE, 1000)
        # In the last table, both bindings are the same memory.
        for parts in [(one, other), (one[step:], other[3 * step :]), (one[6 * SIZE :], one[step:])]:
            queue.submit(binder(work.table(*parts), b""))
            queue.finish_all()
        return [one, other]

    work.expect_same_as_prepare(
        scenario, "a buffer starts at its binding's offset plus its own, and both count bytes"
    )


@check
def a_binder_replaces_the_listed_scalars_and_no_others(trial: Trial) -> None:
    trial.need_kernels()
    dev, layout = trial.dev, keep_scalars.code().layout
    integers, floats = dev.tensor([0] * 3), dev.tensor([0.0] * 3)

    def keep_three_times(stream: Stream) -> None:
        for at in range(3):
            dev.launch(keep_scalars, 7, integers[at : at + 1], 7.5, floats[at : at + 1], stream=stream)

    work = Rebindable(trial, keep_three_times, integers, floats)
    whole_at, real_at = 0, 24
    work.launches = [
        launch._replace(scalar_positions=positions)
        for launch, positions in zip(work.launches, [(whole_at, real_at), (real_at,), ()], strict=True)
    ]

    def scenario(binder: Binder, queue: DrivenQueue) -> list[Tensor]:
        results = []
        for whole, real in [(1, 2.5), (-(2**63), -1e300), (2**63 - 1, 1 / 3), (0, 0.0)]:
            results += (pair := [dev.tensor([9] * 3), dev.tensor([9.0] * 3)])
            queue.submit(binder(work.table(*pair), layout.pack(whole, 0, 1, real, 0, 1)))
            queue.finish_all()
        return results

    work.expect_same_as_prepare(
        scenario,
        "for each of a launch's scalar_positions, copy the 8 bytes at that position of the call's scalars, "
        "and leave its other words as they are",
    )


@check
def a_binder_keeps_the_tiling_data(trial: Trial) -> None:
    dev, dtype = trial.dev, np.int64 if trial.compiles_kernels else np.float32
    y = dev.tensor(np.zeros(12 * SIZE, dtype))

    def use_two_tilings(stream: Stream) -> None:
        if trial.compiles_kernels:
            dev.launch(join_tables, (1, -2, 2**40), y[:5], (4, 5), stream=stream)
            dev.launch(join_tables, (6,), y[5:], tuple(range(7, y.size + 1)), stream=stream)
            return
        for shape in [(3, 4 * SIZE), (4 * SIZE, 3)]:
            ops.add(y.reshape(shape), numbered(trial, shape[1]), out=y.reshape(shape), stream=stream)

    work = Rebindable(trial, use_two_tilings, y)
    work.own_binder()
    if all(len(each.launch.arguments) == each.parameter_bytes for each in work.launches):
        raise NotProvidedError("its Add has no tiling data")

    def scenario(binder: Binder, queue: DrivenQueue) -> list[Tensor]:
        # Data that the binder has let go of is now overwritten, since objects of its size take its place.
        sizes = [len(each.launch.arguments) for each in work.launches] * 64
        litter = [(b"\xee" * size, bytearray(b"\xee") * size) for size in sizes]
        results = [dev.tensor(np.zeros(y.size, dtype)) for _ in range(2)]
        for result in results:
            queue.submit(binder(work.table(result), b""))
            queue.finish_all()
        del litter
        return results

    work.expect_same_as_prepare(
        scenario, "keep each launch's arguments from parameter_bytes on, and point its placeholders at them"
    )


@check
def a_binder_keeps_the_blocks_and_the_config(trial: Trial) -> None:
    trial.need_kernels()
    dev, config = trial.dev, LaunchConfig(block_offset=2, total_blocks=7)
    recorded, blocks = [dev.tensor([0] * 8) for _ in range(2)], min(3, dev.info.max_block_dim)
    work = Rebindable(
        trial,
        lambda stream: dev.launch(sign_in, *recorded, block_dim=blocks, config=config, stream=stream),
        *recorded,
    )

    def scenario(binder: Binder, queue: DrivenQueue) -> list[Tensor]:
        results = [dev.tensor([0] * 8) for _ in range(2)]
        queue.submit(binder(work.table(*results), b""))
        return results

    work.expect_same_as_prepare(scenario, "give each launch the block_dim and the config that it came with")


@check
def a_bound_batch_runs_again_on_any_queue(trial: Trial) -> None:
    work = _sum(trial)

    def scenario(binder: Binder, queue: DrivenQueue) -> list[Tensor]:
        y, (table,) = _tables_on_rows(trial, work, 1)
        batch = binder(table, b"")
        with work.tally.queue() as other:
            for each in (queue, queue, other):
                each.submit(batch)
                each.submit(batch)
                each.finish_all()
        return [y]

    work.expect_same_as_prepare(scenario, "a plan is bound only once, so a run must not use up its batch")


@check
def a_binder_leaves_its_earlier_batches_intact(trial: Trial) -> None:
    work = _sum(trial)

    def scenario(binder: Binder, queue: DrivenQueue) -> list[Tensor]:
        y, (first, last, *tables) = _tables_on_rows(trial, work, 8)
        oldest = binder(first, b"")
        queue.submit(work.tally.scheduler.prepare(work.tally.launches(work.tally.least_amount)))
        for table in tables:
            queue.submit(binder(table, b""))
        later = [binder(last, b"") for _ in range(QUEUE_DEPTH + 1)]
        queue.submit(oldest)
        queue.submit(later[-1])
        return [y]

    work.expect_same_as_prepare(
        scenario, "give each batch arguments of its own, since earlier ones may be queued or kept by a plan"
    )


@check
def threads_call_a_binder_at_once(trial: Trial) -> None:
    work = _sum(trial)

    def scenario(binder: Binder, queue: DrivenQueue) -> list[Tensor]:
        y, tables = _tables_on_rows(trial, work, THREADS * BATCHES_PER_THREAD)
        all_started, submitting = threading.Barrier(THREADS), threading.Lock()

        def bind_and_submit(thread: int) -> None:
            all_started.wait()
            for table in tables[thread::THREADS]:
                batch = binder(table, b"")
                with submitting:
                    queue.submit(batch)

        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(bind_and_submit, range(THREADS)))
        return [y]

    usual_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # so that threads change places inside a binder that is written in Python
    try:
        work.expect_same_as_prepare(
            scenario, "several threads may be in a binder at once, so share no scratch memory between calls"
        )
    finally:
        sys.setswitchinterval(usual_interval)


@check
def run_if_idle_takes_a_bound_batch(trial: Trial) -> None:
    work = _sum(trial)
    work.own_binder()
    if [each.launch.block_dim for each in work.launches] != [1]:
        raise NotProvidedError("its smallest Add is more than one block")

    def scenario(binder: Binder, queue: DrivenQueue) -> list[Tensor]:
        y, tables = _tables_on_rows(trial, work, 3)
        if not all(queue.run_if_idle(binder(table, b"")) for table in tables):
            raise NotProvidedError("it has no run_if_idle")
        return [y]

    work.expect_same_as_prepare(
        scenario, "run_if_idle is given a binder's batch for any tiny call, and must run it or give False"
    )
