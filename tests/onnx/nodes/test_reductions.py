"""Nodes that work along axes: reductions, searches, running sums, softmaxes and losses."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import strategies as st

from support.node_draws import (
    EVERY_KIND,
    FLAGS,
    INDEX_DTYPES,
    axis_of,
    exact,
    is_float,
    largest_finite,
    rounded,
    run_node,
    some_axes,
)
from support.nodes import axes, node_test, shapes, tensors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def log_sum_exp(row):
    return np.logaddexp.reduce(row.astype(float), initial=-np.inf)


REDUCTIONS = {
    "ReduceL1": lambda row: sum(abs(row)),
    "ReduceL2": lambda row: np.sqrt(float(sum(row * row))),
    "ReduceLogSum": lambda row: np.log(float(sum(row))),
    "ReduceLogSumExp": log_sum_exp,
    "ReduceMax": np.max,
    "ReduceMean": lambda row: Fraction(sum(row), len(row)) if row.dtype == object else row.mean(),
    "ReduceMin": np.min,
    "ReduceProd": math.prod,
    "ReduceSum": sum,
    "ReduceSumSquare": lambda row: sum(row * row),
}


def along(function, x, axis):
    """Replace each row along an axis by the list that a function makes of it."""
    rows = np.moveaxis(x, axis, -1)
    results = [list(function(rows[place])) for place in np.ndindex(rows.shape[:-1])]
    length = len(results[0]) if results else len(function(np.ones(rows.shape[-1], x.dtype)))
    return np.moveaxis(np.array(results, object).reshape(*rows.shape[:-1], length), -1, axis)


def reduced(form, x, named, keepdims):
    named = [axis % x.ndim for axis in named]
    kept = [side for axis, side in enumerate(x.shape) if axis not in named]
    rows = np.moveaxis(exact(x), named, range(len(kept), x.ndim))
    rows = rows.reshape(math.prod(kept), math.prod(x.shape[axis] for axis in named))
    if not rows.shape[1] and form.op_type in ("ReduceMax", "ReduceMin"):
        limits = (0, 1) if x.dtype == bool else (-np.inf, np.inf)
        limits = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind in "iu" else limits
        rows = np.full((len(rows), 1), limits[form.op_type == "ReduceMin"], object)
    results = np.array([REDUCTIONS[form.op_type](row) for row in rows], object).reshape(kept)
    return rounded(np.expand_dims(results, tuple(named)) if keepdims else results, x.dtype)


@node_test(*REDUCTIONS, examples=1.5)
def test_reductions(draw, form):
    is_logarithm, is_exact = "Log" in form.op_type, form.op_type in ("ReduceMax", "ReduceMin")
    # Where sums overflow or cancel, the result depends on an order that the specification leaves open.
    takes_extremes = is_exact or (
        form.op_type in ("ReduceLogSumExp", "ReduceL1")
        or (form.op_type == "ReduceL2" and form.dtype != float)
        if is_float(form.dtype)
        else not is_logarithm and form.op_type != "ReduceL2"
    )
    kind = draw(st.sampled_from(EVERY_KIND if takes_extremes else EVERY_KIND[:2]))
    # The mean of nothing is undefined, and so is its logarithm among integers.
    needs_elements = form.op_type == "ReduceMean" or (is_logarithm and not is_float(form.dtype))
    max_side = 2 if form.op_type == "ReduceProd" else 4
    x = draw(tensors(form.dtype, shapes(min_side=int(needs_elements), max_side=max_side), [kind]))
    if form.op_type == "ReduceLogSum":
        x = np.array(abs(x) + (not is_float(x.dtype)), x.dtype)
    named, keepdims = draw(st.none() | some_axes(form, x.ndim)), draw(FLAGS)
    if form.has("axes"):
        node, noop = form.node(x, axes=named, keepdims=keepdims), None
    else:
        given, noop = None if named is None else np.array(named, np.int64), draw(FLAGS)
        node = form.node(x, given, keepdims=keepdims, noop_with_empty_axes=noop)
    wanted = reduced(form, x, named or ([] if noop else range(x.ndim)), keepdims != 0)
    departure = None
    if kind == "extreme":
        departure = "it skips some NaN, saturates integers, and overflows on the way to a norm"
    elif is_logarithm and not is_float(x.dtype):
        departure = "it drops the fraction of each step among integers, and refuses unsigned ones"

    elif x.dtype == bool and not x.size:
        departure = "it refuses to reduce no bools"
    return node.giving(wanted, unlike_runtime=departure).with_scale(4)


@node_test("ArgMax", "ArgMin")
def test_searches(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1, min_side=1), EVERY_KIND))
    x = np.where(x == x, x, np.zeros_like(x))  # the specification does not rank NaN
    axis, keepdims = draw(st.none() | axis_of(form, x.ndim)), draw(FLAGS)
    last = draw(FLAGS) if form.has("select_last_index") else None
    best = max if form.op_type == "ArgMax" else min
    found = along(lambda row: [np.flatnonzero(row == best(row))[-1 if last else 0]], exact(x), axis or 0)
    wanted = (found.squeeze(axis or 0) if keepdims == 0 else found).astype(np.int64)
    return form.node(x, axis=axis, keepdims=keepdims, select_last_index=last).giving(wanted)


@node_test("TopK")
def test_top_k(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1), EVERY_KIND))
    x = np.where(x == x, x, np.zeros_like(x))  # the specification does not rank NaN
    given_axis, largest = (
        draw(st.none() | axis_of(form, x.ndim)),
        draw(FLAGS) if form.has("largest") else None,
    )
    axis, sign = -1 if given_axis is None else given_axis, 1 if largest == 0 else -1
    k = draw(st.integers(0, x.shape[axis]))
    order = along(lambda row: sorted(range(len(row)), key=lambda i: sign * row[i])[:k], exact(x), axis)
    inputs, attrs = ([x], {"k": k}) if form.has("k") else ([x, np.int64([k])], {})
    node = form.node(*inputs, outputs=2, axis=given_axis, largest=largest, **attrs)
    departure = "it refuses a k of 0" if form.has("k") and not k else None
    indices = order.astype(np.int64)
    return node.giving(np.take_along_axis(x, indices, axis), indices, unlike_runtime=departure)


@node_test("CumSum", "CumProd")
def test_running_totals(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1), EVERY_KIND[: 2 if is_float(form.dtype) else 3]))
    axis, exclusive, reverse = draw(axes(x.ndim)), draw(FLAGS), draw(FLAGS)
    total = sum if form.op_type == "CumSum" else math.prod

    def running(row):
        skipped = exclusive or 0
        return [total(row[i + skipped :] if reverse else row[: i + 1 - skipped]) for i in range(len(row))]

    node = form.node(x, np.array(axis, draw(INDEX_DTYPES)), exclusive=exclusive, reverse=reverse)
    return node.giving(rounded(along(running, exact(x), axis), x.dtype)).with_scale(4)


@node_test("LogCumSumExp", examples=0.5)
def test_running_log_sum_exp(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1, max_rank=3), EVERY_KIND))
    axis = draw(st.none() | axes(x.ndim))
    wanted = along(lambda row: [log_sum_exp(row[: i + 1]) for i in range(len(row))], exact(x), axis or 0)
    return form.node(x, axis=axis).giving(rounded(wanted, x.dtype))


def log_softmax(row):
    shifted = row - row.max(initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum())


SOFTMAXES = {
    "Softmax": lambda row: np.exp(log_softmax(row)),
    "LogSoftmax": log_softmax,
    "Hardmax": lambda row: [float(i == row.argmax()) for i in range(len(row))],
}


@node_test(*SOFTMAXES)
def test_softmaxes(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1), EVERY_KIND))
    given_axis = draw(axis_of(form, x.ndim) | st.none() if x.ndim > 1 else axis_of(form, 1))
    if form.opset >= 13:
        wanted = along(SOFTMAXES[form.op_type], exact(x), -1 if given_axis is None else given_axis)
    else:
        axis = 1 if given_axis is None else given_axis
        matrix = exact(x).reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
        wanted = along(SOFTMAXES[form.op_type], matrix, 1).reshape(x.shape)
    departure = "it skips NaN" if form.op_type == "Hardmax" and np.isnan(x).any() else None
    if form.op_type == "LogSoftmax" and x.dtype == float and not np.isfinite(x).all():
        departure = "it leaves some of a float64 row with an infinity or NaN as numbers"
    return form.node(x, axis=given_axis).giving(rounded(wanted, x.dtype), unlike_runtime=departure)


@node_test("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def test_losses(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=2, min_side=1, max_side=3)))
    classes, ignored = x.shape[1], draw(st.sampled_from([None, 0, -100, 7]))
    random = np.random.default_rng(draw(st.integers(0, 999)))
    labels = random.choice([*range(classes), ignored or 0], x[:, 0].shape).astype(draw(INDEX_DTYPES))
    weights = draw(st.sampled_from([None, random.uniform(0.5, 2, classes).astype(x.dtype)]))
    reduction = draw(st.sampled_from([None, "none", "sum", "mean"]))
    has_softmax = form.op_type == "SoftmaxCrossEntropyLoss"
    logs = along(log_softmax, exact(x), 1).astype(float) if has_softmax else exact(x)
    losses, shares = np.zeros(labels.shape), np.zeros(labels.shape)
    for place, label in np.ndenumerate(labels):
        if label != ignored:
            shares[place] = 1 if weights is None else weights[label]
            losses[place] = -shares[place] * logs[place[0], label, *place[1:]]
    loss = {"none": losses, "sum": losses.sum()}.get(reduction, losses.sum() / shares.sum())
    outputs = draw(st.integers(1, 1 + has_softmax))
    node = form.node(x, labels, weights, outputs=outputs, ignore_index=ignored, reduction=reduction)
    return node.giving(*(rounded(y, x.dtype) for y in (loss, logs)[:outputs])).with_scale(largest_finite(x))


def test_an_axis_that_is_named_twice_is_reduced_once():
    (y,) = run_node("cpu_ref", "ReduceSum", 13, np.float32([[1, 2], [3, 4]]), np.int64([0, -2]), keepdims=0)
    assert y.tolist() == [4, 6]
