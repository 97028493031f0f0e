"""The tree ensembles of ai.onnx.ml. A tree is drawn as nested tuples, and then written as attributes."""

import itertools
import math
import operator
import tracemalloc
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support.nodes import Form, assert_agrees, model_of, node_test, tensors

ML = "ai.onnx.ml."
FEATURES = 3
TESTS = {
    "BRANCH_LEQ": operator.le,
    "BRANCH_LT": operator.lt,
    "BRANCH_GTE": operator.ge,
    "BRANCH_GT": operator.gt,
    "BRANCH_EQ": operator.eq,
    "BRANCH_NEQ": operator.ne,
    "BRANCH_MEMBER": lambda value, threshold: value in (threshold, threshold + 1),
}
AGGREGATES = {"AVERAGE": sum, "SUM": sum, "MIN": min, "MAX": max}
TRANSFORMS = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: np.exp(scores) / np.exp(scores).sum(1, keepdims=True),
    "LOGISTIC": lambda scores: np.exp(scores) / (1 + np.exp(scores)),
}
WEIGHTS = st.integers(-12, 12).map(lambda eighths: eighths / 8)


class Branch(NamedTuple):
    mode: str
    feature: int
    threshold: float
    missing_is_true: bool
    if_true: "Branch | dict"
    if_false: "Branch | dict"
    """A leaf is a dict of weights by target."""


@pytest.fixture(scope="module")
def device():
    with od.open("cpu_ref", fallback="allow") as opened:
        yield opened


def branches(below, modes):
    thresholds = st.sampled_from([-1.0, 0.0, 0.5, 1.0])
    features = st.integers(0, FEATURES - 1)
    return st.builds(Branch, st.sampled_from(modes), features, thresholds, st.booleans(), below, below)


def forests(leaves, modes=tuple(TESTS)[:-1], may_be_a_leaf=True):
    tree = branches(leaves | branches(leaves | branches(leaves, modes), modes), modes)
    return st.lists(tree | leaves if may_be_a_leaf else tree, min_size=1, max_size=3)


def examples(draw, dtype):
    x = draw(tensors(dtype, (6, FEATURES), kinds=["ties"]))
    return (
        np.where(draw(tensors(bool, x.shape)) & (x > 0), np.nan, x).astype(dtype) if dtype.kind == "f" else x
    )


def scores_of(forest, x, targets, aggregate="SUM"):
    scores = np.zeros((len(x), targets))
    for row, example in zip(scores, x.tolist(), strict=True):
        votes = defaultdict(list)
        for node in forest:
            while isinstance(node, Branch):
                value = example[node.feature]
                is_true = TESTS[node.mode](value, node.threshold) or (
                    math.isnan(value) and node.missing_is_true
                )
                node = node.if_true if is_true else node.if_false
            for target, weight in node.items():
                votes[target].append(weight)
        row[list(votes)] = [AGGREGATES[aggregate](weights) for weights in votes.values()]
    return scores / (len(forest) if aggregate == "AVERAGE" else 1)


def written_by_ids(forest, votes, base_values=None, as_tensors=False):
    """The attributes of a TreeEnsembleRegressor or Classifier. Ids start again in each tree."""
    attrs = defaultdict(list, {"base_values": base_values} if base_values else {})

    def write(tree, ids, number, node):
        is_leaf = isinstance(node, dict)
        fields = ("LEAF", 0, 0.0, 0, 0, 0) if is_leaf else (*node[:4], next(ids), next(ids))
        names = "modes featureids values missing_value_tracks_true truenodeids falsenodeids treeids nodeids"
        for name, value in zip(names.split(), (*fields, tree, number), strict=True):
            attrs[f"nodes_{name}"].append(value)
        for target, weight in node.items() if is_leaf else ():
            for name, value in ("treeids", tree), ("nodeids", number), ("ids", target), ("weights", weight):
                attrs[f"{votes}_{name}"].append(value)
        if not is_leaf:
            write(tree, ids, fields[4], node.if_true)
            write(tree, ids, fields[5], node.if_false)

    for tree, root in enumerate(forest):
        write(tree, itertools.count(1), 0, root)
    for name in {"base_values", "nodes_values", f"{votes}_weights"} & set(attrs) if as_tensors else ():
        attrs[f"{name}_as_tensor"] = np.float64(attrs.pop(name))
    return attrs


def draws_tensors(draw, form):
    return form.opset >= 3 and form.dtype == np.float64 and draw(st.booleans())


