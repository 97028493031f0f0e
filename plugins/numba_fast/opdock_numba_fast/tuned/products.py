"""MatMul, Conv2D and their packed weights: the tiling that maps each onto the one GEMM kernel."""

import enum
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import opdock as od
from opdock.library.dtypes import VECTOR_DTYPES
from opdock.library.gemm import ACTIVATIONS
from opdock.library.images import FRAME, ChannelsLast, clear_frame, nhwc_shape
from opdock.library.launches import BLOCKS_PER_CORE, block_count, nothing
from opdock.library.products import Product, conv_product, matmul_product
from opdock.library.strides import ceil_div
from opdock.plugin import ND, Format, Implementation, Operand
from opdock_numba_fast import machine
from opdock_numba_fast.tuned import gemm, plain_products, pooling, winograd
from opdock_numba_fast.tuned.copies import COPIER
from opdock_numba_fast.tuned.matrices import Matrices, as_stored, filters, right_factor
from opdock_numba_fast.tuned.modes import FAST

MULTIPLIES_PER_ELEMENT = 8
"""About this many multiplications take as long as one element of an elementwise operator."""
ROWS_PER_CORE = 48
"""With fewer rows than this, a core does too little with each panel that it fetches."""


class Key(enum.IntEnum):
    GEMM = 0
    PACK = 1
    DEPTHWISE = 2
    GEMM_PACKING = 3
    DOT = 4
    ONE_ROW = 5


