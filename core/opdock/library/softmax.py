"""Compute softmax in three passes over each line: its maximum, the sum of its weights, and the results."""

import enum
import math
from collections.abc import Iterator

from opdock.kernels import Block, In, Kernel, Out, kernel, lang
from opdock.library.access import Access
from opdock.library.dtypes import FLOAT64, VECTOR_DTYPES, Function
from opdock.library.exponentials import exp
from opdock.library.launches import block_count
from opdock.library.strides import around_axis, start_of_line
from opdock.library.sums import MAX, add_carefully, over_row
from opdock.plugin import Implementation, OpCall, Tiling


class Key(enum.IntEnum):
    SCALARS = 0
    ROWS = 1


def row_softmax(access: Access) -> Function:
    """Return a kernel function that writes the softmax of a row, and returns the row's maximum."""
    load, store = access.load, access.store

    def element(row: tuple[In, int], i: int, count: int) -> lang.Vector:
        return load(row[0], row[1] + i, count)

    def weight(row: tuple[In, int, float], i: int, count: int) -> lang.Vector:
        x, at, row_max = row
        return exp(load(x, at + i, count) - row_max)

    max_of, sum_of_weights = over_row(element, MAX), over_row(weight)

    def softmax_of_row(block: Block, x: In, y: Out, at: int, length: int) -> float:
        row_max: float = max_of(block, (x, at), length)
        total = block.splat(sum_of_weights(block, (x, at, row_max), length))
        # The weights are computed again, since a narrow output would round them.
        for i in range(0, length, block.width):
            store(block, y, at + i, weight((x, at, row_max), i, length - i) / total, length - i)
        return row_max

    return softmax_of_row


def _rows_kernel(access: Access) -> Kernel:
    softmax_of_row = row_softmax(access)

    @kernel(flat=True)
    def softmax_rows(block: Block, x: In, y: Out, length: int) -> None:
        for row in block.range(y.size // length):
            softmax_of_row(block, x, y, row * length, length)

    return softmax_rows


def _scalar_kernel(keeps_weights: bool) -> Kernel:
    @kernel(flat=True)
    def softmax_scalars(block: Block, x: In, y: Out, length: int, columns: int) -> None:
        for line in block.parallel(block.range(y.size // length)):
            first = start_of_line(line, length, columns)
            places = range(first, first + length * columns, columns)
            line_max, total = -math.inf, (0.0, 0.0)
            for at in places:
                line_max = max(line_max, x[at])
            for at in places:
                weight = math.exp(x[at] - line_max)
                total = add_carefully(total, weight)
                if keeps_weights:
                    y[at] = weight
            for at in places:
                y[at] = (y[at] if keeps_weights else math.exp(x[at] - line_max)) / total[0]

    return softmax_scalars


def _tile(call: OpCall) -> list[Tiling]:
    (x,), (y,) = call.inputs, call.outputs
    _, length, columns = around_axis(x.shape, call.attrs["axis"])
    blocks = block_count(call.device, x.size, x.size // length)
    if columns == 1 and x.dtype.name in VECTOR_DTYPES:
        return [Tiling(key=Key.ROWS, block_dim=blocks, args=(x, y, length))]
    return [Tiling(key=Key.SCALARS, block_dim=blocks, args=(x, y, length, columns))]


def implementations(access: Access) -> Iterator[Implementation]:
    kernels: dict[int, Kernel] = {Key.ROWS: _rows_kernel(access), Key.SCALARS: _scalar_kernel(False)}
    yield Implementation(op_type="Softmax", dtypes=VECTOR_DTYPES, kernels=kernels, tiling=_tile)
    kernels = {Key.SCALARS: _scalar_kernel(True)}
    yield Implementation(op_type="Softmax", dtypes=FLOAT64, kernels=kernels, tiling=_tile)
