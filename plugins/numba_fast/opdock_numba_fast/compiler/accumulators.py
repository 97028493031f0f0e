"""Variables that hold a scalar on some paths and a vector on others, as after `total = 0.0; total += vector`.

Such a value carries its lanes, its scalar and which of the two it is, so that it computes just what the
interpreter does. LLVM removes the parts that a kernel does not need.
"""

from collections.abc import Callable, Sequence
from functools import reduce, wraps
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.imputils import lower_cast
from numba.core.typing import signature

from opdock_numba_fast.compiler.extension import F32, F64, I1, Emitter, Resolved, Rule, splat
from opdock_numba_fast.compiler.kinds import MaskKind, ScalarOrVectorKind, VectorKind

_LANES, _SCALAR, _IS_VECTOR = range(3)
_STILL_A_SCALAR = "TypeError: this needs a vector, but got a scalar; start the variable from block.splat"


def _from_scalar(context: Any, builder: Any, source: Any, target: ScalarOrVectorKind, value: Any) -> Any:
    scalar = context.cast(builder, value, source, types.float64)
    lanes = splat(builder, builder.fptrunc(scalar, F32), target.width)
    return cgutils.pack_struct(builder, [lanes, scalar, I1(False)])


def _from_vector(context: Any, builder: Any, source: Any, target: ScalarOrVectorKind, value: Any) -> Any:
    return cgutils.pack_struct(builder, [value, F64(0), I1(True)])


lower_cast(types.Boolean, ScalarOrVectorKind)(_from_scalar)
lower_cast(types.Number, ScalarOrVectorKind)(_from_scalar)
lower_cast(VectorKind, ScalarOrVectorKind)(_from_vector)


def accepting_accumulators(rule: Rule, on_scalars: Callable[..., Any] | None = None) -> Rule:
    """Extend a rule for vectors to values that may still be scalars.

    Where every operand turns out to be a scalar, `on_scalars(builder, *float64s)` gives the result. Without
    it the launch then fails, as it does in the interpreter.
    """

    @wraps(rule)
    def extended(*kinds: Any) -> Resolved | None:
        mixed = next((kind for kind in kinds if isinstance(kind, ScalarOrVectorKind)), None)
        if not mixed:
            return rule(*kinds)
        plain_kinds = [VectorKind(mixed.width) if kind == mixed else kind for kind in kinds]
        if not (on_vectors := rule(*plain_kinds)):
            return None

        def on_lanes(emit: Emitter) -> Any:
            values = [
                emit.builder.extract_value(value, _LANES) if kind == mixed else value
                for value, kind in zip(emit.values, kinds, strict=True)
            ]
            return on_vectors.emit(Emitter(emit.context, emit.builder, signature(None, *plain_kinds), values))

        def on_lanes_or_fail(emit: Emitter) -> Any:
            emit.fail_if(emit.builder.not_(_has_vector(emit)), _STILL_A_SCALAR)
            return on_lanes(emit)

        if any(type(kind) in (VectorKind, MaskKind) for kind in kinds):
            return Resolved(on_vectors.result, on_lanes)
        if on_scalars:
            return Resolved(mixed, lambda emit: _on_either(emit, mixed, on_lanes(emit), on_scalars))
        return Resolved(on_vectors.result, on_lanes_or_fail)

    return extended


def _has_vector(emit: Emitter) -> Any:
    flags = [
        emit.builder.extract_value(value, _IS_VECTOR)
        for value, kind in zip(emit.values, emit.types, strict=True)
        if isinstance(kind, ScalarOrVectorKind)
    ]
    return reduce(emit.builder.or_, flags)


def _on_either(emit: Emitter, mixed: ScalarOrVectorKind, lanes: Any, on_scalars: Callable[..., Any]) -> Any:
    builder, has_vector = emit.builder, _has_vector(emit)
    scalars: Sequence[Any] = [
        builder.extract_value(emit.context.cast(builder, value, kind, mixed), _SCALAR)
        for value, kind in zip(emit.values, emit.types, strict=True)
    ]
    if on_scalars is ir.IRBuilder.fdiv:
        is_zero = builder.fcmp_ordered("==", scalars[1], F64(0))
        emit.fail_if(builder.and_(builder.not_(has_vector), is_zero), "ZeroDivisionError: division by zero")
    as_scalar = emit.context.cast(builder, on_scalars(builder, *scalars), types.float64, mixed)
    return builder.select(
        has_vector, emit.context.cast(builder, lanes, VectorKind(mixed.width), mixed), as_scalar
    )
