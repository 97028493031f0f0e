"""Remember which of an implementation's choices is the fastest for each kind of call.

A record is one file, which is named after the kind of call and the device. It holds the shapes that were
timed, and a digest of the launches that the choices gave for them. It counts for as long as tiling those
shapes again gives the same launches, so it follows all that a kernel or a tiling function depends on.
"""

import json
import stat
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from opdock.kernels.binaries.files import read_file, write_whole
from opdock.kernels.binaries.values import BINARY_FORM, sha256, source_id
from opdock.operators.calls import Call
from opdock.operators.keys import NoExactKeyError, exact_key
from opdock.operators.selection import Choice
from opdock.operators.tiling import each_choice, tile
from opdock.plugin import DeviceInfo, Error, FunctionSource, Implementation, TensorSpec
from opdock.plugin.cache import cache_folder
from opdock.runtime.context import Context

FORMAT_VERSION = 1
MAX_RECORD_BYTES = 2**24

_records: dict[str, "Record"] = {}
"""The records that this process has made or read, by key."""


class Record(NamedTuple):
    """The outcome of tuning one call."""

    shapes: list[Any]
    """The shape of each input and then each output, with None for an absent input."""
    launches: str
    """The digest of every choice's launches for those shapes."""
    winner: int
    report: Any
    """What `autotune` needs to give its report again, as JSON values."""


class Winners:
    """The record of one kind of call, for the implementation that serves it on one device.

    Raises:
        NoExactKeyError: If an attribute of the call has no exact key.
    """

    def __init__(self, context: Context, call: Call, selected: Choice) -> None:
        self._call = call
        self._implementation = selected.implementation
        self._info = replace(context.info, vector_width=selected.vector_width or context.info.vector_width)
        definition = call.definition
        content = (
            FORMAT_VERSION,
            (context.backend.name, context.index, replace(self._info, memory_bytes=0)),
            (definition.op_type, definition.formula_code(call.formula_mode), definition.updates),
            exact_key([dict(choice) for choice in self._implementation.choices]),
            [spec and _kind_of(spec) for spec in (*call.inputs, *call.outputs)],
            (exact_key(dict(call.attrs)), int(call.preference.mode), call.preference.deterministic),
        )
        self._key = sha256(repr(content).encode())

    def find(self) -> Record | None:
        """Return the record, unless there is none or the kernels or the tiling have changed since."""
        record = _records.get(self._key) or _read(self._key)
        if not record or record.launches != self._launches_for(record.shapes):
            return None
        _records[self._key] = record
        return record

    def add(self, winner: int, report: Any) -> None:
        """Keep the outcome of tuning this very call, in the process and on disk."""
        shapes = [spec and spec.shape for spec in (*self._call.inputs, *self._call.outputs)]
        _records[self._key] = record = Record(shapes, self._launches_for(shapes), winner, report)
        _write(self._key, record)

    def _launches_for(self, shapes: Sequence[Any]) -> str:
        call, count = self._call, len(self._call.inputs)
        specs: Any = tuple(
            spec and spec._replace(shape=tuple(shape))
            for spec, shape in zip((*call.inputs, *call.outputs), shapes, strict=True)
        )
        call = call._replace(inputs=specs[:count], outputs=specs[count:])
        implementation = self._implementation
        launches = [_launches_of(x, implementation, self._info) for x in each_choice(call, implementation)]
        return sha256(repr(launches).encode())


def with_winner(context: Context, call: Call, selected: Choice) -> Call:
    """Return the call with the choice that has won for its kind, or as it is if none has."""
    if call.choice is None and len(selected.implementation.choices) > 1:
        with suppress(NoExactKeyError):  # `autotune` refuses such a call, so it has no winner
            if record := Winners(context, call, selected).find():
                return call._replace(choice=record.winner)
    return call


def _kind_of(spec: TensorSpec) -> object:
    """Return what is equal for specs whose sizes round up to the same powers of two."""
    return spec.dtype.name, spec.format.name, [size and 1 << (size - 1).bit_length() for size in spec.shape]


def _launches_of(call: Call, implementation: Implementation, info: DeviceInfo) -> object:
    """Return all that decides what a call runs, as values whose `repr` is the same in every process."""

    def kernel_id(source: FunctionSource) -> str:
        if source.kernel.form == BINARY_FORM:
            _, function = source.kernel.body
            return str(function.source_id)
        return source_id(source._replace(constants=None), info.vector_width)

    try:
        launches, workspace_size = tile(call, implementation, info)
    except Error:
        return None  # `autotune` has reported why this choice cannot serve the call
    return workspace_size, [
        (
            (kernel_id(sources[key]), int(tiling.block_dim), bool(tiling.static)),
            tail and (kernel_id(tail[1]), int(tiling.tail_block_dim)),
            (arguments.data, [tiling.args[slot.position] for slot in arguments.slots]),
        )
        for tiling, arguments, (sources, key, tail) in launches
    ]


def _path_of(key: str) -> Path:
    return cache_folder() / "autotune" / f"{key}.txt"


def _checksum(key: str, body: bytes) -> bytes:
    return sha256(key.encode() + body).encode()


def _read(key: str) -> Record | None:
    """Return the stored record, or None if it is missing or damaged. Its first line is a checksum."""
    try:
        checksum, _, body = read_file(_path_of(key), MAX_RECORD_BYTES).partition(b"\n")
    except (Error, OSError, RuntimeError):  # pathlib raises the last for the home of an unknown user
        return None
    return Record(**json.loads(body)) if checksum == _checksum(key, body) else None


def _write(key: str, record: Record) -> None:
    body = json.dumps(record._asdict()).encode()
    try:
        path = _path_of(key)
        for folder in reversed(path.parents):  # `parents=True` would leave their mode to the umask
            if not folder.exists():
                folder.mkdir(stat.S_IRWXU, exist_ok=True)
        write_whole(path, lambda draft: draft.write_bytes(_checksum(key, body) + b"\n" + body))
    except (Error, OSError, RuntimeError) as error:
        import logging  # slow to import, and seldom needed

        logging.getLogger("opdock").warning(
            "the result of autotune is kept for this process alone, since it cannot be stored (%s); "
            "set OPDOCK_CACHE_DIR to a writable folder",
            error,
        )
