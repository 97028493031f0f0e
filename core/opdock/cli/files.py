"""The command line's array files."""

import tokenize
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opdock.kernels.files import checked_path, write_whole
from opdock.operators.definition import Array
from opdock.plugin import ArgumentError


def by_name(flag: str, form: str, options: Sequence[str]) -> dict[str, str]:
    """The values of an option that is written NAME=VALUE."""
    values: dict[str, str] = {}
    for option in options:
        name, _, value = option.partition("=")
        if not name or not value:
            raise ArgumentError(f"{flag} is {option!r}; write it as {form}")
        if name in values:
            raise ArgumentError(f"{flag} names {name!r} twice; give each one once")
        values[name] = value
    return values


def read_inputs(options: Sequence[str]) -> dict[str, Array]:
    files = by_name("--input", "NAME=FILE.npy", options)
    return {name: _read_array(checked_path(file, "--input")) for name, file in files.items()}


def _read_array(path: Path) -> Array:
    try:
        # Mapping, unlike reading, refuses a header that claims more than the file holds.
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise ArgumentError(
            f"cannot read the input {str(path)!r}: {error.strerror}; check the path"
        ) from error
    except (ValueError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise ArgumentError(
            f"{str(path)!r} is cut short, or is not a .npy file of numbers ({error}); "
            "save the array with numpy.save"
        ) from error


def write_outputs(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an .npz file whole, or not at all."""

    def write(draft: Path) -> None:
        # numpy.savez takes the names as keywords, so it cannot save an output that is called "file".
        with zipfile.ZipFile(draft, "x") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)

    write_whole(path, write)
