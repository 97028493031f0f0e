"""Multiply bytes by the processor's dot products, for both MatMulInt8 and Conv2DInt8.

A dot product takes unsigned bytes of A and signed ones of B, four to a lane. So B is packed into panels a few
vectors wide, in which a lane is a column and holds a quad of four rows. A is read where it lies, as
in `gemm`, and each of its quads is repeated in all lanes. No sum then runs across lanes.

Integer sums lose nothing, so a tile stays in registers over the whole depth. The zero points are taken off
afterwards, by the sums of B's columns and of A's rows.

A panel is a row with its columns' sums, its rows of quads, and then a flag for each of those rows. The flag
says that the row has a large pair. Without VNNI all other rows take `dot_small`, which is half again as fast.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import opdock as od
from opdock import lang
from opdock.library.access import DIRECT
from opdock.library.launches import named
from opdock.library.quantised.epilogue import Epilogue, Output, Strip, finish_function, zero_points_function
from opdock.library.strides import ceil_div, offset_of
from opdock_numba_fast.tuned.moves import FLOATS_PER_LINE
from opdock_numba_fast.tuned.tiles import TILE_ROWS, row_origins

QUAD = 4
MAX_ROWS = 96
"""The most rows that share one pass over a panel."""
STRIP_ROWS = 24
"""So many rows of sums are turned into results at a time, while they are in the first-level cache."""
SMALL_PAIR = 128
"""`dot_small` is exact for any bytes of A, if no pair of neighbouring weights has a sum beyond this size."""
ONES = 0x01010101
CACHE_LINE = 64

_zero_points = zero_points_function(DIRECT)


class Columns(NamedTuple):
    """One vector's columns of a matrix that is not packed yet."""

    first: int
    rows: od.In
    """The walk over the first element of each row."""
    step: int
    column_count: int
    shift: int
    """This is taken off each byte, to make it signed."""


class TileRows(NamedTuple):
    """Where a tile's rows of A lie. Each is so many `taps`, which are runs of so many `quads`."""

    a: od.In
    first: int
    origins: tuple[int, ...]
    taps: int
    tap_walk: od.In
    quads: int


def panel_bytes(taps: int, run: int, panel_width: int) -> int:
    """Return the size of a panel. Zeros fill up the last quad of each run, and the last row of flags."""
    quads, row_bytes = taps * ceil_div(run, QUAD), QUAD * panel_width
    return (1 + quads + ceil_div(quads, row_bytes)) * row_bytes


def _quad_of(
    block: od.Block, b: od.In, columns: Columns, k: int, stop: int
) -> tuple[lang.IntVector, lang.IntVector]:
    """Return rows `k` to `k + 3` of some columns as quads, and the largest size of the sum of a pair."""
    quad, peak, before = block.splat_int(0), block.splat_int(0), block.splat_int(0)
    count, shift = columns.column_count, columns.shift
    for i in range(min(QUAD, stop - k)):
        at = columns.first + offset_of(k + i, columns.rows)
        if columns.step == 1:
            weights = b.load_int(at, count, shift) - shift
        else:
            weights = b.gather_int(at, block.lane_numbers() * columns.step, count, shift) - shift
        quad |= (weights & 0xFF) << 8 * i
        peak, before = lang.maximum(peak, abs(before + weights) * (i % 2)), weights
    return quad, peak


