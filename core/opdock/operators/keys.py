"""Keys that tell operator calls apart exactly."""

import enum
import struct
from typing import Any

import numpy as np

from opdock.plugin import Format, LaunchConfig

_EXACTLY_COMPARED = frozenset({type(None), bool, int, str, bytes})


class NoExactKeyError(Exception):
    """An attribute is of a type whose equality we cannot judge, so its call is not cached."""


def exact_key(value: Any) -> tuple[object, ...]:
    """Return a key that is equal only for identical attributes, and whose `repr` loses nothing either.

    `==` would take 0.0 for -0.0 and 1 for True, and would never find a NaN again. The key holds nothing
    that the caller could edit.

    Raises:
        NoExactKeyError: If the value may have state that the key would miss, as a masked array has.
    """
    kind = type(value)
    if kind in _EXACTLY_COMPARED:
        return kind, value
    if kind is float:
        return kind, struct.pack("d", value)
    if kind is dict:
        return kind, *map(exact_key, value.items())
    if kind is list or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
        return kind, *map(exact_key, value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, value.tobytes()  # not dtype.str, which many ml_dtypes share
    if isinstance(value, type | np.dtype | enum.Enum | Format | LaunchConfig):
        return kind, value
    raise NoExactKeyError


def key_bytes(key: object) -> int:
    """Return about how much memory an exact key takes."""
    if isinstance(key, tuple):
        return 64 + sum(map(key_bytes, key))
    return len(key) if isinstance(key, str | bytes) else 0
