"""Rebuild a graph of values, letting a rule replace each one."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from opdock.onnx.values import Value, apply, computed_in_order, count_uses, name_after

Uses = Counter[Value]
Rewrite = Callable[[Value, Uses], Value | None]
"""Given a value whose inputs are already rewritten, returns an equal one, or None to keep it."""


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
