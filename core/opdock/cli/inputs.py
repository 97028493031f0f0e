"""A model's inputs, from the options that give or describe them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opdock.cli.files import flattened, read_values
from opdock.cli.terminal import by_name, show
from opdock.graph.model import Model
from opdock.kernels.binaries.files import checked_path
from opdock.operators.definition import spec_of
from opdock.plugin import ArgumentError


def gathered(
    model: Model,
    files: Sequence[str] | None,
    dims: Sequence[str] | None,
    shapes: Sequence[str] | None,
    seed: int,
) -> dict[str, Any]:
    """From files, or else seeded."""
    if files and (dims or shapes or seed):
        raise ArgumentError(
            "--dim, --shape and --seed describe seeded inputs; give those or --input, not both"
        )
    if files:
        return from_files(model, files)
    values = model.seeded_inputs(dims=sizes_by_name(dims), shapes=shapes_by_name(shapes), seed=seed)
    if model._loaded.contents.source.saved_inputs:
        show("inputs", "saved in the model")
    if values:
        show("inputs", f"seeded: {described(values)}")
    return values


def described(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {spec_of(array)}" for name, array in flattened(values))


def input_paths(model: Model, options: Sequence[str]) -> list[Path]:
    """Return the file that each --input option names."""
    return [checked_path(_split(model, option)[1], "--input") for option in options]


def from_files(model: Model, options: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for option in options:
        for name, value in _named_values(model, option):
            if name in values:
                raise ArgumentError(f"--input gives {name!r} twice; give each one once")
            # NumPy saves the types of ml_dtypes as raw bytes.
            wanted = np.dtype(model._interface.inputs[name].dtype)
            is_raw = isinstance(value, np.ndarray) and value.dtype == f"V{wanted.itemsize}"
            values[name] = value.view(wanted) if is_raw and wanted.type.__module__ != "numpy" else value
    return values


def _named_values(model: Model, option: str) -> Iterator[tuple[str, Any]]:
    given, file = _split(model, option)
    path = checked_path(file, "--input")
    likely = model._interface.input_name(given) if given else _named_by_its_file(model, path.stem)
    values = _with_sequences(
        model, read_values(path, model._interface.inputs[likely].containers if likely else ())
    )
    if given and len(values) > 1:
        if likely not in values:
            raise ArgumentError(
                f"{str(path)!r} holds {list(values)}, but not {given!r}; give a file of one array"
            )
        values = {likely: values[likely]}
    for stored, value in values.items():
        chosen = likely if given else _known(model, stored) or (likely if len(values) == 1 else stored)
        if not chosen:
            raise ArgumentError(
                f"--input is {option!r}; write it as NAME=FILE, with a name from {list(model.inputs)}"
            )
        yield model._interface.input_name(chosen), value


def _named_by_its_file(model: Model, stem: str) -> str:
    names = list(model.inputs)
    numbered = {f"input_{i}": name for i, name in enumerate(names)}  # as ONNX's test data are
    return _known(model, stem) or numbered.get(stem) or (names[0] if len(names) == 1 else "")


def _with_sequences(model: Model, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Joins name/0, name/1 and so on, which is how --output saves a sequence."""
    values = dict(stored)
    for name in (name for name, wanted in model.inputs.items() if "sequence" in wanted.containers):
        while (item := f"{name}/{len(values.get(name, ()))}") in values:
            values.setdefault(name, []).append(values.pop(item))
    return values


def _split(model: Model, option: str) -> tuple[str, str]:
    """Both a name and a path may have = in them."""
    cuts = [(option[:i], option[i + 1 :]) for i, character in enumerate(option) if character == "="]
    named = [cut for cut in cuts if _known(model, cut[0])]
    if named or (cuts and not os.path.exists(option)):
        return named[-1] if named else cuts[0]
    return "", option


def _known(model: Model, name: str) -> str:
    try:
        return model._interface.input_name(name)
    except ArgumentError:
        return ""


def sizes_by_name(options: Sequence[str] | None) -> dict[str, int]:
    sizes = by_name("--dim", "NAME=SIZE", options)
    for name, text in sizes.items():
        if not re.fullmatch(r"\d{1,18}", text.strip()):
            raise ArgumentError(f"--dim of {name!r} is {text!r}; give one size from 0, as in {name}=8")
    return {name: int(text) for name, text in sizes.items()}


def shapes_by_name(options: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    return {name: _shape(name, text) for name, text in by_name("--shape", "NAME=1,128", options).items()}


def _shape(name: str, text: str) -> tuple[int, ...]:
    sizes = [size for size in re.split(r"[x,\s]+", text.strip(" []()").lower()) if size]
    if not all(re.fullmatch(r"\d{1,18}", size) for size in sizes):
        raise ArgumentError(
            f"--shape of {name!r} is {text!r}; give sizes with commas between, as in {name}=1,128"
        )
    return tuple(map(int, sizes))
