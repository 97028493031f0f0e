"""Batches in the form that a queue's thread reads: a table of launches, and then their arguments."""

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock import plugin
from opdock_numba_fast import abi, fast_calls, linker

_launch_count = struct.Struct("<q").unpack_from


class Batch(bytearray):
    """A batch that was packed in Python."""

    held: object = None
    """Other memory whose address it has."""


class _Template(np.ndarray[Any, Any]):
    """The words from which the native `bind` makes batches."""

    held: object
    """The image and the tiling data, whose addresses it has."""


def address_of(memory: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def packed(launches: Sequence[plugin.Launch], times: Any = None) -> Batch:
    """Return a batch with every slot filled in."""
    batch, starts = _image(launches, [launch.arguments for launch in launches], times)
    base = address_of(batch)
    for number, (launch, start) in enumerate(zip(launches, starts, strict=True)):
        struct.pack_into("<Q", batch, _arguments_field(number), base + start)
        for buffer in launch.buffers:
            address = np.frombuffer(buffer.memory, np.uint8).ctypes.data  # it may be read-only
            struct.pack_into("<Q", batch, start + buffer.slot, address + buffer.offset)
        for inline in launch.placeholders:
            struct.pack_into("<Q", batch, start + inline.slot, base + start + inline.offset)
    return batch


def joined(parts: Sequence[bytearray]) -> Batch:
    """Return a batch whose table lists the launches of these. Their arguments stay where they are."""
    first, launch_bytes = abi.BATCH_LAUNCHES, abi.LAUNCH_WORDS * abi.WORD
    table = b"".join([part[first : first + _launch_count(part)[0] * launch_bytes] for part in parts])
    batch = _with_duration(struct.pack("<2q", len(table) // launch_bytes, 0) + table)
    batch.held = [*parts]
    return batch


def binder(unbound: Sequence[plugin.UnboundLaunch]) -> plugin.Binder | None:
    """Return a native function that makes a batch for each submission, if the runtime has it.

    It copies an image of the batch, and adds an address to each word that a relocation names. Tiling data
    may be large and never varies, so all batches point at one copy of it.
    """
    if (bind := linker.extension_address("bind")) is None:
        return None
    launches = [each.launch for each in unbound]
    image, starts = _image(launches, [x.launch.arguments[: x.parameter_bytes] for x in unbound], None)
    relocations: list[int] = []
    held: list[object] = [image]
    for number, ((launch, _, scalar_positions), start) in enumerate(zip(unbound, starts, strict=True)):
        relocations += _arguments_field(number), abi.FROM_BATCH, start
        for buffer in launch.buffers:
            relocations += start + buffer.slot, buffer.memory, buffer.offset
        for position in scalar_positions:
            relocations += start + position, abi.FROM_SCALARS, position
        if launch.placeholders:
            held.append(data := bytearray(launch.arguments))
            for inline in launch.placeholders:
                struct.pack_into("<Q", image, start + inline.slot, address_of(data) + inline.offset)
    return _native_binder(bind, image, relocations, held)


def resizable_binder(unbound: plugin.UnboundLaunch) -> plugin.Binder | None:
    """Return a native function that makes a launch's batch from other arguments, if the runtime has it."""
    if (bind := linker.extension_address("bind")) is None:
        return None
    launch = unbound.launch
    image, (start,) = _image([launch], [launch.arguments], None)
    end = len(launch.arguments)
    sources = {start + at: (abi.FROM_SCALARS, at) for at in range(0, end, abi.WORD)}
    sources |= {start + buffer.slot: (buffer.memory, buffer.offset) for buffer in launch.buffers}
    sources |= {
        start + inline.slot: (abi.FROM_BATCH, start + inline.offset) for inline in launch.placeholders
    }
    sources[_arguments_field(0)] = abi.FROM_BATCH, start
    sources[start - abi.DURATION_BYTES] = abi.FROM_BATCH, start - abi.WORD  # each size has its own duration
    for field in (abi.LAUNCH_BLOCKS, abi.LAUNCH_TOTAL_BLOCKS):
        sources[abi.BATCH_LAUNCHES + field] = abi.FROM_SCALARS, end
    return _native_binder(
        bind, image, [word for at, source in sources.items() for word in (at, *source)], image
    )


def _native_binder(bind: int, image: Batch, relocations: Sequence[int], held: object) -> plugin.Binder:
    header = address_of(image), len(image), len(relocations) * abi.WORD // abi.RELOCATION_BYTES
    template = np.array([*header, *relocations], np.int64).view(_Template)
    template.held = held
    function: plugin.Binder = fast_calls.builtin("bind", bind, template)
    return function


def _image(
    launches: Sequence[plugin.Launch], arguments: Sequence[bytes], times: Any
) -> tuple[Batch, list[int]]:
    """Return a batch that lacks its addresses, and the byte at which each launch's arguments start."""
    table = [len(launches), 0 if times is None else address_of(times)]
    starts, start = [], abi.BATCH_LAUNCHES + abi.LAUNCH_WORDS * len(launches) * abi.WORD + abi.DURATION_BYTES
    for (function, block_dim, _, _, _, config), data in zip(launches, arguments, strict=True):
        table += function, 0, block_dim, config.block_offset, config.total_blocks, config.local_memory_size
        table += math.ceil(config.timeout * 1e9), config.schedule_mode
        starts.append(start)
        start += len(data)
    batch = _with_duration(struct.pack(f"<{len(table)}q", *table), *arguments)
    batch.held = times
    return batch, starts


def _with_duration(table: bytes, *arguments: bytes) -> Batch:
    """Return a batch with a word for its duration. A binder's copies all point at their image's word."""
    batch = Batch(b"".join([table, bytes(abi.DURATION_BYTES), *arguments]))
    struct.pack_into("<Q", batch, len(table), address_of(batch) + len(table) + abi.WORD)
    return batch


def _arguments_field(number: int) -> int:
    """Return the byte of a batch at which a launch has the address of its arguments."""
    return abi.BATCH_LAUNCHES + number * abi.LAUNCH_WORDS * abi.WORD + abi.LAUNCH_ARGUMENTS
