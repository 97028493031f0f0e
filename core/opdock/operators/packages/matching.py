"""Select a binary from an operator's config.

A call and an entry are both reduced to fields, such as `inputs[0].dtype`, and fit if those are equal.
Entries are indexed by their fields, so the time does not depend on how many there are.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opdock.operators.calls import Mismatch, Verdict
from opdock.operators.op_types import OP_TYPES
from opdock.operators.packages.dtypes import element_size
from opdock.operators.packages.schema import ANY_RANK, Entry, OpConfig, TensorRecord
from opdock.operators.selection import preferred_modes
from opdock.plugin import OpImplMode

KEY_TEXT_MODE = 2
MODES_IN_PATHS = OpImplMode.HIGH_PERFORMANCE, OpImplMode.HIGH_PRECISION, OpImplMode.SUPPORT_OUT_OF_BOUND_INDEX
Fields = dict[str, Hashable]


class TensorInfo(NamedTuple):
    dtype: str
    format: str = "ND"
    shape: Sequence[int] | None = None


Slots = Sequence[Sequence[TensorInfo] | None]
"""The tensors of each input or output. A slot mostly has one, and is None if it is absent."""


class Query(NamedTuple):
    """A call, in the terms in which a config describes calls."""

    inputs: Slots
    outputs: Slots
    attrs: Sequence[Any] = ()
    mode: OpImplMode = OpImplMode.DEFAULT
    deterministic: bool = False
    key_text: str | None = None
    is_mode_required: bool = False


class _Rules(NamedTuple):
    """How an entry is compared with a call. Most entries share their rules, so there are few."""

    by_key_text: bool = False
    by_size: frozenset[str] = frozenset()
    ignored: frozenset[str] = frozenset()
    """The names of the fields, and of the whole slots, that are not compared."""

    def apply(self, fields: Fields) -> Fields:
        return {
            name: element_size(str(value)) if name in self.by_size else value
            for name, value in fields.items()
            if (name == "key_text") == self.by_key_text
            if name not in self.ignored and name.partition(".")[0] not in self.ignored
        }


class _Candidate(NamedTuple):
    entry: Entry
    rules: _Rules
    variants: list[Fields]
    modes: list[OpImplMode]
    deterministic: tuple[bool, ...]


class Selector:
    """An index of one operator's config, which finds the entry that serves a call."""

    def __init__(self, op_type: str, config: OpConfig) -> None:
        self.entries = entries = [entry for entry in config.bin_list if entry.path]
        self._is_trans_data = OP_TYPES.id_of(op_type) == OP_TYPES.trans_data_id
        self._formats: defaultdict[str, set[str]] = defaultdict(set)
        for entry in entries:
            for slot, tensors in _named_slots(entry.inputs, entry.outputs):
                self._formats[slot].update(
                    info.format for tensor in tensors[:1] for info in _tensor_infos(tensor)
                )
        self.first_dtypes = {
            tensor.dtype for entry in entries for slot in entry.inputs[:1] for tensor in slot
        }
        self._slots_with_rank = _slots_whose_rank_counts(entries)
        self._counted_attrs = _attrs_that_count(entries)
        self._candidates = [self._candidate(entry) for entry in entries]
        self._modes = {mode for candidate in self._candidates for mode in candidate.modes}
        self._index: defaultdict[_Rules, dict[Hashable, int]] = defaultdict(dict)
        for position, (_, rules, variants, modes, flags) in enumerate(self._candidates):
            for key in itertools.product([frozenset(fields.items()) for fields in variants], modes, flags):
                self._index[rules].setdefault(key, position)

    def select(self, query: Query) -> Entry | None:
        """Return the first entry that fits the query, or None."""
        fields, mode = self._fields(query), self._mode(query)
        found = (
            positions.get((frozenset(rules.apply(fields).items()), mode, query.deterministic))
            for rules, positions in self._index.items()
        )
        first = min((position for position in found if position is not None), default=None)
        return None if first is None else self.entries[first]

    def verdicts(self, query: Query) -> list[Verdict]:
        fields, mode, chosen = self._fields(query), self._mode(query), self.select(query)
        verdicts = []
        for entry, rules, variants, modes, flags in self._candidates:
            mismatches = min((_differences(variant, rules.apply(fields)) for variant in variants), key=len)
            if mode not in modes:
                mismatches.append(Mismatch("impl_mode", ",".join(each.text for each in modes), mode.text))
            if query.deterministic not in flags:
                wanted = str(query.deterministic).lower()
                mismatches.append(Mismatch("deterministic", entry.deterministic, wanted))
            verdicts.append(Verdict(entry.path, mismatches, entry is chosen))
        return verdicts

    def _mode(self, query: Query) -> OpImplMode:
        """Choose the mode from those of all entries. A call that fits no entry in it tries no other."""
        if query.is_mode_required:
            return query.mode
        return next(
            (mode for mode in preferred_modes(query.mode) if mode in self._modes), OpImplMode.HIGH_PERFORMANCE
        )

    def _fields(self, query: Query) -> Fields:
        fields: Fields = {"key_text": query.key_text}
        for slot, tensors in _named_slots(query.inputs, query.outputs):
            if tensors is not None:
                fields[f"{slot}.length"] = len(tensors)
            for dtype, format, shape in (tensors or ())[:1]:
                listed = self._formats.get(slot, set())
                fields[f"{slot}.dtype"] = dtype
                fields[f"{slot}.format"] = format if format in listed or "ND" not in listed else "ND"
                if slot in self._slots_with_rank:
                    fields[f"{slot}.rank"] = None if shape is None else len(shape)
                if self._is_trans_data and format == "FRACTAL_Z" and shape and len(shape) == 4:
                    fields[f"{slot}.last_dim"] = shape[-1]
        for position in self._counted_attrs:
            value = query.attrs[position] if position < len(query.attrs) else None
            fields[f"attrs[{position}]"] = _attr_text(value)
        return fields

    def _candidate(self, entry: Entry) -> _Candidate:
        if entry.simplified_key_mode == KEY_TEXT_MODE:
            rules = _Rules(by_key_text=True)
            texts = dict.fromkeys(key.split("/", 2)[-1] for key in entry.simplified_key)
            queries = [Query((), (), key_text=text) for text in texts or [""]]
        else:
            rules = self._rules(entry)
            queries = list(_queries(entry))
        flags = {"true": (True,), "false": (False,), "ignore": (False, True)}[entry.deterministic]
        return _Candidate(
            entry, rules, [rules.apply(self._fields(query)) for query in queries], entry_modes(entry), flags
        )

    def _rules(self, entry: Entry) -> _Rules:
        by_size, ignored = set(), set()
        for slot, tensors in _named_slots(entry.inputs, entry.outputs):
            optional_mode = (
                entry.optional_input_mode if slot.startswith("inputs") else entry.optional_output_mode
            )
            if optional_mode == "gen_placeholder" and (not tensors or tensors[0].param_type == "optional"):
                ignored.add(slot)
            for tensor in tensors[:1]:
                if tensor.dtype_match_mode == "DtypeByte":
                    by_size.add(f"{slot}.dtype")
                if entry.dynamic_param_mode == "folded_with_desc":
                    ignored.add(f"{slot}.length")
                if tensor.shape == ANY_RANK and slot in self._slots_with_rank:
                    ignored.add(f"{slot}.rank")
        values = _attr_values(entry)
        ignored.update(f"attrs[{i}]" for i in self._counted_attrs if i >= len(values) or _is_any(values[i]))
        return _Rules(False, frozenset(by_size), frozenset(ignored))


