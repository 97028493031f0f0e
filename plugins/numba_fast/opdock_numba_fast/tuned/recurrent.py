"""Run LSTM and GRU by the library's loop through time, with register tiles on packed recurrent weights."""

from collections.abc import Iterator

import opdock as od
from opdock.library import recurrent
from opdock.library.access import DIRECT
from opdock.library.dtypes import Function
from opdock.library.strides import ceil_div
from opdock.plugin import Format, Implementation
from opdock_numba_fast.tuned import tiles
from opdock_numba_fast.tuned.tiles import TILE_ROWS, cut_depth


def _packed_product(vectors: int) -> Function:
    multiply_rows = tiles.pass_function(vectors, fetches=False)
    multiply_row = tiles.row_function(vectors, fetches=False)

    def multiply(block: od.Block, product: recurrent.StepProduct, starts: od.InOut) -> None:
        (states, states_at), (r, r_at), (sums, sums_at), rows, size, sums_step, columns, step = product
        panel_width, (_, pass_depth) = vectors * block.width, cut_depth(size)
        for i in range(ceil_div(rows, TILE_ROWS) * TILE_ROWS):
            starts[i] = states_at + min(i, rows - 1) * size
        first, stop = columns.start // panel_width, ceil_div(columns.stop, panel_width)
        for panel in range(first, stop):
            # Every other step goes backwards, and so begins with the weights that are still in the cache.
            left = (first + stop - 1 - panel if step % 2 else panel) * panel_width
            width = min(panel_width, columns.stop - left)
            for k in range(0, size, pass_depth):
                panel_at, depth = r_at + left * size + k * panel_width, min(pass_depth, size - k)
                factors = tiles.Factors(states, starts, k, 1, r, panel_at, depth)
                target = sums, sums_at + left, sums_step, k == 0
                if rows == 1:
                    multiply_row(block, width, factors, target)
                else:
                    multiply_rows(block, rows, width, factors, (r, 0, 0), target)

    return multiply


def implementations(vectors: int, panels: Format) -> Iterator[Implementation]:
    """Yield both operators, for recurrent weights in panels of so many vectors."""

    def tile(call: od.OpCall) -> list[od.Tiling]:
        return recurrent.tile_recurrent(call, vectors * call.device.vector_width, TILE_ROWS)

    return recurrent.implementations(DIRECT, _packed_product(vectors), tile, formats={"r": panels})
