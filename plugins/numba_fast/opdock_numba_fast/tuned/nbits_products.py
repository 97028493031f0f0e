"""Tile MatMulBlockQuantized for the kernels of `nbits_gemm`, and pack its weights, scales and zero points."""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import opdock as od
from opdock.library.access import DIRECT
from opdock.library.launches import block_count, nothing
from opdock.library.quantised import nbits_products as portable
from opdock.library.strides import ceil_div
from opdock.plugin import ND, Format, Implementation, Operand, UnpackStep
from opdock_numba_fast import machine
from opdock_numba_fast.tuned import gemm, nbits_gemm
from opdock_numba_fast.tuned.matrices import as_stored, from_panels, right_factor

TILE_ROWS = 4
MAX_ROW_LENGTH = 2**16
"""A longer row of floats is not copied to local memory, and takes the kernel for several rows."""
MULTIPLIES_PER_ELEMENT = 8
"""About this many multiplications take as long as one element of an elementwise operator."""
WORD_BYTES = 4


class Key(enum.IntEnum):
    QUANTISED_ROW = 0
    QUANTISED_ROWS = 1
    FLOAT_ROW = 2
    FLOAT_ROWS = 3
    PACK_WORDS = 4
    PACK_SCALES = 5


class NBitsProducts:
    """The kernels and formats for one vector width."""

    def __init__(self, width: int) -> None:
        self._vectors = machine.tile_vectors(width)
        self._panel_width = self._vectors * width
        self._word_panels = {
            bits: Format(
                f"WORD_PANELS_{bits}x{self._panel_width}",
                self._stored_size,
                unpacking=partial(self._unpack_words, bits),
            )
            for bits in portable.BITS
        }
        self._scale_panels = Format(
            f"SCALE_PANELS_{self._panel_width}", self._stored_size, unpacking=self._unpack_scales
        )
        self._narrow_scale_panels = Format(
            f"BFLOAT16_SCALE_PANELS_{self._panel_width}",
            lambda shape: self._stored_size(shape) // 2,
            holds_bfloat16=True,
            unpacking=self._unpack_scales,
        )

    def implementations(self) -> Iterator[Implementation]:
        """Yield the operator for each choice of packed inputs, and the conversions that pack those."""
        for_scales = {Key.PACK_SCALES.value: gemm.pack_kernel(self._vectors)}
        scale_formats = self._narrow_scale_panels, self._scale_panels
        convert = partial(Implementation, op_type="TransData", tiling=self._tile_trans_data)
        yield from (convert(kernels=for_scales, attrs={"format": format}) for format in scale_formats)
        quantising = {portable.QUANTISE: portable.quantise_kernel(DIRECT)}
        for bits, word_panels in self._word_panels.items():
            for_words = {Key.PACK_WORDS.value: nbits_gemm.pack_kernel(self._vectors, bits)}
            yield convert(kernels=for_words, attrs={"format": word_panels})
            kernels = for_words | for_scales | quantising | self._multiplying_kernels(bits)
            for formats in itertools.product((ND, word_panels), *[(ND, *scale_formats)] * 2):
                named = zip(("b", "scales", "zero_points"), formats, strict=True)
                yield Implementation(
                    op_type="MatMulBlockQuantized",
                    kernels=kernels,
                    tiling=self._tile,
                    formats={name: format for name, format in named if format is not ND},
                    attrs={"bits": bits},
                )

    def _multiplying_kernels(self, bits: int) -> dict[int, od.Kernel]:
        return {
            Key.QUANTISED_ROW: nbits_gemm.quantised_kernel(1, self._vectors, bits),
            Key.QUANTISED_ROWS: nbits_gemm.quantised_kernel(TILE_ROWS, self._vectors, bits),
            Key.FLOAT_ROW: nbits_gemm.float_row_kernel(self._vectors, bits),
            Key.FLOAT_ROWS: nbits_gemm.float_rows_kernel(self._vectors, bits),
        }

    def _stored_size(self, shape: Sequence[int]) -> int:
        """Return the elements of a tensor whose first axis, of columns, is filled up to whole panels."""
        return ceil_div(math.prod(shape[:1]), self._panel_width) * self._panel_width * math.prod(shape[1:])

    def _unpack_scales(self, spec: od.TensorSpec) -> list[UnpackStep]:
        by_block = right_factor((math.prod(spec.shape[1:]), math.prod(spec.shape[:1])))
        return [
            *from_panels(by_block, self._panel_width, spec),
            ("transpose", 0, 2, 1),
            ("reshape", *spec.shape),
        ]

    def _unpack_words(self, bits: int, spec: od.TensorSpec) -> list[UnpackStep]:
        width, columns, column_bytes = self._panel_width, spec.shape[0], math.prod(spec.shape[1:])
        panels = ceil_div(columns, width)
        return [
            ("reshape", panels, column_bytes // WORD_BYTES, width, WORD_BYTES),
            ("split", bits),
            ("transpose", 0, 2, 1, 4, 3),  # in a word, neighbouring weights lie in neighbouring bytes
            ("reshape", panels * width, column_bytes, 8 // bits),
            ("slice", 0, 0, columns),
            ("join", bits),
            ("reshape", *spec.shape),
        ]

    def _tile_trans_data(self, call: od.OpCall) -> list[od.Tiling]:
        (x,), (y,) = call.inputs, call.outputs
        if y.format not in self._word_panels.values():
            return [_pack_scales(call, x, as_stored(y))]
        if x.dtype != np.uint8 or len(x.shape) != 3 or x.shape[2] % WORD_BYTES:
            raise od.ArgumentError(
                f"b is {x.dtype}{list(x.shape)}; give uint8[columns, blocks, bytes], in whole words"
            )
        return [_pack_words(call, x, y)]

    def _tile(self, call: od.OpCall) -> list[od.Tiling]:
        (a, *weights, _, _), sizes, launches = call.inputs, portable.Sizes.of(call), list[od.Tiling]()
        packed: list[Operand] = []
        for given, pack in zip(weights, (_pack_words, _pack_scales, _pack_scales), strict=True):
            if given and given.format is ND and given.size:
                packed.append(call.workspace(self._stored_size(given.shape), given.dtype))
                launches.append(pack(call, given, packed[-1]))
            else:
                packed.append(as_stored(given) if given else nothing(packed[-1]))
        rows: tuple[Operand, ...] = (a,)
        if call.attrs["quantize_a"]:
            rows, quantising = portable.quantised_rows(call)
            key, launches = (
                Key.QUANTISED_ROW if sizes.rows == 1 else Key.QUANTISED_ROWS,
                launches + quantising,
            )
        else:
            key = Key.FLOAT_ROW if sizes.rows == 1 and sizes.depth <= MAX_ROW_LENGTH else Key.FLOAT_ROWS
        work = call.outputs[0].size * sizes.depth // MULTIPLIES_PER_ELEMENT
        blocks = block_count(call.device, work)
        if sizes.rows == 1:  # memory gives long runs soonest, so cut no more than the cores need
            blocks = min(blocks, call.device.cores)
        args: tuple[Any, ...] = (
            *rows,
            packed[0].view(np.int32),
            *packed[1:],
            *portable.epilogue_arguments(call),
            *sizes,
        )
        return [*launches, od.Tiling(key=key, block_dim=blocks, args=args)]


def _pack_words(call: od.OpCall, b: Operand, packed: Operand) -> od.Tiling:
    args = b.view(np.int32), packed.view(np.int32), math.prod(b.shape[1:]) // WORD_BYTES
    return od.Tiling(key=Key.PACK_WORDS, block_dim=block_count(call.device, b.size), args=args)


def _pack_scales(call: od.OpCall, scales: Operand, packed: Operand) -> od.Tiling:
    """Return the launch that packs a float for each column and block, with a row for each block."""
    columns, blocks = math.prod(scales.shape[:1]), math.prod(scales.shape[1:])
    args = scales, packed, (1, 0), (blocks, 1), blocks, columns, blocks
    return od.Tiling(key=Key.PACK_SCALES, block_dim=block_count(call.device, scales.size), args=args)
