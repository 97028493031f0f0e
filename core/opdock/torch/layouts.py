"""Give a graph's results the strides of eager mode, which a decomposition of their operators may lose."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from opdock.graph.ir.building import inverse_permutation
from opdock.torch.tensors import is_dense, memory_order

Layout = Callable[[Any, Sequence[Any]], Any]
"""A function that takes a result and the call's arguments, and returns the result with the right strides."""


def layouts_of_results(module: fx.GraphModule) -> list[Layout]:
    """Return the layout of each result of a graph from Dynamo."""
    inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    return [_layout_of(result, inputs) for result in tree_leaves(module.graph.output_node().args)]


def _layout_of(node: Any, inputs: Sequence[Any]) -> Layout:
    is_computed = isinstance(node, fx.Node) and node.op != "placeholder"
    example = node.meta.get("example_value") if is_computed else None
    if not isinstance(example, FakeTensor) or example.layout != torch.strided:
        return _as_it_is
    if example._base is not None or free_unbacked_symbols(example):  # torch makes each view itself
        return _as_it_is
    if not is_dense(example):
        return _with_gaps(example.stride(), inputs)
    return _dense_in(memory_order(example)) if example.ndim > 1 else _as_it_is


def _as_it_is(result: Any, args: Sequence[Any]) -> Any:
    return result


def _dense_in(order: tuple[int, ...]) -> Layout:
    """Return the layout whose axes lie in memory in this order, with no gaps."""

    def laid_out(result: torch.Tensor, args: Sequence[Any]) -> torch.Tensor:
        if (moved := result.permute(order)).is_contiguous() or memory_order(result) == order:
            return result
        return moved.contiguous().permute(inverse_permutation(order)).detach()

    return laid_out


def _with_gaps(strides: Sequence[Any], inputs: Sequence[Any]) -> Layout:
    """Return the layout with these strides, as `select_scatter` keeps those of a sliced input.

    A stride may be an expression in dynamic sizes, each of which Dynamo has made an input.
    """
    symbols = {x.node.expr: position for position, x in enumerate(inputs) if isinstance(x, torch.SymInt)}
    expressions = [x.node.expr if isinstance(x, torch.SymInt) else x for x in strides]

    def laid_out(result: torch.Tensor, args: Sequence[Any]) -> torch.Tensor:
        sizes = {symbol: args[position] for symbol, position in symbols.items()}
        wanted = tuple(x if isinstance(x, int) else int(x.subs(sizes)) for x in expressions)
        if result.stride() == wanted:
            return result
        return result.new_empty_strided(result.shape, wanted).copy_(result)

    return laid_out
