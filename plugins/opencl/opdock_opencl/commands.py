"""Turn launches of kernels into commands that any queue can enqueue."""

import struct
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from opdock import plugin
from opdock.kernels import emit

WORD_BYTES = 8
_LONG, _INT = struct.Struct("q"), struct.Struct("i")


class Position(NamedTuple):
    """Where a command is enqueued."""

    queue: cl.CommandQueue
    fault_record: cl.Buffer
    batch: int
    launch: int


class Command(NamedTuple):
    """A launch, with its arguments on the device."""

    enqueue: Callable[[Position], cl.Event]
    config: plugin.LaunchConfig
    entry: emit.Entry
    """It explains the kernel's failures."""


class KernelFunction:
    """The function handle of a kernel."""

    def __init__(self, context: cl.Context, kernel: cl.Kernel, entry: emit.Entry) -> None:
        self._context = context
        self._kernel = kernel
        self._entry = entry
        self._lock = threading.Lock()  # an OpenCL kernel holds its arguments until it is enqueued

    def command(self, launch: plugin.Launch) -> Command:
        """Return a launch as a command."""
        # A view may start at any element, and a sub-buffer may not, so each slot gets an offset.
        words = np.frombuffer(launch.arguments or bytes(WORD_BYTES), np.int64).copy()
        for buffer in launch.buffers:
            words[buffer.slot // WORD_BYTES] = buffer.offset
        for tiling_data in launch.placeholders:
            words[tiling_data.slot // WORD_BYTES] = tiling_data.offset
        arguments = cl.Buffer(
            self._context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=words
        )
        memories = {each.slot: each.memory for each in launch.buffers}
        memories |= {each.slot: arguments for each in launch.placeholders}
        config, entry = launch.config, self._entry
        # Local memory that a kernel never takes would still keep other blocks off a GPU's core.
        local_bytes = entry.exchange_bytes + min(config.local_memory_size, entry.most_local_bytes)
        parameters = [
            *(arguments, _LONG.pack(config.block_offset), _LONG.pack(config.total_blocks)),
            *(cl.LocalMemory(local_bytes), _LONG.pack(config.local_memory_size)),
            *(memories[slot] for slot in sorted(memories)),
        ]
        sizes = (launch.block_dim * entry.threads,), (entry.threads,)

        def enqueue(at: Position) -> cl.Event:
            given = at.fault_record, _LONG.pack(at.batch), _INT.pack(at.launch), *parameters
            with self._lock:
                # A binary's kernels all get the arguments of the one that reads the most shapes.
                for number in range(self._kernel.num_args):
                    self._kernel.set_arg(number, given[number])
                return cl.enqueue_nd_range_kernel(at.queue, self._kernel, *sizes)

        return Command(enqueue, config, entry)
