"""What Python's operators do with tensors: NumPy's results, made from the built-in operators.

NumPy itself is asked which dtypes an operation computes in, so a Python number is weak as it is there.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from opdock.operators.operator import Operator
from opdock.ops import elementwise, functions, movement, products
from opdock.plugin import ArgumentError, ParameterKind, Status, TensorSpec, kind_of
from opdock.runtime.memory.conversion import checked_array
from opdock.runtime.streams.stream import Stream, implicit_stream
from opdock.runtime.support.text import type_name
from opdock.runtime.tensors.specs import checked_dtype
from opdock.runtime.tensors.syntax import OPERATIONS
from opdock.runtime.tensors.tensor import Tensor, owned, tensor_on

Dtype = np.dtype[Any]
MAX_CONSTANTS = 256
"""How many numbers a device keeps in its memory, so that `x * 2` in a loop copies the 2 only once."""
_BOOL, _FLOAT16 = np.dtype(np.bool_), np.dtype(np.float16)
_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}


class OperandError(ArgumentError, TypeError):
    """An operator does not take operands of these types or dtypes."""

    code = Status.INVALID_OPERATOR_CALL


class NumberOverflowError(ArgumentError, OverflowError):
    """A Python integer does not fit the dtype of the tensor that it is combined with."""


def _run(op: Operator, *inputs: Tensor, **options: Any) -> Tensor:
    result: Tensor = op(*inputs, stream=implicit_stream(inputs[0]._device, inputs), **options)
    return result


def _astype(x: Tensor, dtype: Any) -> Tensor:
    return _run(elementwise.cast, x, dtype=checked_dtype(dtype))


def _scalar(like: Tensor, number: float, dtype: Dtype) -> Tensor:
    """Return a number as a tensor of rank 0. As in NumPy, a float that is too large becomes infinite."""
    device = like.device
    constants, key = device._context.constants, (dtype, number or repr(number))  # -0.0 is not 0.0
    if not (allocation := constants.get(key)):
        try:
            with np.errstate(over="ignore"):
                value = np.array(float(number) if kind_of(dtype) == "f" else number, dtype)
        except OverflowError:
            shown = number if abs(number) < 2**128 else "of more than 128 bits"
            raise NumberOverflowError(
                f"the integer {shown} does not fit {dtype}; use a smaller one, or astype on the tensor"
            ) from None
        if len(constants) >= MAX_CONSTANTS:
            constants.clear()
        allocation = constants[key] = device.tensor(value)._allocation
    return tensor_on(device, allocation, TensorSpec((), dtype))


# From operands to tensors of one dtype


@lru_cache(maxsize=4096)
def _working_dtype(ufunc: np.ufunc, *operands: Any) -> Dtype:
    """Return the dtype in which NumPy computes, given a dtype or a weak Python type for each operand."""
    # ml_dtypes has no promotion rules for some operations, and bfloat16's are those of any narrow float.
    bfloat16 = next((x for x in operands if isinstance(x, np.dtype) and x.name == "bfloat16"), None)
    try:
        dtype: Dtype = ufunc.resolve_dtypes((*(_FLOAT16 if x is bfloat16 else x for x in operands), None))[0]
    except TypeError:
        shown = " and ".join(x.__name__ if isinstance(x, type) else x.name for x in operands)
        raise OperandError(f"{ufunc.__name__} is not defined for {shown}; cast with astype first") from None
    return bfloat16 if bfloat16 is not None and dtype == _FLOAT16 else dtype


def _common_dtype(a: Dtype, b: Dtype) -> str:
    """Return the dtype to suggest for both: the float if only one is, and else one that holds both."""
    floats = [x for x in (a, b) if kind_of(x) == "f"]
    if len(floats) == 1:
        return floats[0].name
    return np.result_type(*(np.float32 if x.name == "bfloat16" else x for x in (a, b))).name


def _checked_operand(tensor: Tensor, other: Any) -> tuple[Any, Any]:
    """Return an operand as a tensor or a Python number, with its dtype or weak type, or None for that."""
    if isinstance(other, Tensor):
        if other.dtype != tensor.dtype:
            raise OperandError(
                f"cannot combine {tensor.dtype} with {other.dtype}, since dtypes are never mixed; "
                f"cast with .astype({_common_dtype(tensor.dtype, other.dtype)!r})"
            )
        return other, tensor.dtype
    if isinstance(other, np.generic | np.ndarray) and not other.ndim:
        if other.dtype != tensor.dtype:
            raise OperandError(
                f"cannot combine {tensor.dtype} with a NumPy {other.dtype}, since dtypes are never mixed; "
                "give the scalar's .item(), "
                f"or cast with .astype({_common_dtype(tensor.dtype, other.dtype)!r})"
            )
        return other.item(), tensor.dtype
    if isinstance(other, int | float):
        return other, tensor.dtype if isinstance(other, bool) else int if isinstance(other, int) else float
    if isinstance(other, list | tuple | complex) or hasattr(other, "__array__"):
        raise OperandError(
            f"cannot combine a tensor of {tensor._spec} with this {type_name(other)}; give a real number or "
            f"a tensor, such as dev.tensor(values, {tensor.dtype.name!r}), or compute on the tensor's numpy()"
        )
    return other, None


def _in_dtype(value: Tensor | float, like: Tensor, dtype: Dtype) -> Tensor:
    if not isinstance(value, Tensor):
        return _scalar(like, value, dtype)
    return value if value.dtype == dtype else _astype(value, dtype)


def _binary(ufunc: np.ufunc, compute: Callable[..., Tensor], a: Any, b: Any, out: Tensor | None) -> Any:
    """Bring two operands, of which at least one is a tensor, to NumPy's dtype, and compute."""
    is_reflected = not isinstance(a, Tensor)
    tensor = b if is_reflected else a
    other, other_type = _checked_operand(tensor, a if is_reflected else b)
    if other_type is None:
        return NotImplemented
    dtype = _working_dtype(ufunc, tensor.dtype, other_type)
    if out is not None:
        out._lease(ParameterKind.OUT)
        if dtype != out.dtype:
            raise _not_in_place(dtype, out)

    if not isinstance(other, Tensor):
        if (
            ufunc in _COMPARISONS
            and dtype.kind in "iu"
            and not np.iinfo(dtype).min <= other <= np.iinfo(dtype).max
        ):
            # Every element then compares as 0 does. Python reflects a comparison by swapping it.
            answer = ufunc(np.zeros((), dtype), other)
            return _run(movement.expand, _scalar(tensor, bool(answer), _BOOL), shape=tensor.shape)
        if ufunc is np.power and not is_reflected:
            if other < 0 and dtype.kind == "i":
                raise OperandError(
                    f"cannot raise {dtype} to the power {other}; cast it to a float with astype"
                )
            compute = _POWERS.get(other, compute)
    a, b = (_in_dtype(x, tensor, dtype) for x in ((other, tensor) if is_reflected else (tensor, other)))
    if out is None:
        return compute(a, b)
    if ufunc is not np.matmul and _broadcasts(b.shape, a.shape) and (b is a or b._lease() is not a._lease()):
        return compute(a, b, out=out)
    result = compute(a, b)  # in a third place, as NumPy does where operands overlap
    if result.shape != out.shape:
        raise _not_in_place(result._spec, out)
    _stream_of(out).copy(out, result)
    return out


