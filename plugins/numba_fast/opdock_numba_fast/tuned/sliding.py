"""Dense convolution by a window that moves one pixel at a time, on NHWC images that are read where they lie.

It serves layers with few filters. There `gemm` is bound by its loads, and its padded copy of the image is a
large part of the work. Each line of the output is cut evenly into the tiles of `sliding_tiles`. A unit of
work is a band of tiles for one tile's filters. A core takes all filters of a band in turn, while its pixels
are still in that core's cache.
"""

import math

import numpy as np

import opdock as od
from opdock.library.epilogues import Activation, activation_arguments
from opdock.library.launches import BLOCKS_PER_CORE, block_count, nothing
from opdock.library.pooling import EXTENT, PADDING, POSITIONS, STRIDE, TAPS
from opdock.library.strides import ceil_div
from opdock.plugin import Operand
from opdock_numba_fast.tuned.gemm import fetch_row
from opdock_numba_fast.tuned.sliding_tiles import SlidingShape, Windows, pass_size, tile_function
from opdock_numba_fast.tuned.tiles import MULTIPLIES_PER_ELEMENT
from opdock_numba_fast.tuned.windows import axes_of, bias_from, finish_vector, first_weight_at

FIRST_KEY = 60
"""From this tiling key on, each shape of tile has a kernel."""
WINDOW_WIDTHS = 3, 5, 7
BAND_TILES = 16
"""A unit of work has at most so many tiles, which then share one reading of their weights."""
MOST_WEIGHTS = 2**18
"""Each band reads all weights, so those must stay in a core's own cache."""
FINISH_COST, GEMM_FINISH_COST, COPY_COST = 24, 8, 48
"""About how many multiplications take as long as finishing a sum here or in `gemm`, or copying an element."""
ONE_VECTOR_GEMM_COST = 1.25
"""How many times as long a multiplication takes in `gemm` if all filters fit one vector."""
LEAST_LEAD = 1.02
"""A smaller lead over `gemm` would hold only at the few widths that tiles fill exactly. A kernel store is
made by trying some sizes, and would miss those."""


def _shapes(panel_vectors: int) -> list[SlidingShape]:
    """Return the shapes that have a kernel. With 16 registers, a tile of two vectors would be too short."""
    shapes = [SlidingShape(taps, vectors, panel_vectors) for taps in WINDOW_WIDTHS for vectors in (1, 2)]
    return [shape for shape in shapes if shape.vectors == 1 or shape.registers > 16]


