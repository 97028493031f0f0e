"""Find non-zero elements. Each block counts its share, and then writes after the earlier ones."""

from collections.abc import Iterator

import numpy as np

from opdock.kernels import Block, In, Out, kernel
from opdock.library.launches import block_count
from opdock.library.strides import ceil_div
from opdock.plugin import Implementation, OpCall, Tiling

RUN = 256
"""So many elements are passed over together if all are zero."""


def _count(x: In, places: range) -> int:
    count = 0
    for i in range(places.start, places.stop):
        count += int(x[i] != 0)
    return count


@kernel(flat=True)
def count_nonzero(block: Block, x: In, counts: Out) -> None:
    counts[block.index] = _count(x, block.range(x.size))


@kernel(flat=True)
def list_nonzero(block: Block, x: In, counts: In, y: Out, y_shape: Out, shape: In) -> None:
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


def _tile(call: OpCall) -> list[Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    blocks = block_count(call.device, x.size)
    counts = call.workspace(blocks, np.int64)
    return [
        Tiling(key=0, block_dim=blocks, args=(x, counts)),
        Tiling(key=1, block_dim=blocks, args=(x, counts, y, call.shapes, x.shape)),
    ]


def implementations() -> Iterator[Implementation]:
    yield Implementation(op_type="NonZero", kernels={0: count_nonzero, 1: list_nonzero}, tiling=_tile)
