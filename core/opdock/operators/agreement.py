"""Hold the results of an operator's kernels to those of its formula."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock.operators.definition import Array, Definition, spec_of
from opdock.operators.plan import Plan
from opdock.plugin import CheckError, kind_of

TOLERANCES = {"bfloat16": 8e-2, "float16": 1e-2, "float32": 1e-4, "float64": 1e-9}
"""The default rtol and atol, by dtype."""
POISONS = 0xFF, 0x00
"""The first is NaN in every float dtype. It is also a likely integer or bool, so those need a second run."""


def results_of(plan: Plan, poison: int = POISONS[0]) -> list[Array]:
    """Run a plan once, and return what `Operator.formula` gives: the outputs, then the updated inputs.

    The outputs and the workspace start filled with `poison`, or recycled memory might hold the right answer.
    """
    device = plan._device
    workspace = device.empty(plan.workspace_size, np.uint8)
    for tensor in (*(plan._outputs if plan._owns_outputs else ()), workspace):
        device.memset(tensor, poison)
    stream = device.stream()  # a failure of another thread's work is no verdict on this plan
    outputs = plan.run(workspace=workspace, stream=stream)
    stream.synchronize()
    updated = plan._prepared.call.definition.updated(plan._inputs).values()
    return [tensor.numpy() for tensor in (*as_tuple(outputs), *updated)]


def poisons_for(references: Sequence[Array]) -> Sequence[int]:
    """Return the poisons of the runs that together show any element of these results that is not written."""
    return POISONS[:1] if all(kind_of(each.dtype) == "f" for each in references) else POISONS


def as_tuple(result: Any) -> tuple[Any, ...]:
    """Return what a call or a formula gave as a tuple, however many values that is."""
    return result if isinstance(result, tuple) else () if result is None else (result,)


def result_names(definition: Definition, inputs: Sequence[object], count: int) -> list[str]:
    """Return what messages call each of the `count` results of a call with these inputs."""
    updated = [f"the updated input {definition.input_names[at]}" for at in definition.updated(inputs)]
    return [*(f"output {number}" for number in range(count - len(updated))), *updated]


def require_agreement(
    names: Sequence[str],
    results: Sequence[Array],
    references: Sequence[Array],
    rtol: float | None,
    atol: float | None,
) -> None:
    """Raise `CheckError` for the first result that is not the formula's. None is the default tolerance."""
    for name, got, wanted in zip(names, results, references, strict=True):
        if spec_of(got) != spec_of(wanted):
            raise CheckError(f"{name} is {spec_of(got)}, but the formula gives {spec_of(wanted)}")
        agrees = _is_close(got, wanted, rtol, atol) if kind_of(got.dtype) == "f" else got == wanted
        if len(wrong := np.argwhere(~np.asarray(agrees))):
            first = tuple(wrong[0].tolist())
            raise CheckError(
                f"{name} differs from the formula in {len(wrong)} of {got.size} elements; "
                f"at {list(first)} it is {got[first]}, not {wanted[first]}"
            )


def _is_close(got: Array, wanted: Array, rtol: float | None, atol: float | None) -> Array:
    default = TOLERANCES[got.dtype.name]
    if atol is None:
        atol = default
        if got.itemsize == 2:  # else zeros would pass for a long softmax
            atol *= float(np.clip(np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 1e-5, 1))
    rtol = default if rtol is None else rtol
    return np.isclose(got.astype(np.float64), wanted.astype(np.float64), rtol, atol, equal_nan=True)
