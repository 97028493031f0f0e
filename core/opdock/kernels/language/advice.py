"""Word the errors for a kernel that uses a name which the language lacks."""

import difflib
import math
from types import ModuleType

from opdock.kernels.language import lang
from opdock.kernels.language.blocks import Block, Out

_ATTRIBUTES = {
    "a buffer": [name for name in dir(Out) if not name.startswith("_")],
    "the block": [name for name in dir(Block) if not name.startswith("_")],
    "a range": ["start", "stop", "step"],
}
ATTRIBUTES = frozenset({"lanes"}).union(*_ATTRIBUTES.values())
"""The attributes and methods of all of the language's values. A vector's `lanes` are there for `print`."""


def missing_attribute(name: str) -> str:
    """Return the message for an attribute or method that is not in `ATTRIBUTES`, with what to write."""
    if name in ("shape", "ndim", "strides", "stride", "reshape"):
        advice = "a buffer is flat, and has a size; pass its extents as integers or tiling data"
    elif name.startswith("atomic"):
        advice = "the only atomic is atomic_add; let each block write its own result, and combine those later"
    else:
        listed = "; ".join(f"{owner} has {', '.join(names)}" for owner, names in _ATTRIBUTES.items())
        advice = f"{listed}. For vectors, call the functions of od.lang"
    return f"no value in a kernel has the attribute {name}: {advice}"


def missing_from_module(module: ModuleType, name: str) -> str:
    """Return the message for a name that a module lacks, with what to write in its place."""
    if module is lang:
        functions = ", ".join(each for each in lang.__all__ if each.islower())
        for_scalars = f". For a scalar, call math.{name}" if hasattr(math, name) else ""
        return f"od.lang has no {name}; its functions are {functions}{for_scalars}"
    similar = difflib.get_close_matches(name, dir(module), 1)
    advice = f"did you mean {similar[0]}?" if similar else "check the name"
    return f"the module {module.__name__} has no {name}; {advice}"
