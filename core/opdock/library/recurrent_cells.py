"""Apply the gates of LSTM and GRU to one row of the batch, at one step."""

from typing import NamedTuple

from opdock.kernels import Block, In, InOut, lang
from opdock.library.access import Access
from opdock.library.dtypes import Function

INPUT, OUTPUT, FORGET, CELL = range(4)
"""The order of an LSTM's gates."""
UPDATE, RESET, CANDIDATE = range(3)
"""The order of a GRU's gates."""


class Row(NamedTuple):
    """Where a row of the batch has its values at one step. The gates lie side by side in `x` and `sums`."""

    x: In
    x_at: int
    sums: InOut
    """The hidden state times the recurrent weights."""
    sums_at: int
    extra: In
    """An LSTM's peepholes, or a GRU's reset bias. It may be empty."""
    extra_at: int
    hidden: InOut
    state_at: int
    size: int
    clip: float


def _sigmoid(x: lang.Vector, clip: float) -> lang.Vector:
    return lang.sigmoid(lang.minimum(clip, lang.maximum(-clip, x)))


def _tanh(x: lang.Vector, clip: float) -> lang.Vector:
    return lang.tanh(lang.minimum(clip, lang.maximum(-clip, x)))


def _gate_input_function(access: Access) -> Function:
    load = access.load

    def gate_input(row: Row, gate: int, i: int) -> lang.Vector:
        at, count = gate * row.size + i, row.size - i
        return load(row.x, row.x_at + at, count) + load(row.sums, row.sums_at + at, count)

    return gate_input


def lstm_function(access: Access) -> Function:
    """Return the kernel function that replaces a row's hidden state and cell state by the next ones."""
    load, store, gate_input = access.load, access.store, _gate_input_function(access)

    def gate_value(row: Row, gate: int, i: int, cell: lang.Vector) -> lang.Vector:
        total = gate_input(row, gate, i)
        if row.extra.size:
            total = lang.fma(load(row.extra, row.extra_at + gate * row.size + i, row.size - i), cell, total)
        return _sigmoid(total, row.clip)

    def advance(block: Block, row: Row, cell: InOut, input_forget: int) -> None:
        for i in range(0, row.size, block.width):
            at, count = row.state_at + i, row.size - i
            old = load(cell, at, count)
            admitted = gate_value(row, INPUT, i, old)
            kept = 1.0 - admitted if input_forget else gate_value(row, FORGET, i, old)
            new = lang.fma(kept, old, admitted * _tanh(gate_input(row, CELL, i), row.clip))
            store(block, cell, at, new, count)
            store(block, row.hidden, at, gate_value(row, OUTPUT, i, new) * lang.tanh(new), count)

    return advance


def gru_functions(access: Access) -> tuple[Function, Function]:
    """Return the kernel function that resets a row's state, and the one that replaces it by the next.

    The first runs only without `linear_before_reset`, where the candidate's product needs its result. It
    keeps the update gate and the state that the reset gate lets through, at two places in the row's `sums`.
    """
    load, store, gate_input = access.load, access.store, _gate_input_function(access)

    def reset(block: Block, row: Row, update_at: int, passed_at: int) -> None:
        for i in range(0, row.size, block.width):
            count = row.size - i
            passed = _sigmoid(gate_input(row, RESET, i), row.clip) * load(row.hidden, row.state_at + i, count)
            store(block, row.sums, update_at + i, _sigmoid(gate_input(row, UPDATE, i), row.clip), count)
            store(block, row.sums, passed_at + i, passed, count)

    def advance(block: Block, row: Row, was_reset: bool, update_at: int) -> None:
        for i in range(0, row.size, block.width):
            at, count = CANDIDATE * row.size + i, row.size - i
            recurrent_term = load(row.sums, row.sums_at + at, count)
            if row.extra.size:
                recurrent_term += load(row.extra, row.extra_at + i, count)
            if was_reset:
                update = load(row.sums, update_at + i, count)
            else:
                update = _sigmoid(gate_input(row, UPDATE, i), row.clip)
                recurrent_term *= _sigmoid(gate_input(row, RESET, i), row.clip)
            candidate = _tanh(load(row.x, row.x_at + at, count) + recurrent_term, row.clip)
            new = lang.fma(update, load(row.hidden, row.state_at + i, count), (1.0 - update) * candidate)
            store(block, row.hidden, row.state_at + i, new, count)

    return reset, advance
