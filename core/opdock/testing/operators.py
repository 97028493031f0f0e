"""Hold an operator's kernels to its formula."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import hypothesis
import numpy as np
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable

from opdock import backends as installed
from opdock.operators.agreement import as_tuple, poisons_for, require_agreement, result_names, results_of
from opdock.operators.definition import Array, spec_of
from opdock.operators.dispatch import PreparedCall
from opdock.operators.operator import Operator
from opdock.operators.plan import Plan
from opdock.operators.planner import Planner
from opdock.plugin import (
    ArgumentError,
    CheckError,
    Error,
    Implementation,
    OpImplMode,
    Status,
    dtype_of,
)
from opdock.plugin.errors import is_interrupt
from opdock.plugin.modes import checked_mode, each_mode
from opdock.runtime import device as devices
from opdock.runtime.memory.conversion import checked_array
from opdock.runtime.tensors.tensor import Tensor
from opdock.testing.search import smallest_failure
from opdock.testing.strategies import arrays, shapes

SHOWN_ELEMENTS = 20


@dataclass(frozen=True)
class OperatorReport:
    """Each by backend."""

    calls: Mapping[str, int]
    """How many calls its kernels served."""
    reached: Mapping[str, list[int]]
    unreached: Mapping[str, list[int]]
    """Tiling keys, of your implementations and of any other that served a call."""

    def __str__(self) -> str:
        return "\n".join(
            f"{backend}: {count} calls agree; tiling keys reached {self.reached[backend]}, "
            f"never reached {self.unreached[backend]}"
            for backend, count in self.calls.items()
        )


class _Case(NamedTuple):
    inputs: Sequence[Array | None]
    attrs: Mapping[str, Any]
    mode: OpImplMode

    def __str__(self) -> str:
        inputs = ("None" if array is None else str(spec_of(array)) for array in self.inputs)
        attrs = (f"{name}={value!r}" for name, value in self.attrs.items())
        return ", ".join(
            [*inputs, *attrs, *[f"impl_mode={self.mode.text!r}"] * (self.mode != OpImplMode.DEFAULT)]
        )


def check_operator(
    op: Operator,
    *inputs: Any,
    attrs: Mapping[str, Any] | None = None,
    backends: Sequence[str] | None = None,
    impl_mode: OpImplMode | str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_examples: int = 100,
    seed: int = 0,
) -> OperatorReport:
    """Run drawn calls on each backend, and raise for the smallest that fails or differs from the formula.

    Each input and attribute is a strategy or a value. By default the required inputs share one drawn shape,
    and the dtypes and modes are those of your implementations. The backends default to `cpu_ref` and then
    that of `OPDOCK_BACKEND`. Calls that the operator refuses are left out.
    """
    if not isinstance(op, Operator):
        raise ArgumentError(f"op is {op!r}; give what @od.operator made, or one of od.ops")
    if not isinstance(backends, list | tuple | None) or backends in ([], ()):
        raise ArgumentError(
            f"backends is {backends!r}; give a list of names, such as ['cpu_ref', 'numba_fast']"
        )
    if not isinstance(max_examples, int) or max_examples < 1 or not isinstance(attrs, Mapping | None):
        raise ArgumentError(
            f"max_examples is {max_examples!r} and attrs {attrs!r}; give a number from 1, and a dict"
        )
    if not isinstance(seed, int) or not all(
        isinstance(each, int | float | np.floating | None) for each in (rtol, atol)
    ):
        raise ArgumentError(
            f"seed is {seed!r}, rtol {rtol!r} and atol {atol!r}; give an integer and two numbers"
        )
    cases = _cases(op, inputs, attrs or {}, impl_mode)
    names = backends or [installed.DEFAULT_BACKEND, installed.chosen_name()]
    # The checker goes first: a kernel that it would stop may crash a backend that checks nothing.
    ordered = sorted(
        dict.fromkeys(map(installed.chosen_name, names)), key=lambda name: name != installed.DEFAULT_BACKEND
    )
    trials = {name: _Trial(op, name, rtol, atol) for name in ordered}
    for trial in trials.values():
        trial.search(cases, max_examples, seed)
    report = OperatorReport(
        {name: trial.calls for name, trial in trials.items()},
        {name: trial.keys(reached=True) for name, trial in trials.items()},
        {name: trial.keys(reached=False) for name, trial in trials.items()},
    )
    if not any(report.calls.values()):
        raise ArgumentError(
            f"no kernel of {op.op_type} served any call on {', '.join(ordered)}, so nothing was checked; "
            "give inputs of the dtypes that it implements, or a backend that has kernels for it"
        )
    if any(report.unreached.values()):
        warnings.warn(
            f"some kernels of {op.op_type} were never run; draw other inputs for them\n{report}", stacklevel=2
        )
    return report


def _cases(
    op: Operator, inputs: Sequence[Any], attrs: Mapping[str, Any], impl_mode: OpImplMode | str | None
) -> st.SearchStrategy[_Case]:
    definition = op._definition
    own = definition.implementations
    if not inputs:
        served = dict.fromkeys(dtype_of(dtype) for each in own for dtype in each.dtypes or [np.float32])
        shape, dtype = st.shared(shapes()), st.shared(st.sampled_from([*served] or [np.dtype(np.float32)]))
        inputs = [arrays(shape, dtype)] * max(definition.required_inputs, 1)
    modes = {mode for each in own for mode in each_mode(each.impl_mode)} - {OpImplMode.HIGH_PRECISION}
    return st.builds(
        _Case,
        st.tuples(*(_drawn(each).map(_as_array) for each in inputs)),
        st.fixed_dictionaries({name: _drawn(value) for name, value in attrs.items()}),
        st.sampled_from(
            [OpImplMode.DEFAULT, *sorted(modes)] if impl_mode is None else [checked_mode(impl_mode)]
        ),
    )


def _as_array(value: Any) -> Array | None:
    return None if value is None else checked_array(value, role="an input of check_operator")


def _drawn(value: Any) -> st.SearchStrategy[Any]:
    return value if isinstance(value, st.SearchStrategy) else st.just(value)


class _Trial:
    """The search on one backend."""

    def __init__(self, op: Operator, backend: str, rtol: float | None, atol: float | None) -> None:
        self.calls = 0
        self._op = op
        self._backend = backend
        self._rtol, self._atol = rtol, atol
        self._reached: dict[Implementation, set[int]] = {
            each: set() for each in op._definition.implementations
        }
        self._refusal: Error | None = None

    def keys(self, *, reached: bool) -> list[int]:
        return sorted(
            {
                int(key)
                for each, seen in self._reached.items()
                for key in each.kernels
                if (key in seen) == reached
            }
        )

    def search(self, cases: st.SearchStrategy[_Case], max_examples: int, seed: int) -> None:
        with devices.open(self._backend, fallback="allow") as device:
            try:
                failure = smallest_failure(
                    cases, lambda case: self._attempt(device, case), max_examples, seed
                )
            except Unsatisfiable:
                raise ArgumentError(
                    f"{self._op.op_type} refused every drawn call, as in: {self._refusal}. "
                    "Give strategies for inputs that it takes"
                ) from None
        if not failure:
            return
        case, error = failure
        values = "".join(
            f"\n  input {i} = {_shown(array)}" for i, array in enumerate(case.inputs) if array is not None
        )
        raise type(error)(
            f"{self._op.op_type}({case}) fails on {self._backend}: {error}{values}", code=error.code
        ) from error.__cause__

    def _attempt(self, device: devices.Device, case: _Case) -> None:
        try:
            wanted = self._op.formula(*case.inputs, impl_mode=case.mode, **case.attrs)
        except Error as error:
            if not isinstance(error, ArgumentError) or error.code != Status.INVALID_OPERATOR_CALL:
                raise
            self._refusal = error
            hypothesis.reject()
        except Exception as error:
            if is_interrupt(error):
                raise
            raise CheckError(
                f"its formula raised {type(error).__name__}: {error}; mend the formula, refuse such calls "
                "in the shape rule, or give strategies that draw none"
            ) from error
        references, definition = as_tuple(wanted), self._op._definition
        updated = definition.updated(case.inputs)
        may_be_out = [
            number
            for number, array in enumerate(case.inputs)
            if definition.in_place and len(references) - len(updated) == 1
            if array is not None and number not in updated and spec_of(array) == spec_of(references[0])
        ]
        for prepared in self._prepared_calls(device, case):
            for out in (None, *may_be_out):
                self._compare(device, case, prepared, out, references)

    def _prepared_calls(self, device: devices.Device, case: _Case) -> Iterator[PreparedCall]:
        """Yield the call with each of its implementation's choices, since any may win an `autotune`."""
        usual = self._op.plan(*_tensors(device, case), impl_mode=case.mode, **case.attrs)._prepared
        implementation, host = usual.implementation, usual.host
        self.calls += bool(implementation or (host and host.kernel is self._op._definition.host_kernel))
        if not implementation:
            yield usual
            return
        for number, choice in enumerate(implementation.choices or [{}]):
            prepared = usual
            if number != (usual.call.choice or 0):
                with _saying(choice):
                    prepared = Planner(device).prepare_checked(usual.call._replace(choice=number), ())
            self._reached.setdefault(implementation, set()).update(prepared.tiling_keys)
            yield prepared

    def _compare(
        self,
        device: devices.Device,
        case: _Case,
        prepared: PreparedCall,
        out: int | None,
        references: Sequence[Array],
    ) -> None:
        """Run a call on new tensors, with the input of this number as its output if one is given."""
        names = result_names(self._op._definition, case.inputs, len(references))
        for poison in poisons_for(references):
            tensors = _tensors(device, case)
            plan = Plan(device, prepared, tensors, None if out is None else tensors[out])
            with _saying(plan.choice, out):
                require_agreement(names, results_of(plan, poison), references, self._rtol, self._atol)


@contextmanager
def _saying(choice: Mapping[str, Any], out: int | None = None) -> Iterator[None]:
    """Let a failure inside the block say which choice it had, and which input was the output, if any."""
    conditions = [f"the choice {choice}"] * bool(choice) + [f"input {out} as out="] * (out is not None)
    try:
        yield
    except Error as error:
        if not conditions:
            raise
        raise type(error)(f"with {' and '.join(conditions)}, {error}", code=error.code) from error.__cause__


def _tensors(device: devices.Device, case: _Case) -> tuple[Tensor | None, ...]:
    return tuple(None if array is None else device.tensor(array) for array in case.inputs)


def _shown(array: Array) -> str:
    return " ".join(np.array2string(array, threshold=SHOWN_ELEMENTS, separator=", ").split())
