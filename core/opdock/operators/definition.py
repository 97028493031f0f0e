"""What an operator is, whichever backend runs it: signature, shape rule and formula."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any, TypeVar

import numpy as np

from opdock.kernels import HostKernel, ShapeKind
from opdock.kernels.language import bytecode
from opdock.operators.attributes import AttributeRules
from opdock.operators.dependencies import FollowedFunction, is_built_in
from opdock.operators.op_types import OP_TYPES
from opdock.plugin import ArgumentError, Implementation, OpImplMode, Status, TensorSpec
from opdock.plugin.errors import is_interrupt
from opdock.runtime.memory.transfers import Array as Array
from opdock.runtime.tensors.specs import checked_dtype, checked_shape

ShapeRule = Callable[..., TensorSpec | Sequence[TensorSpec] | None]
T = TypeVar("T")
_CALL_OPTIONS = ("out", "stream", "impl_mode", "deterministic", "workspace", "config")


class Definition:
    """An operator's meaning. Its formula takes the inputs by position, and the attributes by keyword."""

    def __init__(
        self,
        op_type: str,
        formula: Callable[..., Any],
        shape_rule: ShapeRule,
        in_place: bool,
        shape_kind: ShapeKind,
        updates: Sequence[str] = (),
    ) -> None:
        self.op_type = op_type
        self.type_id = OP_TYPES.add(op_type)
        self.in_place = in_place
        self.shape_kind = shape_kind
        self.host_kernel: HostKernel | None = None
        self.implementations: list[Implementation] = []
        self.formulas = {OpImplMode.DEFAULT: formula}
        self.revision = object()
        """Replaced whenever it is served differently. It also stands for the operator in the cache's keys."""
        self.user_shape_rule = None if is_built_in(formula) else FollowedFunction(shape_rule)
        """The shape rule, unless the operator is built in and so never changes."""
        self._shape_rule = self.user_shape_rule or shape_rule
        self._followed_tilings: dict[int, FollowedFunction] = {}
        parameters = inspect.signature(formula, eval_str=True).parameters.values()
        self._attributes = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        self._attribute_rules = AttributeRules(op_type, self._attributes, is_built_in=is_built_in(formula))
        self._inputs = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._is_variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        self.input_names = [p.name for p in self._inputs]
        self.attribute_names = [p.name for p in self._attributes]
        self.required_inputs = sum(p.default is not None for p in self._inputs)
        if clashes := [p.name for p in parameters if p.name in _CALL_OPTIONS]:
            raise ArgumentError(
                f"{op_type} has a parameter named {clashes[0]}, as every call does; rename it"
            )
        self.updates = self._positions_of_updates(updates)
        """The positions of the inputs that a call changes in place, in rising order."""

    def updated(self, inputs: Sequence[T | None]) -> dict[int, T]:
        """Return those of a call's inputs that it changes, by position. An optional one may be absent."""
        given = {position: inputs[position] for position in self.updates if position < len(inputs)}
        return {position: value for position, value in given.items() if value is not None}

    def bind(
        self, inputs: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return every input by position, with None for an absent one, and every attribute, validated."""
        attrs = dict(keywords)
        named = [attrs.pop(name, None) for name in self.input_names[len(inputs) :]]
        bound = (*inputs, *named)
        optional = [p.default is None for p in self._inputs] + [False] * (len(bound) - len(self._inputs))
        is_complete = all(
            value is not None or may_lack for value, may_lack in zip(bound, optional, strict=True)
        )
        if not is_complete or not bound or (len(bound) > len(self._inputs) and not self._is_variadic):
            takes = "one or more tensors" if self._is_variadic else ", ".join(self.input_names)
            raise ArgumentError(
                f"{self.op_type} got {sum(value is not None for value in bound)} input(s); it takes {takes}. "
                "Attributes go by keyword",
                code=Status.INVALID_OPERATOR_CALL,
            )
        return bound, self._attribute_rules.validated(attrs) if attrs or self._attributes else attrs

    def by_position(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        """Return the inputs with those that were given by name, which are taken out of `keywords`."""
        for name in self.input_names[len(inputs) :]:
            if name in keywords:
                return (*inputs, *(keywords.pop(name, None) for name in self.input_names[len(inputs) :]))
        return inputs

    def followed(self, tiling: Callable[..., Any]) -> FollowedFunction:
        """Return the one object that follows a tiling function which a user or package gave this operator."""
        # By id, since a callable object need not be hashable. The value keeps the id from being reused.
        return self._followed_tilings.setdefault(id(tiling), FollowedFunction(tiling))

    @property
    def knows_shapes_beforehand(self) -> bool:
        return self.shape_kind <= ShapeKind.INPUT_VALUES

    def has_formula_of(self, other: "Definition") -> bool:
        """Return whether two definitions have the same code and updates, wherever each lies."""
        return self.formula_code() == other.formula_code() and self.updates == other.updates

    def formula_code(self, mode: OpImplMode | None = None) -> object:
        """Return the parts of a formula's code that decide what it computes. None is the default mode."""
        return _meaning(getattr(inspect.unwrap(self.formulas[mode or OpImplMode.DEFAULT]), "__code__", None))

    def formula_mode(self, modes: OpImplMode) -> OpImplMode | None:
        """Return the highest of these modes that has a formula of its own."""
        return max(
            (mode for mode in self.formulas if mode & modes and mode != OpImplMode.DEFAULT), default=None
        )

    def infer(
        self,
        inputs: Sequence[TensorSpec | None],
        attrs: Mapping[str, Any],
        read: Callable[[], Sequence[Array | None]],
        check_shape: Callable[[tuple[int, ...]], tuple[int, ...]] = checked_shape,
    ) -> tuple[TensorSpec, ...]:
        """Return the outputs' specs. `read` gives the inputs' values, if the shape rule takes those."""
        given = read() if self.shape_kind == ShapeKind.INPUT_VALUES else inputs
        try:
            result = self._shape_rule(*given, **attrs)
            outputs = [result] if isinstance(result, TensorSpec) else list(result or ())
            if not (outputs or self.updates) or not all(isinstance(output, TensorSpec) for output in outputs):
                raise ValueError(
                    f"its shape rule gave {result!r}; return an od.TensorSpec, or a list of them"
                )
            return tuple(TensorSpec(check_shape(o.shape), checked_dtype(o.dtype), o.format) for o in outputs)
        except Exception as error:
            if is_interrupt(error):
                raise
            if isinstance(error, ValueError):
                raise ArgumentError(
                    f"{self.describe(inputs)}: {error}", code=Status.INVALID_OPERATOR_CALL
                ) from error
            raise ArgumentError(
                f"the shape rule of {self.op_type} raised {type(error).__name__}: {error}; "
                "it must take the formula's parameters, and refuse a call with ValueError",
                code=Status.SHAPE_RULE_ERROR,
            ) from error

    def compute(
        self,
        inputs: Sequence[Array | None],
        attrs: Mapping[str, Any],
        outputs: Sequence[TensorSpec],
        mode: OpImplMode = OpImplMode.DEFAULT,
    ) -> list[Array]:
        """Run the formula, and hold it to the shape rule. It changes the arrays of the updated inputs."""
        with np.errstate(all="ignore"):
            try:
                result = self.formulas[self.formula_mode(mode) or OpImplMode.DEFAULT](*inputs, **attrs)
            except ValueError as error:
                if type(error) is not ValueError or "read-only" not in str(error):
                    raise
                raise ValueError(
                    f"{error}; the formula of {self.op_type} may change only the inputs that it names in "
                    "od.operator(..., updates=[...])"
                ) from error
            if not outputs:
                if result is None or (isinstance(result, tuple) and not result):
                    return []
                raise ArgumentError(
                    f"the formula of {self.op_type} returned a value, but its shape rule gave no output; "
                    "change the updated inputs in place, as in cache[slots] = rows, and return nothing"
                )
            arrays = [np.asarray(item) for item in (result if isinstance(result, tuple) else [result])]
            fits = [array.shape for array in arrays] == [output.shape for output in outputs]
            if len(arrays) != len(outputs) or (self.knows_shapes_beforehand and not fits):
                raise ArgumentError(
                    f"the formula of {self.op_type} gave {_listed(spec_of(array) for array in arrays)}, "
                    "but its "
                    f"shape rule gave {_listed(outputs)}; "
                    "make them agree, or plan again if the shapes follow from values"
                )
            return [
                array.astype(output.dtype, casting="same_kind", copy=False)
                for array, output in zip(arrays, outputs, strict=True)
            ]

    def describe(self, inputs: Iterable[TensorSpec | None]) -> str:
        return f"{self.op_type}({_listed(spec for spec in inputs if spec)})"

    def _positions_of_updates(self, names: Sequence[str]) -> tuple[int, ...]:
        if not isinstance(names, list | tuple) or not all(name in self.input_names for name in names):
            raise ArgumentError(
                f"updates of {self.op_type} is {names!r}; give a list of names of its formula's inputs, "
                f"which are: {', '.join(self.input_names) or 'none'}"
            )
        if names and not self.knows_shapes_beforehand:
            raise ArgumentError(
                f"{self.op_type} has updates and the shape kind {self.shape_kind.name}, but an operator that "
                "updates an input must know its shapes beforehand; split it into two operators"
            )
        return tuple(position for position, name in enumerate(self.input_names) if name in names)


def spec_of(array: Array) -> TensorSpec:
    return TensorSpec(array.shape, array.dtype)


def _meaning(code: object) -> object:
    if isinstance(code, CodeType):
        return _meaning(bytecode.meaning(code))
    return tuple(map(_meaning, code)) if isinstance(code, tuple) else code


def _listed(specs: Iterable[TensorSpec]) -> str:
    return ", ".join(map(str, specs))
