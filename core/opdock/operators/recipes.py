"""The tensor-free part of a plan: all that follows from shapes, dtypes and attributes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdock.kernels import HostKernel, HostTask, KernelTask
from opdock.operators.calls import Call
from opdock.operators.choices import Choice
from opdock.operators.definition import Array
from opdock.operators.dependencies import FollowedFunction
from opdock.operators.tiling import TiledLaunch, operand, tile
from opdock.plugin import (
    FORMULA_FORM,
    CoreType,
    FunctionSource,
    Implementation,
    KernelCode,
    Launchable,
    LaunchConfig,
    Operand,
    OpIOType,
    Parameter,
    ParameterKind,
)
from opdock.runtime.context import Context
from opdock.runtime.execution.commands import Label, Step
from opdock.runtime.execution.host_launches import HostLaunch
from opdock.runtime.execution.kernel_launches import PackedLaunch, pack
from opdock.runtime.loading.handles import KernelHandle
from opdock.runtime.loading.loader import Entry, LoadedKernel, Loader
from opdock.runtime.tensors.tensor import Tensor
from opdock.runtime.tracing import dump

TINY_BYTES = 2**14


@dataclass(frozen=True)
class Recipe:
    call: Call
    launches: tuple[tuple[PackedLaunch, tuple[Operand, ...]], ...] = ()
    tiling_keys: tuple[int, ...] = ()
    workspace_size: int = 0
    host: HostLaunch | None = None
    user_kernels: tuple[tuple[Launchable, KernelCode], ...] = ()
    user_functions: tuple[tuple[FollowedFunction, int], ...] = ()
    """The user's shape rule and tiling function, each with the version that gave this recipe."""
    core_type: CoreType = CoreType.NO_CALC
    tasks: tuple[KernelTask, ...] = ()
    handle: KernelHandle | None = None
    implementation: Implementation | None = None
    is_brief: bool = False
    """Whether it is sure to end sooner than another thread could take it over."""

    def is_current(self) -> bool:
        """Return whether the user's kernels, shape rule and tiling are still as they were for this recipe."""
        if not self.user_functions:  # every kernel of the user's comes with a tiling function
            return True
        return all(function.version() == version for function, version in self.user_functions) and all(
            kernel.code() is code for kernel, code in self.user_kernels
        )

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
                for slot, operand in zip(packed.arguments.slots, operands, strict=True)
            )
            steps += packed.steps(context, regions, config)
        if context.observer and steps:
            self._bracket(steps, inputs, outputs, workspace)
        if config.dump:
            return dump.around(
                context, self.call.definition.op_type, steps, dump.numbered(inputs), dump.numbered(outputs)
            )
        return steps

    def _bracket(
        self,
        steps: list[Step],
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        workspace: Tensor | None,
    ) -> None:
        """Mark where the operator begins and ends. An output that is also an input keeps its contents."""
        sources = [tensor._region(ParameterKind.IN) for tensor in inputs if tensor is not None]
        results = tuple(tensor._region(ParameterKind.OUT) for tensor in outputs)
        scratch = [] if workspace is None else [workspace._region(ParameterKind.OUT, 0, self.workspace_size)]
        fresh = [result for result in results if not any(map(result.overlaps, sources))]
        steps[0] = steps[0]._replace(discards=(*fresh, *scratch))
        if self.call.definition.knows_shapes_beforehand:
            steps[-1] = steps[-1]._replace(completes=results)


def tiled(call: Call, choice: Choice, loader: Loader) -> Recipe:
    """A recipe from an implementation's tiling, with its binaries registered."""
    op_type, implementation, info = (
        call.definition.op_type,
        choice.implementation,
        loader.handle._context.info,
    )
    user_functions = versions_of(choice.user_tiling)
    launches, workspace_size = tile(
        call, implementation, replace(info, vector_width=choice.vector_width or info.vector_width)
    )
    requests = [launch.request for launch in launches]
    loader = loader._replace(prebuilt=[*loader.prebuilt, *choice.prebuilt])
    loaded = loader.load(op_type, requests, implementation.core_type)
    return Recipe(
        call,
        launches=tuple(
            (_packed(op_type, launch, kernel), launch.operands)
            for launch, (_, kernel) in zip(launches, loaded, strict=True)
        ),
        tiling_keys=tuple(
            int(key) for request in requests for key in (request.key, *(request.tail or ())[:1])
        ),
        workspace_size=workspace_size,
        user_kernels=tuple(choice.user_kernels),
        user_functions=user_functions,
        core_type=implementation.core_type,
        tasks=tuple(task for task, _ in loaded),
        handle=loader.handle,
        implementation=choice.source or implementation,
        is_brief=choice.is_backends and _is_tiny(launches),
    )


