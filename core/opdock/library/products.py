"""Tile MatMul and Conv2D, which are both one matrix product."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from opdock.kernels import Kernel
from opdock.library import gemm
from opdock.library.access import Access
from opdock.library.copies import Copier, permuted, whole
from opdock.library.dtypes import FLOAT64, INTEGERS, VECTOR_DTYPES
from opdock.library.epilogues import BY_ATTRIBUTE, Activation, ProductImplementation, activation_arguments
from opdock.library.images import FRAME, ChannelsLast, clear_frame
from opdock.library.launches import block_count, nothing
from opdock.library.strides import broadcast, contiguous, walk
from opdock.plugin import ND, ArgumentError, Format, Implementation, OpCall, Operand, Tiling, UnpackStep


class Product(NamedTuple):
    """The arguments of a product's kernel that say where the elements of A, B and C lie."""

    batches: int
    a_batches: tuple[int, ...]
    """The walk over the first element of each matrix of A."""
    b_batches: tuple[int, ...]
    c_batch_step: int
    bias_batch_step: int
    rows: int
    a_rows: tuple[int, ...]
    """The walk over the first element of each row in a matrix of A."""
    c_row_step: int
    taps: int
    a_taps: tuple[int, ...]
    """The walk over the first element of each run in a row of A."""
    run: int
    """How many contiguous elements each run has. The depth of the product is `taps * run`."""
    columns: int


def filter_shape(shape: Sequence[int]) -> Sequence[int]:
    """Return the shape of convolution weights, or raise `ArgumentError` if its rank is not 4."""
    if len(shape) != 4:
        raise ArgumentError(f"convolution weights have shape {list(shape)}; give them rank 4")
    return shape


def from_filters_last(shape: Sequence[int]) -> list[UnpackStep]:
    """Return the steps that turn elements in the order of `FILTERS_LAST` into weights of this shape."""
    filters, channels, height, width = filter_shape(shape)
    return [("reshape", height, width, channels, filters), ("transpose", 3, 2, 0, 1)]


FILTERS_LAST = Format(
    "HWCF",
    lambda shape: math.prod(filter_shape(shape)),
    unpacking=lambda spec: [("view", spec.dtype.name), *from_filters_last(spec.shape)],
)
"""Convolution weights as the rows of B: by height, width and channel, with a column for each filter."""


def matmul_product(call: OpCall, matrix_size: int) -> Product:
    """Return a call of MatMul as a product. `matrix_size` is how many elements each matrix of B takes."""
    (a, b, *_), (c,) = call.inputs, call.outputs
    *b_batch, depth, columns = b.shape if len(b.shape) > 1 else (b.size, 1)
    a_batches: tuple[int, ...]
    b_batches: tuple[int, ...]
    if math.prod(b_batch) == 1:  # then all rows of all of A's matrices are one tall matrix
        rows, a_batches, b_batches = c.size // columns, (1, 0), (1, 0)
    else:
        rows = math.prod(a.shape[-2:-1])
        batch = c.shape[: max(len(a.shape), len(b.shape)) - 2]
        a_batches = walk(batch, [step * rows * depth for step in broadcast(a.shape[:-2], len(batch))])
        b_batches = walk(batch, [step * matrix_size for step in broadcast(b.shape[:-2], len(batch))])
    return Product(
        batches=c.size // (rows * columns),
        a_batches=a_batches,
        b_batches=b_batches,
        c_batch_step=rows * columns,
        bias_batch_step=0,
        rows=rows,
        a_rows=(rows, depth),
        c_row_step=columns,
        taps=1,
        a_taps=(1, 0),
        run=depth,
        columns=columns,
    )


def conv_product(call: OpCall, x: Operand, y: Operand, matrix_size: int) -> Product:
    """Return a call of Conv2D as a product, from padded NHWC `x` to NHWC `y`. Each group is one batch."""
    attrs, groups = call.attrs, call.attrs["groups"]
    filters, channels, height, width = call.inputs[1].shape
    per_image, per_line, per_pixel, _ = contiguous(x.shape)
    (down, across), (tap_down, tap_across) = attrs["strides"], attrs["dilations"]
    if groups == 1 and tap_across == 1:  # then each line of the window is one run
        width, channels = 1, width * channels
    return Product(
        batches=groups,
        a_batches=(groups, channels),
        b_batches=(groups, matrix_size),
        c_batch_step=filters // groups,
        bias_batch_step=filters // groups,
        rows=y.size // filters,
        a_rows=walk(y.shape[:3], (per_image, down * per_line, across * per_pixel)),
        c_row_step=filters,
        taps=height * width,
        a_taps=walk((height, width), (tap_down * per_line, tap_across * per_pixel)),
        run=channels,
        columns=filters // groups,
    )


