"""Copies and fills, checked once, that can run at once or as a step of a stream."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opdock.plugin import ArgumentError, ParameterKind, Status, StepKind, TensorSpec
from opdock.runtime.context import Context
from opdock.runtime.execution.commands import COPY, MEMSET, Region, Step
from opdock.runtime.memory import transfers
from opdock.runtime.tensors.tensor import Tensor, host_array

if TYPE_CHECKING:
    from opdock.runtime.device import Device


class Transfer(NamedTuple):
    name: str
    move: Callable[[], None]
    regions: tuple[tuple[Context, Region], ...]

    def run_now(self) -> None:
        """After the queued work that it conflicts with."""
        for context, region in self.regions:
            context.wait_for_host_access(region)
        sources = [(context, region) for context, region in self.regions if region.access is ParameterKind.IN]
        targets = [
            (context, region) for context, region in self.regions if region.access is ParameterKind.OUT
        ]
        # Within one backend, a copy passes on whatever its source holds. It is no use of the values.
        is_internal = bool(sources and targets) and sources[0][0].backend.name == targets[0][0].backend.name
        for context, region in () if is_internal else sources:
            context.host_read(region)
        if not targets:
            self.move()
        for context, region in targets:
            context.host_write(region, sources[0][1] if is_internal else None, self.move)
            region.allocation.mark_written(region.start, region.stop)

    def as_step(self) -> Step:
        regions = tuple(region for _, region in self.regions)
        return Step(
            self.name,
            lambda task: self.move(),
            regions,
            kind=StepKind.COPY if len(regions) == 2 else StepKind.OTHER,
        )


def copy(device: "Device", target: Any, source: Any, *, is_queued: bool) -> Transfer:
    context = device._context
    context.check_open()
    if isinstance(target, np.ndarray):
        return _to_array(
            context, target, device._own(source, "the source of a copy to an array", on_host=True)
        )
    written = device._own(target, "the target of a copy", on_host=True)._region(ParameterKind.OUT)
    if not isinstance(source, Tensor):
        array = host_array(source)
        _require_alike(target._spec, TensorSpec(array.shape, array.dtype))
        kept = array.copy() if is_queued else array  # the caller may edit its array at once
        return Transfer(COPY, lambda: transfers.write(context, written, kept), ((context, written),))
    _require_alike(target._spec, source._spec)
    if is_queued and source.device is not device:
        raise ArgumentError(
            "the source of a queued copy belongs to another device; copy between devices with dev.copy",
            code=Status.WRONG_CONTEXT,
        )
    theirs, read = source.device._context, source._region(ParameterKind.IN)
    theirs.check_open()
    dtype = source.dtype
    return Transfer(
        COPY,
        lambda: transfers.copy(context, written, theirs, read, dtype),
        ((theirs, read), (context, written)),
    )


def _to_array(context: Context, target: transfers.Array, source: Tensor) -> Transfer:
    _require_alike(TensorSpec(target.shape, target.dtype), source._spec)
    if not target.flags.writeable:
        raise ArgumentError("the target of a copy is a read-only array; give a writable one")
    read, spec = source._region(ParameterKind.IN), source._spec
    return Transfer(COPY, lambda: np.copyto(target, transfers.read(context, read, spec)), ((context, read),))


def memset(device: "Device", tensor: Tensor, byte: int) -> Transfer:
    context = device._context
    context.check_open()
    if not isinstance(byte, int | np.integer) or not 0 <= byte <= 255:
        raise ArgumentError(f"memset's value is {byte!r}; it sets every byte, so give one from 0 to 255")
    region = device._own(tensor, "the target of a memset", on_host=True)._region(ParameterKind.OUT)
    element = np.uint8(min(byte, 1) if tensor.dtype.kind == "b" else byte)  # on a device, true is 1
    return Transfer(MEMSET, lambda: transfers.fill(context, region, element), ((context, region),))


def _require_alike(target: TensorSpec, source: TensorSpec) -> None:
    if target != source:
        raise ArgumentError(f"cannot copy {source} into {target}; shape and dtype must be equal")
