"""The tutorial's tuned kernel, which sums rows by vectors. It has a fault, for the kit to find."""

from dataclasses import replace

import opdock as od
from opdock import lang, plugin

ROWS = 1000  # the library's own tiling keys are all lower
RUN = 64  # a float32 lane adds only so many terms, so that long sums stay accurate


@od.kernel
def sum_rows(block: od.Block, x: od.In, y: od.Out, length: int) -> None:
    for row in block.range(y.size):
        total = 0.0
        for start in range(0, length, RUN * block.width):
            sums = block.splat(0.0)
            for i in range(start, min(start + RUN * block.width, length), block.width):
                sums += x.load(row * length + i)
            total += lang.sum_lanes(sums)
        y[row] = total


def register(registry: plugin.OpRegistry) -> None:
    """Serve float32 sums along the last axis, and leave all others to the library's kernels."""
    portable = registry.from_library("ReduceSum", "float32")

    def tile(call: od.OpCall) -> list[od.Tiling]:
        (x,), (y,) = call.inputs, call.outputs
        if call.attrs["axes"] not in [(-1,), (len(x.shape) - 1,)]:
            return [*portable.tiling(call)]
        return [od.Tiling(key=ROWS, block_dim=min(y.size, call.device.cores), args=(x, y, x.shape[-1]))]

    registry.add(replace(portable, kernels={**portable.kernels, ROWS: sum_rows}, tiling=tile))