def versions_of(function: FollowedFunction | None) -> tuple[tuple[FollowedFunction, int], ...]:
    """Return the entry of `Recipe.user_functions` for a function that is about to be called, if any."""
    return ((function, function.version()),) if function else ()


def _is_tiny(launches: Sequence[TiledLaunch]) -> bool:
    is_one_block = [launch.block_dim for launch in launches] == [1]
    return is_one_block and sum(operand.nbytes for operand in launches[0].operands) <= TINY_BYTES


def _packed(op_type: str, launch: TiledLaunch, kernel: LoadedKernel) -> PackedLaunch:
    name, tail = launch.kernel.name, launch.request.tail
    return PackedLaunch(
        f"operator {op_type} (kernel {name})",
        Label(op_type, name, int(launch.request.key)),
        kernel,
        launch.block_dim,
        launch.arguments,
        launch.tail_block_dim,
        tail and Label(op_type, tail[1].kernel.name, int(tail[0])),
    )


def formula_as_kernel(context: Context, call: Call) -> Recipe:
    """A recipe for a backend that runs formulas itself. A formula has no binary."""
    inputs = [operand(OpIOType.INPUT, i, spec) for i, spec in enumerate(call.inputs) if spec]
    outputs = [operand(OpIOType.OUTPUT, i, spec) for i, spec in enumerate(call.outputs)]
    parameters = (
        *(Parameter(f"input {operand.position}", ParameterKind.IN) for operand in inputs),
        *(Parameter(f"output {operand.position}", ParameterKind.OUT) for operand in outputs),
    )
    op_type = call.definition.op_type
    code = KernelCode(FORMULA_FORM, op_type, parameters, _flat_formula(call))
    context.supply.require_form(code)
    arguments = pack(code, (*inputs, *outputs), Operand)
    function = context.binaries.load_source(FunctionSource(code, arguments.dtypes))
    packed = PackedLaunch(
        f"operator {op_type}", Label(op_type, "formula"), LoadedKernel(Entry(function)), 1, arguments
    )
    return Recipe(
        call, ((packed, (*inputs, *outputs)),), core_type=CoreType.AI_CORE, tasks=(KernelTask(op_type),)
    )


def on_host(call: Call, kernel: HostKernel | None = None, *, is_fallback: bool = False) -> Recipe:
    """A recipe with a host kernel, which by default is the operator's formula."""
    definition, op_type = call.definition, call.definition.op_type

    def formula(task: HostTask, /, *arrays: Array | None, **attrs: Any) -> tuple[Array, ...]:
        return tuple(definition.compute(arrays, attrs, call.outputs, call.preference.mode))

    host = HostLaunch(
        op_type,
        kernel or HostKernel(op_type, formula),
        call.inputs,
        call.outputs,
        call.attrs,
        definition.shape_kind,
        is_fallback,
    )
    return Recipe(
        call, host=host, core_type=CoreType.AI_CPU, tasks=(KernelTask(op_type, core_type=CoreType.AI_CPU),)
    )


def _flat_formula(call: Call) -> Callable[..., None]:
    """The formula as a function of flat buffers: the inputs that are present, then the outputs."""

    def formula(*buffers: Array) -> None:
        remaining = iter(buffers)
        # broadcast_to gives a read-only view, so a formula cannot change its inputs.
        inputs = [
            spec and np.broadcast_to(next(remaining).reshape(spec.shape), spec.shape) for spec in call.inputs
        ]
        results = call.definition.compute(inputs, call.attrs, call.outputs, call.preference.mode)
        if len(results) > 1:  # a result may be a view of an input that an earlier output overwrites
            results = [result.copy() for result in results]
        for target, result in zip(remaining, results, strict=True):
            target.reshape(result.shape)[...] = result

    return formula
