"""Keep activations in 8 bits between layers, by folding each quantisation into what comes before it."""

import math
from typing import Any, NamedTuple

import numpy as np

from opdock import ops
from opdock.graph.ir.building import apply, constant, like, reshape
from opdock.graph.ir.evaluation import evaluate
from opdock.graph.ir.nodes import Graph, Node, Value, name_after
from opdock.graph.ir.own_operators import view
from opdock.graph.ir.quantisation import dequantize, quantize, spelt_out
from opdock.graph.passes.epilogues import INT8_PRODUCTS
from opdock.graph.passes.overrides import protect_overrides
from opdock.graph.passes.quantised_products import as_quantised
from opdock.graph.passes.rewriting import (
    Rule,
    Uses,
    altered,
    either_way,
    named_inputs,
    rewritten,
    scalar,
    with_inputs,
    with_inputs_replaced,
)
from opdock.graph.passes.target import Target
from opdock.operators.operator import Operator
from opdock.ops.rules import BYTES

MAX_MOVES = 8
"""A quantisation is moved ahead of at most this many operators that only pick or reorder elements."""
LEAST_SCALE, MOST_SCALE = 2.0**-60, 2.0**60
"""Within these, neither a ratio of two scales nor a dequantised byte leaves the range of float32."""
LARGEST_PRODUCT = 255 * 255
_MOVES = view, ops.transpose, ops.slice, ops.gather, ops.max_pool2d


class _Grid(NamedTuple):
    """The numbers that a tensor of bytes stands for, where one constant scale and zero point serve it all."""

    scale: float
    zero_point: int
    dtype: np.dtype[Any]


def _grid_of(value: Value) -> _Grid | None:
    """Return the grid of a quantisation of float32, or of a dequantisation to it."""
    if value.op not in (quantize, dequantize):
        return None
    x, scale, _ = value.inputs
    floats, integers = (x, value) if value.op is quantize else (value, x)
    zero_point = _zero_point_of(value)
    if floats.dtype != np.float32 or integers.dtype not in BYTES or math.isnan(zero_point):
        return None
    return (
        _Grid(scalar(scale), int(zero_point), integers.dtype)
        if LEAST_SCALE < scalar(scale) < MOST_SCALE
        else None
    )


def make_activations_unsigned(graph: Graph, target: Target) -> Graph:
    """Quantise to uint8 in place of int8, as dot products want it, where every user can take the shift."""
    signed = {x for x in graph.computed if x.op is quantize and x.dtype == np.int8 and _grid_of(x)}
    if not signed:
        return graph
    needed_as_int8 = {*graph.outputs.values()}
    for value in graph.computed:
        can_shift = value.op in (dequantize, *INT8_PRODUCTS) and not math.isnan(_zero_point_of(value))
        needed_as_int8.update(value.sources[1:] if can_shift else value.sources)
    shifted = signed - needed_as_int8
    replaced: dict[Value, Value] = {}
    rebuilt: dict[Node, list[Value]] = {}
    for old in graph.computed:
        inputs = [replaced.get(x, x) for x in old.inputs]
        if old in shifted or old.inputs[0] in shifted:
            shape = old.inputs[1].shape if old.op in (quantize, dequantize) else ()
            inputs[2] = constant(np.full(shape, _zero_point_of(old) + 128), np.uint8)
            replaced[old] = altered(old, *inputs, **({"dtype": np.uint8} if old in shifted else {}))
            name_after(old.node.origin if old.node else None, [replaced[old]])
        elif (new := with_inputs_replaced(old, replaced, rebuilt)) is not old:
            replaced[old] = new
    return graph.with_outputs(replaced.get(output, output) for output in graph.outputs.values())


def _zero_point_of(value: Value) -> float:
    """Return the zero point that is a node's third input, or NaN unless that is one constant."""
    return scalar(value.inputs[2]) if value.inputs[2] else 0


def fuse_requantisation(graph: Graph, target: Target) -> Graph:
    """Let products give bytes, add their quantised residuals, and move bytes in place of floats."""

    def quantised(value: Value, uses: Uses) -> Value | None:
        grid = _grid_of(value)
        return _as_bytes(value.inputs[0], grid, uses, target, MAX_MOVES) if grid else None

    rules: dict[Operator, list[Rule]] = {quantize: [quantised], ops.gather: [_rows_of_quantised_table]}
    return rewritten(graph, rules)


