"""Halve the memory of embedding tables that lose nothing in bfloat16."""

import numpy as np

from opdock import ops
from opdock.graph.ir.building import cast
from opdock.graph.ir.nodes import Graph, Value
from opdock.graph.passes.rewriting import Uses, altered, rewritten
from opdock.graph.passes.target import Target
from opdock.plugin import dtype_of

LARGE_TABLE_BYTES = 2**22
"""A smaller table is not worth the launch that widens its rows."""


def narrow_exact_tables(graph: Graph, target: Target) -> Graph:
    """Gather from a large constant in bfloat16 and widen the result, where that gives the same bits."""

    def narrowed(value: Value, uses: Uses) -> Value | None:
        table, indices = value.inputs
        if not table.is_constant or table.dtype != np.float32 or table.spec.nbytes < LARGE_TABLE_BYTES:
            return None
        if not target.is_exact_in_bfloat16(table):  # this comes first, since the dtype is slow to import
            return None
        bfloat16 = dtype_of("bfloat16")
        is_served = all(
            target.has_kernel(op, bfloat16, attrs) and not target.is_overridden(op, bfloat16)
            for op, attrs in ((ops.gather, value.attrs), (ops.cast, {"dtype": np.float32}))
        )
        if not is_served:
            return None
        return cast(altered(value, cast(table, bfloat16), indices), np.float32)

    return rewritten(graph, {ops.gather: [narrowed]})
