"""The `opdock` command."""

import sys

import typer

from opdock.cli.backends import list_backends
from opdock.cli.run import run
from opdock.plugin import Error

app = typer.Typer(
    help="An accelerator operator runtime with pluggable backends. OPDOCK_BACKEND chooses the backend.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("run")(run)
app.command("backends")(list_backends)


def main() -> None:
    try:
        app(prog_name="opdock")
    except Error as error:
        # Where the launch was made is of no use to someone who wrote no program.
        sys.exit("error: " + str(error).partition("\n  ")[0])
