"""`opdock inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from opdock.cli.terminal import show
from opdock.kernels.files import checked_path


def inspect(
    file: Annotated[
        Path,
        typer.Argument(
            help="A config, an index, a kernel JSON, a kernel store, or a package's folder.", metavar="FILE"
        ),
    ],
) -> None:
    """Summarise a file of a package, or a kernel store. No code is loaded."""
    from opdock.operators.packages.summaries import summary  # slow to import

    for label, text in summary(checked_path(file, "the file")):
        show(label, text)
