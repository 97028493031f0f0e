"""The command line's array files."""

import re
import reprlib
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opdock.graph.file.file_kinds import mistaken_for
from opdock.kernels.binaries.files import write_whole
from opdock.operators.definition import Array
from opdock.plugin import ArgumentError
from opdock.plugin.errors import ModelError

_RESAVE = "save the array with numpy.save"
_MEMBER_SUFFIX = ".npy"
_MAX_MEMBER_BYTES = 2**16 - 1
"""A zip archive stores the length of a name in two bytes."""
_DAMAGE = (
    ValueError,
    OverflowError,
    SyntaxError,
    EOFError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
    RuntimeError,  # an archive that is encrypted, or packed in a way that Python lacks
)


def read_values(path: Path, containers: tuple[str, ...] = ()) -> dict[str, Any]:
    """By the names that the file gives them, which may be empty. A .pb file needs its `containers` told."""
    try:
        with path.open("rb") as file:
            start = file.peek()
        if start.startswith(b"PK"):
            return _archived(path)
        if what := mistaken_for(start):
            raise ArgumentError(f"{str(path)!r} is no array, but {what.replace('export to ONNX', _RESAVE)}")
        if path.suffix.lower() == ".pb":
            from opdock.cli.onnx_files import read_protobuf  # slow to import

            return read_protobuf(path, containers)
        # Mapping, unlike reading, refuses a header that claims more than the file holds.
        return {"": np.lib.format.open_memmap(path, mode="r")}
    except OSError as error:
        raise ArgumentError(
            f"cannot read the input {str(path)!r}: {error.strerror}; check the path"
        ) from error
    except MemoryError as error:
        raise ArgumentError(f"{str(path)!r} claims more memory than there is ({error}); {_RESAVE}") from error
    except ArgumentError:
        raise
    except (*_DAMAGE, ModelError, TypeError) as error:
        if re.search("object|pickle", str(error), re.IGNORECASE):
            raise ArgumentError(
                f"{str(path)!r} holds Python objects as a pickle, which is never run; "
                "save arrays of numbers or of str"
            ) from error
        raise ArgumentError(
            f"{str(path)!r} is cut short, or is no .npy, .npz or .pb file ({error}); {_RESAVE}"
        ) from error


def _archived(path: Path) -> dict[str, Array]:
    with np.load(path) as archive:
        arrays = {name: archive[name] for name in archive if not name.startswith("__MACOSX/")}
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ArgumentError(
            f"{str(path)!r} is a zip archive of other things than arrays, as PyTorch saves; use numpy.savez"
        )
    return arrays


def write_outputs(path: Path, values: Mapping[str, Any]) -> None:
    """Write a model's outputs to an .npz file, whole or not at all."""
    arrays = list(flattened(values))
    members = member_names(name for name, _ in arrays)

    def write(draft: Path) -> None:
        # numpy.savez takes the names as keywords, so it cannot save an output that is called "file".
        with zipfile.ZipFile(draft, "x") as archive:
            for name, (_, array) in zip(members, arrays, strict=True):
                with archive.open(name, "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, _storable(array))

    write_whole(path, write)


def member_names(names: Iterable[str]) -> list[str]:
    """Return the name that each output has inside an .npz file.

    Raises ArgumentError if a name is too long for that, or if `numpy.load` would give another output for it.
    """
    members = [name.replace("\0", "\\0") + _MEMBER_SUFFIX for name in names]
    counts = Counter(members)
    for member in members:
        name = member.removesuffix(_MEMBER_SUFFIX)
        if len(member.encode()) > _MAX_MEMBER_BYTES:
            most = _MAX_MEMBER_BYTES - len(_MEMBER_SUFFIX)
            problem = f"has a name of {len(name.encode()):,} bytes, and an .npz file allows {most:,}"
        elif counts[member] > 1 or name in counts:  # NumPy also finds the array "y" by the name "y.npy"
            problem = "would have the same name as another in an .npz file"
        else:
            continue
        raise ArgumentError(
            f"the output {reprlib.repr(name)} {problem}; rename it in the model, or leave --output out"
        )
    return members


def flattened(values: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """Yield each array in these values with its name. An empty optional is left out.

    The items of a sequence are name/0, name/1 and so on, and a map is name/keys and name/values.
    """
    for name, value in values.items():
        if isinstance(value, dict):
            yield f"{name}/keys", np.array([*value])
            yield f"{name}/values", np.array([*value.values()], np.float32)
        elif isinstance(value, list):
            yield from flattened({f"{name}/{position}": item for position, item in enumerate(value)})
        elif value is not None:
            yield name, value


def _storable(array: Array) -> Array:
    """The format would pickle strings, and lacks the types of ml_dtypes."""
    if array.dtype.kind == "O":
        return array.astype(str)
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
