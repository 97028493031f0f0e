"""Multiply bytes by the processor's dot products, for both MatMulInt8 and Conv2DInt8.

A dot product takes unsigned bytes of A and signed ones of B, four to a lane. So B is packed into panels a few
vectors wide, in which a lane is a column and holds a quad of four rows. A is read where it lies, as
in `gemm`, and each of its quads is repeated in all lanes. No sum then runs across lanes.

Integer sums lose nothing, so a tile stays in registers over the whole depth. The zero points are taken off
afterwards, by the sums of B's columns and of A's rows.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import opdock as od
from opdock import lang
from opdock.library.access import DIRECT
from opdock.library.launches import named
from opdock.library.quantised.epilogue import Epilogue, Output, Strip, finish_function, zero_points_function
from opdock.library.strides import ceil_div, offset_of
from opdock_numba_fast.tuned.gemm import TILE_ROWS, row_origins

QUAD = 4
HEADER_ROWS = 2
"""A panel begins with a row of its columns' sums, and one whose first byte says if its pairs are small."""
MAX_ROWS = 96
"""The most rows that share one pass over a panel."""
SMALL_PAIR = 128
"""`dot_small` is exact for any bytes of A, if no pair of neighbouring weights has a sum beyond this size."""
ONES = 0x01010101
CACHE_LINE = 64

_zero_points = zero_points_function(DIRECT)


def panel_rows(taps: int, run: int) -> int:
    """Return how many rows of quads a panel has, with its header. Zeros fill up the last quad of each run."""
    return HEADER_ROWS + taps * ceil_div(run, QUAD)


def _quad_of(block: od.Block, b: od.In, place: tuple[int, od.In, int, int, int], k: int, stop: int) -> Any:
    """Return rows `k` to `k + 3` of some columns as quads, and the largest size of the sum of a pair."""
    first, rows, column_step, count, shift = place
    quad, peak, before = block.splat_int(0), block.splat_int(0), block.splat_int(0)
    for i in range(min(QUAD, stop - k)):
        at = first + offset_of(k + i, rows)
        if column_step == 1:
            weights = b.load_int(at, count, shift) - shift
        else:
            weights = b.gather_int(at, block.lane_numbers() * column_step, count, shift) - shift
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
        panels, row_bytes = ceil_div(columns, panel_width), QUAD * panel_width
        for panel in block.range(packed.size // (panel_rows(taps, run) * row_bytes)):
            start, peaks = panel * panel_rows(taps, run) * row_bytes, block.splat_int(0)
            for j in range(0, panel_width, block.width):
                left, sums = panel % panels * panel_width + j, block.splat_int(0)
                first = offset_of(panel // panels, matrices) + left * column_step
                place, at = (first, rows, column_step, columns - left, shift), start + HEADER_ROWS * row_bytes
                for tap in range(taps):
                    for k in range(tap * run, (tap + 1) * run, QUAD):
                        quad, peak = _quad_of(block, b, place, k, (tap + 1) * run)
                        packed.store_quads(at + QUAD * j, quad)
                        sums, peaks = (
                            lang.dot_u8(sums, block.splat_int(ONES), quad),
                            lang.maximum(peaks, peak),
                        )
                        at += row_bytes
                packed.store_quads(start + QUAD * j, sums)
            is_small = block.splat_int(int(lang.max_lanes(peaks) <= SMALL_PAIR))
            for j in range(0, panel_width, block.width):
                packed.store_quads(start + row_bytes + QUAD * j, is_small)

    return pack_quads


def _tile_function(rows: int, vectors: int, dot: Callable[..., lang.IntVector]) -> Callable[..., None]:
    def multiply_tile(block: od.Block, operands: Any, sums: od.Out) -> None:
        """Store the sums of a tile. Meanwhile it fetches B from `ahead` on, a line for each quad."""
        (a, a_first, starts, top), (b, b_at, ahead), (taps, a_taps, quads) = operands
        tile, origins = block.registers(rows, vectors, np.int32), row_origins(starts, top)
        for tap in range(taps):
            a_at = a_first + offset_of(tap, a_taps)
            for k in range(quads):
                b.prefetch(ahead + k * CACHE_LINE)
                for i in range(rows):
                    quad = a.splat_quad(origins[i] + a_at + QUAD * k)
                    for j in range(vectors):
                        weights = b.load_quads(b_at + (k * vectors + j) * QUAD * block.width)
                        tile[i, j] = dot(tile[i, j], quad, weights)
            b_at, ahead = b_at + quads * vectors * QUAD * block.width, ahead + quads * CACHE_LINE
        for i in range(rows):
            for j in range(vectors):
                sums.store(((top + i) * vectors + j) * block.width, tile[i, j])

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
    """Return the kernel for tiles of so many rows and vectors.

    Unless the processor `has_byte_dot`, a panel whose pairs are all small takes the faster `dot_small`.
    """
    multiply, multiply_small = (
        _tile_function(tile_rows, vectors, dot) for dot in (lang.dot_u8, lang.dot_small)
    )
    finish = finish_function(DIRECT, output)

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
        epilogue, panel_width = (
            Epilogue(scale, int_bias, float_bias, residual, c, settings),
            vectors * block.width,
        )
        starts, row_sums = block.local(MAX_ROWS + TILE_ROWS, np.int64), block.local(MAX_ROWS, np.int32)
        sums = block.local((MAX_ROWS + TILE_ROWS) * panel_width, np.int32)
        chunks, panels, quads = (
            ceil_div(rows, chunk_rows),
            ceil_div(columns, panel_width),
            ceil_div(run, QUAD),
        )
        row_bytes, panel_bytes = QUAD * panel_width, panel_rows(taps, run) * QUAD * panel_width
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
            header = offset_of(batch, b_batches) + panel * panel_bytes
            for top in range(0, height, tile_rows):
                # The first tiles fetch, between them, the panel that comes next.
                ahead = (
                    header
                    + panel_bytes
                    + min(top // tile_rows * CACHE_LINE, row_bytes - CACHE_LINE) * taps * quads
                )
                operands = (
                    (a, a_first, starts, top),
                    (b, header + HEADER_ROWS * row_bytes, ahead),
                    (taps, a_taps, quads),
                )
                if not has_byte_dot and b[header + row_bytes]:
                    multiply_small(block, operands, sums)
                else:
                    multiply(block, operands, sums)
            for j in range(0, min(panel_width, columns - left), block.width):
                column, count = batch * bias_batch_step + left + j, columns - left - j
                if has_b_zero:
                    zeros = _zero_points(block, b_zero, column, count) - b_shift
                    for i in range(height):
                        at = i * panel_width + j
                        sums.store(at, sums.load_int(at) - zeros * row_sums[i])
                c_at = batch * c_batch_step + first_row * c_row_step + left + j
                strip = Strip(sums, j, panel_width, height, column, c_at, c_row_step)
                finish(block, epilogue, strip, b.load_quads(header + QUAD * j) * -row_zero, count)

    return named("gemm_quads", gemm)
