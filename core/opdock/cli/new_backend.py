"""`opdock new-backend`."""

import enum
import os
import re
import tempfile
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from opdock import backends
from opdock.cli.terminal import show
from opdock.plugin import ArgumentError

PLACEHOLDER = "my_backend"
_PROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "opdock-my_backend"
version = "0.1.0"
description = "The my_backend backend for opdock"
requires-python = ">=3.11"
# Not opdock itself: a backend declares the version of the contract, in opdock_describe, and pins no release.
dependencies = ["numpy"]

[project.entry-points."opdock.backends"]
my_backend = "opdock_my_backend{entry_point}"

[tool.hatch.build.targets.wheel]
packages = ["opdock_my_backend"]
"""
_TEST = """\
from pathlib import Path

from opdock import conformance

KNOWN = Path(__file__).with_name("known_failures.txt")

test_conformance = conformance.suite("my_backend", known_failures=KNOWN)
"""
_KNOWN = """\
# Checks that may fail for now, each with its reason, as in:
# operators/Softmax  the device has no infinity
"""


class Compiler(enum.StrEnum):
    """The compilers that a new backend can be written for."""

    CC = "cc"


def new_backend(
    name: Annotated[str, typer.Argument(help="Letters, digits and underscores.")],
    compiler: Annotated[
        Compiler | None,
        typer.Option(
            help="With cc, it compiles kernels as C, and so has every operator. Otherwise it has one."
        ),
    ] = None,
) -> None:
    """Write ./NAME, an installable backend that already works."""
    plain, folder = backends.normalised(name), Path(name.strip())
    if not re.fullmatch(r"[a-z]([a-z0-9_]{0,38}[a-z0-9])?", plain):
        raise ArgumentError(
            f"the name is {name!r}; give up to 40 ASCII letters, digits and inner underscores, "
            "a letter first, such as my_npu"
        )
    if plain in backends.installed() or plain == "bundled":
        raise ArgumentError(f"the name {plain!r} is taken by an installed package; choose another")
    if os.path.lexists(folder):
        raise ArgumentError(f"{folder} exists already; choose another name, or work in another folder")
    scaffold, entry_point = ("cc_backend.py", ":backend") if compiler else ("backend.py", "")
    files = {
        "pyproject.toml": _PROJECT.format(entry_point=entry_point),
        f"opdock_{plain}/__init__.py": resources.files("opdock.cli.scaffold")
        .joinpath(scaffold)
        .read_text("utf-8"),
        "tests/test_conformance.py": _TEST,
        "tests/known_failures.txt": _KNOWN,
    }
    try:
        with tempfile.TemporaryDirectory(prefix=".opdock-", dir=".") as draft:
            for relative, text in files.items():
                (path := Path(draft, plain, relative)).parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text.replace(PLACEHOLDER, plain), "utf-8")
            Path(draft, plain).rename(folder)
    except OSError as error:
        raise ArgumentError(f"cannot write {folder}: {error.strerror}; work in a writable folder") from error
    for relative in files:
        show("wrote", str(folder / relative))
    show("next", f"pip install -e ./{folder} && OPDOCK_BACKEND={plain} opdock conform")
