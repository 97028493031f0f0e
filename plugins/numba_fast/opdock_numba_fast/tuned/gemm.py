"""The packed matrix product that serves both MatMul and Conv2D.

B is packed into panels a few vectors wide, each stored row after row. A is read where it lies: a row
of it is `taps` runs of contiguous elements, which lets a convolution read its windows without im2col.

A unit of work is a chunk of A's rows and one panel. It goes through the depth in passes of the `tiles`, whose
sums wait in local memory. The last pass adds those, and stores the results straight from its registers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import opdock as od
from opdock import lang
from opdock.library.access import DIRECT
from opdock.library.dtypes import Function
from opdock.library.epilogues import BY_ATTRIBUTE, Activation, Epilogue, epilogue_function
from opdock.library.strides import ceil_div, offset_of
from opdock_numba_fast.tuned import tiles
from opdock_numba_fast.tuned.carries import carry_sums, is_carry_due, needs_carries
from opdock_numba_fast.tuned.moves import FLOATS_PER_LINE
from opdock_numba_fast.tuned.tiles import TILE_ROWS, Factors, TileShape, TileWriter
from opdock_numba_fast.tuned.unrolling import unrolled

MAX_ROWS = 40 * TILE_ROWS
"""The most rows that share one pass over a panel."""
ROWS_AHEAD = 8
"""So many rows of B are fetched ahead while it is packed."""


def pack_kernel(vectors: int) -> od.Kernel:
    """Return the kernel that packs matrices into panels, and fills any room behind those with zeros."""

    @od.kernel(flat=True)
    def pack_panels(
        block: od.Block,
        b: od.In,
        packed: od.Out,
        matrices: od.In,
        rows: od.In,
        depth: int,
        columns: int,
        column_step: int,
    ) -> None:
        panel_width = vectors * block.width
        panels = ceil_div(columns, panel_width)
        packed_rows = matrices[0] * panels * depth
        share = block.range(packed_rows)
        at = share.start
        while at < share.stop:
            panel, top = at // depth, at % depth
            left = panel % panels * panel_width
            first = offset_of(panel // panels, matrices) + left * column_step
            for k in range(top, min(depth, top + share.stop - at)):
                row = first + offset_of(k, rows)
                for j in range(0, panel_width, block.width):
                    count = columns - left - j
                    values = (
                        b.load(row + j, count)
                        if column_step == 1
                        else b.load_strided(row + j * column_step, column_step, count)
                    )
                    packed.store(at * panel_width + j, values)
                at += 1
        for i in block.range(packed.size - packed_rows * panel_width):
            packed[packed_rows * panel_width + i] = 0.0

    return pack_panels


def row_finisher(activation: Activation = BY_ATTRIBUTE) -> Function:
    """Return a kernel function that turns `length` sums from `at` on into results."""
    finish = epilogue_function(DIRECT, activation)

    def finish_row(
        block: od.Block, sums: od.In, at: int, length: int, epilogue: Epilogue, column: int, c_at: int
    ) -> None:
        whole = length - length % block.width
        for j in range(0, whole, block.width):
            finish(block, sums.load(at + j), epilogue, column + j, c_at + j, block.width)
        if whole < length:
            finish(block, sums.load(at + whole), epilogue, column + whole, c_at + whole, length - whole)

    return finish_row


def fetch_row(epilogue: Epilogue, at: int, length: int) -> None:
    """Fetch a row of the results and of the residual, before its sums are ready."""
    residual, c = epilogue[1], epilogue[2]
    for i in range(0, length, FLOATS_PER_LINE):
        c.prefetch(at + i)
        if residual.size:
            residual.prefetch(at + i)


class _Target(NamedTuple):
    """What a pass needs in order to keep its sums, or to store the results of a unit of work."""

    sums: od.InOut
    is_first: bool
    stores_results: bool
    epilogue: Epilogue
    column: int
    c_at: int
    c_row_step: int
    height: int
    width: int


def _results_writer(vectors: int, activation: Activation, shape: TileShape) -> TileWriter:
    """Return the writer that stores the tiles of a last pass as results, and those of others as sums."""
    activate, (rows, used), add_to_sums = activation.apply_short, shape, tiles.to_sums(shape).write

    def prefetch(block: od.Block, top: int, target: _Target) -> None:
        # The processor prefetches rows that lie closer by itself.
        if target.stores_results and target.c_row_step > 2 * vectors * block.width:
            for i in range(top, min(top + rows, target.height)):
                fetch_row(target.epilogue, target.c_at + i * target.c_row_step, used * block.width)

    def store_row(block: od.Block, i: int, operands: Any) -> None:
        """Store row `i` of a tile. Masked stores are slow on some processors, so only a tail gets one."""
        tile, first, target, last = operands
        (_, residual, c, parameter), width = target.epilogue, block.width
        if first + i < target.height:
            at = target.c_at + (first + i) * target.c_row_step
            for j in range(used):
                count = last if j == used - 1 else width
                value = tile[i, j] + residual.load(at + j * width, count) if residual.size else tile[i, j]
                value = activate(block, value, parameter, target.column + j * width, at + j * width, count)
                if count == width:
                    c.store(at + j * width, value)
                else:
                    c.store(at + j * width, value, count)

    store_rows = unrolled(store_row, rows)

    def write(block: od.Block, tile: lang.Registers, top: int, target: _Target) -> None:
        (sums, bias), width = (target.sums, target.epilogue[0]), block.width
        if not target.stores_results:
            add_to_sums(block, tile, top, (sums, 0, vectors * width, target.is_first))
            return
        if not target.is_first:
            for i in range(rows):
                for j in range(used):
                    tile[i, j] = sums.load(((top + i) * vectors + j) * width) + tile[i, j]
        last = target.width - (used - 1) * width
        if bias.size:
            for j in range(used):
                addend = bias.load(target.column + j * width, last if j == used - 1 else width)
                for i in range(rows):
                    tile[i, j] = tile[i, j] + addend
        store_rows(block, (tile, top, target, last))

    return TileWriter(write, prefetch)


class _PanelPlace(NamedTuple):
    """Which columns of B a unit of work takes."""

    first: int
    """Where the matrix starts."""
    left: int
    rows: int
    columns: int
    width: int
    """How many of the matrix's columns it takes, from `left` on."""


