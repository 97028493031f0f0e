"""Multiply and convolve bytes, by widening each to int32. `products.Product` explains the arguments."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opdock.kernels import Block, In, Kernel, Out, kernel, lang
from opdock.library.access import Access
from opdock.library.copies import Copier
from opdock.library.dtypes import BYTES, Function
from opdock.library.gemm import TILE_ROWS, row_starts
from opdock.library.images import ChannelsLast
from opdock.library.launches import block_count, named, nothing
from opdock.library.products import FILTERS_LAST, conv_product, filters_last, matmul_product
from opdock.library.quantised.depthwise import depthwise_kernel, depthwise_sizes, is_depthwise
from opdock.library.quantised.epilogue import (
    Epilogue,
    Output,
    Strip,
    epilogue_arguments,
    finish_function,
    output_of,
    zero_points_function,
)
from opdock.library.strides import ceil_div, offset_of
from opdock.plugin import Implementation, OpCall, Operand, Tiling

DEPTHWISE = 10
"""The tiling key of a depthwise kernel is this plus its `Output`."""
PAD = 111
"""The tiling key of `pad_bytes`."""
SIGN_SHIFT = 128
"""Adding this makes int8 unsigned, and taking it off makes uint8 signed."""
COLUMNS_PER_UNIT = 256
"""A unit of work has this many columns, so that finding where its rows start takes little of its time."""


@kernel(flat=True)
def pad_bytes(block: Block, x: In, zero: In, y: Out, shift: int, sizes: In) -> None:
    """Copy NHWC images into a frame of their zero point, and add `shift` to every byte.

    `sizes` has the lines of an image, then the lines above and below it, then the same for a line's bytes.
    Any bytes of `y` beyond the last image get the zero point too.
    """
    height, top, bottom, length, before, after = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]
    padding, padded_height = (zero[0] if zero.size else 0) + shift, top + height + bottom
    padded_length = before + length + after
    for line in block.range(ceil_div(y.size, padded_length)):
        row, at = line % padded_height - top, line * padded_length
        source, stop = (line // padded_height * height + row) * length, min(at + padded_length, y.size)
        if 0 <= row < height and source < x.size:
            for i in block.parallel(range(before)):
                y[at + i] = padding
            for i in block.parallel(range(length)):
                y[at + before + i] = x[source + i] + shift
            at += before + length
        for i in block.parallel(range(at, stop)):
            y[i] = padding


def padded(
    call: OpCall, x: Operand, pads: Sequence[int], dtype: np.dtype[np.generic], spare: int = 0
) -> tuple[Operand, list[Tiling]]:
    """Return NHWC images within a frame of the call's zero point, and the launch that makes them, if any.

    Args:
        call: The call, whose third input is that zero point.
        x: The images.
        pads: How many pixels to add on their top, left, bottom and right.
        dtype: That of the result. Bytes that become unsigned have 128 added.
        spare: How many more bytes must follow the last image, for a kernel that reads past it.
    """
    if not any(pads) and not spare and dtype == x.dtype:
        return x, []
    (batch, height, width, channels), (top, left, bottom, right) = x.shape, pads
    shape = batch, top + height + bottom, left + width + right, channels
    image = replace(call.workspace(math.prod(shape) + spare, dtype), shape=shape)
    sizes = height, top, bottom, width * channels, left * channels, right * channels
    args = x, call.inputs[2] or nothing(x), image, 0 if dtype == x.dtype else SIGN_SHIFT, sizes
    launch = Tiling(key=PAD, block_dim=block_count(call.device, image.size // 4), args=args)
    return image, [launch] if image.size else []


def _product_kernel(access: Access, output: Output) -> Kernel:
    """Return the kernel whose tile is one vector of columns in each of a few rows."""
    load_int, finish, zero_points = (
        access.load_int,
        finish_function(access, output),
        zero_points_function(access),
    )

    def product(
        block: Block,
        a: In,
        b: In,
        a_zero: In,
        b_zero: In,
        scale: In,
        int_bias: In,
        float_bias: In,
        residual: In,
        c: Out,
        settings: In,
        batches: int,
        a_batches: In,
        b_batches: In,
        c_batch_step: int,
        bias_batch_step: int,
        rows: int,
        a_rows: In,
        c_row_step: int,
        taps: int,
        a_taps: In,
        run: int,
        columns: int,
    ) -> None:
        epilogue = Epilogue(scale, int_bias, float_bias, residual, c, settings)
        sums = block.local(TILE_ROWS * block.width, np.int32)
        down, across = ceil_div(rows, TILE_ROWS), ceil_div(columns, COLUMNS_PER_UNIT)
        for unit in block.range(batches * down * across):
            batch, top = unit // across // down, unit // across % down * TILE_ROWS
            first, starts = unit % across * COLUMNS_PER_UNIT, row_starts(a_rows, top, rows - 1)
            a_first, b_first = offset_of(batch, a_batches), offset_of(batch, b_batches)
            for left in range(first, min(first + COLUMNS_PER_UNIT, columns), block.width):
                column, count = batch * bias_batch_step + left, columns - left
                factors = (a, a_first, starts), (b, b_first + left, columns)
                zero = zero_points(block, b_zero, column, count)
                if count >= block.width:  # with a constant count, the loads need no masks
                    weight_sums = sum_tile(block, factors, (taps, a_taps, run), zero, sums, block.width)
                else:
                    weight_sums = sum_part_of_tile(block, factors, (taps, a_taps, run), zero, sums, count)
                c_at = batch * c_batch_step + top * c_row_step + left
                strip = Strip(sums, 0, block.width, min(TILE_ROWS, rows - top), column, c_at, c_row_step)
                finish(block, epilogue, strip, weight_sums * -(a_zero[0] if a_zero.size else 0), count)

    sum_tile, sum_part_of_tile = (_tile_function(load_int, whole) for whole in (True, False))
    return named("gemm_int8", product)


def _tile_function(load_int: Function, is_whole: bool) -> Function:
    def sum_tile(
        block: Block, factors: Any, depth: tuple[int, In, int], b_zero: lang.IntVector, sums: Out, count: int
    ) -> lang.IntVector:
        """Store a tile's sums as if A had no zero point, and return the sums of its columns of B."""
        ((a, a_first, starts), (b, b_at, columns)), (taps, a_taps, run) = factors, depth
        tile, weight_sums = block.registers(TILE_ROWS, 1, np.int32), block.splat_int(0)
        lanes = block.width if is_whole else count
        for tap in range(taps):
            a_at = a_first + offset_of(tap, a_taps)
            for k in range(run):
                weights = load_int(block, b, b_at, lanes) - b_zero
                weight_sums, b_at = weight_sums + weights, b_at + columns
                for i in range(TILE_ROWS):
                    tile[i, 0] += block.splat_int(a[starts[i] + a_at + k]) * weights
        for i in range(TILE_ROWS):
            sums.store(i * block.width, tile[i, 0])
        return weight_sums

    return sum_tile


