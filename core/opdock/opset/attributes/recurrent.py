"""Read and check an RNN, a GRU or an LSTM node, for the rules and the host formulas alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opdock.ops.recurrent import IS_REVERSED
from opdock.opset.nodes import Node

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
USUAL_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


class Recurrence(NamedTuple):
    """The sizes and the attributes that all three kinds of node have."""

    steps: int
    batch: int
    size: int
    direction: str
    directions: int
    is_batch_first: bool
    clip: float


def recurrence_of(node: Node, inputs: Sequence[Any]) -> Recurrence:
    """Return what a node does with its inputs, which have shapes or are None, or raise ValueError."""
    (x, w, r, *_), gates = inputs, GATES[node.op_type]
    direction, is_batch_first = node.choice("direction", IS_REVERSED), bool(node.attrs.get("layout"))
    if len(x.shape) != 3:
        raise ValueError(f"its X has the shape {list(x.shape)}; give one of rank 3")
    steps, batch = x.shape[1::-1] if is_batch_first else x.shape[:2]
    directions, size = len(IS_REVERSED[direction]), node.attrs.get("hidden_size", r.shape[-1])
    state = (batch, directions, size) if is_batch_first else (directions, batch, size)
    if len(w.shape) == 3 and w.shape[2] != x.shape[2]:
        raise ValueError(
            f"its X has {x.shape[2]} features, but its W is for {w.shape[2]}; give an X with so many"
        )
    shapes = {
        "W": (directions, gates * size, x.shape[2]),
        "R": (directions, gates * size, size),
        "B": (directions, 2 * gates * size),
        "sequence_lens": (batch,),
        "initial_h": state,
        "initial_c": state,
        "P": (directions, 3 * size),
    }
    for (name, shape), given in zip(shapes.items(), inputs[1:], strict=False):
        if given is not None and given.shape != shape:
            raise ValueError(f"its {name} has the shape {list(given.shape)}; give {list(shape)}")
    clip = node.attrs.get("clip", float("inf"))
    return Recurrence(steps, batch, size, direction, directions, is_batch_first, clip)
