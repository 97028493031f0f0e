"""`opdock inspect`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from opdock.cli.terminal import show
from opdock.kernels.binaries.files import checked_path

_IR_VERSION_TAG = b"\x08"
"""The first byte of an ONNX model, and of no other file that is inspected."""


def inspect(
    file: Annotated[
        Path,
        typer.Argument(
            help="A model, a kernel store, a package's folder, a config, an index or a kernel JSON.",
            metavar="FILE",
        ),
    ],
) -> None:
    """Summarise a model, a kernel store, or a package or one of its files. No code is loaded."""
    path = checked_path(file, "the file")
    # All of these are slow to import.
    from opdock.graph.file.container import is_model_file

    if is_model_file(path):
        from opdock.cli.saved_summary import saved_summary

        lines: Iterable[tuple[str, str]] = saved_summary(path)
    elif _is_onnx_model(path):
        from opdock.cli.model_summary import model_summary

        lines = model_summary(path)
    else:
        from opdock.cli.package_summary import package_summary

        lines = package_summary(path)
    for label, text in lines:
        show(label, text)


def _is_onnx_model(path: Path) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".onnx" or file.read(1) == _IR_VERSION_TAG
