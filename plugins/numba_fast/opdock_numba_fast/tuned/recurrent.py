"""Run LSTM and GRU by the library's loop through time, with register tiles on packed recurrent weights."""

from collections.abc import Iterator

import opdock as od
from opdock.library import recurrent
from opdock.library.access import DIRECT
from opdock.library.dtypes import Function
from opdock.library.strides import ceil_div
from opdock.plugin import Format, Implementation
from opdock_numba_fast.tuned import tiles
from opdock_numba_fast.tuned.gemm import cut_depth
from opdock_numba_fast.tuned.tiles import TILE_ROWS


def _packed_product(vectors: int) -> Function:
    multiply_rows = tiles.pass_function(vectors, fetches=False)
    multiply_row = tiles.row_function(vectors, fetches=False)

    def multiply(block: od.Block, product: recurrent.StepProduct, starts: od.InOut) -> None:
        panel_width, size, (_, pass_depth) = vectors * block.width, product.size, cut_depth(product.size)
        for i in range(ceil_div(product.rows, TILE_ROWS) * TILE_ROWS):
            starts[i] = product.states_at + min(i, product.rows - 1) * size
        first, stop = product.columns.start // panel_width, ceil_div(product.columns.stop, panel_width)
        for turn in range(first, stop):
            # Every other step goes backwards, and so begins with the weights that are still in the cache.
            left = (first + stop - 1 - turn if product.step % 2 else turn) * panel_width
            width, sums_at = min(panel_width, product.columns.stop - left), product.sums_at + left
            for k in range(0, size, pass_depth):
                r_at = product.r_at + left * size + k * panel_width
                factors = tiles.Factors(
                    product.states, starts, k, 1, product.r, r_at, min(pass_depth, size - k)
                )
                target = product.sums, sums_at, product.sums_step, k == 0
                if product.rows == 1:
                    multiply_row(block, width, factors, target)
                else:
                    multiply_rows(block, product.rows, width, factors, (product.r, 0, 0), target)

    return multiply


def implementations(vectors: int, panels: Format) -> Iterator[Implementation]:
    """Yield both operators, for recurrent weights in panels of so many vectors."""

    def tile(call: od.OpCall) -> list[od.Tiling]:
        return recurrent.tile_recurrent(call, vectors * call.device.vector_width, TILE_ROWS)

    return recurrent.implementations(DIRECT, _packed_product(vectors), tile, formats={"r": panels})
