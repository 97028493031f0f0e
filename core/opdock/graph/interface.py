"""Check the inputs and the names of outputs that a caller gives a model."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from opdock.graph.running.values import borrowed
from opdock.graph.signature import fitted
from opdock.graph.source import Source
from opdock.plugin import ArgumentError
from opdock.runtime.device import Device

_MAPPINGS = dict, Mapping  # a dict is recognised much sooner by its own class
MAX_LISTED = 12
"""An error names at most this many inputs or outputs."""


class Interface:
    """A model's inputs and outputs. It holds none of its weights, and so outlasts closing it."""

    def __init__(self, source: Source) -> None:
        self.inputs = dict(source.inputs)
        """All that may be given."""
        self.required = {name: each for name, each in source.inputs.items() if name not in source.defaults}
        self.outputs = dict(source.outputs)
        self._mistaken_inputs = source.mistaken_inputs

    def input_name(self, name: str) -> str:
        """Return the model's own spelling of an input's name, or raise `ArgumentError` if it has none."""
        if (known := _spelling_in(self.inputs, name)) is None:
            raise self._refusal(f"the model has no input {name!r}")
        return known

    def output_names(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return the model's own spellings of some outputs' names, each once, or raise `ArgumentError`."""
        if isinstance(names, str | bytes) or not isinstance(names, Iterable):
            raise ArgumentError(f"outputs is {names!r}; give a list of names, such as {[*self.outputs][:1]}")
        known = {name: _spelling_in(self.outputs, name) for name in map(str, names)}
        if not known or None in known.values():
            unknown = next((name for name, each in known.items() if each is None), None)
            problem = f"the model has no output {unknown!r}" if known else "outputs is empty"
            raise ArgumentError(f"{problem}; name one or more of {_listed(map(repr, self.outputs))}")
        return tuple(dict.fromkeys(map(str, known.values())))

    def checked(
        self, inputs: Any, saved: Mapping[str, Any], device: Device | None, carried: Collection[str] = ()
    ) -> dict[str, Any]:
        """Return a run's inputs as the model takes them. Those that are `carried` may be left out."""
        if not isinstance(inputs, _MAPPINGS):
            raise self._refusal(
                f"the inputs are of type {type(inputs).__name__}, not a dict by name", carried
            )
        given = {**saved, **inputs}
        if not given.keys() <= self.inputs.keys():
            given = {self.input_name(name): value for name, value in given.items()}
        for name, wanted in self.required.items():
            if name not in given and name not in carried:
                if wanted.containers[:1] != ("optional",):
                    raise self._refusal(f"input {name!r} is missing", carried)
                given[name] = None
        for name, value in given.items():
            if advice := self._mistaken_inputs.get(type(value)):
                raise ArgumentError(
                    f"input {name!r} is a {type(value).__name__}, but the model takes arrays; {advice}"
                )
            given[name] = borrowed(fitted(name, value, self.inputs[name], device))
        return given

    def _refusal(self, problem: str, carried: Collection[str] = ()) -> ArgumentError:
        wanted = _listed(f"{name!r} as {each}" for name, each in self.required.items() if name not in carried)
        return ArgumentError(f"{problem}; give {wanted or 'no inputs'}")


def _listed(items: Iterable[str]) -> str:
    shown = [*items]
    more = [f"and {len(shown) - MAX_LISTED} more"] if len(shown) > MAX_LISTED else []
    return ", ".join(shown[:MAX_LISTED] + more)


def _spelling_in(names: Collection[str], name: str) -> str | None:
    """Find a name, in which an accent may be one character or two, by the system that it was typed on."""
    if name in names:
        return name
    composed = unicodedata.normalize("NFC", str(name))
    return next((known for known in names if unicodedata.normalize("NFC", known) == composed), None)
