"""Carry the sums of a kernel that works in passes, so that their error does not grow with their length.

A pass is one call of a kernel's inner loop, which adds a few hundred terms at most to sums in memory.
A run, which the library's `carry` adds to a total, is `PASSES_PER_CARRY` of them.
"""

import opdock as od
from opdock import lang
from opdock.library.sums import carry
from opdock_numba_fast.tuned.moves import Matrix

PASSES_PER_CARRY = 16
"""How many passes a kernel adds to its sums in memory before it carries them."""


def needs_carries(passes: int) -> bool:
    """Return whether a sum of this many passes is carried, and so needs memory for its totals."""
    return passes > PASSES_PER_CARRY


def is_carry_due(next_pass: int, passes: int) -> bool:
    """Return whether to call `carry_sums` before this pass."""
    return next_pass >= PASSES_PER_CARRY and (next_pass % PASSES_PER_CARRY == 0 or next_pass == passes - 1)


def carry_sums(
    block: od.Block,
    runs: Matrix,
    totals: Matrix,
    count: int,
    rescale: lang.Vector,
    next_pass: int,
    passes: int,
) -> None:
    """Carry `count` vectors of runs, one from each row, into totals that are first multiplied by `rescale`.

    The first carry initialises the totals. The one before the last pass moves them back into `runs`, so
    that a kernel finishes a long sum as it does a short one.
    """
    (run_buffer, first_run, run_step), (total_buffer, first_total, total_step) = runs, totals
    for i in range(count):
        run_at, total_at = first_run + i * run_step, first_total + i * total_step
        earlier = block.splat(0.0) if next_pass == PASSES_PER_CARRY else total_buffer.load(total_at) * rescale
        total, remainder = carry(earlier, run_buffer.load(run_at))
        total_buffer.store(total_at, total)
        run_buffer.store(run_at, total if next_pass == passes - 1 else remainder)