def buffers_of(call: OpCall, a: Operand, b: Operand, residual: Operand | None, c: Operand) -> tuple[Any, ...]:
    """Return the arguments that every kernel of an int8 product or convolution begins with."""
    given_a, given_b, a_zero, b_zero, *_ = call.inputs
    zeros = a_zero or nothing(given_a), b_zero or nothing(given_b)
    return a, b, *zeros, *epilogue_arguments(call, residual, c)


def _launch(call: OpCall, first_key: int, arguments: tuple[Any, ...], depth: int) -> Tiling:
    blocks = block_count(call.device, call.outputs[0].size * depth)
    return Tiling(key=first_key + output_of(call), block_dim=blocks, args=arguments)


def _tile_matmul(call: OpCall) -> list[Tiling]:
    (a, b, *_, residual), (c,) = call.inputs, call.outputs
    product = matmul_product(call, math.prod(b.shape[-2:]))
    return [_launch(call, 0, (*buffers_of(call, a, b, residual, c), *product), product.run)]


def tile_conv(copier: Copier, call: OpCall) -> list[Tiling]:
    """Return the launches of a convolution."""
    (x, w, *_, residual), images, groups = call.inputs, ChannelsLast(call, copier), call.attrs["groups"]
    x, padding = padded(call, images.input(x), call.attrs["pads"], x.dtype)
    rows, packing = filters_last(copier, call, w, 1 if is_depthwise(call) else groups)
    buffers = buffers_of(call, x, rows, residual and images.input(residual), images.output)
    if is_depthwise(call):
        key, sizes = DEPTHWISE, depthwise_sizes(call, x, images.output)
    else:
        key, sizes = 0, conv_product(call, x, images.output, w.size // groups)
    return images.around([*padding, *packing, _launch(call, key, (*buffers, *sizes), math.prod(w.shape[1:]))])


def depthwise_kernels(access: Access) -> dict[int, Kernel]:
    """Return the kernels that `tile_conv` names for the sums of a depthwise convolution."""
    return {DEPTHWISE + output: depthwise_kernel(access, output) for output in Output}


def implementations(access: Access, copier: Copier) -> Iterator[Implementation]:
    """Yield the product and the convolution of bytes."""
    products: dict[int, Kernel] = {output: _product_kernel(access, output) for output in Output}
    yield Implementation(op_type="MatMulInt8", dtypes=BYTES, kernels=products, tiling=_tile_matmul)
    conv = partial(Implementation, op_type="Conv2DInt8", dtypes=BYTES, tiling=partial(tile_conv, copier))
    kernels = {**products, PAD: pad_bytes, **copier.kernels}
    yield conv(kernels=kernels | depthwise_kernels(access))
    yield conv(kernels=kernels, formats={"w": FILTERS_LAST}, attrs={"groups": 1})
