"""The register tile at the heart of every float product.

A tile holds the sums of up to 6 rows of A with one panel of B, which is a few vectors wide. For each step of
the depth it loads one row of the panel, and multiplies that by one element from each row of A. With 4 vectors
that is 10 loads for 24 multiply-adds, so the arithmetic and not the cache sets the pace. One call goes down
many rows of A with the same part of the panel, which therefore stays in the nearest caches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import opdock as od
from opdock import lang
from opdock.library.dtypes import Function
from opdock.library.strides import ceil_div
from opdock_numba_fast.tuned.moves import FLOATS_PER_LINE

TILE_ROWS = 6
MAX_DEPTH = 192
"""The most terms that a tile adds up in one pass: more would be a little faster, but less accurate."""
MULTIPLIES_PER_ELEMENT = 8
"""About this many multiplications take as long as one element of an elementwise operator."""


class Factors(NamedTuple):
    """Where one pass finds its factors. It takes `taps` runs of `depth` elements from each row of A."""

    a: od.In
    starts: od.In
    """Where each row of A starts. Spare entries up to a whole tile must repeat the last row."""
    a_at: int
    """How far from the start of a row its first run lies."""
    a_step: int
    """How far apart the elements of a run lie."""
    b: od.In
    b_at: int
    """Where the pass's first row of the panel lies."""
    depth: int
    taps: int = 1
    tap_step: int = 0


Prefetch = tuple[od.In, int, int]
"""A buffer, and the start and the length of a part of it that a pass fetches into the cache, evenly."""
Sums = tuple[od.InOut, int, int, bool]
"""A buffer of sums, where its row 0 lies, how far apart its rows lie, and whether this pass is the first."""


