"""Tensors: C-contiguous views of device memory."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from opdock.plugin import ND, ArgumentError, Binding, CheckError, ParameterKind, Status, TensorSpec
from opdock.runtime.context import STALL_SECONDS, DeviceBase
from opdock.runtime.memory import dlpack, transfers
from opdock.runtime.memory.conversion import CopiesItself
from opdock.runtime.memory.leases import Allocation, Lease, Region, failure_in
from opdock.runtime.memory.transfers import Array
from opdock.runtime.support.interrupts import this_thread
from opdock.runtime.support.text import type_name
from opdock.runtime.tensors import interchange
from opdock.runtime.tensors.indexing import select
from opdock.runtime.tensors.specs import as_integers, checked_shape, resolved_shape
from opdock.runtime.tensors.syntax import OPERATIONS, OperatorSyntax


class NoAxisError(ArgumentError, TypeError):
    """A tensor of rank 0 was asked for its length or its rows."""


@lru_cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy computes this in Python each time


@lru_cache(maxsize=4096)
def signature_of(session_id: int, spec: TensorSpec, on_host: bool) -> str:
    """Return a string that is equal for tensors which can stand in for each other in a prepared call.

    It hashes and compares several times as fast as a spec. A prepared call keeps its formats alive.
    """
    return f"{session_id} {on_host} {_name_of(spec.dtype)} {[*map(int, spec.shape)]} {id(spec.format)}"


def tensor_on(device: DeviceBase, allocation: Allocation, spec: TensorSpec, offset: int = 0) -> "Tensor":
    on_host = bool(allocation.lease and allocation.lease.chunk.on_host)
    return Tensor(device, allocation, offset, spec, signature_of(device._context.session_id, spec, on_host))


def owned(device: DeviceBase, tensor: object, role: str, *, on_host: bool = False) -> "Tensor":
    """Return a user's argument if it is a tensor of this device. Only `on_host` allows host memory."""
    if not isinstance(tensor, Tensor):
        raise ArgumentError(
            f"{role} is of type {type_name(tensor)}; give an od.Tensor, such as dev.tensor(array)"
        )
    if tensor._device is not device:
        raise ArgumentError(
            f"{role} belongs to another device ({tensor.device.backend}); each od.open() is a device of "
            "its own, so copy the tensor over with dev.tensor(it)",
            code=Status.WRONG_CONTEXT,
        )
    if not on_host and tensor.on_host:
        raise ArgumentError(
            f"{role} is in host memory, which kernels cannot use; copy it to the device first",
            code=Status.WRONG_MEMORY_TYPE,
        )
    return tensor


