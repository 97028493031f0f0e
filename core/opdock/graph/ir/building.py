"""Build a graph by applying operators to values. Constants and shapes are folded on the way."""

import functools
import hashlib
import math
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opdock import ops
from opdock.graph.ir import inference
from opdock.graph.ir.evaluation import evaluate, sizes_in, sizes_in_attributes
from opdock.graph.ir.mapped_files import MappedArray
from opdock.graph.ir.nodes import Node, Value
from opdock.graph.ir.own_operators import iota, reinterpret, view
from opdock.graph.ir.packed_weights import PackedArray, WeightData, unpack
from opdock.graph.ir.shape_arithmetic import is_small, symbolic_elements
from opdock.graph.ir.unpacking import PackedInFile
from opdock.graph.sizes.dims import are_always_equal, derived, is_symbolic, simplest
from opdock.operators.definition import Array, spec_of
from opdock.operators.keys import NoExactKeyError, exact_key
from opdock.operators.operator import Operator
from opdock.plugin import TensorSpec
from opdock.runtime.tensors.specs import resolved_shape

WEIGHTS_PREFIX = "@"
"""The key of one of a model's own constants is its name after this, which no digest begins with."""
FOLD_AT_ONCE = 1024
"""Constants up to this many elements are computed on sight. Larger ones wait until a device lacks them."""
MAX_FLOAT_STEPS = 32
"""A cast of floats becomes a symbol only if they take at most this many steps to compute from sizes."""
_THIS_PROCESS = uuid.uuid4().hex


def constant(data: Any, dtype: Any = None, key: str | None = None) -> Value:
    """Return a constant with a copy of the data, which programs may keep whatever becomes of the original.

    With a `key` nothing is copied, and the caller vouches that the data never change.
    """
    array = np.asarray(data, dtype) if key else np.array(data, dtype)
    value = Value(spec_of(array))
    value.array, value.key, value.follows_from_sizes = array, key or _content_key(array), True
    return value


def weights(data: WeightData, name: str) -> Value:
    """Return one of a model's own constants, without a copy. No other in the model may have its name."""
    if isinstance(data, PackedArray):
        return folded(Node(unpack, (weights(data.data, name),), data.attributes, (data.spec,)))[0]
    if not isinstance(data, MappedArray | PackedInFile):
        return constant(data, key=WEIGHTS_PREFIX + name)
    value = Value(data.spec)
    value.mapped, value.key, value.follows_from_sizes = data, WEIGHTS_PREFIX + name, True
    return value


def like(x: Value, data: Any) -> Value:
    """Return a constant of the same dtype as `x`."""
    return constant(data, x.dtype)


def from_sizes(sizes: Iterable[int], shape: tuple[int, ...] | None = None, dtype: Any = np.int64) -> Value:
    """Return a tensor of these plain or symbolic integers, which by default is a vector."""
    elements = tuple(map(simplest, sizes))
    shape = (len(elements),) if shape is None else shape
    if not is_symbolic(elements):
        return constant(np.array(elements, dtype).reshape(shape))
    value = Value(TensorSpec(shape, np.dtype(dtype)))
    value.sizes, value.follows_from_sizes = elements, True
    return value


def indices_below(count: int) -> Value:
    """Return the int64 vector of the numbers from 0 up to but without a plain or symbolic count."""
    bound = from_sizes([count], ())
    return folded(Node(iota, (bound,), {}, (TensorSpec(inference.checked_sizes((count,)), bound.dtype),)))[0]


def call(op: Operator, *inputs: Value | None, **attrs: Any) -> list[Value]:
    """Return the outputs of an operator.

    Raises:
        ArgumentError: If the operator does not take these inputs or attributes.
    """
    given, attrs = inference.bind(op._definition, inputs, attrs)
    return folded(Node(op, given, attrs, inference.output_specs(op._definition, given, attrs)))


def apply(op: Operator, *inputs: Value | None, **attrs: Any) -> Value:
    """Return the output of an operator that has only one, as `call` does."""
    (output,) = call(op, *inputs, **attrs)
    return output


def reshape(x: Value, shape: Iterable[int]) -> Value:
    """Return `x` with another shape, in which one size may be -1."""
    wanted = inference.checked_sizes(resolved_shape(x.shape, tuple(shape)))
    source: Value = x.inputs[0] if x.op is view else x
    if are_always_equal(source.shape, wanted):
        return source
    return folded(Node(view, (source,), {"shape": wanted}, (TensorSpec(wanted, x.dtype),)))[0]


def reinterpreted(x: Value, dtype: Any) -> Value:
    """Return the bytes of `x` as another dtype of the same item size, which need not be a tensor's."""
    spec = TensorSpec(x.shape, np.dtype(dtype))
    assert spec.dtype.itemsize == x.dtype.itemsize
    if x.dtype == spec.dtype:
        return x
    if x.op is reinterpret:
        return reinterpreted(x.inputs[0], dtype)
    return folded(Node(reinterpret, (x,), {"dtype": spec.dtype}, (spec,)))[0]


def transposed(x: Value, perm: Sequence[int]) -> Value:
    """Return `x` with its axes in another order. Two transposes in a row become one, or none."""
    if x.op is ops.transpose:
        x, perm = x.inputs[0], [x.attrs["perm"][axis] for axis in perm]
    return x if list(perm) == list(range(x.rank)) else apply(ops.transpose, x, perm=perm)


