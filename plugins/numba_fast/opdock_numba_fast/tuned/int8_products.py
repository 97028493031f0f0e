"""Tile MatMulInt8 and Conv2DInt8 for the kernels of `int8_gemm`, and pack their weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

import opdock as od
from opdock.library.access import DIRECT
from opdock.library.dtypes import BYTES
from opdock.library.images import ChannelsLast
from opdock.library.launches import BLOCKS_PER_CORE, block_count
from opdock.library.products import Product, conv_product, filter_shape, from_filters_last, matmul_product
from opdock.library.quantised import int8_products as portable
from opdock.library.quantised.depthwise import is_depthwise
from opdock.library.quantised.epilogue import Output, output_of
from opdock.library.quantised.int8_products import SIGN_SHIFT
from opdock.library.strides import ceil_div
from opdock.plugin import ND, Format, Implementation, Operand, UnpackStep
from opdock_numba_fast import machine
from opdock_numba_fast.tuned import int8_gemm
from opdock_numba_fast.tuned.copies import COPIER
from opdock_numba_fast.tuned.int8_gemm import QUAD
from opdock_numba_fast.tuned.matrices import Matrices, filters, right_factor

PACK = 20
"""The tiling key of the kernel that packs. That of a product is its `Output`."""
MULTIPLIES_PER_ELEMENT = 16
"""About this many multiplications of bytes take as long as one element of an elementwise operator."""
UINT8 = np.dtype(np.uint8)


class Int8Products:
    """The kernels and formats for one vector width."""

    def __init__(self, width: int) -> None:
        vectors, has_byte_dot = machine.tile_vectors(width), machine.has_byte_dot()
        # Without such an instruction, the steps of a dot product need registers of their own.
        self._tile_rows = 6 if has_byte_dot else 4
        self._panel_width = vectors * width
        self._kernels: dict[int, od.Kernel] = {
            **{each: int8_gemm.gemm_kernel(self._tile_rows, vectors, each, has_byte_dot) for each in Output},
            portable.PAD: portable.pad_bytes,
        }
        self._packing = {PACK: int8_gemm.pack_kernel(vectors)}
        self._panels, self._filter_panels = (
            Format(
                f"{name}_{self._panel_width}",
                partial(self._stored_size, are_filters),
                unpacking=partial(self._unpacking, are_filters),
            )
            for name, are_filters in (("QUAD_PANELS", False), ("FILTER_QUAD_PANELS", True))
        )

    def implementations(self) -> Iterator[Implementation]:
        """Yield each operator for plain weights and for packed ones, and the conversions between those."""
        implement = partial(Implementation, dtypes=BYTES)
        matmul = partial(implement, op_type="MatMulInt8", tiling=self._tile_matmul)
        yield matmul(kernels=self._kernels | self._packing)
        yield matmul(kernels=self._kernels, formats={"b": self._panels})
        conv = partial(implement, op_type="Conv2DInt8", tiling=self._tile_conv)
        yield conv(
            kernels=self._kernels | self._packing | COPIER.kernels | portable.depthwise_kernels(DIRECT)
        )
        yield conv(
            kernels=self._kernels | COPIER.kernels,
            formats={"w": self._filter_panels},
            attrs={"groups": 1, "dilations": (1, 1)},
        )
        for format in (self._panels, self._filter_panels):
            yield implement(
                op_type="TransData",
                kernels=self._packing,
                tiling=self._tile_trans_data,
                attrs={"format": format},
            )

    def _matrix_bytes(self, columns: int, taps: int, run: int) -> int:
        return ceil_div(columns, self._panel_width) * int8_gemm.panel_bytes(taps, run, self._panel_width)

    def _stored_size(self, are_filters: bool, shape: Sequence[int]) -> int:
        matrices, taps, run = _as_matrices(are_filters, shape)
        return matrices.batches * self._matrix_bytes(matrices.columns, taps, run)

    def _unpacking(self, are_filters: bool, spec: od.TensorSpec) -> list[UnpackStep]:
        (batches, _, columns, _, _), taps, run = _as_matrices(are_filters, spec.shape)
        width, quad = self._panel_width, int8_gemm.QUAD
        panels, quads = ceil_div(columns, width), ceil_div(run, quad)
        return [
            ("reshape", batches, panels, int8_gemm.panel_bytes(taps, run, width)),
            ("slice", 2, quad * width, (1 + taps * quads) * quad * width),  # between the sums and the flags
            ("reshape", batches, panels, taps, quads, width, quad),
            ("transpose", 0, 2, 3, 5, 1, 4),
            ("reshape", batches, taps, quads * quad, panels * width),
            ("slice", 2, 0, run),
            ("slice", 3, 0, columns),
            ("xor", SIGN_SHIFT * (spec.dtype == UINT8)),
            ("view", spec.dtype.name),
            *(from_filters_last(spec.shape) if are_filters else [("reshape", *spec.shape)]),
        ]

    def _pack(
        self, call: od.OpCall, b: Operand, packed: Operand, matrices: Matrices, taps: int, run: int
    ) -> od.Tiling:
        sizes = taps, run, matrices.columns, matrices.column_step, SIGN_SHIFT * (b.dtype == UINT8)
        args = b, packed.view(np.int8), matrices.starts, matrices.rows, *sizes
        return od.Tiling(key=PACK, block_dim=block_count(call.device, b.size), args=args)

    def _tile_trans_data(self, call: od.OpCall) -> list[od.Tiling]:
        (x,), (y,) = call.inputs, call.outputs
        return [self._pack(call, x, y, *_as_matrices(y.format is self._filter_panels, x.shape))]

    def _multiply(
        self,
        call: od.OpCall,
        a: Operand,
        matrices: Matrices,
        residual: Operand | None,
        c: Operand,
        product: Product,
    ) -> list[od.Tiling]:
        """Return the launch of a product of unsigned `a`, after any that packs the call's weights."""
        given_a, b, *_ = call.inputs
        packed, launches = b, []
        if b.format is ND:
            size = matrices.batches * self._matrix_bytes(product.columns, product.taps, product.run)
            packed = call.workspace(size, np.int8)
            launches.append(self._pack(call, b, packed, matrices, product.taps, product.run))
        panels = product.batches * ceil_div(product.columns, self._panel_width)
        work = c.size * max(product.taps * product.run // MULTIPLIES_PER_ELEMENT, 1)
        blocks = block_count(call.device, work)
        # If the panels are too few to keep every core busy, cut the rows further.
        chunks = max(ceil_div(product.rows, int8_gemm.MAX_ROWS), ceil_div(blocks, panels))
        chunk_rows = ceil_div(product.rows, chunks * self._tile_rows) * self._tile_rows
        units = panels * ceil_div(product.rows, chunk_rows)
        # Neighbouring units go to one core, so let them share the larger of the two factors.
        by_panel = product.columns > product.rows
        shifts = SIGN_SHIFT * (given_a.dtype != UINT8), SIGN_SHIFT * (b.dtype == UINT8)
        args = *portable.buffers_of(call, a, packed.view(np.int8), residual, c), *product, *shifts
        block_dim = 1 if blocks == 1 else min(units, blocks * BLOCKS_PER_CORE)
        return [
            *launches,
            od.Tiling(key=output_of(call), block_dim=block_dim, args=(*args, chunk_rows, by_panel)),
        ]

    def _tile_matmul(self, call: od.OpCall) -> list[od.Tiling]:
        (a, b, *_, residual), (c,) = call.inputs, call.outputs
        matrices = right_factor(b.shape)
        rows = replace(a, shape=(1, math.prod(a.shape[:-1]), 1, matrices.depth))
        rows, copying = portable.padded(call, rows, (0, 0, 0, 0), UINT8, spare=-matrices.depth % QUAD)
        product = matmul_product(call, self._matrix_bytes(matrices.columns, 1, matrices.depth))
        return [*copying, *self._multiply(call, rows, matrices, residual, c, product)]

    def _tile_conv(self, call: od.OpCall) -> list[od.Tiling]:
        if is_depthwise(call):
            return portable.tile_conv(COPIER, call)
        (x, w, *_, residual), images = call.inputs, ChannelsLast(call, COPIER)
        # A kernel reads the whole of a run's last quad.
        spare = QUAD - 1 if w.shape[1] % QUAD else 0
        x, copying = portable.padded(call, images.input(x), call.attrs["pads"], UINT8, spare)
        matrices, product = filters(w.shape, call.attrs["groups"]), conv_product(call, x, images.output, 0)
        matrix_bytes = self._matrix_bytes(product.columns, product.taps, product.run)
        product = product._replace(b_batches=(product.batches, matrix_bytes))
        residual = residual and images.input(residual)
        return images.around([*copying, *self._multiply(call, x, matrices, residual, images.output, product)])


def _as_matrices(are_filters: bool, shape: Sequence[int]) -> tuple[Matrices, int, int]:
    """Return weights that are packed ahead as matrices, with the number and length of a column's runs."""
    if not are_filters:
        return (matrices := right_factor(shape)), 1, matrices.depth
    _, channels, height, width = filter_shape(shape)
    return filters(shape), height, width * channels
