"""`opdock spawn`."""

import os
import sys
from typing import Annotated

import typer

from opdock.cli.terminal import Backend
from opdock.plugin import ArgumentError
from opdock.runtime.support.text import printable


def spawn(
    n_pes: Annotated[int, typer.Option("-n", help="How many PEs.", metavar="N")],
    program: Annotated[str, typer.Argument(help="A Python program.", metavar="PROGRAM.py")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The program's own.", metavar="[ARGS]...")
    ] = None,
    heap: Annotated[
        str | None,
        typer.Option(help="Each PE's symmetric heap, such as 2G. By default 256M.", metavar="SIZE"),
    ] = None,
    backend: Backend = None,
) -> None:
    """Run a SHMEM program as N processes on this host."""
    from opdock.shmem.spawn import spawn as run_job  # slow to import

    if not os.path.exists(program):
        raise ArgumentError(
            f"there is no file {program!r}; give a Python program, without `python` before it"
        )
    if backend:
        os.environ["OPDOCK_BACKEND"] = backend  # the PEs inherit it
    status, message = run_job(n_pes, ["--", program, *(arguments or ())], heap)
    if message:
        print(f"error: {printable(message)}", file=sys.stderr)
    raise typer.Exit(status)
