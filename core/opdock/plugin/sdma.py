"""Copy channels: the layout of their table and descriptors, and the engine that drains them.

Every address is one of the host's. All fields are little-endian.
"""

import ctypes
from typing import Any, Protocol, runtime_checkable

import numpy as np

__all__ = [
    "ADD_OPCODE",
    "CHANNELS",
    "CHANNEL_INFO",
    "CHUNK_BYTES",
    "DESCRIPTOR",
    "DOORBELL_OFFSET",
    "RESOURCE_INFO",
    "STREAM_INFO",
    "TABLE_HEADER",
    "WORKSPACE_BYTES",
    "Engine",
    "Rings",
    "records_at",
]

Records = np.ndarray[Any, Any]

CHANNELS = 48
CHUNK_BYTES = 2**20
WORKSPACE_BYTES = 16384
DOORBELL_OFFSET = 8
"""From a channel's `sq_reg_base` to the uint32 that holds its tail."""
ADD_OPCODE = 1
"""In the low byte of `operation`, which is 0 for a copy: atomically add one uint64 to another."""


def _record(**fields: tuple[str, int]) -> np.dtype[np.void]:
    formats, offsets = zip(*fields.values(), strict=True)
    return np.dtype({"names": [*fields], "formats": formats, "offsets": offsets, "itemsize": 64})


# fmt: off
STREAM_INFO = _record(
    stream=("<u8", 0), context=("<u8", 8), stream_id=("<i4", 16), sq_id=("<u4", 20), cq_id=("<u4", 24),
    logic_cq_id=("<u4", 28), cqe_addr=("<u8", 32), dev_id=("<i4", 40),
)
RESOURCE_INFO = _record(size=("<u8", 0), streams_addr=("<u8", 8), workspace_addr=("<u8", 16))
TABLE_HEADER = _record(flag=("<u4", 0), total_queues=("<u4", 4))
CHANNEL_INFO = _record(
    sq_head=("<u4", 0), sq_tail=("<u4", 4), sq_base=("<u8", 8), sq_reg_base=("<u8", 16), sq_depth=("<u4", 24),
    sq_id=("<u4", 28), cq_id=("<u4", 32), logic_cq_id=("<u4", 36), cqe_addr=("<u8", 40),
    report_cqe_num=("<u4", 48), stream_id=("<u4", 52), dev_id=("<u4", 56),
)
DESCRIPTOR = _record(
    type=("u1", 0), block_dim=("<u2", 2), stream_id=("<u2", 4), task_id=("<u2", 6), credit=("u1", 14),
    operation=("<u4", 16), length=("<u4", 28), source=("<u8", 32), target=("<u8", 40), link_type=("u1", 48),
)
# fmt: on


def records_at(address: int, dtype: np.dtype[Any], count: int) -> Records:
    """A view of memory that something else keeps alive."""
    memory = (ctypes.c_uint8 * (count * dtype.itemsize)).from_address(int(address))
    return np.ctypeslib.as_array(memory).view(dtype)


@runtime_checkable
class Engine(Protocol):
    """It runs each channel's descriptors in order, and moves `sq_head` in the table on after each."""

    streams: Records
    """A `STREAM_INFO` for each channel."""

    def ring(self, channel: int, tail: int) -> None:
        """Store the tail in the channel's doorbell, and return without waiting."""

    def wait(self, channel: int, left: int, timeout: float) -> None:
        """Wait, without the GIL, until at most `left` descriptors are unfinished. It may return sooner."""

    def close(self) -> None:
        """Drop what has not started, and return once nothing runs."""


class Rings:
    """A base for an engine whose rings and doorbells lie in the host's memory."""

    def __init__(self, depth: int = 2048) -> None:
        self.rings = np.zeros((CHANNELS, depth), DESCRIPTOR)
        self._registers = np.zeros((CHANNELS, 32), np.uint32)
        self.doorbells = self._registers[:, DOORBELL_OFFSET // 4]
        self.table = np.zeros(0, CHANNEL_INFO)
        """The workspace's channel records, once the query has run."""
        self.streams = np.zeros(CHANNELS, STREAM_INFO)
        for name in ("stream_id", "sq_id", "cq_id", "logic_cq_id"):
            self.streams[name] = range(CHANNELS)

    def fill_table(self, request: Records) -> None:
        """The work of `opdock_sdma_query`. Channels that are in use stay as they are."""
        if self.table.size:
            return
        resources, workspace = records_at(request[0], RESOURCE_INFO, 1)[0], int(request[1])
        streams = records_at(resources["streams_addr"], STREAM_INFO, int(resources["size"]))
        table = records_at(workspace + TABLE_HEADER.itemsize, CHANNEL_INFO, len(streams))
        for name in ("stream_id", "sq_id", "cq_id", "logic_cq_id", "cqe_addr", "dev_id"):
            table[name] = streams[name]
        table["sq_base"] = [self.rings[ring].ctypes.data for ring in streams["sq_id"]]
        table["sq_reg_base"] = [self._registers[ring].ctypes.data for ring in streams["sq_id"]]
        table["sq_depth"] = self.rings.shape[1]
        records_at(workspace, TABLE_HEADER, 1)[0] = 1, len(streams)
        self.table = table
