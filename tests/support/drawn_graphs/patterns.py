"""Patterns that runtimes fuse or lay out anew, as exporters spell them and with one thing changed.

Each takes a builder and a tensor, adds nodes, and returns a tensor.
"""

import math

import numpy as np

from support.drawn_graphs.builder import Tensor, along, broadcast, resized

LAYER_NORM_TWISTS = (
    *("axis", "variance's axis", "two axes", "no keepdims", "other mean", "sum", "reversed", "power"),
    *("uncentred square", "other factor", "centred twice", "epsilon's rank", "epsilon is fed"),
    *("epsilon outside", "other root", "reciprocal", "odd scale", "no scale", "odd bias", "two biases"),
)
GELU_TWISTS = (
    *("root", "nearly the root", "inverted root", "one", "half", "other gate", "other factor", "tanh"),
    *("difference", "rank", "half is a vector", "half is fed", "third factor"),
)
ATTENTION_TWISTS = (
    *("axis", "scale is fed", "scale by key", "scale's rank", "scale after the mask", "scaled queries"),
    *("divided by scores", "mask by query", "mask subtracted", "two masks", "where", "scaled weights"),
    *("hidden rows", "rows of -inf"),
)
LINEAR_TWISTS = "Gemm", "batched weights", "weights first", "vector", "itself"
EPILOGUE_TWISTS = "any steps", "reversed", "rotated", "twice"


def odd_operand(graph, x):
    """Return an operand that broadcasts with `x`, but seldom as a bias or a scale would."""
    some_axes = [graph.pick(size, 1) for size in x.shape]
    higher_rank = (1, *[1] * (x.rank - 1), x.shape[-1]) if x.rank < 5 else ()
    wider = [3 if size == 1 else size for size in x.shape]
    return graph.operand(graph.pick(along(x, graph.pick(*range(x.rank))), some_axes, (), higher_rank, wider))


def vector(graph, x, axis):
    """Return an operand along one axis of `x`, with or without leading axes of size 1."""
    shape = along(x, axis)
    return graph.operand((1,) * graph.pick(0, x.rank - len(shape)) + shape)


# Layer normalisation and GELU


def layer_norm(graph, x):
    twist = graph.twist(*LAYER_NORM_TWISTS)
    last, other = [graph.pick(-1, x.rank - 1)], [graph.pick(*range(x.rank - 1))]
    axes = {"axis": other, "two axes": [-1, -2]}.get(twist, last)
    keepdims = int(twist != "no keepdims" or broadcast(x.shape, x.shape[:-1]) != x.shape)
    mean = graph.reduce("ReduceMean", graph.node("Tanh", x) if twist == "other mean" else x, axes, keepdims)
    centred = graph.binary("Sub", *((mean, x) if twist == "reversed" else (x, mean)))
    root = x if twist == "uncentred square" else centred
    if twist == "other factor":
        square = graph.binary("Mul", root, graph.node("Tanh", root))
    elif twist == "power" or graph.chance(60):
        square = graph.binary("Pow", root, graph.scalar(4 if twist == "power" else 2))
    else:
        square = graph.binary("Mul", root, root)
    reduction = "ReduceSum" if twist == "sum" else "ReduceMean"
    variance = graph.reduce(reduction, square, other if twist == "variance's axis" else axes, keepdims)
    if twist == "epsilon is fed":
        epsilon = graph.input(graph.pick((), x.shape[-1:]), lambda sizes: graph.random.uniform(0.1, 1, sizes))
    else:
        epsilon = graph.scalar(graph.pick(1e-5, 1e-3, 0.5), x.rank + 1 if twist == "epsilon's rank" else 0)
    if twist == "epsilon outside":
        spread = graph.binary("Add", graph.node("Sqrt", variance), graph.scalar(0.5))
    else:
        spread = graph.node(
            "Abs" if twist == "other root" else "Sqrt", graph.binary("Add", variance, epsilon)
        )
    centred = graph.binary("Sub", x, mean) if twist == "centred twice" else centred
    if twist == "reciprocal":
        y = graph.binary("Mul", centred, graph.node("Reciprocal", spread))
    else:
        y = graph.binary("Div", centred, spread)
    if twist != "no scale":
        y = graph.binary("Mul", y, odd_operand(graph, y) if twist == "odd scale" else vector(graph, y, -1))
    for _ in range(2 if twist == "two biases" else graph.pick(1, 1, 0)):
        y = graph.binary("Add", y, odd_operand(graph, y) if twist == "odd bias" else vector(graph, y, -1))
    return y


