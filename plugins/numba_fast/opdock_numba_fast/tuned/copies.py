"""Copy elements of 4 bytes that lie apart in the source, as those of a transpose do."""

from collections.abc import Iterator

import numpy as np

import opdock as od
from opdock.library.access import DIRECT, should_stream
from opdock.library.copies import FLOAT_BYTES, Copier, Rows, reordering_copies
from opdock.library.launches import as_integers, light_block_count, named
from opdock.library.strides import ceil_div, next_rows, offset_of
from opdock.plugin import DeviceInfo, Implementation
from opdock_numba_fast.tuned.modes import static
from opdock_numba_fast.tuned.moves import FLOATS_PER_LINE, transpose_tile

STRIP_LENGTH = 1024
AHEAD = 4 * FLOATS_PER_LINE
"""How far along its rows a transposition fetches. It walks more rows at once than the processor follows."""
SHORT_RUN = 8 * FLOATS_PER_LINE
"""A run of the result that is no longer than this shares many of its cache lines with its neighbours."""
THIN = 4
"""A transposition with at most so many rows or columns would leave most of each tile empty."""
STRIPS = 109
"""The tiling key of `copy_strips`, among those of the library's copies."""
FIRST_THIN = 120
"""From this tiling key on, each count of 2 to `THIN` has a kernel that interleaves, and one that parts."""


@od.kernel(flat=True)
def copy_strips(
    block: od.Block,
    x: od.In,
    x_start: int,
    x_planes: od.In,
    y: od.Out,
    y_start: int,
    y_planes: od.In,
    planes: int,
    rows: int,
    x_row_step: int,
    y_row_step: int,
    columns: int,
    x_column_step: int,
    strip_length: int,
    streams: int,
) -> None:
    """Go down a narrow strip, to use up each cache line of `x` while it is at hand."""
    width = max(FLOATS_PER_LINE, block.width)
    across = ceil_div(columns, width)
    for strip in block.range(ceil_div(rows, strip_length) * planes * across):
        level, plane = divmod(strip // across, planes)
        top, left = level * strip_length, strip % across * width
        x_first, y_first = x_start + offset_of(plane, x_planes), y_start + offset_of(plane, y_planes)
        for row in range(top, min(top + strip_length, rows), block.width if x_row_step == 1 else 1):
            for column in range(left, min(left + width, columns), block.width):
                x_at, y_at = (
                    x_first + row * x_row_step + column * x_column_step,
                    y_first + row * y_row_step + column,
                )
                if x_row_step == 1:
                    for i in range(block.width):
                        x.prefetch(x_at + i * x_column_step + AHEAD)
                        if not streams:
                            y.prefetch(y_at + (width + i) * y_row_step + block.width - 1)
                    source, target = (x, x_at, x_column_step), (y, y_at, y_row_step)
                    transpose_tile(block, source, target, columns - column, rows - row, streams)
                else:
                    y.store(y_at, x.load_strided(x_at, x_column_step, columns - column), columns - column)


def _thin_kernel(count: int, interleaves: bool) -> od.Kernel:
    """Return the kernel that makes `count` rows take turns in one, or that parts one into so many.

    With a constant count, LLVM turns its scalar loop into whole loads, a few shuffles and whole stores.
    """

    def copy_thin(
        block: od.Block,
        x: od.In,
        x_start: int,
        x_planes: od.In,
        y: od.Out,
        y_start: int,
        y_planes: od.In,
        planes: int,
        length: int,
        row_step: int,
    ) -> None:
        share = block.range(planes * length, block.width)
        at = share.start
        while at < share.stop:
            plane, first, size, alike = next_rows(at, share.stop, length, x_planes, y_planes)
            x_at, y_at = x_start + offset_of(plane, x_planes), y_start + offset_of(plane, y_planes)
            for _ in range(alike):
                for i in range(first, first + size):
                    for row in range(count):
                        if interleaves:
                            y[y_at + i * count + row] = x[x_at + row * row_step + i]
                        else:
                            y[y_at + row * row_step + i] = x[x_at + i * count + row]
                x_at, y_at = x_at + x_planes[1], y_at + y_planes[1]
            at += alike * size

    return named("interleave" if interleaves else "deinterleave", copy_thin)


class _StripCopier(Copier):
    """Uses `copy_strips` where that is faster than the library's kernels."""

    def __init__(self) -> None:
        super().__init__(DIRECT)
        self.kernels[STRIPS] = copy_strips
        thin = [_thin_kernel(count, each) for count in range(2, THIN + 1) for each in (True, False)]
        self.kernels |= dict(enumerate(thin, FIRST_THIN))

    def tile(self, device: DeviceInfo, rows: Rows) -> od.Tiling:
        x, y = rows.source.operand, rows.target.operand
        if rows.source_step == 1 or x.dtype.itemsize != FLOAT_BYTES:
            return super().tile(device, rows)
        down = min(rows.axes, key=lambda axis: abs(axis[1]), default=(1, 0, 0))
        planes = rows._replace(axes=[axis for axis in rows.axes if axis is not down])
        (height, x_row_step, y_row_step), thinnest = down, min(down[0], rows.length)
        if x_row_step == 1 and thinnest <= THIN:
            interleaves = rows.length == thinnest
            if thinnest < 2 or (y_row_step if interleaves else rows.source_step) != thinnest:
                return super().tile(device, rows)
            length, row_step = (height, rows.source_step) if interleaves else (rows.length, y_row_step)
            args = (
                *planes.places(as_integers(x), as_integers(y)),
                rows.total // (length * thinnest),
                length,
                row_step,
            )
            key = FIRST_THIN + 2 * (thinnest - 2) + (not interleaves)
            return od.Tiling(key=key, block_dim=light_block_count(device, rows.total), args=args)
        # Parts of a cache line that bypass the caches are slow to write.
        streams = should_stream(device, y) and device.vector_width == FLOATS_PER_LINE
        count, blocks = rows.total // rows.length // height, light_block_count(device, rows.total)
        # Cores that wrote short runs of the same rows would fight over cache lines, so they part the rows.
        strips = ceil_div(height, STRIP_LENGTH)
        if rows.length <= SHORT_RUN and (count == 1 or y_row_step > rows.length):
            strips = ceil_div(strips, blocks) * blocks
        strip_length = ceil_div(height, strips * device.vector_width) * device.vector_width
        places = planes.places(x.view(np.float32), y.view(np.float32))
        args = *places, count, *down, rows.length, rows.source_step, strip_length, streams
        return od.Tiling(key=STRIPS, block_dim=blocks, args=args)


COPIER = _StripCopier()


def implementations() -> Iterator[Implementation]:
    for each in reordering_copies(COPIER):
        yield each
        if each.op_type == "Transpose":
            yield static(each)
