"""Patterns whose shapes or paths are decided as the model runs.

Every decision follows from a shape or from an input of integers or bools, never from a rounded value.
"""

import numpy as np
from onnx import TensorProto, helper

from support.drawn_graphs import patterns
from support.drawn_graphs.builder import Tensor, along, resized


def size_of(graph, x, axis):
    """Return the name of a scalar that holds one of the tensor's sizes, read as exporters do."""
    return graph.untracked("Gather", graph.untracked("Shape", x), graph.constant(axis))


def as_float(graph, name, shape=()):
    return Tensor(graph.untracked("Cast", name, to=graph.element_type), shape)


# Arithmetic on shapes


def on_rows(graph, x):
    """Flatten the leading axes, apply a pattern, and restore them."""
    rows, count = size_of(graph, x, 0), x.shape[0]
    for axis in range(1, x.rank - 1):
        rows = graph.untracked("Mul", rows, size_of(graph, x, axis))
        count = graph.dimension(lambda a, b: a * b, count, x.shape[axis])
    flat_shape = graph.untracked(
        "Concat", graph.with_axes("Unsqueeze", rows, [0]), graph.constant([-1]), axis=0
    )
    flat = graph.node("Reshape", x, flat_shape, shape=(count, x.shape[-1]))
    return graph.node("Reshape", same_shaped(graph, flat), graph.untracked("Shape", x), shape=x.shape)


def with_positions(graph, x):
    """Combine the tensor with values that are made from its shape alone."""
    kind = graph.pick("positions", "size", "ones", "expanded")
    size = size_of(graph, x, -1)
    if kind == "positions":
        positions = graph.untracked("Range", graph.constant(0), size, graph.constant(1))
        other = graph.binary("Div", as_float(graph, positions, x.shape[-1:]), as_float(graph, size))
    elif kind == "size":
        return graph.binary("Div", x, graph.node("Sqrt", as_float(graph, size)))
    elif kind == "ones":
        fill = helper.make_tensor("fill", graph.element_type, [1], [graph.pick(1, 0.5)])
        other = graph.node("ConstantOfShape", graph.untracked("Shape", x), shape=x.shape, value=fill)
    else:
        other = graph.node("Expand", graph.operand(along(x, 1)), graph.untracked("Shape", x), shape=x.shape)
    return graph.binary(graph.pick("Add", "Mul"), x, other)


# Shapes that depend on data


def shortened(graph, x):
    """Keep as many elements along one axis as an input says, and at least one."""
    axis, kind = graph.pick(*range(x.rank)), graph.pick("Slice", "NonZero", "Compress", "TopK")
    kept = graph.dimension(lambda size, count: min(size, count + 1), x.shape[axis], "count")
    shape = resized(x.shape, axis, kept)
    if kind in ("NonZero", "Compress"):
        is_kept = graph.fed(
            bool, [x.shape[axis]], lambda sizes, run: graph.random.permutation(sizes[0]) <= run["count"]
        )
        if kind == "Compress":
            return graph.node("Compress", x, is_kept, shape=shape, axis=axis)
        places = graph.untracked("Reshape", graph.untracked("NonZero", is_kept), graph.constant([-1]))
        graph.output(places, TensorProto.INT64)
        return graph.node("Gather", x, places, shape=shape, axis=axis)
    count = graph.fed(np.int64, [1], lambda _, run: graph.sizes([kept], run))
    if kind == "TopK":
        y = graph.track(graph.untracked("TopK", x, count, outputs=2, axis=axis)[0], shape)
    else:
        y = graph.node("Slice", x, graph.constant([0]), count, graph.constant([axis]), shape=shape)
    # The number that decided a shape is used again, as data.
    graph.output(graph.untracked(graph.pick("Identity", "Neg"), count), TensorProto.INT64)
    return graph.binary("Div", y, as_float(graph, count, (1,))) if graph.chance(50) else y


# Control flow


def same_shaped(graph, x):
    """Apply a pattern that keeps the shape. If this draw of it does not, its nodes are left unused."""
    choices = [patterns.linear, patterns.layer_norm, patterns.gelu, patterns.batch_norm, with_positions]
    choices += [patterns.convolution, patterns.attention] if x.rank == 4 else []
    choices += [branch, loop] if graph.depth == 1 else []
    y = graph.pick(*choices)(graph, x)
    return y if y.shape == x.shape else x


