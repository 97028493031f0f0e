"""The tensors of a model file. Each of a model's weights lies in it once, packed if that can be undone."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opdock.graph.file.container import DataWriter, ModelFile, Span
from opdock.graph.ir.building import WEIGHTS_PREFIX, weights
from opdock.graph.ir.dtypes import dtype_named
from opdock.graph.ir.evaluation import evaluate
from opdock.graph.ir.mapped_files import MappedArray
from opdock.graph.ir.nodes import Value
from opdock.graph.ir.packed_weights import PackedArray, unpack
from opdock.graph.ir.unpacking import PackedInFile, unpacked_by
from opdock.graph.programs.weights import LARGE_BYTES, Form, StoredWeights, unpacking_of
from opdock.operators.definition import Array, spec_of
from opdock.plugin import ND, TensorSpec, UnpackStep
from opdock.runtime.memory.conversion import with_canonical_bools

SPARE_SHARE = 0.15
"""Kernels, padding and second forms of weights may together add this share to the weights' own size."""
_BYTE = np.dtype(np.uint8)


class TensorTable:
    """Collects the tensors that a graph refers to while it is being described, and then writes them."""

    def __init__(self) -> None:
        self._items: list[Value | Array] = []

    def add_array(self, array: Array) -> int:
        """Return the number that an attribute's array will have in the table."""
        self._items.append(array)
        return len(self._items) - 1

    def add_weights(self, value: Value) -> dict[str, Any]:
        """Return the record of one of a model's own constants, which `weights` has made."""
        stored = value.sources[0] if value.op is unpack else value
        self._items.append(stored)
        record = {"name": str(stored.key).removeprefix(WEIGHTS_PREFIX), "tensor": len(self._items) - 1}
        return (
            record if stored is value else record | {"bits": value.attrs["bits"], **_spec_record(value.spec)}
        )

    def write(
        self, data: DataWriter, kept: Mapping[str, Sequence[Form]], other_bytes: int
    ) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Append the tensors, and return their records and those of the forms that a device can use in place.

        Args:
            data: Where to write.
            kept: By the key of some weights, the forms that they have on the device.
            other_bytes: How much of the spare room the kernels take.
        """
        large = [x for x in self._items if isinstance(x, Value) and _is_large(x.spec)]
        forms = {x: [each for each in kept.get(str(x.key), ()) if _can_be_stored(each)] for x in large}
        writer = _FormWriter(data, SPARE_SHARE * sum(x.spec.nbytes for x in large) - other_bytes)
        packed = writer.write_in_place_of_weights(forms)
        writer.write_while_there_is_room(form for each in forms.values() for form in each)

        def record_of(item: Value | Array) -> dict[str, Any]:
            if isinstance(item, Value):
                return packed.get(item) or _plain_record(data, evaluate([item])[0])
            return _plain_record(data, item)

        return [*map(record_of, self._items)], [*writer.records.values()]


class _FormWriter:
    """Writes the forms that weights have on a device, within some spare bytes."""

    def __init__(self, data: DataWriter, spare_bytes: float) -> None:
        self.records: dict[int, dict[str, Any]] = {}
        """The record of each form that it has written, by the form's `id`."""
        self._data = data
        self._spare_bytes = spare_bytes

    def write_in_place_of_weights(self, forms: Mapping[Value, Sequence[Form]]) -> dict[Value, dict[str, Any]]:
        """Write one form of each of the weights that it gives back bit for bit, and return their records."""
        records: dict[Value, dict[str, Any]] = {}
        choices = [(form, x) for x, each in forms.items() for form in each if form.inverse_steps is not None]
        # The forms that add the least go first. Most add nothing, and so are stored whatever else there is.
        for form, value in sorted(choices, key=lambda pair: _stored_bytes(pair[0]) / pair[1].spec.nbytes):
            added = _stored_bytes(form) - value.spec.nbytes
            if value in records or added > max(self._spare_bytes, value.spec.nbytes // 100):
                continue
            steps, packed = [*_unpacking(form), *(form.inverse_steps or ())], _bytes_of(form)
            if _have_same_bits(unpacked_by(steps, packed, value.spec), evaluate([value])[0]):
                records[value] = {
                    **_spec_record(value.spec),
                    "data": self._write(form, packed, added),
                    "unpack": steps,
                }
        return records

    def write_while_there_is_room(self, forms: Iterable[Form]) -> None:
        """Write those of these forms that are not written yet, and that fit the spare bytes."""
        for form in forms:
            if id(form) not in self.records and _stored_bytes(form) <= self._spare_bytes:
                self._write(form, _bytes_of(form), _stored_bytes(form))

    def _write(self, form: Form, packed: Array, added_bytes: int) -> Span:
        span, name = self._data.add(packed, is_mapped=True), form.tensor._spec.format.name
        self.records[id(form)] = {"key": form.key, "format": name, "data": span, "unpack": _unpacking(form)}
        self._spare_bytes -= added_bytes
        return span


class StoredTensors(NamedTuple):
    """The table of tensors of a file that is being read."""

    file: ModelFile
    records: Sequence[Mapping[str, Any]]

    def array(self, number: int) -> Array:
        """Return a copy of a tensor's elements."""
        data = self._data(self.records[number])
        return data if isinstance(data, np.ndarray) else data.read().copy()

    def weights(self, record: Mapping[str, Any]) -> Value:
        """Return the constant that `TensorTable.add_weights` has described. A large one stays in the file."""
        data, name = self._data(self.records[record["tensor"]]), record["name"]
        if "bits" not in record:
            return weights(data, name)
        return weights(PackedArray(data, record["bits"], _spec_of(record)), name)

    def _data(self, record: Mapping[str, Any]) -> Array | MappedArray | PackedInFile:
        spec = _spec_of(record)
        if spec.dtype.hasobject:
            return np.array([*map(str, record["strings"])], object).reshape(spec.shape)
        if "unpack" in record:
            return PackedInFile(_mapped_bytes(self.file, record["data"]), record["unpack"], spec)
        elements = self.file.piece(record["data"]).view(spec.dtype).reshape(spec.shape)
        if _is_large(spec):
            return MappedArray(self.file, record["data"][0], spec)
        return with_canonical_bools(elements.copy())


def stored_weights(
    file: ModelFile, forms: Sequence[Mapping[str, Any]], is_exact: Mapping[str | None, bool]
) -> StoredWeights:
    """Return the forms that `TensorTable.write` has described, as a model's weights look them up."""
    by_key = {
        (each["key"], each["format"]): (_mapped_bytes(file, each["data"]), [*map(tuple, each["unpack"])])
        for each in forms
    }
    return StoredWeights(by_key, dict(is_exact))


def _is_large(spec: TensorSpec) -> bool:
    return spec.nbytes >= LARGE_BYTES and spec.dtype.kind not in "Ob"


def _can_be_stored(form: Form) -> bool:
    spec = form.tensor._spec
    return spec.nbytes >= LARGE_BYTES // 2 and (spec.format is ND or spec.format.unpacking is not None)


def _unpacking(form: Form) -> list[UnpackStep]:
    return unpacking_of(form.tensor._spec) or []


def _stored_bytes(form: Form) -> int:
    return form.tensor._spec.nbytes


def _bytes_of(form: Form) -> Array:
    return form.tensor._view(0, TensorSpec((_stored_bytes(form),), _BYTE)).numpy()


def _as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(_BYTE)


def _have_same_bits(first: Array, second: Array) -> bool:
    return np.array_equal(_as_bytes(first), _as_bytes(second))


def _plain_record(data: DataWriter, array: Array) -> dict[str, Any]:
    record = _spec_record(spec := spec_of(array))
    if spec.dtype.hasobject:
        return record | {"strings": array.ravel().tolist()}
    return record | {"data": data.add(_as_bytes(array), is_mapped=_is_large(spec))}


def _spec_record(spec: TensorSpec) -> dict[str, Any]:
    return {"dtype": spec.dtype.name, "shape": spec.shape}


def _spec_of(record: Mapping[str, Any]) -> TensorSpec:
    if not all(type(size) is int and size >= 0 for size in record["shape"]):
        raise ValueError(f"{record['shape']} is no shape")
    return TensorSpec(tuple(record["shape"]), dtype_named(record["dtype"]))


def _mapped_bytes(file: ModelFile, span: Span) -> MappedArray:
    return MappedArray(file, span[0], spec_of(file.piece(span)))