def _not_in_place(result: TensorSpec | Dtype, out: Tensor) -> OperandError:
    return OperandError(f"the result is {result}, and cannot replace {out._spec} in place; write x = x op y")


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    extra = len(target) - len(shape)
    return extra >= 0 and all(n in (1, m) for n, m in zip(shape, target[extra:], strict=True))


def _define(ufunc: np.ufunc, op: Operator, kinds: str, compute: Callable[..., Tensor] | None = None) -> None:
    """Serve a ufunc's syntax. `op` does all of it for dtypes of these `kinds`, and `compute` for all."""
    general = compute or partial(_run, op)

    def apply(a: Any, b: Any, out: Tensor | None = None) -> Any:
        if type(a) is type(b) is Tensor and out is None and not a._device._context.hazards.captures:
            dtype = a._spec.dtype
            if dtype is b._spec.dtype and dtype.kind in kinds:
                return op(a, b)
        return _binary(ufunc, general, a, b, out)

    OPERATIONS[ufunc.__name__] = apply


# What no single operator does


def _logical_on_bools(op: Operator, logical: Operator) -> Callable[..., Tensor]:
    return lambda a, b, **options: _run(logical if a.dtype == _BOOL else op, a, b, **options)


def _ordering(op: Operator) -> Callable[..., Tensor]:
    """Return a comparison that takes bools too, as the bytes that they are."""

    def as_numbers(x: Tensor) -> Tensor:
        return x._view(0, TensorSpec(x.shape, np.dtype(np.uint8))) if x.dtype == _BOOL else x

    return lambda a, b: _run(op, as_numbers(a), as_numbers(b))


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != _BOOL:
        return _run(products.matmul, a, b)
    return _astype(_run(products.matmul, _astype(a, np.float32), _astype(b, np.float32)), _BOOL)


def _floor_divide(a: Tensor, b: Tensor, **options: Any) -> Tensor:
    """Divide and round down, by NumPy's method, in which `1.0 // 0.1` is 9 as the remainder demands."""
    if kind_of(a.dtype) != "f":
        truncated = _run(elementwise.div, a, b)
        was_rounded_up = _run(elementwise.fmod, a, b) != a % b
        return _run(elementwise.sub, truncated, _astype(was_rounded_up, a.dtype), **options)
    if a.dtype.itemsize == 2:
        wide = _floor_divide(_astype(a, np.float32), _astype(b, np.float32))
        return _run(elementwise.cast, wide, dtype=a.dtype, **options)
    remainder, ratio = _run(elementwise.fmod, a, b), a / b
    near = (a - remainder) / b - _astype((remainder != 0) & ((b < 0) != (remainder < 0)), a.dtype)
    whole = _run(functions.floor, near)
    whole = _run(elementwise.where, near == 0, ratio * 0, whole + _astype(near - whole > 0.5, a.dtype))
    return _run(elementwise.where, b == 0, ratio, whole, **options)


