"""Softmax and the normalisations."""

from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Ge

from opdock.operators.definition import Array
from opdock.operators.operator import operator
from opdock.ops.reductions import wide_mean, wide_sum
from opdock.ops.rules import FLOATS, along_axis, checked_axis, common_dtype, require_shape, widened
from opdock.ops.windows import Positive
from opdock.plugin import TensorSpec

Epsilon = Annotated[float, Ge(0)]


def wide_softmax(wide: Array, axis: int) -> Any:
    weights = np.exp(wide - wide.max(axis, keepdims=True, initial=-np.inf))
    return weights / wide_sum(weights, (axis,))


@operator("Softmax", shape=along_axis(FLOATS), in_place=True)
def softmax(x: Array, *, axis: int = -1) -> Any:
    """`exp(x)`, scaled to sum to 1 along `axis`. Elements of -inf get 0."""
    return wide_softmax(np.atleast_1d(widened(x)), axis).reshape(x.shape)


def _by_rows(
    x: TensorSpec, scale: TensorSpec, bias: TensorSpec | None = None, *, axis: int, epsilon: float
) -> TensorSpec:
    row = x.shape[checked_axis(axis, x.ndim) :]
    require_shape("scale", scale, row)
    require_shape("bias", bias, row)
    return TensorSpec(x.shape, common_dtype(FLOATS, x, scale, bias))


def _row_max_abs(wide: Array, axes: tuple[int, ...]) -> Any:
    return np.abs(wide).max(axes, keepdims=True, initial=0)


def _over_root_mean_square(wide: Array, axes: tuple[int, ...], epsilon: Any) -> Any:
    """Divide each row by `sqrt(mean(row**2) + epsilon)`, even if its squares would leave float64's range."""
    _, exponents = np.frexp(np.maximum(_row_max_abs(wide, axes), np.sqrt(epsilon)))
    scaled = np.ldexp(wide, -exponents)
    return scaled / np.sqrt(wide_mean(scaled * scaled, axes) + np.ldexp(epsilon, -2 * exponents))


@operator("LayerNorm", shape=_by_rows)
def layer_norm(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, epsilon: Epsilon = 1e-5
) -> Any:
    """Give the axes from `axis` on mean 0 and variance 1, then scale and shift them."""
    axes = tuple(range(axis % x.ndim, x.ndim))
    # Two values near the largest float64 can differ by more than it.
    rescale = np.where(_row_max_abs(widened(x), axes) > 2.0**1020, 0.25, 1.0)
    wide = widened(x) * rescale
    # A second pass takes off what rounding left of the mean, which matters if that dwarfs the spread.
    roughly = wide - wide_mean(wide, axes)
    centred = roughly - wide_mean(roughly, axes)
    scaled = _over_root_mean_square(centred, axes, epsilon * rescale**2) * scale
    return scaled if bias is None else scaled + bias


@operator("RMSNorm", shape=_by_rows)
def rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: Epsilon = 1e-5) -> Any:
    """Give the axes from `axis` on a mean square of 1, then scale them."""
    axes = tuple(range(axis % x.ndim, x.ndim))
    return _over_root_mean_square(widened(x), axes, np.float64(epsilon)) * scale


def _by_channels(x: TensorSpec, *statistics: TensorSpec, axis: int, **attrs: Any) -> TensorSpec:
    for name, each in zip(("scale", "bias", "mean", "variance"), statistics, strict=True):
        require_shape(name, each, (x.shape[checked_axis(axis, x.ndim)],))
    common_dtype(FLOATS, *statistics)
    return TensorSpec(x.shape, common_dtype(FLOATS, x))


@operator("BatchNorm", shape=_by_channels, in_place=True)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    axis: int = 1,
    epsilon: Epsilon = 1e-5,
    activation: Literal["none", "relu"] = "none",
) -> Any:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with the channels along `axis`.

    The four vectors may be of another float dtype than `x`.
    """
    gain = widened(scale) / np.sqrt(widened(variance) + epsilon)
    y = np.moveaxis((np.moveaxis(widened(x), axis, -1) - mean) * gain + bias, -1, axis)
    return np.maximum(y, 0) if activation == "relu" else y


@operator("LRN", shape=along_axis(FLOATS))
def lrn(
    x: Array, *, size: Positive, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, axis: int = 1
) -> Any:
    """`x / (bias + alpha / size * total) ** beta`, with the total of squares over `size` nearby channels."""
    wide = np.moveaxis(np.atleast_1d(widened(x)), axis, 0)
    padded = np.pad(wide, [((size - 1) // 2, size // 2)] + [(0, 0)] * (wide.ndim - 1))

    def rescaled_base(rescale: Any) -> Any:
        total = sum((padded[i : i + len(wide)] * rescale) ** 2 for i in range(size))
        return bias * rescale * rescale + alpha / size * total

    # Squares can leave the range of float64. There, the values are scaled by a power of two first.
    base = rescaled_base(1.0)
    is_tiny = np.maximum(np.abs(base), wide * wide) < 2.0**-900
    rescale = np.where(np.isinf(base), 2.0**-600, np.where(is_tiny, 2.0**600, 1.0))
    y = wide * rescale**beta / rescaled_base(rescale) ** beta * rescale**beta
    return np.moveaxis(y, 0, axis).reshape(x.shape)
