"""Check loops over `block.parallel`."""

import numpy as np

from opdock.conformance.checks.language.verdicts import check_of, expect_failure
from opdock.conformance.trials import Trial, expect_equal
from opdock.kernels import Block, InOut, Out, kernel
from opdock.plugin import LanguagePart

check = check_of(LanguagePart.PARALLEL_LOOPS)


@kernel
def count_visits(block: Block, visits: InOut, shared: InOut, start: int, stop: int, step: int) -> None:
    for i in block.parallel(range(start, stop, step)):
        visits.atomic_add(i, 1)
    for i in block.parallel(block.range(shared.size, 2)):
        shared[i] += 1


@check
def parallel_loops_visit_each_index_once(trial: Trial) -> None:
    blocks = min(3, trial.dev.info.max_block_dim)
    # The longest has more iterations than a GPU's block has threads.
    for bounds in [(0, 1031, 1), (3, 40, 7), (20, 2, -3), (4, 5, 1), (5, 5, 1), (9, 2, 1)]:
        wanted = np.zeros(max(bounds) + 2, np.int32)
        visits, shared = trial.dev.tensor(wanted), trial.dev.tensor([0] * 21)
        trial.dev.launch(count_visits, visits, shared, *bounds, block_dim=blocks)
        wanted[slice(*bounds)] = blocks
        expect_equal(visits.numpy(), wanted, f"the visits of {blocks} blocks to a parallel range{bounds}")
        expect_equal(shared.numpy(), np.arange(21) % 2 == 0, "the visits to a parallel block.range(21, 2)")


def _sum_below(stop: int) -> int:
    total = 0
    for i in range(stop):
        total += i
    return total


@kernel
def pass_between_loops(block: Block, y: InOut, total: Out, divisor: int) -> None:
    size = y.size
    scratch = block.local(size, np.int32)
    for turn in range(2):
        for i in block.parallel(range(size)):
            scratch[i] = y[i] + _sum_below(i) // divisor + turn
        for i in block.parallel(range(size)):
            if i % 3 == 0:
                continue
            y[i] = scratch[size - 1 - i]
    total[0] = 0
    for i in range(size):
        total[0] += y[i]


@check
def parallel_loops_end_before_the_next_statement(trial: Trial) -> None:
    indices = np.arange(14)
    y, total = trial.dev.tensor(wanted := 100 * indices), trial.dev.tensor([-1])
    trial.dev.launch(pass_between_loops, y, total, 2)
    for turn in range(2):
        scratch = wanted + indices * (indices - 1) // 4 + turn
        wanted = np.where(indices % 3 == 0, wanted, scratch[::-1])
    expect_equal(y.numpy(), wanted, "what parallel loops hand to each other through local memory")
    expect_equal(total.numpy(), [wanted.sum()], "the sum of what a parallel loop has written")
    expect_failure(trial, "a division by zero in a parallel loop", pass_between_loops, y, total, 0)
