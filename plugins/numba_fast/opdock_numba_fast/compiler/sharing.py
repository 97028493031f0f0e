"""Compile a function once in a process, however many kernels call it.

Each kernel comes with private copies of its functions. Most of Numba's time would go into typing and
lowering the same few helpers again, so copies that have the same code and see the same values share one
`Compiled`.
"""

import struct
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType

from opdock_numba_fast.compiler.functions import Compiled, kernel_function

_compiled: dict[Hashable, Compiled] = {}


def shared_function(function: FunctionType) -> Compiled:
    """Return the `Compiled` of a function that `Program.build` has copied, or that of an equal copy."""
    # A copy's globals hold its closure's values too. Its `Compiled` keeps the code, and so the id, alive.
    names = {name: value for name, value in function.__globals__.items() if name != "__builtins__"}
    key = id(function.__code__), _exact_key((names, function.__defaults__, function.__kwdefaults__))
    if key not in _compiled:
        _compiled[key] = kernel_function(function)
    return _compiled[key]


@contextmanager
def forgetting_on_failure() -> Iterator[None]:
    """Start afresh after a compilation fails or is interrupted, which may leave a library half linked."""
    try:
        yield
    except BaseException:
        _compiled.clear()
        raise


def _exact_key(value: object) -> Hashable:
    """Return a key that tells apart what `==` does not, such as 1 and True, or 0.0 and -0.0."""
    if isinstance(value, ModuleType):
        return ModuleType, _exact_key(vars(value))
    if isinstance(value, dict):
        return dict, _exact_key(tuple(value.items()))
    if isinstance(value, tuple):
        return tuple(map(_exact_key, value))
    return type(value), struct.pack("d", value) if isinstance(value, float) else value