def entry_modes(entry: Entry) -> list[OpImplMode]:
    """Return the modes that an entry serves. A mode's name in its path overrides `implMode`."""
    in_path = [mode for mode in MODES_IN_PATHS if mode.text in entry.path][:1]
    listed = [OpImplMode.parse(name.strip()) for name in (entry.impl_mode or "").split(",")]
    known: list[OpImplMode] = [
        mode for mode in listed if mode not in (OpImplMode.RESERVED, OpImplMode.DEFAULT)
    ]
    return in_path or known or [OpImplMode.HIGH_PRECISION]


def _named_slots(inputs: Sequence[Any], outputs: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for side, slots in (("inputs", inputs), ("outputs", outputs)):
        for position, slot in enumerate(slots):
            yield f"{side}[{position}]", slot


def _tensor_infos(tensor: TensorRecord) -> list[TensorInfo]:
    """Return the tensors that a record stands for: several, if it has lists of dtypes or formats."""
    dtypes = tensor.dtype_for_bin_query or [tensor.dtype]
    formats = ["ND" if name == "ALL" else name for name in tensor.format_for_bin_query or [tensor.format]]
    return [
        TensorInfo(_item_or_last(dtypes, i), _item_or_last(formats, i), tensor.shape)
        for i in range(max(len(dtypes), len(formats)))
    ]


def _item_or_last(items: Sequence[Any], position: int) -> Any:
    return items[min(position, len(items) - 1)]


def _queries(entry: Entry) -> Iterator[Query]:
    """Yield the calls that an entry describes. The lists of its tensors run in parallel."""
    slots = [
        (_tensor_infos(tensors[0]), len(tensors)) if tensors else None
        for tensors in (*entry.inputs, *entry.outputs)
    ]
    for i in range(max((len(slot[0]) for slot in slots if slot), default=1)):
        given = [slot and [_item_or_last(slot[0], i)] * slot[1] for slot in slots]
        yield Query(given[: len(entry.inputs)], given[len(entry.inputs) :], _attr_values(entry))


def _slots_whose_rank_counts(entries: Iterable[Entry]) -> set[str]:
    """Return the inputs in whose rank entries differ, before any says that it takes all ranks."""
    shapes: defaultdict[str, list[list[int]]] = defaultdict(list)
    for entry in entries:
        for slot, tensors in _named_slots(entry.inputs, ()):
            shapes[slot] += [tensor.shape for tensor in tensors[:1]]
    return {
        slot
        for slot, each in shapes.items()
        if len({len(shape) for shape in itertools.takewhile(lambda shape: shape != ANY_RANK, each)}) > 1
    }


def _attrs_that_count(entries: Sequence[Entry]) -> list[int]:
    if all(entry.simplified_key_mode == 0 for entry in entries):
        return []
    columns = itertools.zip_longest(*map(_attr_values, entries))
    return [
        position
        for position, values in enumerate(columns)
        if any(isinstance(value, bool | str) and not _is_any(value) for value in values)
        or len({None if _is_any(value) else _attr_text(value) for value in values}) > 1
    ]


def _attr_values(entry: Entry) -> list[Any]:
    return [attr.value for attr in entry.attrs or ()]


def _is_any(value: Any) -> bool:
    return value is None or value == "ALL" or isinstance(value, dict)


def _attr_text(value: Any) -> str | None:
    """Return an attribute as text that is equal if the values count as equal."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    if isinstance(value, float | np.floating):
        with np.errstate(over="ignore"):
            single = np.float32(value)
        return str(int(single) if float(single).is_integer() else single)
    return None if value is None else repr(value) if isinstance(value, str) else str(value)


def _differences(offered: Fields, wanted: Fields) -> list[Mismatch]:
    mismatches = []
    for name in {**offered, **wanted}:
        slot, _, part = name.partition(".")
        is_absent = part and not (f"{slot}.dtype" in offered and f"{slot}.dtype" in wanted)
        if offered.get(name) != wanted.get(name) and (
            part == "dtype" or not is_absent or wanted.get(name) == 0
        ):
            lacking = "absent" if is_absent else "unspecified"
            shown = (lacking if side.get(name) is None else str(side[name]) for side in (offered, wanted))
            mismatches.append(Mismatch(name, *shown))
    return mismatches