def cut_depth(depth: int, terms_per_step: int = 1) -> tuple[int, int]:
    """Return how many passes a run of this depth takes, and the depth of each."""
    passes = max(ceil_div(depth, MAX_DEPTH // terms_per_step), 1)
    return passes, ceil_div(depth, passes)


def row_origins(starts: od.In, top: int) -> tuple[int, ...]:
    """Return where each row of a tile starts, as a tuple so that they stay in registers."""
    return starts[top], starts[top + 1], starts[top + 2], starts[top + 3], starts[top + 4], starts[top + 5]


class TileShape(NamedTuple):
    """The constants of a tile."""

    rows: int
    used: int
    """How many of a panel's vectors it covers."""


def _prefetch_nothing(block: od.Block, top: int, target: Any) -> None:
    pass


class TileWriter(NamedTuple):
    """The kernel functions that say what becomes of each tile, whose first row is number `top`."""

    write: Function
    """`write(block, tile, top, target)` takes the tile once it is complete."""
    prefetch: Function = _prefetch_nothing
    """`prefetch(block, top, target)` comes before the tile is begun, and may fetch what will be needed."""


def to_sums(shape: TileShape) -> TileWriter:
    """Return the writer that stores a tile in `Sums`, or adds it to them."""
    rows, used = shape

    def add_to_sums(block: od.Block, tile: lang.Registers, top: int, target: Sums) -> None:
        sums, first, row_step, is_first = target
        for i in range(rows):
            for j in range(used):
                at = first + (top + i) * row_step + j * block.width
                sums.store(at, tile[i, j] if is_first else sums.load(at) + tile[i, j])

    return TileWriter(add_to_sums)


def _tiles_function(shape: TileShape, vectors: int, fetches: bool, writer: TileWriter) -> Function:
    """Return the function that goes down some rows of A with a tile of this shape."""
    (rows, used), (write, prefetch) = shape, writer
    # A tile of one vector sums its even and odd terms apart, so that no sum waits for its last step.
    parts = 2 if used == 1 else 1
    # A low tile has time to fetch more cache lines, and there are fewer tiles to do it.
    lines, all_rows = max(2 * vectors // rows, 1) * fetches, rows * parts

    def add_terms(block: od.Block, tile: lang.Registers, first: int, left: Any, b: od.In, b_at: int) -> None:
        a, origins, a_at = left
        for i in range(rows):
            element = block.splat(a[origins[i] + a_at])
            for j in range(used):
                tile[first + i, j] = lang.fma(element, b.load(b_at + j * block.width), tile[first + i, j])

    def multiply_tiles(block: od.Block, tops: range, factors: Factors, ahead: Any, target: Any) -> None:
        a, starts, a_first, a_step, b, b_first, depth, taps, tap_step = factors
        fetched, fetch_at, per_step = ahead
        b_step, steps = vectors * block.width, depth // parts
        pace = min(ceil_div(per_step * parts, max(lines, 1)), FLOATS_PER_LINE)
        for top in range(tops.start, tops.stop, TILE_ROWS):
            prefetch(block, top, target)
            tile, origins, b_at = block.registers(all_rows, used), row_origins(starts, top), b_first
            for tap in range(taps):
                a_at = a_first + tap * tap_step
                for _ in range(steps):
                    for _ in range(lines):
                        fetched.prefetch(fetch_at)
                        fetch_at += pace
                    for part in range(parts):
                        add_terms(block, tile, part * rows, (a, origins, a_at), b, b_at)
                        a_at, b_at = a_at + a_step, b_at + b_step
                if parts > 1 and depth % parts:
                    add_terms(block, tile, 0, (a, origins, a_at), b, b_at)
                    b_at += b_step
            for i in range(all_rows - rows):
                tile[i, 0] = tile[i, 0] + tile[rows + i, 0]
            write(block, tile, top, target)

    return multiply_tiles


def four_factors(block: od.Block, a: od.In, at: int, gap: int) -> tuple[lang.Vector, ...]:
    """Return four elements that lie `gap` apart, each in every lane of a vector."""
    p, q, r, s = a[at], a[at + gap], a[at + 2 * gap], a[at + 3 * gap]
    return block.splat(p), block.splat(q), block.splat(r), block.splat(s)


def four_terms(factors: tuple[lang.Vector, ...], b: od.In, at: int, gap: int, count: int) -> lang.Vector:
    """Return the sum of four scaled rows. Memory gives distant places at once sooner than one long run."""
    p, q, r, s = factors
    two = lang.fma(q, b.load(at + gap, count), p * b.load(at, count))
    return lang.fma(s, b.load(at + 3 * gap, count), lang.fma(r, b.load(at + 2 * gap, count), two))


def row_function(vectors: int, fetches: bool) -> Function:
    """Return a pass for a lone row. It sums in the order of `scale_rows`, so packing B changes no bit."""
    add_to_sums = to_sums(TileShape(1, vectors)).write

    def multiply_row(block: od.Block, width: int, factors: Factors, target: Sums) -> None:
        (a, starts, a_first, a_step, b, b_at, depth, taps, tap_step), b_step = factors, vectors * block.width
        row, gap = block.registers(1, vectors), depth // 4
        for tap in range(taps):
            a_at = starts[0] + a_first + tap * tap_step
            for k in range(gap):
                for at in range(0, 4 * b_step * fetches, FLOATS_PER_LINE):
                    b.prefetch(b_at + (depth + 4 * k) * b_step + at)
                four = four_factors(block, a, a_at + k * a_step, gap * a_step)
                for j in range(vectors):
                    if j * block.width < width:
                        at = b_at + k * b_step + j * block.width
                        row[0, j] = row[0, j] + four_terms(four, b, at, gap * b_step, block.width)
            for k in range(4 * gap, depth):
                for j in range(vectors):
                    if j * block.width < width:
                        term = b.load(b_at + k * b_step + j * block.width)
                        row[0, j] = lang.fma(block.splat(a[a_at + k * a_step]), term, row[0, j])
            b_at += depth * b_step
        add_to_sums(block, row, 0, target)

    return multiply_row


def pass_function(
    vectors: int, fetches: bool, writer_for: Callable[[TileShape], TileWriter] = to_sums
) -> Function:
    """Return the kernel function that multiplies some rows of A by one part of a panel.

    It takes the block, the counts of rows and of columns, `Factors`, `Prefetch` and the writer's target.
    A whole panel takes tiles of 6 rows, and then one of 4 or 2 if that wastes less on the last rows. The last
    panel of a matrix may need fewer vectors, and takes narrower tiles, which are all 6 rows high.
    """
    narrow = [TileShape(TILE_ROWS, used) for used in (1, 2, 3)]
    wide = [TileShape(rows, vectors) for rows in (TILE_ROWS, 4, 2)]
    one, two, three, six_rows, four_rows, two_rows = (
        _tiles_function(shape, vectors, fetches, writer_for(shape)) for shape in (*narrow, *wide)
    )

    def multiply(
        block: od.Block, height: int, width: int, factors: Factors, ahead: Prefetch, target: Any
    ) -> None:
        (fetched, start, length), steps = ahead, max(factors.taps * factors.depth, 1)
        if height <= TILE_ROWS:  # a lone tile reads the panel in order, so the processor prefetches it
            length = 0
        per_step = ceil_div(length, ceil_div(height, TILE_ROWS) * steps) if fetches else 0
        paced = fetched, start, per_step
        if width <= block.width:
            one(block, range(height), factors, paced, target)
        elif vectors > 2 and width <= 2 * block.width:
            two(block, range(height), factors, paced, target)
        elif vectors > 3 and width <= 3 * block.width:
            three(block, range(height), factors, paced, target)
        else:
            spare = height % TILE_ROWS if height % TILE_ROWS <= 4 else 0
            six_rows(block, range(height - spare), factors, paced, target)
            done = (height - spare) // TILE_ROWS * steps * min(per_step, FLOATS_PER_LINE)
            rest, paced = range(height - spare, height), (fetched, start + done, (length - done) // steps)
            if spare > 2:
                four_rows(block, rest, factors, paced, target)
            elif spare:
                two_rows(block, rest, factors, paced, target)

    return multiply
