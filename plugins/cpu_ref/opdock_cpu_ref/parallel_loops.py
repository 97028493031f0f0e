"""Find races between the iterations of a loop over `block.parallel`."""

from opdock_cpu_ref.findings import Kind, Place, Side, race_between_iterations


class ParallelLoop:
    """What the iterations of one run of a loop have used so far. They run in order."""

    def __init__(self, block: int) -> None:
        self.iteration = 0
        """The index of the one that is running."""
        self._block = block
        self._first_uses: dict[tuple[int, int, Kind], tuple[int, str, Place]] = {}
        """By memory, cell and kind of access: the first iteration to make one, its element and its place."""

    def touch(self, kind: Kind, place: Place, element: str, memory: int, cells: range) -> None:
        """Note an access to an element, or raise `CheckError` if it races with an earlier iteration's."""
        for cell in cells:
            for other in Kind:
                if kind.conflicts_with(other) and (use := self._first_uses.get((memory, cell, other))):
                    iteration, their_element, their_place = use
                    if iteration != self.iteration:
                        earlier = Side(other, their_element, self._block, their_place)
                        raise race_between_iterations(earlier, iteration, kind, element, self.iteration)
            self._first_uses.setdefault((memory, cell, kind), (self.iteration, element, place))
