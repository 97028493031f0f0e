"""Check a node's attributes and infer its outputs, where sizes may be symbolic."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opdock.graph.ir.evaluation import evaluate, with_sizes
from opdock.graph.ir.nodes import Value
from opdock.graph.sizes.dims import SMALLEST_SYMBOL, Dim, derived, hint_of, is_symbolic, simplest
from opdock.kernels import ShapeKind
from opdock.operators.definition import Definition
from opdock.plugin import TensorSpec
from opdock.runtime.tensors.specs import checked_shape

SIZE_ATTRIBUTES = frozenset({"shape", "starts", "stops", "before", "after", "pads", "offset", "k"})
"""These attributes of built-in operators may be symbolic. Any other, such as an axis, is fixed by a guard."""


def bind(
    definition: Definition, inputs: Sequence[Value | None], given: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return every input by position and every attribute, checked as in an eager call."""
    plain, symbolic = dict(given), {}
    for name, attribute in given.items():
        if type(attribute) is Dim or (type(attribute) in (list, tuple) and is_symbolic(attribute)):
            sizes = simplest(attribute) if type(attribute) is Dim else tuple(map(simplest, attribute))
            if name in SIZE_ATTRIBUTES and not definition.user_shape_rule:
                symbolic[name] = sizes
            plain[name] = with_sizes(sizes, _hint_of_fixed_sign if name in symbolic else int)
    bound, attrs = definition.bind(inputs, plain)
    return bound, attrs | symbolic


def _hint_of_fixed_sign(size: int) -> int:
    """Return a size's hint, with a guard on its sign, which is all that an attribute's check looks at."""
    return hint_of(size) if size >= 0 else min(hint_of(size), -1)


def output_specs(
    definition: Definition, inputs: Sequence[Value | None], attrs: Mapping[str, Any]
) -> tuple[TensorSpec, ...]:
    """Return the specs of a call's outputs, with guards for all that the shape rule has assumed."""
    specs = [value.spec if value else None for value in inputs]
    if definition.shape_kind == ShapeKind.INPUT_VALUES:
        return definition.infer(specs, attrs, lambda: [evaluate([x])[0] if x else None for x in inputs])
    if definition.user_shape_rule and any(spec and is_symbolic(spec.shape) for spec in specs):
        return _by_plain_rule(definition, specs, attrs)
    return definition.infer(specs, attrs, list, checked_sizes)


def checked_sizes(shape: Sequence[int]) -> tuple[int, ...]:
    """Return a shape in its simplest form, or raise `ArgumentError` if no tensor can have it."""
    if not is_symbolic(shape):
        return checked_shape(shape)
    checked_shape(with_sizes(tuple(shape), _hint_of_fixed_sign))
    return tuple(map(simplest, shape))


def _by_plain_rule(
    definition: Definition, specs: Sequence[TensorSpec | None], attrs: Mapping[str, Any]
) -> tuple[TensorSpec, ...]:
    """Apply a user's shape rule, which is promised plain integers. Each new run calls it again."""
    outlines = [spec and (spec.ndim, spec.dtype) for spec in specs]

    @functools.lru_cache(maxsize=1)
    def outputs_for(*sizes: int) -> tuple[TensorSpec, ...]:
        remaining = iter(sizes)
        plain = [x and TensorSpec(tuple(next(remaining) for _ in range(x[0])), x[1]) for x in outlines]
        return definition.infer(plain, attrs, list)

    sizes = [size for spec in specs if spec for size in spec.shape]
    traced = outputs_for(*map(hint_of, sizes))

    def outline(outputs: Sequence[TensorSpec]) -> list[object]:
        return [(spec.dtype, [min(size, SMALLEST_SYMBOL) for size in spec.shape]) for spec in outputs]

    def extent(index: int, axis: int) -> Callable[..., int]:
        return lambda *sizes: outputs_for(*sizes)[index].shape[axis]

    # The comparison records a guard: the dtypes and ranks stay, and so does each size of 0 or 1.
    is_alike = derived(lambda *sizes: int(outline(outputs_for(*sizes)) == outline(traced)), *sizes) == 1
    assert is_alike
    return tuple(
        spec._replace(
            shape=tuple(
                size if size < SMALLEST_SYMBOL else derived(extent(index, axis), *sizes)
                for axis, size in enumerate(spec.shape)
            )
        )
        for index, spec in enumerate(traced)
    )