@node_test(ML + "TreeEnsembleRegressor", opsets=[1, 3], examples=2)
def test_regressor(draw, form):
    targets, x = draw(st.integers(1, 3)), examples(draw, form.dtype)
    fewest_votes = draw(st.sampled_from([targets, 1]))
    forest = draw(forests(st.dictionaries(st.integers(0, targets - 1), WEIGHTS, min_size=fewest_votes)))
    aggregate, transform = draw(st.sampled_from(list(AGGREGATES))), draw(st.sampled_from(list(TRANSFORMS)))
    base = draw(st.none() | st.lists(WEIGHTS, min_size=targets, max_size=targets))
    attrs = written_by_ids(forest, "target", base, draws_tensors(draw, form))
    node = form.node(x, n_targets=targets, aggregate_function=aggregate, post_transform=transform, **attrs)
    wanted = TRANSFORMS[transform](scores_of(forest, x, targets, aggregate) + (base or 0))
    departure = "it does not transform a single score" if targets == 1 and transform != "NONE" else None
    if base and fewest_votes < targets:
        departure = "it drops the base value of a target with no vote"
    return node.giving(np.float32(wanted), unlike_runtime=departure)


@node_test(ML + "TreeEnsembleClassifier", opsets=[1, 3], examples=4)
def test_classifier(draw, form):
    """Leaves vote for every class, or, as converters write two classes, all for the same one."""
    voted, x = draw(st.sampled_from([(0,), (0,), (1,), (0, 1), (0, 1, 2)])), examples(draw, form.dtype)
    classes, transform = max(len(voted), 2), draw(st.sampled_from(list(TRANSFORMS)))
    weights = draw(st.sampled_from([WEIGHTS, WEIGHTS.map(abs)]))
    forest = draw(forests(st.fixed_dictionaries(dict.fromkeys(voted, weights))))
    base = [draw(WEIGHTS) for _ in range(draw(st.sampled_from([0, len(voted), classes])))]
    attrs = written_by_ids(forest, "class", base, draws_tensors(draw, form))
    name, labels = draw(
        st.sampled_from([("int64s", np.int64([7, -2, 0])), ("strings", np.array([*"abé"], object))])
    )
    attrs[f"classlabels_{name}"] = labels[:classes].tolist()
    node = form.node(x, outputs=2, post_transform=transform, **attrs)
    scores = scores_of(forest, x, classes)
    scores[:, voted if len(base) == 1 else slice(None)] += base or 0
    chosen, departure = scores.argmax(1), None
    if len(voted) == 1:
        is_signed = min(attrs.get("class_weights", attrs.get("class_weights_as_tensor"))) < 0
        second, total = scores[:, voted[0]], 0 if is_signed or transform != "NONE" else 1
        chosen = np.where(second > total / 2, 1, 0)
        if voted == (0,) and len(base) < 2:
            scores = np.column_stack([total - second, second])
        if len(base) > 1 - voted[0]:
            departure = "it drops base values or votes"
        elif transform == "SOFTMAX" or (transform == "LOGISTIC" and not is_signed):
            departure = "it skips the softmax, and cuts margins that are never negative at 0.5"
    elif classes == 2:
        departure = "it gives 0 or 1 for a label, by the sign of the second score"
    return node.giving(labels[chosen], np.float32(TRANSFORMS[transform](scores)), unlike_runtime=departure)


