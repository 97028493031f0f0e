"""NonZero in two passes: each block counts its share, and then writes from where the earlier ones end."""

from collections.abc import Iterator

import numpy as np

import opdock as od
from opdock.plugin import Implementation
from opdock_numba_fast.tuned.strides import block_count, ceil_div

RUN = 256
"""Elements that are passed over together if all are zero."""


def _count(x: od.In, places: range) -> int:
    count = 0
    for i in range(places.start, places.stop):
        count += int(x[i] != 0)
    return count


@od.kernel(flat=True)
def count_nonzero(block: od.Block, x: od.In, counts: od.Out) -> None:
    counts[block.index] = _count(x, block.range(x.size))


@od.kernel(flat=True)
def list_nonzero(block: od.Block, x: od.In, counts: od.In, y: od.Out, y_shape: od.Out, shape: od.In) -> None:
    at = total = 0
    for other in range(block.count):
        at, total = total if other == block.index else at, total + counts[other]
    if block.index == 0:
        y_shape[0], y_shape[1] = shape.size, total
    share, end, last = block.range(x.size), at + counts[block.index], shape.size - 1
    for row in range(share.start // shape[last], ceil_div(share.stop, shape[last])):
        first, origin = at, row * shape[last]
        stop = min(origin + shape[last], share.stop)
        for start in range(max(origin, share.start), stop, RUN):
            run = range(start, min(start + RUN, stop))
            count = _count(x, run)
            if count and at + count < end:
                # Writing each index, and moving on only past those that count, needs no guess at the data.
                for i in run:
                    y[last * total + at] = i - origin
                    at += int(x[i] != 0)
            elif count:
                for i in run:
                    if x[i] != 0:
                        y[last * total + at], at = i - origin, at + 1
        leading = row
        for axis in range(last - 1 if at > first else -1, -1, -1):
            for i in range(first, at):
                y[axis * total + i] = leading % shape[axis]
            leading //= shape[axis]


def _tile(call: od.OpCall) -> list[od.Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    blocks = block_count(call.device, x.size)
    counts = call.workspace(blocks, np.int64)
    return [
        od.Tiling(key=0, block_dim=blocks, args=(x, counts)),
        od.Tiling(key=1, block_dim=blocks, args=(x, counts, y, call.shapes, x.shape)),
    ]


def implementations() -> Iterator[Implementation]:
    yield Implementation(op_type="NonZero", kernels={0: count_nonzero, 1: list_nonzero}, tiling=_tile)
