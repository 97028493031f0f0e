"""Place a graph's values in one allocation, reusing the room of those that are no longer needed."""

import bisect
from collections.abc import Sequence

from opdock.onnx.values import Value, view
from opdock.plugin import ALIGNMENT


def owner_of(value: Value) -> Value:
    """The value whose memory this one is a view of, or itself."""
    while value.op is view:
        value = value.inputs[0]
    return value


def place(ordered: Sequence[Value], outputs: Sequence[Value]) -> tuple[dict[Value, int], int]:
    """The offset of each value that owns memory, and the arena's size. Inputs come first in `ordered`."""
    last_user = {owner_of(source): value for value in ordered for source in value.sources}
    kept = {owner_of(output) for output in outputs}
    offsets: dict[Value, int] = {}
    taken: list[tuple[int, int]] = []
    size = 0
    for value in ordered:
        if value.op is not view:
            offsets[value] = start = _first_gap(taken, _room(value))
            bisect.insort(taken, (start, start + _room(value)))
            size = max(size, start + _room(value))
        for owner in {owner_of(source) for source in value.sources} - kept:
            if owner in offsets and last_user[owner] is value:
                taken.remove((offsets[owner], offsets[owner] + _room(owner)))
    return offsets, size


def _room(value: Value) -> int:
    return -(-value.spec.nbytes // ALIGNMENT) * ALIGNMENT


def _first_gap(taken: Sequence[tuple[int, int]], room: int) -> int:
    start = 0
    for begin, end in taken:
        if begin - start >= room:
            break
        start = max(start, end)
    return start
