"""Turn a call's shapes into a recipe: check, select, tile, and remember the result."""

import enum
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdock.kernels import ShapeKind
from opdock.operators import recipes
from opdock.operators.calls import Call, Preference, Verdict, in_short
from opdock.operators.definition import Definition
from opdock.operators.recipes import Recipe
from opdock.operators.registry import Registry, uses_host_kernel
from opdock.plugin import ND, Format, Status, TensorSpec, UnsupportedError
from opdock.runtime.device import Device
from opdock.runtime.execution.host_launches import snapshot
from opdock.runtime.loading.handles import KernelHandle
from opdock.runtime.loading.loader import Loader
from opdock.runtime.support.call_sites import warn_of_fallback
from opdock.runtime.tensors.tensor import Tensor

PLAN_CACHE_SIZE = 10_000
_EXACTLY_COMPARED = frozenset({type(None), bool, int, str, bytes})


class Planner:
    """Makes recipes, and caches them. A model's planner has one handle; otherwise each recipe has its own."""

    def __init__(self, device: Device, loader: Loader | None = None) -> None:
        self.device = device
        self.registry = registry_of(device)
        self._loader = loader
        self._recipes: OrderedDict[object, Recipe] = OrderedDict() if loader else device._context.plans
        self._with_user_code: dict[object, Recipe] = {}
        """For each combination of the user's functions, the first recipe that this planner made with it."""

    def recipe(
        self,
        definition: Definition,
        tensors: Sequence[Tensor | None],
        attrs: Mapping[str, Any],
        preference: Preference,
    ) -> Recipe:
        inputs = tuple(None if tensor is None else tensor._spec for tensor in tensors)
        key = _cache_key(definition, inputs, attrs, preference)
        lock = self.device._context.lock
        with lock:
            if recipe := self._recipes.get(key):
                self._recipes.move_to_end(key)
        if recipe is None or not recipe.is_current():
            shape_rule = recipes.versions_of(definition.user_shape_rule)
            recipe = self._make(call_on(definition, tensors, attrs, preference))
            if shape_rule:
                recipe = replace(recipe, user_functions=(*shape_rule, *recipe.user_functions))
            with lock:
                if recipe.user_functions:
                    functions = [function for function, _ in recipe.user_functions]
                    kernels = [id(kernel) for kernel, _ in recipe.user_kernels]
                    self._with_user_code.setdefault((*functions, *kernels), recipe)
                if key is not None:
                    self._recipes[key] = recipe
                if len(self._recipes) > PLAN_CACHE_SIZE:
                    self._recipes.popitem(last=False)
        return recipe

    def is_current(self) -> bool:
        """Return whether every kernel, shape rule and tiling of the user's that it has used is unchanged.

        A model keeps plans, which do not check that. So it asks before each run, and starts afresh if not.
        """
        return all(map(Recipe.is_current, self._with_user_code.values()))

    def forget(self) -> None:
        """Drop every cached recipe, so that `is_current` speaks only of those that are made from now on."""
        with self.device._context.lock:
            self._recipes.clear()
            self._with_user_code.clear()

    def explain(self, call: Call) -> tuple[list[Verdict], str | None]:
        """The verdicts on all that could serve the call, and what happens if none does."""
        if _has_no_work(call) and call.definition.shape_kind == ShapeKind.INPUT_SHAPES:
            return [], "nothing runs, since every output is empty"
        verdicts = self.registry.verdicts(call)
        if any(verdict.is_chosen for verdict in verdicts):
            return verdicts, None
        if _is_packed(call):
            return verdicts, "no kernel fits: a packed tensor serves only the call that it was packed for"
        if call.definition.shape_kind != ShapeKind.INPUT_SHAPES:
            return verdicts, "its NumPy formula runs on the host, since its shapes depend on the data"
        if self.registry.has_formulas:
            return verdicts, f"{self.device.backend} runs its NumPy formula as a kernel"
        return (
            verdicts,
            "no kernel fits: the call falls back to its NumPy formula, unless fallback is 'error'",
        )

    def _make(self, call: Call) -> Recipe:
        device, definition = self.device, call.definition
        if _has_no_work(call):
            return Recipe(call)
        if choice := self.registry.select(call):
            return recipes.tiled(call, choice, self._loader or Loader(KernelHandle(device)))
        if _is_packed(call):
            raise UnsupportedError(
                f"{self._lack(call)}; a packed tensor serves only the call that it was packed for",
                code=Status.NO_KERNEL,
            )
        if uses_host_kernel(call):
            return recipes.on_host(call, definition.host_kernel)
        if definition.shape_kind != ShapeKind.INPUT_SHAPES:
            return recipes.on_host(call)
        if self.registry.has_formulas:
            return recipes.formula_as_kernel(device._context, call)
        self.permit_fallback(definition.op_type, lambda: self._lack(call), "its NumPy formula")
        return recipes.on_host(call, is_fallback=True)

    def permit_fallback(self, op_type: str, lack: Callable[[], str], means: str) -> None:
        """Refuse it, warn of it once, or let it pass, as the device says."""
        if self.device._fallback == "error":
            raise UnsupportedError(
                f"{lack()}, and fallback is 'error'; change the call, or allow {means} with fallback='allow'",
                code=Status.NO_KERNEL,
            )
        if self.device._fallback == "warn" and op_type not in self.registry.warned_of:
            self.registry.warned_of.add(op_type)
            warn_of_fallback(f"{lack()}, so {means} runs on the host")

    def _lack(self, call: Call) -> str:
        reasons = in_short(self.registry.verdicts(call))
        return f"backend {self.device.backend!r} has no kernel for {call} ({reasons})"


