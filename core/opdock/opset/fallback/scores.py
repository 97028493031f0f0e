"""What the models of ai.onnx.ml share: their rows of features, their labels and their scores."""

import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.opset.nodes import Node

_NEGLIGIBLE_SCORE = 1e-7
"""SOFTMAX_ZERO takes a score up to this size for zero, as ONNX Runtime does."""


def feature_rows(x: Array) -> Array:
    """Return a model's input in double precision, with one row for each example."""
    if x.ndim not in (1, 2):
        raise ValueError(f"its input has the shape {list(x.shape)}; give one of [examples, features]")
    return np.atleast_2d(x).astype(np.float64)


def required_attribute(node: Node, name: str) -> Any:
    """Return an attribute that a model cannot do without, although its schema calls it optional."""
    if name not in node.attrs:
        raise ValueError(f"it lacks the attribute {name}; export the model again")
    return node.attrs[name]


def matrix_attribute(node: Node, name: str, rows: int, columns: int) -> Array:
    """Return an attribute that lists a matrix row by row."""
    values = np.array(node.attrs.get(name, ()), np.float64)
    if values.size != rows * columns:
        raise ValueError(
            f"it has {values.size} {name}, but needs {rows} times {columns}; "
            "give an input with as many features as the model was trained on"
        )
    return values.reshape(rows, columns)


def class_labels(node: Node) -> Array:
    """Return a classifier's labels, which are strings or int64."""
    if strings := node.attrs.get("classlabels_strings"):
        return np.array(strings, object)
    if integers := node.attrs.get("classlabels_ints") or node.attrs.get("classlabels_int64s"):
        return np.array(integers, np.int64)
    raise ValueError("it has no class labels; give them as strings or as integers")


def logistic(scores: Array) -> Any:
    """Return the probabilities that have these log-odds."""
    return 1 / (1 + np.exp(-scores))


def _softmax(scores: Array) -> Any:
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def _softmax_of_nonzero(scores: Array) -> Any:
    return _softmax(np.where(np.abs(scores) <= _NEGLIGIBLE_SCORE, -np.inf, scores))


def _probit(scores: Array) -> Any:
    quantile = statistics.NormalDist().inv_cdf

    def probit(score: float) -> float:
        if score in (0, 1):
            return math.inf if score else -math.inf
        return quantile(score) if 0 < score < 1 else math.nan

    return np.vectorize(probit, [np.float64])(scores)


_TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": _softmax,
    "LOGISTIC": logistic,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}
"""Each `post_transform` by its name. TreeEnsemble gives its position in this table instead."""


def post_transformed(node: Node, scores: Array, dtype: Any = np.float32) -> Array:
    """Apply the node's `post_transform` to a row of scores for each example."""
    given = node.attrs.get("post_transform", "NONE")
    names_by_code = dict(enumerate(_TRANSFORMS))
    name = names_by_code.get(given, given)
    if name not in _TRANSFORMS:
        raise ValueError(f"its post_transform is {given!r}; give one of {', '.join(_TRANSFORMS)}")
    return _TRANSFORMS[name](scores).astype(dtype)


def takes_margins(node: Node) -> bool:
    """Return whether the node's `post_transform` turns signed margins into probabilities."""
    return node.attrs.get("post_transform") in ("LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO")


def both_classes(second: Array, is_margin: bool) -> Array:
    """Return the scores of two classes from the second one's, which is a signed margin or a probability."""
    return np.stack([-second if is_margin else 1 - second, second], axis=1)
