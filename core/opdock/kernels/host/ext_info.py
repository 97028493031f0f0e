"""Parse, build and update ext info, the records that travel with each launch of a host kernel.

A blob is records back to back, each an int32 type, a uint32 length and that many bytes. All is little-endian
and packed. Updates patch the blob in place, so its length never changes.
"""

import enum
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opdock.plugin import ArgumentError, Status

MAX_RANK = 8
END_OF_DIMS = -(2**63)

GENERIC_FAILURE = 0xFFFFFFFF

DTYPE_CODES = {
    "float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7,
    "uint32": 8, "int64": 9, "uint64": 10, "float64": 11, "bool": 12, "bfloat16": 27,
}  # fmt: skip


class ShapeKind(enum.IntEnum):
    """When an operator's output shapes are known."""

    INPUT_SHAPES = 1
    """The output shapes follow from the shapes of the inputs."""
    INPUT_VALUES = 2
    """The output shapes follow from the values of the inputs."""
    BOUNDED = 3
    """The shapes are known after the run, and their upper bounds before it."""
    COMPUTED = 4
    """The shapes are known only after the run, and have no bound."""


class RecordType(enum.IntEnum):
    """The type of an ext info record, with CANN's numbers."""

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
    """One record of ext info: its type, which may be one that `RecordType` lacks, and its bytes."""

    type: int
    payload: bytes


class ShapeAndType(NamedTuple):
    """A tensor as ext info describes it: its shape, and CANN's code for its dtype."""

    dims: tuple[int, ...]
    dtype_code: int


