"""A call that is made again on the very same tensors needs no new plan."""

from collections.abc import Mapping, Sequence
from typing import Any

from opdock.kernels import ShapeKind
from opdock.operators.dispatch import NoExactKeyError, exact_key
from opdock.operators.plan import Plan
from opdock.runtime.support.weak import entry_lives_with
from opdock.runtime.tensors.tensor import Tensor

MAX_REPEATS = 1024


def options_key(options: Mapping[str, Any]) -> object:
    """None if they cannot be compared."""
    try:
        # A set remembers its hash, so dropping the key runs no `__hash__` that could be interrupted.
        return frozenset([exact_key(options)])
    except NoExactKeyError:
        return None


def remember(key: tuple[object, ...], plan: Plan, tensors: Sequence[Tensor | None]) -> None:
    """The key holds the tensors' ids, so it goes as soon as any of them does. It may lack its options."""
    recipe, repeats = plan._recipe, plan._device._context.repeats
    is_fixed = recipe.call.definition.shape_kind == ShapeKind.INPUT_SHAPES
    has_options = None not in key
    if plan._work and plan._work.lone_batch and is_fixed and has_options:
        if len(repeats) >= MAX_REPEATS:
            repeats.clear()
        watchers = [entry_lives_with(x, repeats, key) for x in tensors if x is not None]
        repeats[key] = plan._work, recipe.is_current if recipe.user_functions else None, watchers
