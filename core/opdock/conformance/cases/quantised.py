"""Calls of the operators on bytes, and of the product with weights of a few bits."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from hypothesis import strategies as st

from opdock import ops
from opdock.conformance.cases.drawing import SMALL, Case, Drawer, Family, Shape, sizes_of
from opdock.conformance.cases.products import drawn_image
from opdock.library.dtypes import BYTES, VECTOR_DTYPES
from opdock.operators.definition import Array
from opdock.operators.operator import Operator
from opdock.ops.nbits import bit_fields


def _bytes(random: np.random.Generator, shape: Shape, dtype: Any, kind: str = "any") -> Array:
    """Return "any" bytes, "extreme" ones that overflow int16 in pairs, or "small" ones of 7 bits."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if kind == "extreme":
        return np.asarray(random.choice([low, high, high], shape), dtype)
    margin = 64 if kind == "small" else 0
    return np.asarray(random.integers(low + margin, high + 1 - margin, shape), dtype)


def _int8_product(
    op: Operator, d: Drawer, a_shape: Shape, b_shape: Shape, columns: int, attrs: Mapping[str, Any]
) -> Case:
    random, b_dtype = d.generator(), d.one_of(*BYTES)
    a = _bytes(random, a_shape, d.dtype, d.one_of("any", "extreme"))
    b = _bytes(random, b_shape, b_dtype, d.one_of("any", "extreme", "small"))
    by_column = (), (columns,)
    zeros = (
        d.one_of(_bytes(random, (), a.dtype), None),
        d.one_of(None, _bytes(random, d.one_of(*by_column), b_dtype)),
    )
    sums = op.formula(a, b, *zeros, **attrs)
    spread = int(sizes_of(sums).max(initial=1))
    int_bias = random.integers(-spread, spread, columns).astype(np.int32)
    prepack, dtype = (
        d.one_of(None, op._definition.input_names[1]),
        d.one_of("uint8", "float32", "int8", "int32"),
    )
    if dtype == "int32":
        return Case([a, b, *zeros, None, d.one_of(None, int_bias)], attrs, prepack=prepack)
    # Some results saturate, and with a power of two for a scale some are ties.
    gains = d.one_of(
        2.0 ** round(math.log2(200 / spread)), random.uniform(50, 300, d.one_of(*by_column)) / spread
    )
    scale, bias = (
        np.asarray(gains, np.float32),
        d.one_of(int_bias, None, random.normal(0, 9, columns).astype(np.float32)),
    )
    attrs = {
        **attrs,
        "output_dtype": dtype,
        "activation": d.one_of("none", "relu", *["gelu"] * (dtype == "float32")),
    }
    if dtype == "float32":
        residual = d.one_of(None, random.normal(0, 9, sums.shape).astype(np.float32))
        return Case([a, b, *zeros, scale, bias, residual], attrs, 4, 1.0, prepack)
    zero_point, *addend_zero_points = _bytes(random, (3,), dtype).tolist()
    attrs |= {"zero_point": zero_point, "addend_zero_points": tuple(addend_zero_points)}
    attrs |= {"addend_gains": d.one_of((0.5, 0.25), tuple(random.uniform(0, 2, 2).tolist()))}
    residual = d.one_of(None, _bytes(random, sums.shape, dtype))
    return Case([a, b, *zeros, scale, bias, residual], attrs, prepack=prepack)


def _matmul_int8(op: Operator, d: Drawer) -> Case:
    batch = d.one_of((), (), (2,), (3, 2), (0,))
    rows, depth, columns = d.shape(d.most * 8 // max(math.prod(batch), 1), 3, 3)
    a_shape = d.one_of(*[(*d.broadcast_part(batch), rows, depth)] * 4, (depth,))
    return _int8_product(op, d, a_shape, (*d.broadcast_part(batch), depth, columns), columns, {})


def _conv_int8(op: Operator, d: Drawer) -> Case:
    groups, (channels, filters) = d.one_of(1, 1, 1, 2, 3), d.shape(d.most // 20, 2, 2)
    if d.one_of(False, False, False, True):  # depthwise
        groups, channels, filters = max(channels, 1), 1, 1
    x, window, attrs = drawn_image(d, d.one_of(1, 1, 1, 2, 0), channels * groups, 1 if d.most < SMALL else 18)
    w_shape = filters * groups, channels, *window
    return _int8_product(op, d, x.shape, w_shape, w_shape[0], attrs | {"groups": groups})


def _matmul_nbits(op: Operator, d: Drawer) -> Case:
    random, bits, block_size = d.generator(), d.one_of(4, 8, 2), d.one_of(32, 16, 128)
    rows, depth, columns = d.shape(d.most * 8, 3, 3)
    blocks = -(-depth // block_size)
    a = d.array(d.one_of((rows, depth), (depth,), (2, 1, depth)))
    b = _bytes(random, (columns, blocks, block_size * bits // 8), np.uint8, d.one_of("any", "extreme"))
    scales = (random.normal(size=(columns, blocks)) / 2**bits).astype(d.dtype)
    zero_points = d.one_of(
        None, (random.integers(0, 2**bits, scales.shape) + d.one_of(0, 0.5)).astype(d.dtype)
    )
    bias, residual = (
        d.array(x, special=False) if d.draw(st.booleans()) else None
        for x in ((columns,), (*a.shape[:-1], columns))
    )
    # A kernel may take the zero point off a block's sum, so each term counts with the size of both.
    bounds = (bit_fields(b, bits) + 2.0**bits) * sizes_of(scales)[..., None]
    magnitude = sizes_of(a) @ bounds.reshape(columns, blocks * block_size)[:, :depth].T
    magnitude += sum(sizes_of(x) for x in (bias, residual) if x is not None)
    attrs = {
        "bits": bits,
        "quantize_a": d.draw(st.booleans()),
        "activation": d.one_of("none", "relu", "gelu"),
    }
    return Case([a, b, scales, zero_points, bias, residual], attrs, 8, magnitude, d.one_of(None, "b"))


def _dynamic_quantize(op: Operator, d: Drawer) -> Case:
    x = d.array(special=d.one_of(False, False, True))
    return Case([d.one_of(x, x, np.asarray(abs(x)), np.asarray(-abs(x)), np.zeros_like(x))])


FAMILIES = [
    Family(_matmul_int8, ops.matmul_int8, "iu", effort=2, dtypes=BYTES),
    Family(_conv_int8, ops.conv2d_int8, "iu", effort=2, dtypes=BYTES),
    Family(_matmul_nbits, ops.matmul_nbits, "f", effort=2, dtypes=VECTOR_DTYPES),
    Family(_dynamic_quantize, ops.dynamic_quantize, "f", dtypes=("float32",)),
]