def _multiply(
    call: OpCall, a: Operand, b: Operand, residual: Operand | None, c: Operand, product: Product
) -> Tiling:
    # ReLU leaves unsigned integers as they are, and a kernel would take a large uint64 for negative.
    activation = (0,) if c.dtype.kind == "u" else activation_arguments(call)
    buffers = a, b, call.inputs[2] or nothing(a), residual or nothing(a), c
    blocks = block_count(call.device, c.size * product.taps * product.run)
    return Tiling(block_dim=blocks, args=(*buffers, *product, *activation))


def _tile_matmul(call: OpCall) -> list[Tiling]:
    (a, b, _, residual, *_), (c,) = call.inputs, call.outputs
    return [_multiply(call, a, b, residual, c, matmul_product(call, math.prod(b.shape[-2:])))]


def _put_filters_last(copier: Copier, call: OpCall, w: Operand, rows: Operand, groups: int) -> list[Tiling]:
    filters, channels, height, width = w.shape
    source = replace(w, shape=(groups, filters // groups, channels, height * width))
    target = replace(rows, shape=(groups, height * width, channels, filters // groups))
    return copier.copy(call.device, target.shape, permuted(source, (0, 3, 2, 1)), whole(target))


def _tile_trans_data(copier: Copier, call: OpCall) -> list[Tiling]:
    return _put_filters_last(copier, call, call.inputs[0], call.outputs[0], 1)


def filters_last(copier: Copier, call: OpCall, w: Operand, groups: int) -> tuple[Operand, list[Tiling]]:
    """Return convolution weights as a matrix for each group, and the launch that reorders them, if any."""
    if w.format is not ND:
        return w, []
    rows = call.workspace(w.size, w.dtype)
    return rows, _put_filters_last(copier, call, w, rows, groups)


def _tile_conv(copier: Copier, call: OpCall) -> list[Tiling]:
    (x, w, _, residual, *_), images, groups = call.inputs, ChannelsLast(call, copier), call.attrs["groups"]
    x, residual = images.input(x, call.attrs["pads"]), residual and images.input(residual)
    rows, packing = filters_last(copier, call, w, groups)
    product = conv_product(call, x, images.output, w.size // groups)
    return images.around([*packing, _multiply(call, x, rows, residual, images.output, product)])


def implementations(access: Access, copier: Copier) -> Iterator[Implementation]:
    def on_vectors(activation: Activation) -> dict[int, Kernel]:
        return {0: gemm.vector_kernel(access, activation)}

    def with_convolutions(matmul: Implementation) -> Iterator[Implementation]:
        with_copies = {**matmul.kernels, FRAME: clear_frame, **copier.kernels}
        conv = replace(matmul, op_type="Conv2D", kernels=with_copies, tiling=partial(_tile_conv, copier))
        yield from (matmul, conv, replace(conv, formats={"w": FILTERS_LAST}, attrs={"groups": 1}))

    matmul: dict[str, Any] = {"op_type": "MatMul", "tiling": _tile_matmul}
    yield from with_convolutions(
        ProductImplementation(
            dtypes=VECTOR_DTYPES, kernels=on_vectors(BY_ATTRIBUTE), kernels_with=on_vectors, **matmul
        )
    )
    yield from with_convolutions(
        Implementation(dtypes=FLOAT64, kernels={0: gemm.scalar_kernel(is_float=True)}, **matmul)
    )
    yield Implementation(dtypes=INTEGERS, kernels={0: gemm.scalar_kernel(is_float=False)}, **matmul)
    yield Implementation(
        op_type="TransData",
        kernels=copier.kernels,
        tiling=partial(_tile_trans_data, copier),
        attrs={"format": FILTERS_LAST},
    )
