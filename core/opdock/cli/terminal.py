"""What the commands print, and the options that they share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from opdock.plugin import ArgumentError
from opdock.runtime.support.text import printable

Backend = Annotated[
    str | None,
    typer.Option("--backend", help="By default that of OPDOCK_BACKEND, or else cpu_ref.", metavar="NAME"),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", help="Inputs of the model: .npy, .npz or ONNX's .pb.", metavar="[NAME=]FILE"),
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", help="A dynamic dimension of the seeded inputs.", metavar="NAME=SIZE"),
]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", help="The shape of one seeded input.", metavar="NAME=1,128")
]
Seed = Annotated[int, typer.Option("--seed", help="For the inputs that are made when there is no --input.")]
Mode = Annotated[str, typer.Option("--mode", help="Impl modes, with commas between.", metavar="MODE")]
Deterministic = Annotated[
    bool, typer.Option("--deterministic", help="Take only kernels whose every run gives the same bits.")
]
Source = Annotated[
    Path | None, typer.Option("--source", help="Import these operators and kernels first.", metavar="FILE.py")
]


def by_name(flag: str, form: str, options: Sequence[str] | None) -> dict[str, str]:
    values: dict[str, str] = {}
    for option in options or ():
        name, _, value = option.rpartition("=")
        if not name or not value:
            raise ArgumentError(f"{flag} is {option!r}; write it as {form}")
        if name in values:
            raise ArgumentError(f"{flag} names {name!r} twice; give each one once")
        values[name] = value
    return values


def show(label: str, text: str) -> None:
    print(f"{label:<10}", printable(text), flush=True)