def layer_norm_node(graph, x):
    """ONNX's own node, and then a sum that may serve as its bias."""
    if graph.opset < 17:
        return layer_norm(graph, x)
    axis = graph.pick(-1, -1, -2)
    vectors = [graph.operand(x.shape[axis:]) for _ in range(graph.pick(1, 1, 2))]
    y = graph.node("LayerNormalization", x, *vectors, axis=axis, epsilon=1e-3)
    return graph.binary("Add", y, odd_operand(graph, y) if graph.chance(30) else vector(graph, y, -1))


def gelu(graph, x):
    twist = graph.twist(*GELU_TWISTS)
    root = {"root": 2, "nearly the root": 1.41, "inverted root": math.sqrt(0.5)}.get(twist, math.sqrt(2))
    gated = graph.node("Tanh", x) if twist == "other gate" else x
    if graph.chance(50):
        scaled = graph.binary("Mul", gated, graph.scalar(1 / root))
    else:
        scaled = graph.binary("Div", gated, graph.scalar(root))
    erf = graph.node("Tanh" if twist == "tanh" else "Erf", scaled)
    one = graph.scalar(2 if twist == "one" else 1, x.rank + 1 if twist == "rank" else graph.pick(0, 1))
    gate = graph.binary("Sub" if twist == "difference" else "Add", one, erf)
    if twist == "half is a vector":
        half = graph.operand(x.shape[-1:], lambda sizes: np.linspace(0.5, 1, sizes[0]))
    elif twist == "half is fed":
        half = graph.input((), lambda sizes: graph.random.choice([0.5, 0.25]))
    else:
        half = graph.scalar(0.25 if twist == "half" else 0.5)
    x = graph.node("Tanh", x) if twist == "other factor" else x
    a, b, c = graph.pick((x, gate, half), (x, half, gate), (gate, half, x))
    product = graph.binary("Mul", a, b)
    return graph.binary("Mul", graph.binary("Mul", product, x) if twist == "third factor" else product, c)


# Attention


def attention(graph, x):
    """Attend over a tensor that is by heads already, or that has none."""
    leading, depth = x.shape[:-2], x.shape[-1]
    if graph.chance(50):
        return attend(graph, x, *(graph.same_shape(x) for _ in "kv"))
    keys = graph.pick("keys", 4)
    shared = [[graph.pick(size, size, size, size, 1) for size in leading] for _ in "kv"]
    k, v = graph.operand((*shared[0], keys, depth)), graph.operand((*shared[1], keys, graph.pick(depth, 3)))
    return attend(graph, x, k, v)


def multi_head_attention(graph, x):
    """Project a sequence of rows, cut the projections into heads, attend, and join the heads."""
    if not isinstance(x.shape[-1], int):
        return attention(graph, x)
    heads, depth = graph.pick((2, 2), (4, 4), (1, 4), (3, 1))

    def by_heads(perm):
        rows = graph.binary("Add", matmul(graph, x, heads * depth), graph.operand([heads * depth]))
        cut = graph.node(
            "Reshape", rows, graph.constant([0, 0, heads, depth]), shape=(*x.shape[:2], heads, depth)
        )
        return graph.transpose(cut, perm)

    is_k_transposed = graph.chance(60)
    q, k, v = (
        by_heads((0, 2, 1, 3)),
        by_heads((0, 2, 3, 1) if is_k_transposed else (0, 2, 1, 3)),
        by_heads((0, 2, 1, 3)),
    )
    y = attend(graph, q, k, v, is_k_transposed)
    if y.shape != q.shape:
        return y
    y = graph.transpose(y, (0, 2, 1, 3))
    return graph.node("Reshape", y, graph.constant([0, 0, -1]), shape=(*x.shape[:2], heads * depth))


