"""How atomics order the blocks of a batch launch."""

from array import array
from collections.abc import Iterator

from opdock_cpu_ref.findings import Place, next_instruction
from opdock_cpu_ref.states import Access


def uses_result(call: Place) -> bool:
    return next_instruction(call).opname != "POP_TOP"


class Ledger:
    """A launch's atomics, in the order in which they ran. A time is a position in it.

    One that changes its element gives: it hands its block's work on. One whose result is used takes all
    that was given to its element before. Order is traced only when a conflict asks for it.
    """

    def __init__(self) -> None:
        self.blocks = array("I")
        self.elements = array("q")
        self.takes = array("B")
        self.last_found: dict[int, int] = {}
        """By block, the give that last showed its work to come before another's."""

    def add(self, block: int, element: int, *, takes: bool) -> int:
        self.blocks.append(block)
        self.elements.append(element)
        self.takes.append(takes)
        return len(self.blocks) - 1


class Knowledge:
    """What comes before one block's next access."""

    def __init__(self, ledger: Ledger, block: int) -> None:
        self.since = 0
        self._ledger = ledger
        self._block = block
        self._taken: dict[int, int] = {}  # by element, the last time
        self._known: dict[int, int] = {}  # by block, its last give that is known to come before
        self._last_take = -1
        self._search: Iterator[int] | None = None

    def take(self, element: int) -> None:
        self._last_take = self._ledger.add(self._block, element, takes=True)
        self._taken[element] = self._last_take
        self._search = None

    def give(self, element: int) -> None:
        self.since = self._ledger.add(self._block, element, takes=False) + 1

    def follows(self, earlier: Access) -> bool:
        ledger = self._ledger
        if self._known.get(earlier.block, -1) < earlier.since:
            give = ledger.last_found.get(earlier.block, -1)
            if give < earlier.since or self._taken.get(ledger.elements[give], -1) < give:
                self._search = self._search or _gives_before(
                    ledger, self._block, self._last_take, self._known
                )
                gives = (time for time in self._search if ledger.blocks[time] == earlier.block)
                if (give := next(gives, -1)) < earlier.since:
                    return False
                ledger.last_found[earlier.block] = give
        return True


def _gives_before(ledger: Ledger, block: int, start: int, known: dict[int, int]) -> Iterator[int]:
    """Back from a take of this block's, the last give of each other block that leads to it."""
    blocks, elements = {block}, set()
    for time in range(start, -1, -1):
        other = ledger.blocks[time]
        if ledger.takes[time]:
            if other in blocks:
                elements.add(ledger.elements[time])
        elif other not in blocks and ledger.elements[time] in elements:
            blocks.add(other)
            known[other] = time
            yield time
