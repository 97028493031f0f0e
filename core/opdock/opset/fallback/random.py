"""Nodes that draw random numbers. Each formula takes the node's own generator first."""

from typing import Any

import numpy as np
from numpy.random import RandomState

from opdock.graph.ir.host_memory import require_room
from opdock.operators.definition import Array
from opdock.opset.element_types import INT32, numpy_dtype
from opdock.opset.fallback.forms import Fallback, RandomFormula
from opdock.opset.nodes import Node
from opdock.plugin import kind_of


def _output_dtype(node: Node, default: np.dtype[Any]) -> np.dtype[Any]:
    return numpy_dtype("its output", node.attrs["dtype"]) if "dtype" in node.attrs else default


def _shape_and_dtype(node: Node, like: Array | None) -> tuple[tuple[int, ...], np.dtype[Any]]:
    shape = tuple(node.attrs["shape"]) if like is None else like.shape
    dtype = _output_dtype(node, np.dtype(np.float32) if like is None else like.dtype)
    if kind_of(dtype) != "f":
        raise ValueError(f"its output would be {dtype}; set its dtype to one of a float")
    require_room(f"the draw of {node}", shape, np.dtype(np.float64))
    return shape, dtype


def _normal(generator: RandomState, node: Node, like: Array | None = None) -> Array:
    shape, dtype = _shape_and_dtype(node, like)
    draws = node.attrs.get("mean", 0.0) + node.attrs.get("scale", 1.0) * generator.standard_normal(shape)
    return np.asarray(draws).astype(dtype)


def _uniform(generator: RandomState, node: Node, like: Array | None = None) -> Array:
    shape, dtype = _shape_and_dtype(node, like)
    bounds = node.attrs.get("low", 0.0), node.attrs.get("high", 1.0)
    draws = np.asarray(generator.uniform(*bounds, shape)).astype(dtype)
    # Rounding to a narrow float must not reach the upper bound, since models take log(1 - draw).
    low, high = np.array(bounds).astype(dtype)
    return np.where(draws == high, np.nextafter(high, low), draws)


def _bernoulli(generator: RandomState, node: Node, probabilities: Array) -> Array:
    is_one = generator.random_sample(probabilities.shape) < probabilities.astype(np.float64)
    return np.asarray(is_one).astype(_output_dtype(node, probabilities.dtype))


def _multinomial(generator: RandomState, node: Node, logits: Array) -> Array:
    if logits.ndim != 2 or not logits.shape[1]:
        raise ValueError(f"its input has the shape {list(logits.shape)}; give one of [batch, classes]")
    wide = logits.astype(np.float64)
    shape = (len(logits), node.attrs.get("sample_size", 1))
    if not np.isfinite(row_max := wide.max(axis=1, keepdims=True)).all():
        raise ValueError(
            "a row of its input has no finite maximum; give log-probabilities, one of them finite"
        )
    require_room(f"the draw of {node}", shape, np.dtype(np.float64))
    cumulative = np.exp(wide - row_max).cumsum(axis=1)
    draws = generator.random_sample(shape) * cumulative[:, -1:]
    classes = [np.searchsorted(ends, row, side="right") for ends, row in zip(cumulative, draws, strict=True)]
    dtype = numpy_dtype("its output", node.attrs.get("dtype", INT32))
    return np.array(classes, dtype).reshape(shape)


def _dropout(
    generator: RandomState,
    node: Node,
    x: Array,
    given_ratio: Array | None = None,
    training: Array | None = None,
) -> tuple[Array, Array]:
    if training is None or not training.item():
        return x, np.ones(x.shape, bool)
    ratio = 0.5 if given_ratio is None else float(given_ratio.item())
    if not 0 <= ratio < 1:
        raise ValueError(f"its ratio is {ratio}; give one from 0 and below 1")
    is_kept = np.asarray(generator.random_sample(x.shape) >= ratio)
    return np.asarray(x.astype(np.float64) * is_kept / (1 - ratio)).astype(x.dtype), is_kept


FALLBACKS: dict[str, Fallback] = {
    "Bernoulli": RandomFormula(_bernoulli),
    "Dropout": RandomFormula(_dropout),
    "Multinomial": RandomFormula(_multinomial),
    "RandomNormal": RandomFormula(_normal),
    "RandomNormalLike": RandomFormula(_normal),
    "RandomUniform": RandomFormula(_uniform),
    "RandomUniformLike": RandomFormula(_uniform),
}
