"""The `opdock` command."""

import io
import sys
import warnings

import typer

from opdock.cli.backends import list_backends
from opdock.cli.build import build
from opdock.cli.compare import compare
from opdock.cli.conform import conform
from opdock.cli.explain import explain
from opdock.cli.inspect import inspect
from opdock.cli.new_backend import new_backend
from opdock.cli.run import run
from opdock.cli.spawn import spawn
from opdock.plugin import Error
from opdock.runtime.text import printable

app = typer.Typer(
    help="An accelerator operator runtime with pluggable backends. OPDOCK_BACKEND chooses the backend.",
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


def main() -> None:
    warnings.formatwarning = lambda message, *place, **line: f"warning: {printable(str(message))}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="opdock")
    except Error as error:
        # Where the launch was made is of no use to someone who wrote no program.
        sys.exit("error: " + printable(str(error).partition("\n  ")[0]))
