"""Define the operators on tensors of bytes, of which each stands for `(byte - zero point) * scale`."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.operators.operator import operator
from opdock.ops.products import Activation, convolved_shape, finished, product_shape, window_sums
from opdock.ops.rules import BYTES, require_shape
from opdock.ops.windows import Layout, Pads, Pair, Positive, Window, from_nhwc, to_nhwc
from opdock.plugin import TensorSpec, dtype_of

OUTPUT_DTYPES = np.int32, np.float32, *BYTES
MAX_DEPTH = 2**23
"""The most terms that a sum of products may have. Kernels reach a vector's columns by int32 offsets."""


def _require(name: str, given: TensorSpec | None, dtypes: tuple[Any, ...], *sizes: int) -> None:
    """Raise ValueError unless an input is absent, or has one of these dtypes and one of any such sizes."""
    if given and given.dtype not in dtypes:
        raise ValueError(f"{name} is {given.dtype}; give {' or '.join(str(np.dtype(x)) for x in dtypes)}")
    if given and sizes and (given.ndim > 1 or given.size not in sizes):
        counts = " or ".join(dict.fromkeys(map(str, sizes)))
        raise ValueError(f"{name} has shape {list(given.shape)}; give a vector of {counts} element(s)")


def _checked_output_dtype(given: Any) -> np.dtype[Any]:
    with suppress(TypeError):
        if (dtype := dtype_of(given)) in OUTPUT_DTYPES:
            return dtype
    raise ValueError(f"output_dtype is {given!r}; give int32, float32, int8 or uint8")


def _output_spec(
    shape: tuple[int, ...],
    columns: int,
    depth: int,
    inputs: dict[str, TensorSpec | None],
    attrs: dict[str, Any],
) -> TensorSpec:
    """Check the inputs and attributes that products and convolutions share, and return the result's spec."""
    (a_name, a), (b_name, b), (_, a_zero), (_, b_zero), *_ = inputs.items()
    assert a
    assert b
    dtype, scale, bias = _checked_output_dtype(attrs["output_dtype"]), inputs["scale"], inputs["bias"]
    _require(a_name, a, BYTES)
    _require(b_name, b, BYTES)
    _require(f"{a_name}_zero", a_zero, (a.dtype,), 1)
    _require(f"{b_name}_zero", b_zero, (b.dtype,), 1, columns)
    _require("scale", scale, (np.float32,), 1, columns)
    _require("bias", bias, (np.int32, np.float32) if scale else (np.int32,), columns)
    _require("residual", inputs["residual"], (dtype,))
    require_shape("residual", inputs["residual"], shape)
    if depth > MAX_DEPTH:
        raise ValueError(f"each sum has {depth:,} terms, and the most is {MAX_DEPTH:,}; split the product")
    if (dtype == np.int32) == bool(scale):
        raise ValueError(f"output_dtype is {dtype}; give a scale for every one but int32, and none for that")
    activations = {"int32": ["none"], "float32": ["none", "relu", "gelu"]}.get(dtype.name, ["none", "relu"])
    if attrs["activation"] not in activations or (dtype == np.int32 and inputs["residual"]):
        raise ValueError(f"{dtype} results take no such activation or residual; make output_dtype float32")
    for zero_point in (attrs["zero_point"], *attrs["addend_zero_points"]) if dtype in BYTES else ():
        if not np.iinfo(dtype).min <= zero_point <= np.iinfo(dtype).max:
            raise ValueError(f"a zero point is {zero_point}; give one that {dtype} holds")
    return TensorSpec(shape, dtype)


def _centred(x: Array, zero: Array | None) -> Array:
    """Return bytes less their zero point as float64, which holds every sum of their products exactly."""
    return x.astype(np.float64) - (0 if zero is None else zero)


