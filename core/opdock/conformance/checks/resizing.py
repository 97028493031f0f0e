"""The contract of `ResizingScheduler`, by which a model reaches a new size quickly."""

import struct

import numpy as np

from opdock.conformance.checks.launch import join_tables, sign_in
from opdock.conformance.rebinding import Rebindable, numbered
from opdock.conformance.tallies import queue_sum
from opdock.conformance.trials import NotProvidedError, Trial, check, expect_equal
from opdock.plugin import Binder
from opdock.runtime.launching.arguments import pack
from opdock.runtime.tensors.tensor import Tensor


def _resizable_binder(work: Rebindable) -> Binder:
    (launch,) = work.launches
    if (binder := work.tally.scheduler.resizable_binder(launch)) is None:
        raise NotProvidedError("it has no prepare_resizable")
    return binder


@check
def a_joined_batch_runs_each_part_in_order(trial: Trial) -> None:
    first, second = numbered(trial, 16), numbered(trial, 16, 100)
    work = Rebindable(trial, lambda stream: queue_sum(trial, stream, first, second), first, second)
    scheduler, wanted = work.tally.scheduler, [first.numpy(), second.numpy()]
    if not scheduler.resizes:
        raise NotProvidedError("it has no join")
    binder, tensors, parts = scheduler.binder(work.launches * 2), (first, second), []
    for y, x in [(0, 1), (1, 0), (1, 0)]:
        parts.append(binder(work.table(tensors[y], tensors[x]), b""))
        wanted[y] = wanted[y] + 2 * wanted[x]
    with work.tally.queue() as queue:
        batch = scheduler.join([parts[0], scheduler.join(parts[1:])])
        parts.clear()
        queue.submit(batch)
        queue.finish_all()
    for tensor, values in zip(tensors, wanted, strict=True):
        expect_equal(
            tensor.numpy(), values, "a sum, after a joined batch that must run all its parts in order,"
        )


@check
def a_resized_launch_takes_new_counts_and_tiling_data(trial: Trial) -> None:
    trial.need_kernels()
    dev = trial.dev
    recorded = dev.tensor([0] * 3)
    work = Rebindable(
        trial, lambda stream: dev.launch(join_tables, (1, 2), recorded, (3, 4), stream=stream), recorded
    )
    binder, results = _resizable_binder(work), []
    with work.tally.queue() as queue:
        for count, first in [(4, 10), (1, 20)]:
            y, tables = dev.tensor([0] * 4), ((first, first + 1), (first + 2, first + 3))
            arguments = pack(join_tables.code(), (tables[0], y[:count], tables[1]), Tensor).data
            queue.submit(binder(work.table(y), arguments + struct.pack("<q", 1)))
            results.append((y, [*range(first, first + count), *[0] * (4 - count)]))
        queue.finish_all()
    for y, wanted in results:
        expect_equal(y.numpy(), wanted, "a tensor that each call's own counts and tiling data must decide")


@check
def a_resized_launch_takes_a_new_number_of_blocks(trial: Trial) -> None:
    trial.need_kernels()
    dev, most = trial.dev, min(5, trial.dev.info.max_block_dim)
    visits, counts = dev.tensor([0] * most), dev.tensor([0] * most)
    work = Rebindable(
        trial, lambda stream: dev.launch(sign_in, visits, counts, stream=stream), visits, counts
    )
    binder, arguments = _resizable_binder(work), work.launches[0].launch.arguments
    with work.tally.queue() as queue:
        queue.submit(binder(work.table(visits, counts), arguments + struct.pack("<q", most)))
        queue.finish_all()
    got = np.concatenate([visits.numpy(), counts.numpy()])
    expect_equal(
        got, [1] * most + [most] * most, "the blocks and their count, which the last word must give,"
    )
