"""A backend with every optional part of the queues' contract, written from the docs in plain Python.

The core cannot address its memory. `complete` borrows the interpreter of `cpu_ref` for `@od.kernel`, and
`complete_add` has only an Add in a language of its own.
"""

import dataclasses
import struct
import threading
import time
from typing import NamedTuple

import numpy as np

import opdock_cpu_ref
from opdock import plugin

POLL_SECONDS = 0.002


class Memory:
    """What the core holds for an allocation, or for wrapped bytes."""

    def __init__(self, cells):
        self.cells = cells


class Wait(NamedTuple):
    """A batch that waits for another queue."""

    other: "Queue"
    count: int


class Queue:
    """A thread that runs batches, each of which is a list of launches or a `Wait`."""

    def __init__(self, device):
        self.device = device
        self.batches = []
        self.finished = 0
        self.fault = self.held_fault = None
        self.is_closing = self.has_ended = False
        self.changed = threading.Condition()
        self.thread = threading.Thread(target=self.serve, daemon=True)
        self.thread.start()

    def submit(self, batch):
        with self.changed:
            self.batches.append(batch)
            self.changed.notify_all()

    def wait(self, count, timeout):
        with self.changed:
            self.changed.wait_for(lambda: self.finished >= count or self.has_ended, timeout)
            return self.fault or self.finished

    def close(self):
        with self.changed:
            self.is_closing = True
            self.changed.notify_all()
        self.thread.join()

    def run_if_idle(self, batch):
        if self.finished < len(self.batches) or self.has_ended:
            return False
        try:
            self.device.run(batch[0])
        except Exception:
            return False
        return True

    def run_if_brief(self, batch):
        """It keeps no times, and takes any batch of a few launches for brief."""
        if self.finished < len(self.batches) or self.has_ended or len(batch) > 3:
            return False
        if self.run(batch):
            return True
        self.held_fault, self.fault = self.fault, None
        return False

    def prepare_wait(self, other, count):
        return Wait(other, count)

    def serve(self):
        while not self.has_ended:
            with self.changed:
                self.changed.wait_for(lambda: self.finished < len(self.batches) or self.is_closing)
            has_finished = not self.is_closing and self.run(self.batches[self.finished])
            with self.changed:
                if has_finished:
                    self.batches[self.finished] = None
                    self.finished += 1
                self.has_ended = not has_finished
                self.changed.notify_all()

    def run(self, batch):
        """Run a batch, and return whether it has finished."""
        if self.held_fault:
            self.fault = self.held_fault
            return False
        number = 0
        try:
            if isinstance(batch, Wait):
                return self.await_other(*batch)
            for number in range(len(batch)):
                self.device.run(batch[number])
        except Exception as error:
            self.fault = plugin.Fault(self.finished, number, error)
        return not self.fault

    def await_other(self, other, count):
        """Return True once the other queue has reached the count, or False if this one is closed first."""
        while not self.is_closing:
            other.wait(count, POLL_SECONDS)
            has_ended = other.has_ended  # first, since it may finish the batch and end in between
            if other.finished >= count:
                return True
            if has_ended:
                raise plugin.LaunchError("the queue that it waited for has stopped")
        return False


