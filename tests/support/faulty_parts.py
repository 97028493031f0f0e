"""One planted fault each in an optional part of the contract. Without it, each backend conforms."""

import dataclasses
import itertools
import threading
import time
import weakref
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from conformance.complete_backend import (
    POLL_SECONDS,
    Complete,
    CompleteAdd,
    Device,
    Memory,
    Queue,
    Wait,
    bytes_of,
)
from opdock import plugin


class Planted(NamedTuple):
    check: str
    """The first check of its area that must fail."""
    said: str
    """A part of that check's message."""


FAULTS = {}
"""By the name of the backend. One that ends in `_add` takes no `@od.kernel`."""
BACKENDS = SimpleNamespace()
BOTH = Complete, CompleteAdd


class Bound(list):
    """A batch that a binder has made."""


class MarkingDevice(Device):
    """It lets a faulty queue tell a binder's batches from the others."""

    def prepare_unbound(self, launches):
        binder = super().prepare_unbound(launches)
        return lambda bindings, scalars: Bound(binder(bindings, scalars))


def fails(check, said, bases=BOTH):
    """Return a decorator that makes backends from a faulty device, queue or set of hooks."""

    def register(faulty):
        for base in bases:
            name = faulty.__name__.lower() + "_add" * (base is CompleteAdd)
            FAULTS[name] = Planted(check, said)
            setattr(BACKENDS, name, backend_with(faulty, base))
        return faulty

    return register


def backend_with(faulty, base):
    if issubclass(faulty, Queue):
        faulty = type("FaultyDevice", (MarkingDevice,), {"queue_type": faulty})
    if issubclass(faulty, Device):
        return type("Faulty", (base,), {"device_type": faulty})()
    return type("Faulty", (faulty, base), {})()


# Binders


@fails("binding/a_binder_uses_each_submissions_memory", "bindings[buffer.memory]")
class FirstMemoryKept(Device):
    def prepare_unbound(self, launches):
        binder, tables = super().prepare_unbound(launches), []
        return lambda bindings, scalars: tables.append(bindings) or binder(tables[0], scalars)


@fails("binding/a_binder_uses_each_submissions_memory", "in every launch")
class OnlyFirstLaunchBound(Device):
    def prepare_unbound(self, launches):
        return super().prepare_unbound(launches[:1])


@fails("binding/a_binder_adds_the_bindings_offset_to_the_buffers", "plus its own")
class NoBindingOffset(Device):
    def bind_buffer(self, buffer, bindings):
        return buffer._replace(memory=bindings[buffer.memory][0])


@fails("binding/a_binder_adds_the_bindings_offset_to_the_buffers", "plus its own")
class NoBufferOffset(Device):
    def bind_buffer(self, buffer, bindings):
        return super().bind_buffer(buffer._replace(offset=0), bindings)


@fails("binding/a_binder_replaces_the_listed_scalars_and_no_others", "scalar_positions", [Complete])
class NoScalars(Device):
    def bind(self, unbound, bindings, scalars):
        return super().bind(unbound._replace(scalar_positions=()), bindings, scalars)


@fails("binding/a_binder_replaces_the_listed_scalars_and_no_others", "scalar_positions", [Complete])
class AllScalars(Device):
    def bind(self, unbound, bindings, scalars):
        return super().bind(unbound._replace(scalar_positions=range(0, len(scalars), 8)), bindings, scalars)


@fails("binding/a_binder_keeps_the_tiling_data", "parameter_bytes", [Complete])
class NoTilingData(Device):
    def bind(self, unbound, bindings, scalars):
        launch = super().bind(unbound, bindings, scalars)
        kept = launch.arguments[: unbound.parameter_bytes]
        return launch._replace(arguments=kept.ljust(len(launch.arguments), b"\0"))


@fails("binding/a_binder_keeps_the_tiling_data", "parameter_bytes")
class FirstTilingDataForAll(Device):
    def prepare_unbound(self, launches):
        data = launches[0].launch.arguments[launches[0].parameter_bytes :]

        def with_that_data(each):
            arguments = each.launch.arguments[: each.parameter_bytes] + data
            arguments += each.launch.arguments[len(arguments) :]
            return each._replace(launch=each.launch._replace(arguments=arguments))

        return super().prepare_unbound([with_that_data(each) for each in launches])


