"""An open device."""

import weakref
from collections.abc import Sequence
from types import TracebackType
from typing import Any, get_args

import numpy as np
import numpy.typing as npt

from opdock import backends
from opdock.plugin import ArgumentError, DeviceInfo, Launchable, ParameterKind, TensorSpec
from opdock.runtime.context import Context, FallbackPolicy
from opdock.runtime.launch import pack
from opdock.runtime.stream import Stream
from opdock.runtime.tensor import Tensor, checked_dtype, checked_shape, host_array
from opdock.runtime.work import Work


def open(backend: str | None = None, index: int = 0, *, fallback: FallbackPolicy = "warn") -> "Device":
    """Open a device of the named backend, or else of the one that `OPDOCK_BACKEND` names.

    `fallback` says what happens when an operator has no kernel there: its NumPy formula runs on the
    host ("allow"), does so with one warning ("warn"), or is refused ("error").
    """
    if fallback not in get_args(FallbackPolicy):
        raise ArgumentError(f"fallback is {fallback!r}; choose 'allow', 'warn' or 'error'")
    return Device(Context(backends.Backend(backends.chosen_name(backend)), index), fallback)


class Device:
    """Memory and streams on one device. It closes with its `with` block, or once nothing refers to it."""

    def __init__(self, context: Context, fallback: FallbackPolicy) -> None:
        self._context = context
        self._fallback = fallback
        self._default_timeline = context.new_timeline(self)
        self._default_stream: weakref.ref[Stream] | None = None
        weakref.finalize(self, context.close_when_collected).atexit = False

    @property
    def backend(self) -> str:
        """The backend's name."""
        return self._context.backend.name

    @property
    def info(self) -> DeviceInfo:
        return self._context.info

    @property
    def fallbacks(self) -> dict[str, int]:
        """How many times each op type has been queued as a fallback."""
        return dict(self._context.fallbacks)

    @property
    def default_stream(self) -> Stream:
        """Where work goes unless a stream is named. It never waits for other streams by itself."""
        # A stream holds its device, so the device must not hold the stream.
        stream = self._default_stream() if self._default_stream else None
        if stream is None:
            stream = Stream(self, self._default_timeline)
            self._default_stream = weakref.ref(stream)
        return stream

    def stream(self) -> Stream:
        """A new stream."""
        return Stream(self)

    def empty(self, shape: int | Sequence[int], dtype: npt.DTypeLike = np.float32) -> Tensor:
        """An uninitialised tensor."""
        return self._allocate(TensorSpec(checked_shape(shape), checked_dtype(dtype)))

    def tensor(self, data: Any, dtype: npt.DTypeLike | None = None) -> Tensor:
        """A copy of an array, a nested list or any DLPack object on the host. Complete on return."""
        array = host_array(data, dtype)
        tensor = self._allocate(TensorSpec(array.shape, array.dtype))
        self._context.write(tensor._region(ParameterKind.OUT), array)
        return tensor

    def launch(
        self,
        kernel: Launchable,
        *args: Tensor | float | tuple[int, ...],
        block_dim: int = 1,
        stream: Stream | None = None,
    ) -> None:
        """Queue `block_dim` blocks of a kernel, and return without waiting."""
        self._context.check_open()
        target = self._stream(stream)
        if not hasattr(kernel, "code"):
            raise ArgumentError(f"{kernel!r} is not a kernel; put @od.kernel on its definition")
        code = kernel.code()
        packed = pack(self._context, code, args, block_dim, Tensor)
        regions = tuple(
            self._own(args[slot.position], f"argument {code.parameters[slot.position].name}")._region(
                slot.access
            )
            for slot in packed.slots
        )
        target._submit(Work([packed.bind(self._context, regions)], self._context.scheduler))

    def synchronize(self) -> None:
        """Wait for every stream, and raise if any work failed."""
        self._context.check_open()
        self._context.drain()
        self._context.report_failures()

    def close(self) -> None:
        """Wait for every stream, then invalidate all tensors and streams. Safe to repeat."""
        self._context.close()

    def __enter__(self) -> "Device":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._context.cancel()
        self.close()

    def __repr__(self) -> str:
        return f"<Device {self.backend}: {self.info.name}>"

    def _allocate(self, spec: TensorSpec) -> Tensor:
        return Tensor(self, self._context.allocate(spec.nbytes), 0, spec)

    def _own(self, tensor: object, role: str) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise ArgumentError(
                f"{role} is of type {type(tensor).__name__}; give a tensor, such as dev.tensor(array)"
            )
        if tensor._device is not self:
            raise ArgumentError(
                f"{role} belongs to another device ({tensor._device.backend}); each od.open() is a device of "
                "its own, so copy the tensor over with dev.tensor(it)",
                code=107003,
            )
        return tensor

    def _stream(self, stream: Stream | None) -> Stream:
        if stream is None:
            return self.default_stream
        if not isinstance(stream, Stream) or stream._device is not self:
            raise ArgumentError(f"stream is {stream!r}; give one from this device's stream()", code=107003)
        return stream
