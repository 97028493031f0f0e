"""Tensors: C-contiguous views of device memory."""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from opdock.plugin import DTYPES, ND, ArgumentError, CheckError, ParameterKind, TensorSpec, dtype_of
from opdock.runtime.execution.commands import Region
from opdock.runtime.memory import dlpack, transfers
from opdock.runtime.memory.conversion import CopiesItself, checked_array
from opdock.runtime.memory.pool import Allocation, Lease
from opdock.runtime.support.call_sites import call_site

if TYPE_CHECKING:
    from opdock.runtime.device import Device

MAX_RANK = 32


def checked_dtype(dtype: npt.DTypeLike) -> np.dtype[Any]:
    try:
        native = _native(dtype_of(dtype))
    except (TypeError, ValueError, SyntaxError):
        native = None
    if native is None:
        raise ArgumentError(f"a tensor cannot hold dtype {dtype}; convert it to one of: {', '.join(DTYPES)}")
    return native


def is_tensor_dtype(dtype: np.dtype[Any]) -> bool:
    return _native(dtype) is not None


@lru_cache
def _native(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    return np.dtype(dtype.name) if dtype.name in DTYPES else None


def checked_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    extents = _integers(shape)
    if len(extents) > MAX_RANK or min(extents, default=0) < 0:
        raise ArgumentError(f"shape is {shape!r}; give at most {MAX_RANK} sizes, none of them negative")
    if math.prod(extent or 1 for extent in extents) >= 2**60 and 0 in extents:
        raise ArgumentError(
            f"shape is {shape!r}; even in an empty tensor the other sizes must multiply to under 2**60"
        )
    return extents


def _integers(shape: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise ArgumentError(f"shape is {shape!r}; give an integer or a sequence of integers") from None


def host_array(data: Any, dtype: npt.DTypeLike | None = None) -> np.ndarray[Any, Any]:
    """Return users' data as a contiguous array that a tensor can hold, by the rules of `checked_array`."""
    array = checked_array(data, None if dtype is None else checked_dtype(dtype))
    checked_shape(array.shape)
    try:
        return np.asarray(array, dtype=checked_dtype(array.dtype), order="C")
    except MemoryError as error:
        raise transfers.host_is_full(array.nbytes) from error


class Tensor(CopiesItself):
    """An array in device memory. Make one with `Device.tensor` or `Device.empty`."""

    __slots__ = ("__weakref__", "_allocation", "_device", "_offset", "_spec")

    def __init__(self, device: "Device", allocation: Allocation, offset: int, spec: TensorSpec) -> None:
        self._device = device
        self._allocation = allocation
        self._offset = offset
        self._spec = spec

    @property
    def device(self) -> "Device":
        return self._device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._spec.dtype

    @property
    def format(self) -> str:
        """ "ND", or the name of a backend's private format."""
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

    def __repr__(self) -> str:
        return f"<Tensor {self._spec} on {self._device.backend}>"

    # Views

    def reshape(self, *shape: int | Sequence[int]) -> "Tensor":
        """A view with another shape. One size may be -1."""
        self._require_plain()
        wanted = _integers(shape[0] if len(shape) == 1 else shape)
        return self._view(0, TensorSpec(resolved_shape(self.shape, wanted), self.dtype))

    def __getitem__(self, index: int | slice) -> "Tensor":
        """A view of one row, or of a contiguous run of rows."""
        self._require_plain()
        try:
            rows = range(self.shape[0])[index]
        except (IndexError, TypeError, ValueError):
            rows = None
        if rows is None or (isinstance(rows, range) and rows.step != 1):
            raise ArgumentError(
                f"cannot index {self._spec} with {index!r}; a view takes an integer in range, or a slice "
                "with step 1, on the first axis. Use od.ops.slice for anything else"
            )
        row = TensorSpec(self.shape[1:], self.dtype)
        if isinstance(rows, int):
            return self._view(rows * row.nbytes, row)
        return self._view(rows.start * row.nbytes, TensorSpec((len(rows), *row.shape), self.dtype))

    __iter__ = None  # else Python would iterate by indexing until an IndexError

    def _view(self, offset: int, spec: TensorSpec) -> "Tensor":
        return Tensor(self._device, self._allocation, self._offset + offset, spec)

    # The host

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy of the contents, once the work that was queued to write them is done."""
        context, region = self._device._context, self._ready(ParameterKind.IN)
        context.host_read(region)
        return transfers.read(context, region, self._spec)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ArgumentError(
                "a tensor becomes an array only by a copy; to share memory use np.from_dlpack"
            )
        return np.asarray(self.numpy(), dtype=dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Export to the host, once queued work on it is done. Shares memory if the backend can map it."""
        region = self._ready(ParameterKind.INOUT)
        mapped = None if copy else transfers.mapped(self._device._context, region)
        if mapped is None and copy is False:
            raise BufferError(f"the host cannot address the memory of {self._device.backend}; allow a copy")
        if mapped is None:
            return dlpack.to_capsule(self.numpy(), is_copy=True, **options)
        shared = _leased(mapped.view(self.dtype).reshape(self.shape), region)
        if observer := self._device._context.observer:
            shared.watch = observer.exported(region.span, _leased(mapped, region), call_site())
        return dlpack.to_capsule(shared, is_copy=False, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU_DEVICE

    # Lifetime

    def free(self) -> None:
        """Invalidate the tensor and its views now. Work that is already queued still completes."""
        self._device._context.check_open()
        if self._allocation.lease is None:
            raise CheckError(
                f"double free of a tensor of {self._spec}; free a tensor, or a view of it, only once"
            )
        self._allocation.free()
        self._device._context.repeats.clear()

    def _lease(self) -> Lease:
        if (lease := self._allocation.lease) is None:
            raise CheckError(f"use after free of a tensor of {self._spec}; free it after its last use")
        return lease

    def _region(self, access: ParameterKind, offset: int = 0, nbytes: int | None = None) -> Region:
        lease, start = self._lease(), self._offset + offset
        stop = start + (self._spec.nbytes if nbytes is None else nbytes)
        return Region(self._allocation, lease, start, stop, access, self._spec.dtype.itemsize)

    def _ready(self, access: ParameterKind) -> Region:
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


class _LeasedArray(np.ndarray[Any, Any]):
    """An exported view, which keeps the pool from reusing its memory."""

    lease: Lease
    watch: object


def _leased(array: np.ndarray[Any, Any], region: Region) -> _LeasedArray:
    view = array.view(_LeasedArray)
    view.lease = region.lease
    return view


def resolved_shape(shape: tuple[int, ...], wanted: Sequence[int]) -> tuple[int, ...]:
    """`wanted` with its -1 filled in, if it holds as many elements as `shape`."""
    size, known = math.prod(shape), math.prod(extent for extent in wanted if extent != -1)
    can_infer = list(wanted).count(-1) == 1 and known > 0
    resolved = tuple(size // known if extent == -1 and can_infer else extent for extent in wanted)
    if min(resolved, default=0) < 0 or math.prod(resolved) != size:
        raise ArgumentError(
            f"cannot reshape {list(shape)} to {list(wanted)}; "
            f"the sizes must multiply to {size}, with at most one -1"
        )
    return checked_shape(resolved)
