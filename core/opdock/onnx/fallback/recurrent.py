"""RNN, GRU and LSTM. Each is a cell, which one loop steps through time in each direction."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opdock.onnx.fallback.forms import Fallback
from opdock.onnx.reader.nodes import Node
from opdock.operators.definition import Array

Activation = Callable[[Array], Array]

_ACTIVATIONS: dict[str, tuple[Callable[..., Any], dict[str, float]]] = {
    "relu": (lambda x: np.maximum(x, 0), {}),
    "tanh": (np.tanh, {}),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "leakyrelu": (lambda x, alpha: np.where(x >= 0, x, alpha * x), {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: np.where(x >= alpha, x, 0), {"alpha": 1.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), {"alpha": 0.2, "beta": 0.5}),
    "elu": (lambda x, alpha: np.where(x >= 0, x, alpha * np.expm1(x)), {"alpha": 1.0}),
    "softsign": (lambda x: x / (1 + np.abs(x)), {}),
    "softplus": (lambda x: np.logaddexp(x, 0), {}),
}
"""Each activation by its name in lower case, with the defaults of its parameters."""
_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Layer(NamedTuple):
    """What a cell needs for one direction. The gates lie one after another along each first axis."""

    node: Node
    recurrence: Array
    recurrence_bias: Array
    peepholes: Array | None
    activations: Sequence[Activation]

    def activated(self, which: int, x: Array) -> Array:
        """Apply one of the activations to a gate's input, within the node's `clip`."""
        limit = self.node.attrs.get("clip")
        return self.activations[which](x if limit is None else np.clip(x, -limit, limit))


def _rnn_cell(layer: _Layer, projected: Array, hidden: Array) -> list[Array]:
    return [layer.activated(0, projected + hidden @ layer.recurrence.T + layer.recurrence_bias)]


def _gru_cell(layer: _Layer, projected: Array, hidden: Array) -> list[Array]:
    size = hidden.shape[1]
    gates, last = slice(2 * size), slice(2 * size, None)

    def recurred(state: Array, rows: slice) -> Any:
        return state @ layer.recurrence[rows].T + layer.recurrence_bias[rows]

    update, reset = np.hsplit(layer.activated(0, projected[:, gates] + recurred(hidden, gates)), 2)
    if layer.node.attrs.get("linear_before_reset"):
        remembered = reset * recurred(hidden, last)
    else:
        remembered = recurred(reset * hidden, last)
    candidate = layer.activated(1, projected[:, last] + remembered)
    return [(1 - update) * candidate + update * hidden]


def _lstm_cell(layer: _Layer, projected: Array, hidden: Array, cell: Array) -> list[Array]:
    sums = projected + hidden @ layer.recurrence.T + layer.recurrence_bias
    by_gate = np.hsplit(sums, 4)  # in ONNX's order: input, output, forget and cell

    def gate(index: int, cell: Array) -> Array:
        if layer.peepholes is None:
            return layer.activated(0, by_gate[index])
        return layer.activated(0, by_gate[index] + layer.peepholes.reshape(3, -1)[index] * cell)

    input_gate = gate(0, cell)
    forget_gate = 1 - input_gate if layer.node.attrs.get("input_forget") else gate(2, cell)
    cell = forget_gate * cell + input_gate * layer.activated(1, by_gate[3])
    output_gate = gate(1, cell)
    # As in ONNX Runtime, `clip` bounds the gates' inputs and not the cell's state.
    return [output_gate * layer.activations[2](cell), cell]


class _Cell(NamedTuple):
    """One kind of recurrent cell, with its counts of gates and states, and its default activations."""

    step: Callable[..., list[Array]]
    """This takes a layer, a projected input and the states, and returns the next ones, the hidden first."""
    gates: int
    states: int
    activations: tuple[str, ...]


def _activations(node: Node, cell: _Cell, directions: int) -> list[list[Activation]]:
    """Return each direction's activations. One that has an alpha or a beta takes the next that is given."""
    count = len(cell.activations)
    names = node.attrs.get("activations") or cell.activations * directions
    if len(names) < count * directions:
        raise ValueError(f"it has {len(names)} activations; give {count} for each direction")
    given = {name: iter(node.attrs.get(f"activation_{name}", ())) for name in ("alpha", "beta")}
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"its activation is {name!r}; give one of {', '.join(_ACTIVATIONS)}")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = {key: next(given[key], default) for key, default in defaults.items()}
        functions.append(partial(function, **parameters))
    return [functions[start : start + count] for start in range(0, directions * count, count)]