def _panel_function(vectors: int, packs: bool) -> Callable[..., Any]:
    """Return the kernel function that gives `depth` rows of a panel from `k` on, and what to fetch meanwhile.

    Packed rows are read where they lie, and the next ones are fetched. Plain rows are first packed into local
    memory, and as large a part of the batch's next matrix is fetched.
    """

    def in_place(block: od.Block, b: od.In, local: od.InOut, place: _PanelPlace, k: int, depth: int) -> Any:
        panel_width = vectors * block.width
        panel, skew = divmod(place.left, panel_width)
        at = place.first + (panel * place.rows + k) * panel_width + skew
        return b, at, (b, at + depth * panel_width, depth * panel_width)

    def packed(block: od.Block, b: od.In, local: od.InOut, place: _PanelPlace, k: int, depth: int) -> Any:
        first, left, rows, columns, width = place
        for i in range(depth):
            for j in range(vectors):
                if j * block.width < width:
                    at = first + (k + i) * columns + left + j * block.width
                    b.prefetch(at + ROWS_AHEAD * columns)
                    local.store((i * vectors + j) * block.width, b.load(at, width - j * block.width))
        start = min(first + rows * columns + left * rows + k * width, b.size - 1)
        return local, 0, (b, start, min(depth * width, b.size - 1 - start))

    return packed if packs else in_place


def _find_rows(starts: od.Out, a_rows: od.In, first: int, height: int) -> None:
    """Note where each row of a chunk starts in A. The spare rows of the last tile repeat the last row."""
    done = 0
    while done < height:
        at = offset_of(first + done, a_rows)
        alike = min(a_rows[0] - (first + done) % a_rows[0], height - done)
        for i in range(alike):
            starts[done + i] = at + i * a_rows[1]
        done += alike
    for i in range(height, ceil_div(height, TILE_ROWS) * TILE_ROWS):
        starts[i] = starts[height - 1]


