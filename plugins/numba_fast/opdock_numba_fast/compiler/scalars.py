"""The language's scalar functions that Numba lacks, or defines otherwise."""

import math
from collections.abc import Callable
from typing import Any

from numba.core import types

from opdock import lang
from opdock.kernels import STAND_INS
from opdock_numba_fast.compiler.extension import (
    F64,
    I64,
    Emitter,
    Resolved,
    function,
    is_integer,
    is_scalar,
    refuse,
    require_integers,
)


def _require_scalars(name: str, *kinds: Any) -> None:
    if any(isinstance(kind, types.StringLiteral | types.UnicodeType) for kind in kinds):
        raise refuse(f"{name} takes a number here, and no text; infinity is math.inf, and NaN is math.nan")
    if not all(map(is_scalar, kinds)):
        raise refuse(f"{name} takes scalars; for vectors use the functions of od.lang")


def _define_rounding(python_function: Callable[..., Any], intrinsic: str) -> None:
    def saturated(emit: Emitter) -> Any:
        return emit.call(
            "llvm.fptosi.sat.i64.f64", I64, emit.call(f"llvm.{intrinsic}.f64", F64, emit.real(0))
        )

    @function(STAND_INS[python_function])
    def rule(x: Any) -> Resolved:
        _require_scalars(python_function.__name__, x)
        return Resolved(types.int64, (lambda emit: emit.integer(0)) if is_integer(x) else saturated)


def _define_real(python_function: Callable[..., Any], arity: int = 1, symbol: str = "llvm.{}.f64") -> None:
    name = python_function.__name__

    @function(STAND_INS[python_function])
    def rule(*kinds: Any) -> Resolved:
        _require_scalars(f"math.{name}", *kinds)
        if len(kinds) != arity:
            raise refuse(f"math.{name} takes {arity} argument(s) in a kernel")
        return Resolved(
            types.float64, lambda emit: emit.call(symbol.format(name), F64, *map(emit.real, range(arity)))
        )


def _define_wrapping(key: Callable[..., int], instruction: str) -> None:
    @function(key)
    def rule(a: Any, b: Any) -> Resolved:
        require_integers(f"each argument of lang.{key.__name__}", a, b)
        return Resolved(
            types.int64, lambda emit: getattr(emit.builder, instruction)(emit.integer(0), emit.integer(1))
        )


@function(STAND_INS[float])
def _to_float(x: Any) -> Resolved:
    if isinstance(x, types.StringLiteral):
        try:
            constant = F64(float(x.literal_value))
        except ValueError as error:
            raise refuse(str(error)) from None
        return Resolved(types.float64, lambda emit: constant)
    _require_scalars("float", x)
    return Resolved(types.float64, lambda emit: emit.real(0))


def interpreter_only() -> None:
    """Stands in for `print` and `breakpoint`."""


@function(interpreter_only)
def _refuse_debugging(*kinds: Any) -> Resolved:
    raise refuse("print and breakpoint work only on cpu_ref")


_define_rounding(int, "trunc")
_define_rounding(round, "rint")
_define_rounding(math.floor, "floor")
_define_rounding(math.ceil, "ceil")
for _real in (math.sqrt, math.exp, math.log, math.sin, math.cos):
    _define_real(_real)
_define_real(math.pow, 2)
_define_real(math.expm1, symbol="{}")
_define_real(math.log1p, symbol="{}")
_define_real(math.fmod, 2, symbol="{}")
_define_wrapping(lang.wrapping_add, "add")
_define_wrapping(lang.wrapping_sub, "sub")
_define_wrapping(lang.wrapping_mul, "mul")
