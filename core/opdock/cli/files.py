"""The command line's array files."""

import tokenize
import uuid
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opdock.operators.definition import Array
from opdock.plugin import ArgumentError


def read_inputs(options: Sequence[str]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for option in options:
        name, _, file = option.partition("=")
        if not name or not file:
            raise ArgumentError(f"--input is {option!r}; write it as NAME=FILE.npy")
        if name in arrays:
            raise ArgumentError(f"--input names {name!r} twice; give each input once")
        arrays[name] = _read_array(Path(file).expanduser())
    return arrays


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
    draft = path.parent / f".opdock-{uuid.uuid4().hex}.tmp"
    try:
        # numpy.savez takes the names as keywords, so it cannot save an output that is called "file".
        with zipfile.ZipFile(draft, "x") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
        draft.replace(path)
    except OSError as error:
        raise ArgumentError(
            f"cannot write {str(path)!r}: {error.strerror}; give --output a file in a writable folder"
        ) from error
    finally:
        if draft.exists():
            draft.unlink()
