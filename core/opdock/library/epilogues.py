"""Turn the sums of a product into its results: add the bias and the residual, activate and store.

The activation is either the one that the operator's attribute names, or a chain of elementwise operators
that a model has fused into the product. A product's kernels are written once for both. Their last parameter
is `activation`, which they only pass on.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from opdock.kernels import Block, In, Kernel, Out, lang
from opdock.library.access import Access
from opdock.library.dtypes import Function
from opdock.library.elementwise.unary import gelu
from opdock.library.launches import named
from opdock.plugin import Implementation, OpCall, Operand

ACTIVATIONS = "none", "relu", "gelu"
RELU, GELU = 1, 2
PLAIN_INPUTS = 4
"""A product has two factors, a bias and a residual. Any further inputs are the operands of its chain."""

Epilogue = tuple[In, In, Out, Any]
"""What becomes of a sum: the bias, the residual, the result's buffer, and the kernel's `activation`."""


class Activation(NamedTuple):
    """The kernel functions that apply an activation to a vector of results."""

    apply: Function
    """`apply(block, value, activation, column, at, count)` is for `count` results from element `at` on."""
    is_short: Function
    """`is_short(activation)` says whether it has few enough steps to be repeated for each register."""
    apply_short: Function
    """This is like `apply`, but has only the code that is needed where `is_short` holds."""
    operands: int | None = None
    """How many buffers a chain reads. The kernels then get a tuple of those for `activation`."""

    def kernel(self, name: str, function: Function) -> Kernel:
        """Return a function whose last parameter is `activation` as a kernel with this name."""
        return named(name, function if self.operands is None else _taking_operands(function, self.operands))


def _apply_short(block: Block, value: lang.Vector, activation: int, column: int, at: int, count: int) -> Any:
    floor = block.splat(0.0 if activation == RELU else -math.inf)
    return lang.where(floor > value, floor, value)  # this is one instruction, and keeps NaN


def _apply(block: Block, value: lang.Vector, activation: int, column: int, at: int, count: int) -> Any:
    return gelu(value) if activation == GELU else _apply_short(block, value, activation, column, at, count)


BY_ATTRIBUTE = Activation(_apply, lambda activation: activation != GELU, _apply_short)
"""The kernels get the position in `ACTIVATIONS` of what the operator's attribute names."""


def _taking_operands(function: Function, count: int) -> Any:
    """Return a function that has a parameter for each of a chain's buffers, and passes them as a tuple."""
    *leading, _ = inspect.signature(function).parameters.values()
    operands = [f"operand{number}" for number in range(count)]
    declared = [f"{each.name}: {each.name}_kind" for each in leading] + [f"{name}: In" for name in operands]
    # Python would build one long tuple as a list, which the kernel language lacks.
    passed = [*(each.name for each in leading), " + ".join(f"({name},)" for name in operands) or "()"]
    names = {"In": In, "product": function} | {f"{each.name}_kind": each.annotation for each in leading}
    text = f"def with_chain({', '.join(declared)}) -> None:\n    product({', '.join(passed)})"
    exec(compile(text, "<a product with a chain>", "exec"), names)
    return names["with_chain"]


def activation_arguments(call: OpCall) -> tuple[Operand | int, ...]:
    """Return the last arguments of a product's kernel, which become its `activation`."""
    if "chain" in call.attrs:
        return call.inputs[PLAIN_INPUTS:]
    return (ACTIVATIONS.index(call.attrs["activation"]),)


@dataclass(frozen=True, kw_only=True, eq=False)
class ProductImplementation(Implementation):
    """An implementation of MatMul or Conv2D into which a model may fuse an elementwise chain."""

    kernels_with: Callable[[Activation], Mapping[int, Kernel]]
    """It gives, for another activation, the kernels that then replace those of the same tiling keys."""


@cache
def epilogue_function(access: Access, activation: Activation = BY_ATTRIBUTE) -> Function:
    """Return a kernel function that adds the bias and the residual to sums, activates and stores them."""
    load, store, activate = access.load, access.store, activation.apply

    def finish(
        block: Block, value: lang.Vector, epilogue: Epilogue, column: int, at: int, count: int
    ) -> None:
        bias, residual, c, activation = epilogue
        if bias.size:
            value += load(bias, column, count)
        if residual.size:
            value += load(residual, at, count)
        store(block, c, at, activate(block, value, activation, column, at, count), count)

    return finish
