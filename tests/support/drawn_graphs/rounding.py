"""Measure how much a graph's outputs depend on rounding, by stochastic arithmetic in ONNX Runtime.

A drawn graph may amplify rounding errors, as when it normalises a row whose elements are nearly equal. So a
copy of it is run in which each value is disturbed by about a rounding wherever it is used.
"""

import copy
import itertools

import numpy as np
from onnx import TensorProto, helper

from support import graphs

SAMPLES = 8
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


def spread_by_rounding(case, inputs, name, wanted):
    """Return the largest change that disturbed values make in one output, or inf if they make it overflow."""
    run = graphs.oracle(_disturbed(case, wanted.dtype))
    spread = 0.0
    for _ in range(SAMPLES):
        got = run(inputs)[name].astype(np.float64)
        if (np.isfinite(got) != np.isfinite(wanted)).any():
            return np.inf
        finite = np.isfinite(wanted)
        spread = max(spread, np.abs(got[finite] - wanted[finite]).max(initial=0))
    return spread


def _disturbed(case, dtype):
    model, numbers = copy.deepcopy(case.model), itertools.count()
    epsilon, element_type = float(np.finfo(dtype).eps), helper.np_dtype_to_tensor_dtype(dtype)

    def disturb(graph):
        nodes = []

        def add(op_type, *inputs, **attrs):
            nodes.append(helper.make_node(op_type, inputs, [f"disturbed_{next(numbers)}"], **attrs))
            return nodes[-1].output[0]

        def noise(like, low, high):
            return add("RandomUniformLike", like, low=low, high=high, seed=float(next(numbers)))

        for node in map(copy.deepcopy, graph.node):
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    disturb(attribute.g)
            for position, name in enumerate(node.input):
                if name in case.rounded:
                    wide = add("Cast", name, to=TensorProto.FLOAT)
                    scaled = add("Mul", wide, noise(wide, 1 - epsilon, 1 + epsilon))
                    # Functions such as the sigmoid are computed to an absolute error, however small they are.
                    shifted = add("Add", scaled, noise(wide, 0.0, _FLOAT32_EPSILON))
                    node.input[position] = add("Cast", shifted, to=element_type)
            nodes.append(node)
        del graph.node[:]
        graph.node.extend(nodes)

    for graph in (model.graph, *model.functions):
        disturb(graph)
    return model
