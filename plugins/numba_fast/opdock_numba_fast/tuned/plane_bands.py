"""Cut a convolution into the bands of pixels that `planes` takes as its units of work."""

from typing import NamedTuple

import opdock as od
from opdock.library.images import nhwc_shape
from opdock.library.launches import BLOCKS_PER_CORE
from opdock.library.strides import ceil_div
from opdock_numba_fast.tuned import carries, tiles
from opdock_numba_fast.tuned.windows import Axis, axes_of

BAND_PIXELS = 512
"""A band has about so many pixels, so that the sums of a tile's filters fit the first-level cache."""
MOST_FLOATS = 2**16
"""The staged planes, and the sums, each have at most so many elements, to fit the second-level cache."""


class Band(NamedTuple):
    """How a call is cut into units of work, and how a unit lays out its planes. It is tiling data."""

    rows: int
    columns: int
    pitch: int
    """How far apart the lines of a plane lie."""
    lines: int
    plane: int
    """How far apart the planes lie. Each ends with room for the lanes that a last tile reads in vain."""
    groups: int
    """How many groups a unit of work stages at once."""
    filters: int
    """How many of their filters it computes."""


ROWS, COLUMNS, PITCH, LINES, PLANE, GROUPS, FILTERS = range(7)


def _halo(axis: Axis) -> int:
    """Return how many more pixels than positions a plane has along an axis."""
    return (axis.span - 1) // axis.stride


def _equal_part_size(extent: int, most: int) -> int:
    """Return the size of the fewest equal parts of an extent that have at most `most` elements."""
    return ceil_div(extent, ceil_div(extent, most))


def band_of(call: od.OpCall) -> Band | None:
    """Return how to cut a call of Conv2D, or None if these kernels cannot serve it."""
    (down, across), (all_filters, channels, *_) = axes_of(call), call.inputs[1].shape
    groups, width, is_nhwc = call.attrs["groups"], call.device.vector_width, call.attrs["layout"] == "NHWC"
    depth, filters = channels * down.taps * across.taps, all_filters // groups
    passes, _ = tiles.cut_depth(depth)
    if not depth or carries.needs_carries(passes) or (across.stride > 2 and not is_nhwc):
        return None
    # A transposition needs a whole vector of channels, and one of filters.
    together = min(ceil_div(width, min(channels, filters)), groups) if is_nhwc else 1
    room = MOST_FLOATS // max(together * channels * down.stride * across.stride, width) - 4 * width
    columns = min(across.positions, BAND_PIXELS, room // (1 + _halo(down)) - _halo(across))
    if columns < min(across.positions, width):
        return None
    columns = _equal_part_size(across.positions, columns)
    pitch = columns + _halo(across)
    rows = _equal_part_size(down.positions, min(max(BAND_PIXELS // pitch, 1), room // pitch - _halo(down)))
    lines = rows + _halo(down)
    # An odd number of vectors spreads the planes over the cache.
    plane = (ceil_div(lines * pitch, width) + 2 | 1) * width
    places = call.outputs[0].shape[0] * ceil_div(down.positions, rows) * ceil_div(across.positions, columns)
    parts = ceil_div(BLOCKS_PER_CORE * call.device.cores, places * ceil_div(groups, together))
    part = ceil_div(together * filters, parts * width) * width
    return Band(rows, columns, pitch, lines, plane, together, part)


def computed_pixels(call: od.OpCall, band: Band) -> int:
    """Return for how many pixels of an image the tiles compute sums, counting those that are dropped."""
    (_, height, width, _), lanes = nhwc_shape(call, call.outputs[0]), call.device.vector_width
    vectors = max(ceil_div((band.rows - 1) * band.pitch + band.columns, lanes), 2)
    return vectors * lanes * ceil_div(width, band.columns) * height // band.rows
