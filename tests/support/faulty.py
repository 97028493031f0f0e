"""Backends with one planted fault each. Without it, each is `opaque` or the scaffold, which conform."""

import contextlib
import ctypes
import dataclasses
import threading
import time
from types import SimpleNamespace

import numpy as np

from opdock import plugin
from opdock.cli.scaffold import backend as scaffold
from opdock_cpu_ref.sdma import LateEngine
from support.backends import LazyQueue, Opaque, OpaqueDevice

FIRST_FAILURES = {}
"""By backend: the first check of its area that must fail, and how."""
BACKENDS = SimpleNamespace()


def fails(check, outcome="wrong"):
    def register(make):
        FIRST_FAILURES[make.__name__.lower()] = check, outcome
        setattr(BACKENDS, make.__name__.lower(), make())
        return make

    return register


@fails("memory/allocations_do_not_overlap")
class Overlap(Opaque):
    """An allocation of 3 x 64 bytes shares its last 64 with the next."""

    @plugin.hookimpl
    def opdock_alloc(self, device, nbytes):
        number = super().opdock_alloc(device, nbytes)
        if nbytes == 64 and len(device.arrays.get(number - 1, ())) == 192:
            device.arrays[number] = device.arrays[number - 1][-64:]
        return number


@fails("memory/gives_back_what_was_written")
class ShortCopy(Opaque):
    @plugin.hookimpl
    def opdock_write(self, device, memory, offset, data):
        super().opdock_write(device, memory, offset, data[:4096])


@fails("memory/reads_at_an_offset")
class IgnoredReadOffset(Opaque):
    @plugin.hookimpl
    def opdock_read(self, device, memory, offset, out):
        super().opdock_read(device, memory, 0, out)


@fails("memory/writes_at_an_offset_and_no_further")
class IgnoredWriteOffset(Opaque):
    @plugin.hookimpl
    def opdock_write(self, device, memory, offset, data):
        super().opdock_write(device, memory, 0, data)


@fails("memory/a_free_spares_the_others")
class EarlyFree(Opaque):
    """A free also releases the next allocation, whose bytes are then lost."""

    @plugin.hookimpl
    def opdock_free(self, device, memory):
        device.arrays.get(memory + 1, np.empty(0)).fill(0)
        super().opdock_free(device, memory)


def opaque_with(**methods):
    device = type("FaultyDevice", (OpaqueDevice,), methods)
    return type("Faulty", (Opaque,), {"opdock_open": plugin.hookimpl(lambda self: device())})()


def changing_launches(change):
    return opaque_with(prepare=lambda self, launches: [change(launch) for launch in launches])


def with_queues(**methods):
    return opaque_with(create_queue=lambda self: type("FaultyQueue", (LazyQueue,), methods)(self))


def configured(**changes):
    return changing_launches(
        lambda launch: launch._replace(config=dataclasses.replace(launch.config, **changes))
    )


@fails("launch/every_block_runs_once")
def dropped_last_block():
    return changing_launches(lambda launch: launch._replace(block_dim=max(launch.block_dim - 1, 1)))


@fails("launch/every_block_runs_once", "hung")
def hang():
    return with_queues(wait=lambda *_: threading.Event().wait())


@fails("launch/every_block_runs_once", "crashed")
def crash():
    return with_queues(submit=lambda *_: (print("chatter\n" * 99, flush=True), ctypes.string_at(0)))


@fails("launch/block_offset_and_total_blocks")
def ignored_block_offset():
    return configured(block_offset=0)


@fails("launch/buffers_have_their_offset_size_and_dtype")
def ignored_buffer_offset():
    return changing_launches(
        lambda launch: launch._replace(buffers=tuple(each._replace(offset=0) for each in launch.buffers))
    )


def scaffold_with(**changes):
    hooks = {name: hook for name, hook in vars(scaffold).items() if name.startswith("opdock_")}
    implementation = dataclasses.replace(scaffold.IMPLEMENTATIONS[0], **changes)
    hooks["opdock_register_ops"] = plugin.hookimpl(lambda registry: registry.add(implementation))
    return type("Faulty", (), {name: staticmethod(hook) for name, hook in hooks.items()})()


@fails("op_types/every_op_type_is_an_operators")
def misspelt_op_type():
    return scaffold_with(op_type="add")


