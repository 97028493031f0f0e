"""A model at one set of input shapes: a graph of values, each the result of one of our operators."""

import hashlib
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opdock.onnx.reading import require_room
from opdock.operators.definition import Array, spec_of
from opdock.operators.keys import NoExactKeyError, exact_key
from opdock.operators.operator import Operator, operator
from opdock.plugin import OpImplMode, OutOfMemoryError, TensorSpec
from opdock.runtime.tensors.specs import is_tensor_dtype, resolved_shape

WEIGHTS = "weights"
FOLD_AT_ONCE = 1024
"""Constants up to this many elements are computed on sight. Larger ones wait until a device lacks them."""


@dataclass(eq=False, repr=False)
class Value:
    spec: TensorSpec
    op: Operator | None = None
    inputs: tuple[Any, ...] = ()
    """Values, with None for an absent optional one."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    array: Array | None = None
    """Set for a constant that is known already. One that was folded keeps its operator and inputs too."""
    key: str | None = None
    """Set for a constant. Constants with one key are equal, whatever the input shapes."""
    origin: str | None = None
    """The name of the node that it comes from."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def rank(self) -> int:
        return self.spec.ndim

    @property
    def sources(self) -> list["Value"]:
        return [value for value in self.inputs if value]

    @property
    def is_weights(self) -> bool:
        """Whether it is a constant of the model's own, whose array nothing else can change."""
        return bool(self.key and self.key.startswith(WEIGHTS))

    @property
    def fits_a_tensor(self) -> bool:
        """Else it stays on the host: a sequence, strings, or numbers of a type that devices lack."""
        return is_tensor_dtype(self.spec.dtype)


Held = Value | Array | Sequence[Any] | None
"""What a name stands for while a model runs: a constant, an array, a sequence, or nothing."""
LIST = TensorSpec((), np.dtype(object))


def held_spec(held: Held) -> TensorSpec | None:
    if isinstance(held, np.ndarray):
        return spec_of(held)
    return held.spec if isinstance(held, Value) else None if held is None else LIST


def standing_for(held: Held) -> Value | None:
    spec = held_spec(held)
    return held if isinstance(held, Value) else None if spec is None else Value(spec)


def plain(held: Held) -> Any:
    """With a read-only array in place of a constant."""
    if not isinstance(held, Value):
        return held
    require_room("a constant", held.shape, held.spec.dtype)
    return np.broadcast_to(evaluate([held])[0], held.shape)


def name_after(origin: str | None, values: Iterable[Value | None]) -> None:
    """Give an origin to these values, and to the new ones that they are made from."""
    stack = list(values)
    while stack:
        if (value := stack.pop()) and value.op and value.origin is None:
            value.origin = origin or ""
            stack += value.inputs


def _digest(*content: object) -> str:
    """Hash objects whose `repr` shows all of them, which that of a NumPy array does not."""
    return hashlib.blake2b(repr(content).encode(), digest_size=16).hexdigest()


def _content_key(array: Array) -> str:
    # The bytes of an array of strings are addresses, which other strings may have later.
    elements = array.tolist() if array.dtype.hasobject else hashlib.blake2b(array.tobytes()).digest()
    return _digest(spec_of(array), elements)


