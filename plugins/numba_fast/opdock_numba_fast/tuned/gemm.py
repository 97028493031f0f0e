"""The packed matrix product that serves both MatMul and Conv2D.

B is packed into panels a few vectors wide, each stored row after row. A is read where it lies: a row
of it is `taps` runs of contiguous elements, which lets a convolution read its windows without im2col.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import opdock as od
from opdock import lang
from opdock.library.access import DIRECT
from opdock.library.gemm import Epilogue, epilogue_function
from opdock.library.launches import named
from opdock.library.strides import ceil_div, offset_of
from opdock_numba_fast.tuned.carries import carry_sums, is_carry_due, needs_carries
from opdock_numba_fast.tuned.moves import FLOATS_PER_LINE

TILE_ROWS = 6
MAX_ROWS = 40 * TILE_ROWS
"""The most rows that share one pass over a panel."""
MAX_DEPTH = 192
"""The most rows of a panel in one pass: more would be a little faster, but less accurate."""
ROWS_AHEAD = 8
"""Of B, which are fetched while it is packed."""

finish_vector = epilogue_function(DIRECT)


def pack_kernel(vectors: int) -> od.Kernel:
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
        share = block.range(packed.size // panel_width)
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

    return pack_panels


def tile_function(rows: int, vectors: int, used: int, fetches: bool, parts: int = 1) -> Callable[..., None]:
    """For the first `used` of a panel's vectors. A low tile has time to fetch more lines.

    A small tile sums several `parts` of the depth side by side, so that no sum waits for its last step.
    """
    lines, all_rows = max(2 * vectors // rows, 1) * parts * fetches, rows * parts

    def multiply_tile(block: od.Block, operands: Any) -> None:
        """Each is a buffer and a place in it. A adds its step, and the sums whether to start anew."""
        (a, a_first, a_step), starts, top, (b, b_at), (taps, tap_step, depth), fetched, target = operands
        (ahead, ahead_at), (sums, sums_at, is_first) = fetched, target
        tile, origins, steps = block.registers(all_rows, used), row_origins(starts, top), depth // parts
        for tap in range(taps):
            a_at = a_first + tap * tap_step
            for step in range(steps):
                for j in range(lines):
                    ahead.prefetch(ahead_at + (step * lines + j) * FLOATS_PER_LINE)
                for part in range(parts):
                    k = step * parts + part
                    for i in range(rows):
                        n, element = part * rows + i, block.splat(a[origins[i] + a_at + k * a_step])
                        for j in range(used):
                            factor = b.load(b_at + (k * vectors + j) * block.width)
                            tile[n, j] = lang.fma(element, factor, tile[n, j])
            for k in range(steps * parts, depth):
                for i in range(rows):
                    element = block.splat(a[origins[i] + a_at + k * a_step])
                    for j in range(used):
                        factor = b.load(b_at + (k * vectors + j) * block.width)
                        tile[i, j] = lang.fma(element, factor, tile[i, j])
            b_at, ahead_at = b_at + depth * vectors * block.width, ahead_at + steps * lines * FLOATS_PER_LINE
        for n in range(all_rows - 1, rows - 1, -1):
            for j in range(used):
                tile[n - rows, j] = tile[n - rows, j] + tile[n, j]
        for i in range(rows):
            for j in range(used):
                at = sums_at + ((top + i) * vectors + j) * block.width
                sums.store(at, tile[i, j] if is_first else sums.load(at) + tile[i, j])

    return multiply_tile


def four_factors(block: od.Block, a: od.In, at: int, gap: int) -> tuple[lang.Vector, ...]:
    p, q, r, s = a[at], a[at + gap], a[at + 2 * gap], a[at + 3 * gap]
    return block.splat(p), block.splat(q), block.splat(r), block.splat(s)


def four_terms(factors: tuple[lang.Vector, ...], b: od.In, at: int, gap: int, count: int) -> lang.Vector:
    """They lie far apart, since memory gives distant places at once sooner than in a row."""
    p, q, r, s = factors
    two = lang.fma(q, b.load(at + gap, count), p * b.load(at, count))
    return lang.fma(s, b.load(at + 3 * gap, count), lang.fma(r, b.load(at + 2 * gap, count), two))


def _row_function(vectors: int, fetches: bool) -> Callable[..., None]:
    """A tile of one row. It sums in the order of `scale_rows`, so that packing B changes no bit."""

    def multiply_row(block: od.Block, width: int, operands: Any) -> None:
        (a, a_first, a_step), starts, top, (b, b_at), (taps, tap_step, depth), _, target = operands
        (sums, sums_at, is_first), b_step = target, vectors * block.width
        row, gap = block.registers(1, vectors), depth // 4
        for tap in range(taps):
            a_at = starts[top] + a_first + tap * tap_step
            for k in range(gap):
                for at in range(0, 4 * b_step * fetches, FLOATS_PER_LINE):
                    b.prefetch(b_at + (depth + 4 * k) * b_step + at)
                factors = four_factors(block, a, a_at + k * a_step, gap * a_step)
                for j in range(vectors):
                    if j * block.width < width:
                        at = b_at + k * b_step + j * block.width
                        row[0, j] = row[0, j] + four_terms(factors, b, at, gap * b_step, block.width)
            for k in range(4 * gap, depth):
                for j in range(vectors):
                    if j * block.width < width:
                        term = b.load(b_at + k * b_step + j * block.width)
                        row[0, j] = lang.fma(block.splat(a[a_at + k * a_step]), term, row[0, j])
            b_at += depth * b_step
        for j in range(vectors):
            at = sums_at + top * b_step + j * block.width
            sums.store(at, row[0, j] if is_first else sums.load(at) + row[0, j])

    return multiply_row


def any_tile_function(vectors: int, fetches: bool = True) -> Callable[..., None]:
    """It takes the smallest tile that covers `height` rows and `width` columns."""
    six_rows, four_rows, two_rows = (tile_function(rows, vectors, vectors, fetches) for rows in (6, 4, 2))
    one_row, half = _row_function(vectors, fetches), vectors // 2
    half_wide = tile_function(TILE_ROWS, vectors, half, fetches)
    narrow = tile_function(TILE_ROWS, vectors, 1, fetches, parts=2)

    def multiply_any_tile(block: od.Block, height: int, width: int, operands: Any) -> None:
        if height == 1:
            one_row(block, width, operands)
        elif width <= block.width:
            narrow(block, operands)
        elif half > 1 and width <= half * block.width:
            half_wide(block, operands)
        elif height > 4:
            six_rows(block, operands)
        elif height > 2:
            four_rows(block, operands)
        else:
            two_rows(block, operands)

    return multiply_any_tile


def row_origins(starts: od.In, top: int) -> tuple[int, ...]:
    """Return where each row of a tile starts, as a tuple so that they stay in registers."""
    return starts[top], starts[top + 1], starts[top + 2], starts[top + 3], starts[top + 4], starts[top + 5]


def finish_row(
    block: od.Block, sums: od.In, at: int, length: int, epilogue: Epilogue, bias_at: int, c_at: int
) -> None:
    """Turn `length` sums from `at` on into results."""
    whole = length - length % block.width
    for j in range(0, whole, block.width):
        finish_vector(block, sums.load(at + j), epilogue, bias_at + j, c_at + j, block.width)
    if whole < length:
        finish_vector(block, sums.load(at + whole), epilogue, bias_at + whole, c_at + whole, length - whole)


def fetch_row(epilogue: Epilogue, at: int, length: int) -> None:
    """Fetch a row of the results and of the residual, before its sums are ready."""
    residual, c = epilogue[1], epilogue[2]
    for i in range(0, length, FLOATS_PER_LINE):
        c.prefetch(at + i)
        if residual.size:
            residual.prefetch(at + i)


def _panel_function(vectors: int, packs: bool) -> Callable[..., Any]:
    """It gives the rows of a panel from `k` on: where they lie, or else packed into local memory."""

    def in_place(
        block: od.Block, b: od.In, local: od.InOut, place: tuple[int, ...], k: int, depth: int
    ) -> Any:
        first, left, rows, _ = place
        return b, first + left * rows + k * vectors * block.width

    def packed(block: od.Block, b: od.In, local: od.InOut, place: tuple[int, ...], k: int, depth: int) -> Any:
        first, left, _, columns = place
        for i in range(depth):
            for j in range(1 if columns - left <= block.width else vectors):
                at = first + (k + i) * columns + left + j * block.width
                b.prefetch(at + ROWS_AHEAD * columns)
                local.store((i * vectors + j) * block.width, b.load(at, columns - left - j * block.width))
        return local, 0

    return packed if packs else in_place


def cut_depth(depth: int) -> tuple[int, int]:
    """How many passes it takes, and the depth of each."""
    passes = max(ceil_div(depth, MAX_DEPTH), 1)
    return passes, ceil_div(depth, passes)


def gemm_kernel(vectors: int, packs: bool = False) -> od.Kernel:
    """If it `packs`, B is plain rows. That saves a pass over memory where few rows of A use each panel."""
    multiply, panel_from = any_tile_function(vectors, fetches=not packs), _panel_function(vectors, packs)
    multiply_whole = tile_function(TILE_ROWS, vectors, vectors, fetches=False)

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
        chunk_rows: int,
        by_panel: int,
        activation: int,
    ) -> None:
        panel_width = vectors * block.width
        starts = block.local(MAX_ROWS, np.int64)
        sums = block.local(MAX_ROWS * panel_width, np.float32)
        local = block.local(MAX_DEPTH * panel_width if packs else 0, np.float32)
        chunks, panels = ceil_div(rows, chunk_rows), ceil_div(columns, panel_width)
        passes, pass_depth = cut_depth(run)
        # Short taps share a pass, so that their sums stay in registers.
        together = taps if a_taps.size == 2 and taps * run <= MAX_DEPTH else 1
        steps = taps // together * passes
        totals = block.local(sums.size if needs_carries(steps) else 0, np.float32)
        epilogue, known_chunk = (bias, residual, c, activation), -1
        for unit in block.range(batches * chunks * panels):
            batch, place = unit // (chunks * panels), unit % (chunks * panels)
            first_row = (place % chunks if by_panel else place // panels) * chunk_rows
            left = (place // chunks if by_panel else place % panels) * panel_width
            height, width = min(chunk_rows, rows - first_row), min(panel_width, columns - left)
            a_first, b_place = (
                offset_of(batch, a_batches),
                (offset_of(batch, b_batches), left, taps * run, columns),
            )
            if known_chunk != first_row:
                known_chunk = first_row
                # The spare rows of the last tile repeat the last row.
                for i in range(ceil_div(height, TILE_ROWS) * TILE_ROWS):
                    starts[i] = offset_of(first_row + min(i, height - 1), a_rows)
            bias_at = batch * bias_batch_step + left
            c_first = batch * c_batch_step + first_row * c_row_step + left
            for step in range(steps):
                if is_carry_due(step, steps):
                    for j in range(0, width, block.width):
                        column, carried = (sums, j, panel_width), (totals, j, panel_width)
                        carry_sums(block, column, carried, height, block.splat(1.0), step, steps)
                tap, k = step // passes, step % passes * pass_depth
                a_at, depth = a_first + offset_of(tap, a_taps) + k, min(pass_depth, run - k)
                panel, panel_at = panel_from(block, b, local, b_place, tap * run + k, depth)
                for top in range(0, height, TILE_ROWS):
                    # The first tiles of a pass fetch, between them, the part of B that comes next.
                    fetched = min(top // TILE_ROWS * FLOATS_PER_LINE, panel_width)
                    ahead = panel, panel_at + together * depth * (panel_width + fetched)
                    finished = range(top, min(top + TILE_ROWS, height) if step == steps - 1 else top)
                    if c_row_step > 2 * panel_width:  # the processor foresees rows that lie closer
                        for i in finished:
                            fetch_row(epilogue, c_first + i * c_row_step, panel_width)
                    operands = (
                        (a, a_at, 1),
                        starts,
                        top,
                        (panel, panel_at),
                        (together, a_taps[1], depth),
                        ahead,
                        (sums, 0, step == 0),
                    )
                    if not packs and fetched == panel_width == width and top + TILE_ROWS <= height:
                        multiply_whole(block, operands)  # with nothing left to fetch, loads are spared
                    else:
                        multiply(block, height - top, width, operands)
                    for i in finished:
                        c_at = c_first + i * c_row_step
                        if width == panel_width:  # a length that the compiler knows
                            finish_row(block, sums, i * panel_width, panel_width, epilogue, bias_at, c_at)
                        else:
                            finish_row(block, sums, i * panel_width, width, epilogue, bias_at, c_at)

    return named("gemm_packing" if packs else "gemm", gemm)
