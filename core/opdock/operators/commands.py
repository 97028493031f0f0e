"""Turn a call into commands: its tiling's launches, its formula as a kernel, or a host kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from opdock.kernels import HostKernel, HostTask, KernelTask
from opdock.operators.calls import Call
from opdock.operators.definition import Array
from opdock.operators.dependencies import FollowedFunction
from opdock.operators.dispatch import PreparedCall
from opdock.operators.selection import Choice
from opdock.operators.tiling import operand, tile
from opdock.operators.winners import with_winner
from opdock.plugin import (
    FORMULA_FORM,
    CoreType,
    FunctionSource,
    KernelCode,
    LaunchConfig,
    Operand,
    OpIOType,
    Parameter,
    ParameterKind,
)
from opdock.runtime.context import Context
from opdock.runtime.execution.commands import BufferRef, Label
from opdock.runtime.execution.executable import Executable
from opdock.runtime.launching.arguments import pack
from opdock.runtime.launching.host_launches import HostLaunch
from opdock.runtime.launching.kernel_launches import LaunchList
from opdock.runtime.loading.loader import Entry, Loader
from opdock.runtime.tracing import dump

Versions = tuple[tuple[FollowedFunction, int], ...]
"""Functions of the user's, each with the version that it had when it was called."""
_INPUT, _OUTPUT = OpIOType.INPUT, OpIOType.OUTPUT
TINY_BYTES = 2**14
"""One block on this much memory ends sooner than another thread could take it over."""


def tiled(context: Context, call: Call, config: LaunchConfig, choice: Choice, loader: Loader) -> PreparedCall:
    """Return the call as an implementation's tiling has it, with its binaries registered."""
    op_type, implementation = call.definition.op_type, choice.implementation
    user_functions = versions_of(choice.user_tiling)
    if implementation.choices:
        call = with_winner(context, call, choice)
    info = replace(context.info, vector_width=choice.vector_width) if choice.vector_width else context.info
    tilings, workspace_size = tile(call, implementation, info)
    if choice.prebuilt:
        loader = loader._replace(prebuilt=[*loader.prebuilt, *choice.prebuilt])
    loaded = loader.load(op_type, [request for _, _, request in tilings], implementation.core_type)

    launches, keys = LaunchList(context, config, has_steady_time=choice.is_backends), []
    for (tiling, arguments, (sources, key, tail)), (_, kernel) in zip(tilings, loaded, strict=True):
        kernel_name = sources[key].kernel.name
        name = f"operator {op_type} (kernel {kernel_name})"
        buffers = _buffers(call, [(tiling.args[position], access) for position, _, access in arguments.slots])
        if kernel.cleans:
            launches.add_cleans(name, op_type, kernel, arguments, buffers)
        launches.add(
            name,
            Label(op_type, kernel_name, int(key)),
            kernel.body,
            int(tiling.block_dim),
            arguments,
            buffers,
        )
        keys.append(int(key))
        if tail and kernel.tail:
            label = Label(op_type, tail[1].kernel.name, int(tail[0]))
            launches.add(name, label, kernel.tail, int(tiling.tail_block_dim), arguments, buffers)
            keys.append(int(tail[0]))

    executable = _executable(context, call, config, launches, workspace_size)
    if choice.is_backends and len(executable.commands) == 1 and tilings[0][0].block_dim == 1:
        # A launch that runs on the caller's thread is not timed, so a shortened limit needs the queue.
        is_tiny = sum([ref.nbytes for ref in executable.commands[0].buffers]) <= TINY_BYTES
        executable.may_run_inline = is_tiny and not 0 < config.timeout < LaunchConfig.timeout
    return PreparedCall(
        context,
        call,
        config,
        executable,
        workspace_size,
        tiling_keys=tuple(keys),
        core_type=implementation.core_type,
        tasks=tuple([task for task, _ in loaded]),
        handle=loader.handle,
        implementation=choice.source or implementation,
        user_kernels=tuple(choice.user_kernels),
        user_functions=user_functions,
    )


def without_work(context: Context, call: Call, config: LaunchConfig) -> PreparedCall:
    """Return a call whose outputs are all empty. It has no launch, but may still be dumped."""
    dumping = _executable(context, call, config, LaunchList(context, config), 0) if config.dump else None
    return PreparedCall(context, call, config, dumping)


