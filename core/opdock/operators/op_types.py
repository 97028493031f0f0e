"""The op-type dictionary. Ids are process-wide and depend on import order, so they are never stored."""

import re
import threading

from opdock.kernels.binaries.files import JSON_SUFFIX
from opdock.plugin import ArgumentError

INVALID_OP_TYPE_ID = 0xFFFFFFFF
PLACEHOLDER = "BEGIN__"
"""The name of id 0, which stands for an unknown op type."""

_WORD_STARTS = re.compile(r"(?<=.)(?=[A-Z0-9])"), re.compile(r"(?<=[^0-9])(?=[A-Z])")


class ConfigNameDict:
    """The file names under which a package may keep each op type's config."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._names: dict[int, list[str]] = {0: [""]}
        self._ids: dict[str, int] = {}

    def candidates(self, type_id: int) -> list[str]:
        """Return an op type's file names, in the order in which they are tried."""
        if type_id not in self._names:
            raise ArgumentError(f"no op type has the id {type_id!r}; give one from OpTypeDict.add")
        return list(self._names[type_id])

    def op_type_of(self, file_name: str) -> int:
        """Return the id for an exact, bare file name, or 0. Of two op types with one name, the later wins."""
        return self._ids.get(file_name, 0)

    def update(self, type_id: int, file_name: str) -> None:
        """Append a candidate, unless it is one already or the id is unknown."""
        with self._lock:
            if type_id and file_name not in self._names.get(type_id, [file_name]):
                self._names[type_id].append(file_name)
                self._ids[file_name] = type_id

    def _add(self, type_id: int, op_type: str) -> None:
        self._names[type_id] = []
        for rule in _WORD_STARTS:
            self.update(type_id, rule.sub("_", op_type).lower() + JSON_SUFFIX)


class OpTypeDict:
    """Numbers op-type names 1, 2, 3... in the order added. Names are case-sensitive, and never removed."""

    def __init__(self) -> None:
        self.config_names = ConfigNameDict()
        self._lock = threading.Lock()
        self._names: list[str] = []
        self._ids: dict[str, int] = {}

    def add(self, name: str) -> int:
        """Return the name's id, and give it one first if it is new."""
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"op_type is {name!r}; give the operator a name, such as 'RmsNorm'")
        with self._lock:
            if name not in self._ids:
                self._names += [name] if self._names else [PLACEHOLDER, name]
                self.config_names._add(len(self._names) - 1, name)
                self._ids[name] = len(self._names) - 1
            return self._ids[name]

    def id_of(self, name: str) -> int:
        """Return the name's id, or 0 if it is unknown."""
        return self._ids.get(name, 0)

    def name_of(self, type_id: int) -> str:
        """Return the id's name, or the placeholder if it is out of range."""
        return self._names[type_id] if type_id in range(len(self._names)) else PLACEHOLDER

    @property
    def names(self) -> tuple[str, ...]:
        """The names by id, from the placeholder on."""
        return tuple(self._names)

    @property
    def trans_data_id(self) -> int:
        return self._ids.get("TransData", INVALID_OP_TYPE_ID)

    def __len__(self) -> int:
        """Return 0 at first, and then one more than the names, for the placeholder."""
        return len(self._names)


OP_TYPES = OpTypeDict()
