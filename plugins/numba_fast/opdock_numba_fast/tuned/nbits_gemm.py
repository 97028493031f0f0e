"""Multiply by weights of a few bits, which are unpacked in registers.

The weights are packed into panels a few vectors wide. A lane is a column and holds a word: 32 bits of
its weights. So no sum runs across lanes, and a block's scales are one vector. A word's weights are ordered
so that a shift and a mask leave four neighbours in its four bytes, as a dot product wants. Scales and
zero points are packed as float32 weights are, with a row for each block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import opdock as od
from opdock import lang
from opdock.library.epilogues import Epilogue
from opdock.library.launches import named
from opdock.library.strides import ceil_div
from opdock_numba_fast.tuned import gemm, tiles
from opdock_numba_fast.tuned.int8_gemm import ONES, QUAD
from opdock_numba_fast.tuned.moves import FLOATS_PER_LINE

WORD_BITS = 32
MAX_ROWS = 120
"""The most rows that share one pass over a panel."""
STRIP_DEPTH = 128
"""For many rows of floats, so many rows of a panel are unpacked into local memory at a time."""
WORDS_AHEAD = 256
"""One row is as fast as memory gives the weights, which are therefore fetched this far ahead."""

Strided = tuple[od.In, int, int]
"""A buffer, where its first row starts, and the step between its rows."""


class Panel(NamedTuple):
    """One panel of the packed weights."""

    words: od.In
    words_at: int
    scales: od.In
    zero_points: od.In
    scales_at: int
    blocks: int
    words_per_block: int


def _shift_of(weight: int, bits: int) -> int:
    """Return where in a packed word its weight of this number lies."""
    return 8 * (weight % QUAD) + bits * (weight // QUAD)


def pack_kernel(vectors: int, bits: int) -> od.Kernel:
    """Return the kernel that packs columns of so many words each into panels."""

    @od.kernel(flat=True)
    def pack_words(block: od.Block, b: od.In, packed: od.Out, words: int) -> None:
        panel_width, offsets = vectors * block.width, block.lane_numbers() * words
        for row in block.range(packed.size // panel_width):
            for j in range(0, panel_width, block.width):
                left = row // words * panel_width + j
                given = b.gather_int(left * words + row % words, offsets, b.size // words - left)
                word = block.splat_int(0)
                for weight in range(WORD_BITS // bits):
                    word |= (given >> weight * bits & (1 << bits) - 1) << _shift_of(weight, bits)
                packed.store(row * panel_width + j, word)

    return pack_words


def _zero_points(block: od.Block, panel: Panel, at: int, bits: int) -> lang.Vector:
    return panel.zero_points.load(at) if panel.zero_points.size else block.splat(1 << bits - 1)


def _centred_weights(word: lang.IntVector, weight: int, zero_points: lang.Vector, bits: int) -> lang.Vector:
    return lang.to_floats(word >> _shift_of(weight, bits) & (1 << bits) - 1) - zero_points


def _fetch_ahead(block: od.Block, panel: Panel, at: int, vectors: int) -> None:
    for line in range(0, vectors * block.width, FLOATS_PER_LINE):
        panel.words.prefetch(at + WORDS_AHEAD + line)


def _quantised_tile_function(rows: int, streams: int, vectors: int, bits: int) -> Callable[..., None]:
    """Return the function for a tile of int8 activations. It sums a block in integers, then scales that.

    The tile has a line for each of its rows and each of so many panels, which lie `gap` columns apart.
    """
    dot, mask = lang.dot_u8 if bits == 8 else lang.dot_small, ((1 << bits) - 1) * ONES
    mask -= (mask >> 31) << WORD_BITS  # as an int32
    middle, planes, lines = 1 << bits - 1, 8 // bits, rows * streams

    def multiply_tile(block: od.Block, activations: Any, panel: Panel, gap: int, results: od.Out) -> None:
        (steps, a_scales, a_sums, top, last_row), panel_width = activations, vectors * block.width
        totals, sums = block.registers(lines, vectors), block.registers(lines, vectors, np.int32)
        block_size, at = panel.words_per_block * planes * QUAD, panel.words_at
        scale_gap, word_gap = gap * panel.blocks, gap * panel.blocks * panel.words_per_block
        for n in range(panel.blocks):
            for i in range(lines):  # the weights are unsigned, so their usual zero point is taken off first
                a_at = min(top + i // streams, last_row) * panel.blocks + n
                for j in range(vectors):
                    sums[i, j] = block.splat_int(a_sums[a_at]) * -middle
            for k in range(n * block_size, (n + 1) * block_size, planes * QUAD):
                for stream in range(streams):
                    _fetch_ahead(block, panel, at + stream * word_gap, vectors)
                for plane in range(planes):
                    for i in range(lines):
                        row_start = min(top + i // streams, last_row) * panel.blocks * block_size
                        quad = steps.splat_quad(row_start + k + plane * QUAD)
                        for j in range(vectors):
                            word = panel.words.load_int(at + i % streams * word_gap + j * block.width)
                            sums[i, j] = dot(sums[i, j], word >> plane * bits & mask, quad)
                at += panel_width
            for i in range(lines):
                a_at = min(top + i // streams, last_row) * panel.blocks + n
                for j in range(vectors):
                    scale_at = panel.scales_at + i % streams * scale_gap + n * panel_width + j * block.width
                    value = lang.to_floats(sums[i, j])
                    if panel.zero_points.size:
                        value = lang.fma(middle - panel.zero_points.load(scale_at), a_sums[a_at], value)
                    totals[i, j] = lang.fma(value, panel.scales.load(scale_at) * a_scales[a_at], totals[i, j])
        for i in range(lines):
            for j in range(vectors):
                results.store((i * vectors + j) * block.width, totals[i, j])

    return multiply_tile


def _panel_of(
    b: od.In, scales: od.In, zero_points: od.In, left: int, blocks: int, block_size: int, bits: int
) -> Panel:
    words_per_block = block_size * bits // WORD_BITS
    return Panel(
        b, left * blocks * words_per_block, scales, zero_points, left * blocks, blocks, words_per_block
    )


_finish_row = gemm.row_finisher()


def _finish_rows(
    block: od.Block, results: Strided, epilogue: Epilogue, rows: range, left: int, columns: int, width: int
) -> None:
    """Store some rows of the results, for a panel of this width from column `left` on."""
    (sums, first, step), length = results, min(width, columns - left)
    for row in rows:
        _finish_row(
            block, sums, first + (row - rows.start) * step, length, epilogue, left, row * columns + left
        )


def quantised_kernel(tile_rows: int, vectors: int, bits: int) -> od.Kernel:
    """Return the kernel for activations that are blocks of int8, each with its scale and its sum.

    One row reads two distant panels at once, which memory gives a tenth sooner than one after the other.
    """
    streams = 2 if tile_rows == 1 else 1
    multiply = _quantised_tile_function(tile_rows, streams, vectors, bits)

    def gemm_quantised(
        block: od.Block,
        steps: od.In,
        a_scales: od.In,
        a_sums: od.In,
        b: od.In,
        scales: od.In,
        zero_points: od.In,
        bias: od.In,
        residual: od.In,
        c: od.Out,
        activation: int,
        rows: int,
        depth: int,
        columns: int,
        blocks: int,
        block_size: int,
    ) -> None:
        panel_width, epilogue = vectors * block.width, (bias, residual, c, activation)
        results = block.local(tile_rows * streams * panel_width, np.float32)
        panels = ceil_div(columns, streams * panel_width)
        for unit in block.range(ceil_div(rows, MAX_ROWS) * panels):
            first_row, left = unit // panels * MAX_ROWS, unit % panels * panel_width
            panel = _panel_of(b, scales, zero_points, left, blocks, block_size, bits)
            gap = panels * panel_width if left + panels * panel_width < columns else 0
            for top in range(first_row, min(first_row + MAX_ROWS, rows), tile_rows):
                for i in range(tile_rows):
                    gemm.fetch_row(epilogue, (top + i) * columns + left, panel_width)
                multiply(block, (steps, a_scales, a_sums, top, rows - 1), panel, gap, results)
                done = range(top, min(top + tile_rows, rows))
                for stream in range(streams if gap else 1):
                    sums = results, stream * panel_width, streams * panel_width
                    _finish_rows(block, sums, epilogue, done, left + stream * gap, columns, panel_width)

    return named(f"gemm_{bits}bit_int8" if tile_rows > 1 else f"row_{bits}bit_int8", gemm_quantised)


def _float_row_function(vectors: int, bits: int) -> Callable[..., None]:
    def multiply_row(block: od.Block, row: od.In, panel: Panel, results: od.Out) -> None:
        """Even and odd weights have sums of their own, so that none waits for its last step."""
        totals, zeros, at, k = block.registers(1, vectors), block.registers(1, vectors), panel.words_at, 0
        sums = block.registers(2, vectors)
        for n in range(panel.blocks):
            scale_at = panel.scales_at + n * vectors * block.width
            for j in range(vectors):
                zeros[0, j] = _zero_points(block, panel, scale_at + j * block.width, bits)
                sums[0, j], sums[1, j] = block.splat(0.0), block.splat(0.0)
            for _ in range(panel.words_per_block):
                _fetch_ahead(block, panel, at, vectors)
                for weight in range(WORD_BITS // bits):
                    for j in range(vectors):
                        weights = _centred_weights(
                            panel.words.load_int(at + j * block.width), weight, zeros[0, j], bits
                        )
                        sums[weight % 2, j] = lang.fma(weights, row[k + weight], sums[weight % 2, j])
                at, k = at + vectors * block.width, k + WORD_BITS // bits
            for j in range(vectors):
                scale = panel.scales.load(scale_at + j * block.width)
                totals[0, j] = lang.fma(sums[0, j] + sums[1, j], scale, totals[0, j])
        for j in range(vectors):
            results.store(j * block.width, totals[0, j])

    return multiply_row


def float_row_kernel(vectors: int, bits: int) -> od.Kernel:
    """Return the kernel for one row of floats, which must fit local memory."""
    multiply = _float_row_function(vectors, bits)

    def multiply_row(
        block: od.Block,
        a: od.In,
        b: od.In,
        scales: od.In,
        zero_points: od.In,
        bias: od.In,
        residual: od.In,
        c: od.Out,
        activation: int,
        rows: int,
        depth: int,
        columns: int,
        blocks: int,
        block_size: int,
    ) -> None:
        panel_width, length = vectors * block.width, blocks * block_size
        results, row = block.local(panel_width, np.float32), block.local(length + block.width, np.float32)
        for k in range(0, length, block.width):  # zeros fill up the last block
            row.store(k, a.load(k, depth - k))
        for left in block.range(columns, panel_width):
            multiply(block, row, _panel_of(b, scales, zero_points, left, blocks, block_size, bits), results)
            _finish_rows(
                block, (results, 0, 0), (bias, residual, c, activation), range(1), left, columns, panel_width
            )

    return named(f"row_{bits}bit", multiply_row)


def _unpack_function(vectors: int, bits: int) -> Callable[..., None]:
    def unpack_strip(block: od.Block, panel: Panel, first: int, depth: int, strip: od.Out) -> None:
        """Store a panel's weights as floats, for `depth` rows from `first` on, in whole words."""
        panel_width, per_word = vectors * block.width, WORD_BITS // bits
        for k in range(0, depth, per_word):
            number = (first + k) // per_word
            at = panel.words_at + number * panel_width
            scale_at = panel.scales_at + number // panel.words_per_block * panel_width
            _fetch_ahead(block, panel, at, vectors)
            for j in range(0, panel_width, block.width):
                word, scale = panel.words.load_int(at + j), panel.scales.load(scale_at + j)
                zeros = _zero_points(block, panel, scale_at + j, bits)
                for weight in range(per_word):
                    strip.store(
                        (k + weight) * panel_width + j, _centred_weights(word, weight, zeros, bits) * scale
                    )

    return unpack_strip