def pack_kernel(vectors: int) -> od.Kernel:
    """Return the kernel that packs matrices of bytes into panels. Less `shift`, each is signed."""

    @od.kernel(flat=True)
    def pack_quads(
        block: od.Block,
        b: od.In,
        packed: od.Out,
        matrices: od.In,
        rows: od.In,
        taps: int,
        run: int,
        columns: int,
        column_step: int,
        shift: int,
    ) -> None:
        panel_width = vectors * block.width
        panels, size = ceil_div(columns, panel_width), panel_bytes(taps, run, panel_width)
        row_bytes = QUAD * panel_width
        for panel in block.range(packed.size // size):
            flags_at = panel * size + (1 + taps * ceil_div(run, QUAD)) * row_bytes
            for at in range(flags_at, (panel + 1) * size):
                packed[at] = 0
            for j in range(0, panel_width, block.width):
                left, sums, row = panel % panels * panel_width + j, block.splat_int(0), 0
                first = offset_of(panel // panels, matrices) + left * column_step
                place = Columns(first, rows, column_step, columns - left, shift)
                for tap in range(taps):
                    for k in range(tap * run, (tap + 1) * run, QUAD):
                        quad, peak = _quad_of(block, b, place, k, (tap + 1) * run)
                        packed.store_quads(panel * size + (1 + row) * row_bytes + QUAD * j, quad)
                        if lang.max_lanes(peak) > SMALL_PAIR:
                            packed[flags_at + row] = 1
                        sums, row = lang.dot_u8(sums, block.splat_int(ONES), quad), row + 1
                packed.store_quads(panel * size + QUAD * j, sums)

    return pack_quads


def _step_function(rows: int, vectors: int, dot: Callable[..., lang.IntVector]) -> Callable[..., None]:
    def add_quads(
        block: od.Block, tile: lang.Registers, left: TileRows, a_at: int, b: od.In, b_at: int
    ) -> None:
        """Add to a tile the products of one quad in each of its rows of A, and of one row of the panel."""
        for i in range(rows):
            quad = left.a.splat_quad(left.origins[i] + a_at)
            for j in range(vectors):
                tile[i, j] = dot(tile[i, j], quad, b.load_quads(b_at + j * QUAD * block.width))

    return add_quads


def _tile_function(rows: int, vectors: int, has_byte_dot: bool) -> Callable[..., None]:
    add_any, add_small = (_step_function(rows, vectors, dot) for dot in (lang.dot_u8, lang.dot_small))

    def multiply_tile(
        block: od.Block, left: TileRows, b: od.In, b_at: int, ahead: int, sums: od.Out, sums_at: int
    ) -> None:
        """Store the sums of a tile. Meanwhile it fetches B from `ahead` on, a line for each quad."""
        tile, taps, quads = block.registers(rows, vectors, np.int32), left.taps, left.quads
        row_bytes = vectors * QUAD * block.width
        flags_at = b_at + taps * quads * row_bytes
        for tap in range(taps):
            a_at = left.first + offset_of(tap, left.tap_walk)
            for k in range(quads):
                b.prefetch(ahead + k * CACHE_LINE)
                # Every tile of a panel branches alike, so the processor soon foresees this.
                if has_byte_dot or b[flags_at + k]:
                    add_any(block, tile, left, a_at + QUAD * k, b, b_at + k * row_bytes)
                else:
                    add_small(block, tile, left, a_at + QUAD * k, b, b_at + k * row_bytes)
            b_at, flags_at, ahead = b_at + quads * row_bytes, flags_at + quads, ahead + quads * CACHE_LINE
        for i in range(rows):
            for j in range(vectors):
                sums.store(sums_at + (i * vectors + j) * block.width, tile[i, j])

    return multiply_tile


def _row_sum(block: od.Block, a: od.In, at: int, taps: int, a_taps: od.In, run: int) -> int:
    sums, whole = block.splat_int(0), run - run % (QUAD * block.width)
    for tap in range(taps):
        first = at + offset_of(tap, a_taps)
        for k in range(0, whole, QUAD * block.width):
            sums = lang.dot_small(sums, a.load_quads(first + k), block.splat_int(ONES))
        if whole < run:
            sums = lang.dot_small(sums, a.load_quads(first + whole, run - whole), block.splat_int(ONES))
    return lang.sum_lanes(sums)


def gemm_kernel(tile_rows: int, vectors: int, output: Output, has_byte_dot: bool) -> od.Kernel:
    """Return the kernel for tiles of so many rows and vectors, on a processor with VNNI or not."""
    multiply, finish = _tile_function(tile_rows, vectors, has_byte_dot), finish_function(DIRECT, output)
    per_line = CACHE_LINE if output is Output.BYTES else FLOATS_PER_LINE

    def gemm(
        block: od.Block,
        a: od.In,
        b: od.In,
        a_zero: od.In,
        b_zero: od.In,
        scale: od.In,
        int_bias: od.In,
        float_bias: od.In,
        residual: od.In,
        c: od.Out,
        settings: od.In,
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
        a_shift: int,
        b_shift: int,
        chunk_rows: int,
        by_panel: int,
    ) -> None:
        """`a_shift` has been added to the bytes of A, and `b_shift` taken off those of B."""
        epilogue = Epilogue(scale, int_bias, float_bias, residual, c, settings)
        panel_width, quads = vectors * block.width, ceil_div(run, QUAD)
        starts, row_sums = block.local(MAX_ROWS + TILE_ROWS, np.int64), block.local(MAX_ROWS, np.int32)
        sums = block.local(STRIP_ROWS * panel_width, np.int32)
        chunks, panels = ceil_div(rows, chunk_rows), ceil_div(columns, panel_width)
        row_bytes, size = QUAD * panel_width, panel_bytes(taps, run, panel_width)
        row_zero, has_b_zero = (a_zero[0] if a_zero.size else 0) + a_shift, b_zero.size or b_shift
        known_chunk = -1
        for unit in block.range(batches * chunks * panels):
            batch, place = unit // (chunks * panels), unit % (chunks * panels)
            chunk, panel = (
                (place % chunks, place // chunks) if by_panel else (place // panels, place % panels)
            )
            first_row, left = chunk * chunk_rows, panel * panel_width
            height, a_first = min(chunk_rows, rows - first_row), offset_of(batch, a_batches)
            if known_chunk != batch * chunks + chunk:
                known_chunk = batch * chunks + chunk
                for i in range(height + TILE_ROWS):  # the spare rows of the last tile repeat the last row
                    starts[i] = offset_of(first_row + min(i, height - 1), a_rows)
                for i in range(height if has_b_zero else 0):
                    row_sums[i] = (
                        _row_sum(block, a, a_first + starts[i], taps, a_taps, run) - taps * run * row_zero
                    )
            panel_at = offset_of(batch, b_batches) + panel * size
            for first in range(0, height, STRIP_ROWS):
                strip_rows = min(STRIP_ROWS, height - first)
                c_at = batch * c_batch_step + (first_row + first) * c_row_step + left
                for top in range(first, first + strip_rows, tile_rows):
                    for i in range(top - first, top - first + tile_rows):
                        for j in range(0, panel_width, per_line):
                            c.prefetch(c_at + i * c_row_step + j)
                            if residual.size:
                                residual.prefetch(c_at + i * c_row_step + j)
                    # The first tiles fetch, between them, the panel that comes next.
                    fetched = min(top // tile_rows * CACHE_LINE, row_bytes - CACHE_LINE) * taps * quads
                    tile_of_a = TileRows(a, a_first, row_origins(starts, top), taps, a_taps, quads)
                    b_at, ahead = panel_at + row_bytes, panel_at + size + fetched
                    multiply(block, tile_of_a, b, b_at, ahead, sums, (top - first) * panel_width)
                for j in range(0, min(panel_width, columns - left), block.width):
                    column, count = batch * bias_batch_step + left + j, columns - left - j
                    if has_b_zero:
                        zeros = _zero_points(block, b_zero, column, count) - b_shift
                        for i in range(strip_rows):
                            at = i * panel_width + j
                            sums.store(at, sums.load_int(at) - zeros * row_sums[first + i])
                    strip = Strip(sums, j, panel_width, strip_rows, column, c_at + j, c_row_step)
                    finish(block, epilogue, strip, b.load_quads(panel_at + QUAD * j) * -row_zero, count)

    return named("gemm_quads", gemm)
