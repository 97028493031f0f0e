"""Check the files that a command will write, so that none takes the place of one that it reads."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from opdock.cli.inputs import input_paths
from opdock.graph.model import Model
from opdock.kernels.binaries.files import checked_path, package_folders
from opdock.operators.packages import layout
from opdock.plugin import ArgumentError

Source = tuple[str, Path]
"""This is a file that the command reads: its role in a message, such as "an input", and its path."""


def checked_targets(
    targets: Mapping[str, Path | None], sources: Callable[[], Iterable[Source]]
) -> list[Path | None]:
    """Return the paths to be written, with ~ expanded, if they can be written and nothing is lost by it.

    Args:
        targets: Each path by the option that gives it, or None where that is left out.
        sources: Lists what the command reads. That parses the model again, so it is called only for a
            target that exists.

    Raises:
        ArgumentError: If a target is a source or another target, by any name or link, or cannot be written.
    """
    paths = [path and checked_path(path, flag) for flag, path in targets.items()]
    earlier: dict[str, str] = {}
    for flag, path in zip(targets, paths, strict=True):
        if path is None:
            continue
        real = os.path.realpath(path)
        role = earlier.get(real)
        if role is None and os.path.exists(real):
            role = next((role for role, source in sources() if _is_same_file(real, source)), None)
        if role:
            raise ArgumentError(
                f"{flag} is {str(path)!r}, which the command also uses, as {role}; name another file"
            )
        is_no_file = os.path.exists(real) and not os.path.isfile(real)
        if is_no_file or not os.access(Path(real).parent, os.W_OK):
            raise ArgumentError(f"cannot write {str(path)!r}; give {flag} a file in a writable folder")
        earlier[real] = flag
    return paths


def sources_of_run(
    model: Model,
    model_path: Path | None,
    inputs: Sequence[str] | None,
    kernels: Path | None = None,
    source: Path | None = None,
) -> Iterator[Source]:
    """Yield every file that running a model with these options reads."""
    if source:
        yield "the source", checked_path(source, "--source")
    if kernels:
        yield "the kernel store", checked_path(kernels, "--kernels")
    for path in input_paths(model, inputs or ()):
        yield "an input", path
        if path.suffix.lower() == ".pb":
            from opdock.cli.onnx_files import external_files_of_input  # slow to import

            yield from (("an input's external data", each) for each in external_files_of_input(path))
    for folder in package_folders():
        files = folder / layout.MANIFEST, *(folder / layout.CONTENT).rglob("*")
        yield from ((f"a part of the package {folder}", file) for file in files)
    if model_path:
        model_path = checked_path(model_path, "the model")
        yield "the model", model_path
        if not model._loaded.contents.source.prebuilt:
            from opdock.cli.onnx_files import external_files_of_model

            yield from (("the model's external data", each) for each in external_files_of_model(model_path))


def _is_same_file(first: str, second: Path) -> bool:
    # By device and inode, which also sees through hard links, mounts and names that ignore case.
    return os.path.exists(second) and second.samefile(first)