def float_rows_kernel(vectors: int, bits: int) -> od.Kernel:
    """Return the kernel for several rows of floats. The tiles of `gemm` share each unpacked strip."""
    unpack, multiply = _unpack_function(vectors, bits), tiles.pass_function(vectors, fetches=False)

    def gemm_unpacking(
        block: od.Block,
        a: od.In,
        b: od.In,
        scales: od.In,
        zero_points: od.In,
        bias: od.In,
        residual: od.In,
        c: od.Out,
        activation: int,
        rows: int,
        depth: int,
        columns: int,
        blocks: int,
        block_size: int,
    ) -> None:
        panel_width, starts = vectors * block.width, block.local(gemm.MAX_ROWS, np.int64)
        strip = block.local(STRIP_DEPTH * panel_width, np.float32)
        sums, panels = block.local(gemm.MAX_ROWS * panel_width, np.float32), ceil_div(columns, panel_width)
        for unit in block.range(ceil_div(rows, gemm.MAX_ROWS) * panels):
            first_row, left = unit // panels * gemm.MAX_ROWS, unit % panels * panel_width
            height = min(gemm.MAX_ROWS, rows - first_row)
            panel = _panel_of(b, scales, zero_points, left, blocks, block_size, bits)
            for i in range(ceil_div(height, tiles.TILE_ROWS) * tiles.TILE_ROWS):
                starts[i] = (first_row + min(i, height - 1)) * depth
            for k in range(0, max(depth, 1), STRIP_DEPTH):
                strip_depth = min(STRIP_DEPTH, depth - k)
                unpack(block, panel, k, strip_depth, strip)
                factors = tiles.Factors(a, starts, k, 1, strip, 0, strip_depth)
                multiply(block, height, panel_width, factors, (strip, 0, 0), (sums, 0, panel_width, k == 0))
            epilogue, done = (bias, residual, c, activation), range(first_row, first_row + height)
            _finish_rows(block, (sums, 0, panel_width), epilogue, done, left, columns, panel_width)

    return named(f"gemm_{bits}bit", gemm_unpacking)
