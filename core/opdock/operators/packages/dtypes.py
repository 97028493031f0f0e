"""Translate the dtype names in package files. Most have no tensors here, but a config may list them."""

import re

_ALIASES = {"float": "float32", "bf16": "bfloat16", "double": "float64"}
_BITS = {"bool": 8}
_BITS_IN_NAME = re.compile(r"(?:q?u?int|(?:b|hi)?float|complex)(\d+)(?:_e\dm\d\w*)?")


def canonical_dtype(name: str) -> str:
    name = name.strip().lower()
    return _ALIASES.get(name, name)


def written_dtype(name: str) -> str:
    return "double" if name == "float64" else name


def element_size(name: str) -> str:
    """Return text that is equal for dtypes of one size. A dtype of unknown size equals only itself."""
    found = _BITS_IN_NAME.fullmatch(name)
    bits = found[1] if found else _BITS.get(name)
    return f"any of {bits} bits" if bits else name