def _kernel(shape: SlidingShape, activation: Activation) -> od.Kernel:
    (taps, vectors, panel_vectors), (shorter, longer) = shape, shape.lengths
    sum_tile, finish = tile_function(shape), finish_vector(activation)

    def conv_sliding(
        block: od.Block,
        x: od.In,
        w: od.In,
        bias: od.In,
        residual: od.In,
        y: od.Out,
        down: od.In,
        across: od.In,
        channels: int,
        filters: int,
        band_tiles: int,
        activation: int,
    ) -> None:
        panel_width, tile_width = panel_vectors * block.width, vectors * block.width
        sums = block.local(longer * tile_width, np.float32)
        totals = block.local(sums.size, np.float32)
        positions, line_step = across[POSITIONS], across[EXTENT] * channels
        per_line, parts = ceil_div(positions, longer), ceil_div(filters, tile_width)
        all_tiles = y.size // (positions * filters) * per_line
        cut, epilogue = pass_size(taps, channels), (bias, residual, y, activation)
        for unit in block.range(ceil_div(all_tiles, band_tiles) * parts):
            band, column = unit // parts, unit % parts * tile_width
            w_at = first_weight_at(column, panel_width, down[TAPS] * taps * channels)
            for number in range(band * band_tiles, min((band + 1) * band_tiles, all_tiles)):
                line, place = divmod(number, per_line)
                image, row = divmod(line, down[POSITIONS])
                # A tile may be longer than the pixels that it stores. It never reaches past the line's end.
                stored = range(place * positions // per_line, (place + 1) * positions // per_line)
                pixels = shorter if len(stored) <= shorter else longer
                start, y_at = min(stored.start, positions - pixels), line * positions * filters + column
                for i in stored:
                    fetch_row(epilogue, y_at + i * filters, tile_width)

                top, left = row * down[STRIDE] - down[PADDING], start - across[PADDING]
                x_at = (image * down[EXTENT] + top) * line_step + left * channels
                windows = Windows(x, x_at, channels, line_step, range(-left, across[EXTENT] - left), w, w_at)
                lines = range(max(-top, 0), min(down[EXTENT] - top, down[TAPS]))
                sum_tile(block, windows, pixels, down[TAPS], lines, cut, sums, totals)

                for j in range(0, min(tile_width, filters - column), block.width):
                    count = min(block.width, filters - column - j)
                    shift = bias_from(block, bias, column + j, count)
                    for i in stored:
                        shifted = sums.load((i - start) * tile_width + j) + shift
                        finish(block, shifted, epilogue, column + j, y_at + i * filters + j, count)

    return activation.kernel("conv_sliding", conv_sliding)


def kernels(panel_vectors: int, activation: Activation) -> dict[int, od.Kernel]:
    """Return the kernels by their tiling keys, for weights in panels of so many vectors."""
    return dict(enumerate((_kernel(shape, activation) for shape in _shapes(panel_vectors)), FIRST_KEY))


def shape_for(call: od.OpCall, panel_vectors: int) -> SlidingShape | None:
    """Return the tile for a call of Conv2D, if one can serve it and should be faster than `gemm`."""
    vectors = ceil_div(call.inputs[1].shape[0], call.device.vector_width)
    shape = SlidingShape(call.inputs[1].shape[3], 1 if vectors % 2 else 2, panel_vectors)
    return shape if _can_serve(call, shape) and _beats_gemm(call, shape) else None


def _can_serve(call: od.OpCall, shape: SlidingShape) -> bool:
    (down, across), (top, left, bottom, right) = axes_of(call), call.attrs["pads"]
    return (
        (call.attrs["groups"], across.stride, across.dilation, down.dilation) == (1, 1, 1, 1)
        and shape in _shapes(shape.panel_vectors)
        and max(left, right) <= across.taps // 2  # only so many pixels at each end of a tile have a mask
        and max(top, bottom) < down.taps  # each window must have a line in the image
        and call.inputs[0].size > 0
        and across.positions >= shape.lengths[1]
    )


def _beats_gemm(call: od.OpCall, shape: SlidingShape) -> bool:
    w, width, positions = call.inputs[1], call.device.vector_width, axes_of(call)[1].positions
    vectors, depth = ceil_div(w.shape[0], width), math.prod(w.shape[1:])
    # Filters that fill at most half a vector are for `planes`. With 16 registers the tiles are short.
    if 2 * w.shape[0] <= width or w.size > MOST_WEIGHTS or (vectors > 1 and shape.registers <= 16):
        return False
    # Both costs count the multiplications of one pixel, and other work by how many it would take as long.
    of_sliding = vectors * width * (depth + FINISH_COST)
    of_gemm = vectors * width * (depth + GEMM_FINISH_COST) * (ONE_VECTOR_GEMM_COST if vectors == 1 else 1)
    if call.attrs["layout"] == "NHWC" and any(call.attrs["pads"]):
        of_gemm += COPY_COST * w.shape[1]
    if (lead := of_gemm / of_sliding) < LEAST_LEAD:
        return False
    shorter, longer = shape.lengths
    count = ceil_div(positions, longer)
    long_tiles = min(max(positions - count * shorter, 0), count)
    computed = count * shorter + long_tiles * (longer - shorter)
    # This compares integers, since a float would fix a symbolic size.
    return 100 * computed <= int(100 * lead) * positions


def launch(
    call: od.OpCall, shape: SlidingShape, x: Operand, w: Operand, residual: Operand | None, y: Operand
) -> od.Tiling:
    """Return the launch for NHWC images without their padding, and weights that are packed."""
    (down, across), device, (batch, *_, filters) = axes_of(call), call.device, y.shape
    all_tiles = batch * down.positions * ceil_div(across.positions, shape.lengths[1])
    depth = math.prod(call.inputs[1].shape[1:])
    blocks = block_count(device, y.size * max(depth // MULTIPLIES_PER_ELEMENT, 1))
    band_tiles = ceil_div(all_tiles, ceil_div(all_tiles, BAND_TILES * blocks) * blocks)
    units = ceil_div(all_tiles, band_tiles) * ceil_div(filters, shape.vectors * device.vector_width)
    buffers = x, w, call.inputs[2] or nothing(x), residual or nothing(x), y
    sizes = tuple(down), tuple(across), x.shape[3], filters, band_tiles
    return od.Tiling(
        key=FIRST_KEY + _shapes(shape.panel_vectors).index(shape),
        block_dim=1 if blocks == 1 else min(units, blocks * BLOCKS_PER_CORE),
        args=(*buffers, *sizes, *activation_arguments(call)),
    )
