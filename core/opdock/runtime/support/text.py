"""Users' text, made safe to show and to name a file by."""

import re

MAX_STEM_LENGTH = 80


def printable(text: str) -> str:
    """Return text with its control characters escaped, so that a user's name cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def type_name(value: object) -> str:
    """Return the name of the value's type, with its package unless it is built in."""
    package = type(value).__module__.partition(".")[0]
    return type(value).__name__ if package == "builtins" else f"{package}.{type(value).__name__}"


def file_stem(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:MAX_STEM_LENGTH]
