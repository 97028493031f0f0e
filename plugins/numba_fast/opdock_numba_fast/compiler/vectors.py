"""Vector operators and functions in LLVM. `opdock.kernels.language.vectors` says what each must compute."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from opdock import lang
from opdock_numba_fast.compiler.accumulators import accepting_accumulators
from opdock_numba_fast.compiler.extension import (
    F32,
    F64,
    I32,
    Emitter,
    Resolved,
    constant_lanes,
    function,
    is_scalar,
    refuse,
    splat,
)
from opdock_numba_fast.compiler.kinds import MaskKind, VectorKind

_BINARY = [VectorKind, VectorKind], [VectorKind, types.Any], [types.Any, VectorKind]
Combine = Callable[[Any, Any, Any], Any]


def first_lanes(emit: Emitter, count: Any, width: int) -> Any:
    """A mask of the first `count` lanes, for any int64 count."""
    for intrinsic, bound in (("smax", 0), ("smin", width)):
        count = emit.call(f"llvm.{intrinsic}.i64", count.type, count, count.type(bound))
    limit = splat(emit.builder, emit.builder.trunc(count, I32), width)
    return emit.builder.icmp_signed("<", constant_lanes(I32, range(width)), limit)


def lanes(emit: Emitter, position: int, width: int) -> Any:
    """An argument as a vector: itself, or a scalar rounded to float32 in every lane."""
    if isinstance(emit.types[position], VectorKind):
        return emit.values[position]
    return splat(emit.builder, emit.builder.fptrunc(emit.real(position), F32), width)


def _vector_among(*kinds: Any) -> VectorKind | None:
    vectors = [kind for kind in kinds if isinstance(kind, VectorKind)]
    return vectors[0] if vectors and all(kind in vectors or is_scalar(kind) for kind in kinds) else None


def _require_vector(name: str, *kinds: Any) -> VectorKind:
    if vector := _vector_among(*kinds):
        return vector
    raise refuse(f"lang.{name} needs a vector; for scalars use Python's operators and math")


def _define_operator(
    key: Callable[..., Any], combine: Combine, result: Callable[[int], Any] = VectorKind
) -> None:
    def rule(a: Any, b: Any) -> Resolved | None:
        if not (vector := _vector_among(a, b)):
            return None
        width = vector.width
        return Resolved(
            result(width), lambda emit: combine(emit.builder, lanes(emit, 0, width), lanes(emit, 1, width))
        )

    function(key, *_BINARY)(accepting_accumulators(rule, combine if result is VectorKind else None))


def _define_same_kind(key: Callable[..., Any], kind: type, arity: int, operation: Callable[..., Any]) -> None:
    def rule(*kinds: Any) -> Resolved | None:
        fits = len(kinds) == arity and all(isinstance(given, kind) for given in kinds)
        return Resolved(kinds[0], lambda emit: operation(emit.builder, *emit.values)) if fits else None

    function(key, [kind] * arity)(accepting_accumulators(rule, operation))


def _absolute(builder: Any, value: Any) -> Any:
    suffix = f"v{value.type.count}f32" if isinstance(value.type, ir.VectorType) else "f64"
    prototype = ir.FunctionType(value.type, [value.type])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, prototype, f"llvm.fabs.{suffix}"), [value]
    )


def _lanewise(emit: Emitter, intrinsic: str, *vectors: Any) -> Any:
    return emit.call(f"llvm.{intrinsic}.v{vectors[0].type.count}f32", vectors[0].type, *vectors)


def _comparison(sign: str) -> Combine:
    if sign == "!=":
        return lambda builder, a, b: builder.fcmp_unordered(sign, a, b)
    return lambda builder, a, b: builder.fcmp_ordered(sign, a, b)


def _extreme(sign: str) -> Combine:
    def combine(builder: Any, a: Any, b: Any) -> Any:
        ordinary = builder.select(builder.fcmp_ordered(sign, a, b), a, b)
        return builder.select(builder.fcmp_unordered("uno", a, a), a, ordinary)

    return combine


def _define_extreme(key: Callable[..., Any], sign: str) -> None:
    @function(key)
    @accepting_accumulators
    def rule(a: Any, b: Any) -> Resolved:
        vector = _require_vector(key.__name__, a, b)
        return Resolved(
            vector, lambda emit: _extreme(sign)(emit.builder, *(lanes(emit, i, vector.width) for i in (0, 1)))
        )


def _define_fold(key: Callable[..., Any], combine: Combine) -> None:
    def fold(emit: Emitter) -> Any:
        builder, value = emit.builder, emit.values[0]
        while (half := value.type.count // 2) > 0:
            halves = [
                builder.shuffle_vector(value, value, constant_lanes(I32, range(i, i + half)))
                for i in (0, half)
            ]
            value = combine(builder, *halves)
        return builder.fpext(builder.extract_element(value, I32(0)), F64)

    @function(key)
    @accepting_accumulators
    def rule(x: Any) -> Resolved:
        _require_vector(key.__name__, x)
        return Resolved(types.float64, fold)


@function(lang.fma)
@accepting_accumulators
def _fma(a: Any, b: Any, c: Any) -> Resolved:
    vector = _require_vector("fma", a, b, c)
    return Resolved(
        vector, lambda emit: _lanewise(emit, "fma", *(lanes(emit, i, vector.width) for i in range(3)))
    )


@function(lang.sqrt)
@accepting_accumulators
def _sqrt(x: Any) -> Resolved:
    return Resolved(_require_vector("sqrt", x), lambda emit: _lanewise(emit, "sqrt", *emit.values))


@function(lang.where)
@accepting_accumulators
def _where(mask: Any, a: Any, b: Any) -> Resolved:
    if not isinstance(mask, MaskKind):
        raise refuse("lang.where takes a comparison of vectors first; for scalars use `if`")
    vector = _require_vector("where", VectorKind(mask.width), a, b)
    return Resolved(
        vector,
        lambda emit: emit.builder.select(emit.values[0], *(lanes(emit, i, mask.width) for i in (1, 2))),
    )


@function(lang.interleave)
@accepting_accumulators
def _interleave(a: Any, b: Any) -> Resolved:
    if not isinstance(a, VectorKind) or a != b:
        raise refuse("lang.interleave takes two vectors; make one of a scalar with block.splat")
    order = [lane // 2 + lane % 2 * a.width for lane in range(2 * a.width)]

    def shuffle(emit: Emitter) -> Any:
        halves = order[: a.width], order[a.width :]
        return cgutils.pack_array(
            emit.builder,
            [emit.builder.shuffle_vector(*emit.values, constant_lanes(I32, each)) for each in halves],
        )

    return Resolved(types.UniTuple(a, 2), shuffle)


@function(lang.power_of_two)
@accepting_accumulators
def _power_of_two(n: Any) -> Resolved:
    vector = _require_vector("power_of_two", n)

    def shift_into_exponent(emit: Emitter) -> Any:
        builder, shift = emit.builder, constant_lanes(I32, [23] * vector.width)
        biased = builder.fadd(emit.values[0], constant_lanes(F32, [12583039.0] * vector.width))
        return builder.bitcast(builder.shl(builder.bitcast(biased, shift.type), shift), vector.llvm_type)

    return Resolved(vector, shift_into_exponent)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _spelling in (_name, f"i{_name}"):
        _define_operator(getattr(operator, _spelling), getattr(ir.IRBuilder, _instruction))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define_operator(getattr(operator, _name), _comparison(_sign), MaskKind)
for _key in (operator.and_, operator.iand):
    _define_same_kind(_key, MaskKind, 2, ir.IRBuilder.and_)
for _key in (operator.or_, operator.ior):
    _define_same_kind(_key, MaskKind, 2, ir.IRBuilder.or_)
_define_same_kind(operator.invert, MaskKind, 1, ir.IRBuilder.not_)
_define_same_kind(operator.neg, VectorKind, 1, ir.IRBuilder.fneg)
_define_same_kind(abs, VectorKind, 1, _absolute)
_define_extreme(lang.maximum, ">")
_define_extreme(lang.minimum, "<")
_define_fold(lang.sum_lanes, ir.IRBuilder.fadd)
_define_fold(lang.max_lanes, _extreme(">"))