def _saturated(steps: Array, zero_point: Any, dtype: Any) -> Any:
    """Round to the nearest whole step that the dtype reaches from its zero point. NaN gives the lowest."""
    low, high = (np.float32(limit) - zero_point for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    return np.rint(np.fmin(np.fmax(steps, low), high))


def _converted(
    sums: Array, scale: Array | None, bias: Array | None, residual: Array | None, **attrs: Any
) -> Any:
    """Turn exact sums into the output. Every step on floats is rounded to float32."""
    dtype, wrapped = dtype_of(attrs["output_dtype"]), sums.astype(np.int64).astype(np.int32)
    if bias is not None and bias.dtype == np.int32:
        wrapped, bias = wrapped + bias, None
    if scale is None:
        return wrapped
    y = wrapped.astype(np.float32) * scale
    y = y if bias is None else y + bias
    if dtype == np.float32:
        return finished(y.astype(np.float64), None, residual, attrs["activation"])
    if residual is not None:
        (gain, residual_gain), (zero, residual_zero) = attrs["addend_gains"], attrs["addend_zero_points"]
        centred = residual.astype(np.float32) - np.float32(residual_zero)
        y = _saturated(y, zero, dtype) * np.float32(gain) + centred * np.float32(residual_gain)
    y = np.fmax(y, 0) if attrs["activation"] == "relu" else y
    return (_saturated(y, attrs["zero_point"], dtype) + attrs["zero_point"]).astype(dtype)


def _multiplied(a: TensorSpec, b: TensorSpec, *others: TensorSpec | None, **attrs: Any) -> TensorSpec:
    if a.ndim < 1 or b.ndim < 2:
        raise ValueError("a needs a rank of 1 or more, and b one of 2 or more; reshape them")
    inputs = dict(
        zip(("a", "b", "a_zero", "b_zero", "scale", "bias", "residual"), (a, b, *others), strict=True)
    )
    return _output_spec(product_shape(a, b), b.shape[-1], b.shape[-2], inputs, attrs)


@operator("MatMulInt8", shape=_multiplied)
def matmul_int8(
    a: Array,
    b: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    scale: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    output_dtype: Any = "int32",
    activation: Activation = "none",
    zero_point: int = 0,
    addend_gains: tuple[float, float] = (1.0, 1.0),
    addend_zero_points: tuple[int, int] = (0, 0),
) -> Any:
    """Compute `(a - a_zero) @ (b - b_zero)` of int8 or uint8 exactly, and convert the sums.

    `a_zero` has one element, and `b_zero` and `scale` one or one for each column. An int32 `bias` is added to
    the sums, which wrap around at 32 bits, and a float32 one after the scale. `output_dtype` chooses:

    - int32: the sums.
    - float32: `activation(sums * scale + residual)`.
    - int8 or uint8: `round(activation(sums * scale)) + zero_point`, saturated, with a half going to even.

    With a residual of bytes, the product is first made such bytes, at the first of `addend_zero_points`. The
    two, each less its zero point and times its gain in `addend_gains`, add up to what is rounded at the end.
    """
    return _converted(
        _centred(a, a_zero) @ _centred(b, b_zero),
        scale,
        bias,
        residual,
        output_dtype=output_dtype,
        activation=activation,
        zero_point=zero_point,
        addend_gains=addend_gains,
        addend_zero_points=addend_zero_points,
    )


def _convolved(x: TensorSpec, w: TensorSpec, *others: TensorSpec | None, **attrs: Any) -> TensorSpec:
    shape = convolved_shape(x, w, attrs)
    inputs = dict(
        zip(("x", "w", "x_zero", "w_zero", "scale", "bias", "residual"), (x, w, *others), strict=True)
    )
    return _output_spec(shape, w.shape[0], math.prod(w.shape[1:]), inputs, attrs)


@operator("Conv2DInt8", shape=_convolved)
def conv2d_int8(
    x: Array,
    w: Array,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    scale: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    strides: Pair = (1, 1),
    pads: Pads = (0, 0, 0, 0),
    dilations: Pair = (1, 1),
    groups: Positive = 1,
    layout: Layout = "NCHW",
    output_dtype: Any = "int32",
    activation: Activation = "none",
    zero_point: int = 0,
    addend_gains: tuple[float, float] = (1.0, 1.0),
    addend_zero_points: tuple[int, int] = (0, 0),
) -> Any:
    """Convolve `x - x_zero` with `w - w_zero` as `conv2d` does, and convert the sums as `matmul_int8` does.

    A filter counts as a column. The padding holds `x_zero`, and so adds nothing.
    """
    weights = _centred(w, None if w_zero is None else w_zero.reshape(-1, 1, 1, 1))
    window = Window(w.shape[2:], strides, pads, dilations)
    y = _converted(
        window_sums(to_nhwc(_centred(x, x_zero), layout), weights, window, groups),
        scale,
        bias,
        None if residual is None else to_nhwc(residual, layout),
        output_dtype=output_dtype,
        activation=activation,
        zero_point=zero_point,
        addend_gains=addend_gains,
        addend_zero_points=addend_zero_points,
    )
    return from_nhwc(y, layout)


def _quantised(x: TensorSpec) -> list[TensorSpec]:
    _require("x", x, (np.float32,))
    uint8 = np.dtype(np.uint8)
    return [TensorSpec(x.shape, uint8), TensorSpec((), x.dtype), TensorSpec((), uint8)]


@operator("DynamicQuantizeLinear", shape=_quantised)
def dynamic_quantize(x: Array) -> Any:
    """Quantise float32 to uint8 over its range and 0, and return the bytes, scale and zero point.

    If all values are 0 the scale is 1, and if any is NaN, so is the scale.
    """
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.float32(1) if low == high else (high - low) / np.float32(255)
    zero = _saturated(-low / scale, 0, np.uint8)
    return (_saturated(x / scale, zero, np.uint8) + zero).astype(np.uint8), scale, zero.astype(np.uint8)