def spell_out_quantisation(graph: Graph, target: Target) -> Graph:
    """Spell out each quantisation or dequantisation that is left, so that it can join a fused chain."""
    rules: dict[Operator, list[Rule]] = {
        op: [lambda value, uses: spelt_out(value)] for op in (quantize, dequantize)
    }
    spelt = rewritten(graph, rules)
    return graph if spelt is graph else protect_overrides(spelt, target)


def _rows_of_quantised_table(value: Value, uses: Uses) -> Value | None:
    """Gather from a table before it is dequantised, so that only the rows taken become floats."""
    table, indices = value.inputs
    if table.op is not dequantize or table.inputs[1].spec.size != 1:
        return None
    return altered(table, altered(value, table.inputs[0], indices), *table.inputs[1:])


def _as_bytes(x: Value, grid: _Grid, uses: Uses, target: Target, moves_left: int) -> Value | None:
    """Return `x` quantised to a grid, if that needs no pass over its floats."""
    if x.op is dequantize:
        return x.inputs[0] if _grid_of(x) == grid else None
    if uses[x] > 1 or not x.is_computed:
        return None
    if x.op in INT8_PRODUCTS:
        return _product_as_bytes(x, grid)
    if x.op is ops.concat and moves_left:
        parts = (
            _as_bytes(part, grid, uses, target, moves_left - 1) or _quantised(part, grid) for part in x.inputs
        )
        return altered(x, *parts)
    if x.op not in _MOVES:
        return _sum_as_bytes(x, grid, uses)
    # A pool of a backend's own that states no dtypes was written for floats.
    can_move = target.is_served_by_library if x.op is ops.max_pool2d else target.has_kernel
    if (
        not (x.op is view or can_move(x.op, grid.dtype, x.attrs))
        or not moves_left
        or not (moved := _as_bytes(x.inputs[0], grid, uses, target, moves_left - 1))
    ):
        return None
    return reshape(moved, x.shape) if x.op is view else altered(x, moved, *x.inputs[1:])


def _quantised(x: Value, grid: _Grid) -> Value:
    return apply(quantize, x, like(x, grid.scale), constant(grid.zero_point, grid.dtype), dtype=grid.dtype)


def _product_as_bytes(product: Value, grid: _Grid) -> Value | None:
    inputs, divisor = named_inputs(product), like(product, grid.scale)
    if inputs["residual"] or product.attrs["activation"] == "gelu":
        return None
    bias = inputs["bias"]
    if bias and bias.dtype != np.int32:
        bias = _integer_bias(product, bias) or apply(ops.div, bias, divisor)
    changes = {"scale": apply(ops.div, inputs["scale"], divisor), "bias": bias}
    return with_inputs(product, changes, output_dtype=grid.dtype.name, zero_point=grid.zero_point)


def _integer_bias(product: Value, bias: Value) -> Value | None:
    """Return the int32 behind a bias, if those have the scale of the sums and can be added to them safely."""
    scale, weights = named_inputs(product)["scale"], product.inputs[1]
    if not bias.is_constant or not scale.is_constant or not (given := as_quantised(bias)) or given.block_size:
        return None
    integers, own_scale, sums_scale = evaluate([given.integers, given.scale, scale])
    depth = math.prod(weights.shape[1:]) if product.op is ops.conv2d_int8 else weights.shape[-2]
    has_room = np.abs(integers.astype(np.int64)).max(initial=0) + depth * LARGEST_PRODUCT < 2**31
    is_plain = integers.dtype == np.int32 and not (given.zero and evaluate([given.zero])[0].any())
    return given.integers if is_plain and has_room and np.allclose(own_scale, sums_scale, 1e-6, 0) else None


def _sum_as_bytes(x: Value, grid: _Grid, uses: Uses) -> Value | None:
    """Match the sum of a product's bytes and a residual's, both dequantised, and perhaps a ReLU after it."""
    total, activation = (x.inputs[0], "relu") if x.op is ops.relu else (x, "none")
    for first, second in either_way(total, ops.add) if uses[total] == 1 else ():
        own, other = _grid_of(first), _grid_of(second)
        if not own or not other or not own.dtype == other.dtype == grid.dtype or first.shape != second.shape:
            continue
        product = first.inputs[0]
        if (
            product.op not in INT8_PRODUCTS
            or not uses[first] == uses[product] == 1
            or named_inputs(product)["residual"]
        ):
            continue
        if (product.attrs["activation"], product.attrs["zero_point"]) == ("none", own.zero_point):
            return with_inputs(
                product,
                {"residual": second.inputs[0]},
                activation=activation,
                zero_point=grid.zero_point,
                addend_gains=(own.scale / grid.scale, other.scale / grid.scale),
                addend_zero_points=(own.zero_point, other.zero_point),
            )
    return None
