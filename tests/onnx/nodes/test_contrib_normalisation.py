"""The normalisations that ONNX Runtime defines for itself."""

import numpy as np
from hypothesis import strategies as st

from support.nodes import axes, node_test, shapes, tensors

FLOATS = "float32", "float16"
EPSILONS = st.sampled_from([None, 1e-5, 0.25])
SIDES = st.integers(1, 4)
HIDDEN_SIZES = st.sampled_from([8, 5, 19])


def spread_out(dtype, shape):
    """Arrays without ties. In a row of equal elements, a tiny epsilon would magnify the rounding."""
    return tensors(dtype, shape, kinds=["ordinary"])


@node_test(
    "com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization", dtypes=FLOATS
)
def test_skip_normalisations(draw, form):
    shape = (*draw(shapes(1, 2, min_side=1)), draw(HIDDEN_SIZES))
    skip_shape = draw(st.sampled_from([shape, shape[-2:], (1, *shape[-2:])[-len(shape) :]]))
    x, skip, gamma = (draw(spread_out(form.dtype, each)) for each in (shape, skip_shape, shape[-1:]))
    others = [draw(st.none() | spread_out(form.dtype, shape[-1:])) for _ in form.schema.inputs[3:]]
    outputs = draw(st.sampled_from([(0,), (0, 3)]))
    return form.node(x, skip, gamma, *others, outputs=outputs, epsilon=draw(EPSILONS))


@node_test("LayerNormalization", "SimplifiedLayerNormalization", dtypes=FLOATS, opsets=[11, 16])
def test_normalisations_in_the_domain_of_onnx(draw, form):
    x = draw(spread_out(form.dtype, (*draw(shapes(0, 3, min_side=1)), draw(HIDDEN_SIZES))))
    axis = draw(st.none() | axes(x.ndim))
    weights = spread_out(form.dtype, x.shape[-1 if axis is None else axis :])
    attrs = {"axis": axis, "epsilon": draw(EPSILONS), "stash_type": draw(st.sampled_from([None, 1]))}
    if form.op_type == "SimplifiedLayerNormalization":
        return form.node(x, draw(weights), **attrs)
    outputs = draw(st.sampled_from([1, 3]))
    return form.node(x, draw(weights), draw(st.none() | weights), outputs=outputs, **attrs)


@node_test("com.microsoft.EmbedLayerNormalization", dtypes=FLOATS)
def test_embedding_normalisation(draw, form):
    batch, length, hidden = draw(SIDES), draw(SIDES), draw(HIDDEN_SIZES)
    random = np.random.default_rng(draw(st.integers(0, 2**16)))

    def below(bound, rows=batch):
        return random.integers(0, bound, (rows, length), np.int32)

    words, positions, segments = (draw(spread_out(form.dtype, (rows, hidden))) for rows in (9, 4, 2))
    gamma, beta = (draw(spread_out(form.dtype, [hidden])) for _ in range(2))
    segment_ids, segments = draw(st.sampled_from([(below(2), segments), (None, None)]))
    mask = draw(st.sampled_from([None, below(2), below(3)]))
    position_ids = draw(st.sampled_from([None, below(4), below(4, rows=1)]))
    return form.node(
        *(below(9), segment_ids, words, positions, segments, gamma, beta, mask, position_ids),
        outputs=draw(st.sampled_from([2, 3])),
        epsilon=draw(EPSILONS),
        mask_index_type=draw(st.sampled_from([None, 1])),
    )


@node_test("com.microsoft.QEmbedLayerNormalization", dtypes=["int8", "uint8"])
def test_quantised_embedding_normalisation(draw, form):
    batch, length, hidden = draw(SIDES), draw(SIDES), draw(HIDDEN_SIZES)
    random, limits = np.random.default_rng(draw(st.integers(0, 2**16))), np.iinfo(form.dtype)

    def some_bytes(*shape):
        return np.array(random.integers(limits.min, limits.max + 1, shape), form.dtype)

    weights = [*(some_bytes(rows, hidden) for rows in (9, 4, 2)), some_bytes(hidden), some_bytes(hidden)]
    scales = [np.array(random.uniform(0.005, 0.02), np.float32) for _ in weights]
    zeros = [some_bytes() for _ in weights]
    tokens, segments, mask = (random.integers(0, bound, (batch, length), np.int32) for bound in (9, 2, 2))
    if draw(st.booleans()):
        segments = weights[2] = scales[2] = zeros[2] = None
    mask = draw(st.sampled_from([None, mask]))
    return form.node(tokens, segments, *weights, mask, *scales, *zeros, outputs=2, epsilon=draw(EPSILONS))