def attend(graph, q, k, v, is_k_transposed=False):
    twist = graph.twist(*ATTENTION_TWISTS)
    k = k if is_k_transposed else graph.transpose(k, (*range(k.rank - 2), k.rank - 1, k.rank - 2))
    q = graph.binary("Mul", q, graph.scalar(0.5)) if twist == "scaled queries" else q
    scores = graph.node("MatMul", q, k, shape=(*q.shape[:-1], k.shape[-1]))
    if twist == "divided by scores":
        scores = graph.binary(
            "Div", graph.scalar(2), graph.binary("Add", graph.node("Abs", scores), graph.scalar(1))
        )
    elif twist in ("scale is fed", "scale by key"):
        scores = graph.binary(
            "Mul", scores, graph.input(()) if twist == "scale is fed" else vector(graph, scores, -1)
        )
    elif twist != "scale after the mask" and graph.chance(80):
        scale = graph.scalar(graph.pick(2, 0.5, -2), scores.rank + 1 if twist == "scale's rank" else 0)
        scores = graph.binary(graph.pick("Div", "Mul"), scores, scale)
    # A row that is wholly masked gets NaN from a mask of -inf, and equal weights from a large finite one.
    lowest = float(np.finfo(graph.dtype).min)
    hidden = (
        graph.pick(-1e9, -math.inf, lowest, -1e4)
        if graph.dtype == np.float32
        else graph.pick(-1e4, -math.inf)
    )
    axis = graph.pick(-2, 1) if twist == "axis" else graph.pick(-1, scores.rank - 1)
    if twist in ("hidden rows", "rows of -inf"):
        hidden = -1e9 if twist == "hidden rows" and graph.dtype == np.float32 else -math.inf
    may_hide_rows = hidden != -1e4 and (twist in ("hidden rows", "rows of -inf") or graph.chance(50))
    with graph.unshared():
        for _ in range(2 if twist == "two masks" else graph.pick(1, 1, 1, 0)):
            scores = masked(graph, scores, twist, hidden, may_hide_rows)
        if twist == "scale after the mask":
            scores = graph.binary("Mul", scores, graph.scalar(0.5))
            graph.rounded.discard(scores.name)
        weights = graph.node("Softmax", scores, axis=axis)
        weights = graph.binary("Mul", weights, graph.scalar(2)) if twist == "scaled weights" else weights
        y = graph.node("MatMul", weights, v, shape=(*weights.shape[:-1], v.shape[-1]))
    if hidden in (-math.inf, lowest) and (may_hide_rows or twist == "axis"):
        graph.output(y.name)  # it may hold NaN, on which runtimes agree only in arithmetic
        return q
    return y


