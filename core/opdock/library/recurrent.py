"""Step LSTM and GRU through time.

The directions and the rows of the batch never meet, so a unit of work takes one direction and some rows
through all of time, and no block waits for another. Its states live in the outputs that they end in. At each
step it multiplies them by the recurrent weights into its part of the workspace, and then applies the gates.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opdock.kernels import Block, In, InOut, Kernel, Out, lang
from opdock.library.access import Access
from opdock.library.dtypes import Function
from opdock.library.launches import block_count, named, nothing
from opdock.library.recurrent_cells import Row, gru_functions, lstm_function
from opdock.library.strides import ceil_div
from opdock.library.sums import RUN, carry
from opdock.plugin import Implementation, OpCall, Tiling

MOST_ROWS = 24
"""A unit of work has at most so many rows, which share each pass over the weights."""
FORWARD, REVERSE, BOTH = range(3)
DIRECTIONS = "forward", "reverse", "bidirectional"
STEPS, BATCH, SIZE, DIRECTION, UNIT_ROWS, WIDTH = range(6)
"""These index a kernel's tiling data. The width is that of a stored row of the weights, and of the sums."""


class StepProduct(NamedTuple):
    """One step's product of some rows of states with some columns of the recurrent weights."""

    states: tuple[In, int]
    """This and the next two are each a buffer, and where the matrix starts in it."""
    weights: tuple[In, int]
    sums: tuple[InOut, int]
    rows: int
    size: int
    width: int
    columns: range
    step: int


def _plain_product(access: Access) -> Function:
    load, store = access.load, access.store

    def multiply(block: Block, product: StepProduct, scratch: InOut) -> None:
        (states, states_at), (r, r_at), (sums, sums_at), rows, size, width, columns, _ = product
        for row in range(rows):
            for column in range(columns.start, columns.stop, block.width):
                total, run, count = block.splat(0.0), block.splat(0.0), columns.stop - column
                for k in range(size):
                    weights = load(r, r_at + k * width + column, count)
                    run = lang.fma(weights, states[states_at + row * size + k], run)
                    if k % RUN == RUN - 1:
                        total, run = carry(total, run)
                store(block, sums, sums_at + row * width + column, total + run, count)

    return multiply


