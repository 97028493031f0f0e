"""Rebuild a graph of values, letting a rule replace each one."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opdock.onnx.values import Value, apply, computed_in_order, count_uses, in_order, name_after
from opdock.operators.operator import Operator

Uses = Counter[Value]
Rewrite = Callable[[Value, Uses], Value | None]
"""Given a value whose inputs are already rewritten, returns an equal one, or None to keep it."""
IsOverridden = Callable[[Operator, np.dtype[Any]], bool]
"""Says whether a user, a package or the device's mode has its own way to compute an operator at a dtype."""


def with_overrides_protected(outputs: Sequence[Value], is_overridden: IsOverridden) -> list[Value]:
    """Return equal values in which every overridden operator will run, just as the model calls it.

    Such an operator is replaced by a copy, which has the same kernels but which no rule recognises, since
    rules compare operators by identity. Its result is no longer a constant, nor is anything made from that.
    """
    is_overridden = functools.cache(is_overridden)
    replaced: dict[Value, Value] = {}
    for old in in_order(outputs):
        if old.op is None:
            continue
        # An implementation is chosen by the dtype of the first input.
        op = copy.copy(old.op) if is_overridden(old.op, old.sources[0].spec.dtype) else old.op
        inputs = tuple(replaced.get(source, source) for source in old.inputs)
        if op is not old.op or inputs != old.inputs:
            replaced[old] = Value(old.spec, op, inputs, old.attrs, origin=old.origin)
    return [replaced.get(output, output) for output in outputs]


def rewritten(outputs: Sequence[Value], *rules: Rewrite) -> list[Value]:
    """The first rule that matches a value replaces it. Constants are left alone."""
    ordered = computed_in_order(outputs)
    old_uses = count_uses(ordered, outputs)
    uses = old_uses.copy()
    replaced: dict[Value, Value] = {}
    for old in ordered:
        new = Value(
            old.spec,
            old.op,
            tuple(replaced.get(source, source) for source in old.inputs),
            old.attrs,
            origin=old.origin,
        )
        replaced[old] = next(filter(None, (rule(new, uses) for rule in rules)), new)
        name_after(old.origin, [replaced[old]])
        uses[replaced[old]] += old_uses[old]
    return [replaced.get(output, output) for output in outputs]


def altered(value: Value, *inputs: Value | None, **attrs: Any) -> Value:
    """The same operator on other inputs, with some attributes changed."""
    assert value.op
    return apply(value.op, *inputs, **{**value.attrs, **attrs})


def either_way(value: Value) -> list[tuple[Value, Value]]:
    """The two inputs of a commutative operator, in both orders."""
    a, b = value.inputs
    return [(a, b), (b, a)]
