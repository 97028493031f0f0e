"""Run a user's Python file, and let it import the modules that lie near it."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from opdock.kernels.binaries.files import checked_path
from opdock.operators.host_code import import_as_user


@contextmanager
def imported_source(source: Path | None) -> Iterator[None]:
    """Import the file of `--source`, if any. Its functions may import nearby modules until the block ends."""
    if source is None:
        yield
        return
    source = checked_path(source, "--source")
    with local_imports(source):
        import_as_user(source)
        yield


@contextmanager
def local_imports(source: Path) -> Iterator[list[str]]:
    """Search the current folder and the source's for modules, however the command was started.

    `python -m opdock` searches the current folder anyway. Both come last here, so that a stray file in
    them cannot hide a module that opdock or Numba imports later.

    Yields:
        A list that, once the block has ended, names the modules that were imported from those folders.
    """
    folders = [Path.cwd(), source.resolve().parent]
    earlier_path, earlier_modules = list(sys.path), set(sys.modules)
    imported: list[str] = []
    sys.path.extend(map(str, folders))
    try:
        yield imported
        imported += sorted(name for name in set(sys.modules) - earlier_modules if _lies_in(folders, name))
    finally:
        sys.path[:] = earlier_path


def _lies_in(folders: Sequence[Path], name: str) -> bool:
    """Return whether a module is a top-level one whose file or folder is directly in one of these."""
    if "." in name or not (spec := getattr(sys.modules[name], "__spec__", None)):
        return False
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    return any(Path(place).parent in folders for place in places)