def masked(graph, scores, twist, hidden, may_hide_rows):
    """Return the scores with a bias, or with `hidden` added to some of them or put in their place."""
    *leading, queries, keys = scores.shape
    padding = (*leading[:1], *[1] * (len(leading) - 1), 1, keys)
    shape = (
        (queries, 1)
        if twist == "mask by query"
        else graph.pick(padding, (queries, keys), (keys,), scores.shape)
    )
    if graph.chance(25) or (not may_hide_rows and twist == "axis"):
        return graph.binary("Add", scores, graph.operand(shape))

    def visible(sizes, _=None):
        is_visible = graph.random.random(sizes) < 0.6
        is_visible[..., 0] = True
        return is_visible & (graph.random.random((*sizes[:-1], 1)) < (0.5 if may_hide_rows else 1))

    if twist == "where":
        y = graph.node(
            "Where", graph.fed(bool, shape, visible), scores, graph.scalar(hidden), shape=scores.shape
        )
    else:
        addend = -hidden if twist == "mask subtracted" else hidden
        if math.isfinite(hidden) and graph.chance(50):  # as BERT makes it of a mask of integers
            ones = graph.untracked("Cast", graph.fed(np.int64, shape, visible), to=graph.element_type)
            mask = graph.untracked("Mul", graph.untracked("Sub", graph.scalar(1), ones), graph.scalar(addend))
        else:
            mask = graph.operand(shape, lambda sizes: np.where(visible(sizes), 0, addend)).name
            graph.rounded.discard(mask)
        y = graph.binary("Sub" if twist == "mask subtracted" else "Add", scores, Tensor(mask, tuple(shape)))
    graph.rounded.discard(y.name)  # a sum that swallows a score does so in every runtime
    return y


# Products, and what follows them


def matmul(graph, x, columns):
    depth = x.shape[-1]
    w = graph.weights((depth, columns), depth if isinstance(depth, int) else 4)
    return graph.node("MatMul", x, w, shape=resized(x.shape, -1, columns))


def linear(graph, x):
    twist = graph.twist(*LINEAR_TWISTS)
    depth, columns = x.shape[-1], graph.pick(x.shape[-1], x.shape[-1], 4, 1, 36)
    if twist == "Gemm" and x.rank == 2:
        inputs = [
            graph.weights((columns, depth), 8),
            graph.operand(graph.pick((columns,), (x.shape[0], 1), ())),
        ]
        factors = {name: graph.pick(1.0, 0.5) for name in ("alpha", "beta")}
        y = graph.node(
            "Gemm", x, *inputs[: graph.pick(2, 1)], shape=(x.shape[0], columns), transB=1, **factors
        )
    elif twist == "batched weights":
        y = graph.node(
            "MatMul",
            x,
            graph.weights((*x.shape[:-2], depth, columns), 8),
            shape=resized(x.shape, -1, columns),
        )
    elif twist == "weights first":
        y = graph.node("MatMul", graph.weights((4, x.shape[-2]), 8), x, shape=resized(x.shape, -2, 4))
    elif twist == "vector" and x.rank > 2:
        y = graph.node("MatMul", x, graph.weights((depth,), 8), shape=x.shape[:-1])
    elif twist == "itself" and depth == x.shape[-2]:
        y = graph.node("MatMul", x, x)
    else:
        y = matmul(graph, x, columns)
    return epilogue(graph, y, -1, ["bias", "residual", "activation"])


def epilogue(graph, y, axis, usual_steps):
    """Add most of the usual steps in their order, or else steps that are not in that order."""
    twist = graph.twist(*EPILOGUE_TWISTS)
    if twist == "reversed":
        steps = usual_steps[::-1]
    elif twist == "rotated":
        steps = [usual_steps[-2], *usual_steps[:-2], usual_steps[-1]]
    elif twist == "twice":
        steps = [step for step in usual_steps for _ in range(2)]
    elif twist == "any steps":
        others = "odd sum", "odd product", "difference", "quotient", "scale", "leak"
        steps = [graph.pick(*usual_steps, *usual_steps, *others) for _ in range(graph.pick(2, 3, 4))]
    else:
        steps = [step for step in usual_steps if not graph.chance(30)]
    for step in steps:
        if step in ("bias", "scale"):
            y = graph.binary("Add" if step == "bias" else "Mul", y, vector(graph, y, axis))
        elif step in ("odd sum", "odd product"):
            y = graph.binary("Add" if step == "odd sum" else "Mul", y, odd_operand(graph, y))
        elif step == "difference":
            y = graph.binary(
                "Sub", *graph.pick(lambda a, b: (a, b), lambda a, b: (b, a))(y, vector(graph, y, axis))
            )
        elif step == "quotient":
            y = graph.binary("Div", y, graph.positive(along(y, axis)))
        elif step == "residual":
            y = graph.binary(graph.pick("Add", "Sum"), y, graph.same_shape(y))
        elif step == "batch norm":
            y = normalised_by_channel(graph, y)
        elif step == "leak":
            y = graph.node("LeakyRelu", y)
        else:
            y = gelu(graph, y) if graph.chance(30) else graph.node("Relu", y)
    return y


