"""Register an operator with torch, so that it takes torch's tensors, eagerly and in a compiled graph."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._subclasses.fake_tensor import DynamicOutputShapeException

from opdock.graph.programs.sharing import shared_with_device
from opdock.kernels import ShapeKind
from opdock.kernels.binaries.values import plain_name
from opdock.operators.operator import Operator
from opdock.plugin import ArgumentError, OpImplMode, TensorSpec, UnsupportedError
from opdock.runtime.device import Device, require_device_or_none
from opdock.runtime.tensors.tensor import Tensor
from opdock.torch import devices
from opdock.torch.schemas import schema_of, stands_for_default
from opdock.torch.tensors import as_array, as_own_tensor, numpy_dtype, torch_dtype

NAMESPACE = "opdock"


class CustomOperator(CustomOpDef):
    """An operator as `torch.library.custom_op` makes one. Calling it returns a tensor, or a tuple of several.

    Only a call tells how many outputs an operator has, so the operator in `torch.ops.opdock` returns a list.
    That one changes no input: the new values of those that the operator updates end the list.
    """

    def __init__(self, operator: Operator, name: str, device: Device | None) -> None:
        self._operator = operator._on_copies or operator
        self._device = device
        formula = operator._definition.formulas[OpImplMode.DEFAULT]
        parameters = inspect.signature(formula, eval_str=True).parameters.values()
        self._defaults = {each.name: each.default for each in parameters}
        self._input_names = tuple(operator._definition.input_names)
        self._updated = operator._definition.updates
        super().__init__(NAMESPACE, name, schema_of(operator.op_type, parameters), self._run)
        self.register_kernel("cpu")(self._run)
        self.register_fake(self._fake_results)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = self._opoverload(*args, **kwargs)
        inputs: list[Any] = [*args, *[kwargs.get(name) for name in self._input_names[len(args) :]]]
        updated = [inputs[position] for position in self._updated if inputs[position] is not None]
        count = len(results) - len(updated)
        for target, new in zip(updated, results[count:], strict=True):
            target.copy_(new)
        return results[0] if count == 1 else tuple(results[:count]) if count else None

    def in_graph(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Operator, list[Any], dict[str, Any]]:
        """Return a node's operator, inputs and attributes, or raise `UnsupportedError` if it runs alone."""
        if self._operator._definition.shape_kind != ShapeKind.INPUT_SHAPES or self._device:
            raise UnsupportedError("it runs by itself, between the parts of the graph")
        return self._operator, *self._bound(args, kwargs)

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the inputs, with a list of them spread, and the attributes that are not left to default."""
        inputs = [each for arg in args for each in (arg if isinstance(arg, list | tuple) else [arg])]
        return inputs, {
            name: each for name, each in kwargs.items() if not stands_for_default(each, self._defaults[name])
        }

    def _run(self, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        device, (inputs, attrs) = self._device or devices.device(), self._bound(args, kwargs)
        results = self._operator(*(x if x is None else _on_device(device, x) for x in inputs), **attrs)
        return [
            as_own_tensor(each.numpy()) for each in (results if isinstance(results, tuple) else [results])
        ]

    def _fake_results(self, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        definition = self._operator._definition
        if definition.shape_kind not in (ShapeKind.INPUT_SHAPES, ShapeKind.BOUNDED):
            raise DynamicOutputShapeException(self._opoverload)  # torch then runs it between two graphs
        inputs, attrs = definition.bind(*self._bound(args, kwargs))
        specs = [x if x is None else TensorSpec(tuple(x.shape), numpy_dtype(x.dtype)) for x in inputs]
        try:
            outputs = definition.infer(specs, attrs, list, tuple)
        except ArgumentError:  # a rule may need plain integers, and asking for those ties the graph to them
            plain = [x and x._replace(shape=tuple(map(int, x.shape))) for x in specs]
            outputs = definition.infer(plain, attrs, list)
        if definition.shape_kind == ShapeKind.BOUNDED:
            new_size = torch.library.get_ctx().new_dynamic_size
            outputs = tuple(x._replace(shape=tuple(new_size() for _ in x.shape)) for x in outputs)
        first = next(x for x in inputs if x is not None)
        return [first.new_empty(x.shape, dtype=torch_dtype(x.dtype)) for x in outputs]


CUSTOM_OPERATORS: dict[Any, CustomOperator] = {}
"""Every registered operator, by the target that its nodes have in a graph."""
_registered: dict[tuple[Operator, Device | None], CustomOperator] = {}


def custom_op(operator: Operator, device: Device | None = None) -> CustomOperator:
    """Make an operator one of torch's, which takes tensors on the CPU by position and attributes by keyword.

    It has no gradient: a backward pass through it raises an error, until `register_autograd` gives it one.

    Args:
        operator: What `od.operator` has made, or a built-in operator.
        device: Where it runs. The default is `opdock.torch.device()`. In a graph it runs where that does.

    Returns:
        A callable that `torch.compile`, `torch.export` and `torch.library.opcheck` take.

    Raises:
        ArgumentError: If an argument is wrong, or an attribute has a type that torch's schemas lack.
    """
    if not isinstance(operator, Operator):
        raise ArgumentError(f"operator is {operator!r}; give what od.operator has made")
    require_device_or_none(device)
    if (operator, device) not in _registered:
        stem, taken = plain_name(operator.op_type), {each._name for each in _registered.values()}
        stem = stem if stem.isidentifier() else f"op_{stem}"
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        custom = CustomOperator(operator, next(name for name in names if name not in taken), device)
        _registered[operator, device] = CUSTOM_OPERATORS[custom._opoverload] = custom
    return _registered[operator, device]


def _on_device(device: Device, tensor: torch.Tensor) -> Tensor:
    numpy_dtype(tensor.dtype)  # it refuses a dtype that no tensor of ours holds
    array = as_array(tensor)
    shared = shared_with_device(device, array) if array.size else None
    return device.tensor(array) if shared is None else shared
