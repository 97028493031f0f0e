"""The op-type dictionary. Ids are process-wide and depend on import order, so they are never stored."""

import threading


class OpTypeDict:
    """Numbers op-type names 1, 2, 3... in the order added. Names are case-sensitive, and never removed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ids: dict[str, int] = {}

    def add(self, name: str) -> int:
        """The name's id, new or old."""
        with self._lock:
            return self._ids.setdefault(name, len(self._ids) + 1)


OP_TYPES = OpTypeDict()