@fails("operators/Add")
def wrong_tail():
    def add(index, count, *buffers):
        y = buffers[-1]
        scaffold.add(index, count, *buffers)
        y[max(y.size // 16 * 16, 16) :] = 0

    return scaffold_with(kernels={0: dataclasses.replace(scaffold.ADD, body=add)})


@fails("order/a_stream_runs_in_order")
def reordered():
    def submit(self, batch):
        self.batches.insert(
            self.finished if len(self.batches) - self.finished > 20 else len(self.batches), batch
        )

    return with_queues(submit=submit)


@fails("order/events_order_streams")
def ignored_event():
    """A wait by another stream's thread returns at once."""

    def wait(self, count, timeout):
        waiter = threading.current_thread()
        if waiter.name.startswith("opdock-") and len(self.batches) == 6 and not self.finished:
            return count
        return LazyQueue.wait(self, count, timeout)

    return with_queues(wait=wait)


@fails("order/a_graph_replays_on_any_stream")
def graph_freed_after_one_run():
    def run_next(self):
        batch = self.batches[self.finished]
        LazyQueue.run_next(self)
        if len(batch) > 2:
            batch.clear()

    return with_queues(run_next=run_next)


@fails("order/a_queue_counts_its_finished_batches")
def count_of_the_asked_only():
    def wait(self, count, timeout):
        progress = LazyQueue.wait(self, count, timeout)
        return min(progress, count) if isinstance(progress, int) and count == 1 and not timeout else progress

    return with_queues(wait=wait)


@fails("order/a_submit_and_a_poll_do_not_wait")
def blocking_submit():
    def submit(self, batch):
        LazyQueue.submit(self, batch)
        self.wait(len(self.batches), 1)

    return with_queues(submit=submit)


def run_inline(queue, batch):
    """Whether it ran without failing."""
    try:
        for launch in batch:
            queue.device.run(launch)
    except plugin.Error:
        return False
    return True


def is_idle(queue):
    return queue.finished == len(queue.batches)


@fails("order/run_if_idle_runs_at_once_and_overtakes_nothing")
def inline_overtakes():
    return with_queues(run_if_idle=run_inline)


@fails("order/run_if_idle_runs_at_once_and_overtakes_nothing")
def inline_runs_nothing():
    return with_queues(run_if_idle=lambda self, batch: is_idle(self))


@fails("order/run_if_idle_runs_at_once_and_overtakes_nothing")
def inline_runs_and_declines():
    return with_queues(run_if_idle=lambda self, batch: is_idle(self) and not run_inline(self, batch))


@fails("order/run_if_brief_runs_all_launches_and_overtakes_nothing")
def brief_work_overtakes():
    return with_queues(run_if_brief=run_inline)


@fails("order/run_if_brief_runs_all_launches_and_overtakes_nothing")
def brief_work_ends_after_one_launch():
    return with_queues(run_if_brief=lambda self, batch: is_idle(self) and run_inline(self, batch[:1]))


@fails("failures/a_batch_that_fails_in_run_if_brief_does_not_run_again")
def failed_brief_work_runs_again():
    return with_queues(run_if_brief=lambda self, batch: is_idle(self) and run_inline(self, batch))


@fails("order/a_timed_batch_gives_each_launch_its_times")
def wrong_clock():
    def prepare_timed(self, launches, times):
        times[:] = time.time_ns()
        return list(launches)

    return opaque_with(prepare_timed=prepare_timed)


@fails("lifetimes/a_queue_closes_only_once_nothing_runs")
def hasty_close():
    return with_queues(close=lambda self: setattr(self, "closed", True))


@fails("lifetimes/a_closed_queue_still_answers_a_wait")
def forgetful_close():
    return with_queues(wait=lambda self, *arguments: 0 if self.closed else LazyQueue.wait(self, *arguments))


@fails("failures/a_queue_keeps_its_fault")
def fault_lost_on_close():
    return with_queues(close=lambda self: (LazyQueue.close(self), setattr(self, "fault", None)))


@fails("failures/run_if_idle_gives_false_for_a_failure")
def inline_swallows_failure():
    return with_queues(run_if_idle=lambda self, batch: is_idle(self) and (run_inline(self, batch) or True))


@fails("failures/a_failing_block_is_reported")
def swallowed_error():
    def run(self, launch):
        with contextlib.suppress(plugin.Error):
            OpaqueDevice.run(self, launch)

    return opaque_with(run=run)


@fails("failures/a_launch_that_overruns_its_timeout_fails")
def ignored_timeout():
    return configured(timeout=0)


class _Engine(LateEngine):
    def __init__(self, spoil):
        super().__init__()
        self._spoil = spoil

    def wait(self, channel, left, timeout):
        self._spoil(self, channel)
        super().wait(channel, left, timeout)


@fails("sdma/has_all_three_hooks")
class NoQuery(Opaque):
    @plugin.hookimpl
    def opdock_sdma_open(self):
        return LateEngine()


@fails("sdma/the_table_describes_every_channel")
class SharedRing(Opaque, plugin.HostSdma):
    @plugin.hookimpl
    def opdock_sdma_open(self):
        engine = LateEngine()
        engine.streams["sq_id"][47] = 0
        return engine


@fails("sdma/copies_land_whole_and_no_further")
class ShortLength(Opaque, plugin.HostSdma):
    """It reads only 16 bits of a descriptor's length."""

    @plugin.hookimpl
    def opdock_sdma_open(self):
        def spoil(engine, channel):
            engine.rings["length"][channel] &= 0xFFFF

        return _Engine(spoil)