def branch(graph, x):
    kind = graph.pick("input", "shape", "constant")
    if kind == "input":
        condition = graph.fed(bool, [], lambda _, run: run["flag"])
    elif kind == "shape":
        condition = graph.untracked("Equal", size_of(graph, x, 0), graph.constant(1))
    else:
        condition = graph.constant(graph.pick(True, False), bool)
    branches = {}
    for name in ("then_branch", "else_branch"):
        with graph.scope() as nodes:
            y = graph.untracked("Identity", x if graph.chance(20) else same_shaped(graph, x))
        branches[name] = helper.make_graph(nodes, name, [], [graph.declare(y)])
    return graph.node("If", condition, shape=x.shape, **branches)


def loop(graph, x):
    """Carry the tensor through a body. One that takes at least one turn also stacks a value from each."""
    stacks = graph.chance(50)
    turns = graph.fed(np.int64, [], lambda _, run: run["count"] + stacks)
    turn, goes_on, carried = map(graph.name, ("turn", "goes_on", "carried"))
    with graph.scope() as nodes:
        y = same_shaped(graph, graph.track(carried, x.shape))
        y = graph.node("Tanh", graph.binary("Add", y, as_float(graph, turn)))
        if graph.chance(30):
            goes_on_next = graph.untracked("Less", turn, graph.constant(1))
        else:
            goes_on_next = graph.untracked("Identity", goes_on)
        results = [y.name, *([graph.untracked("Identity", carried)] if stacks else [])]
    inputs = [graph.declare(turn, TensorProto.INT64, []), graph.declare(goes_on, TensorProto.BOOL, [])]
    outputs = [graph.declare(goes_on_next, TensorProto.BOOL, []), *map(graph.declare, results)]
    body = helper.make_graph(nodes, "body", [*inputs, graph.declare(carried)], outputs)
    made = graph.untracked("Loop", turns, graph.constant(True, bool), x, outputs=len(results), body=body)
    if stacks:
        graph.output(made[1])
    return graph.track(made[0] if stacks else made, x.shape)


def scan(graph, x):
    """Run through the first axis in either direction, with a state that each slice is added to."""
    state, row, first = graph.name("state"), graph.name("row"), graph.operand(x.shape[1:])
    with graph.scope() as nodes:
        total = graph.binary("Add", graph.track(state, x.shape[1:]), graph.track(row, x.shape[1:]))
        y = graph.node("Tanh", same_shaped(graph, total))
        results = y.name, graph.untracked("Neg", y)
    outputs = [graph.declare(name, shape=[None] * (x.rank - 1)) for name in results]
    body = helper.make_graph(nodes, "body", [graph.declare(state), graph.declare(row)], outputs)
    directions = {f"scan_{side}_directions": [graph.pick(0, 1)] for side in ("input", "output")}
    last, stacked = graph.untracked("Scan", first, x, outputs=2, body=body, num_scan_inputs=1, **directions)
    graph.output(last)
    return graph.track(stacked, x.shape)


def function(graph, x):
    """Call a function of the model's own, and perhaps call it again on its result."""
    with graph.scope() as nodes:
        y = graph.pick(patterns.linear, patterns.layer_norm, patterns.gelu)(graph, x)
        result = graph.untracked("Identity", y)
    made = {name for node in nodes for name in node.output}
    taken = list(dict.fromkeys(name for node in nodes for name in node.input if name not in made))
    name, opsets = graph.name("Function"), [helper.make_opsetid("", graph.opset)]
    graph.functions.append(helper.make_function("local", name, taken, [result], nodes, opsets))
    once = graph.node(name, *taken, shape=y.shape, domain="local")
    if y.shape != x.shape or graph.chance(50):
        return once
    return graph.node(
        name, *(once if each == x.name else each for each in taken), shape=y.shape, domain="local"
    )


PATTERNS = [
    (on_rows, patterns.ANY_RANK),
    (with_positions, patterns.ANY_RANK),
    (shortened, patterns.ANY_RANK),
    (shortened, patterns.ANY_RANK),
    (branch, patterns.ANY_RANK),
    (loop, patterns.ANY_RANK),
    (scan, [3, 4]),
    (function, patterns.ANY_RANK),
]
