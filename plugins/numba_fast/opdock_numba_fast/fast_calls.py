"""Native functions as Python's builtins, which are entered five times as fast as through ctypes."""

import ctypes
from functools import cache
from typing import Any

_METH_FASTCALL = 0x80
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache  # it must outlive its builtins
def _definition(name: str, address: int) -> _MethodDef:
    return _MethodDef(name.encode(), address, _METH_FASTCALL, None)


def builtin(name: str, address: int, owner: object = None) -> Any:
    """Return the native function at an address as a builtin, which holds the GIL while it runs."""
    return _new_builtin(ctypes.addressof(_definition(name, address)), owner, None)
