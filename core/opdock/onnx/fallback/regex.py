"""Translate a pattern from the syntax of RE2, which ONNX uses, to that of Python's `re`.

Most of the two are the same. In RE2, `\\d`, `\\s`, `\\w` and `\\b` know only ASCII, `$` does not match
before a last line break, and there are POSIX classes and a few more escapes.
"""

import re
import sys
from functools import lru_cache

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
_TOKEN_IN_BRACKETS = re.compile(rf"{_ESCAPE}|{_POSIX_CLASS}|[\[&|~]", re.DOTALL)
_RESPELT = {r"\b": r"(?a:\b)", r"\B": r"(?a:(?!\b))", r"\z": r"\Z", "(?<": "(?P<", "{,": r"\{,"}


@lru_cache(maxsize=64)
def compile_re2(pattern: str) -> re.Pattern[str]:
    """Compile an RE2 pattern, or raise `UnsupportedError` if Python has no way to say the same."""
    is_multiline = re.match(r"\(\?[is]*m[is]*\)", pattern) is not None
    if "$" in pattern and re.search(r"(?<!\\)\(\?[is-]*m[is-]*[:)]", pattern[is_multiline:]):
        raise UnsupportedError(f"its pattern {pattern!r} changes the flag m on the way")

    def translated(match: re.Match[str]) -> str:
        token = match[0]
        if token == "$":
            return token if is_multiline else r"\Z"
        if token.startswith(r"\Q"):
            return re.escape(token[2:].removesuffix(r"\E"))
        if token.startswith("["):
            return "[" + _TOKEN_IN_BRACKETS.sub(lambda inner: _members(inner[0]), token[1:])
        if token[1:] in ("d", "D", "s", "S", "w", "W"):
            return f"[{_members(token)}]"
        return _RESPELT.get(token) or _members(token)

    try:
        return re.compile(_TOKEN.sub(translated, pattern))
    except re.error as error:
        raise UnsupportedError(
            f"its pattern {pattern!r} has syntax that Python lacks ({error.msg})"
        ) from None


def _members(token: str) -> str:
    """Return the characters that an escape or a POSIX class stands for, as they are written in brackets."""
    if token.startswith(r"\x{"):
        return re.escape(chr(int(token[3:-1], 16)))
    if token.startswith("[:") and (name := token.strip("[:^]")) in _CLASSES:
        return _ranges(_CLASSES[name], is_negated="^" in token)
    if token.startswith("\\"):
        name = token[1].lower()
        return _ranges(_CLASSES[name], is_negated=token[1].isupper()) if name in _CLASSES else token
    if len(token) > 1:
        raise ValueError(f"its pattern has the class {token}, which RE2 does not know; mend the pattern")
    return re.escape(token)


def _ranges(ends: str, is_negated: bool) -> str:
    firsts, lasts = [*map(ord, ends[::2])], [*map(ord, ends[1::2])]
    if is_negated:
        firsts, lasts = [0, *(last + 1 for last in lasts)], [*(first - 1 for first in firsts), sys.maxunicode]
    return "".join(
        rf"\U{first:08x}-\U{last:08x}" for first, last in zip(firsts, lasts, strict=True) if first <= last
    )
