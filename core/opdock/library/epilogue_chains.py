"""Compose the activation of a product from a chain, with the functions that the plain kernels use."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from opdock.library.access import Access
from opdock.library.elementwise.chains import COLUMNS, PRODUCT, SCALAR, Step, steps_of
from opdock.library.elementwise.fusion import call_text, computation_of
from opdock.library.epilogues import Activation, ProductImplementation
from opdock.plugin import Implementation

SHORT_OP_TYPES = {
    "Abs",
    "Add",
    "Clip",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Max",
    "Min",
    "Mul",
    "Relu",
    "Sub",
}
"""Each of these takes only a few instructions."""
MOST_SHORT_STEPS = 3


def can_take(implementations: Sequence[Implementation], steps: Sequence[Step]) -> bool:
    """Return whether each implementation of a product can do some steps on float32 in its epilogue."""
    return all(isinstance(each, ProductImplementation) for each in implementations) and all(
        computation_of(step, "float32", None).is_on_vectors for step in steps
    )


@lru_cache(maxsize=256)
def with_chain(plain: Implementation, chain: str, access: Access) -> Implementation:
    """Return the implementation of a product whose results then go through a chain."""
    assert isinstance(plain, ProductImplementation)
    return replace(plain, kernels={**plain.kernels, **plain.kernels_with(_activation(chain, access))})


@lru_cache(maxsize=256)
def _activation(chain: str, access: Access) -> Activation:
    computations = [computation_of(step, "float32", None) for step in steps_of(chain)]
    steps = [each.step for each in computations]
    operands = {name for step in steps for name in step.operands} - {PRODUCT, *(step.name for step in steps)}
    names: dict[str, Any] = {"load": access.load}
    for step, compute, _ in computations:
        names[f"{step.name}_of"] = compute
        names |= {f"{step.name}_attribute{number}": value for number, value in enumerate(step.attributes)}
    exec(compile("\n".join(_lines(steps, sorted(operands))), "<a product's chain>", "exec"), names)
    is_short = len(steps) <= MOST_SHORT_STEPS and all(step.op_type in SHORT_OP_TYPES for step in steps)
    return Activation(names["apply"], lambda _: is_short, names["apply"], len(operands))


def _lines(steps: Sequence[Step], operands: Sequence[str]) -> Iterator[str]:
    yield f"def apply(block, {PRODUCT}, operands, column, at, count):"
    for name in operands:
        buffer = f"operands[{int(name[1:]) - 1}]"
        if name.startswith(SCALAR):
            yield f"    {name} = block.splat({buffer}[0])"
        else:
            yield f"    {name} = load({buffer}, {'column' if name.startswith(COLUMNS) else 'at'}, count)"
    for step in steps:
        yield f"    {step.name} = {call_text(step, {name: name for name in step.operands})}"
    yield f"    return {steps[-1].name}"