class Session(NamedTuple):
    """The content of a `SESSION_INFO` record."""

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
    """A parsed blob of ext info. Make one with `parse` or `build`; `bytes(info)` gives its current bytes.

    A property whose record is absent reads as if the record held zeros.
    """

    def __init__(self, blob: bytes, inputs: int, outputs: int, shape_kind: ShapeKind) -> None:
        self.shape_kind = shape_kind
        self._blob = bytearray(blob)
        self._tensor_counts: dict[int, int] = {
            RecordType.INPUT_SHAPE: inputs,
            RecordType.OUTPUT_SHAPE: outputs,
        }
        self._payload_slices: dict[int, slice] = {}
        if not blob:
            raise ArgumentError(
                "the ext info is empty; it needs at least one record", code=Status.INVALID_EXT_INFO
            )
        for kind, place in self._scan_records():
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
            # Of repeated records the last one counts, but of shape records the first.
            if kind not in self._tensor_counts or kind not in self._payload_slices:
                self._payload_slices[kind] = place

    @classmethod
    def parse(cls, blob: bytes, *, inputs: int, outputs: int, shape_kind: ShapeKind) -> "ExtInfo":
        """Check and copy a blob. Unknown records are kept, and the workspace record is zeroed.

        Args:
            blob: The records, back to back.
            inputs: The number of the kernel's inputs.
            outputs: The number of the kernel's outputs.
            shape_kind: The operator's shape kind, which a `SHAPE_TYPE` record must equal.

        Returns:
            The parsed copy.

        Raises:
            ArgumentError: If the blob is empty or malformed, or does not fit the other arguments.
        """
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
        """Lay out a new blob, as CANN's graph compiler does.

        Args:
            name: The operator's name.
            inputs: The shape and dtype of each input.
            outputs: The shape and dtype of each output. For a computed kind the dims are written as zeros.
            shape_kind: When the output shapes are known.
            topic: The value of the `TOPIC_TYPE` record.
            extra: Records to append. A bare `RecordType` is filled with zeros, for a later update.

        Returns:
            The new ext info.

        Raises:
            ArgumentError: If a rank is above 8, a value does not fit its field, or a record is malformed.
        """
        is_computed = shape_kind == ShapeKind.COMPUTED
        records = [
            Record(RecordType.OP_NAME, name.encode(errors="replace")),
            Record(RecordType.SHAPE_TYPE, _pack("<i", shape_kind)),
            RecordType.BITMAP,
            Record(RecordType.TOPIC_TYPE, _pack("<I", topic)),
            Record(RecordType.INPUT_SHAPE, b"".join(_pack_tensor(*tensor) for tensor in inputs)),
            Record(
                RecordType.OUTPUT_SHAPE,
                b"".join(
                    _pack_tensor((0,) * MAX_RANK if is_computed else dims, code) for dims, code in outputs
                ),
            ),
            *extra,
        ]
        blob = b""
        for record in records:
            kind, payload = record if isinstance(record, tuple) else (record, bytes(_fixed_size(record)))
            blob += _pack(_HEADER.format, kind, len(payload)) + payload
        return cls(blob, len(inputs), len(outputs), shape_kind)

    def __bytes__(self) -> bytes:
        return bytes(self._blob)

    # Reads

    @property
    def records(self) -> list[Record]:
        """All records in their order, unknown and repeated ones included."""
        return [Record(kind, bytes(self._blob[place])) for kind, place in self._scan_records()]

    @property
    def op_name(self) -> str:
        """The operator's name."""
        return self._payload(RecordType.OP_NAME).decode(errors="replace")

    def input(self, index: int) -> ShapeAndType:
        """Read the description of one input.

        Args:
            index: The tensor's position, from 0.

        Returns:
            Its shape and its dtype code.

        Raises:
            ArgumentError: If the index is out of range, or the record is absent.
        """
        return self._read_tensor(RecordType.INPUT_SHAPE, index)

    def output(self, index: int) -> ShapeAndType:
        """Read the description of one output.

        Args:
            index: The tensor's position, from 0.

        Returns:
            Its shape and its dtype code.

        Raises:
            ArgumentError: If the index is out of range, or the record is absent.
        """
        return self._read_tensor(RecordType.OUTPUT_SHAPE, index)

    @property
    def session(self) -> Session:
        """The session id, the kernel id, and whether they have been set."""
        return Session(*self._fields(RecordType.SESSION_INFO))

    @property
    def is_static(self) -> bool:
        """Whether the operator's shapes are static."""
        return bool(self._fields(RecordType.BITMAP)[0] & 1)

    @property
    def workspace(self) -> tuple[int, int]:
        """The size and the address of the kernel's workspace."""
        size, address = self._fields(RecordType.WORKSPACE_INFO)
        return size, address

    @property
    def event_id(self) -> int | None:
        """The id of the event that the stream waits for after the kernel returns, or None."""
        wait_type, event_id, *_ = self._fields(RecordType.ASYNCWAIT)
        return int(event_id) if wait_type == 1 else None

    @property
    def refreshed_addresses(self) -> int:
        """The addresses that change from run to run: bit 0 for the inputs', bit 1 for the outputs'."""
        return int(self._fields(RecordType.UPDATE_ADDR)[0])

    @property
    def unknown_shape_inputs(self) -> list[int]:
        """The positions of the inputs whose shapes are unknown."""
        return self._indices(RecordType.UNKNOWN_SHAPE_INPUT_INDEX)

    @property
    def unknown_shape_outputs(self) -> list[int]:
        """The positions of the outputs whose shapes are unknown."""
        return self._indices(RecordType.UNKNOWN_SHAPE_OUTPUT_INDEX)

    @property
    def deploy_flag(self) -> int:
        """Where the kernel runs: device only 0, device first 0x10, host only 0x20, host first 0x40."""
        return (0, 0x10, 0x20, 0x40)[self._fields(RecordType.TOPIC_TYPE)[0] >> 4 & 3]

    @property
    def qos_flag(self) -> int:
        """The quality-of-service bits, 8 to 11, of the `TOPIC_TYPE` record. They are not shifted."""
        return int(self._fields(RecordType.TOPIC_TYPE)[0] & 0xF00)

    @property
    def memory_type(self) -> int:
        """Where the blob belongs: shared memory (0x90) for a host-only kernel, else the device's (2)."""
        return 0x90 if self.deploy_flag == 0x20 else 0x2

    @property
    def copy_kind(self) -> int:
        """The copy that takes the blob to its memory: host to host (0), or host to device (1)."""
        return 0 if self.deploy_flag == 0x20 else 1

    # Updates

    def update_input(self, index: int, dims: Sequence[int], dtype_code: int | None = None) -> None:
        """Overwrite the description of one input.

        Args:
            index: The tensor's position, from 0.
            dims: The new shape, of at most 8 axes.
            dtype_code: The new dtype's code. By default the dtype stays.

        Raises:
            ArgumentError: If the index is out of range, a value does not fit, or the record is absent.
        """
        self._write_tensor(RecordType.INPUT_SHAPE, index, dims, dtype_code)

    def update_output(
        self,
        index: int,
        dims: Sequence[int],
        dtype_code: int | None = None,
        *,
        ranges: Sequence[tuple[int, int]] = (),
    ) -> None:
        """Overwrite the description of one output.

        Args:
            index: The tensor's position, from 0.
            dims: The new shape, of at most 8 axes.
            dtype_code: The new dtype's code. By default the dtype stays.
            ranges: The (minimum, maximum) of each axis. For a bounded kind, a negative dim becomes its
                maximum.

        Raises:
            ArgumentError: If the index is out of range, a value does not fit, or the record is absent.
        """
        limits = dict(enumerate(high for _, high in ranges)) if self.shape_kind == ShapeKind.BOUNDED else {}
        dims = [limits.get(axis, dim) if dim < 0 else dim for axis, dim in enumerate(dims)]
        self._write_tensor(RecordType.OUTPUT_SHAPE, index, dims, dtype_code)

    def update_session(self, session_id: int, kernel_id: int | None = None, is_set: bool = True) -> None:
        """Overwrite the `SESSION_INFO` record, or do nothing if it is absent.

        Args:
            session_id: The session's id.
            kernel_id: The kernel's id. By default it is the next one of this process.
            is_set: Whether the ids count as set.

        Raises:
            ArgumentError: If an id does not fit in a uint64.
        """
        if RecordType.SESSION_INFO in self._payload_slices:
            kernel_id = new_kernel_id() if kernel_id is None else kernel_id
            self._write(RecordType.SESSION_INFO, "<QQ?", session_id, kernel_id, is_set)

    def update_static(self, is_static: bool) -> None:
        """Overwrite the flag for static shapes, or do nothing if the `BITMAP` record is absent.

        Args:
            is_static: Whether the operator's shapes are static.
        """
        if RecordType.BITMAP in self._payload_slices:
            self._write(RecordType.BITMAP, "<Q", self._fields(RecordType.BITMAP)[0] & ~1 | bool(is_static))

    def update_workspace(self, size: int, address: int) -> None:
        """Overwrite the `WORKSPACE_INFO` record.

        Args:
            size: The workspace's size in bytes.
            address: The workspace's address.

        Raises:
            ArgumentError: If the record is absent, or a value does not fit in a uint64.
        """
        self._write(RecordType.WORKSPACE_INFO, "<QQ", size, address)

    def update_event_id(self, event_id: int) -> None:
        """Record the event that the stream waits for after the kernel returns.

        Args:
            event_id: The event's id.

        Raises:
            ArgumentError: If the `ASYNCWAIT` record is absent, or the id does not fit in a uint32.
        """
        self._write(RecordType.ASYNCWAIT, "<BI", 1, event_id)

    # The bytes

    def _scan_records(self) -> Iterator[tuple[int, slice]]:
        """Yield each record's type and the slice of its payload, and check the lengths on the way."""
        at, end = 0, len(self._blob)
        while at + _HEADER.size <= end:
            kind, length = _HEADER.unpack_from(self._blob, at)
            wanted = (
                self._tensor_counts[kind] * _TENSOR.size
                if kind in self._tensor_counts
                else _fixed_size(kind) or length
            )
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
        return bytes(self._blob[self._payload_slices.get(kind, slice(0))])

    def _fields(self, kind: int) -> tuple[Any, ...]:
        """Unpack a record of a fixed layout. An absent record reads as zeros."""
        return _LAYOUTS[kind].unpack(self._payload(kind) or bytes(_fixed_size(kind)))

    def _indices(self, kind: int) -> list[int]:
        payload = self._payload(kind)
        return list(struct.unpack_from(f"<{len(payload) // 4}I", payload))

    def _payload_start(self, kind: RecordType) -> int:
        if kind not in self._payload_slices:
            raise ArgumentError(
                f"the ext info has no {kind.name} record; build it with one", code=GENERIC_FAILURE
            )
        return int(self._payload_slices[kind].start)

    def _write(self, kind: RecordType, layout: str, *fields: int) -> None:
        start, content = self._payload_start(kind), _pack(layout, *fields)
        self._blob[start : start + len(content)] = content

    def _tensor_start(self, kind: RecordType, index: int) -> int:
        if index not in range(self._tensor_counts[kind]):
            raise ArgumentError(
                f"{kind.name} has no tensor {index!r}; it holds {self._tensor_counts[kind]}, numbered from 0",
                code=Status.EXT_INFO_OUT_OF_RANGE,
            )
        return self._payload_start(kind) + index * _TENSOR.size

    def _read_tensor(self, kind: RecordType, index: int) -> ShapeAndType:
        code, *dims = _TENSOR.unpack_from(self._blob, self._tensor_start(kind, index))
        return ShapeAndType(tuple(itertools.takewhile(lambda dim: dim != END_OF_DIMS, dims)), code)

    def _write_tensor(self, kind: RecordType, index: int, dims: Sequence[int], code: int | None) -> None:
        """Overwrite a tensor's dtype and dims. The slots after the end marker keep what they held."""
        start = self._tensor_start(kind, index)
        code = self._read_tensor(kind, index).dtype_code if code is None else code
        content = _pack("<i", code) + _pack_dims(dims)
        self._blob[start : start + len(content)] = content


def _fixed_size(kind: int) -> int:
    """Return the size of a record type's payload, or 0 if that varies."""
    return _LAYOUTS[kind].size if kind in _LAYOUTS else 0


def _pack(layout: str, *fields: int) -> bytes:
    try:
        return struct.pack(layout, *fields)
    except struct.error as error:
        raise ArgumentError(
            f"{list(fields)} does not fit its ext info fields: {error}", code=Status.INVALID_EXT_INFO
        ) from None


def _pack_dims(dims: Sequence[int]) -> bytes:
    if len(dims) > MAX_RANK:
        raise ArgumentError(
            f"the shape {list(dims)} has rank {len(dims)}, but ext info holds at most {MAX_RANK}; "
            "merge some axes",
            code=Status.INVALID_EXT_INFO,
        )
    flagged = [*dims, END_OF_DIMS][:MAX_RANK]
    return _pack(f"<{len(flagged)}q", *flagged)


def _pack_tensor(dims: Sequence[int], code: int) -> bytes:
    return (_pack("<i", code) + _pack_dims(dims)).ljust(_TENSOR.size, b"\0")
