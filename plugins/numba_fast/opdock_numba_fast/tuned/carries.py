"""Long float32 sums in vector lanes, whose error does not grow with their length.

Each addition to a float32 total is rounded to that total's precision, so a million small terms can leave
it a percent off. These kernels add only a short run at a time, and then carry the run's sum into the
total. Whatever that addition rounds away starts the next run. This is Kahan's summation, applied to runs.
"""

import math

import opdock as od
from opdock import lang
from opdock_numba_fast.tuned.moves import Matrix

PASSES_PER_CARRY = 16
"""How many passes a kernel adds to its sums in memory before it carries them. Most products need fewer."""


def carry(total: lang.Vector, run: lang.Vector) -> tuple[lang.Vector, lang.Vector]:
    """Add a run's sum to a total, and return the new total and the remainder that it could not hold."""
    new_total = total + run
    remainder = run - (new_total - total)
    return new_total, lang.where(abs(remainder) < math.inf, remainder, 0.0)


def needs_carries(passes: int) -> bool:
    """Return whether a sum of this many passes is carried, and so needs memory for its totals."""
    return passes > PASSES_PER_CARRY


def is_carry_due(next_pass: int, passes: int) -> bool:
    """Return whether to call `carry_sums` before this pass."""
    return next_pass >= PASSES_PER_CARRY and (next_pass % PASSES_PER_CARRY == 0 or next_pass == passes - 1)


def carry_sums(
    block: od.Block,
    sums: Matrix,
    totals: Matrix,
    count: int,
    rescale: lang.Vector,
    next_pass: int,
    passes: int,
) -> None:
    """Carry `count` vectors of sums, one from each row, into totals that are first multiplied by `rescale`.

    The first carry initialises the totals. The one before the last pass moves them back into the sums, so
    that a kernel finishes a long sum as it does a short one.
    """
    (running, running_at, running_step), (carried, carried_at, carried_step) = sums, totals
    for i in range(count):
        sum_at, total_at = running_at + i * running_step, carried_at + i * carried_step
        earlier = block.splat(0.0) if next_pass == PASSES_PER_CARRY else carried.load(total_at) * rescale
        total, remainder = carry(earlier, running.load(sum_at))
        carried.store(total_at, total)
        running.store(sum_at, total if next_pass == passes - 1 else remainder)
