"""LSTM and GRU. Each is a cell, which one loop steps through time in each direction.

They take their input already multiplied by its weights, since that product is the same at every step and is
best left to `matmul`. The gates lie side by side along the last axis, in ONNX's order.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from annotated_types import Ge

from opdock.operators.definition import Array
from opdock.operators.operator import operator
from opdock.ops.rules import FLOATS, common_dtype, require_shape, widened
from opdock.plugin import TensorSpec

Direction = Literal["forward", "reverse", "bidirectional"]
IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
"""For each value of `direction`, whether each of its layers goes back through time."""
Bound = Annotated[float, Ge(0)]
Activation = Callable[[Array], Array]


def sigmoid(x: Array) -> Any:
    """Return the logistic function of each element."""
    return 1 / (1 + np.exp(-x))


class Layer(NamedTuple):
    """What a cell needs for one direction."""

    recurrence: Array
    """It has a row for each hidden unit, and a column for each unit of each gate."""
    extra: Array | None
    """These are an LSTM's peepholes, or the bias that a GRU's reset gate scales."""
    activations: Sequence[Activation]
    clip: float

    def activated(self, which: int, x: Array) -> Array:
        """Apply one of the activations to a gate's input, within `clip`."""
        return self.activations[which](np.clip(x, -self.clip, self.clip))


def gru_cell(layer: Layer, projected: Array, hidden: Array, *, linear_before_reset: bool) -> list[Array]:
    """Return a GRU's next state."""
    gates, last = slice(2 * hidden.shape[1]), slice(2 * hidden.shape[1], None)
    update, reset = np.hsplit(
        layer.activated(0, projected[:, gates] + hidden @ layer.recurrence[:, gates]), 2
    )
    bias = 0 if layer.extra is None else layer.extra
    if linear_before_reset:
        remembered = reset * (hidden @ layer.recurrence[:, last] + bias)
    else:
        remembered = (reset * hidden) @ layer.recurrence[:, last] + bias
    return [(1 - update) * layer.activated(1, projected[:, last] + remembered) + update * hidden]


def lstm_cell(
    layer: Layer, projected: Array, hidden: Array, cell: Array, *, input_forget: bool
) -> list[Array]:
    """Return an LSTM's next hidden state, and its next cell."""
    by_gate = np.hsplit(projected + hidden @ layer.recurrence, 4)

    def gate(index: int, cell: Array) -> Array:
        if layer.extra is None:
            return layer.activated(0, by_gate[index])
        return layer.activated(0, by_gate[index] + np.split(layer.extra, 3)[index] * cell)

    input_gate = gate(0, cell)
    forget_gate = 1 - input_gate if input_forget else gate(2, cell)
    cell = forget_gate * cell + input_gate * layer.activated(1, by_gate[3])
    # As in ONNX Runtime, `clip` bounds the gates' inputs and not the cell's state.
    return [gate(1, cell) * layer.activations[2](cell), cell]


def through_time(
    cells: Sequence[Callable[..., list[Array]]],
    direction: str,
    projected: Array,
    lengths: Array | None,
    initial: Sequence[Array],
) -> tuple[Array, ...]:
    """Return the hidden states of all steps, and then the last states, given a cell for each direction."""
    steps, batch = projected.shape[:2]
    lengths = np.full(batch, steps) if lengths is None else lengths
    if ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"the lengths are {lengths}; give {batch} lengths from 0 to {steps}")
    outputs = np.zeros((*projected.shape[:3], initial[0].shape[2]), projected.dtype)
    last = [np.zeros_like(state) for state in initial]
    for layer, (cell, is_reversed) in enumerate(zip(cells, IS_REVERSED[direction], strict=True)):
        states, times = [state[layer] for state in initial], range(lengths.max(initial=0))
        for time in reversed(times) if is_reversed else times:
            is_running, new_states = (time < lengths)[:, None], cell(projected[time, :, layer], *states)
            outputs[time, :, layer] = np.where(is_running, new_states[0], 0)
            states = [np.where(is_running, new, old) for new, old in zip(new_states, states, strict=True)]
        # A row with no steps ends in zeros whatever its initial state, as in ONNX Runtime.
        for result, state in zip(last, states, strict=True):
            result[layer] = np.where((lengths > 0)[:, None], state, 0)
    return outputs, *last


def _outputs(
    gates: int,
    x: TensorSpec,
    r: TensorSpec,
    lengths: TensorSpec | None,
    direction: str,
    **optional: TensorSpec | None,
) -> tuple[TensorSpec, TensorSpec]:
    """Return the specs of all hidden states and of a last state. `optional` has the other inputs by name."""
    if common_dtype(FLOATS, x, r, *optional.values()) != np.float32:
        raise ValueError("the dtype must be float32; cast it first")
    if x.ndim != 4 or r.ndim != 3:
        last = f"{gates} * size"
        raise ValueError(f"give x as [steps, batch, directions, {last}], and r as [directions, size, {last}]")
    (steps, batch, _, columns), directions = x.shape, len(IS_REVERSED[direction])
    if x.shape[2] != directions or columns % gates:
        raise ValueError(
            f"x has shape {list(x.shape)}; with direction={direction!r}, give it as "
            f"[steps, batch, {directions}, {gates} * size]"
        )
    size = columns // gates
    require_shape("r", r, (directions, size, columns))
    require_shape("lengths", lengths, (batch,))
    if lengths and lengths.dtype not in (np.int32, np.int64):
        raise ValueError(f"lengths is {lengths.dtype}; give int32 or int64")
    shapes = {"peepholes": (directions, 3 * size), "reset_bias": (directions, size)}
    for name, spec in optional.items():
        require_shape(name, spec, shapes.get(name, (directions, batch, size)))
    return TensorSpec((steps, batch, directions, size), x.dtype), TensorSpec(
        (directions, batch, size), x.dtype
    )