@fails("binding/a_binder_keeps_the_blocks_and_the_config", "block_dim and the config", [Complete])
class NoBlockOffset(Device):
    def bind(self, unbound, bindings, scalars):
        launch = super().bind(unbound, bindings, scalars)
        return launch._replace(config=dataclasses.replace(launch.config, block_offset=0))


@fails("binding/a_bound_batch_runs_again_on_any_queue", "use up its batch")
class BatchUsedUp(Queue):
    def run(self, batch):
        has_finished = super().run(batch)
        if isinstance(batch, Bound):
            batch.clear()
        return has_finished


def with_a_ring_of_batches(length):
    def prepare_unbound(self, launches):
        binder, ring = Device.prepare_unbound(self, launches), itertools.cycle([[] for _ in range(length)])

        def bind(bindings, scalars):
            batch = next(ring)
            batch[:] = binder(bindings, scalars)
            return batch

        return bind

    return prepare_unbound


@fails("binding/a_binder_leaves_its_earlier_batches_intact", "arguments of its own")
class OneBatchReused(Device):
    prepare_unbound = with_a_ring_of_batches(1)


@fails("binding/a_binder_leaves_its_earlier_batches_intact", "arguments of its own", [CompleteAdd])
class RingOfBatches(Device):
    prepare_unbound = with_a_ring_of_batches(plugin.QUEUE_DEPTH)


@fails("binding/threads_call_a_binder_at_once", "several threads")
class SharedScratch(Device):
    def prepare_unbound(self, launches):
        binder, scratch = super().prepare_unbound(launches), []

        def bind(bindings, scalars):
            scratch[:] = bindings
            if threading.current_thread() is not threading.main_thread():
                time.sleep(0.002)  # which makes the race certain
            return binder(list(scratch), scalars)

        return bind


@fails("binding/run_if_idle_takes_a_bound_batch", "must run it or give False")
class InlineSkipsBoundBatch(Queue):
    def run_if_idle(self, batch):
        return isinstance(batch, Bound) or super().run_if_idle(batch)


# Copies and fills


def changing_transfers(method, change):
    """Return a device on which this method gets its buffers changed by a function of all of them."""

    def transfer(self, launch, is_cancelled):
        getattr(Device, method)(self, launch._replace(buffers=change(*launch.buffers)), is_cancelled)

    return type("Changing", (Device,), {method: transfer})


