"""Each operator that the backend claims, against its formula."""

from functools import partial

import hypothesis
import numpy as np

from opdock.conformance.cases import CASES
from opdock.conformance.cases.drawing import ROUGH_MODES, Case
from opdock.conformance.trials import (
    CHECKS,
    SLACK,
    NotProvidedError,
    Trial,
    check,
    expect_equal,
    expect_where,
)
from opdock.operators.definition import Array
from opdock.operators.operator import Operator
from opdock.operators.registry import registry_of
from opdock.ops import reduce_sum
from opdock.plugin import (
    ArgumentError,
    CheckError,
    CoreType,
    OpImplMode,
    Status,
    UnsupportedError,
    dtype_of,
    kind_of,
)
from opdock.plugin.modes import each_mode

GUARD = 64
"""Bytes on each side of every tensor. An output's must stay as they are."""
POISON = 0xFF
ROUGH_ERROR = 1e-3
STATIC_EXAMPLES = 2
"""In the mode that may compile for each shape."""


def _claims(trial: Trial, op: Operator) -> list[tuple[np.dtype[np.generic], OpImplMode]]:
    claims = [(each.dtypes, each.impl_mode) for each in trial.implementations if each.op_type == op.op_type]
    if registry_of(trial.dev).has_formulas:
        claims += ((None, mode) for mode in op._definition.formulas)
    return list(
        dict.fromkeys(
            (dtype, mode)
            for dtype in trial.dtypes
            for served, modes in claims
            for mode in each_mode(modes)
            if CASES[op].takes(dtype) and (served is None or dtype in map(dtype_of, served))
        )
    )


def _matches_its_formula(op: Operator, trial: Trial) -> None:
    served = 0
    for dtype, mode in _claims(trial, op):
        cases = CASES[op].draw(dtype, trial.options.max_elements, mode)
        examples = (
            STATIC_EXAMPLES
            if mode == OpImplMode.SUPER_PERFORMANCE
            else trial.options.examples * CASES[op].effort
        )
        try:
            trial.for_all(
                cases,
                partial(_run, trial, op, mode),
                examples,
                partial(Case.shown, op_type=op.op_type, mode=mode),
            )
            served += 1
        except NotProvidedError:
            continue
    if not served:
        chosen = f" in {', '.join(trial.options.dtypes)}" if trial.options.dtypes else ""
        raise NotProvidedError(f"it has no kernel for it{chosen}, so calls fall back")


def _run(trial: Trial, op: Operator, mode: OpImplMode, case: Case) -> None:
    dev = trial.dev
    try:
        references = op.formula(*case.inputs, impl_mode=mode, **case.attrs)
    except ArgumentError as error:
        hypothesis.assume(error.code != Status.INVALID_OPERATOR_CALL)
        raise
    # Every tensor lies inside a larger one, so that offsets count and neighbours can be watched.
    tensors = [
        None if x is None else dev.tensor(_guarded(x))[_inside(x)].reshape(x.shape) for x in case.inputs
    ]
    results = references if isinstance(references, tuple) else (references,)
    memories = [dev.tensor(_poisoned(wanted)) for wanted in results]
    out = [memory[_inside(each)].reshape(each.shape) for memory, each in zip(memories, results, strict=True)]
    try:
        if case.prepack and tensors[1] is not None:
            tensors[1] = op.prepack(case.prepack, tensors[1], **case.attrs)
        plan = op.plan(*tensors, out=out, impl_mode=mode, **case.attrs)
    except UnsupportedError:
        hypothesis.reject()
    hypothesis.assume(plan.core_type != CoreType.AI_CPU)
    plan.run(workspace=dev.tensor(np.full(plan.workspace_size, POISON, np.uint8)))
    dev.synchronize()
    for memory, wanted in zip(memories, results, strict=True):
        after, around = memory.numpy(), _poisoned(wanted)
        got = after[_inside(wanted)].reshape(wanted.shape).copy()
        after[_inside(wanted)] = around[_inside(wanted)]
        try:
            expect_equal(
                after.view(np.uint8), around.view(np.uint8), "the memory around the output, in bytes,"
            )
            expect_where(_agreement(got, wanted, case, mode, trial.options.strict), got, wanted, "the output")
        except CheckError as error:
            raise CheckError(
                f"{error}\n  each tensor is at offset {GUARD} of its memory; "
                f"unwritten bytes are {POISON:#x}, a NaN"
            ) from None


def _poisoned(like: Array) -> Array:
    if like.dtype == np.bool_:
        return _guarded(~like)
    return _guarded(np.full(like.nbytes, POISON, np.uint8).view(like.dtype))


def _guarded(array: Array) -> Array:
    guard = np.full(GUARD // array.itemsize, 77, array.dtype)
    return np.concatenate([guard, array.ravel(), guard])


def _inside(array: Array) -> slice:
    return slice(GUARD // array.itemsize, GUARD // array.itemsize + array.size)


def _agreement(got: Array, wanted: Array, case: Case, mode: OpImplMode, is_strict: bool) -> Array:
    """A float may be off by `ulps` of itself plus `magnitude`. NaN and infinity must be exact."""
    with np.errstate(all="ignore"):
        is_same: Array = (got == wanted) | ((got != got) & (wanted != wanted))
    if kind_of(wanted.dtype) != "f" or case.ulps is None:
        return is_same
    limits = np.finfo(wanted.dtype)
    ulps = min(case.ulps, 1) if wanted.itemsize == 2 else case.ulps
    scale = np.abs(wanted.astype(np.float64)) + case.magnitude
    with np.errstate(all="ignore"):
        if is_strict:
            allowed = ulps * (float(limits.eps) * scale + float(limits.smallest_subnormal))
        else:  # devices may flush subnormal numbers to zero
            allowed = SLACK * (ulps + 1) * (float(limits.eps) * scale + float(limits.smallest_normal))
        if mode & ROUGH_MODES and not (is_strict and not case.has_rough_kernel):
            allowed = allowed + ROUGH_ERROR * (scale + 1)
        return is_same | (
            np.isfinite(wanted) & (np.abs(got.astype(np.float64) - wanted.astype(np.float64)) <= allowed)
        )


for _op in CASES:
    CHECKS[f"operators/{_op.op_type}"] = partial(_matches_its_formula, _op)


@check
def a_long_sum_does_not_stall(trial: Trial) -> None:
    count = 2**24 + 2**20
    if trial.dev.info.memory_bytes < 16 * count or count > 200 * trial.options.max_elements:
        raise NotProvidedError("it needs 17 million elements")
    plan = reduce_sum.plan(trial.dev.tensor(np.ones(count, np.float32)))
    if plan.core_type == CoreType.AI_CPU:
        raise NotProvidedError("it has no kernel for it, so calls fall back")
    expect_equal(plan.run().numpy(), count, "a float32 sum of ones, which a plain loop leaves at 2**24,")
