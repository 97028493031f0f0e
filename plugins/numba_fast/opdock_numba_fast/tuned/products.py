"""MatMul, Conv2D and their packed weights: the tilings that choose a kernel for each shape."""

import enum
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import opdock as od
from opdock.library.dtypes import VECTOR_DTYPES
from opdock.library.epilogues import BY_ATTRIBUTE, Activation, ProductImplementation, activation_arguments
from opdock.library.images import FRAME, ChannelsLast, clear_frame, nhwc_shape
from opdock.library.launches import BLOCKS_PER_CORE, block_count, nothing
from opdock.library.products import Product, conv_product, from_filters_last, matmul_product
from opdock.library.strides import ceil_div
from opdock.plugin import ND, DeviceInfo, Format, Implementation, Operand, UnpackStep
from opdock_numba_fast import machine
from opdock_numba_fast.tuned import (
    depthwise,
    gemm,
    plain_products,
    plane_bands,
    planes,
    recurrent,
    sliding,
    winograd,
)
from opdock_numba_fast.tuned.copies import COPIER
from opdock_numba_fast.tuned.matrices import Matrices, as_stored, filters, from_panels, right_factor
from opdock_numba_fast.tuned.modes import FAST
from opdock_numba_fast.tuned.tiles import MULTIPLIES_PER_ELEMENT, TILE_ROWS

MULTIPLIES_PER_TRANSPOSED = 16
"""About this many multiplications take as long as transposing one element."""
MULTIPLIES_PER_STAGED = 4
"""About this many take as long as copying one element into or out of local memory."""
SHALLOW, SHALLOW_ROWS = 64, 4 * TILE_ROWS
"""Up to this depth the stores set the pace. If panels then share cache lines of the result, a chunk has only
so many rows, so that those lines are still in the first-level cache for the next panel."""
ROWS_PER_CORE = 48
"""With fewer rows than this, a core does too little with each panel that it fetches."""


class Key(enum.IntEnum):
    """The kernels of `winograd`, `planes`, `depthwise` and `sliding` have keys of their own."""

    GEMM = 0
    PACK = 1
    GEMM_PACKING = 3
    DOT = 4
    ONE_ROW = 5


Kernels = dict[int, od.Kernel]
KernelMaker = Callable[[int, Activation], Kernels]
"""It gives the kernels that end with an activation, for panels of so many vectors."""


@cache
def _for_panels(vectors: int, activation: Activation) -> Kernels:
    return {Key.GEMM: gemm.gemm_kernel(vectors, activation)}


def _for_plain_rows(vectors: int, activation: Activation) -> Kernels:
    return _for_panels(vectors, activation) | {
        Key.GEMM_PACKING: gemm.gemm_kernel(vectors, activation, packs=True),
        Key.DOT: plain_products.one_column_kernel(activation),
        Key.ONE_ROW: plain_products.one_row_kernel(activation),
    }


@cache
def _for_filters(vectors: int, activation: Activation) -> Kernels:
    direct = planes.kernels(vectors, activation) | depthwise.kernels(vectors, activation)
    return _for_panels(vectors, activation) | direct | sliding.kernels(vectors, activation)


@cache
def _for_filters_with_winograd(vectors: int, activation: Activation) -> Kernels:
    return _for_filters(vectors, activation) | {
        winograd.MULTIPLY: winograd.multiply_kernel(vectors, activation)
    }


