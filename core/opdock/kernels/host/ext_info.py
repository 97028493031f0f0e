"""Ext info: the records that travel with each launch of a host kernel.

A blob is records back to back, each an int32 type, a uint32 length and that many bytes. All is
little-endian and packed. Updates patch it in place, so its length never changes.
"""

import enum
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opdock.plugin import ArgumentError, Status

MAX_RANK = 8
END_OF_DIMS = -(2**63)

FAILED = 0xFFFFFFFF

DTYPE_CODES = {
    "float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7,
    "uint32": 8, "int64": 9, "uint64": 10, "float64": 11, "bool": 12, "bfloat16": 27,
}  # fmt: skip


class ShapeKind(enum.IntEnum):
    """When an operator's output shapes are known."""

    INPUT_SHAPES = 1
    INPUT_VALUES = 2
    BOUNDED = 3
    """After the run, within bounds that are known before it."""
    COMPUTED = 4
    """After the run, with no bound."""


class RecordType(enum.IntEnum):
    SHAPE_TYPE = 0
    INPUT_SHAPE = 1
    OUTPUT_SHAPE = 2
    UPDATE_ADDR = 3
    OP_NAME = 4
    SESSION_INFO = 5
    BITMAP = 6
    TOPIC_TYPE = 7
    ASYNCWAIT = 8
    UNKNOWN_SHAPE_INPUT_INDEX = 9
    UNKNOWN_SHAPE_OUTPUT_INDEX = 10
    WORKSPACE_INFO = 11


class Record(NamedTuple):
    type: int
    payload: bytes


class ShapeAndType(NamedTuple):
    dims: tuple[int, ...]
    dtype_code: int


class Session(NamedTuple):
    session_id: int
    kernel_id: int
    is_set: bool


_HEADER = struct.Struct("<iI")
_TENSOR = struct.Struct(f"<i{MAX_RANK}q")
_LAYOUTS: dict[int, struct.Struct] = {
    RecordType.SHAPE_TYPE: struct.Struct("<i"),
    RecordType.UPDATE_ADDR: struct.Struct("<I"),
    RecordType.SESSION_INFO: struct.Struct("<QQ?"),
    RecordType.BITMAP: struct.Struct("<Q"),
    RecordType.TOPIC_TYPE: struct.Struct("<I"),
    RecordType.ASYNCWAIT: struct.Struct("<BIIQ"),
    RecordType.WORKSPACE_INFO: struct.Struct("<QQ"),
}
new_kernel_id = itertools.count().__next__


