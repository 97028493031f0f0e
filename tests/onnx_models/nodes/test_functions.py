"""Functions of one element."""

import math

import numpy as np

from support.nodes import node_test, shapes, tensors


@node_test("Atan")
def test_functions_that_fall_back(draw, form):
    x = draw(tensors(form.dtype, shapes(), kinds=("ordinary", "extreme")))
    function = np.vectorize(getattr(math, form.op_type.lower()), otypes=[np.float64])
    return form.node(x).giving(function(x.astype(np.float64)).astype(x.dtype))


@node_test("Relu", "Tanh")
def test_functions(draw, form):
    return form.node(draw(tensors(form.dtype, shapes())))
