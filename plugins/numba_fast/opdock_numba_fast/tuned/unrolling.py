"""Spell out a loop in a kernel. LLVM does that only for short ones, and else keeps their tile in memory."""

from typing import Any

import opdock as od
from opdock.library.dtypes import Function


def unrolled(body: Function, stop: int, start: int = 0) -> Function:
    """Return a kernel function `(block, operands)` that calls `body(block, i, operands)` for each `i`."""
    if stop - start == 1:
        return lambda block, operands: body(block, start, operands)
    middle = (start + stop) // 2
    first_half, second_half = unrolled(body, middle, start), unrolled(body, stop, middle)

    def both_halves(block: od.Block, operands: Any) -> None:
        first_half(block, operands)
        second_half(block, operands)

    return both_halves
