"""Move lanes between vectors in registers, as a transposition does."""

import opdock as od
from opdock import lang

FLOATS_PER_LINE = 16
WIDTH_BITS = 8
"""No vector has more than 2 to this power lanes. Shuffles loop up to it, so that LLVM can unroll them."""

Matrix = tuple[od.InOut, int, int]
"""A buffer, where the matrix starts, and the step between its rows."""


def even_and_odd(block: od.Block, first: lang.Vector, second: lang.Vector) -> tuple[lang.Vector, lang.Vector]:
    """Return the even lanes of two vectors, and their odd ones. LLVM makes one shuffle of each."""
    # Interleaving once for each bit of the width, and once more, would give the lanes their own order back.
    for bit in range(WIDTH_BITS):
        if 1 << bit < block.width:
            first, second = lang.interleave(first, second)
    return first, second


def transpose_registers(block: od.Block, square: lang.Registers, spare: lang.Registers) -> None:
    """Transpose a column of as many registers as a vector has lanes, with the help of a second one."""
    half = block.width // 2
    # Shuffling the two halves like cards, once for each bit of the width, swaps rows and columns.
    for bit in range(WIDTH_BITS):
        if 1 << bit < block.width:
            for i in range(half):
                spare[2 * i, 0], spare[2 * i + 1, 0] = lang.interleave(square[i, 0], square[half + i, 0])
            for i in range(block.width):
                square[i, 0] = spare[i, 0]


def transpose_tile(
    block: od.Block, source: tuple[od.In, int, int], target: Matrix, rows: int, columns: int, streams: int
) -> None:
    """Transpose at most one vector's width each way. `rows` and `columns` are the source's."""
    (x, x_at, x_step), (y, y_at, y_step) = source, target
    tile, mixed = block.registers(block.width, 1), block.registers(block.width, 1)
    is_whole = rows >= block.width and columns >= block.width
    if is_whole:
        for i in range(block.width):
            tile[i, 0] = x.load(x_at + i * x_step)
    else:
        for i in range(block.width):
            tile[i, 0] = x.load(x_at + min(i, rows - 1) * x_step, columns)
    transpose_registers(block, tile, mixed)
    if is_whole and streams:
        for i in range(block.width):
            y.stream(y_at + i * y_step, tile[i, 0])
    elif is_whole:
        for i in range(block.width):
            y.store(y_at + i * y_step, tile[i, 0])
    else:
        for i in range(block.width):
            if i < columns:
                y.store(y_at + i * y_step, tile[i, 0], rows)
