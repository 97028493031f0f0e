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
from opdock.library.strides import ceil_div
from opdock.library.sums import RUN, carry
from opdock.plugin import Implementation, OpCall, Tiling

MOST_ROWS = 24
"""A unit of work has at most so many rows, which share each pass over the weights."""
FORWARD, REVERSE, BOTH = range(3)
DIRECTIONS = "forward", "reverse", "bidirectional"
STEPS, BATCH, SIZE, DIRECTION, UNIT_ROWS, SUMS_STEP, MATRIX_SIZE = range(7)
"""These index a kernel's tiling data. The last two are how far apart its sums' rows and its matrices lie."""


class StepProduct(NamedTuple):
    """One step's product of some states with some columns of the recurrent weights."""

    states: In
    states_at: int
    rows: int
    size: int
    r: In
    r_at: int
    all_columns: int
    columns: range
    sums: InOut
    sums_at: int
    sums_step: int
    step: int


class _Row(NamedTuple):
    """Where a row of the batch has its values at one step."""

    x_at: int
    sums_at: int
    state_at: int
    extra_at: int
    size: int


def _plain_product(access: Access) -> Function:
    load, store = access.load, access.store

    def multiply(block: Block, product: StepProduct, scratch: InOut) -> None:
        for row in range(product.rows):
            for column in range(product.columns.start, product.columns.stop, block.width):
                total, run, count = block.splat(0.0), block.splat(0.0), product.columns.stop - column
                for k in range(product.size):
                    weights = load(product.r, product.r_at + k * product.all_columns + column, count)
                    run = lang.fma(weights, product.states[product.states_at + row * product.size + k], run)
                    if k % RUN == RUN - 1:
                        total, run = carry(total, run)
                store(
                    block,
                    product.sums,
                    product.sums_at + row * product.sums_step + column,
                    total + run,
                    count,
                )

    return multiply


def _clipped(x: lang.Vector, clip: float) -> lang.Vector:
    return lang.minimum(clip, lang.maximum(-clip, x))


def _lstm_row(access: Access) -> Function:
    load, store = access.load, access.store

    def advance(block: Block, buffers: Any, row: _Row, clip: float, input_forget: int) -> None:
        (x, peepholes, sums, hidden, cell), size = buffers, row.size
        for i in range(0, size, block.width):
            gates, count, old = block.registers(1, 4), size - i, load(cell, row.state_at + i, size - i)
            for gate in range(4):
                gates[0, gate] = load(x, row.x_at + gate * size + i, count) + load(
                    sums, row.sums_at + gate * size + i, count
                )
            if peepholes.size:
                gates[0, 0] = lang.fma(load(peepholes, row.extra_at + i, count), old, gates[0, 0])
                gates[0, 2] = lang.fma(load(peepholes, row.extra_at + 2 * size + i, count), old, gates[0, 2])
            admitted = lang.sigmoid(_clipped(gates[0, 0], clip))
            kept = 1.0 - admitted if input_forget else lang.sigmoid(_clipped(gates[0, 2], clip))
            new = lang.fma(kept, old, admitted * lang.tanh(_clipped(gates[0, 3], clip)))
            if peepholes.size:
                gates[0, 1] = lang.fma(load(peepholes, row.extra_at + size + i, count), new, gates[0, 1])
            store(block, cell, row.state_at + i, new, count)
            store(
                block,
                hidden,
                row.state_at + i,
                lang.sigmoid(_clipped(gates[0, 1], clip)) * lang.tanh(new),
                count,
            )

    return advance


def _gru_rows(access: Access) -> tuple[Function, Function]:
    """Return the function that opens a row's gates, and the one that then gives its next state."""
    load, store = access.load, access.store

    def open_gates(block: Block, buffers: Any, row: _Row, clip: float, gates_at: tuple[int, int]) -> None:
        """Keep the update gate, and the state that the reset gate lets through."""
        (x, _, sums, hidden, _), size = buffers, row.size
        for i in range(0, size, block.width):
            count, reset_at = size - i, size + i
            update = load(x, row.x_at + i, count) + load(sums, row.sums_at + i, count)
            reset = load(x, row.x_at + reset_at, count) + load(sums, row.sums_at + reset_at, count)
            store(block, sums, gates_at[0] + i, lang.sigmoid(_clipped(update, clip)), count)
            passed = lang.sigmoid(_clipped(reset, clip)) * load(hidden, row.state_at + i, count)
            store(block, sums, gates_at[1] + i, passed, count)

    def advance(block: Block, buffers: Any, row: _Row, clip: float, update_at: int) -> None:
        """The update gate lies at `update_at`, unless that is negative and `open_gates` has not run."""
        (x, reset_bias, sums, hidden, _), size = buffers, row.size
        for i in range(0, size, block.width):
            count, remembered = size - i, load(sums, row.sums_at + 2 * size + i, size - i)
            if reset_bias.size:
                remembered += load(reset_bias, row.extra_at + i, count)
            if update_at < 0:
                update = load(x, row.x_at + i, count) + load(sums, row.sums_at + i, count)
                reset = load(x, row.x_at + size + i, count) + load(sums, row.sums_at + size + i, count)
                update, remembered = (
                    lang.sigmoid(_clipped(update, clip)),
                    remembered * lang.sigmoid(_clipped(reset, clip)),
                )
            else:
                update = load(sums, update_at + i, count)
            candidate = lang.tanh(_clipped(load(x, row.x_at + 2 * size + i, count) + remembered, clip))
            new = lang.fma(update, load(hidden, row.state_at + i, count), (1.0 - update) * candidate)
            store(block, hidden, row.state_at + i, new, count)

    return open_gates, advance