def _unary(ufunc: np.ufunc, op: Operator | None, x: Tensor) -> Tensor:
    _working_dtype(ufunc, x.dtype)
    if op is None or (ufunc is np.absolute and x.dtype == _BOOL):
        return _astype(x, x.dtype)
    return _run(op, x)


def _assign(target: Tensor, value: Any) -> None:
    """Queue `target[...] = value`. Data from the host is converted by the rules of `Device.tensor`."""
    target._lease(ParameterKind.OUT)
    if isinstance(value, Tensor):
        if owned(target._device, value, "the assigned value", on_host=True).dtype != target.dtype:
            raise OperandError(
                f"cannot assign {value.dtype} to {target._spec}; cast it with .astype({target.dtype.name!r})"
            )
        if (value._binding(ParameterKind.IN)[1:], value._spec) == (
            target._binding(ParameterKind.IN)[1:],
            target._spec,
        ):
            return  # the last step of `x[i] += y`
    else:
        value = checked_array(value, target.dtype, role="the assigned value")
    shape = value.shape
    while len(shape) > target.ndim and shape[0] == 1:
        shape = shape[1:]
    if not _broadcasts(shape, target.shape):
        raise ArgumentError(
            f"cannot assign shape {list(value.shape)} to {target._spec}; give one that broadcasts to it"
        )
    value = value.reshape(shape)
    if not isinstance(value, Tensor) and _is_worth_staging(value.size, target):
        value = target.device.tensor(value)  # before it is broadcast, so that a number stays one element
    if not isinstance(value, Tensor):
        _stream_of(target).copy(target, np.broadcast_to(value, target.shape))
    elif shape == target.shape:
        _stream_of(value).copy(target, value)
    elif target.on_host or value._lease() is target._lease():
        _stream_of(value).copy(target, _run(movement.expand, value, shape=target.shape))
    else:
        _run(movement.expand, value, shape=target.shape, out=target)


def _is_worth_staging(element_count: int, target: Tensor) -> bool:
    """Return whether assigned host data should first become a device tensor, and not be copied straight in.

    A copy from the host saves that tensor's memory, but runs on a Python thread, also in each run of a graph.
    """
    is_captured = bool(target._device._context.hazards.capture_of_this_thread())
    return not target.on_host and (is_captured or element_count == 1 or element_count < target.size)


def _copy(x: Tensor) -> Tensor:
    if not x.on_host:
        return _astype(x, x.dtype)
    copied: Tensor = x.device.empty(x.shape, x.dtype, on_host=True)
    _stream_of(x).copy(copied, x)
    if capture := x._device._context.hazards.capture_of_this_thread():
        capture.add_new_outputs([copied._binding(ParameterKind.OUT)])
    return copied


def _stream_of(x: Tensor) -> Stream:
    stream: Stream = implicit_stream(x._device, [x]) or x.device.default_stream
    return stream


# NumPy takes the same shortcuts, which are exact where a general power need not be.
_POWERS: dict[float, Callable[..., Tensor]] = {
    2: lambda a, b, **options: _run(elementwise.mul, a, a, **options),
    0.5: lambda a, b, **options: _run(functions.sqrt, a, **options),
}

_define(np.add, elementwise.add, "iuf", _logical_on_bools(elementwise.add, elementwise.bitwise_or))
_define(np.subtract, elementwise.sub, "iuf")
_define(np.multiply, elementwise.mul, "iuf", _logical_on_bools(elementwise.mul, elementwise.bitwise_and))
_define(np.divide, elementwise.div, "f")
_define(np.floor_divide, elementwise.div, "u", _floor_divide)
_define(np.remainder, elementwise.mod, "iuf")
_define(np.power, elementwise.pow, "iuf")
_define(np.matmul, products.matmul, "iuf", _matmul)
_define(np.bitwise_and, elementwise.bitwise_and, "biu")
_define(np.bitwise_or, elementwise.bitwise_or, "biu")
_define(np.bitwise_xor, elementwise.bitwise_xor, "biu")
_define(np.left_shift, elementwise.shift_left, "iu")
_define(np.right_shift, elementwise.shift_right, "iu")
_define(np.equal, elementwise.equal, "biuf")
_define(np.not_equal, elementwise.bitwise_xor, "b", lambda a, b: ~_run(elementwise.equal, a, b))
_define(np.less, elementwise.less, "iuf", _ordering(elementwise.less))
_define(np.less_equal, elementwise.less_equal, "iuf", _ordering(elementwise.less_equal))
_define(np.greater, elementwise.greater, "iuf", _ordering(elementwise.greater))
_define(np.greater_equal, elementwise.greater_equal, "iuf", _ordering(elementwise.greater_equal))
OPERATIONS.update(
    negative=partial(_unary, np.negative, functions.neg),
    positive=partial(_unary, np.positive, None),
    absolute=partial(_unary, np.absolute, functions.abs),
    invert=partial(_unary, np.invert, elementwise.bitwise_not),
    astype=_astype,
    copy=_copy,
    transpose=partial(_run, movement.transpose),
    slice=partial(_run, movement.slice),
    assign=_assign,
)
