"""Check `atomic_max`, `atomic_min`, `atomic_exchange` and `atomic_cas`."""

import itertools
import math
import time
from typing import Any

import numpy as np

from opdock.conformance.checks.language.verdicts import are_identical, check_of
from opdock.conformance.trials import Trial, expect, expect_equal
from opdock.kernels import Block, In, InOut, Out, kernel
from opdock.operators.definition import Array
from opdock.plugin import LanguagePart

check = check_of(LanguagePart.MORE_ATOMICS)
ATOMICS = "atomic_max", "atomic_min", "atomic_exchange", "atomic_cas"
SWAPPED_IN = 42
LONG_LAUNCH_SECONDS = 0.01


def _dtypes(trial: Trial) -> list[np.dtype[Any]]:
    always = [np.dtype(np.int32), np.dtype(np.float32)]
    return always + [dtype for dtype in trial.dtypes if dtype.itemsize >= 4 and dtype not in always]


def _edge_values(dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "f":
        return np.array([0.0, -0.0, 1.5, -1.5, -2.5, math.inf, -math.inf, math.nan], dtype)
    limits = np.iinfo(dtype)
    # The top bit tells signed from unsigned, and the two largest differ by less than a float can tell.
    with_top_bit = -3 if limits.min else limits.max // 2 + 1
    return np.array([0, 5, with_top_bit, limits.min, limits.max - 1, limits.max], dtype)


@kernel
def apply_atomics(block: Block, cells: InOut, operands: In, olds: Out) -> None:
    n = operands.size
    for i in range(n):
        olds[i] = cells.atomic_max(i, operands[i])
        olds[n + i] = cells.atomic_min(n + i, operands[i])
        olds[2 * n + i] = cells.atomic_exchange(2 * n + i, operands[i])
        olds[3 * n + i] = cells.atomic_cas(3 * n + i, operands[i], SWAPPED_IN)


def _expect_atomics(trial: Trial, old: Array, operands: Array) -> None:
    dev, new = trial.dev, operands.astype(old.dtype)
    cells, olds = dev.tensor(np.array([old] * 4)), dev.tensor(np.ones((4, len(old)), old.dtype))
    dev.launch(apply_atomics, cells, dev.tensor(operands), olds)
    is_negative = np.signbit(old)  # of two equal values, only zeros can differ, and -0.0 is the lower
    wanted = [
        np.where(old == new, np.where(is_negative, new, old), np.maximum(old, new)),
        np.where(old == new, np.where(is_negative, old, new), np.minimum(old, new)),
        new,
        np.where(are_identical(old, new), SWAPPED_IN, old),
    ]
    for name, left, returned, right in zip(ATOMICS, cells.numpy(), olds.numpy(), wanted, strict=True):
        i = np.argmin(agrees := are_identical(left, right) & are_identical(returned, old))
        expect(
            agrees.all(),
            f"{name} with {operands[i]}, on a {old.dtype} of {old[i]}, "
            f"leaves {left[i]} and returns {returned[i]}; it must leave {right[i]} and return {old[i]}",
        )


@check
def more_atomics_update_and_return_the_old_value(trial: Trial) -> None:
    for dtype in _dtypes(trial):
        old, operands = np.array([*itertools.product(_edge_values(dtype), repeat=2)]).T.copy()
        _expect_atomics(trial, old, operands)


@check
def more_atomics_convert_their_operands_first(trial: Trial) -> None:
    _expect_atomics(trial, np.array([0.1, 0.1, 1], np.float32), np.array([0.1, 0.2, 1e300]))
    _expect_atomics(trial, np.array([5, 5, 5], np.int32), np.array([2**32 + 5, 2**32 + 1, 2**31]))


@kernel
def contend(block: Block, cells: InOut, changes: Out, turns: int) -> None:
    """Change four cells that all blocks share, and add up the changes that the old values imply."""
    highest = lowest = seen = raised = lowered = exchanged = swapped = 0
    for turn in range(turns):
        old = int(cells.atomic_max(0, highest + 1))
        raised += max(highest + 1 - old, 0)
        highest = max(highest + 1, old)
        old = int(cells.atomic_min(1, lowest - 1))
        lowered += min(lowest - 1 - old, 0)
        lowest = min(lowest - 1, old)
        ticket = turn * block.count + block.index + 1
        exchanged += ticket - int(cells.atomic_exchange(2, ticket))
        old = int(cells.atomic_cas(3, seen, seen + 1))
        swapped += old == seen
        seen = old + (old == seen)
    start = 4 * block.index
    changes[start], changes[start + 1] = raised, lowered
    changes[start + 2], changes[start + 3] = exchanged, swapped


@check
def more_atomics_are_not_split_by_other_blocks(trial: Trial) -> None:
    dev, blocks = trial.dev, min(8, trial.dev.info.max_block_dim)
    for dtype in [each for each in _dtypes(trial) if each.kind != "u"]:  # the minimum goes below 0
        # A fast device's blocks overlap only in a long launch, which would take an interpreter minutes.
        for turns in (1, 32, 1024, 32768):
            cells, changes = dev.tensor([0] * 4, dtype), dev.tensor(np.zeros((blocks, 4), np.int64))
            start = time.perf_counter()
            dev.launch(contend, cells, changes, turns, block_dim=blocks)
            totals, seconds = changes.numpy().sum(axis=0), time.perf_counter() - start
            for name, total, cell in zip(ATOMICS, totals, cells.numpy(), strict=True):
                what = f"the sum of the changes that {blocks} blocks made to one {dtype} by {name}"
                expect_equal(total, cell, what)
                expect(abs(total) >= turns, f"{what} is only {total}, after {turns} turns")
            if turns > 1 and seconds > LONG_LAUNCH_SECONDS:  # the first launch also compiles
                break
