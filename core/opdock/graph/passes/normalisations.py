"""Find layer and RMS normalisation, as exporters spell them out."""

from opdock import ops
from opdock.graph.ir.building import apply
from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.passes.rewriting import Uses, altered, either_way, rewritten, scalar, vector_along
from opdock.graph.passes.target import Target


def match_normalisations(graph: Graph, target: Target) -> Graph:
    """Replace the nodes that spell out a normalisation by its operator."""
    if not any(value.op in (ops.sqrt, ops.layer_norm) for value in graph.computed):
        return graph
    return rewritten(graph, {ops.mul: [_normalisation], ops.add: [_layer_norm_bias]}, target)


def _normalisation(value: Value, uses: Uses) -> Value | None:
    """Match `x / sqrt(mean(x ** 2) + epsilon) * scale`, where `x` may be `y - mean(y)`."""
    for quotient, factor in either_way(value, ops.mul):
        for x, spread in _quotients(quotient):
            for mean_square, epsilon in (
                either_way(spread.inputs[0], ops.add) if spread.op is ops.sqrt else ()
            ):
                is_normalised = _is_square_of(_mean_of(mean_square), x) and scalar(epsilon) >= 0
                if is_normalised and value.shape == x.shape and (scale := vector_along(factor, -1, x)):
                    is_centred = x.op is ops.sub and _mean_of(x.inputs[1]) is x.inputs[0]
                    op, x = (ops.layer_norm, x.inputs[0]) if is_centred else (ops.rms_norm, x)
                    return apply(op, x, scale, epsilon=scalar(epsilon))
    return None


def _quotients(value: Value) -> list[tuple[Value, Value]]:
    """Return the ways to read a value as a dividend and a divisor. A product with a reciprocal is one."""
    if value.op is ops.div:
        return [value.inputs]
    return [
        (x, inverse.inputs[-1])
        for x, inverse in either_way(value, ops.mul)
        if inverse.op is ops.reciprocal or (inverse.op is ops.div and scalar(inverse.inputs[0]) == 1)
    ]


def _mean_of(value: Value) -> Value | None:
    """Return what a value is the mean of, along the last axis."""
    is_mean = value.op is ops.reduce_mean and value.attrs["keepdims"]
    return value.inputs[0] if is_mean and value.attrs["axes"] in ((-1,), (value.rank - 1,)) else None


def _is_square_of(value: Value | None, root: Value) -> bool:
    if value and value.op is ops.pow:
        return value.inputs[0] is root and scalar(value.inputs[1]) == 2
    return value is not None and value.op is ops.mul and value.inputs == (root, root)


def _layer_norm_bias(value: Value, uses: Uses) -> Value | None:
    for norm, addend in either_way(value, ops.add):
        has_room = (
            norm.op is ops.layer_norm and uses[norm] == 1 and not norm.inputs[2] and norm.inputs[1].rank == 1
        )
        if has_room and (bias := vector_along(addend, -1, norm)):
            return altered(norm, *norm.inputs[:2], bias)
    return None
