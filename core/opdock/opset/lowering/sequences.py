"""Nodes that build sequences and look into them. The host only keeps the list, so none is a fallback."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from opdock.graph.running.values import RunValue, to_host
from opdock.operators.definition import Array
from opdock.opset.lowering import control
from opdock.opset.nodes import Deferred, Executor, Node, Rule


class SharedSequence(Sequence[Array]):
    """An immutable sequence that is a stretch of a list, which other sequences may share.

    The list only ever grows at its end. So a Loop appends a tensor, or erases the first or the last, in
    amortised constant time, and no earlier sequence changes.
    """

    def __init__(self, shared: list[Array], places: range | None = None) -> None:
        self._shared = shared
        self._places = range(len(shared)) if places is None else places

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Array]:
        return iter(self._copy())

    def __getitem__(self, index: Any) -> Any:
        return self._copy()[index] if isinstance(index, slice) else self._shared[self._places[index]]

    def inserted(self, index: int, tensor: Array) -> "SharedSequence":
        """Return a sequence that also has this tensor, at an index from 0 to this one's length."""
        if index == len(self) and self._places.stop == len(self._shared):
            self._shared.append(tensor)
            return SharedSequence(self._shared, range(self._places.start, len(self._shared)))
        tensors = self._copy()
        tensors.insert(index, tensor)
        return SharedSequence(tensors)

    def erased(self, index: int) -> "SharedSequence":
        """Return a sequence without the tensor at an index from 0."""
        # A list that is mostly erased is left behind, so that its tensors can be freed.
        if index in (0, len(self) - 1) and 2 * len(self) > len(self._shared):
            return SharedSequence(self._shared, self._places[:-1] if index else self._places[1:])
        tensors = self._copy()
        del tensors[index]
        return SharedSequence(tensors)

    def _copy(self) -> list[Array]:
        return self._shared[self._places.start : self._places.stop]


def _shared(sequence: Sequence[Array]) -> SharedSequence:
    """Return a sequence as a shared one. A plain list is copied, since it is not ours to grow."""
    return sequence if isinstance(sequence, SharedSequence) else SharedSequence(list(sequence))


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
    if length:
        _require_one_dtype([sequence[0], tensor])
    index = length if position is None else _checked_position(position, length, last=length)
    return _shared(sequence).inserted(index, tensor)


def _erase(sequence: Sequence[Array], position: Array | None = None) -> Sequence[Array]:
    length = len(_checked_sequence(sequence))
    index = _checked_position(np.array(-1) if position is None else position, length, last=length - 1)
    return _shared(sequence).erased(index)


def _at(sequence: Sequence[Array], position: Array) -> Array:
    length = len(_checked_sequence(sequence))
    return sequence[_checked_position(position, length, last=length - 1)]


def _length(sequence: Sequence[Array]) -> Array:
    return np.array(len(_checked_sequence(sequence)), np.int64)


def _map(node: Node, executor: Executor, values: Sequence[RunValue]) -> list[RunValue]:
    body, inputs = node.attrs["body"], values[: len(node.inputs)]
    length = len(_checked_sequence(inputs[0]))
    if len(lengths := {len(value) for value in inputs if isinstance(value, Sequence)}) > 1:
        raise ValueError(f"its sequences have the lengths {sorted(lengths)}; make them equal")
    results = []
    for index in range(length):
        samples = [value[index] if isinstance(value, Sequence) else value for value in inputs]
        results.append(executor.run_graph(body, control.arguments(node, body, values, samples), body.outputs))
    return [[to_host(result[position]) for result in results] for position in range(len(body.outputs))]


def _at_a_break(function: Callable[..., Any]) -> Rule:
    """Make a rule that calls a function of a node's inputs once they have been computed."""
    return lambda node, *inputs: Deferred(lambda executor, values: [function(*map(to_host, values))])


RULES: dict[str, Rule] = {
    "SequenceAt": _at_a_break(_at),
    "SequenceConstruct": _at_a_break(_construct),
    "SequenceEmpty": _at_a_break(list),
    "SequenceErase": _at_a_break(_erase),
    "SequenceInsert": _at_a_break(_insert),
    "SequenceLength": _at_a_break(_length),
    "SequenceMap": lambda node, *inputs: Deferred(partial(_map, node)),
}
