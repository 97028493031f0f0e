"""Example calls, from which a package's builder learns the dtypes that each kernel is given."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from opdock.operators.calls import Call, Preference
from opdock.operators.definition import Array, Definition, spec_of
from opdock.plugin import OpImplMode, TensorSpec, dtype_of
from opdock.runtime.tensors.specs import checked_dtype, checked_shape

DEFAULT_SHAPE = 64, 64


class Example:
    """A call of an operator.

    Each input is a shape, which stands for every dtype that the implementation serves; a `TensorSpec` or
    an array, which has one; or None.
    """

    def __init__(self, /, *inputs: Sequence[int] | TensorSpec | Array | None, **attrs: Any) -> None:
        self._inputs = [_checked(given) for given in inputs]
        self._attrs = attrs

    def _calls(self, definition: Definition, dtypes: Sequence[npt.DTypeLike]) -> Iterator[Call]:
        for dtype in dtypes:
            yield self._call(definition, dtype_of(dtype))

    def _call(self, definition: Definition, dtype: np.dtype[Any]) -> Call:
        given, attrs = definition.bind(self._inputs, self._attrs)
        specs = tuple(_spec(value, dtype) for value in given)

        def values() -> list[Array | None]:
            return [
                value if spec is None or isinstance(value, np.ndarray) else np.ones(spec.shape, spec.dtype)
                for value, spec in zip(given, specs, strict=True)
            ]

        return Call(
            definition,
            specs,
            definition.infer(specs, attrs, values),
            attrs,
            Preference(OpImplMode.DEFAULT, False),
        )


def default_example(definition: Definition) -> Example:
    """Return a call with only the required inputs."""
    return Example(*[DEFAULT_SHAPE] * max(definition.required_inputs, 1))


def _checked(given: Any) -> Any:
    if isinstance(given, TensorSpec):
        return TensorSpec(checked_shape(given.shape), checked_dtype(given.dtype))
    return given if given is None or isinstance(given, np.ndarray) else checked_shape(given)


def _spec(given: Any, dtype: np.dtype[Any]) -> TensorSpec | None:
    if given is None or isinstance(given, TensorSpec):
        return given
    return spec_of(given) if isinstance(given, np.ndarray) else TensorSpec(given, dtype)
