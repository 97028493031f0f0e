"""Find GELU and SiLU, as exporters spell them out."""

import itertools
import math

from opdock import ops
from opdock.graph.ir.building import apply
from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.passes.rewriting import Uses, either_way, is_about, rewritten, scalar
from opdock.graph.passes.target import Target


def match_activations(graph: Graph, target: Target) -> Graph:
    """Replace the nodes that spell out an activation by its operator."""
    return rewritten(graph, {ops.mul: [_gelu, _silu]}, target)


def _gelu(value: Value, uses: Uses) -> Value | None:
    """Match `x * (1 + f(x)) * 0.5`, with the factors in any order, where `f` is erf or its tanh form."""
    for product, third in either_way(value, ops.mul):
        factors = [*product.inputs, third] if product.op is ops.mul else []
        for x, gate, half in itertools.permutations(factors, 3):
            for function, one in either_way(gate, ops.add) if scalar(half) == 0.5 else ():
                op = (
                    ops.gelu
                    if _is_erf_of(function, x)
                    else ops.gelu_tanh
                    if _is_tanh_of(function, x)
                    else None
                )
                if op and scalar(one) == 1 and value.shape == x.shape:
                    return apply(op, x)
    return None


def _factor_beside(product: Value, number: float) -> Value | None:
    """Return what has been multiplied by this number, to make the product."""
    return next((x for x, factor in either_way(product, ops.mul) if is_about(factor, number)), None)


def _is_erf_of(function: Value, x: Value) -> bool:
    """Return whether the function is `erf(x / sqrt(2))`."""
    if function.op is not ops.erf:
        return False
    (scaled,) = function.inputs
    if scaled.op is ops.div:
        return scaled.inputs[0] is x and is_about(scaled.inputs[1], math.sqrt(2))
    return _factor_beside(scaled, math.sqrt(0.5)) is x


def _is_tanh_of(function: Value, x: Value) -> bool:
    """Return whether the function is `tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))`."""
    total = _factor_beside(function.inputs[0], math.sqrt(2 / math.pi)) if function.op is ops.tanh else None
    for linear, cubic in either_way(total, ops.add) if total else ():
        if linear is x and (cube := _factor_beside(cubic, 0.044715)):
            return cube.op is ops.pow and cube.inputs[0] is x and scalar(cube.inputs[1]) == 3
    return False


def _silu(value: Value, uses: Uses) -> Value | None:
    """Match `x * sigmoid(x)`."""
    for x, gate in either_way(value, ops.mul):
        if gate.op is ops.sigmoid and gate.inputs[0] is x and uses[gate] == 1:
            return apply(ops.swish, x)
    return None
