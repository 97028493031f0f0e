"""Give values and functions names in C. Their labels are the user's, and may be any text."""

import re
from collections import Counter
from pathlib import PurePath

from opdock.kernels.ir import Location

MAX_LABEL_LENGTH = 40


class Names:
    """Hands out identifiers that differ from each other, and by their prefix from all that C defines."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()

    def new(self, label: str) -> str:
        """Return an unused identifier that resembles the label."""
        name = stem = self._prefix + _plain(label, "").replace("__", "_")
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem] + 1}"
        self._taken.add(name)
        return name


def comment_on(location: Location, *, names_file: bool) -> str:
    """Return a comment that says where some code comes from, and that no file name can end."""
    place = f"{_plain(PurePath(location.filename).name, '.')}:" if names_file else "line "
    return f"/* {place}{location.line} */"


def _plain(text: str, also_allowed: str) -> str:
    return re.sub(f"[^A-Za-z0-9_{also_allowed}]", "_", text[:MAX_LABEL_LENGTH])
