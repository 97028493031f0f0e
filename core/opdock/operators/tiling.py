"""Run an implementation's tiling function, check what it gives, and pack the arguments."""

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


def tile(
    call: Call, implementation: Implementation, device: DeviceInfo
) -> tuple[list[tuple[Tiling, Arguments, Request]], int]:
    """Return each launch's tiling, packed arguments and needed kernels, and the workspace's size."""
    given = OpCall(
        tuple(spec and operand(OpIOType.INPUT, i, spec) for i, spec in enumerate(call.inputs)),
        tuple(operand(OpIOType.OUTPUT, i, spec) for i, spec in enumerate(call.outputs)),
        call.attrs,
        device,
    )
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
    used = {
        (operand.io_type, operand.position)
        for tiling in tilings
        for operand in tiling.args
        if isinstance(operand, Operand)
    }
    if unused := [y.position for y in given.outputs if y.size and (y.io_type, y.position) not in used]:
        raise _tiling_error(call, f"gives output {unused[0]} to no kernel; add a launch that writes it")
    # Even an empty piece of workspace needs memory to lie in.
    return launches, max(given.workspace_size, int((OpIOType.WORKSPACE, 0) in used))


def _launch(
    call: Call, implementation: Implementation, tiling: Tiling, device: DeviceInfo
) -> tuple[Tiling, Arguments, Request]:
    def code_of(key: int) -> KernelCode:
        if not is_tiling_key(key) or key not in implementation.kernels:
            raise _tiling_error(
                call, f"chose key {key!r}; it has kernels for {[*map(int, implementation.kernels)]}"
            )
        return implementation.kernels[key].code()

    code = code_of(tiling.key)
    if not isinstance(tiling.args, list | tuple):
        raise _tiling_error(call, "gave args that are no tuple; write a single one as (x,)")
    for block_dim in (tiling.block_dim, tiling.tail_block_dim):
        checked_block_dim(device, code, block_dim)
    args: list[Any] = list(tiling.args)
    arguments = pack(code, args, Operand)
    operands = tuple(args[slot.position] for slot in arguments.slots)
    if any(
        operand.io_type is OpIOType.INPUT and slot.access is not ParameterKind.IN
        for slot, operand in zip(arguments.slots, operands, strict=True)
    ):
        raise _tiling_error(call, f"lets kernel {code.name} write an input; declare that parameter od.In")
    constants = Constants(arguments.data, arguments.placeholders) if tiling.static else None

    def source_of(key: int) -> FunctionSource:
        other = code_of(key)
        if [kind for _, kind in other.parameters] != [kind for _, kind in code.parameters]:
            raise _tiling_error(
                call,
                f"gives the arguments of kernel {code.name} to {other.name} too; "
                "give both the same parameters",
            )
        return FunctionSource(other, arguments.dtypes, constants)

    is_alone = tiling.static or tiling.tail_key is not None or not implementation.one_binary
    sources = {key: source_of(key) for key in ([tiling.key] if is_alone else implementation.kernels)}
    tail = None if tiling.tail_key is None else (tiling.tail_key, source_of(tiling.tail_key))
    return tiling, arguments, Request(sources, tiling.key, tail)


def operand(io_type: OpIOType, position: int, spec: TensorSpec) -> Operand:
    return Operand(io_type, position, *spec, spec.nbytes)


def _tiling_error(call: Call, problem: str) -> ArgumentError:
    return ArgumentError(f"the tiling of {call.definition.op_type} {problem}", code=Status.TILING_ERROR)
