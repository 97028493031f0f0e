"""The tree ensembles of ai.onnx.ml. Each node's attributes are read once into a `Forest`."""

from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.opset.fallback.forests import AGGREGATES, LEAF, MEMBER, MODES, Forest, node_value_pairs
from opdock.opset.fallback.forms import Fallback
from opdock.opset.fallback.node_cache import cached_per_node
from opdock.opset.fallback.scores import (
    both_classes,
    class_labels,
    feature_rows,
    post_transformed,
    required_attribute,
    takes_margins,
)
from opdock.opset.nodes import Node


def _floats(node: Node, name: str) -> Array:
    """Return a list or tensor attribute as float64. A twin whose name ends in `_as_tensor` comes first."""
    return np.array(node.attrs.get(f"{name}_as_tensor", node.attrs.get(name, ())), np.float64).ravel()


def _integers(node: Node, name: str) -> Array:
    return np.array(node.attrs.get(name, ()), np.int64).ravel()


def _missing_is_true(node: Node, node_count: int) -> Array:
    return np.array(node.attrs.get("nodes_missing_value_tracks_true") or [0] * node_count, bool)


@cached_per_node
def _forest_by_ids(node: Node) -> Forest:
    """Read a TreeEnsembleClassifier or Regressor, whose tree nodes are known by a tree's id and their own."""
    attrs = node.attrs
    vote_prefix = "class" if node.op_type == "TreeEnsembleClassifier" else "target"
    trees, mode_names = attrs.get("nodes_treeids", []), attrs.get("nodes_modes", [])
    if unknown := set(mode_names) - {*MODES[:MEMBER], "LEAF"}:
        raise ValueError(f"a tree node's mode is {min(unknown)!r}; give LEAF or one of {MODES[:MEMBER]}")
    modes = np.array([*map(MODES.index, mode_names)], np.int64)
    all_ids = zip(trees, required_attribute(node, "nodes_nodeids"), strict=True)
    positions = {ids: place for place, ids in enumerate(all_ids)}

    def positions_of(tree_ids: list[int], name: str) -> Array:
        wanted_ids = zip(tree_ids, required_attribute(node, name), strict=True)
        return np.array([positions.get(ids, -1) for ids in wanted_ids], np.int64)

    vote_trees = required_attribute(node, f"{vote_prefix}_treeids")
    if_true, if_false = (
        np.where(modes == LEAF, 0, positions_of(trees, f"nodes_{branch}nodeids"))
        for branch in ("true", "false")
    )
    return Forest(
        roots=np.unique(trees, return_index=True)[1],  # a tree's root is listed first
        modes=modes,
        features=_integers(node, "nodes_featureids"),
        thresholds=_floats(node, "nodes_values"),
        if_true=if_true,
        if_false=if_false,
        missing_is_true=_missing_is_true(node, len(modes)),
        members=np.empty(0, complex),
        vote_leaves=positions_of(vote_trees, f"{vote_prefix}_nodeids"),
        vote_targets=_integers(node, f"{vote_prefix}_ids"),
        vote_weights=_floats(node, f"{vote_prefix}_weights"),
    )


@cached_per_node
def _forest_by_positions(node: Node) -> Forest:
    """Read a TreeEnsemble, which lists its leaves apart. In the forest they come after the branches."""
    modes, weights = _integers(node, "nodes_modes"), _floats(node, "leaf_weights")

    def with_leaves(of_branches: Array, fill: int = 0) -> Array:
        return np.pad(of_branches, (0, len(weights)), constant_values=fill)

    if_true, if_false = (
        _integers(node, f"nodes_{branch}nodeids") + len(modes) * _integers(node, f"nodes_{branch}leafs")
        for branch in ("true", "false")
    )
    # A NaN ends each set of members.
    listed = _floats(node, "membership_values")
    is_end = np.isnan(listed)
    owners = np.flatnonzero(modes == MEMBER)[is_end.cumsum()[~is_end]]
    return Forest(
        roots=_integers(node, "tree_roots"),
        modes=with_leaves(modes, LEAF),
        features=with_leaves(_integers(node, "nodes_featureids")),
        thresholds=with_leaves(_floats(node, "nodes_splits")),
        if_true=with_leaves(if_true),
        if_false=with_leaves(if_false),
        missing_is_true=with_leaves(_missing_is_true(node, len(modes))),
        members=node_value_pairs(owners, listed[~is_end]),
        vote_leaves=len(modes) + np.arange(len(weights)),
        vote_targets=_integers(node, "leaf_targetids"),
        vote_weights=weights,
    )


def _rows_to_compare(node: Node, x: Array) -> Array:
    """Return the rows of features, with integers rounded to float32 if the thresholds are float32.

    The specification is silent, and ONNX Runtime rounds them so.
    """
    is_rounded = x.dtype.kind == "i" and "nodes_values_as_tensor" not in node.attrs
    return feature_rows(x.astype(np.float32) if is_rounded else x)


def _with_base_values(node: Node, scores: Array) -> Any:
    base = _floats(node, "base_values")
    if base.size not in (0, scores.shape[1]):
        raise ValueError(f"it has {base.size} base_values; give {scores.shape[1]}, or none")
    return scores + base if base.size else scores


def _tree_ensemble(node: Node, x: Array) -> Array:
    code = node.attrs.get("aggregate_function", 1)
    aggregate = dict(enumerate(AGGREGATES)).get(code, str(code))
    target_count = required_attribute(node, "n_targets")
    scores = _forest_by_positions(node).scores(feature_rows(x), target_count, aggregate)
    return post_transformed(node, scores, x.dtype)


def _regressor(node: Node, x: Array) -> Array:
    aggregate = node.attrs.get("aggregate_function", "SUM")
    target_count = required_attribute(node, "n_targets")
    scores = _forest_by_ids(node).scores(_rows_to_compare(node, x), target_count, aggregate)
    return post_transformed(node, _with_base_values(node, scores))


@cached_per_node
def _only_class_and_is_signed(node: Node) -> tuple[int | None, bool]:
    """Return the class that all votes are for, if there is one, and whether any vote is negative."""
    forest = _forest_by_ids(node)
    classes = np.unique(forest.vote_targets)
    return classes.item() if len(classes) == 1 else None, bool((forest.vote_weights < 0).any())


def _classifier(node: Node, x: Array) -> tuple[Array, Array]:
    labels = class_labels(node)
    only_class, is_signed = _only_class_and_is_signed(node)
    scores = _forest_by_ids(node).scores(_rows_to_compare(node, x), len(labels))
    if len(labels) != 2 or only_class is None:
        scores = _with_base_values(node, scores)
        return labels[scores.argmax(axis=1)], post_transformed(node, scores)
    # For two classes, converters give all votes one class id, and mean the score of the second class.
    # Boosted trees sum a signed margin, and random forests a probability.
    is_margin = is_signed or takes_margins(node)
    base = _floats(node, "base_values")
    if base.size == 1:
        scores[:, only_class] += base
    else:
        scores = _with_base_values(node, scores)
    second = scores[:, only_class]
    if only_class == 0 and base.size < 2:
        scores = both_classes(second, is_margin)
    # The label is decided in the precision of the scores, so that a tied forest stays tied.
    is_second = second.astype(np.float32) > (0 if is_margin else 0.5)
    return labels[is_second.astype(np.intp)], post_transformed(node, scores)


FALLBACKS: dict[str, Fallback] = {
    "ai.onnx.ml.TreeEnsemble": _tree_ensemble,
    "ai.onnx.ml.TreeEnsembleClassifier": _classifier,
    "ai.onnx.ml.TreeEnsembleRegressor": _regressor,
}