def _result_key(op: Operator, inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> str:
    """Return the key of what an operator makes of constants."""
    try:
        # Two operators may have one op type. A model keeps its operators alive, so their ids stay apart.
        return _digest(id(op), exact_key(attrs), [value and value.key for value in inputs])
    except NoExactKeyError:
        return uuid.uuid4().hex


def constant(data: Any, dtype: Any = None, key: str | None = None) -> Value:
    """Return a constant with a copy of the data, which plans may then keep whatever becomes of the original.

    With a `key` nothing is copied, and the caller vouches that the data never change.
    """
    array = np.asarray(data, dtype) if key else np.array(data, dtype)
    return Value(spec_of(array), array=array, key=key or _content_key(array))


def like(x: Value, data: Any) -> Value:
    """A constant of the same dtype."""
    return constant(data, x.spec.dtype)


def apply(op: Operator, *inputs: Value | None, **attrs: Any) -> Value:
    definition = op._definition
    given, attrs = definition.bind(inputs, attrs)
    (spec,) = definition.infer([value and value.spec for value in given], attrs, lambda: evaluate(given))
    result = Value(spec, op, given, attrs)
    if all(source.key for source in result.sources):
        if spec.size <= FOLD_AT_ONCE and all(source.array is not None for source in result.sources):
            folded = constant(evaluate([result])[0])
            result.array, result.key = folded.array, folded.key
        else:
            result.key = _result_key(op, given, attrs)
    return result


def output_count(op: Operator, inputs: Sequence[Value | None], attrs: Mapping[str, Any]) -> int:
    given, attrs = op._definition.bind(inputs, attrs)
    return len(op._definition.infer([value and value.spec for value in given], attrs, list))


def _reshaped(x: TensorSpec, *, shape: tuple[int, ...]) -> TensorSpec:
    return TensorSpec(resolved_shape(x.shape, shape), x.dtype)


@operator("Reshape", shape=_reshaped)
def view(x: Array, *, shape: tuple[int, ...]) -> Array:
    """On a device this runs nothing: the result shares its input's memory."""
    return x.reshape(shape)


def reshape(x: Value, shape: Iterable[int]) -> Value:
    wanted = resolved_shape(x.shape, tuple(shape))
    source: Value = x.inputs[0] if x.op is view else x
    return source if source.shape == wanted else apply(view, source, shape=wanted)


def in_order(outputs: Iterable[Value], enter: Callable[[Value], bool] = lambda value: True) -> list[Value]:
    """Every value that the outputs need, each after its inputs. Those of values not entered are left out."""
    ordered: dict[Value, None] = {}
    seen: set[Value] = set()
    stack = [(value, False) for value in reversed(list(outputs))]
    while stack:
        value, is_ready = stack.pop()
        if is_ready:
            ordered[value] = None
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            stack += [(source, False) for source in reversed(value.sources) if enter(value)]
    return list(ordered)


def computed_in_order(outputs: Iterable[Value]) -> list[Value]:
    """The values that take work on every run: neither inputs nor constants."""
    return [value for value in in_order(outputs, lambda value: not value.key) if value.op and not value.key]


def count_uses(ordered: Iterable[Value], outputs: Iterable[Value]) -> Counter[Value]:
    return Counter([*(source for value in ordered for source in value.sources), *outputs])


def evaluate(
    outputs: Sequence[Value],
    given: Mapping[Value, Array] | None = None,
    mode: OpImplMode = OpImplMode.DEFAULT,
) -> list[Array]:
    """Compute values on the host, by their operators' formulas."""
    ordered = in_order(outputs, lambda value: value.array is None)
    arrays = {value: value.array for value in ordered if value.array is not None} | dict(given or {})
    to_compute = [value for value in ordered if value not in arrays]
    uses = count_uses(to_compute, outputs)
    for value in to_compute:
        assert value.op
        require_room(f"the result of {value.op.op_type}", value.shape, value.spec.dtype)
        inputs = [source and _read_only(arrays[source]) for source in value.inputs]
        try:
            (arrays[value],) = value.op._definition.compute(inputs, value.attrs, [value.spec], mode)
        except MemoryError as error:
            raise OutOfMemoryError(
                f"the host has no room to compute {value.op.op_type} giving {value.spec}; use smaller tensors"
            ) from error
        for source in value.sources:
            uses[source] -= 1
            if not uses[source]:
                del arrays[source]
    return [arrays[value] for value in outputs]


def _read_only(array: Array) -> Array:
    """Return a view through which a formula can neither change a constant nor hand it out as its own."""
    borrowed = array.view()
    borrowed.flags.writeable = False
    return borrowed
