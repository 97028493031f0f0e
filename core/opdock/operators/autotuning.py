"""Check and time each of an implementation's choices on one call, and keep the fastest."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from opdock.operators.agreement import as_tuple, poisons_for, require_agreement, result_names, results_of
from opdock.operators.calls import Call
from opdock.operators.definition import Array
from opdock.operators.keys import NoExactKeyError
from opdock.operators.operator import Operator
from opdock.operators.plan import Plan
from opdock.operators.planner import Planner, call_on, device_of, require_inputs
from opdock.operators.winners import Winners
from opdock.plugin import ArgumentError, CheckError, Error, OpImplMode
from opdock.plugin.errors import is_interrupt
from opdock.runtime.device import Device
from opdock.runtime.tensors.tensor import Tensor
from opdock.runtime.timing import Timing, benchmark

SECONDS_PER_CHOICE = 0.1


@dataclass(frozen=True)
class TuningTrial:
    """What became of one choice: it has either a timing, or the reason why it was rejected."""

    choice: Mapping[str, Any]
    timing: Timing | None
    failure: str | None


@dataclass(frozen=True, repr=False)
class TuningReport:
    """What `autotune` found. It prints as a table."""

    best: Mapping[str, Any]
    """The fastest choice that agrees with the formula."""
    trials: tuple[TuningTrial, ...]
    """One for each choice, in their order."""
    remembered: bool
    """Whether it comes from an earlier tuning, so that nothing ran."""

    def __repr__(self) -> str:
        return _table(self.trials, self.best)


def autotune(
    op: Operator,
    /,
    *inputs: Tensor | None,
    impl_mode: OpImplMode | str | None = None,
    deterministic: bool | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    retune: bool = False,
    **attrs: Any,
) -> TuningReport:
    """Find the fastest of the choices of the implementation that serves a call, and use it from now on.

    The winner serves calls with the same dtypes, attributes and modes, whose sizes round up to the same
    powers of two. It is stored in the cache folder, where other processes find it. A choice that fails, or
    differs from the formula, is rejected with a `RuntimeWarning`.

    Args:
        op: The operator.
        *inputs: The call's tensors, which are left as they are, even those that the operator updates.
        impl_mode: The call's mode, by default as for the device.
        deterministic: The call's setting, by default as for the device.
        rtol: The relative tolerance, by default as for `opdock.testing.check_operator`.
        atol: The absolute tolerance, with the same default.
        retune: Whether to check and time the choices again, even if a winner is remembered.
        **attrs: The operator's attributes, and inputs that are given by name.

    Returns:
        The best choice, with the time or the failure of each.

    Raises:
        ArgumentError: If the operator refuses the call, or no implementation with choices serves it.
        CheckError: If every choice is rejected.
    """
    if not isinstance(op, Operator):
        raise ArgumentError(f"op is {op!r}; give what @od.operator made, or one of od.ops")
    definition = op._definition
    if clashes := {"rtol", "atol", "retune"} & {*definition.input_names, *definition.attribute_names}:
        raise ArgumentError(f"{op.op_type} has a parameter named {min(clashes)}, as autotune does; rename it")
    if not all(isinstance(each, int | float | np.floating | None) for each in (rtol, atol)):
        raise ArgumentError(f"rtol is {rtol!r} and atol is {atol!r}; give numbers, or leave them out")
    if "config" in attrs:
        raise ArgumentError("autotune got a config, but a winner serves calls with any; leave it out")
    inputs = definition.by_position(inputs, attrs)
    device = device_of(definition, inputs, attrs)
    require_inputs(device, definition, inputs, attrs)
    call = call_on(
        device, definition, inputs, attrs | {"impl_mode": impl_mode, "deterministic": deterministic}
    )
    choices, winners = _choices_for(device, call)
    tolerances = [None if each is None else float(each) for each in (rtol, atol)]

    record = None if retune else winners.find()
    if record and record.report["tolerances"] == tolerances:
        pairs = zip(choices, record.report["trials"], strict=True)
        trials = [TuningTrial(dict(choice), times and Timing(*times), why) for choice, (times, why) in pairs]
        winner, remembered = record.winner, True
    else:
        trials, remembered = _trials(op, device, call, inputs, choices, *tolerances), False
        medians = {number: trial.timing.median for number, trial in enumerate(trials) if trial.timing}
        if not medians:
            raise CheckError(
                f"every choice of {call} is rejected; mend its kernels or tiling\n{_table(trials)}"
            )
        winner = min(medians, key=medians.__getitem__)
        outcomes = [(trial.timing and astuple(trial.timing), trial.failure) for trial in trials]
        winners.add(winner, {"tolerances": tolerances, "trials": outcomes})
    definition.revision = object()  # so that cached calls and models are tiled again, with the winner
    if rejected := [trial for trial in trials if trial.failure]:
        message = f"some choices of {call} are rejected; mend or remove them\n{_table(rejected)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return TuningReport(trials[winner].choice, tuple(trials), remembered)


def _choices_for(device: Device, call: Call) -> tuple[Sequence[Mapping[str, Any]], Winners]:
    if not call.has_work:
        raise call.refusal("has nothing to compute, and so nothing to time; give tensors that are not empty")
    selected = Planner(device).registry.select(call)
    if not selected or not selected.implementation.choices:
        raise call.refusal(
            "is not served by an implementation with choices; give one choices=[{...}, ...] in implement(). "
            "op.explain says what serves the call"
        )
    try:
        return selected.implementation.choices, Winners(device._context, call, selected)
    except NoExactKeyError:
        raise call.refusal(
            "has an attribute by which no winner can be remembered; "
            "give plain numbers, strings, dtypes, enums or arrays, or lists, tuples or dicts of those"
        ) from None


def _trials(
    op: Operator,
    device: Device,
    call: Call,
    inputs: Sequence[Tensor | None],
    choices: Sequence[Mapping[str, Any]],
    rtol: float | None = None,
    atol: float | None = None,
) -> list[TuningTrial]:
    """Check each choice against the formula, and time those that agree."""
    device.synchronize()  # a failure of the caller's earlier work must not be put down to a choice
    arrays = [None if tensor is None else tensor.numpy() for tensor in inputs]
    references = as_tuple(op.formula(*arrays, impl_mode=call.preference.mode, **call.attrs))
    names = result_names(call.definition, inputs, len(references))
    originals: dict[int, Array] = call.definition.updated(arrays)

    def checked(number: int) -> tuple[Plan, Callable[[], None] | None]:
        """Return a choice's plan if it agrees, with the function that prepares a run of it, if any."""
        copies = {position: device.tensor(array) for position, array in originals.items()}

        def restore() -> None:
            """Start each run from the caller's values, or a length that each run raises would overrun."""
            for position, tensor in copies.items():
                device.copy(tensor, originals[position])

        prepared = Planner(device).prepare_checked(call._replace(choice=number), ())
        plan = Plan(device, prepared, tuple(copies.get(at, x) for at, x in enumerate(inputs)), None)
        for poison in poisons_for(references):
            restore()
            require_agreement(names, results_of(plan, poison), references, rtol, atol)
        return plan, restore if copies else None

    trials = []
    for number, choice in enumerate(choices):
        try:
            plan, setup = checked(number)
        except Error as error:
            # A lack of memory is no verdict on the choice, and must not be remembered as one.
            if is_interrupt(error) or isinstance(error, MemoryError):
                raise
            trials.append(TuningTrial(dict(choice), None, str(error).partition("\n")[0]))
        else:  # timing waits for all streams, so a failure there may be another thread's, and is passed on
            timing = benchmark(plan.run, device, seconds=SECONDS_PER_CHOICE, setup=setup)
            trials.append(TuningTrial(dict(choice), timing, None))
    return trials


def _table(trials: Sequence[TuningTrial], best: Mapping[str, Any] | None = None) -> str:
    width = max(len(str(trial.choice)) for trial in trials)
    lines = []
    for trial in trials:
        verdict = "best" if trial.choice is best else "agrees" if trial.timing else "rejected"
        lines.append(f"{verdict:<9}{trial.choice!s:<{width}}  {trial.timing or trial.failure}")
    return "\n".join(lines)
