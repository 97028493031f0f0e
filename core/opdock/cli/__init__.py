"""The `opdock` command."""

import io
import sys
import warnings
from typing import Annotated

import typer

import opdock
from opdock.cli.backends import list_backends
from opdock.cli.build import build
from opdock.cli.compare import compare
from opdock.cli.conform import conform
from opdock.cli.explain import explain
from opdock.cli.inspect import inspect
from opdock.cli.new_backend import new_backend
from opdock.cli.run import run
from opdock.cli.spawn import spawn
from opdock.plugin import CompileError, Error
from opdock.runtime.support.text import printable

app = typer.Typer(
    help="An accelerator operator runtime with pluggable backends.",
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("run")(run)
app.command("compare")(compare)
app.command("backends")(list_backends)
app.command("conform")(conform)
app.command("new-backend")(new_backend)
app.command("build")(build)
app.command("inspect")(inspect)
app.command("explain")(explain)
app.command("spawn", context_settings={"allow_interspersed_args": False})(spawn)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"opdock {opdock.__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Declare the options that come before any command."""


def main() -> None:
    warnings.formatwarning = lambda message, *place, **line: f"warning: {printable(str(message))}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="opdock")
    except CompileError as error:  # it may hold all that a compiler has printed
        sys.exit("error: " + "\n".join(map(printable, str(error).split("\n"))))
    except Error as error:
        # Where the launch was made is of no use to someone who wrote no program.
        sys.exit("error: " + printable(str(error).partition("\n  ")[0]))