def whole_words(*buffers):
    return [each._replace(nbytes=each.nbytes // 4 * 4) for each in buffers]


def rounded_up(*buffers):
    return [each._replace(nbytes=-(-each.nbytes // 16) * 16) for each in buffers]


def aligned(*buffers):
    return [each._replace(offset=each.offset // 4 * 4) for each in buffers]


def short_length(*buffers):
    return [each._replace(nbytes=each.nbytes % 2**22) for each in buffers]


def without_the_rest(method):
    """Return a device whose blocks take equal shares of this transfer, and leave the bytes that are over."""

    def transfer(self, launch, is_cancelled):
        nbytes = launch.buffers[0].nbytes // launch.block_dim * launch.block_dim
        buffers = [each._replace(nbytes=nbytes) for each in launch.buffers]
        getattr(Device, method)(self, launch._replace(buffers=buffers), is_cancelled)

    return type("Sharing", (Device,), {method: transfer})


def going_first(method):
    """Return a device that starts this transfer with its batch, as an engine of its own might."""

    def prepare(self, launches):
        return sorted(launches, key=lambda launch: launch.function != getattr(self, method))

    return type("Hasty", (Device,), {"prepare": prepare})


def plant_in_transfers(method):
    length, blocks, place = (
        f"transfers/a_{method}_{name}"
        for name in ("takes_any_length_and_alignment", "takes_several_blocks", "keeps_its_place_in_a_batch")
    )
    for name, device, check, said in [
        ("whole_words", changing_transfers(method, whole_words), length, "write every byte"),
        ("rounded_up", changing_transfers(method, rounded_up), length, "and no others"),
        ("aligned", changing_transfers(method, aligned), length, "any length and alignment"),
        ("short_length", changing_transfers(method, short_length), length, "nbytes=4194309"),
        ("without_the_rest", without_the_rest(method), blocks, "shares must add up"),
    ]:
        fails(check, said, [CompleteAdd])(type(f"{method}_{name}", (device,), {}))
    fails(place, "after the launch before it")(type(f"{method}_going_first", (going_first(method),), {}))


plant_in_transfers("copy")
plant_in_transfers("fill")


@fails("transfers/a_copy_takes_any_length_and_alignment", "only read it", [CompleteAdd])
class CopyMoves(Device):
    def copy(self, launch, is_cancelled):
        super().copy(launch, is_cancelled)
        bytes_of(launch.buffers[0])[:] = 0


@fails("transfers/a_copy_may_stay_within_one_allocation", "the same memory", [CompleteAdd])
class CopyToItselfSkipped(Device):
    def copy(self, launch, is_cancelled):
        if launch.buffers[0].memory is not launch.buffers[1].memory:
            super().copy(launch, is_cancelled)


@fails("transfers/a_fill_takes_any_byte", "from 0 to 255", [CompleteAdd])
class FillOfSevenBits(Device):
    def fill(self, launch, is_cancelled):
        super().fill(launch, is_cancelled)
        bytes_of(launch.buffers[0])[:] &= 0x7F


# Waits


@fails("waits/a_wait_orders_two_queues", "start nothing behind a wait")
class NoWait(Queue):
    def await_other(self, other, count):
        return True


@fails("waits/a_wait_orders_two_queues", "start nothing behind a wait")
class WaitsForOneTooFew(Queue):
    def prepare_wait(self, other, count):
        return Wait(other, count - 1)


@fails("waits/a_wait_for_finished_batches_finishes", "finish it if")
class WaitsForTheExactCount(Queue):
    def await_other(self, other, count):
        if other.finished > count:
            raise plugin.LaunchError("the count has passed")
        return super().await_other(other, count)


@fails("waits/a_queue_may_wait_for_itself", "its own event")
class SelfWaitRefused(Queue):
    def await_other(self, other, count):
        if other is self:
            raise plugin.LaunchError("a queue that waits for itself would never end")
        return super().await_other(other, count)


@fails("waits/a_wait_fails_if_the_other_queue_fails_first", "fail it with a Fault")
class FailureNotPassedOn(Queue):
    def await_other(self, other, count):
        while other.finished < count and not other.has_ended:
            other.wait(count, POLL_SECONDS)
        return bool(other.fault) or super().await_other(other, count)


@fails("waits/a_wait_fails_if_the_other_queue_fails_first", "launch 0 of its own batch")
class OthersFaultCopied(Queue):
    def run(self, batch):
        has_finished = super().run(batch)
        if isinstance(batch, Wait) and self.fault and batch.other.fault:
            self.fault = self.fault._replace(launch=batch.other.fault.launch)
        return has_finished


@fails("waits/a_failing_wait_leaves_the_batches_before_it_alone", "only in its turn")
class WaitFailsEarly(Queue):
    def run(self, batch):
        is_doomed = any(isinstance(each, Wait) and each.other.fault for each in self.batches)
        return (is_doomed and not isinstance(batch, Wait)) or super().run(batch)


@fails("waits/a_wait_is_not_failed_by_a_later_batch", "whatever became of the queue")
class AnyFailurePassedOn(Queue):
    def await_other(self, other, count):
        if other.fault:
            raise other.fault.error
        return super().await_other(other, count)


@fails("waits/a_wait_fails_if_the_other_queue_is_closed_first", "fail it with a Fault")
class CloseTakenForDone(Queue):
    def await_other(self, other, count):
        try:
            return super().await_other(other, count)
        except plugin.LaunchError:
            if other.fault:
                raise
            return True


@fails("waits/a_wait_outlives_the_other_queue", "closed and dropped")
class OtherQueueNotHeld(Queue):
    def prepare_wait(self, other, count):
        return Wait(weakref.proxy(other), count)


@fails("waits/a_wait_does_not_wait_for_later_batches", "once the other queue is idle", [Complete])
class WaitsUntilIdle(Queue):
    def await_other(self, other, count):
        if other is not self:
            other.wait(len(other.batches), None)
        return super().await_other(other, count)


@fails("waits/a_wait_does_not_hold_up_its_own_close", "give up when its own queue is closed", [Complete])
class CloseHeldUp(Queue):
    def close(self):
        for batch in list(self.batches):
            if isinstance(batch, Wait):
                batch.other.wait(batch.count, None)
        super().close()


@fails("waits/a_wait_does_not_hold_up_its_own_close", "drop both", [CompleteAdd])
class AbandonedWaitCounts(Queue):
    def close(self):
        super().close()
        if not self.fault and any(isinstance(batch, Wait) for batch in self.batches):
            self.finished += 1


# Wrapped memory


@fails("wrapping/wrapping_keeps_the_bytes", "16 modulo 64", [CompleteAdd])
class WrapAssumesAlignment:
    @plugin.hookimpl
    def opdock_wrap(self, data):
        cells = np.frombuffer(data, np.uint8)
        return Memory(np.roll(cells, cells.ctypes.data % plugin.ALIGNMENT))


@fails("wrapping/wrapping_keeps_the_bytes", "must not write to", [CompleteAdd])
class WrapClears:
    @plugin.hookimpl
    def opdock_wrap(self, data):
        (cells := np.frombuffer(data, np.uint8)).fill(0)
        return Memory(cells)


@fails("wrapping/launches_use_wrapped_memory_in_place", "never a copy")
class WrapCopies:
    @plugin.hookimpl
    def opdock_wrap(self, data):
        return Memory(np.frombuffer(data, np.uint8).copy())


@fails("wrapping/queued_transfers_reach_wrapped_memory", "copies and fill")
class FillMissesWrappedMemory(Device):
    def fill(self, launch, is_cancelled):
        if launch.buffers[0].memory.flags.owndata:
            super().fill(launch, is_cancelled)


@fails("wrapping/a_map_of_wrapped_memory_is_the_hosts_own", "missed a write", [CompleteAdd])
class MapCopiesWrappedMemory:
    @plugin.hookimpl
    def opdock_map(self, memory):
        return (memory.cells if memory.cells.flags.owndata else memory.cells.copy()).data


@fails("wrapping/wrapped_memory_goes_back_to_the_host", "stay the host's", [CompleteAdd])
class WrapWritesBack:
    """Closing the device puts back the bytes that wrapped memory of whole cache lines began with."""

    @plugin.hookimpl
    def opdock_wrap(self, device, data):
        cells = np.frombuffer(data, np.uint8)
        device.wrapped = (cells, cells.copy()) if len(cells) % plugin.ALIGNMENT == 0 else None
        return Memory(cells)

    @plugin.hookimpl
    def opdock_close(self, device):
        if wrapped := getattr(device, "wrapped", None):
            np.copyto(*wrapped)


# Resizing


@fails("resizing/a_joined_batch_runs_each_part_in_order", "all its parts in order")
class JoinsBackwards(Device):
    def join(self, batches):
        return super().join(batches[::-1])


@fails("resizing/a_resized_launch_takes_new_counts_and_tiling_data", "own counts and tiling data", [Complete])
class OldTilingDataKept(Device):
    def resized(self, unbound, words):
        split = unbound.parameter_bytes
        return super().resized(unbound, words[:split] + unbound.launch.arguments[split:] + words[-8:])


@fails("resizing/a_resized_launch_takes_a_new_number_of_blocks", "the last word", [Complete])
class OldBlocksKept(Device):
    def resized(self, unbound, words):
        return super().resized(unbound, words[:-8] + unbound.launch.block_dim.to_bytes(8, "little"))


class WrapTouchesPages(CompleteAdd):
    """It pins pages by writing to them what they hold, which ends the process if they are read-only."""

    @plugin.hookimpl
    def opdock_wrap(self, data):
        cells = np.frombuffer(data, np.uint8)
        cells[0] = cells[0]
        return Memory(cells)


wrap_touches_pages = WrapTouchesPages()
