"""The normalisations."""

import numpy as np
import pytest
from hypothesis import strategies as st

from support.node_draws import code_of, exact, rounded, run_node, shapes_within, some_axes
from support.nodes import axes, node_test, shapes, tensors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EPSILONS = st.sampled_from([None, 0.125, 2.0**-10])
FLOATS = st.sampled_from([np.dtype(name) for name in ("float32", "float16", "float64", "bfloat16")])


def or_default(epsilon):
    return epsilon or float(np.float32(1e-5))


def standardised(x, over, epsilon):
    return (x - x.mean(over, keepdims=True)) / np.sqrt(x.var(over, keepdims=True) + or_default(epsilon))


def by_channel(vector, x):
    """Shape a vector, or opset 7's image, to broadcast along axis 1 of `x`."""
    return exact(vector).reshape(vector.shape + (1,) * (x.ndim - 1 - vector.ndim))


@node_test("LayerNormalization", examples=2)
def test_layer_normalisation(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1, min_side=1)))
    given_axis, epsilon, outputs = draw(st.none() | axes(x.ndim)), draw(EPSILONS), draw(st.integers(1, 3))
    axis = (-1 if given_axis is None else given_axis) % x.ndim
    parameters = tensors(form.dtype, st.just(x.shape[axis:]) | shapes_within(x.shape))
    scale, bias = draw(parameters), draw(st.none() | parameters)
    stash, over = draw(st.sampled_from([None, "float32", "bfloat16"])), tuple(range(axis, x.ndim))
    y = standardised(exact(x), over, epsilon) * exact(scale) + (0 if bias is None else exact(bias))
    statistics = (
        exact(x).mean(over, keepdims=True),
        (exact(x).var(over, keepdims=True) + or_default(epsilon)) ** -0.5,
    )
    wanted = rounded(y, x.dtype), *(rounded(each, stash or "float32") for each in statistics)
    attrs = {"axis": given_axis, "epsilon": epsilon, "stash_type": stash and code_of(stash)}
    departure = "it gives no array of bfloat16" if stash == "bfloat16" and outputs > 1 else None
    node = form.node(x, scale, bias, outputs=outputs, **attrs)
    return node.giving(*wanted[:outputs], unlike_runtime=departure).with_scale(20)


@node_test("RMSNormalization")
def test_rms_normalisation(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1, min_side=1)))
    given_axis, epsilon = draw(st.none() | axes(x.ndim)), draw(EPSILONS)
    axis = (-1 if given_axis is None else given_axis) % x.ndim
    scale = draw(tensors(draw(st.just(x.dtype) | FLOATS), st.just(x.shape[axis:]) | shapes_within(x.shape)))
    mean_square = (exact(x) ** 2).mean(tuple(range(axis, x.ndim)), keepdims=True)
    y = rounded(exact(x) / np.sqrt(mean_square + or_default(epsilon)) * exact(scale), scale.dtype)
    departure = None if scale.dtype == x.dtype else "it has no kernel for two dtypes"
    return form.node(x, scale, axis=given_axis, epsilon=epsilon).giving(y, unlike_runtime=departure)