class Products:
    """The kernels and formats for one vector width."""

    def __init__(self, width: int) -> None:
        vectors = machine.tile_vectors(width)
        self._panel_width = vectors * width
        self._multiplying: dict[int, od.Kernel] = {Key.GEMM: gemm.gemm_kernel(vectors)}
        self._packing: dict[int, od.Kernel] = {Key.PACK: gemm.pack_kernel(vectors)}
        self._on_plain_rows: dict[int, od.Kernel] = {
            Key.GEMM_PACKING: gemm.gemm_kernel(vectors, packs=True),
            Key.DOT: plain_products.dot_rows,
            Key.ONE_ROW: plain_products.scale_rows,
        }
        self._winograd: dict[int, od.Kernel] = {
            winograd.SPREAD: winograd.winograd_spread,
            winograd.MULTIPLY: winograd.multiply_kernel(vectors),
        }
        self._panels = Format(
            f"PANELS_{self._panel_width}", lambda shape: self._packed_size(right_factor(shape))
        )
        self._narrow_panels = Format(
            f"BFLOAT16_PANELS_{self._panel_width}",
            lambda shape: self._packed_size(right_factor(shape)) // 2,
            holds_bfloat16=True,
        )
        self._filter_panels = Format(
            f"FILTER_PANELS_{self._panel_width}", lambda shape: self._packed_size(filters(shape))
        )

    def implementations(self) -> Iterator[Implementation]:
        implement = partial(Implementation, dtypes=VECTOR_DTYPES)
        matmul = partial(implement, op_type="MatMul", tiling=self._tile_matmul)
        yield matmul(kernels=self._multiplying | self._packing | self._on_plain_rows)
        yield matmul(kernels=self._multiplying, formats={"b": self._narrow_panels}, dtypes=["float32"])
        yield matmul(kernels=self._multiplying, formats={"b": self._panels})
        conv = partial(implement, op_type="Conv2D", tiling=self._tile_conv)
        conv_kernels = self._multiplying | COPIER.kernels | {FRAME: clear_frame}
        yield conv(kernels=conv_kernels | self._packing | {Key.DEPTHWISE: pooling.depthwise})
        yield conv(kernels=conv_kernels, formats={"w": self._filter_panels}, attrs={"groups": 1})
        fast = partial(
            conv, dtypes=["float32"], tiling=self._tile_fast_conv, impl_mode=FAST, attrs={"groups": 1}
        )
        fast_kernels = conv_kernels | self._winograd
        yield fast(kernels=fast_kernels | self._packing)
        yield fast(kernels=fast_kernels, formats={"w": self._filter_panels})
        for format in (self._panels, self._narrow_panels, self._filter_panels):
            yield implement(
                op_type="TransData",
                kernels=self._packing,
                tiling=self._tile_trans_data,
                attrs={"format": format},
            )

    def _matrix_size(self, matrices: Matrices) -> int:
        return matrices.depth * ceil_div(matrices.columns, self._panel_width) * self._panel_width

    def _packed_size(self, matrices: Matrices) -> int:
        return matrices.batches * self._matrix_size(matrices)

    def _pack(self, call: od.OpCall, b: Operand, matrices: Matrices, packed: Operand) -> od.Tiling:
        args = (
            b,
            packed,
            matrices.starts,
            matrices.rows,
            matrices.depth,
            matrices.columns,
            matrices.column_step,
        )
        return od.Tiling(
            key=Key.PACK, block_dim=block_count(call.device, self._packed_size(matrices)), args=args
        )

    def _packed(self, call: od.OpCall, b: Operand, matrices: Matrices) -> tuple[Operand, list[od.Tiling]]:
        if b.format is not ND or not b.size:
            return as_stored(b), []
        packed = call.workspace(self._packed_size(matrices), b.dtype)
        return packed, [self._pack(call, b, matrices, packed)]

    def _multiply(
        self, call: od.OpCall, a: Operand, b: Operand, residual: Operand | None, c: Operand, product: Product
    ) -> od.Tiling:
        panels = product.batches * ceil_div(product.columns, self._panel_width)
        blocks = block_count(
            call.device, c.size * max(product.taps * product.run // MULTIPLIES_PER_ELEMENT, 1)
        )
        # If the panels are too few to keep every core busy, cut the rows further, evenly for all cores.
        keeps_rows = _keeps_rows(call, b, product)
        most_rows = gemm.MAX_ROWS // 2 if keeps_rows else gemm.MAX_ROWS
        chunks = max(ceil_div(product.rows, most_rows), ceil_div(blocks, panels))
        if keeps_rows:
            chunks = ceil_div(chunks, call.device.cores) * call.device.cores
        elif chunks > 1 and panels * chunks < call.device.cores * BLOCKS_PER_CORE**2:
            chunks += -chunks % (call.device.cores // math.gcd(panels, call.device.cores))
        chunk_rows = ceil_div(product.rows, chunks * gemm.TILE_ROWS) * gemm.TILE_ROWS
        units = panels * ceil_div(product.rows, chunk_rows)
        # Neighbouring units go to one core, so let them share the larger of the two factors.
        by_panel = not keeps_rows and product.columns > product.rows
        activation = ACTIVATIONS.index(call.attrs["activation"])
        buffers = a, b, call.inputs[2] or nothing(a), residual or nothing(a), c
        args = *buffers, *product, chunk_rows, by_panel, activation
        return od.Tiling(
            key=Key.GEMM, block_dim=1 if blocks == 1 else min(units, blocks * BLOCKS_PER_CORE), args=args
        )

    def _tile_trans_data(self, call: od.OpCall) -> list[od.Tiling]:
        (x,), (y,) = call.inputs, call.outputs
        matrices = filters(x.shape) if y.format is self._filter_panels else right_factor(x.shape)
        return [self._pack(call, x, matrices, as_stored(y))]

    def _tile_matmul(self, call: od.OpCall) -> list[od.Tiling]:
        (a, b, _, residual), (c,) = call.inputs, call.outputs
        matrices = right_factor(b.shape)
        if b.format is ND:
            plain = matmul_product(call, matrices.depth * matrices.columns)
            if plain.columns == 1 and plain.run >= call.device.vector_width:
                return [_dot_rows(call, plain)]
            if plain.rows == 1:
                return [_scale_rows(call, plain)]
            if plain.rows <= gemm.MAX_ROWS:
                return [replace(self._multiply(call, a, b, residual, c, plain), key=Key.GEMM_PACKING)]
        packed, packing = self._packed(call, b, matrices)
        product = matmul_product(call, self._matrix_size(matrices))
        return [*packing, self._multiply(call, a, packed, residual, c, product)]

    def _tile_conv(self, call: od.OpCall) -> list[od.Tiling]:
        (x, w, _, residual), groups = call.inputs, call.attrs["groups"]
        if groups > 1 and w.shape[:2] == (groups, 1):
            return pooling.tile_depthwise(call, Key.DEPTHWISE)
        images, matrices = ChannelsLast(call, COPIER), filters(w.shape, groups)
        x, residual = images.input(x, call.attrs["pads"]), residual and images.input(residual)
        product = conv_product(call, x, images.output, self._matrix_size(matrices))
        packed, packing = self._packed(call, w, matrices)
        return images.around([*packing, self._multiply(call, x, packed, residual, images.output, product)])

    def _tile_fast_conv(self, call: od.OpCall) -> list[od.Tiling]:
        if not winograd.pays(call, nhwc_shape(call, call.outputs[0])):
            return self._tile_conv(call)
        (x, w, _, residual), images = call.inputs, ChannelsLast(call, COPIER)
        x, residual = images.input(x), residual and images.input(residual)
        packed, packing = self._packed(call, w, filters(w.shape))
        launches = winograd.launches(call, x, packed, residual, images.output, self._panel_width)
        return images.around([*packing, *launches])


def _keeps_rows(call: od.OpCall, b: Operand, product: Product) -> bool:
    """Return whether each core should keep some rows of A in its own cache, and go through all of B.

    That suits a dense layer on many rows, whose weights stay in the shared cache. A core then also reads
    mostly the rows that it wrote in the layer before.
    """
    is_dense_layer = b.format is not ND and len(b.shape) <= 2 and product.batches == 1
    has_rows_for_all = product.rows >= ROWS_PER_CORE * call.device.cores
    return is_dense_layer and has_rows_for_all and b.nbytes <= call.device.cache_bytes // 8


def _dot_rows(call: od.OpCall, product: Product) -> od.Tiling:
    (a, b, bias, residual), (c,) = call.inputs, call.outputs
    buffers = a, b, bias or nothing(a), residual or nothing(a), c
    activation = ACTIVATIONS.index(call.attrs["activation"])
    args = *buffers, product.a_batches, product.b_batches, product.rows, product.run, activation
    return od.Tiling(key=Key.DOT, block_dim=block_count(call.device, c.size * product.run, c.size), args=args)


def _scale_rows(call: od.OpCall, product: Product) -> od.Tiling:
    (a, b, bias, residual), (c,), width = call.inputs, call.outputs, call.device.vector_width
    buffers = a, b, bias or nothing(a), residual or nothing(a), c
    blocks = block_count(call.device, c.size * product.run)
    # Memory gives long strips soonest, so cut no more than the cores need.
    cuts = ceil_div(min(blocks, call.device.cores), product.batches)
    cuts *= ceil_div(product.columns, cuts * plain_products.ROW_STRIP)
    strip = ceil_div(product.columns, cuts * width) * width
    activation = ACTIVATIONS.index(call.attrs["activation"])
    args = *buffers, product.a_batches, product.b_batches, product.run, product.columns, strip, activation
    units = product.batches * ceil_div(product.columns, strip)
    return od.Tiling(key=Key.ONE_ROW, block_dim=min(blocks, units), args=args)
