"""Choose the implementation that serves a call."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opdock.operators.definition import Definition
from opdock.operators.op_types import OP_TYPES
from opdock.plugin import ND, ArgumentError, Format, Implementation, OpImplMode, TensorSpec
from opdock.runtime.context import Context


class Registry:
    """The implementations that one device has."""

    def __init__(self, context: Context) -> None:
        self.has_formulas = False
        self._kernel_forms = context.kernel_forms
        self._implementations: dict[int, list[Implementation]] = {}
        context.backend.call("opdock_register_ops", device=context.handle, registry=self)

    def add(self, implementation: Implementation) -> None:
        self._implementations.setdefault(OP_TYPES.add(implementation.op_type), []).append(implementation)

    def add_formulas(self) -> None:
        self.has_formulas = True

    def select(
        self,
        definition: Definition,
        inputs: Sequence[TensorSpec | None],
        attrs: Mapping[str, Any],
        mode: OpImplMode,
    ) -> Implementation | None:
        given = {
            name: spec.format for name, spec in zip(definition.input_names, inputs, strict=False) if spec
        }
        private = {name: format for name, format in given.items() if format is not ND}
        first = next(spec for spec in inputs if spec)
        fitting = [i for i in self._candidates(definition, first.dtype, attrs) if dict(i.formats) == private]
        for wanted in (mode, OpImplMode.HIGH_PRECISION, OpImplMode.HIGH_PERFORMANCE):
            if chosen := next((i for i in fitting if wanted in i.impl_mode), None):
                return chosen
        return None

    def preferred_format(
        self, definition: Definition, name: str, dtype: np.dtype[Any], attrs: Mapping[str, Any]
    ) -> Format:
        """The format that is worth converting an input to, if it never changes."""
        candidates = self._candidates(definition, dtype, attrs)
        if definition.host_kernel or (candidates and candidates[0] in definition.implementations):
            return ND  # packing would steer the call away from the user's own kernels
        return next((i.formats[name] for i in candidates if list(i.formats) == [name]), ND)

    def _candidates(
        self, definition: Definition, dtype: np.dtype[Any], attrs: Mapping[str, Any]
    ) -> list[Implementation]:
        """The user's implementations, newest first, then the backend's."""
        if not definition.knows_shapes_beforehand:
            return []
        users = [
            implementation
            for implementation in reversed(definition.implementations)
            if all(kernel.code().form in self._kernel_forms for kernel in implementation.kernels.values())
        ]
        return [
            implementation
            for implementation in (*users, *self._implementations.get(definition.type_id, ()))
            if implementation.dtypes is None or any(dtype == served for served in implementation.dtypes)
            if all(attrs.get(name) == value for name, value in implementation.attrs.items())
        ]


def checked_mode(mode: OpImplMode | str) -> OpImplMode:
    """One mode, given as itself or by its name."""
    found = OpImplMode.__members__.get(mode.upper()) if isinstance(mode, str) else mode
    if not isinstance(found, OpImplMode) or found.name not in OpImplMode.__members__:
        names = ", ".join(name.lower() for name in OpImplMode.__members__)
        raise ArgumentError(f"impl_mode is {mode!r}; choose one of: {names}", code=561106)
    return found