@node_test(ML + "TreeEnsemble", examples=2)
def test_tree_ensemble(draw, form):
    targets, x, attrs = draw(st.integers(1, 3)), examples(draw, form.dtype), defaultdict(list)
    x = np.floor(x) if (is_whole := draw(st.booleans())) else x
    leaves = st.dictionaries(st.integers(0, targets - 1), WEIGHTS, min_size=1, max_size=1)
    forest = draw(forests(leaves, tuple(TESTS), may_be_a_leaf=False))
    aggregate, transform = draw(st.sampled_from(list(AGGREGATES))), draw(st.sampled_from(list(TRANSFORMS)))

    def write(node):
        """Return the node's position among the branches, or among the leaves."""
        if isinstance(node, dict):
            attrs["leaf_targetids"] += node.keys()
            attrs["leaf_weights"] += node.values()
            return len(attrs["leaf_weights"]) - 1
        for branch, position, child in [
            (name, write(child), child) for name, child in zip(("true", "false"), node[4:], strict=True)
        ]:
            attrs[f"nodes_{branch}nodeids"].append(position)
            attrs[f"nodes_{branch}leafs"].append(isinstance(child, dict))
        fields = list(TESTS).index(node.mode), *node[1:4]
        for name, value in zip(
            ("modes", "featureids", "splits", "missing_value_tracks_true"), fields, strict=True
        ):
            attrs[f"nodes_{name}"].append(value)
        if node.mode == "BRANCH_MEMBER":
            attrs["membership_values"] += node.threshold, node.threshold + 1, np.nan
        return len(attrs["nodes_modes"]) - 1

    attrs["tree_roots"] = [write(root) for root in forest]
    for name in {"nodes_modes", "nodes_splits", "leaf_weights", "membership_values"} & set(attrs):
        attrs[name] = np.array(attrs[name], np.uint8 if name == "nodes_modes" else form.dtype)
    codes = {
        "aggregate_function": list(AGGREGATES).index(aggregate),
        "post_transform": list(TRANSFORMS).index(transform),
    }
    wanted = TRANSFORMS[transform](scores_of(forest, x, targets, aggregate)).astype(form.dtype)
    departure = None
    if transform != "NONE":
        departure = "it swaps the codes of SOFTMAX and LOGISTIC"
    elif any(map(operator.eq, attrs["nodes_truenodeids"], attrs["nodes_falsenodeids"])):
        departure = "it takes a leaf and a branch that have the same position for one leaf"
    elif "membership_values" in attrs and not is_whole:
        departure = "it drops a feature's fraction before it tests for membership"
    elif form.dtype == np.float16:
        departure = "it has no kernel for float16"
    return form.node(x, n_targets=targets, **codes, **attrs).giving(wanted, unlike_runtime=departure)


def stump(low, high):
    return [Branch("BRANCH_LEQ", 0, 0.0, False, low, high)]


def regressor(x, attrs):
    return Form(ML + "TreeEnsembleRegressor", 3, x.dtype).node(x, n_targets=1, **attrs)


def test_base_values_in_a_tensor_are_added(device):
    attrs = written_by_ids(stump({0: 1.0}, {0: 2.0}), "target") | {"base_values_as_tensor": np.float64([10])}
    assert assert_agrees(device, regressor(np.float64([[-1], [1]]), attrs).giving(np.float32([[11], [12]])))


@pytest.mark.parametrize(
    ("forest", "scores"),
    [
        (stump({1: 0.0}, {1: 1.0}), [[0, 0], [0, 1]]),
        (stump({0: -0.25}, {0: 0.25}), [[0.25, -0.25], [-0.25, 0.25]]),
    ],
)
def test_votes_for_the_second_class_and_signed_margins_choose_the_label(device, forest, scores):
    x, attrs = np.float64([[-1], [1]]), written_by_ids(forest, "class")
    node = Form(ML + "TreeEnsembleClassifier", 3, x.dtype).node(
        x, outputs=2, classlabels_int64s=[0, 1], **attrs
    )
    assert assert_agrees(device, node.giving(np.int64([0, 1]), np.float32(scores)))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_a_large_integer_feature_is_rounded_as_the_thresholds_are(device, dtype):
    """Unix times lie 128 apart in float32, so the first three of these integers are one feature."""
    threshold = 1_700_000_000
    x = (threshold + np.array([[-1], [0], [1], [100]])).astype(dtype)
    forest = [Branch("BRANCH_LEQ", 0, float(threshold), False, {0: 1.0}, {2: 1.0})]
    node = Form(ML + "TreeEnsembleClassifier", 3, x.dtype).node(
        x, outputs=2, classlabels_int64s=[0, 1, 2], **written_by_ids(forest, "class")
    )
    assert assert_agrees(device, node)


def test_many_examples_descend_many_trees_in_bounded_memory(device):
    x, trees = np.random.default_rng(0).standard_normal((10_000, 1)), 400
    proto, feeds = model_of(regressor(x, written_by_ids(stump({0: 1.0}, {0: 2.0}) * trees, "target")))
    model = opdock.onnx.load(proto, device)
    tracemalloc.start()
    try:
        (y,) = model.run(feeds).values()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(y, np.where(x <= 0, trees, 2 * trees))
    assert peak < 8 * len(x) * trees


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "has a cycle"),
        ({"nodes_falsenodeids": [9, 0, 0]}, "tree node"),
        ({"nodes_featureids": [-1, 0, 0]}, "feature -1"),
        ({"target_ids": [0, 1]}, "target or class 1"),
        ({"target_weights": [1.0]}, "make them equal"),
    ],
)
def test_a_malformed_forest_is_refused(device, changes, message):
    attrs = written_by_ids(stump({0: 1.0}, {0: 2.0}), "target") | changes
    proto, feeds = model_of(regressor(np.float32([[-1], [1]]), attrs))
    with pytest.raises(od.Error, match=message):
        opdock.onnx.load(proto, device).run(feeds)
