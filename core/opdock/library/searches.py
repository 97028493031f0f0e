"""Find extremes and running sums. A line is the elements along the axis, which lie `columns` apart."""

from collections.abc import Iterator

import numpy as np

from opdock.kernels import Block, In, InOut, Kernel, Out, kernel, lang
from opdock.library.dtypes import (
    FLOATS,
    INTEGERS,
    ORDERS,
    Function,
)
from opdock.library.launches import block_count
from opdock.library.strides import around_axis, ceil_div, start_of_line
from opdock.plugin import Implementation, OpCall, Tiling

STRIP = 256
"""How many lines are summed side by side."""


def _reversed(is_less: Function) -> Function:
    return lambda a, b: is_less(b, a)


def _search_kernel(comes_before: Function) -> Kernel:
    @kernel(flat=True)
    def find_extreme(block: Block, x: In, y: Out, length: int, columns: int, last: int) -> None:
        for line in block.parallel(block.range(y.size)):
            start, step = (length - 1, -1) if last else (0, 1)
            at = start_of_line(line, length, columns) + start * columns
            best, found = x[at], 0
            for i in range(1, length):
                value = x[at + i * step * columns]
                if (comes_before(value, best) | (value != value)) and best == best:
                    best, found = value, i
            y[line] = start + found * step

    return find_extreme


def _tile_search(call: OpCall) -> list[Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    args = x, y, *around_axis(x.shape, call.attrs["axis"])[1:], call.attrs["last"]
    return [Tiling(block_dim=block_count(call.device, x.size, y.size), args=args)]


def _top_kernel(is_less: Function, largest: bool) -> Kernel:
    def is_worse(x: In, at: int, step: int, i: int, j: int) -> bool:
        a, b = x[at + i * step], x[at + j * step]
        is_below, is_above = is_less(a, b) or (b != b and a == a), is_less(b, a) or (a != a and b == b)
        return (is_below if largest else is_above) if is_below or is_above else i > j

    def sift(x: In, at: int, step: int, heap: InOut, root: int, size: int, node: int, index: int) -> None:
        """Put `index` at or below `node`, in a heap that has its worst on top."""
        while 2 * node + 1 < size:
            child = 2 * node + 1
            if child + 1 < size and is_worse(
                x, at, step, heap[root + (child + 1) * step], heap[root + child * step]
            ):
                child += 1
            if is_worse(x, at, step, index, heap[root + child * step]):
                break
            heap[root + node * step], node = heap[root + child * step], child
        heap[root + node * step] = index

    @kernel(flat=True)
    def top_k(block: Block, x: In, values: Out, indices: Out, length: int, columns: int, k: int) -> None:
        for line in block.parallel(block.range(values.size // k)):
            at, root = start_of_line(line, length, columns), start_of_line(line, k, columns)
            for i in range(k - 1, -1, -1):
                sift(x, at, columns, indices, root, k, i, i)
            for i in range(k, length):
                if is_worse(x, at, columns, indices[root], i):
                    sift(x, at, columns, indices, root, k, 0, i)
            for size in range(k - 1, -1, -1):
                worst, end = indices[root], root + size * columns
                sift(x, at, columns, indices, root, size, 0, indices[end])
                indices[end], values[end] = worst, x[at + worst * columns]

    return top_k


def _tile_top(call: OpCall) -> list[Tiling]:
    (x,), attrs = call.inputs, call.attrs
    _, length, columns = around_axis(x.shape, attrs["axis"])
    blocks, args = (
        block_count(call.device, x.size, x.size // length),
        (x, *call.outputs, length, columns, attrs["k"]),
    )
    return [Tiling(key=int(attrs["largest"]), block_dim=blocks, args=args)]


def _cumsum_kernel(wide: type, add: Function) -> Kernel:
    @kernel(flat=True)
    def cumsum(block: Block, x: In, y: Out, length: int, columns: int, exclusive: int, reverse: int) -> None:
        totals, strips = block.local(STRIP, wide), ceil_div(columns, STRIP)
        for unit in block.range(y.size // (length * columns) * strips):
            left = unit % strips * STRIP
            first, width = unit // strips * length * columns + left, min(STRIP, columns - left)
            for j in range(width):
                totals[j] = 0
            for i in range(length):
                at = first + (length - 1 - i if reverse else i) * columns
                for j in range(width):
                    total = add(totals[j], x[at + j])
                    y[at + j], totals[j] = totals[j] if exclusive else total, total

    return cumsum


def _tile_cumsum(call: OpCall) -> list[Tiling]:
    (x,), (y,), attrs = call.inputs, call.outputs, call.attrs
    planes, length, columns = around_axis(x.shape, attrs["axis"])
    blocks = block_count(call.device, x.size, planes * ceil_div(columns, STRIP))
    return [Tiling(block_dim=blocks, args=(x, y, length, columns, attrs["exclusive"], attrs["reverse"]))]


def implementations() -> Iterator[Implementation]:
    for dtypes, is_less in ORDERS.items():
        for op_type, order in {"ArgMax": _reversed(is_less), "ArgMin": is_less}.items():
            kernels = {0: _search_kernel(order)}
            yield Implementation(op_type=op_type, dtypes=dtypes, kernels=kernels, tiling=_tile_search)
        kernels = {largest: _top_kernel(is_less, bool(largest)) for largest in (0, 1)}
        yield Implementation(op_type="TopK", dtypes=dtypes, kernels=kernels, tiling=_tile_top)
    for dtypes, cumsum in [
        (FLOATS, _cumsum_kernel(np.float64, lambda a, b: a + b)),
        (INTEGERS, _cumsum_kernel(np.int64, lang.wrapping_add)),
    ]:
        yield Implementation(op_type="CumSum", dtypes=dtypes, kernels={0: cumsum}, tiling=_tile_cumsum)