@node_test("InstanceNormalization", "GroupNormalization")
def test_group_normalisation(draw, form):
    batch, groups = draw(st.integers(0, 2)), draw(st.integers(1, 3))
    members = draw(st.integers(1, 3)) if form.has("num_groups") else 1
    x = draw(tensors(form.dtype, (batch, groups * members, *draw(shapes(1, 3, min_side=1, max_side=3)))))
    repeats, epsilon = members if form.opset < 21 else 1, draw(EPSILONS)
    scale, bias = (draw(tensors(form.dtype, [x.shape[1] // repeats])) for _ in range(2))
    grouped = exact(x).reshape(batch, groups, members * np.prod(x.shape[2:]))
    y = standardised(grouped, 2, epsilon).reshape(x.shape)
    y = y * by_channel(scale.repeat(repeats), x) + by_channel(bias.repeat(repeats), x)
    node = form.node(x, scale, bias, epsilon=epsilon, num_groups=groups if form.has("num_groups") else None)
    departure = None
    if form.has("num_groups") and (form.opset < 21 or not batch or x.dtype == float):
        departure = "it runs ONNX's function body, which is deprecated or in float32, and fails on no batch"
    return node.giving(rounded(y, x.dtype), unlike_runtime=departure).with_scale(20)


@node_test("BatchNormalization", examples=2)
def test_batch_normalisation(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1 if form.opset >= 9 else 2, min_side=1)))
    spatial = draw(st.sampled_from([None, 0, 1])) if form.has("spatial") else None
    shape = x.shape[1:] if spatial == 0 else x.shape[1:2] or (1,)
    affine_dtype, moment_dtype = (
        draw(st.just(x.dtype) | FLOATS) if form.opset >= i else x.dtype for i in (15, 14)
    )
    scale, bias = (draw(tensors(affine_dtype, shape)) for _ in range(2))
    mean, variance = draw(tensors(moment_dtype, shape)), abs(draw(tensors(moment_dtype, shape)))
    is_training, epsilon, momentum = draw(st.booleans()), draw(EPSILONS), draw(st.sampled_from([None, 0.25]))
    used, extra = (mean, variance), []
    if is_training:
        over = (0,) if spatial == 0 else (0, *range(2, x.ndim))
        used = exact(x).mean(over).reshape(shape), exact(x).var(over).reshape(shape)
        keep = momentum or float(np.float32(0.9))
        running = (
            exact(old) * keep + new * (1 - keep) for old, new in zip((mean, variance), used, strict=True)
        )
        extra = [rounded(each, moment_dtype) for each in (*running, *used)[: 2 if form.opset >= 14 else 4]]
    y = (exact(x) - by_channel(used[0], x)) / np.sqrt(by_channel(used[1], x) + or_default(epsilon))
    y = rounded(y * by_channel(scale, x) + by_channel(bias, x), x.dtype)
    attrs = {"epsilon": epsilon, "momentum": momentum, "spatial": spatial}
    attrs["training_mode"] = 1 if is_training and form.opset >= 14 else None
    departure = None
    if is_training and form.opset < 14:
        departure = "its saved_var is the reciprocal of the standard deviation"

    node = form.node(x, scale, bias, mean, variance, outputs=1 + len(extra), **attrs)
    return node.giving(y, *extra, unlike_runtime=departure).with_scale(20)


@node_test("MeanVarianceNormalization")
def test_mean_variance_normalisation(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1, min_side=2, max_side=4)))
    named = draw(st.none() | some_axes(form, 4) if x.ndim == 4 else some_axes(form, x.ndim))
    epsilon = draw(EPSILONS) if form.has("epsilon") else None
    over = (0, 2, 3) if named is None else tuple(named) or None
    spread = exact(x).std(over, keepdims=True) + (epsilon or float(np.float32(1e-9)))
    y = rounded((exact(x) - exact(x).mean(over, keepdims=True)) / spread, x.dtype)

    departure = None if named != [] else "it refuses empty axes"
    if x.dtype != np.float32:
        departure = "it runs ONNX's function body, which mixes the input's dtype with float32"
    return form.node(x, axes=named, epsilon=epsilon).giving(y, unlike_runtime=departure).with_scale(10)


@node_test("LpNormalization")
def test_lp_normalisation(draw, form):
    kind = draw(st.sampled_from(["ordinary", "ties", "ties" if form.dtype == float else "extreme"]))
    x = draw(tensors(form.dtype, shapes(min_rank=1), [kind]))
    axis, order = draw(st.none() | axes(x.ndim)), draw(st.sampled_from([None, 1, 2]))
    norm = np.linalg.norm(exact(x), order or 2, -1 if axis is None else axis, keepdims=True)
    departure = "its squares overflow" if kind == "extreme" else None
    y = rounded(np.where(norm == 0, 0, exact(x) / norm), x.dtype)
    return form.node(x, axis=axis, p=order).giving(y, unlike_runtime=departure)


@node_test("LRN")
def test_local_response_normalisation(draw, form):
    x, size = draw(tensors(form.dtype, shapes(min_rank=3, min_side=1))), draw(st.integers(1, 6))
    attrs = {name: draw(st.sampled_from([None, 0.5, 2.0])) for name in ("alpha", "beta", "bias")}
    alpha, beta, bias = attrs["alpha"] or float(np.float32(1e-4)), attrs["beta"] or 0.75, attrs["bias"] or 1
    y = exact(x)
    for channel in range(x.shape[1]):
        nearby = exact(x)[:, max(channel - (size - 1) // 2, 0) : channel + size // 2 + 1]
        y[:, channel] /= (bias + alpha / size * (nearby**2).sum(1)) ** beta
    departure = None if size % 2 and x.ndim == 4 else "it takes only rank 4 and odd sizes"
    return form.node(x, size=size, **attrs).giving(rounded(y, x.dtype), unlike_runtime=departure)


def test_more_outputs_mean_training_before_opset_14():
    one, zero = np.float32([1]), np.float32([0])
    inputs = np.float32([[10], [20]]), one, zero, zero, one
    y, *statistics = run_node("cpu_ref", "BatchNormalization", 13, *inputs, outputs=5)
    np.testing.assert_allclose(y, [[-1], [1]], 1e-6)
    np.testing.assert_allclose(statistics, [[1.5], [3.4], [15], [25]], 1e-6)
