"""Nodes that build sequences and look into them. The host only keeps the list, so none is a fallback."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from opdock.onnx import control
from opdock.onnx.nodes import Deferred, Executor, Node, Rule
from opdock.onnx.values import Held, plain
from opdock.operators.definition import Array


class Prefix(Sequence[Array]):
    """An immutable sequence that is the start of a list, which longer sequences may share.

    The list only ever grows, so a Loop appends in constant time, and no earlier sequence changes.
    """

    def __init__(self, shared: list[Array], length: int) -> None:
        self._shared = shared
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Array]:
        return itertools.islice(self._shared, self._length)

    def __getitem__(self, index: Any) -> Any:
        places = range(self._length)[index]
        return (
            [self._shared[place] for place in places] if isinstance(places, range) else self._shared[places]
        )

    def appended(self, tensor: Array) -> "Prefix":
        """Return a sequence with one more tensor. The list is copied if another has grown it already."""
        shared = self._shared if len(self._shared) == self._length else list(self)
        shared.append(tensor)
        return Prefix(shared, len(shared))


def _checked_sequence(value: Any) -> Sequence[Array]:
    if not isinstance(value, Sequence):
        raise ValueError("its first input is no sequence; make one with SequenceConstruct")
    return value


def _checked_position(position: Array, length: int, last: int) -> int:
    """Return a position from 0 to `last` in a sequence of this length. A negative one counts from the end."""
    index: int = position.item()
    if not -length <= index <= last:
        allowed = f"give one from {-length} to {last}" if last >= 0 else "insert a tensor first"
        raise IndexError(f"its position is {index}, and its sequence has {length} tensors; {allowed}")
    return index + length if index < 0 else index


def _require_one_dtype(tensors: Sequence[Array]) -> None:
    if len(dtypes := {tensor.dtype.name for tensor in tensors}) > 1:
        raise ValueError(f"its sequence would mix {' and '.join(sorted(dtypes))}; cast them to one dtype")


def _construct(*tensors: Array) -> list[Array]:
    _require_one_dtype(tensors)
    return list(tensors)


def _insert(sequence: Sequence[Array], tensor: Array, position: Array | None = None) -> Sequence[Array]:
    length = len(_checked_sequence(sequence))
    _require_one_dtype([*sequence[:1], tensor])
    index = length if position is None else _checked_position(position, length, last=length)
    if index == length and isinstance(sequence, Prefix):
        return sequence.appended(tensor)
    return Prefix([*sequence[:index], tensor, *sequence[index:]], length + 1)


def _erase(sequence: Sequence[Array], position: Array | None = None) -> list[Array]:
    length = len(_checked_sequence(sequence))
    index = _checked_position(np.array(-1) if position is None else position, length, last=length - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


def _at(sequence: Sequence[Array], position: Array) -> Array:
    length = len(_checked_sequence(sequence))
    return sequence[_checked_position(position, length, last=length - 1)]


def _length(sequence: Sequence[Array]) -> Array:
    return np.array(len(_checked_sequence(sequence)), np.int64)


def _map(node: Node, executor: Executor, held: Sequence[Held]) -> list[Held]:
    body, inputs = node.attrs["body"], held[: len(node.inputs)]
    length = len(_checked_sequence(inputs[0]))
    if len(lengths := {len(value) for value in inputs if isinstance(value, Sequence)}) > 1:
        raise ValueError(f"its sequences have the lengths {sorted(lengths)}; make them equal")
    results = []
    for index in range(length):
        samples = [value[index] if isinstance(value, Sequence) else value for value in inputs]
        results.append(executor.run_graph(body, control.arguments(node, body, held, samples)))
    return [[plain(result[position]) for result in results] for position in range(len(body.outputs))]


def _between_stages(function: Callable[..., Any]) -> Rule:
    """Make a rule that calls a function of a node's inputs once they have been computed."""
    return lambda node, *values: Deferred(lambda executor, held: [function(*map(plain, held))])


RULES: dict[str, Rule] = {
    "SequenceAt": _between_stages(_at),
    "SequenceConstruct": _between_stages(_construct),
    "SequenceEmpty": _between_stages(list),
    "SequenceErase": _between_stages(_erase),
    "SequenceInsert": _between_stages(_insert),
    "SequenceLength": _between_stages(_length),
    "SequenceMap": lambda node, *values: Deferred(partial(_map, node)),
}