def gemm_kernel(vectors: int, activation: Activation, packs: bool = False) -> od.Kernel:
    """Return the product's kernel. If it `packs`, B is plain rows, which spares a pass over memory.

    Its arguments are those of the library's `Product`. The groups of a convolution are batches, whose columns
    lie side by side in one packed matrix, so a group may begin in the middle of a panel.
    """
    multiply = tiles.pass_function(vectors, True, partial(_results_writer, vectors, activation))
    multiply_row, panel_from = tiles.row_function(vectors, not packs), _panel_function(vectors, packs)
    finish_row, is_short = row_finisher(activation), activation.is_short

    def gemm(
        block: od.Block,
        a: od.In,
        b: od.In,
        bias: od.In,
        residual: od.In,
        c: od.Out,
        batches: int,
        a_batches: od.In,
        b_batches: od.In,
        c_batch_step: int,
        bias_batch_step: int,
        rows: int,
        a_rows: od.In,
        c_row_step: int,
        taps: int,
        a_taps: od.In,
        run: int,
        columns: int,
        panels: int,
        chunk_rows: int,
        by_panel: int,
        activation: int,
    ) -> None:
        panel_width = vectors * block.width
        starts, sums = block.local(MAX_ROWS, np.int64), block.local(MAX_ROWS * panel_width, np.float32)
        local = block.local(tiles.MAX_DEPTH * panel_width if packs else 0, np.float32)
        # A long run takes several passes. Short runs that lie evenly share one.
        (passes_per_run, pass_depth), even_taps = tiles.cut_depth(run), a_taps[0]
        together = max(min(tiles.MAX_DEPTH // max(run, 1), even_taps), 1)
        passes_per_line = ceil_div(even_taps, together) * passes_per_run
        passes, chunks = taps // even_taps * passes_per_line, ceil_div(rows, chunk_rows)
        totals = block.local(sums.size if needs_carries(passes) else 0, np.float32)
        epilogue, known_chunk = (bias, residual, c, activation), -1
        for unit in block.range(batches * chunks * panels):
            batch, place = divmod(unit, chunks * panels)
            panel, chunk = divmod(place, chunks) if by_panel else (place % panels, place // panels)
            first_row, first_column = chunk * chunk_rows, batch * bias_batch_step
            edge = (first_column // panel_width + panel) * panel_width
            column = max(edge, first_column)
            height = min(chunk_rows, rows - first_row)
            width = min(edge + panel_width, first_column + columns) - column
            if width <= 0:
                continue
            if known_chunk != chunk:
                known_chunk = chunk
                _find_rows(starts, a_rows, first_row, height)
            a_first = offset_of(batch, a_batches)
            b_place = _PanelPlace(offset_of(batch, b_batches), column, taps * run, columns, width)
            c_first = batch * c_batch_step + first_row * c_row_step + column - first_column
            stores_results = is_short(activation) and rows > 1
            for step in range(passes):
                if is_carry_due(step, passes):
                    for j in range(0, width, block.width):
                        running, carried = (sums, j, panel_width), (totals, j, panel_width)
                        carry_sums(block, running, carried, height, block.splat(1.0), step, passes)
                line, along = divmod(step, passes_per_line)
                skipped, k = along // passes_per_run * together, along % passes_per_run * pass_depth
                tap, count = line * even_taps + skipped, min(together, even_taps - skipped)
                depth = min(pass_depth, run - k)
                source, b_at, ahead = panel_from(block, b, local, b_place, tap * run + k, count * depth)
                a_at = a_first + offset_of(tap, a_taps) + k
                factors = Factors(a, starts, a_at, 1, source, b_at, depth, count, a_taps[1])
                if rows == 1:
                    multiply_row(block, width, factors, (sums, 0, panel_width, step == 0))
                else:
                    is_last = stores_results and step == passes - 1
                    target = _Target(
                        sums, step == 0, is_last, epilogue, column, c_first, c_row_step, height, width
                    )
                    multiply(block, height, width, factors, ahead, target)
            for i in range(0 if stores_results else height):
                fetch_row(epilogue, c_first + (i + TILE_ROWS) * c_row_step, panel_width)
                finish_row(block, sums, i * panel_width, width, epilogue, column, c_first + i * c_row_step)

    return activation.kernel("gemm_packing" if packs else "gemm", gemm)