class Products:
    """The kernels and formats for one vector width."""

    def __init__(self, width: int) -> None:
        self._vectors = machine.tile_vectors(width)
        self._panel_width = self._vectors * width
        self._packing: Kernels = {Key.PACK: gemm.pack_kernel(self._vectors)}
        self._panels = Format(
            f"PANELS_{self._panel_width}",
            lambda shape: self._packed_size(right_factor(shape)),
            unpacking=self._unpack_factor,
        )
        self._narrow_panels = Format(
            f"BFLOAT16_PANELS_{self._panel_width}",
            lambda shape: self._packed_size(right_factor(shape)) // 2,
            holds_bfloat16=True,
            unpacking=self._unpack_factor,
        )
        # A group that begins in the middle of a panel reads whole vectors, and so past the last row's end.
        self._filter_panels = Format(
            f"FILTER_PANELS_{self._panel_width}",
            lambda shape: self._packed_size(filters(shape)) + self._panel_width * bool(math.prod(shape)),
            unpacking=self._unpack_filters,
        )

    def implementations(self) -> Iterator[Implementation]:
        """Yield the operators for plain and for packed weights, and the conversions that pack those."""

        def implement(make_kernels: KernelMaker, others: Kernels, **fields: Any) -> Implementation:
            kernels_with = partial(make_kernels, self._vectors)
            fields = {"dtypes": VECTOR_DTYPES, "kernels": kernels_with(BY_ATTRIBUTE) | others, **fields}
            return ProductImplementation(kernels_with=kernels_with, **fields)

        matmul = partial(implement, op_type="MatMul", tiling=self._tile_matmul)
        yield matmul(_for_plain_rows, self._packing)
        yield matmul(_for_panels, {}, formats={"b": self._narrow_panels}, dtypes=["float32"])
        yield matmul(_for_panels, {}, formats={"b": self._panels})
        yield from recurrent.implementations(self._vectors, self._panels)
        copies, packed = COPIER.kernels | {FRAME: clear_frame}, {"w": self._filter_panels}
        conv = partial(implement, _for_filters, op_type="Conv2D", tiling=self._tile_conv)
        yield from (conv(copies | self._packing), conv(copies, formats=packed))
        fast = partial(
            implement,
            _for_filters_with_winograd,
            op_type="Conv2D",
            dtypes=["float32"],
            tiling=self._tile_fast_conv,
            impl_mode=FAST,
        )
        copies |= {winograd.SPREAD: winograd.winograd_spread}
        yield from (fast(copies | self._packing), fast(copies, formats=packed))
        for format in (self._panels, self._narrow_panels, self._filter_panels):
            yield Implementation(
                op_type="TransData",
                dtypes=VECTOR_DTYPES,
                kernels=self._packing,
                tiling=self._tile_trans_data,
                attrs={"format": format},
            )

    def _matrix_size(self, matrices: Matrices) -> int:
        return matrices.depth * ceil_div(matrices.columns, self._panel_width) * self._panel_width

    def _packed_size(self, matrices: Matrices) -> int:
        return matrices.batches * self._matrix_size(matrices)

    def _unpack_factor(self, spec: od.TensorSpec) -> list[UnpackStep]:
        return [*from_panels(right_factor(spec.shape), self._panel_width, spec), ("reshape", *spec.shape)]

    def _unpack_filters(self, spec: od.TensorSpec) -> list[UnpackStep]:
        return [*from_panels(filters(spec.shape), self._panel_width, spec), *from_filters_last(spec.shape)]

    def _pack(self, call: od.OpCall, b: Operand, packed: Operand, format: Format) -> od.Tiling:
        matrices = filters(b.shape) if format is self._filter_panels else right_factor(b.shape)
        places = matrices.starts, matrices.rows, matrices.depth, matrices.columns, matrices.column_step
        blocks = block_count(call.device, self._packed_size(matrices))
        return od.Tiling(key=Key.PACK, block_dim=blocks, args=(b, packed, *places))

    def _packed(self, call: od.OpCall, format: Format) -> tuple[Operand, list[od.Tiling]]:
        """Return a call's second input in panels, and the launch that packs it, if any."""
        if (b := call.inputs[1]).format is not ND or not b.size:
            return as_stored(b), []
        packed = call.workspace(format.stored_size(b.shape), b.dtype)
        return packed, [self._pack(call, b, packed, format)]

    def _multiply(
        self, call: od.OpCall, a: Operand, b: Operand, residual: Operand | None, c: Operand, product: Product
    ) -> od.Tiling:
        # Groups begin at multiples of their filters, so at most a panel less the common divisor into a panel.
        common = math.gcd(product.bias_batch_step, self._panel_width)
        skew = self._panel_width - common if product.batches > 1 else 0
        across = ceil_div(skew + product.columns, self._panel_width)
        panels, depth = product.batches * across, product.taps * product.run
        blocks = block_count(call.device, c.size * max(depth // MULTIPLIES_PER_ELEMENT, 1))
        keeps_rows = _keeps_rows(call, b, product)
        chunk_rows = _chunk_rows(call.device, product, panels, blocks, keeps_rows)
        units = panels * ceil_div(product.rows, chunk_rows)
        # Neighbouring units go to one core, so let them share the larger of the two factors.
        by_panel = not keeps_rows and product.columns > product.rows
        buffers = a, b, call.inputs[2] or nothing(a), residual or nothing(a), c
        args = *buffers, *product, across, chunk_rows, by_panel, *activation_arguments(call)
        return od.Tiling(
            key=Key.GEMM, block_dim=1 if blocks == 1 else min(units, blocks * BLOCKS_PER_CORE), args=args
        )

    def _tile_trans_data(self, call: od.OpCall) -> list[od.Tiling]:
        (x,), (y,) = call.inputs, call.outputs
        return [self._pack(call, x, as_stored(y), y.format)]

    def _tile_matmul(self, call: od.OpCall) -> list[od.Tiling]:
        (a, b, _, residual, *_), (c,) = call.inputs, call.outputs
        matrices = right_factor(b.shape)
        if b.format is ND:
            plain = matmul_product(call, matrices.depth * matrices.columns)
            if plain.columns == 1 and plain.run >= call.device.vector_width:
                return [_dot_rows(call, plain)]
            if plain.rows == 1:
                return [_scale_rows(call, plain)]
            if plain.rows <= gemm.MAX_ROWS or matrices.batches > 1:
                return [replace(self._multiply(call, a, b, residual, c, plain), key=Key.GEMM_PACKING)]
        packed, packing = self._packed(call, self._panels)
        product = matmul_product(call, self._matrix_size(matrices))
        return [*packing, self._multiply(call, a, packed, residual, c, product)]

    def _tile_conv(self, call: od.OpCall) -> list[od.Tiling]:
        (x, w, _, residual, *_), groups = call.inputs, call.attrs["groups"]
        (packed, packing), images = (
            self._packed(call, self._filter_panels),
            partial(ChannelsLast, call, COPIER),
        )
        if groups > 1 and w.shape[:2] == (groups, 1):
            if call.attrs["layout"] == "NCHW" and (launch := depthwise.on_channels_first(call, packed)):
                return [*packing, launch]
            copies = images()
            launch = depthwise.on_channels_last(
                call, copies.input(x), packed, residual and copies.input(residual), copies.output
            )
            return copies.around([*packing, launch])
        if band := _band_for_planes(call):
            return [*packing, planes.launch(call, packed, band)]
        copies = images()
        if shape := sliding.shape_for(call, self._vectors):
            x, residual = copies.input(x), residual and copies.input(residual)
            return copies.around([*packing, sliding.launch(call, shape, x, packed, residual, copies.output)])
        x, residual = copies.input(x, call.attrs["pads"]), residual and copies.input(residual)
        product = conv_product(call, x, copies.output, 0)
        return copies.around([*packing, self._multiply(call, x, packed, residual, copies.output, product)])

    def _tile_fast_conv(self, call: od.OpCall) -> list[od.Tiling]:
        if call.attrs["groups"] > 1 or not winograd.pays(call, nhwc_shape(call, call.outputs[0])):
            return self._tile_conv(call)
        (x, _, _, residual, *_), images = call.inputs, ChannelsLast(call, COPIER)
        x, residual = images.input(x), residual and images.input(residual)
        packed, packing = self._packed(call, self._filter_panels)
        launches = winograd.launches(call, x, packed, residual, images.output, self._panel_width)
        return images.around([*packing, *launches])


def _band_for_planes(call: od.OpCall) -> plane_bands.Band | None:
    """Return how `planes` would cut a convolution, if that should be faster than `gemm`."""
    (x, w, *_), (y,), width = call.inputs, call.outputs, call.device.vector_width
    per_group, is_nhwc = w.shape[0] // call.attrs["groups"], call.attrs["layout"] == "NHWC"
    if (is_nhwc and 2 * per_group > width) or not (band := plane_bands.band_of(call)):
        return None
    # Both costs count the multiplications of one image, and other work by how many it would take as long.
    depth, elements = math.prod(w.shape[1:]), math.prod(x.shape[1:]) + math.prod(y.shape[1:])
    lanes = ceil_div(per_group, width) * width * call.attrs["groups"]
    of_gemm = math.prod(nhwc_shape(call, y)[1:3]) * lanes * depth
    of_planes = plane_bands.computed_pixels(call, band) * w.shape[0] * depth
    if is_nhwc:
        of_planes += MULTIPLIES_PER_TRANSPOSED * elements
    else:
        of_gemm += (MULTIPLIES_PER_TRANSPOSED - MULTIPLIES_PER_STAGED) * elements
    return band if of_planes < of_gemm else None


def _keeps_rows(call: od.OpCall, b: Operand, product: Product) -> bool:
    """Return whether each core should keep some rows of A in its own cache, and go through all of B.

    That suits a layer on many rows, whose weights stay in the shared cache. A core then also reads mostly the
    rows that it wrote in the layer before.
    """
    has_rows_for_all = product.rows >= ROWS_PER_CORE * call.device.cores
    return product.batches == 1 and has_rows_for_all and b.nbytes <= call.device.cache_bytes // 8


def _chunk_rows(device: DeviceInfo, product: Product, panels: int, blocks: int, keeps_rows: bool) -> int:
    """Return how many rows of A a unit of work takes."""
    most_rows = gemm.MAX_ROWS // 2 if keeps_rows else gemm.MAX_ROWS
    if keeps_rows and product.columns % device.vector_width and product.taps * product.run <= SHALLOW:
        most_rows = min(most_rows, SHALLOW_ROWS)
    # If the panels are too few to keep every core busy, cut the rows further, evenly for all cores.
    chunks = max(ceil_div(product.rows, most_rows), ceil_div(blocks, panels))
    if keeps_rows:
        chunks += -chunks % device.cores
    elif chunks > 1 and panels * chunks < device.cores * BLOCKS_PER_CORE**2:
        chunks += -chunks % (device.cores // math.gcd(panels, device.cores))
    return ceil_div(product.rows, chunks * TILE_ROWS) * TILE_ROWS


def _dot_rows(call: od.OpCall, product: Product) -> od.Tiling:
    (a, b, bias, residual, *_), (c,) = call.inputs, call.outputs
    buffers = a, b, bias or nothing(a), residual or nothing(a), c
    args = (
        *buffers,
        product.a_batches,
        product.b_batches,
        product.rows,
        product.run,
        *activation_arguments(call),
    )
    return od.Tiling(key=Key.DOT, block_dim=block_count(call.device, c.size * product.run, c.size), args=args)


def _scale_rows(call: od.OpCall, product: Product) -> od.Tiling:
    (a, b, bias, residual, *_), (c,), width = call.inputs, call.outputs, call.device.vector_width
    buffers = a, b, bias or nothing(a), residual or nothing(a), c
    blocks = block_count(call.device, c.size * product.run)
    # Memory gives long strips soonest, so cut no more than the cores need.
    cuts = ceil_div(min(blocks, call.device.cores), product.batches)
    cuts *= ceil_div(product.columns, cuts * plain_products.ROW_STRIP)
    strip = ceil_div(product.columns, cuts * width) * width
    shape = product.a_batches, product.b_batches, product.run, product.columns, strip
    units = product.batches * ceil_div(product.columns, strip)
    return od.Tiling(
        key=Key.ONE_ROW, block_dim=min(blocks, units), args=(*buffers, *shape, *activation_arguments(call))
    )