def call_on(
    definition: Definition, tensors: Sequence[Tensor | None], attrs: Mapping[str, Any], preference: Preference
) -> Call:
    attrs = snapshot(definition.op_type, attrs)
    inputs = tuple(None if tensor is None else tensor._spec for tensor in tensors)
    outputs = definition.infer(inputs, attrs, lambda: [None if t is None else t.numpy() for t in tensors])
    return Call(definition, inputs, outputs, attrs, preference)


def _has_no_work(call: Call) -> bool:
    return call.definition.knows_shapes_beforehand and not any(output.size for output in call.outputs)


def _is_packed(call: Call) -> bool:
    return any(spec and spec.format is not ND for spec in (*call.inputs, *call.outputs))


def _cache_key(
    definition: Definition,
    inputs: tuple[TensorSpec | None, ...],
    attrs: Mapping[str, Any],
    preference: Preference,
) -> tuple[object, ...] | None:
    if definition.shape_kind == ShapeKind.INPUT_VALUES:
        return None
    try:
        return definition, definition.revision, inputs, exact_key(attrs), preference
    except NoExactKeyError:
        return None


class NoExactKeyError(Exception):
    """An attribute is of a type whose equality we cannot judge, so its call is not cached."""


def exact_key(value: Any) -> tuple[object, ...]:
    """Return a key that is equal only for identical attributes, and whose `repr` loses nothing either.

    `==` would take 0.0 for -0.0 and 1 for True, and would never find a NaN again. The key holds nothing
    that the caller could edit.

    Raises:
        NoExactKeyError: If the value may have state that the key would miss, as a masked array has.
    """
    kind = type(value)
    if kind in _EXACTLY_COMPARED:
        return kind, value
    if kind is float:
        return kind, struct.pack("d", value)
    if kind is dict:
        return kind, *map(exact_key, value.items())
    if kind is list or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
        return kind, *map(exact_key, value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, value.tobytes()  # not dtype.str, which many ml_dtypes share
    if isinstance(value, type | np.dtype | enum.Enum | Format):
        return kind, value
    raise NoExactKeyError


def registry_of(device: Device) -> Registry:
    """Return the device's implementations, which its backend registers at the first call of this."""
    context = device._context
    context.check_open()
    with context.lock:
        registry: Registry = context.registry or Registry(device)
        context.registry = registry
        return registry