def recurrent_kernel(access: Access, is_lstm: bool, multiply: Function) -> Kernel:
    """Return the kernel of LSTM or of GRU.

    `multiply(block, product, scratch)` computes a `StepProduct`, and may write any other columns of its sums.
    Its scratch is `MOST_ROWS` integers of local memory.
    """
    load, store, gates = access.load, access.store, 4 if is_lstm else 3
    advance_lstm, (reset_gru, advance_gru) = lstm_function(access), gru_functions(access)

    def copy_or_clear(block: Block, copies: bool, source: Any, target: Any, size: int) -> None:
        for i in range(0, size, block.width):
            values = load(source[0], source[1] + i, size - i) if copies else block.splat(0.0)
            store(block, target[0], target[1] + i, values, size - i)

    def begin(block: Block, first: In, state: Out, at: int, size: int, length: int) -> None:
        copy_or_clear(block, first.size > 0 and length > 0, (first, at), (state, at), size)

    def through_time(
        block: Block,
        x: In,
        r: In,
        lengths: In,
        first_hidden: In,
        first_cell: In,
        extra: In,
        y: Out,
        hidden: Out,
        cell: Out,
        sums: Out,
        sizes: In,
        clip: float,
        variant: int,
    ) -> None:
        """`variant` is LSTM's `input_forget`, or GRU's `linear_before_reset`."""
        steps, batch, size = sizes[STEPS], sizes[BATCH], sizes[SIZE]
        unit_rows, width, directions = sizes[UNIT_ROWS], sizes[WIDTH], 2 if sizes[DIRECTION] == BOTH else 1
        ends, scratch = block.local(MOST_ROWS, np.int64), block.local(MOST_ROWS, np.int64)
        # A GRU that resets its state first takes two products at each step: for two gates, then for the last.
        stages = 1 if is_lstm or variant else 2
        # A block's workspace has the sums, and then such a GRU's update gates and reset states.
        sums_at = block.index * (sums.size // block.count)
        resets_at = sums_at + sums.size // block.count - unit_rows * size
        updates_at, chunks = resets_at - unit_rows * size, ceil_div(batch, unit_rows)
        for unit in block.range(directions * chunks):
            direction, top = unit // chunks, unit % chunks * unit_rows
            rows, states_at = min(unit_rows, batch - top), (direction * batch + top) * size
            weights, extra_at = (r, direction * size * width), direction * (extra.size // directions)
            for i in range(rows):
                ends[i] = int(lengths[top + i]) if lengths.size else steps
                if not 0 <= ends[i] <= steps:
                    block.fail("row {} has the length {}; give lengths from 0 to {}", top + i, ends[i], steps)
                begin(block, first_hidden, hidden, states_at + i * size, size, ends[i])
                if is_lstm:
                    begin(block, first_cell, cell, states_at + i * size, size, ends[i])
            for step in range(steps):
                time = steps - 1 - step if direction or sizes[DIRECTION] == REVERSE else step
                for stage in range(stages):
                    states = (sums, resets_at) if stage else (hidden, states_at)
                    columns = range(2 * stage * size, (gates if stage == stages - 1 else 2) * size)
                    product = StepProduct(states, weights, (sums, sums_at), rows, size, width, columns, step)
                    multiply(block, product, scratch)
                    for i in range(rows):
                        y_at = ((time * batch + top + i) * directions + direction) * size
                        at, row_sums = states_at + i * size, sums_at + i * width
                        row = Row(x, gates * y_at, sums, row_sums, extra, extra_at, hidden, at, size, clip)
                        if stage < stages - 1:
                            reset_gru(block, row, updates_at + i * size, resets_at + i * size)
                            continue
                        if time < ends[i] and is_lstm:
                            advance_lstm(block, row, cell, variant)
                        elif time < ends[i]:
                            advance_gru(block, row, stage > 0, updates_at + i * size)
                        copy_or_clear(block, time < ends[i], (hidden, at), (y, y_at), size)

    return named("lstm" if is_lstm else "gru", through_time)


def tile_recurrent(call: OpCall, column_multiple: int = 1, row_multiple: int = 1) -> list[Tiling]:
    """Return the launch, for a product that rounds the columns of its weights and its rows up to these."""
    (x, r, lengths, first_hidden, *others), (y, hidden, *cell) = call.inputs, call.outputs
    first_cell, extra = others if cell else (None, *others)
    (steps, batch, directions, size), lanes = y.shape, call.device.vector_width
    width = ceil_div(x.shape[3], column_multiple) * column_multiple
    # More units than cores would only pass over the weights more often.
    blocks = min(block_count(call.device, x.size * size, directions * batch), call.device.cores)
    rows = ceil_div(batch, max(ceil_div(blocks, directions), ceil_div(batch, MOST_ROWS)))
    per_block = ceil_div(rows, row_multiple) * row_multiple * width + 2 * rows * size
    sums = call.workspace((blocks, ceil_div(per_block, lanes) * lanes), x.dtype)
    sizes = steps, batch, size, DIRECTIONS.index(call.attrs["direction"]), rows, width
    optional = (each or nothing(r) for each in (lengths, first_hidden, first_cell, extra))
    outputs = y, hidden, cell[0] if cell else nothing(hidden), sums
    variant = call.attrs["input_forget" if cell else "linear_before_reset"]
    return [Tiling(block_dim=blocks, args=(x, r, *optional, *outputs, sizes, call.attrs["clip"], variant))]


def implementations(
    access: Access,
    multiply: Function | None = None,
    tiling: Callable[..., Any] = tile_recurrent,
    **fields: Any,
) -> Iterator[Implementation]:
    """Yield both operators. A backend may give its own product, with the tiling and the formats for that."""
    implement = partial(Implementation, dtypes=["float32"], tiling=tiling, **fields)
    for op_type, is_lstm in {"LSTMSequence": True, "GRUSequence": False}.items():
        kernel = recurrent_kernel(access, is_lstm, multiply or _plain_product(access))
        yield implement(op_type=op_type, kernels={0: kernel})