class Device:
    """An open device, which is also its own scheduler."""

    queue_type = Queue

    def __init__(self):
        self.interpreter = opdock_cpu_ref.backend.opdock_open()

    def create_queue(self):
        return self.queue_type(self)

    def prepare(self, launches):
        return list(launches)

    def prepare_timed(self, launches, times):
        def timed(launch, row):
            def function(*arguments):
                start = time.monotonic_ns()
                launch.function(*arguments)
                row[:] = start, time.monotonic_ns()

            return launch._replace(function=function)

        return list(map(timed, launches, times))

    def prepare_unbound(self, launches):
        return lambda bindings, scalars: [self.bind(each, bindings, scalars) for each in launches]

    def bind(self, unbound, bindings, scalars):
        """Do what `UnboundLaunch.bound` does, so that the kit compares two ways to one launch."""
        arguments = bytearray(unbound.launch.arguments)
        for at in unbound.scalar_positions:
            arguments[at : at + 8] = scalars[at : at + 8]
        buffers = tuple(self.bind_buffer(buffer, bindings) for buffer in unbound.launch.buffers)
        return unbound.launch._replace(arguments=bytes(arguments), buffers=buffers)

    def bind_buffer(self, buffer, bindings):
        memory, offset, _ = bindings[buffer.memory]
        return buffer._replace(memory=memory, offset=offset + buffer.offset)

    def prepare_resizable(self, unbound):
        return lambda bindings, words: [self.bind(self.resized(unbound, words), bindings, b"")]

    def resized(self, unbound, words):
        launch, arguments, blocks = unbound.launch, words[:-8], word_at(words, len(words) - 8)
        buffers = tuple(
            x._replace(
                nbytes=x.nbytes // (word_at(launch.arguments, x.slot + 8) or 1) * word_at(words, x.slot + 8)
            )
            for x in launch.buffers
        )
        config = dataclasses.replace(launch.config, total_blocks=blocks)
        resized = launch._replace(arguments=arguments, block_dim=blocks, buffers=buffers, config=config)
        return unbound._replace(launch=resized, scalar_positions=())

    def join(self, batches):
        return [launch for batch in batches for launch in batch]

    def copy_function(self):
        return self.copy

    def fill_function(self):
        return self.fill

    def copy(self, launch, is_cancelled):
        source, target = map(bytes_of, launch.buffers)
        for share in self.shares(launch):
            target[share] = source[share]

    def fill(self, launch, is_cancelled):
        (target,), (_, _, byte) = map(bytes_of, launch.buffers), struct.unpack("<3q", launch.arguments)
        for share in self.shares(launch):
            target[share] = byte

    def shares(self, launch):
        """Return the bytes of a transfer that each of its blocks takes."""
        nbytes, blocks = launch.buffers[0].nbytes, launch.block_dim
        return [slice(nbytes * block // blocks, nbytes * (block + 1) // blocks) for block in range(blocks)]

    def run(self, launch):
        buffers = tuple(buffer._replace(memory=buffer.memory.cells) for buffer in launch.buffers)
        launch.function(launch._replace(buffers=buffers), lambda: False)


def word_at(data, at):
    return int.from_bytes(data[at : at + 8], "little")


def bytes_of(buffer):
    return buffer.memory[buffer.offset : buffer.offset + buffer.nbytes]


class Complete:
    device_type = Device
    kernel_form = plugin.PYTHON_FORM

    @plugin.hookimpl
    def opdock_describe(self):
        width = plugin.requested_vector_width() or plugin.native_vector_width()
        device = plugin.DeviceInfo(name="complete", memory_bytes=2**28, cores=3, vector_width=width)
        return plugin.BackendInfo(api_version=1, devices=[device], kernel_forms=[self.kernel_form])

    @plugin.hookimpl
    def opdock_open(self):
        return self.device_type()

    @plugin.hookimpl
    def opdock_scheduler(self, device):
        return device

    @plugin.hookimpl
    def opdock_alloc(self, nbytes):
        return Memory(np.full(nbytes, 0xFF, np.uint8))

    @plugin.hookimpl
    def opdock_wrap(self, data):
        return Memory(np.frombuffer(data, np.uint8))

    @plugin.hookimpl
    def opdock_write(self, memory, offset, data):
        memory.cells[offset : offset + len(data)] = data

    @plugin.hookimpl
    def opdock_read(self, memory, offset, out):
        out[:] = memory.cells[offset : offset + len(out)].data

    @plugin.hookimpl
    def opdock_load_kernel(self, device, kernel, dtypes):
        return opdock_cpu_ref.backend.opdock_load_kernel(device.interpreter, kernel, dtypes)


def add(a, a_shape, b, b_shape, y):
    with np.errstate(all="ignore"):
        y[:] = (a.reshape(a_shape) + b.reshape(b_shape)).ravel()


def tile_add(call):
    (a, b), (y,) = call.inputs, call.outputs
    return [plugin.Tiling(block_dim=1, args=(a, a.shape, b, b.shape, y))]


class CompleteAdd(Complete):
    kernel_form = "numpy"

    @plugin.hookimpl
    def opdock_load_kernel(self, kernel, dtypes):
        signature, body = kernel.signature(dtypes), kernel.body

        def run(launch, is_cancelled):
            start = time.perf_counter()
            body(*(np.frombuffer(x.memory, x.dtype, x.size, x.offset) for x in signature.unpack(launch)))
            if 0 < launch.config.timeout < time.perf_counter() - start:
                raise launch.config.overrun()

        return run

    @plugin.hookimpl
    def opdock_register_ops(self, registry):
        inputs = [
            plugin.Parameter(name, plugin.ParameterKind.IN) for name in ("a", "a_shape", "b", "b_shape")
        ]
        kernel = plugin.KernelCode(
            "numpy", "add", (*inputs, plugin.Parameter("y", plugin.ParameterKind.OUT)), add
        )
        registry.add(
            plugin.Implementation(op_type="Add", dtypes=["float32"], kernels={0: kernel}, tiling=tile_add)
        )


class DecliningQueue(Queue):
    def prepare_wait(self, other, count):
        return None


class DecliningDevice(Device):
    queue_type = DecliningQueue
    join = None  # with prepare_resizable alone, it is no ResizingScheduler
    prepare_unbound = prepare_resizable = copy_function = fill_function = lambda *_: None


class Declining(CompleteAdd):
    """It has every optional method, and each leaves the work to the core."""

    device_type = DecliningDevice

    @plugin.hookimpl
    def opdock_wrap(self, data):
        return None


complete, complete_add, declining = Complete(), CompleteAdd(), Declining()