def _through_time(
    step: Callable[..., list[Array]],
    projected: Array,
    states: list[Array],
    lengths: Array,
    is_reversed: bool,
) -> list[Array]:
    """Return the hidden state at every step, with zeros past a row's length, and then the last states."""
    outputs = np.zeros((len(projected), *states[0].shape), projected.dtype)
    times = range(lengths.max(initial=0))
    for time in reversed(times) if is_reversed else times:
        is_running = (time < lengths)[:, None]
        new_states = step(projected[time], *states)
        outputs[time] = np.where(is_running, new_states[0], 0)
        states = [np.where(is_running, new, old) for new, old in zip(new_states, states, strict=True)]
    # A row with no steps ends in zeros whatever its initial state, as in ONNX Runtime.
    return [outputs, *(np.where((lengths > 0)[:, None], state, 0) for state in states)]


def _recurrent(
    cell: _Cell,
    node: Node,
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_hidden: Array | None = None,
    initial_cell: Array | None = None,
    peepholes: Array | None = None,
) -> tuple[Array, ...]:
    direction_name = node.choice("direction", _IS_REVERSED)
    is_batch_first = node.attrs.get("layout")
    if x.ndim != 3:
        raise ValueError(f"its X has the shape {list(x.shape)}; give one of rank 3")
    wide = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
    sequence = (x.swapaxes(0, 1) if is_batch_first else x).astype(wide)
    steps, batch, features = sequence.shape
    directions = len(_IS_REVERSED[direction_name])
    size = node.attrs.get("hidden_size", recurrence.shape[-1])

    def checked(name: str, given: Array | None, *shape: int) -> Array:
        if given is not None and given.shape != shape:
            raise ValueError(f"its {name} has the shape {list(given.shape)}; give {list(shape)}")
        return np.zeros(shape, wide) if given is None else given.astype(wide, copy=False)

    def initial(name: str, given: Array | None) -> Array:
        if is_batch_first:
            return checked(name, given, batch, directions, size).swapaxes(0, 1)
        return checked(name, given, directions, batch, size)

    weights = checked("W", weights, directions, cell.gates * size, features)
    recurrence = checked("R", recurrence, directions, cell.gates * size, size)
    input_bias, recurrence_bias = np.hsplit(checked("B", bias, directions, 2 * cell.gates * size), 2)
    states = [initial("initial_h", initial_hidden), initial("initial_c", initial_cell)][: cell.states]
    lengths = np.full(batch, steps) if lengths is None else lengths
    if lengths.shape != (batch,) or ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"its sequence_lens are {lengths}; give {batch} lengths from 0 to {steps}")

    results = []
    for index, activations in enumerate(_activations(node, cell, directions)):
        layer_peepholes = None if peepholes is None else checked("P", peepholes, directions, 3 * size)[index]
        layer = _Layer(node, recurrence[index], recurrence_bias[index], layer_peepholes, activations)
        projected = np.tensordot(sequence, weights[index], (2, 1)) + input_bias[index]
        first_states = [state[index] for state in states]
        is_reversed = _IS_REVERSED[direction_name][index]
        results.append(
            _through_time(partial(cell.step, layer), projected, first_states, lengths, is_reversed)
        )
    # Each output ends in the axes of direction, batch and hidden state.
    outputs = [np.stack(by_direction, -3).astype(x.dtype) for by_direction in zip(*results, strict=True)]
    return tuple(np.moveaxis(output, -2, 0) if is_batch_first else output for output in outputs)


FALLBACKS: dict[str, Fallback] = {
    "RNN": partial(_recurrent, _Cell(_rnn_cell, gates=1, states=1, activations=("Tanh",))),
    "GRU": partial(_recurrent, _Cell(_gru_cell, gates=3, states=1, activations=("Sigmoid", "Tanh"))),
    "LSTM": partial(
        _recurrent, _Cell(_lstm_cell, gates=4, states=2, activations=("Sigmoid", "Tanh", "Tanh"))
    ),
}