def convolution(graph, x):
    channels, sides = x.shape[1], x.shape[2:]
    if not isinstance(channels, int):
        return linear(graph, x)
    groups = graph.pick(1, 1, 1, channels, math.gcd(channels, 2))
    filters = graph.pick(channels, channels, 4 * groups if groups < 4 else channels, groups)
    taps, stride = graph.pick(3, 1), graph.pick(1, 1, 1, 2)
    w = graph.weights((filters, channels // groups, *[taps] * len(sides)), channels // groups * taps**2)
    bias = [graph.operand([filters])] if graph.chance(50) else []
    shape = (x.shape[0], filters, *strided(graph, sides, stride))
    window = {"pads": [taps // 2] * 2 * len(sides), "strides": [stride] * len(sides)}
    y = graph.node("Conv", x, w, *bias, shape=shape, group=groups, **window)
    return epilogue(graph, y, 1, [*graph.pick(["batch norm"], ["scale", "bias"]), "residual", "activation"])


def strided(graph, sides, stride):
    return (
        sides if stride == 1 else [graph.dimension(lambda size: -(-size // stride), side) for side in sides]
    )


def normalised_by_channel(graph, x):
    channels = x.shape[1:2]
    vectors = *(graph.operand(channels) for _ in ("scale", "bias", "mean")), graph.positive(channels)
    return graph.node("BatchNormalization", x, *vectors, epsilon=graph.pick(1e-5, 0.5))


def batch_norm(graph, x):
    return epilogue(graph, normalised_by_channel(graph, x), 1, ["scale", "bias", "activation"])


# Layouts


def between_windows(graph, x):
    """Put nodes after a convolution or a pool, which may then have to work in another layout."""
    y = graph.pick(pool, convolution)(graph, x)
    for _ in range(graph.pick(1, 2, 3)):
        if y.rank == 4:
            y = graph.pick(elementwise, join, pad, resize, reduction, permute, pool, batch_norm)(graph, y)
    return y


def pool(graph, x):
    stride, window = graph.pick(1, 2), graph.pick((3, 3), (1, 3))
    shape = (*x.shape[:2], *strided(graph, x.shape[2:], stride))
    attrs = {"kernel_shape": window, "pads": [taps // 2 for taps in window] * 2, "strides": [stride] * 2}
    return graph.node(graph.pick("MaxPool", "AveragePool"), x, shape=shape, **attrs)


def elementwise(graph, x):
    kind = graph.pick("function", "pair", "odd operand", "clip", "where", "softmax")
    if kind == "function":
        return graph.node(graph.pick("Relu", "Sigmoid", "Tanh", "Identity"), x)
    if kind == "clip":
        return graph.node("Clip", x, graph.scalar(-0.5), graph.scalar(1))
    if kind == "softmax":
        return graph.node("Softmax", x, axis=graph.pick(1, -1))
    other = graph.same_shape(x) if kind == "pair" else odd_operand(graph, x)
    if kind == "where":  # the larger of the two, so that a comparison which rounding flips does no harm
        is_less = graph.untracked("Less", x, other)
        return graph.node("Where", is_less, other, x, shape=broadcast(x.shape, other.shape))
    return graph.binary(graph.pick("Add", "Sub", "Mul", "Max"), x, other)


def join(graph, x):
    axis = graph.pick(1, *range(-x.rank, x.rank))
    shape = resized(x.shape, axis, graph.dimension(lambda size: 2 * size, x.shape[axis]))
    other = graph.node("Relu", x) if graph.chance(50) else graph.same_shape(x)
    return graph.node("Concat", *graph.pick((x, other), (other, x)), shape=shape, axis=axis)


def pad(graph, x):
    before, after = ([graph.pick(0, 0, 1, 2) for _ in x.shape] for _ in range(2))
    shape = [
        graph.dimension(lambda *sizes: sum(sizes), size, a, b) if a + b else size
        for size, a, b in zip(x.shape, before, after, strict=True)
    ]
    return graph.node(
        "Pad", x, graph.constant(before + after), shape=shape, mode=graph.pick("constant", "edge")
    )


def resize(graph, x):
    factors = [1, 1, *graph.pick((2, 2), (1, 2), (3, 1))]
    shape = [
        graph.dimension(lambda a, b: a * b, size, factor) if factor > 1 else size
        for size, factor in zip(x.shape, factors, strict=True)
    ]
    inputs = graph.constant([], np.float32), graph.constant(factors, np.float32)
    return graph.node("Resize", x, *inputs, shape=shape, mode=graph.pick("nearest", "linear"))


def reduction(graph, x):
    """Reduce, and often scale the input by the result, as squeeze-and-excitation does."""
    if x.rank == 4 and graph.chance(30):
        y = graph.node("GlobalAveragePool", x, shape=(*x.shape[:2], 1, 1))
    else:
        axes = graph.pick([1], [-1], [-2], [0], [0, -1], [-2, -1])
        keepdims = int(x.rank - len(axes) < 2 or not graph.chance(25))
        y = graph.reduce(graph.pick("ReduceMean", "ReduceMax", "ReduceSum"), x, axes, keepdims)
    return graph.binary("Mul", x, graph.node("Sigmoid", y)) if y.rank == x.rank and graph.chance(50) else y


def permute(graph, x):
    """Transpose once or more, by orders that may cancel each other or a change of layout."""
    axes = list(range(x.rank))
    channels_last, channels_first = [0, *axes[2:], 1], [0, axes[-1], *axes[1:-1]]
    for _ in range(graph.pick(1, 2, 3)):
        x = graph.transpose(x, graph.pick(channels_last, channels_first, axes[::-1], [1, 0, *axes[2:]], axes))
    return x


ANY_RANK = range(2, 100)
PATTERNS = [
    (linear, ANY_RANK),
    (layer_norm, ANY_RANK),
    (layer_norm, ANY_RANK),
    (layer_norm_node, ANY_RANK),
    (gelu, ANY_RANK),
    (linear, ANY_RANK),
    (attention, [3, 4]),
    (attention, [4]),
    (multi_head_attention, [3]),
    (multi_head_attention, [3]),
    (convolution, [3, 4]),
    (convolution, [4]),
    (between_windows, [4]),
    (between_windows, [4]),
    (between_windows, [4]),
    (batch_norm, ANY_RANK),
    (elementwise, ANY_RANK),
    (permute, ANY_RANK),
]
"""Each with the ranks that it takes. One that is listed twice is drawn twice as often."""
TWISTED = [
    *((layer_norm, (4, 4, 4), twist) for twist in LAYER_NORM_TWISTS),
    *((gelu, ("batch", 4), twist) for twist in GELU_TWISTS),
    *((attention, ("batch", 4, 4, 4), twist) for twist in ATTENTION_TWISTS),
    *((linear, (4, 4) if twist == "Gemm" else (4, 4, 4), twist) for twist in LINEAR_TWISTS + EPILOGUE_TWISTS),
    *((convolution, ("batch", 4, 4, 4), twist) for twist in EPILOGUE_TWISTS),
]
"""Every near miss, each with a shape of input that can show it."""
