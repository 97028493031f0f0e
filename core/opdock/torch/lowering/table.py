"""Every rule by its ATen operator, and the decompositions by which torch brings other operators to those."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from opdock.torch.lowering import elementwise, indexing, products, reductions, shapes
from opdock.torch.lowering.calls import Rule, aten
from opdock.torch.lowering.encoder_layers import encoder_layer

RULES: dict[Any, Rule] = elementwise.RULES | indexing.RULES | products.RULES | reductions.RULES | shapes.RULES

SIZE_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(operator, name): getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "truediv", "pow")
    },
    **{function: function for function in (math.ceil, math.floor, math.trunc)},
    torch.sym_float: float,
    torch.sym_int: int,
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_sum: lambda *terms: sum(terms[0] if isinstance(terms[0], list | tuple) else terms),
    aten.sym_numel.default: lambda x: x.spec.size,
    aten.sym_size.int: lambda x, dim: x.shape[dim],
}
"""The nodes that compute on sizes. Our own symbolic sizes take Python's operators as torch's do."""

_FURTHER_DECOMPOSED = (
    *(aten._adaptive_avg_pool2d, aten._log_softmax, aten._native_batch_norm_legit, aten.addmv),
    *(aten._native_batch_norm_legit_functional, aten.linalg_vector_norm),
)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return torch's own decompositions of the operators that have no rule.

    Random operators stay whole, so that they draw the numbers which they would draw without the compiler.
    """
    table = {**core_aten_decompositions(), **get_decompositions(_FURTHER_DECOMPOSED)}
    table[aten._transformer_encoder_layer_fwd.default] = encoder_layer
    return {
        op: function
        for op, function in table.items()
        if op not in RULES and torch.Tag.nondeterministic_seeded not in op.tags
    }
