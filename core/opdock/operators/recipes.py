"""The tensor-free part of a plan: all that follows from shapes, dtypes and attributes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdock.kernels import HostKernel, HostTask
from opdock.operators.definition import Array, Definition
from opdock.plugin import (
    FORMULA_FORM,
    ArgumentError,
    Error,
    Implementation,
    KernelCode,
    Launchable,
    LaunchConfig,
    OpCall,
    Operand,
    OpIOType,
    Parameter,
    ParameterKind,
    TensorSpec,
    Tiling,
)
from opdock.runtime import dump
from opdock.runtime.context import Context
from opdock.runtime.host_launch import HostLaunch
from opdock.runtime.launch import PackedLaunch, pack
from opdock.runtime.tensor import Tensor
from opdock.runtime.work import Step

TILING_ERROR = 561002


@dataclass(frozen=True)
class Recipe:
    definition: Definition
    inputs: tuple[TensorSpec | None, ...]
    outputs: tuple[TensorSpec, ...]
    launches: tuple[tuple[PackedLaunch, tuple[Operand, ...]], ...] = ()
    tiling_keys: tuple[int, ...] = ()
    workspace_size: int = 0
    host: HostLaunch | None = None
    user_kernels: tuple[tuple[Launchable, KernelCode], ...] = ()

    def is_current(self) -> bool:
        """Whether the user's kernels are still the ones that were loaded."""
        return all(kernel.code() is code for kernel, code in self.user_kernels)

    def steps(
        self,
        context: Context,
        inputs: Sequence[Any],
        outputs: Sequence[Tensor],
        workspace: Tensor | None,
        config: LaunchConfig,
    ) -> list[Step]:
        """Bind the recipe to tensors that fit it."""
        if self.host:
            return self.host.steps(context, inputs, outputs, config)
        tensors: tuple[Sequence[Any], ...] = inputs, outputs, [workspace]  # by OpIOType
        steps = []
        for packed, operands in self.launches:
            regions = tuple(
                tensors[operand.io_type][operand.position]._region(
                    slot.access, operand.offset, operand.nbytes
                )
                for slot, operand in zip(packed.slots, operands, strict=True)
            )
            steps.append(packed.bind(context, regions, config))
        if config.dump:
            return dump.around(
                context, self.definition.op_type, steps, dump.numbered(inputs), dump.numbered(outputs)
            )
        return steps


def tiled(
    context: Context, outline: Recipe, attrs: Mapping[str, Any], implementation: Implementation
) -> Recipe:
    """Fill in a recipe from an implementation's tiling."""
    definition = outline.definition
    call = OpCall(
        tuple(spec and _operand(OpIOType.INPUT, i, spec) for i, spec in enumerate(outline.inputs)),
        tuple(_operand(OpIOType.OUTPUT, i, spec) for i, spec in enumerate(outline.outputs)),
        attrs,
        context.info,
    )
    try:
        tilings = implementation.tiling(call)
    except Error:
        raise
    except Exception as error:
        raise _tiling_error(definition, f"raised {type(error).__name__}: {error}") from error
    if not isinstance(tilings, list | tuple) or not all(isinstance(tiling, Tiling) for tiling in tilings):
        raise _tiling_error(definition, f"gave {tilings!r}; return a list of od.Tiling, one for each launch")
    launches, kernels = [], []
    for tiling in tilings:
        if tiling.key not in implementation.kernels:
            raise _tiling_error(
                definition, f"chose key {tiling.key!r}; it has kernels for {list(implementation.kernels)}"
            )
        kernel = implementation.kernels[tiling.key]
        code = kernel.code()
        if not isinstance(tiling.args, list | tuple):
            raise _tiling_error(definition, "gave args that are no tuple; write a single one as (x,)")
        args: list[Any] = list(tiling.args)
        packed = pack(context, code, args, tiling.block_dim, Operand)
        if any(
            args[s.position].io_type is OpIOType.INPUT and s.access is not ParameterKind.IN
            for s in packed.slots
        ):
            raise _tiling_error(
                definition, f"lets kernel {code.name} write an input; declare that parameter od.In"
            )
        named = packed._replace(name=f"operator {definition.op_type} ({packed.name})")
        launches.append((named, tuple(args[slot.position] for slot in packed.slots)))
        kernels.append((kernel, code))
    used = {(operand.io_type, operand.position) for _, operands in launches for operand in operands}
    if unused := [y.position for y in call.outputs if y.size and (y.io_type, y.position) not in used]:
        raise _tiling_error(definition, f"gives output {unused[0]} to no kernel; add a launch that writes it")
    return replace(
        outline,
        launches=tuple(launches),
        tiling_keys=tuple(tiling.key for tiling in tilings),
        # Even an empty piece of workspace needs memory to lie in.
        workspace_size=max(call.workspace_size, int((OpIOType.WORKSPACE, 0) in used)),
        user_kernels=tuple(kernels) if implementation in definition.implementations else (),
    )


def formula_as_kernel(context: Context, outline: Recipe, attrs: Mapping[str, Any]) -> Recipe:
    """Fill in a recipe for a backend that runs formulas itself."""
    inputs = [_operand(OpIOType.INPUT, i, spec) for i, spec in enumerate(outline.inputs) if spec]
    outputs = [_operand(OpIOType.OUTPUT, i, spec) for i, spec in enumerate(outline.outputs)]
    parameters = (
        *(Parameter(f"input {operand.position}", ParameterKind.IN) for operand in inputs),
        *(Parameter(f"output {operand.position}", ParameterKind.OUT) for operand in outputs),
    )
    op_type = outline.definition.op_type
    code = KernelCode(FORMULA_FORM, op_type, parameters, _flat_formula(outline, attrs))
    packed = pack(context, code, (*inputs, *outputs), 1, Operand)._replace(name=f"operator {op_type}")
    return replace(outline, launches=((packed, (*inputs, *outputs)),))


def on_host(outline: Recipe, attrs: Mapping[str, Any], *, is_fallback: bool = False) -> Recipe:
    """Fill in a recipe with the operator's host kernel, which by default is its formula."""
    definition = outline.definition

    def formula(task: HostTask, /, *arrays: Array | None, **attrs: Any) -> tuple[Array, ...]:
        return tuple(definition.compute(arrays, attrs, outline.outputs))

    kernel = definition.host_kernel or HostKernel(definition.op_type, formula)
    host = HostLaunch(
        definition.op_type, kernel, outline.inputs, outline.outputs, attrs, definition.shape_kind, is_fallback
    )
    return replace(outline, host=host)


def _flat_formula(outline: Recipe, attrs: Mapping[str, Any]) -> Callable[..., None]:
    """The formula as a function of flat buffers: the inputs that are present, then the outputs."""

    def formula(*buffers: Array) -> None:
        remaining = iter(buffers)
        # broadcast_to gives a read-only view, so a formula cannot change its inputs.
        inputs = [
            spec and np.broadcast_to(next(remaining).reshape(spec.shape), spec.shape)
            for spec in outline.inputs
        ]
        results = outline.definition.compute(inputs, attrs, outline.outputs)
        if len(results) > 1:  # a result may be a view of an input that an earlier output overwrites
            results = [result.copy() for result in results]
        for target, result in zip(remaining, results, strict=True):
            target.reshape(result.shape)[...] = result

    return formula


def _operand(io_type: OpIOType, position: int, spec: TensorSpec) -> Operand:
    return Operand(io_type, position, *spec, spec.nbytes)


def _tiling_error(definition: Definition, problem: str) -> ArgumentError:
    return ArgumentError(f"the tiling of {definition.op_type} {problem}", code=TILING_ERROR)