def _computed(
    cell: Callable[..., list[Array]],
    x: Array,
    r: Array,
    lengths: Array | None,
    initial: Sequence[Array | None],
    extra: Array | None,
    direction: str,
    clip: float,
) -> tuple[Array, ...]:
    extras = [None] * len(r) if extra is None else widened(extra)
    layers = (
        Layer(*each, (sigmoid, np.tanh, np.tanh), clip) for each in zip(widened(r), extras, strict=True)
    )
    states = [
        np.zeros((len(r), x.shape[1], r.shape[1])) if each is None else widened(each) for each in initial
    ]
    return through_time([partial(cell, layer) for layer in layers], direction, widened(x), lengths, states)


def _of_lstm(
    x: TensorSpec,
    r: TensorSpec,
    lengths: TensorSpec | None,
    hidden: TensorSpec | None,
    cell: TensorSpec | None,
    peepholes: TensorSpec | None,
    **attrs: Any,
) -> list[TensorSpec]:
    sequence, state = _outputs(
        4, x, r, lengths, attrs["direction"], hidden=hidden, cell=cell, peepholes=peepholes
    )
    return [sequence, state, state]


@operator("LSTMSequence", shape=_of_lstm)
def lstm(
    x: Array,
    r: Array,
    lengths: Array | None = None,
    hidden: Array | None = None,
    cell: Array | None = None,
    peepholes: Array | None = None,
    *,
    direction: Direction = "forward",
    clip: Bound = math.inf,
    input_forget: bool = False,
) -> Any:
    """Run a layer of long short-term memory over float32 sequences.

    Args:
        x: The input times its weights, plus all biases, as [steps, batch, directions, 4 * size]. The gates
            are input, output, forget and cell.
        r: What the hidden state is multiplied by, as [directions, size, 4 * size].
        lengths: How many steps each row of the batch has. By default it has them all.
        hidden: The first hidden state, as [directions, batch, size]. By default it is zeros.
        cell: The first cell state, likewise.
        peepholes: How much the cell adds to each of the first three gates, as [directions, 3 * size].
        direction: Whether it goes forward through time, in reverse, or both ways.
        clip: A bound on the size of each gate's input.
        input_forget: Whether the forget gate is 1 minus the input gate.

    Returns:
        All hidden states as [steps, batch, directions, size], with zeros past a row's length, and then the
        last hidden state and the last cell state. Those are zeros for a row with no steps.

    Raises:
        ArgumentError: If the shapes do not fit each other. A length out of range fails the launch.
    """
    return _computed(
        partial(lstm_cell, input_forget=input_forget),
        x,
        r,
        lengths,
        (hidden, cell),
        peepholes,
        direction,
        clip,
    )


def _of_gru(
    x: TensorSpec,
    r: TensorSpec,
    lengths: TensorSpec | None,
    hidden: TensorSpec | None,
    reset_bias: TensorSpec | None,
    **attrs: Any,
) -> list[TensorSpec]:
    return [*_outputs(3, x, r, lengths, attrs["direction"], hidden=hidden, reset_bias=reset_bias)]


@operator("GRUSequence", shape=_of_gru)
def gru(
    x: Array,
    r: Array,
    lengths: Array | None = None,
    hidden: Array | None = None,
    reset_bias: Array | None = None,
    *,
    direction: Direction = "forward",
    clip: Bound = math.inf,
    linear_before_reset: bool = False,
) -> Any:
    """Run a layer of gated recurrent units over float32 sequences.

    Args:
        x: The input times its weights, plus the biases, as [steps, batch, directions, 3 * size]. The gates
            are update, reset and candidate.
        r: What the hidden state is multiplied by, as [directions, size, 3 * size].
        lengths: How many steps each row of the batch has. By default it has them all.
        hidden: The first hidden state, as [directions, batch, size]. By default it is zeros.
        reset_bias: What is added to the hidden state's product for the candidate, as [directions, size].
        direction: Whether it goes forward through time, in reverse, or both ways.
        clip: A bound on the size of each gate's input.
        linear_before_reset: Whether the reset gate scales that sum, as in torch, and not the hidden state.

    Returns:
        All hidden states as [steps, batch, directions, size], with zeros past a row's length, and then the
        last one. That is zeros for a row with no steps.

    Raises:
        ArgumentError: If the shapes do not fit each other. A length out of range fails the launch.
    """
    step = partial(gru_cell, linear_before_reset=linear_before_reset)
    return _computed(step, x, r, lengths, (hidden,), reset_bias, direction, clip)
