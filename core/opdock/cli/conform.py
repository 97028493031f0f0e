"""`opdock conform`."""

from pathlib import Path
from typing import Annotated

import typer

from opdock import backends
from opdock.cli.terminal import Backend
from opdock.runtime.support.text import printable


def conform(
    backend: Backend = None,
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run just these: AREA or AREA/NAME, with * for any text.", metavar="CHECK"),
    ] = None,
    known_failures: Annotated[
        Path | None,
        typer.Option(help="Checks that may fail: a name and a reason on each line.", metavar="FILE"),
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the drawn cases.")] = 0,
    examples: Annotated[int, typer.Option(help="The cases for each property, dtype and mode.")] = 30,
    max_elements: Annotated[int, typer.Option(help="Of an operator's drawn inputs.")] = 100_000,
    dtypes: Annotated[
        list[str] | None, typer.Option("--dtype", help="Check operators on just these.", metavar="DTYPE")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Allow only the rounding errors of numba_fast's kernels.")
    ] = False,
    timeout: Annotated[float, typer.Option(help="Seconds after which one case counts as hung.")] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check that the chosen backend keeps the contract. Exits with 1 if it does not."""
    from opdock.conformance import reports  # slow to import
    from opdock.conformance.sessions import Session
    from opdock.conformance.trials import Options

    options = Options(
        backend=backends.chosen_name(backend),
        seed=seed,
        examples=examples,
        max_elements=max_elements,
        dtypes=dtypes or (),
        strict=strict,
    )
    session = Session(options, known_failures, only or (), timeout)
    reports.run_with_progress(session)
    print(reports.as_json(session) if as_json else "\n".join(map(printable, reports.as_table(session))))
    raise typer.Exit(not session.conforms)
