"""RNN, and the forms of GRU and LSTM that our operators lack: float64, and other activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.ops.recurrent import Activation, Layer, gru_cell, lstm_cell, sigmoid, through_time
from opdock.opset.attributes.recurrent import GATES, USUAL_ACTIVATIONS, recurrence_of
from opdock.opset.fallback.forms import Fallback
from opdock.opset.nodes import Node

_ACTIVATIONS: dict[str, tuple[Callable[..., Any], dict[str, float]]] = {
    "relu": (lambda x: np.maximum(x, 0), {}),
    "tanh": (np.tanh, {}),
    "sigmoid": (sigmoid, {}),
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


def _rnn_cell(layer: Layer, projected: Array, hidden: Array) -> list[Array]:
    return [layer.activated(0, projected + hidden @ layer.recurrence)]


def _activations(node: Node, directions: int) -> list[list[Activation]]:
    """Return each direction's activations. One that has an alpha or a beta takes the next that is given."""
    count = len(USUAL_ACTIVATIONS[node.op_type])
    names = node.attrs.get("activations") or USUAL_ACTIVATIONS[node.op_type] * directions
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


def _recurrent(
    node: Node,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    hidden: Array | None = None,
    cell: Array | None = None,
    peepholes: Array | None = None,
) -> tuple[Array, ...]:
    sizes = recurrence_of(node, (x, w, r, bias, lengths, hidden, cell, peepholes))
    wide = np.dtype(np.float64 if x.dtype == np.float64 else np.float32)
    _, batch, size, direction, directions, is_batch_first, clip = sizes

    def batch_second(array: Array) -> Array:
        return array.swapaxes(0, 1) if is_batch_first else array

    biases = np.zeros((directions, 2 * GATES[node.op_type] * size)) if bias is None else bias
    input_bias, recurrence_bias = np.hsplit(biases.astype(wide), 2)
    step: Callable[..., list[Array]] = _rnn_cell
    extras: Any = [None] * directions if peepholes is None else peepholes.astype(wide)
    if node.op_type == "LSTM":
        step = partial(lstm_cell, input_forget=bool(node.attrs.get("input_forget")))
    elif node.op_type == "GRU":
        step = partial(gru_cell, linear_before_reset=bool(node.attrs.get("linear_before_reset")))
        extras = recurrence_bias[:, 2 * size :].copy()
        recurrence_bias[:, 2 * size :] = 0
    by_direction = zip(r.astype(wide).swapaxes(1, 2), extras, _activations(node, directions), strict=True)
    cells = [partial(step, Layer(*each, clip)) for each in by_direction]
    projected = (
        np.tensordot(batch_second(x).astype(wide), w.astype(wide), (2, 2)) + input_bias + recurrence_bias
    )
    initial = [
        np.zeros((directions, batch, size), wide) if state is None else batch_second(state).astype(wide)
        for state in ((hidden, cell) if node.op_type == "LSTM" else (hidden,))
    ]
    sequence, *states = through_time(cells, direction, projected, lengths, initial)
    sequence = sequence.swapaxes(0, 1) if is_batch_first else sequence.swapaxes(1, 2)
    return tuple(each.astype(x.dtype) for each in (sequence, *map(batch_second, states)))


FALLBACKS: dict[str, Fallback] = dict.fromkeys(GATES, _recurrent)
