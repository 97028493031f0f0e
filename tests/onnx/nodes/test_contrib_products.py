"""The forms of GELU and the fused products that ONNX Runtime defines for itself."""

import numpy as np
from hypothesis import strategies as st

from support.node_draws import FLAGS, shapes_within
from support.nodes import node_test, shapes, tensors
from support.windows import integers

FLOATS = "float32", "float16"
FACTORS = st.sampled_from([None, 0.5, -1.5, 1.0])
CONV_PARAMETERS = {
    **dict.fromkeys([None, "Relu", "Sigmoid", "Tanh", "HardSwish"]),
    "LeakyRelu": [0.25],
    "Clip": [-1.0, 6.0],
    "HardSigmoid": [0.125, 0.25],
}
GEMM_PARAMETERS = {
    **{name: [] for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign")},
    **{name: ["alpha"] for name in ("Elu", "LeakyRelu", "ThresholdedRelu")},
    "HardSigmoid": ["alpha", "beta"],
    "Selu": ["alpha", "gamma"],
}


@node_test("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu", dtypes=FLOATS)
def test_gelus(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1, min_side=1)))
    biases = tensors(form.dtype, x.shape[-1:])
    by_op_type = {"Gelu": st.none(), "BiasGelu": biases, "FastGelu": st.none() | biases}
    return form.node(x, draw(by_op_type[form.op_type.removeprefix("com.microsoft.")]))


@node_test("com.microsoft.QuickGelu", dtypes=FLOATS)
def test_quick_gelu(draw, form):
    return form.node(draw(tensors(form.dtype, shapes())), alpha=draw(FACTORS))


@node_test("com.microsoft.FusedMatMul", dtypes=FLOATS, examples=2)
def test_fused_matmul(draw, form):
    (rows, depth, columns), batch = draw(integers(3, 1, 4)), draw(shapes(0, 2, min_side=1, max_side=3))
    attrs, factors = {"alpha": draw(FACTORS)}, []
    may_move_batches = bool(batch) and draw(st.booleans())  # that needs two factors of one rank
    for name, matrix in ("A", (rows, depth)), ("B", (depth, columns)):
        attrs[f"trans{name}"] = draw(FLAGS)
        attrs[f"transBatch{name}"] = draw(FLAGS) if may_move_batches else None
        leading = batch if may_move_batches else draw(shapes_within(batch))
        first, last = matrix[::-1] if attrs[f"trans{name}"] else matrix
        shape = (first, *leading, last) if attrs[f"transBatch{name}"] else (*leading, first, last)
        is_vector = not may_move_batches and draw(st.sampled_from([False] * 7 + [True]))
        factors.append(draw(tensors(form.dtype, [depth] if is_vector else shape)))
    a, b = factors
    node = form.node(a, b, **attrs).with_scale(4)
    if attrs["transA"] and a.ndim > 1 and b.ndim == 1:
        y = (attrs["alpha"] or 1) * (a.mT.astype(np.float64) @ b)
        return node.giving(y.astype(form.dtype), unlike_runtime="it misreads a transposed A if B is a vector")
    return node


@node_test("com.microsoft.FusedGemm", dtypes=FLOATS, examples=2)
def test_fused_gemm(draw, form):
    rows, depth, columns = draw(integers(3, 1, 4))
    trans_a, trans_b, activation = draw(FLAGS), draw(FLAGS), draw(st.sampled_from([*GEMM_PARAMETERS]))
    a = draw(tensors(form.dtype, (depth, rows) if trans_a else (rows, depth)))
    b = draw(tensors(form.dtype, (columns, depth) if trans_b else (depth, columns)))
    c = draw(st.none() | tensors(form.dtype, shapes_within((rows, columns))))
    attrs = {"transA": trans_a, "transB": trans_b, "alpha": draw(FACTORS), "beta": draw(FACTORS)}
    for name in GEMM_PARAMETERS[activation]:
        attrs[f"activation_{name}"] = draw(st.sampled_from([0.25, 1.5]))
    return form.node(a, b, c, activation=activation, **attrs).with_scale(4)


@node_test("com.microsoft.FusedConv", dtypes=FLOATS, examples=2)
def test_fused_convolution(draw, form):
    rank, (batch, groups, channels, filters) = draw(st.sampled_from([2, 2, 1, 3])), draw(integers(4, 1, 2))
    size, strides, dilations = (np.array(draw(integers(rank, 1, most))) for most in (3, 2, 2))
    pads, spans = np.array(draw(integers(2 * rank, 0, 1))), (size - 1) * dilations + 1
    image = spans + draw(integers(rank, 0, 3))
    positions = (image + pads[:rank] + pads[rank:] - spans) // strides + 1
    x = draw(tensors(form.dtype, (batch, groups * channels, *image)))
    w = draw(tensors(form.dtype, (groups * filters, channels, *size)))
    bias = draw(st.none() | tensors(form.dtype, [len(w)]))
    residual = draw(st.none() | tensors(form.dtype, (batch, len(w), *positions)))
    activation = draw(st.sampled_from([*CONV_PARAMETERS]))
    window = {"kernel_shape": size, "strides": strides, "dilations": dilations, "pads": pads}
    attrs = {name: sizes.tolist() for name, sizes in window.items()}
    attrs |= {"group": groups, "activation": activation, "activation_params": CONV_PARAMETERS[activation]}
    return form.node(x, w, bias, residual, **attrs).with_scale(4)
