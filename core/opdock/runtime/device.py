"""An open device."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar, get_args

import numpy as np
import numpy.typing as npt

from opdock import backends
from opdock.kernels import HostKernel
from opdock.kernels.binaries.files import package_folders
from opdock.plugin import (
    ArgumentError,
    DeviceInfo,
    Launchable,
    LaunchConfig,
    OpImplMode,
    ParameterKind,
    Status,
    TensorSpec,
)
from opdock.plugin.errors import is_interrupt
from opdock.plugin.modes import checked_deterministic, checked_mode
from opdock.runtime import process
from opdock.runtime.context import Context, FallbackPolicy
from opdock.runtime.execution.commands import Label, Work
from opdock.runtime.execution.kernel_launches import (
    PackedLaunch,
    checked_block_dim,
    checked_config,
    dumped,
    pack,
)
from opdock.runtime.launching.binary import Binary, Kernels
from opdock.runtime.loading.binary_store import Registration
from opdock.runtime.loading.loader import for_launch
from opdock.runtime.memory import transfers
from opdock.runtime.memory.pool import MemoryStats
from opdock.runtime.scheduling.tasks import checked_timeout
from opdock.runtime.streams import copies
from opdock.runtime.streams.events import expired
from opdock.runtime.streams.stream import Stream
from opdock.runtime.support.interrupts import WithCleanup, shielded, this_thread
from opdock.runtime.support.text import type_name
from opdock.runtime.tensors.tensor import Tensor, checked_dtype, checked_shape, host_array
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
) -> "Device":
    """Open a device of the named backend, or else of the one that `OPDOCK_BACKEND` names.

    `fallback` says what happens when an operator has no kernel there: its NumPy formula runs on the
    host ("allow"), does so with one warning ("warn"), or is refused ("error"). `impl_mode` and
    `deterministic` hold for every model, and for every operator call that does not give its own.
    """
    if fallback not in get_args(FallbackPolicy):
        raise ArgumentError(f"fallback is {fallback!r}; choose 'allow', 'warn' or 'error'")
    preferences = checked_mode(impl_mode), checked_deterministic(deterministic)
    chosen = backends.Backend(backends.chosen_name(backend))
    shielded(chosen.load)  # an interrupt can leave the packages that it imports half loaded for good
    return Device(Context(chosen, index), fallback, *preferences)


class Device:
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

    # Memory

    def empty(
        self, shape: int | Sequence[int], dtype: npt.DTypeLike = np.float32, *, on_host: bool = False
    ) -> Tensor:
        """An uninitialised tensor, in device memory or in host memory that streams can copy to and from."""
        spec = TensorSpec(checked_shape(shape), checked_dtype(dtype))
        if not on_host:
            return self._allocate(spec)
        self._context.check_open()
        try:
            return Tensor(self, self._context.allocate_on_host(spec.nbytes), 0, spec)
        except (MemoryError, ValueError) as error:
            raise transfers.host_is_full(spec.nbytes) from error

    def tensor(self, data: Any, dtype: npt.DTypeLike | None = None, *, on_host: bool = False) -> Tensor:
        """A copy of an array, a nested list or any DLPack object on the host. Complete on return."""
        array = host_array(data, dtype)
        tensor = self.empty(array.shape, array.dtype, on_host=on_host)
        region = tensor._region(ParameterKind.OUT)
        self._context.host_write(region, None, lambda: transfers.write(self._context, region, array))
        return tensor

    def copy(self, target: Tensor | np.ndarray[Any, Any], source: Tensor | npt.ArrayLike) -> None:
        """Copy now, after the queued work that uses those bytes. The source may be on another device."""
        copies.copy(self, target, source, is_queued=False).run_now()

    def memset(self, tensor: Tensor, byte: int) -> None:
        """Set every byte of a tensor now, after the queued work that uses it."""
        copies.memset(self, tensor, byte).run_now()

    def memory_stats(self) -> MemoryStats:
        self._context.check_open()
        self._context.poll()
        return self._context.pool.stats()

    def set_memory_limit(self, nbytes: int | None) -> None:
        """Reserve no more than this from now on, and give idle memory back. None is the device's size."""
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
    ) -> None:
        """Queue `block_dim` blocks of a kernel, and return without waiting."""
        context = self._context
        context.check_open()
        target, config = self._stream(stream), checked_config(config)
        if isinstance(kernel, HostKernel):
            raise ArgumentError(
                f"{kernel!r} has no blocks; give it to an operator's implement_on_host, "
                f"or launch dev.load([kernel]).host_function(op_type, {kernel.name!r})"
            )
        if not hasattr(kernel, "code"):
            raise ArgumentError(f"{kernel!r} is not a kernel; put @od.kernel on its definition")
        code = kernel.code()
        block_dim = checked_block_dim(context.info, code, block_dim)
        arguments = pack(code, args, Tensor)
        tensors = {
            slot: self._own(args[slot.position], f"argument {code.parameters[slot.position].name}")
            for slot in arguments.slots
        }
        packed = PackedLaunch(
            f"kernel {code.name}",
            Label(None, code.name),
            for_launch(self, code, arguments.dtypes),
            block_dim,
            arguments,
        )
        regions = tuple(tensor._region(slot.access) for slot, tensor in tensors.items())
        target._queue(*dumped(context, code, packed.steps(context, regions, config), tensors, config))

    def load(self, kernels: Kernels) -> Binary:
        """A binary of these kernels, by tiling key or else numbered from 0, as they are now."""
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
        self._context.forget_calls()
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
        dumper = Dumper(folder, mode, data)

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
        context, profile, profiler = self._context, Profile(), Profiler(self._context.scheduler)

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
        self._context.report_failures(awaited)
        self._context.binaries.unload_dropped()

    def _drain(self, timeout: float | None) -> None:
        self._context.check_open()
        for capture in self._context.hazards.captures:
            if capture.thread is threading.current_thread():
                raise capture.refusal(
                    "cannot synchronize a device during its capture; end the capture first",
                    Status.STREAM_CAPTURED,
                )
        if not self._context.synchronize(timeout):
            raise expired("the device did not finish", timeout, Status.STREAM_SYNC_TIMEOUT)

    def close(self) -> None:
        """Wait for every stream, then invalidate all tensors and streams. Safe to repeat."""
        if not self._context.closed_because:
            self._context.refuse_stream_thread()
            process.close(self._context)

    def __enter__(self) -> "Device":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt) and not self._context.closed_because:
            process.abandon(self._context)
        self.close()

    def __repr__(self) -> str:
        return f"<Device {self.backend}: {self.info.name}>"

    def _allocate(self, spec: TensorSpec) -> Tensor:
        return Tensor(self, self._context.allocate(spec.nbytes), 0, spec)

    def _own(self, tensor: object, role: str, *, on_host: bool = False) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise ArgumentError(
                f"{role} is of type {type_name(tensor)}; give an od.Tensor, such as dev.tensor(array)"
            )
        if tensor._device is not self:
            raise ArgumentError(
                f"{role} belongs to another device ({tensor._device.backend}); each od.open() is a device of "
                "its own, so copy the tensor over with dev.tensor(it)",
                code=Status.WRONG_CONTEXT,
            )
        if not on_host and tensor.on_host:
            raise ArgumentError(
                f"{role} is in host memory, which kernels cannot use; copy it to the device first",
                code=Status.WRONG_MEMORY_TYPE,
            )
        return tensor

    def _resubmit(self, work: Work, stream: Stream | None) -> None:
        """Queue work that may have run before. This is the path of every replay, so it is kept short."""
        context = self._context
        if not (context.closed_because or context.profiler or this_thread.serves_a_stream):
            if stream is None:
                if self._default_timeline.resubmit(work):
                    return
            elif not self._stream(stream)._capture and stream._timeline.resubmit(work):
                return
        self._stream(stream)._submit(work)

    def _stream(self, stream: Stream | None) -> Stream:
        if stream is None:
            return self.default_stream
        if not isinstance(stream, Stream) or stream._device is not self:
            raise ArgumentError(
                f"stream is {stream!r}; give one from this device's stream()", code=Status.WRONG_CONTEXT
            )
        return stream
