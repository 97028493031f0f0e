"""Run an implementation's tiling function, check what it gives, and pack the arguments."""

from copy import deepcopy
from typing import Any

import numpy as np

from opdock.operators.calls import Call
from opdock.plugin import (
    ArgumentError,
    Constants,
    DeviceInfo,
    Error,
    FunctionSource,
    Implementation,
    KernelCode,
    OpCall,
    Operand,
    OpIOType,
    ParameterKind,
    Status,
    TensorSpec,
    Tiling,
)
from opdock.plugin.errors import is_interrupt
from opdock.runtime.launching.arguments import Arguments, checked_block_dim, pack
from opdock.runtime.launching.binary import is_tiling_key
from opdock.runtime.loading.loader import Request

_INPUT, _OUTPUT, _IN = OpIOType.INPUT, OpIOType.OUTPUT, ParameterKind.IN
"""Reading a member from its enum is slow, and a model comes here for each new size."""


def tile(
    call: Call, implementation: Implementation, device: DeviceInfo
) -> tuple[list[tuple[Tiling, Arguments, Request]], int]:
    """Return each launch's tiling, packed arguments and needed kernels, and the workspace's size."""
    given = tiling_input(call, device)
    if implementation.choices:
        given.choice = deepcopy(implementation.choices[call.choice or 0])
    if not call.definition.knows_shapes_beforehand:
        given.shapes = given.workspace(sum(spec.ndim for spec in call.outputs), np.int64)
    try:
        tilings = implementation.tiling(given)
    except Exception as error:
        if isinstance(error, Error) or is_interrupt(error):
            raise
        raise _tiling_error(call, f"raised {type(error).__name__}: {error}") from error
    if not isinstance(tilings, list | tuple) or not all(isinstance(tiling, Tiling) for tiling in tilings):
        raise _tiling_error(call, f"gave {tilings!r}; return a list of od.Tiling, one for each launch")
    launches = [_launch(call, implementation, tiling, device) for tiling in tilings]
    written, uses_workspace = set(), False
    for tiling, arguments, request in launches:
        for position, _, access in arguments.slots:
            used: Any = tiling.args[position]
            if used.io_type is _OUTPUT:
                written.add(used.position)
            elif used.io_type is not _INPUT:
                uses_workspace = True
            elif access is not _IN and used.position not in call.definition.updates:
                name = request.sources[request.key].kernel.name
                raise _undeclared_write(call, name, used.position)
    for output in given.outputs:
        if output.position not in written and output.size:
            raise _tiling_error(
                call, f"gives output {output.position} to no kernel; add a launch that writes it"
            )
    # Even an empty piece of workspace needs memory to lie in.
    return launches, max(given.workspace_size, int(uses_workspace))


def each_choice(call: Call, implementation: Implementation) -> list[Call]:
    """Return the call with each of an implementation's choices in turn, or alone if that has none."""
    return [call._replace(choice=number) for number in range(len(implementation.choices))] or [call]


def tiling_input(call: Call, device: DeviceInfo) -> OpCall:
    """Return what a tiling function is given for a call."""
    return OpCall(
        tuple([spec and operand(_INPUT, i, spec) for i, spec in enumerate(call.inputs)]),
        tuple([operand(_OUTPUT, i, spec) for i, spec in enumerate(call.outputs)]),
        call.attrs,
        device,
    )


def _launch(
    call: Call, implementation: Implementation, tiling: Tiling, device: DeviceInfo
) -> tuple[Tiling, Arguments, Request]:
    code = _code_of(call, implementation, tiling.key)
    if not isinstance(tiling.args, tuple | list):
        raise _tiling_error(call, "gave args that are no tuple; write a single one as (x,)")
    checked_block_dim(device, code, tiling.block_dim)
    if tiling.tail_key is not None:
        keys_in_binary = [tiling.tail_key]
    elif implementation.one_binary and not tiling.static:
        keys_in_binary = list(implementation.kernels)
    else:
        keys_in_binary = []
    others = {key: _code_of(call, implementation, key) for key in keys_in_binary}
    for other in others.values():
        if _own_kinds(other) != _own_kinds(code):
            raise _tiling_error(
                call,
                f"gives the arguments of kernel {code.name} to {other.name} too; "
                "give both the same parameters",
            )
    # Shapes come last, so a kernel that reads none can take the arguments of one that does.
    arguments = pack(
        max([code, *others.values()], key=lambda each: len(each.parameters)), tiling.args, Operand
    )
    constants = Constants(arguments.data, arguments.placeholders) if tiling.static else None

    def source_of(each: KernelCode) -> FunctionSource:
        return FunctionSource(each, arguments.dtypes[: len(each.parameters)], constants)

    sources = {tiling.key: source_of(code)}
    if tiling.tail_key is not None:
        checked_block_dim(device, code, tiling.tail_block_dim)
        return (
            tiling,
            arguments,
            Request(sources, tiling.key, (tiling.tail_key, source_of(others[tiling.tail_key]))),
        )
    sources |= {key: source_of(other) for key, other in others.items()}
    return tiling, arguments, Request(sources, tiling.key)


def _own_kinds(code: KernelCode) -> list[ParameterKind]:
    return [parameter.kind for parameter in code.parameters if not parameter.shape_of]


def _code_of(call: Call, implementation: Implementation, key: int) -> KernelCode:
    if not is_tiling_key(key) or key not in implementation.kernels:
        raise _tiling_error(
            call, f"chose key {key!r}; it has kernels for {[*map(int, implementation.kernels)]}"
        )
    return implementation.kernels[key].code()


def operand(io_type: OpIOType, position: int, spec: TensorSpec) -> Operand:
    """Return what stands for a tensor of this spec in a tiling function."""
    shape, dtype, format = spec
    return Operand(io_type, position, shape, dtype, format, format.stored_size(shape) * dtype.itemsize)


def _undeclared_write(call: Call, kernel_name: str, position: int) -> ArgumentError:
    names = call.definition.input_names
    name = names[position] if position < len(names) else f"number {position}"
    return _tiling_error(
        call,
        f"lets kernel {kernel_name} write an input, {name}; declare that parameter od.In, "
        "or name the input in od.operator(..., updates=[...])",
    )


def _tiling_error(call: Call, problem: str) -> ArgumentError:
    return ArgumentError(f"the tiling of {call.definition.op_type} {problem}", code=Status.TILING_ERROR)
