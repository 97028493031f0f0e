"""Reach the PEs of one host through memory that they all map."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opdock.plugin import AtomicOp, BackendError, Primitives, Shortcuts, Status, sdma
from opdock.runtime.device import Device
from opdock.runtime.support.call_sites import warn_of_fallback
from opdock.shmem import segments
from opdock.shmem.checks import Array
from opdock.shmem.sdma.channels import Channel, SdmaChannels
from opdock.shmem.sdma.query import ready_channels
from opdock.shmem.transports.base import Barrier, Signal
from opdock.shmem.transports.locked_primitives import LockedPrimitives


class SharedMemory:
    """The transport on one host. Non-blocking transfers use the backend's SDMA channels if it has any."""

    def __init__(self, descriptor: int, me: int, n_pes: int, device: Device, timeout: float | None) -> None:
        context = device._context
        native = context.backend.call("opdock_shmem_primitives", device=context.handle)
        self.me, self.n_pes, self.mapped = me, n_pes, range(n_pes)
        self._segments = segments.map_memory(descriptor, n_pes)
        self.segment: Array = self._segments[me]
        self._is_native = native is not None
        self._primitives: Primitives = native or LockedPrimitives(descriptor)
        self.address, self._copy, self._atomic = (
            self._primitives.address,
            self._primitives.copy,
            self._primitives.atomic,
        )
        self._bases = [self.address(segment) for segment in self._segments]
        self._device, self._timeout = device, timeout
        self._channels: SdmaChannels | None = None
        self._lacks_channels = False
        self._setting_up = threading.Lock()
        self._used_channels: dict[int, Channel] = {}

    def shortcuts(self, live: dict[int, Any]) -> Shortcuts:
        return self._primitives.shortcuts([base - self._bases[self.me] for base in self._bases], live)

    def segment_of(self, pe: int) -> Array:
        return np.asarray(self._segments[pe])

    def put(self, pe: int, offset: int, source: Array, nbytes: int, ctx_id: int = 0) -> None:
        self._copy(self._bases[pe] + offset, self.address(source), nbytes)

    def get(self, pe: int, offset: int, target: Array, nbytes: int) -> None:
        self._copy(self.address(target), self._bases[pe] + offset, nbytes)

    def put_strided(self, pe: int, offset: int, stride: int, source: Array, ctx_id: int = 0) -> None:
        np.ndarray(source.shape, source.dtype, self._segments[pe], offset, (stride,))[:] = source
        self.refresh()

    def get_strided(self, pe: int, offset: int, stride: int, target: Array) -> None:
        target[:] = np.ndarray(target.shape, target.dtype, self._segments[pe], offset, (stride,))
        self.refresh()

    def put_signal(
        self, pe: int, offset: int, source: Array, nbytes: int, signal: Signal, ctx_id: int = 0
    ) -> None:
        self.put(pe, offset, source, nbytes)
        self.atomic(pe, signal.offset, signal.op, 8, signal.value)

    def start_put(
        self, pe: int, offset: int, source: Array, nbytes: int, signal: Signal | None, ctx_id: int
    ) -> None:
        channel = self._start_copy(self._bases[pe] + offset, self.address(source), nbytes, source, ctx_id)
        if signal and channel and self._is_native:
            channel.post_word(self._bases[pe] + signal.offset, signal.value, adds=signal.op is AtomicOp.ADD)
        elif signal:  # an engine cannot take the lock that makes the core's own atomics atomic
            self.quiet(ctx_id)
            self.atomic(pe, signal.offset, signal.op, 8, signal.value)

    def start_get(self, pe: int, offset: int, target: Array, nbytes: int, ctx_id: int) -> None:
        self._start_copy(self.address(target), self._bases[pe] + offset, nbytes, target, ctx_id)

    def atomic(
        self, pe: int, offset: int, op: int, nbytes: int, value: int, expected: int = 0, ctx_id: int = 0
    ) -> int:
        return self._atomic(op, self._bases[pe] + offset, nbytes, value, expected)

    def quiet(self, ctx_id: int) -> None:
        if self._used_channels and (channel := self._used_channels.get(ctx_id % sdma.CHANNELS)):
            channel.quiet()

    fence = quiet

    @property
    def active_ctx_ids(self) -> list[int]:
        return list(self._used_channels)

    @property
    def is_busy(self) -> bool:
        return any(channel.pending for channel in list(self._used_channels.values()))

    def refresh(self) -> None:
        self.atomic(self.me, segments.FENCE_WORD, AtomicOp.FETCH, 8, 0)

    def barrier(self, members: Sequence[int], slot: int) -> Barrier:
        table = np.array([self._bases[pe] + segments.TEAMS + slot * segments.TEAM_BYTES for pe in members])
        arrive = partial(self._primitives.barrier, self.address(table), len(members), members.index(self.me))
        vars(arrive)["table"] = table  # keeps the table alive, since `arrive` has only its address
        return Barrier(arrive)

    def reduce(
        self,
        op: str,
        dtype: np.dtype[np.generic],
        members: Sequence[int],
        target: int,
        source: int,
        count: int,
    ) -> bool:
        targets, sources = ([self._bases[pe] + offset for pe in members] for offset in (target, source))
        return self._primitives.reduce(op, dtype, targets, sources, count)

    def close(self) -> None:
        if self._channels:
            self._channels.close()

    def prepare_channels(self) -> None:
        with self._setting_up:
            if self._channels or self._lacks_channels:
                return
            try:
                self._channels = ready_channels(self._device, self._timeout)
            except BackendError as error:
                if error.code != Status.SDMA_NO_ENTRY_POINT:
                    raise
                self._lacks_channels = True
                warn_of_fallback(f"non-blocking transfers are host copies, since {error}")

    def _start_copy(self, target: int, source: int, nbytes: int, held: Array, ctx_id: int) -> Channel | None:
        """Post a copy and return its channel. With no channels, copy at once and return None."""
        if (channel := self._used_channels.get(ctx_id := ctx_id % sdma.CHANNELS)) is None:
            self.prepare_channels()
            if not self._channels:
                self._device._context.fallbacks["SdmaCopy"] += 1
                self._copy(target, source, nbytes)
                return None
            channel = self._used_channels[ctx_id] = self._channels._channel(ctx_id)
        channel.post(target, source, nbytes, held)
        return channel