class ExtInfo:
    """A parsed blob. Make one with `parse` or `build`; `bytes(info)` gives it back as it is now."""

    def __init__(self, blob: bytes, inputs: int, outputs: int, shape_kind: ShapeKind) -> None:
        self.shape_kind = shape_kind
        self._blob = bytearray(blob)
        self._counts: dict[int, int] = {RecordType.INPUT_SHAPE: inputs, RecordType.OUTPUT_SHAPE: outputs}
        self._live: dict[int, slice] = {}
        if not blob:
            raise ArgumentError(
                "the ext info is empty; it needs at least one record", code=Status.INVALID_EXT_INFO
            )
        for kind, place in self._walk():
            if (
                kind == RecordType.SHAPE_TYPE
                and (found := _LAYOUTS[kind].unpack(blob[place])[0]) != shape_kind
            ):
                raise ArgumentError(
                    f"the ext info has shape kind {found}; parse it with that, not {int(shape_kind)}",
                    code=Status.INVALID_EXT_INFO,
                )
            if kind == RecordType.WORKSPACE_INFO:  # an address from another run must never be used
                self._blob[place] = bytes(_LAYOUTS[kind].size)
            if kind not in self._counts or kind not in self._live:  # of shape records the first counts
                self._live[kind] = place

    @classmethod
    def parse(cls, blob: bytes, *, inputs: int, outputs: int, shape_kind: ShapeKind) -> "ExtInfo":
        """Check and copy a blob for a kernel with this many inputs and outputs. Unknown records are kept."""
        if not isinstance(blob, bytes | bytearray | memoryview):
            raise ArgumentError(
                f"the ext info is of type {type(blob).__name__}; give bytes", code=Status.INVALID_EXT_INFO
            )
        return cls(bytes(blob), inputs, outputs, shape_kind)

    @classmethod
    def build(
        cls,
        name: str,
        inputs: Sequence[ShapeAndType],
        outputs: Sequence[ShapeAndType],
        shape_kind: ShapeKind = ShapeKind.INPUT_SHAPES,
        *,
        topic: int = 0,
        extra: Sequence[RecordType | Record] = (),
    ) -> "ExtInfo":
        """Lay a blob out as a compiler does. `extra` follows: whole records, or types to fill in later."""
        is_computed = shape_kind == ShapeKind.COMPUTED
        records = [
            Record(RecordType.OP_NAME, name.encode(errors="replace")),
            Record(RecordType.SHAPE_TYPE, _packed("<i", shape_kind)),
            RecordType.BITMAP,
            Record(RecordType.TOPIC_TYPE, _packed("<I", topic)),
            Record(RecordType.INPUT_SHAPE, b"".join(_tensor(*tensor) for tensor in inputs)),
            Record(
                RecordType.OUTPUT_SHAPE,
                b"".join(_tensor((0,) * MAX_RANK if is_computed else dims, code) for dims, code in outputs),
            ),
            *extra,
        ]
        blob = b""
        for record in records:
            kind, payload = record if isinstance(record, tuple) else (record, bytes(_size_of(record)))
            blob += _packed(_HEADER.format, kind, len(payload)) + payload
        return cls(blob, len(inputs), len(outputs), shape_kind)

    def __bytes__(self) -> bytes:
        return bytes(self._blob)

    # Reads

    @property
    def records(self) -> list[Record]:
        return [Record(kind, bytes(self._blob[place])) for kind, place in self._walk()]

    @property
    def op_name(self) -> str:
        return self._payload(RecordType.OP_NAME).decode(errors="replace")

    def input(self, index: int) -> ShapeAndType:
        return self._read_tensor(RecordType.INPUT_SHAPE, index)

    def output(self, index: int) -> ShapeAndType:
        return self._read_tensor(RecordType.OUTPUT_SHAPE, index)

    @property
    def session(self) -> Session:
        return Session(*self._fields(RecordType.SESSION_INFO))

    @property
    def is_static(self) -> bool:
        return bool(self._fields(RecordType.BITMAP)[0] & 1)

    @property
    def workspace(self) -> tuple[int, int]:
        """Its size and its address."""
        size, address = self._fields(RecordType.WORKSPACE_INFO)
        return size, address

    @property
    def event_id(self) -> int | None:
        """The event that the stream waits for after the kernel returns, if there is one."""
        wait_type, event_id, *_ = self._fields(RecordType.ASYNCWAIT)
        return int(event_id) if wait_type == 1 else None

    @property
    def refreshed_addresses(self) -> int:
        """Whose addresses change from run to run: bit 0 for the inputs', bit 1 for the outputs'."""
        return int(self._fields(RecordType.UPDATE_ADDR)[0])

    @property
    def unknown_shape_inputs(self) -> list[int]:
        return self._indices(RecordType.UNKNOWN_SHAPE_INPUT_INDEX)

    @property
    def unknown_shape_outputs(self) -> list[int]:
        return self._indices(RecordType.UNKNOWN_SHAPE_OUTPUT_INDEX)

    @property
    def deploy_flag(self) -> int:
        """Where the kernel runs: device only 0, device first 0x10, host only 0x20, host first 0x40."""
        return (0, 0x10, 0x20, 0x40)[self._fields(RecordType.TOPIC_TYPE)[0] >> 4 & 3]

    @property
    def qos_flag(self) -> int:
        return int(self._fields(RecordType.TOPIC_TYPE)[0] & 0xF00)

    @property
    def memory_type(self) -> int:
        """Where the blob belongs: shared memory (0x90) for a host-only kernel, else the device's (2)."""
        return 0x90 if self.deploy_flag == 0x20 else 0x2

    @property
    def copy_kind(self) -> int:
        """How it gets there: host to host (0), or host to device (1)."""
        return 0 if self.deploy_flag == 0x20 else 1

    # Updates

    def update_input(self, index: int, dims: Sequence[int], dtype_code: int | None = None) -> None:
        self._write_tensor(RecordType.INPUT_SHAPE, index, dims, dtype_code)

    def update_output(
        self,
        index: int,
        dims: Sequence[int],
        dtype_code: int | None = None,
        *,
        ranges: Sequence[tuple[int, int]] = (),
    ) -> None:
        """For a bounded kind, each negative dim becomes the maximum of its range."""
        limits = dict(enumerate(high for _, high in ranges)) if self.shape_kind == ShapeKind.BOUNDED else {}
        dims = [limits.get(axis, dim) if dim < 0 else dim for axis, dim in enumerate(dims)]
        self._write_tensor(RecordType.OUTPUT_SHAPE, index, dims, dtype_code)

    def update_session(self, session_id: int, kernel_id: int | None = None, is_set: bool = True) -> None:
        """Without a kernel id, it takes the process's next one. Does nothing if the record is absent."""
        if RecordType.SESSION_INFO in self._live:
            kernel_id = new_kernel_id() if kernel_id is None else kernel_id
            self._write(RecordType.SESSION_INFO, "<QQ?", session_id, kernel_id, is_set)

    def update_static(self, is_static: bool) -> None:
        """Does nothing if the record is absent."""
        if RecordType.BITMAP in self._live:
            self._write(RecordType.BITMAP, "<Q", self._fields(RecordType.BITMAP)[0] & ~1 | bool(is_static))

    def update_workspace(self, size: int, address: int) -> None:
        self._write(RecordType.WORKSPACE_INFO, "<QQ", size, address)

    def update_event_id(self, event_id: int) -> None:
        self._write(RecordType.ASYNCWAIT, "<BI", 1, event_id)

    # The bytes

    def _walk(self) -> Iterator[tuple[int, slice]]:
        at, end = 0, len(self._blob)
        while at + _HEADER.size <= end:
            kind, length = _HEADER.unpack_from(self._blob, at)
            wanted = self._counts[kind] * _TENSOR.size if kind in self._counts else _size_of(kind) or length
            if length != wanted:
                raise ArgumentError(
                    f"the {RecordType(kind).name} record at byte {at} has {length} bytes, "
                    f"but must have {wanted}; "
                    "check the numbers of inputs and outputs, and that it was written without padding",
                    code=Status.ENGINE_INVALID_PARAMETER
                    if kind in (RecordType.UPDATE_ADDR, RecordType.BITMAP)
                    else Status.INVALID_EXT_INFO,
                )
            if at + _HEADER.size + length > end:
                break
            at += _HEADER.size + length
            yield kind, slice(at - length, at)
        if at != end:
            raise ArgumentError(
                f"the last {end - at} of the ext info's {end} bytes are no whole record; "
                "give the whole blob, and no more",
                code=Status.INVALID_EXT_INFO,
            )

    def _payload(self, kind: int) -> bytes:
        return bytes(self._blob[self._live.get(kind, slice(0))])

    def _fields(self, kind: int) -> tuple[Any, ...]:
        """An absent record reads as zeros."""
        return _LAYOUTS[kind].unpack(self._payload(kind) or bytes(_size_of(kind)))

    def _indices(self, kind: int) -> list[int]:
        payload = self._payload(kind)
        return list(struct.unpack_from(f"<{len(payload) // 4}I", payload))

    def _start(self, kind: RecordType) -> int:
        if kind not in self._live:
            raise ArgumentError(f"the ext info has no {kind.name} record; build it with one", code=FAILED)
        return int(self._live[kind].start)

    def _write(self, kind: RecordType, layout: str, *fields: int) -> None:
        start, content = self._start(kind), _packed(layout, *fields)
        self._blob[start : start + len(content)] = content

    def _tensor_start(self, kind: RecordType, index: int) -> int:
        if index not in range(self._counts[kind]):
            raise ArgumentError(
                f"{kind.name} has no tensor {index!r}; it holds {self._counts[kind]}, numbered from 0",
                code=Status.EXT_INFO_OUT_OF_RANGE,
            )
        return self._start(kind) + index * _TENSOR.size

    def _read_tensor(self, kind: RecordType, index: int) -> ShapeAndType:
        code, *dims = _TENSOR.unpack_from(self._blob, self._tensor_start(kind, index))
        return ShapeAndType(tuple(itertools.takewhile(lambda dim: dim != END_OF_DIMS, dims)), code)

    def _write_tensor(self, kind: RecordType, index: int, dims: Sequence[int], code: int | None) -> None:
        """Slots after the end flag keep what they held."""
        start = self._tensor_start(kind, index)
        content = _packed("<i", self._read_tensor(kind, index).dtype_code if code is None else code) + _dims(
            dims
        )
        self._blob[start : start + len(content)] = content


def _size_of(kind: int) -> int:
    return _LAYOUTS[kind].size if kind in _LAYOUTS else 0


def _packed(layout: str, *fields: int) -> bytes:
    try:
        return struct.pack(layout, *fields)
    except struct.error as error:
        raise ArgumentError(
            f"{list(fields)} does not fit its ext info fields: {error}", code=Status.INVALID_EXT_INFO
        ) from None


def _dims(dims: Sequence[int]) -> bytes:
    if len(dims) > MAX_RANK:
        raise ArgumentError(
            f"the shape {list(dims)} has rank {len(dims)}, but ext info holds at most {MAX_RANK}; "
            "merge some axes",
            code=Status.INVALID_EXT_INFO,
        )
    flagged = [*dims, END_OF_DIMS][:MAX_RANK]
    return _packed(f"<{len(flagged)}q", *flagged)


def _tensor(dims: Sequence[int], code: int) -> bytes:
    return (_packed("<i", code) + _dims(dims)).ljust(_TENSOR.size, b"\0")
