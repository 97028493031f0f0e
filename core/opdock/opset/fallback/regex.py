"""Translate a pattern from the syntax of RE2, which ONNX uses, to that of Python's `re`.

Most of the two are the same. In RE2, `\\d`, `\\s`, `\\w` and `\\b` know only ASCII, `$` does not match
before a last line break, and there are POSIX classes and a few more escapes.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from opdock.plugin import UnsupportedError

_CLASSES = {
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\x00\x7f",
    "blank": "\t\t  ",
    "cntrl": "\x00\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": "09AZ__az",
    "xdigit": "09AFaf",
    "d": "09",
    "s": "\t\n\f\r  ",
    "w": "09AZ__az",
}
"""The first and the last character of each range of a class, in ascending order."""

_ESCAPE = r"\\x\{[0-9A-Fa-f]+\}|\\."
_POSIX_CLASS = r"\[:\^?[a-z]{4,6}:\]"
_BRACKETS = rf"\[\^?\]?(?:{_POSIX_CLASS}|\\.|[^\]\\])*+\]"
_TOKEN = re.compile(rf"\\Q.*?(?:\\E|\Z)|{_ESCAPE}|{_BRACKETS}|\(\?<(?=\w)|\{{,|\$", re.DOTALL)
_TOKEN_IN_BRACKETS = re.compile(rf"{_ESCAPE}|{_POSIX_CLASS}|[\[&|~^]", re.DOTALL)
_RESPELT = {r"\b": r"(?a:\b)", r"\B": r"(?a:(?!\b))", r"\z": r"\Z", "(?<": "(?P<", "{,": r"\{,"}
_LAST_CHARACTER = r"\U0010ffff-\U0010ffff"
"""This range has no case, and is in every negated class."""


class _NamedClass(NamedTuple):
    """A class such as `\\W` or `[:alpha:]`."""

    ranges: str
    """The ranges of the class before it is negated, as they are written in brackets."""
    is_negated: bool

    @property
    def pattern(self) -> str:
        """The Python pattern that matches one character of the class."""
        return f"(?a:[^{self.ranges}])" if self.is_negated else f"[{self.ranges}]"


@lru_cache(maxsize=64)
def compile_re2(pattern: str) -> re.Pattern[str]:
    """Compile an RE2 pattern, or raise `UnsupportedError` if Python has no way to say the same."""
    multiline_flags = re.match(r"\(\?[is]*m[is]*\)", pattern)
    after_flags = pattern[multiline_flags.end() :] if multiline_flags else pattern
    if "$" in pattern and re.search(r"(?<!\\)\(\?[is-]*m[is-]*[:)]", after_flags):
        raise UnsupportedError(f"its pattern {pattern!r} changes the flag m on the way")

    def translated(match: re.Match[str]) -> str:
        token = match[0]
        if token == "$":
            return token if multiline_flags else r"\Z"
        if token.startswith(r"\Q"):
            return re.escape(token[2:].removesuffix(r"\E"))
        if token.startswith("["):
            return _translated_brackets(token)
        if named := _named_class(token):
            return named.pattern
        return _RESPELT.get(token) or _translated_character(token)

    try:
        return re.compile(_TOKEN.sub(translated, pattern))
    except re.error as error:
        raise UnsupportedError(
            f"its pattern {pattern!r} has syntax that Python lacks ({error.msg})"
        ) from None


def _translated_brackets(brackets: str) -> str:
    """Return the Python pattern for a set of characters in brackets.

    A negated class in the set becomes an alternative of its own, so that it is negated after case is folded.
    As a list of ranges, `\\W` would hold the Kelvin sign, and so match "k" under the flag `i`.
    """
    alternatives = []

    def translated(match: re.Match[str]) -> str:
        if (named := _named_class(match[0])) is None:
            return _translated_character(match[0])
        if not named.is_negated:
            return named.ranges
        alternatives.append(named.pattern)
        return _LAST_CHARACTER  # holds the place, so that its neighbours do not join into a range

    opening = "[^" if brackets.startswith("[^") else "["
    members = _TOKEN_IN_BRACKETS.sub(translated, brackets[len(opening) : -1])
    if not alternatives:
        return f"{opening}{members}]"
    union = "|".join([f"[{members}]", *alternatives])
    # The group is atomic, since alternatives that overlap would backtrack exponentially when repeated.
    return f"(?>{union})" if opening == "[" else f"(?:(?!{union})(?s:.))"


def _named_class(token: str) -> _NamedClass | None:
    """Return the class that an escape or a POSIX class names, or None if the token is something else."""
    if token.startswith("[:"):
        name, is_negated = token.strip("[:^]"), "^" in token
        if name not in _CLASSES:
            raise ValueError(f"its pattern has the class {token}, which RE2 does not know; mend the pattern")
    elif token in (r"\d", r"\D", r"\s", r"\S", r"\w", r"\W"):
        name, is_negated = token[1].lower(), token[1].isupper()
    else:
        return None
    ends = [rf"\x{ord(character):02x}" for character in _CLASSES[name]]
    ranges = "".join(f"{first}-{last}" for first, last in zip(ends[::2], ends[1::2], strict=True))
    return _NamedClass(ranges, is_negated)


def _translated_character(token: str) -> str:
    """Return how Python spells an escape, or a character that is special to Python but not to RE2."""
    if token.startswith(r"\x{"):
        return re.escape(chr(int(token[3:-1], 16)))
    return token if token.startswith("\\") else re.escape(token)
