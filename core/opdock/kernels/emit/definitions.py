"""Cut a prelude into definitions, and pick those that a source needs.

A definition is a paragraph. It defines each name that begins with `od_` or `OD_`, and that it gives to a
macro, a function or a type. A paragraph that defines none, such as an `#include`, is in every source, unless
it is just a comment.

A name that ends in `DTYPE` or `VECTOR` is a template. It serves each name that has a dtype's name there, or
`floats` or `ints`, and that no later definition has. `_PLACEHOLDERS` says what is replaced in its text.
"""

import re
from collections.abc import Iterator

from opdock.plugin import DTYPES, ArgumentError

_NAME = r"(?:od|OD)_\w+"
_DEFINED = re.compile(
    rf"^#define ({_NAME})|^\w[\w\s*]*?[\s*]({_NAME})\(|\btypedef (?:struct \{{[^}}]*\}}|[\w ]+?) ({_NAME})",
    re.MULTILINE,
)
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)

_OF_FLOATS = {"VECTOR": "floats", "ELEMENT": "float32", "SCALAR": "double"}
_OF_INTS = {"VECTOR": "ints", "ELEMENT": "int32", "SCALAR": "od_int"}
_PLACEHOLDERS = {
    "floats": _OF_FLOATS,
    "ints": _OF_INTS,
    **{
        name: {"DTYPE": name, "BITS": re.sub(r"\D", "", name) or "8"}
        | (_OF_FLOATS if "float" in name else _OF_INTS)
        for name in DTYPES
    },
}
"""By the last word of a name, what stands for each placeholder in its template."""


class Definitions:
    """The definitions of a prelude. Of two that have one name, the later holds."""

    def __init__(self, prelude: str) -> None:
        self._preamble: list[str] = []
        self._by_name: dict[str, str] = {}
        for paragraph in re.split(r"\n\s*\n(?=\S)", prelude.strip()):
            code = _COMMENT.sub("", paragraph)
            names = ["".join(groups) for groups in _DEFINED.findall(code)]
            for name in names:
                if name.endswith(("_DTYPE", "_VECTOR")):
                    self._by_name = {x: text for x, text in self._by_name.items() if _template_of(x) != name}
                self._by_name[name] = paragraph
            if not names and code.strip():
                self._preamble.append(paragraph)

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def covers(self, name: str) -> bool:
        """Return whether it defines a name, its template, or a name of which it is the template."""
        return any(name in (each, _template_of(each)) or _template_of(name) == each for each in self)

    def needed_by(self, code: str, given: tuple[str, ...]) -> list[str]:
        """Return the paragraphs that some code needs, each after those that it uses.

        Raises:
            ArgumentError: If the code or a paragraph uses a name that is neither defined nor `given`.
        """
        ordered: list[str] = []
        seen: set[str] = set()

        def add_what_is_used_by(text: str) -> None:
            for name in _names_in(text):
                if name not in given and (paragraph := self._paragraph_of(name)) not in seen:
                    seen.add(paragraph)
                    add_what_is_used_by(paragraph)
                    ordered.append(paragraph)

        for always in self._preamble:
            add_what_is_used_by(always)
            ordered.append(always)
        add_what_is_used_by(code)
        return ordered

    def _paragraph_of(self, name: str) -> str:
        if name in self._by_name:
            return self._by_name[name]
        if (template := self._by_name.get(_template_of(name))) is None:
            raise ArgumentError(f"the dialect does not define {name}; add a paragraph for it to its prelude")
        placeholders = _PLACEHOLDERS[name.rpartition("_")[2]]
        return re.sub("|".join(placeholders), lambda match: placeholders[match[0]], template)


def _template_of(name: str) -> str:
    """Return the name of the template that could serve a name, or "" if none could."""
    stem, _, last_word = name.rpartition("_")
    placeholders = _PLACEHOLDERS.get(last_word)
    return f"{stem}_{'DTYPE' if 'DTYPE' in placeholders else 'VECTOR'}" if placeholders else ""


def _names_in(text: str) -> Iterator[str]:
    yield from dict.fromkeys(re.findall(rf"\b{_NAME}", _COMMENT.sub("", text)))
