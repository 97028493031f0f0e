"""What the commands print, and the options that they share."""

from typing import Annotated

import typer

Inputs = Annotated[
    list[str] | None, typer.Option("--input", help="One of the model's inputs.", metavar="NAME=FILE.npy")
]
Mode = Annotated[str, typer.Option("--mode", help="Impl modes, with commas between.", metavar="MODE")]
Deterministic = Annotated[
    bool, typer.Option("--deterministic", help="Take only kernels whose every run gives the same bits.")
]


def printable(text: str) -> str:
    """Names come from users' files, and must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def show(label: str, text: str) -> None:
    print(f"{label:<10}", printable(text), flush=True)