def recurrent_kernel(access: Access, is_lstm: bool, multiply: Function) -> Kernel:
    """Return the kernel of LSTM or of GRU.

    `multiply(block, product, scratch)` computes a `StepProduct`, and may write any other columns of its sums.
    Its scratch is `MOST_ROWS` integers of local memory.
    """
    load, store, gates = access.load, access.store, 4 if is_lstm else 3
    advance_lstm, (open_gates, advance_gru) = _lstm_row(access), _gru_rows(access)

    def copy_or_clear(
        block: Block, source: In, at: int, copies: bool, target: Out, target_at: int, size: int
    ) -> None:
        for i in range(0, size, block.width):
            store(
                block,
                target,
                target_at + i,
                load(source, at + i, size - i) if copies else block.splat(0.0),
                size - i,
            )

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
        steps, batch, size, unit_rows = sizes[STEPS], sizes[BATCH], sizes[SIZE], sizes[UNIT_ROWS]
        directions, chunks = 2 if sizes[DIRECTION] == BOTH else 1, ceil_div(batch, unit_rows)
        ends, scratch = block.local(MOST_ROWS, np.int64), block.local(MOST_ROWS, np.int64)
        buffers, resets_first = (x, extra, sums, hidden, cell), not is_lstm and not variant
        # A block's workspace has the sums, and then a GRU's update gates and the states that it has reset.
        sums_at, end = (
            block.index * (sums.size // block.count),
            (block.index + 1) * (sums.size // block.count),
        )
        updates_at, resets_at = end - 2 * unit_rows * size, end - unit_rows * size
        for unit in block.range(directions * chunks):
            direction, top = unit // chunks, unit % chunks * unit_rows
            rows, states_at = min(unit_rows, batch - top), (direction * batch + top) * size
            for i in range(rows):
                ends[i], at = int(lengths[top + i]) if lengths.size else steps, states_at + i * size
                if not 0 <= ends[i] <= steps:
                    block.fail(
                        "the length of row {} is {}; give lengths from 0 to {}", top + i, ends[i], steps
                    )
                copy_or_clear(
                    block, first_hidden, at, first_hidden.size > 0 and ends[i] > 0, hidden, at, size
                )
                if is_lstm:
                    copy_or_clear(block, first_cell, at, first_cell.size > 0 and ends[i] > 0, cell, at, size)
            for step in range(steps):
                time = steps - 1 - step if direction or sizes[DIRECTION] == REVERSE else step
                for turn in range(2 if resets_first else 1):
                    states, at = (sums, resets_at) if turn else (hidden, states_at)
                    columns = range(2 * size * turn, (2 + turn if resets_first else gates) * size)
                    r_at, step_of_sums = direction * sizes[MATRIX_SIZE], sizes[SUMS_STEP]
                    product = StepProduct(
                        states,
                        at,
                        rows,
                        size,
                        r,
                        r_at,
                        gates * size,
                        columns,
                        sums,
                        sums_at,
                        step_of_sums,
                        step,
                    )
                    multiply(block, product, scratch)
                    for i in range(rows):
                        place, extra_at = (
                            (time * batch + top + i) * directions + direction,
                            direction * (extra.size // directions),
                        )
                        row = _Row(
                            place * gates * size,
                            sums_at + i * step_of_sums,
                            states_at + i * size,
                            extra_at,
                            size,
                        )
                        if resets_first and not turn:
                            open_gates(
                                block, buffers, row, clip, (updates_at + i * size, resets_at + i * size)
                            )
                            continue
                        if time < ends[i] and is_lstm:
                            advance_lstm(block, buffers, row, clip, variant)
                        elif time < ends[i]:
                            advance_gru(block, buffers, row, clip, updates_at + i * size if turn else -1)
                        copy_or_clear(block, hidden, row.state_at, time < ends[i], y, place * size, size)

    return named("lstm" if is_lstm else "gru", through_time)


def tile_recurrent(call: OpCall, column_multiple: int = 1, row_multiple: int = 1) -> list[Tiling]:
    """Return the launch, for a product that rounds the columns of its weights and its rows up to these."""
    (x, r, lengths, first_hidden, *others), (y, hidden, *cell) = call.inputs, call.outputs
    first_cell, extra = others if cell else (None, *others)
    steps, batch, directions, size = y.shape
    sums_step = ceil_div(x.shape[3], column_multiple) * column_multiple
    # More units than cores would only pass over the weights more often.
    blocks = min(block_count(call.device, x.size * size, directions * batch), call.device.cores)
    rows = ceil_div(batch, max(ceil_div(blocks, directions), ceil_div(batch, MOST_ROWS)))
    per_block = ceil_div(rows, row_multiple) * row_multiple * sums_step + 2 * rows * size
    sums = call.workspace(
        (blocks, ceil_div(per_block, call.device.vector_width) * call.device.vector_width), x.dtype
    )
    sizes = steps, batch, size, DIRECTIONS.index(call.attrs["direction"]), rows, sums_step, size * sums_step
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
