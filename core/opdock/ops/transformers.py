"""Attention, and the rotary embedding of its queries and keys."""

from typing import Any, Literal

import numpy as np

from opdock.operators.definition import Array
from opdock.operators.operator import operator
from opdock.ops.normalisation import wide_softmax
from opdock.ops.rules import FLOATS, broadcast, common_dtype, require_shape, rounded_as_computed, widened
from opdock.plugin import TensorSpec

Layout = Literal["BHSD", "BSHD"]
"""The order of batch, heads, sequence and depth."""


def _attended(
    q: TensorSpec, k: TensorSpec, v: TensorSpec, mask: TensorSpec | None, *, layout: Layout, **attrs: Any
) -> TensorSpec:
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"q, k and v need rank 4, laid out as {layout}")
    batch, heads, queries, depth = (q.shape[layout.index(axis)] for axis in "BHSD")
    shared_heads, keys = (k.shape[layout.index(axis)] for axis in "HS")
    require_shape("k", k, (batch, *k.shape[1:3], depth))
    require_shape("v", v, (*k.shape[:3], v.shape[3]))
    if not shared_heads or heads % shared_heads or not depth:
        raise ValueError(
            f"q has {heads} heads and k has {shared_heads}; give a multiple, and a depth above 0"
        )
    scores = batch, heads, queries, keys
    if mask and (broadcast(mask.shape, scores) != scores or mask.shape[-1:] != (keys,)):
        raise ValueError(f"the mask must broadcast to {list(scores)}, and have the last size itself")
    return TensorSpec((*q.shape[:3], v.shape[3]), common_dtype(FLOATS, q, k, v, mask))


@operator("Attention", shape=_attended)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    offset: int = 0,
    layout: Layout = "BHSD",
    masked_out: float = 0.0,
) -> Any:
    """`softmax(q @ k.T * scale + mask) @ v` for each head. `scale` is by default `1 / sqrt(depth)`.

    Neighbouring heads share a head of `k` and `v`, if those have fewer. If `causal`, query `i` sees the
    keys up to `i + offset`. A query whose every score is -inf gives `masked_out`.

    A score and its mask are added in float32, or in float64 for that dtype. So a mask of -1e9 absorbs small
    scores, as it does when the steps are operators of their own.
    """
    order, dtype = [layout.index(axis) for axis in "BHSD"], q.dtype
    q, k, v = (widened(x).transpose(order) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = rounded_as_computed(scores + mask, dtype)
    if causal:
        scores = np.where(np.tri(q.shape[2], k.shape[2], offset, bool), scores, -np.inf)
    is_masked_out = (scores == -np.inf).all(-1, keepdims=True)
    return np.where(is_masked_out, masked_out, wide_softmax(scores, -1) @ v).transpose(order)


def _rotated(x: TensorSpec, cos: TensorSpec, sin: TensorSpec, *, interleaved: bool) -> TensorSpec:
    require_shape("sin", sin, cos.shape)
    if not x.ndim or not cos.ndim or 2 * cos.shape[-1] > x.shape[-1]:
        raise ValueError("cos needs a last axis with an angle for each pair, so at most half as long as x's")
    if broadcast(x.shape[:-1], cos.shape[:-1]) != x.shape[:-1]:
        raise ValueError(f"the other axes of cos must broadcast to {list(x.shape[:-1])}")
    return TensorSpec(x.shape, common_dtype(FLOATS, x, cos, sin))


@operator("RotaryEmbedding", shape=_rotated, in_place=True)
def rotary_embedding(x: Array, cos: Array, sin: Array, *, interleaved: bool = False) -> Any:
    """Turn pairs of elements along the last axis, and leave the rest as they are.

    With `n` angles, a pair is `i` and `i + n`, or if `interleaved`, `2 * i` and `2 * i + 1`.
    """
    n, y = cos.shape[-1], widened(x)
    real, imaginary = (
        (np.s_[: 2 * n : 2], np.s_[1 : 2 * n : 2]) if interleaved else (np.s_[:n], np.s_[n : 2 * n])
    )
    a, b = y[..., real], y[..., imaginary]
    y[..., real], y[..., imaginary] = a * cos - b * sin, a * sin + b * cos
    return y
