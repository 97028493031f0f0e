"""Copies and fills as commands: launches if the backend's queues can do them, and else host calls."""

import struct
from typing import Any

import numpy as np

from opdock.plugin import LaunchConfig, StepKind
from opdock.runtime.driver.connection import Connection
from opdock.runtime.execution.commands import BufferRef, Command, HostCall, KernelLaunch, refs_to
from opdock.runtime.memory import transfers
from opdock.runtime.memory.leases import Region

BYTES_PER_BLOCK = 2**18


def copy_command(
    connection: Connection, source: Region, target: Region, dtype: np.dtype[Any], **fields: Any
) -> Command:
    """Return a copy from binding 0 to binding 1, which are these regions."""
    buffers = refs_to([source, target])
    # Only the host can copy through a third place, or store every true as the byte 1.
    needs_host = (
        source.overlaps(target)
        or dtype.kind == "b"
        or source.lease.chunk.on_host
        or target.lease.chunk.on_host
    )
    fields |= {"buffers": buffers, "kind": StepKind.COPY}

    def copy(task: object, source: Region, target: Region) -> None:
        transfers.copy(connection, target, connection, source, dtype)

    launch = None if needs_host else _launch(connection, "copy_function", (), fields)
    return launch or HostCall(action=copy, **fields)


def device_copy_command(
    connection: Connection, source: BufferRef, target: BufferRef, **fields: Any
) -> Command:
    """Return a copy of bytes between two buffers in device memory that do not overlap."""
    fields |= {"buffers": (source, target), "kind": StepKind.COPY}

    def copy(task: object, source: Region, target: Region) -> None:
        transfers.copy(connection, target, connection, source, np.dtype(np.uint8))

    return _launch(connection, "copy_function", (), fields) or HostCall(action=copy, **fields)


def fill_command(
    connection: Connection,
    target: BufferRef,
    element: np.integer[Any],
    *,
    on_host: bool = False,
    **fields: Any,
) -> Command:
    """Return a command that sets every element of a buffer."""
    byte, *others = set(element.tobytes())
    fields |= {"buffers": (target,), "kind": StepKind.OTHER}
    launch = None if on_host or others else _launch(connection, "fill_function", (byte,), fields)
    return launch or HostCall(
        action=lambda task, region: transfers.fill(connection, region, element), **fields
    )


def _launch(
    connection: Connection, method: str, scalars: tuple[int, ...], fields: dict[str, Any]
) -> Command | None:
    count, nbytes, info = len(fields["buffers"]), fields["buffers"][0].nbytes, connection.info
    function = connection.scheduler.transfer_function(method) if connection.scheduler and nbytes else None
    if function is None:
        return None
    arguments = struct.pack(f"<{2 * count + len(scalars)}q", *(0, nbytes) * count, *scalars)
    blocks = max(min(nbytes // BYTES_PER_BLOCK, info.cores, info.max_block_dim), 1)
    config = LaunchConfig(local_memory_size=info.local_memory_bytes, total_blocks=blocks)
    return KernelLaunch(
        function=function,
        block_dim=blocks,
        arguments=arguments,
        parameter_bytes=len(arguments),
        slots=(0, 16)[:count],
        config=config,
        filled_config=config,
        **fields,
    )
