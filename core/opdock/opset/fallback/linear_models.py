"""The linear models and support vector machines of ai.onnx.ml.

The specification says little of their attributes. Converters write them in the layout of libsvm.
"""

import itertools
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.opset.fallback.forms import Fallback
from opdock.opset.fallback.scores import (
    both_classes,
    class_labels,
    feature_rows,
    logistic,
    matrix_attribute,
    post_transformed,
    required_attribute,
    takes_margins,
)
from opdock.opset.nodes import Node


def _linear_scores(node: Node, rows: Array, count: int) -> Any:
    scores = rows @ matrix_attribute(node, "coefficients", count, rows.shape[1]).T
    intercepts = node.attrs.get("intercepts") or [0.0] * count
    if len(intercepts) != count:
        raise ValueError(f"it has {len(intercepts)} intercepts; give {count}, or none")
    return scores + intercepts


def _linear_regressor(node: Node, x: Array) -> Array:
    return post_transformed(node, _linear_scores(node, feature_rows(x), node.attrs.get("targets", 1)))


def _linear_classifier(node: Node, x: Array) -> tuple[Array, Array]:
    rows, labels = feature_rows(x), class_labels(node)
    if len(labels) == 2 and len(node.attrs["coefficients"]) == rows.shape[1]:
        # One row of coefficients scores the second class.
        second = _linear_scores(node, rows, 1)[:, 0]
        scores = both_classes(second, takes_margins(node))
        return labels[np.where(second > 0, 1, 0)], post_transformed(node, scores)
    scores = _linear_scores(node, rows, len(labels))
    return labels[scores.argmax(axis=1)], post_transformed(node, scores)


def _kernel_values(node: Node, rows: Array, vector_count: int) -> Any:
    """Return the kernel's value for each example and each support vector."""
    vectors = matrix_attribute(node, "support_vectors", vector_count, rows.shape[1])
    gamma, offset, degree = node.attrs.get("kernel_params") or (0, 0, 0)
    match kind := node.attrs.get("kernel_type", "LINEAR"):
        case "LINEAR":
            return rows @ vectors.T
        case "POLY":
            return (gamma * (rows @ vectors.T) + offset) ** degree
        case "SIGMOID":
            return np.tanh(gamma * (rows @ vectors.T) + offset)
        case "RBF":
            # Centring keeps the expanded square from cancelling when features are far from zero.
            rows, vectors = rows - vectors.mean(axis=0), vectors - vectors.mean(axis=0)
            squared_distances = (
                (rows**2).sum(axis=1)[:, None] + (vectors**2).sum(axis=1) - 2 * rows @ vectors.T
            )
            return np.exp(-gamma * squared_distances)
    raise ValueError(f"its kernel_type is {kind!r}; give LINEAR, POLY, RBF or SIGMOID")


def _svm_regressor(node: Node, x: Array) -> Array:
    rows, vector_count = feature_rows(x), node.attrs.get("n_supports", 0)
    terms = _kernel_values(node, rows, vector_count) if vector_count else rows
    coefficients = matrix_attribute(node, "coefficients", 1, terms.shape[1])
    scores = terms @ coefficients.T + required_attribute(node, "rho")[0]
    return post_transformed(node, np.where(scores > 0, 1.0, -1.0) if node.attrs.get("one_class") else scores)


def _svm_classifier(node: Node, x: Array) -> tuple[Array, Array]:
    rows, labels = feature_rows(x), class_labels(node)
    sizes = node.attrs.get("vectors_per_class", [])
    if not sum(sizes):
        scores = _linear_scores(node, rows, len(labels)) + required_attribute(node, "rho")[0]
        return labels[scores.argmax(axis=1)], post_transformed(node, scores)
    if len(sizes) != len(labels):
        raise ValueError(f"it has {len(sizes)} vectors_per_class; give one for each of {len(labels)} classes")
    firsts, seconds = np.triu_indices(len(labels), 1)
    margins = _pairwise_margins(node, rows, sizes)
    votes = np.zeros((len(rows), len(labels)), np.int64)
    np.add.at(votes, (np.arange(len(rows))[:, None], np.where(margins > 0, firsts, seconds)), 1)
    if node.attrs.get("prob_a"):
        scores = _class_probabilities(node, margins, len(labels))
    else:
        scores = both_classes(margins[:, 0], is_margin=True) if len(labels) == 2 else margins
    return labels[votes.argmax(axis=1)], post_transformed(node, scores)


def _pairwise_margins(node: Node, rows: Array, sizes: list[int]) -> Any:
    """Return a column for each pair of classes, which is positive where the first of the two wins."""
    kernel = _kernel_values(node, rows, sum(sizes))
    # A support vector has a coefficient against each class but its own.
    coefficients = matrix_attribute(node, "coefficients", len(sizes) - 1, sum(sizes))
    edges = itertools.accumulate(sizes, initial=0)
    spans = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
    sums = [kernel[:, span] @ coefficients[:, span].T for span in spans]
    pairs = itertools.combinations(range(len(sizes)), 2)
    margins = np.stack([sums[first][:, second - 1] + sums[second][:, first] for first, second in pairs], 1)
    return margins + required_attribute(node, "rho")


def _class_probabilities(node: Node, margins: Array, class_count: int) -> Array:
    """Couple the pairs' probabilities, by the second method of Wu, Lin and Weng (2004).

    It minimises p'Qp for probabilities p that add up to 1, by coordinate descent. Its bounds are libsvm's,
    since a model's probabilities are those at which libsvm stops.
    """
    log_odds = -(margins * node.attrs["prob_a"] + required_attribute(node, "prob_b"))
    first_wins = np.clip(logistic(log_odds), 1e-7, 1 - 1e-7)
    firsts, seconds = np.triu_indices(class_count, 1)
    classes = np.arange(class_count)
    wins = np.zeros((len(margins), class_count, class_count))
    wins[:, firsts, seconds], wins[:, seconds, firsts] = first_wins, 1 - first_wins
    quadratic = -wins * wins.mT
    quadratic[:, classes, classes] = (wins**2).sum(axis=1)
    probabilities = np.full((len(margins), class_count), 1 / class_count)

    def residuals() -> Any:
        gradient = np.matvec(quadratic, probabilities)
        return np.vecdot(probabilities, gradient)[:, None] - gradient

    for _ in range(100):
        is_unsettled = np.abs(residuals()).max(axis=1) >= 0.005 / class_count
        if not is_unsettled.any():
            break
        for index in classes:
            probabilities[:, index] += is_unsettled * residuals()[:, index] / quadratic[:, index, index]
            probabilities /= probabilities.sum(axis=1, keepdims=True)
    return np.where(np.isnan(margins).any(axis=1, keepdims=True), np.nan, probabilities)


FALLBACKS: dict[str, Fallback] = {
    "ai.onnx.ml.LinearClassifier": _linear_classifier,
    "ai.onnx.ml.LinearRegressor": _linear_regressor,
    "ai.onnx.ml.SVMClassifier": _svm_classifier,
    "ai.onnx.ml.SVMRegressor": _svm_regressor,
}
