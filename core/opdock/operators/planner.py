"""Turn a call's shapes into a recipe: check, select, tile, and remember the result."""

import enum
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opdock.kernels import ShapeKind
from opdock.operators import recipes
from opdock.operators.definition import Definition
from opdock.operators.recipes import Recipe
from opdock.operators.selection import Registry
from opdock.plugin import ND, Format, OpImplMode, UnsupportedError
from opdock.plugin.errors import FallbackWarning
from opdock.runtime.device import Device
from opdock.runtime.host_launch import snapshot
from opdock.runtime.sites import call_site
from opdock.runtime.tensor import Tensor

PLAN_CACHE_SIZE = 10_000
NO_KERNEL = 561003


class Planner:
    """One device's registry and plan cache. It holds no tensor, and not the device."""

    def __init__(self, device: Device) -> None:
        self.registry = Registry(device._context)
        self._lock = threading.Lock()
        self._recipes: OrderedDict[object, Recipe] = OrderedDict()
        self._warned: set[str] = set()

    def recipe(
        self,
        device: Device,
        definition: Definition,
        tensors: Sequence[Tensor | None],
        attrs: Mapping[str, Any],
        mode: OpImplMode,
    ) -> Recipe:
        inputs = tuple(None if tensor is None else tensor._spec for tensor in tensors)
        try:
            key = (
                definition,
                len(definition.implementations),
                definition.host_kernel,
                inputs,
                _exact_key(attrs),
                mode,
            )
        except _NoExactKeyError:
            key = None
        if key is None or definition.shape_kind == ShapeKind.INPUT_VALUES:
            return self._make(device, definition, tensors, attrs, mode)
        with self._lock:
            if recipe := self._recipes.get(key):
                self._recipes.move_to_end(key)
        if recipe is None or not recipe.is_current():
            recipe = self._make(device, definition, tensors, attrs, mode)
            with self._lock:
                self._recipes[key] = recipe
                if len(self._recipes) > PLAN_CACHE_SIZE:
                    self._recipes.popitem(last=False)
        return recipe

    def _make(
        self,
        device: Device,
        definition: Definition,
        tensors: Sequence[Tensor | None],
        attrs: Mapping[str, Any],
        mode: OpImplMode,
    ) -> Recipe:
        attrs = snapshot(definition.op_type, attrs)
        inputs = tuple(None if tensor is None else tensor._spec for tensor in tensors)
        outputs = definition.infer(inputs, attrs, lambda: [None if t is None else t.numpy() for t in tensors])
        outline = Recipe(definition, inputs, outputs)
        if definition.knows_shapes_beforehand and not any(output.size for output in outputs):
            return outline
        implementation = self.registry.select(definition, inputs, attrs, mode)
        if implementation and (implementation in definition.implementations or not definition.host_kernel):
            return recipes.tiled(device._context, outline, attrs, implementation)
        lack = f"backend {device.backend!r} has no kernel for {definition.describe(outline.inputs)}"
        if any(spec and spec.format is not ND for spec in (*outline.inputs, *outline.outputs)):
            raise UnsupportedError(
                f"{lack}; a packed tensor serves only the call that it was packed for", code=NO_KERNEL
            )
        if definition.host_kernel or definition.shape_kind != ShapeKind.INPUT_SHAPES:
            return recipes.on_host(outline, attrs)
        if self.registry.has_formulas:
            return recipes.formula_as_kernel(device._context, outline, attrs)
        if device._fallback == "error":
            raise UnsupportedError(
                f"{lack}, and fallback is 'error'; "
                "use another dtype, or allow its NumPy formula with fallback='allow'",
                code=NO_KERNEL,
            )
        if device._fallback == "warn" and definition.op_type not in self._warned:
            self._warned.add(definition.op_type)
            warnings.warn_explicit(
                f"{lack}, so its NumPy formula runs on the host", FallbackWarning, *call_site()
            )
        return recipes.on_host(outline, attrs, is_fallback=True)


class _NoExactKeyError(Exception):
    """An attribute is of a type whose equality we cannot judge, so its call is not cached."""


def _exact_key(value: Any) -> tuple[object, ...]:
    """Equal only for identical attributes, where == would confuse 0.0 with -0.0, and 1 with True."""
    if isinstance(value, list | tuple):
        return type(value), *map(_exact_key, value)
    if isinstance(value, dict):
        return dict, *map(_exact_key, value.items())
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return type(value), value.dtype.str, value.shape, value.tobytes()
    if value is None or isinstance(value, int | float | str | bytes | type | np.dtype | enum.Enum | Format):
        return repr(value), value
    raise _NoExactKeyError


_planners: weakref.WeakKeyDictionary[Device, Planner] = weakref.WeakKeyDictionary()


def planner_of(device: Device) -> Planner:
    device._context.check_open()
    with device._context.lock:
        if device not in _planners:
            _planners[device] = Planner(device)
        return _planners[device]