class Tensor(OperatorSyntax, CopiesItself):
    """An array in device memory. Make one with a device's `tensor`, `empty`, `zeros` or `from_dlpack`.

    Python's operators work on it as in NumPy, and queue their work on the default stream. Whatever reads
    its values on the host first waits for the work that writes them, and raises if that has failed.
    """

    __slots__ = ("__weakref__", "_allocation", "_device", "_offset", "_signature", "_spec")

    def __init__(
        self, device: DeviceBase, allocation: Allocation, offset: int, spec: TensorSpec, signature: str
    ) -> None:
        self._device = device
        self._allocation = allocation
        self._offset = offset
        self._spec = spec
        self._signature = signature

    @property
    def device(self) -> Any:
        """The `Device` that it belongs to."""
        return self._device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._spec.dtype

    @property
    def format(self) -> str:
        """The name of its storage format: "ND", or that of a backend's private one."""
        return self._spec.format.name

    @property
    def ndim(self) -> int:
        return self._spec.ndim

    @property
    def size(self) -> int:
        return self._spec.size

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

    @property
    def on_host(self) -> bool:
        """Whether it is in host memory, which copies can use but kernels cannot."""
        return self._lease().chunk.on_host

    def __len__(self) -> int:
        if not self.shape:
            raise NoAxisError(f"a tensor of {self._spec} has no length and no rows; use its item()")
        return self.shape[0]

    # Views and copies

    def reshape(self, *shape: int | Sequence[int]) -> "Tensor":
        """Return a view with another shape of as many elements, in which one size may be -1.

        Raises:
            ArgumentError: If the shape holds another number of elements.
        """
        self._require_plain()
        wanted = as_integers(shape[0] if len(shape) == 1 else shape)
        return self._view(0, TensorSpec(checked_shape(resolved_shape(self.shape, wanted)), self.dtype))

    def astype(self, dtype: npt.DTypeLike) -> "Tensor":
        """Return a new tensor with the values converted to a dtype, by the rules of `od.ops.cast`.

        Raises:
            ArgumentError: If no tensor can hold that dtype.
        """
        converted: Tensor = OPERATIONS["astype"](self, dtype)
        return converted

    def copy(self) -> "Tensor":
        """Return a new tensor with the same values, which can be written."""
        copied: Tensor = OPERATIONS["copy"](self)
        return copied

    __copy__ = copy

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tensor cannot be pickled or deep-copied; store its numpy(), or take its copy()")

    @property
    def T(self) -> "Tensor":  # noqa: N802
        """The tensor with its axes reversed: a view if no element moves, and else a read-only copy."""
        if not self.size or sum(extent > 1 for extent in self.shape) < 2:
            return self.reshape(self.shape[::-1])
        return _read_only(OPERATIONS["transpose"](self), "a transpose")

    def __getitem__(self, index: Any) -> "Tensor":
        """Return what a basic index picks: a view if that is contiguous, and else a read-only copy."""
        self._require_plain()
        selection = select(self._spec, index)
        spec = TensorSpec(selection.shape, self.dtype)
        if (first := selection.first_element(self.shape)) is not None:
            return self._view(first * self.dtype.itemsize, spec)
        picked = OPERATIONS["slice"](self, **selection.slice_attributes())
        return _read_only(picked, "indexing that skips or reverses elements")._view(0, spec)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Queue writing a number, or a tensor that broadcasts, to what an index picks as a view."""
        if select(self._spec, index).first_element(self.shape) is None:
            raise ArgumentError(
                f"cannot assign to these elements of {self._spec}, since they are not contiguous; "
                "use od.ops.where or od.ops.scatter_nd"
            )
        OPERATIONS["assign"](self[index], value)

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def _view(self, offset: int, spec: TensorSpec) -> "Tensor":
        return tensor_on(self._device, self._allocation, spec, self._offset + offset)

    # The host

    def numpy(self) -> Array:
        """Return a copy of the contents, once the work that was queued to write them is done."""
        context, region = self._device._context, self._ready(ParameterKind.IN)
        context.host_read(region)
        return transfers.read(context, region, self._spec)

    def item(self) -> Any:
        """Return its one element as a Python bool, int or float. Raise `ArgumentError` for another size."""
        return self._only_element("has no single value; index it first, or use numpy()")

    def __bool__(self) -> bool:
        return bool(
            self._only_element("is neither true nor false; test `is None`, or numpy().any() or .all()")
        )

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(
                f"a tensor of {self._spec} is no index or size; give an integer, or one of rank 0"
            )
        if capture := self._device._context.hazards.capture_of_this_thread():
            raise capture.refusal(
                "a tensor is used as an index or a size, whose value the graph would keep for every run; "
                "use od.ops.gather or od.ops.scatter_nd, or int(tensor) for the value that it has now",
                Status.NOT_CAPTURABLE,
            )
        return int(self)

    def __float__(self) -> float:
        return float(self.item())

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(np.asarray(self == value)))

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    def _only_element(self, problem: str) -> Any:
        if self.size != 1:
            raise ArgumentError(f"a tensor of {self._spec}, with {self.size} elements, {problem}")
        return self.numpy().item()

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError(
                "a tensor becomes an array only by a copy; to share memory use np.from_dlpack"
            )
        return np.asarray(self.numpy(), dtype=dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Export to the host, once queued work on it is done. It shares memory if the backend can map it.

        A read-only tensor is exported as a copy, since torch ignores the flag that forbids writes.
        """
        context, is_read_only = self._device._context, bool(self._allocation.read_only_because)
        shared = (
            None if copy or is_read_only else interchange.export(context, self._ready(ParameterKind.INOUT))
        )
        if shared is not None:
            return dlpack.to_capsule(shared.view(self.dtype).reshape(self.shape), 0, **options)
        if copy is False:
            problem = f"the host cannot address the memory of {self.device.backend}"
            raise BufferError(f"{'the tensor is read-only' if is_read_only else problem}; allow a copy")
        flags = dlpack.IS_COPIED | (dlpack.READ_ONLY if is_read_only and not copy else 0)
        return dlpack.to_capsule(self.numpy(), flags, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU_DEVICE

    def __repr__(self) -> str:
        """Show the values, or why there are none. This raises no failure, and leaves it for a wait."""
        return self._shown(self._spec, self._values_or_reason())

    def _shown(self, spec: object, values: Array | str) -> str:
        head = f"<Tensor {spec} on {self.device.backend}"
        if isinstance(values, str):
            return f"{head}, {values}>"
        text = np.array2string(values.astype(np.float32) if values.dtype.name == "bfloat16" else values)
        return f"{head}:\n{text}>" if "\n" in text else f"{head}: {text}>"

    def _values_or_reason(self) -> Array | str:
        context = self._device._context
        if context.closed_because or not self._allocation.lease:
            return "closed" if context.closed_because else "freed"
        region = self._region(ParameterKind.IN)
        is_captured = any(capture.conflicts_with_host(region) for capture in context.hazards.captures)
        if self._spec.format is not ND or this_thread.serves_a_stream or is_captured:
            return "not readable here"
        patience = STALL_SECONDS if context.may_be_stalled() else None
        if not all(timeline.wait(timeline.last_user(region), patience) for timeline in context.timelines()):
            return "not written yet"
        if failure_in(region.lease.damage, region.start, region.stop):
            return "with no result"
        # The checker is not told of this read, since it would raise its findings here, where they are lost.
        mapped = transfers.mapped(context, region)  # so that only the edges of a large tensor are read
        return (
            transfers.read(context, region, self._spec)
            if mapped is None
            else mapped.view(self.dtype).reshape(self.shape)
        )

    # Lifetime

    def free(self) -> None:
        """Invalidate the tensor and its views now. Work that is already queued still completes.

        Raises:
            CheckError: If it has been freed before.
        """
        self._device._context.check_open()
        if (lease := self._allocation.lease) is None:
            raise CheckError(
                f"double free of a tensor of {self._spec}; free a tensor, or a view of it, only once"
            )
        self._allocation.free()
        self._device._context.pool.note_freed(lease)

    def _lease(self, access: ParameterKind = ParameterKind.IN) -> Lease:
        if (lease := self._allocation.lease) is None:
            raise CheckError(f"use after free of a tensor of {self._spec}; free it after its last use")
        if access is not ParameterKind.IN and (reason := self._allocation.read_only_because):
            raise ArgumentError(f"cannot write to this tensor of {self._spec}, which {reason}")
        return lease

    def _binding(self, access: ParameterKind) -> Binding:
        lease = self._lease(access)
        return lease.chunk.memory, self._offset, lease

    def _region(self, access: ParameterKind, nbytes: int | None = None) -> Region:
        """Return its bytes, or the first `nbytes` of them."""
        stop = self._offset + (self._spec.nbytes if nbytes is None else nbytes)
        return Region(self._lease(access), self._offset, stop, access, self._spec.dtype.itemsize)

    def _ready(self, access: ParameterKind) -> Region:
        """Return its bytes, once the host may access them in this way."""
        context = self._device._context
        context.check_open()
        self._require_plain()
        region = self._region(access)
        context.wait_for_host_access(region)
        return region

    def _require_plain(self) -> None:
        if self._spec.format is not ND:
            raise ArgumentError(
                f"the tensor is in the private format {self.format}; use the one that it was packed from"
            )


def _read_only(copy: Tensor, origin: str) -> Tensor:
    """Refuse writes to a copy that NumPy would have made a view, since they would not reach the original."""
    copy._allocation.read_only_because = (
        f"is a copy that was made by {origin}, so the write would be lost; "
        "write to the original, or make a tensor of its own with astype(its.dtype)"
    )
    return copy