def inverse_permutation(perm: Sequence[int]) -> list[int]:
    """Return the order of axes that undoes a transpose by this one."""
    return sorted(range(len(perm)), key=perm.__getitem__)


def cast(x: Value, dtype: Any) -> Value:
    """Return the value in this dtype, which is the value itself if it has that dtype already."""
    return x if x.dtype == dtype else apply(ops.cast, x, dtype=dtype)


def is_narrow(x: Value) -> bool:
    """Return whether the value is float16 or bfloat16."""
    return x.dtype.itemsize == 2 and x.dtype.name in ("float16", "bfloat16")


def widen(x: Value) -> Value:
    """Return a float16 or bfloat16 value as float32, and any other as it is."""
    return cast(x, np.float32) if is_narrow(x) else x


def elements_of(value: Value) -> list[Any]:
    """Return the elements of a value that follows from sizes, in C order.

    A few integers may be symbolic. Anything else holds for the traced sizes alone, which become guards.
    """
    if value.sizes is not None:
        return [*map(simplest, value.sizes)]
    if value.is_constant or not is_small(value.shape) or value.dtype.kind not in "iu":
        return evaluate([value])[0].ravel().tolist()
    return _derived_elements(value)


def _derived_elements(value: Value) -> list[int]:
    """Return each element of a few integers as a function of sizes. They share one evaluation."""
    sizes = sizes_in([value])

    @functools.lru_cache(maxsize=1)
    def elements_at(*numbers: int) -> list[int]:
        return [*map(int, _evaluated_at([value], sizes, numbers)[0].flat)]

    def element(index: int) -> Callable[..., int]:
        return lambda *numbers: elements_at(*numbers)[index]

    return [derived(element(index), *sizes) for index in range(value.spec.size)]


def function_of_sizes(function: Any, *values: Value) -> int:
    """Return the integer that a function makes of the arrays of values that follow from sizes."""
    sizes = sizes_in(values)
    return derived(lambda *numbers: function(*_evaluated_at(values, sizes, numbers)), *sizes)


def _evaluated_at(values: Sequence[Value], sizes: Sequence[int], numbers: Sequence[int]) -> list[Array]:
    by_identity = dict(zip(map(id, sizes), numbers, strict=True))
    return evaluate(values, size_of=lambda size: by_identity[id(size)])


def folded(node: Node) -> list[Value]:
    """Return a new node's outputs, with what is known of them before any run."""
    outputs = node.new_outputs()
    if node.is_protected or not all(source.follows_from_sizes for source in node.sources):
        return outputs
    for value in outputs:
        value.follows_from_sizes = True
    if not all(source.is_constant for source in node.sources) or sizes_in_attributes(node.attrs):
        # The symbols are computed from a second value, since evaluating this one will only look them up.
        is_rounded = _rounds_sizes(outputs[0])
        elements = _derived_elements(node.new_outputs()[0]) if is_rounded else symbolic_elements(node)
        if elements is not None:
            known = from_sizes(elements, outputs[0].shape, outputs[0].dtype)
            outputs[0].sizes, outputs[0].array, outputs[0].key = known.sizes, known.array, known.key
        return outputs
    is_cheap = all(math.prod(spec.shape) <= FOLD_AT_ONCE for spec in node.specs)
    if is_cheap and all(source.array is not None for source in node.sources):
        for value, known in zip(outputs, map(constant, evaluate(outputs)), strict=True):
            value.array, value.key = known.array, known.key
    else:
        for value in outputs:
            value.key = _result_key(node, value.index)
    return outputs


def _rounds_sizes(value: Value) -> bool:
    """Return whether a value is a few integers, cast from floats that a short computation makes of sizes.

    Exporters spell `ceil(size / n)` so. If that is a symbol, numbers that are joined to it stay constant.
    """
    if value.op is not ops.cast or value.dtype.kind != "i" or value.sources[0].dtype.kind != "f":
        return False
    pending = [value]
    for _ in range(MAX_FLOAT_STEPS):
        if not is_small((step := pending.pop()).shape):
            return False
        if not (pending := pending + (step.sources if step.is_computed else [])):
            return True
    return False


def _digest(*content: object) -> str:
    """Hash objects whose `repr` shows all of them, which that of a NumPy array does not."""
    return hashlib.blake2b(repr(content).encode(), digest_size=16).hexdigest()


def _content_key(array: Array) -> str:
    # The bytes of an array of strings are addresses, which other strings may have later.
    elements = array.tolist() if array.dtype.hasobject else hashlib.blake2b(array.tobytes()).digest()
    return _digest(array.shape, array.dtype.str, array.dtype.type, elements)


def _result_key(node: Node, index: int) -> str:
    """Return the key of what an operator makes of constants. A model file finds packed weights by it."""
    # Two of a user's operators may have one op type. A model keeps them alive, so their ids stay apart.
    op = (_THIS_PROCESS, id(node.op)) if node.op._definition.user_shape_rule else node.op.op_type
    try:
        return _digest(op, index, exact_key(node.attrs), [x and x.key for x in node.inputs])
    except NoExactKeyError:
        return uuid.uuid4().hex