def formula_as_kernel(context: Context, call: Call, config: LaunchConfig) -> PreparedCall:
    """Return the call for a backend that runs formulas itself. A formula has no binary."""
    inputs = [operand(OpIOType.INPUT, i, spec) for i, spec in enumerate(call.inputs) if spec]
    outputs = [operand(OpIOType.OUTPUT, i, spec) for i, spec in enumerate(call.outputs)]
    parameters = (
        *(Parameter(f"input {operand.position}", call.access_to(operand.position)) for operand in inputs),
        *(Parameter(f"output {operand.position}", ParameterKind.OUT) for operand in outputs),
    )
    op_type = call.definition.op_type
    code = KernelCode(FORMULA_FORM, op_type, parameters, _flat_formula(call))
    context.binaries.resolver.require_form(code)
    arguments = pack(code, (*inputs, *outputs), Operand)
    entry = Entry(context.binaries.load_source(FunctionSource(code, arguments.dtypes)))
    buffers = _buffers(
        call, [(x, kind) for x, (_, kind) in zip((*inputs, *outputs), parameters, strict=True)]
    )
    launches = LaunchList(context, config)
    launches.add(f"operator {op_type}", Label(op_type, "formula"), entry, 1, arguments, buffers)
    executable = _executable(context, call, config, launches, 0)
    return PreparedCall(
        context, call, config, executable, core_type=CoreType.AI_CORE, tasks=(KernelTask(op_type),)
    )


def on_host(
    context: Context,
    call: Call,
    config: LaunchConfig,
    kernel: HostKernel | None = None,
    *,
    is_fallback: bool = False,
) -> PreparedCall:
    """Return the call with a host kernel, which by default is the operator's formula."""
    definition, op_type = call.definition, call.definition.op_type

    def formula(task: HostTask, /, *arrays: Array | None, **attrs: Any) -> tuple[Array, ...]:
        return tuple(definition.compute(arrays, attrs, call.outputs, call.preference.mode))

    kernel = kernel or HostKernel(op_type, formula)
    host = HostLaunch(
        op_type,
        kernel,
        call.inputs,
        call.outputs,
        call.attrs,
        definition.shape_kind,
        is_fallback,
        updates=definition.updates,
    )
    task = KernelTask(op_type, core_type=CoreType.AI_CPU)
    return PreparedCall(context, call, config, host=host, core_type=CoreType.AI_CPU, tasks=(task,))


def versions_of(function: FollowedFunction | None) -> Versions:
    """Return the entry of `PreparedCall.user_functions` for a function that is about to be called, if any."""
    return ((function, function.version()),) if function else ()


def _buffers(call: Call, operands: Sequence[tuple[Any, ParameterKind]]) -> list[BufferRef]:
    """Return operands as buffers. The inputs that are present are bound first, and the workspace last."""
    inputs, buffers = call.inputs, []
    first_output = len(inputs) - inputs.count(None)
    for given, access in operands:
        spec: Any
        if given.io_type is _INPUT:
            number, spec = given.position - inputs[: given.position].count(None), inputs[given.position]
            if access is ParameterKind.OUT:  # an update keeps the elements that it does not write
                access = ParameterKind.INOUT
        elif given.io_type is _OUTPUT:
            number, spec = first_output + given.position, call.outputs[given.position]
        else:
            number, spec = first_output + len(call.outputs), None
        buffers.append(
            BufferRef(number, given.offset, given.nbytes, access, spec.dtype.itemsize if spec else 1)
        )
    return buffers


def _executable(
    context: Context, call: Call, config: LaunchConfig, launches: LaunchList, workspace_size: int
) -> Executable:
    commands = launches.commands
    if context.observer or config.dump:
        inputs, outputs = dump.numbered(call.inputs, call.outputs)
    if context.observer and commands:
        read, written = (
            [
                BufferRef(number, 0, spec.nbytes, access, spec.dtype.itemsize)
                for number, spec in operands.values()
            ]
            for operands, access in ((inputs, ParameterKind.IN), (outputs, ParameterKind.OUT))
        )
        workspace = [BufferRef(len(read) + len(written), 0, workspace_size, ParameterKind.OUT, 1)]
        commands[0].begins_operator = (*read, *written, *(workspace if workspace_size else []))
        commands[-1].completes = tuple(written) if call.definition.knows_shapes_beforehand else ()
        if workspace_size and not written:  # an empty span still tells the observer where the operator ends
            commands[-1].completes = (workspace[0]._replace(nbytes=0),)
    if config.dump:
        outputs = dump.with_updated(inputs, outputs, call.definition.updates)
        commands = dump.with_dump(context, call.definition.op_type, commands, inputs, outputs)
    return Executable(context, commands, launches.cleans)


def _flat_formula(call: Call) -> Callable[..., None]:
    """Return the formula as a function of flat buffers: the inputs that are present, then the outputs."""

    def formula(*buffers: Array) -> None:
        remaining = iter(buffers)
        inputs = [spec and next(remaining).reshape(spec.shape) for spec in call.inputs]
        for position, array in enumerate(inputs):
            if array is not None and position not in call.definition.updates:
                array.flags.writeable = False  # of this view alone
        results = call.definition.compute(inputs, call.attrs, call.outputs, call.preference.mode)
        if len(results) > 1:  # a result may be a view of an input that an earlier output overwrites
            results = [result.copy() for result in results]
        for target, result in zip(remaining, results, strict=True):
            target.reshape(result.shape)[...] = result

    return formula
