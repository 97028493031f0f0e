"""An open device."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from traceback import format_exception
from types import TracebackType
from typing import Any, TypeVar, get_args

import numpy as np
import numpy.typing as npt

from opdock import backends
from opdock.kernels.binaries.files import package_folders
from opdock.plugin import (
    ArgumentError,
    DeviceInfo,
    Error,
    Launchable,
    LaunchConfig,
    OpImplMode,
    ParameterKind,
    Status,
    TensorSpec,
)
from opdock.plugin.errors import is_interrupt
from opdock.plugin.host import MAX_THREADS
from opdock.plugin.modes import checked_deterministic, checked_mode
from opdock.runtime import process
from opdock.runtime.context import Context, DeviceBase, FallbackPolicy
from opdock.runtime.launching.binary import Binary, Kernels
from opdock.runtime.launching.kernel_launches import kernel_listing, launch_kernel
from opdock.runtime.loading.binary_store import Registration
from opdock.runtime.memory import transfers
from opdock.runtime.memory.pool import MemoryStats
from opdock.runtime.scheduling.tasks import checked_timeout
from opdock.runtime.streams import copies
from opdock.runtime.streams.events import expired
from opdock.runtime.streams.stream import Stream, timeline_of
from opdock.runtime.support.interrupts import WithCleanup, shielded
from opdock.runtime.tensors import interchange
from opdock.runtime.tensors.specs import checked_dtype, checked_shape, host_array
from opdock.runtime.tensors.tensor import Tensor, tensor_on
from opdock.runtime.tracing.dump import DumpData, Dumper, DumpMode
from opdock.runtime.tracing.profiler import Profiler
from opdock.runtime.tracing.profiles import Profile

T = TypeVar("T")


def open(
    backend: str | None = None,
    index: int = 0,
    *,
    fallback: FallbackPolicy = "warn",
    impl_mode: OpImplMode | str = OpImplMode.DEFAULT,
    deterministic: bool = False,
    threads: int | None = None,
) -> "Device":
    """Open a device.

    Args:
        backend: The backend's name. By default it is that in `OPDOCK_BACKEND`, or else "cpu_ref".
        index: Which of the backend's devices to open.
        fallback: What happens when an operator has no kernel there: its NumPy formula runs on the host
            ("allow"), does so with one warning ("warn"), or is refused ("error").
        impl_mode: The mode of every model, and of every operator call that does not give its own.
        deterministic: Whether those must give the same bits on every run.
        threads: How many threads share a kernel's blocks, from 1 to 1,024. By default the backend chooses.

    Returns:
        A device with memory and streams of its own.

    Raises:
        ArgumentError: If an argument is wrong.
        BackendError: If the backend is unknown or broken.
        UnsupportedError: If `threads` is given, and the backend cannot choose that.
    """
    if fallback not in get_args(FallbackPolicy):
        raise ArgumentError(f"fallback is {fallback!r}; choose 'allow', 'warn' or 'error'")
    is_count = isinstance(threads, int | np.integer) and not isinstance(threads, bool)
    if threads is not None and not (is_count and 1 <= threads <= MAX_THREADS):
        raise ArgumentError(
            f"threads is {threads!r}; give an integer from 1 to {MAX_THREADS}, or leave it out"
        )
    preferences = checked_mode(impl_mode), checked_deterministic(deterministic)
    chosen = backends.Backend(backends.chosen_name(backend))
    shielded(chosen.load)  # an interrupt can leave the packages that it imports half loaded for good
    return Device(Context(chosen, index, threads and int(threads)), fallback, *preferences)


class Device(DeviceBase):
    """Memory and streams on one device. It closes with its `with` block, or once nothing refers to it."""

    def __init__(
        self, context: Context, fallback: FallbackPolicy, impl_mode: OpImplMode, deterministic: bool
    ) -> None:
        self._context = context
        self._fallback = fallback
        self._impl_mode = impl_mode
        self._deterministic = deterministic
        self._package_folders = package_folders()
        self._default_timeline = context.new_timeline(self)
        self._default_stream: weakref.ref[Stream] | None = None
        process.watch(self, context)

    @property
    def backend(self) -> str:
        """The backend's name."""
        return self._context.backend.name

    @property
    def index(self) -> int:
        return self._context.index

    @property
    def info(self) -> DeviceInfo:
        return self._context.info

    @property
    def impl_mode(self) -> OpImplMode:
        return self._impl_mode

    @property
    def deterministic(self) -> bool:
        return self._deterministic

    @property
    def fallbacks(self) -> dict[str, int]:
        """How many times each op type has been queued as a fallback."""
        return dict(self._context.fallbacks)

    @property
    def default_stream(self) -> Stream:
        """The stream that work goes to unless one is named. It never waits for other streams by itself."""
        # A stream holds its device, so the device must not hold the stream.
        stream = self._default_stream() if self._default_stream else None
        if stream is None:
            stream = Stream(self, self._default_timeline)
            self._default_stream = weakref.ref(stream)
        return stream

    def stream(self) -> Stream:
        """Return a new stream."""
        return Stream(self)

    # Memory

    def empty(
        self, shape: int | Sequence[int], dtype: npt.DTypeLike = np.float32, *, on_host: bool = False
    ) -> Tensor:
        """Return an uninitialised tensor, in device memory or in host memory that streams can copy.

        Raises:
            ArgumentError: If no tensor can have this shape or dtype.
            OutOfMemoryError: If there is no room.
        """
        context, spec = self._context, TensorSpec(checked_shape(shape), checked_dtype(dtype))
        context.check_open()
        if not on_host:
            return tensor_on(self, context.allocate(spec.nbytes), spec)
        try:
            return tensor_on(self, context.allocate_on_host(spec.nbytes), spec)
        except (MemoryError, ValueError) as error:
            raise transfers.host_is_full(spec.nbytes) from error

    def zeros(self, shape: int | Sequence[int], dtype: npt.DTypeLike = np.float32) -> Tensor:
        """Return a tensor of zeros, which is complete on return. It raises as `empty` does."""
        return self.full(shape, 0, checked_dtype(dtype))

    def ones(self, shape: int | Sequence[int], dtype: npt.DTypeLike = np.float32) -> Tensor:
        """Return a tensor of ones, which is complete on return. It raises as `empty` does."""
        return self.full(shape, 1, checked_dtype(dtype))

    def full(self, shape: int | Sequence[int], value: Any, dtype: npt.DTypeLike | None = None) -> Tensor:
        """Return a tensor in which every element is one number, which is converted as by `tensor`.

        Without a dtype, a Python float gives float32, an int gives int64, and others give their own.

        Raises:
            ArgumentError: If the dtype does not hold the value, or no tensor can have this shape or dtype.
            OutOfMemoryError: If there is no room.
        """
        default = {float: np.float32, int: np.int64}.get(type(value))
        element = host_array(value, default if dtype is None else dtype)
        if element.ndim:
            raise ArgumentError(f"value has shape {list(element.shape)}; give one number, or use dev.tensor")
        tensor = self.empty(shape, element.dtype)
        region = tensor._region(ParameterKind.OUT)
        self._context.host_write(region, None, lambda: transfers.fill(self._context, region, element.flat[0]))
        for capture in self._context.hazards.captures:
            capture.note_filled_once(region.lease)
        return tensor

    def tensor(self, data: Any, dtype: npt.DTypeLike | None = None, *, on_host: bool = False) -> Tensor:
        """Return a copy of an array, a nested list or a DLPack object, which is complete on return.

        Args:
            data: The values.
            dtype: What to convert them to, which may round them to a float. By default it is their own.
            on_host: Whether the tensor is in host memory, which streams can copy but kernels cannot use.

        Raises:
            ArgumentError: If the data is no array of numbers, or a value would change in any other way.
            OutOfMemoryError: If there is no room.
        """
        array = host_array(data, dtype)
        tensor = self.empty(array.shape, array.dtype, on_host=on_host)
        region = tensor._region(ParameterKind.OUT)
        self._context.host_write(region, None, lambda: transfers.write(self._context, region, array))
        return tensor

    def from_dlpack(self, producer: Any) -> Tensor:
        """Return a tensor that shares the memory of a NumPy array, a torch tensor or another DLPack object.

        It keeps that memory alive. The producer knows nothing of streams, so wait for the work on the tensor
        before you use the producer again.

        Raises:
            ArgumentError: If the memory is not on the host, contiguous and aligned; a `BufferError` too.
            UnsupportedError: If the backend's kernels cannot use the host's memory.
        """
        self._context.check_open()
        if isinstance(producer, Tensor) and producer._device is self and not producer.on_host:
            return producer.reshape(producer.shape)
        array = interchange.shared_array(producer)
        if not array.size:
            return self.empty(array.shape, array.dtype)
        allocation, offset = interchange.import_memory(self._context, producer, array)
        return tensor_on(self, allocation, TensorSpec(array.shape, checked_dtype(array.dtype)), offset)

    def copy(self, target: Tensor | np.ndarray[Any, Any], source: Tensor | npt.ArrayLike) -> None:
        """Copy now, after the queued work that uses those bytes. The source may be on another device.

        Raises:
            ArgumentError: If the shapes or dtypes differ, or the target is read-only.
        """
        if isinstance(target, np.ndarray):
            copies.checked_source(self, target, source)
            np.copyto(target, np.asarray(source))
        else:
            copies.copy(self, target, source, None)

    def memset(self, tensor: Tensor, byte: int) -> None:
        """Set every byte of a tensor to a value from 0 to 255 now, after the queued work that uses it.

        Raises:
            ArgumentError: If the value is no byte, or the tensor is read-only or another device's.
        """
        copies.memset(self, tensor, byte, None)

    def memory_stats(self) -> MemoryStats:
        """Return how much device memory is in use and reserved."""
        self._context.check_open()
        self._context.constants.clear()  # so that only the user's own memory counts
        self._context.poll()
        return self._context.pool.stats()

    def set_memory_limit(self, nbytes: int | None) -> None:
        """Reserve no more than this from now on, and give idle memory back. None is the device's size.

        Raises:
            ArgumentError: If the limit is negative or above the device's size.
        """
        total = self.memory_stats().total
        if not isinstance(nbytes, int | np.integer | None) or not 0 <= (nbytes or 0) <= total:
            raise ArgumentError(f"the memory limit is {nbytes!r}; give bytes from 0 to {total}, or None")
        self._context.pool.limit = total if nbytes is None else int(nbytes)
        self._context.pool.trim()

    # Launches

    def launch(
        self,
        kernel: Launchable,
        *args: Tensor | float | tuple[int, ...],
        block_dim: int = 1,
        stream: Stream | None = None,
        config: LaunchConfig | None = None,
        **keywords: Tensor | float | tuple[int, ...],
    ) -> None:
        """Queue a kernel, and return without waiting.

        Args:
            kernel: An `@od.kernel`, or one in the backend's own language.
            *args: A tensor or a number for each parameter. An `od.In` also takes a tuple of integers.
            block_dim: The number of blocks.
            stream: Where it goes, by default the device's default stream.
            config: The launch's options.
            **keywords: The kernel's arguments that are given by name.

        Raises:
            ArgumentError: If an argument does not fit its parameter.
            CompileError: If the kernel is outside the kernel language.
            UnsupportedError: If it needs a part of the language that the backend lacks.
        """
        self._context.check_open()
        launch_kernel(self, timeline_of(self, stream), kernel, args, keywords, block_dim, config)

    def inspect(
        self,
        kernel: Launchable,
        /,
        *args: Tensor | float | tuple[int, ...],
        stage: str = "ir",
        **keywords: Tensor | float | tuple[int, ...],
    ) -> str:
        """Return the text of what a kernel is compiled to. Nothing is launched.

        Args:
            kernel: An `@od.kernel`.
            *args: Its arguments, as for `launch`. Only their dtypes count.
            stage: "ir", or one that the backend's compiler has. `numba_fast` has "llvm" and "asm".
            **keywords: Its arguments that are given by name.

        Raises:
            ArgumentError: If an argument does not fit its parameter.
            CompileError: If the kernel is outside the kernel language.
            UnsupportedError: If the backend has no such stage, or the kernel is in another language.
        """
        self._context.check_open()
        return kernel_listing(self, kernel, args, keywords, stage)

    def load(self, kernels: Kernels) -> Binary:
        """Return a binary of these kernels, by tiling key or else numbered from 0, as they are now.

        Raises:
            ArgumentError: If an item is no kernel, or a key is no unsigned 64-bit integer.
        """
        self._context.check_open()
        return Binary(self, kernels)

    @property
    def binaries(self) -> list[Registration]:
        """The binaries that are loaded now, each with its key and its number of references."""
        self._context.check_open()
        self._context.poll()
        return self._context.binaries.registrations()

    def clear_plan_cache(self) -> None:
        """Forget earlier calls and launches, so that binaries which nothing else holds are unloaded."""
        self._context.check_open()
        self._context.calls.entries.clear()
        self._context.poll()

    def dump(
        self, folder: str | os.PathLike[str], *, mode: DumpMode = "all", data: DumpData = "tensor"
    ) -> AbstractContextManager[list[Path]]:
        """Write a file for each marked launch that is queued inside the block, even if the block raises.

        Args:
            folder: Where the files go. It is made if it is missing.
            mode: Which tensors to dump: "input", "output" or "all".
            data: "tensor" for the arrays with their statistics, or "stats" for those alone.

        Returns:
            A context manager that gives the list of the files.
        """
        context = self._context
        context.check_open()
        dumper = Dumper(context, folder, mode, data)

        def start() -> None:
            if context.dumper:
                raise ArgumentError("the device is dumping already; end that `with` block first")
            context.dumper = dumper

        def stop() -> None:
            if context.dumper is dumper:
                context.dumper = None

        return WithCleanup(self._recording(start, dumper.files), stop)

    def profile(self) -> AbstractContextManager[Profile]:
        """Time the launches and copies that are queued inside the block, on any stream.

        Returns:
            A context manager that gives the profile, which is filled once the block has waited for them.
        """
        context, profile, profiler = self._context, Profile(), Profiler(self._context)

        def start() -> None:
            if context.profiler:
                raise ArgumentError("the device has a profile open already; end that `with` block first")
            profiler.start()
            context.profiler = profiler

        def stop() -> None:
            if context.profiler is profiler:
                context.profiler = None
                profile.records += profiler.records()

        return WithCleanup(self._recording(start, profile), stop)

    @contextmanager
    def _recording(self, start: Callable[[], None], result: T) -> Iterator[T]:
        """Run the block of a dump or a profile between two waits for the device."""
        self._drain(None)
        with self._context.lock:
            start()
        try:
            yield result
        except Exception as error:
            if not is_interrupt(error):  # a failure of the work is left for a later wait to raise
                self._context.drain_unless_stalled()
            raise
        self.synchronize()

    # Waiting and closing

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for every stream, for at most `timeout` seconds, and raise if any work failed."""
        self._context.check_open()
        awaited = self._context.tails()
        self._drain(checked_timeout(timeout))
        self._context.report_failures(awaited, are_owed_too=True)
        self._context.binaries.unload_dropped()

    def _drain(self, timeout: float | None) -> None:
        self._context.check_open()
        if capture := self._context.hazards.capture_of_this_thread():
            raise capture.refusal(
                "cannot synchronize a device during its capture; end the capture first",
                Status.STREAM_CAPTURED,
            )
        if not self._context.synchronize(timeout):
            raise expired("the device did not finish", timeout, Status.STREAM_SYNC_TIMEOUT)

    def close(self) -> None:
        """Wait for every stream, then invalidate all tensors and streams. Safe to repeat."""
        if not self._context.closed_because:
            self._context.check_open()
            process.close(self._context)

    def __enter__(self) -> "Device":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt) and not self._context.closed_because:
            process.abandon(self._context)
        try:
            self.close()
        except Error as failure:
            if error:  # which the failure's own cause would hide
                failure.add_note(
                    f"Before that, the block raised:\n{''.join(format_exception(error)).rstrip()}"
                )
            raise

    def __repr__(self) -> str:
        return f"<Device {self.backend}: {self.info.name}>"


def require_device_or_none(device: object) -> None:
    """Raise `ArgumentError` unless an optional `device` argument is a device or is left out."""
    if not isinstance(device, Device | None):
        raise ArgumentError(f"device is {device!r}; give one from od.open()")
