"""The command line's array files."""

import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from opdock.kernels.files import checked_path, write_whole
from opdock.onnx.reading import array_of, mistaken_for
from opdock.operators.definition import Array
from opdock.plugin import ArgumentError
from opdock.plugin.errors import ModelError

_RESAVE = "save the array with numpy.save"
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
            return _from_protobuf(path, containers)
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
    except (*_DAMAGE, DecodeError, ModelError, TypeError) as error:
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


def _from_protobuf(path: Path, containers: tuple[str, ...]) -> dict[str, Any]:
    """The bytes do not say what they are, but the first field of a container is its name."""
    kind: Any = {"sequence": onnx.SequenceProto, "optional": onnx.OptionalProto}.get(
        next(iter(containers), ""), onnx.TensorProto
    )
    message = kind.FromString(content := path.read_bytes())
    message.DiscardUnknownFields()
    if not content or message.ByteSize() < len(content):
        raise ValueError(f"it is no {kind.__name__}, which the input takes")
    if kind is onnx.TensorProto:
        return {str(message.name): array_of(message, path)}
    return {
        "": numpy_helper.to_list(message) if kind is onnx.SequenceProto else numpy_helper.to_optional(message)
    }


def writable(targets: Mapping[str, Path | None], sources: Iterable[Path | None]) -> list[Path | None]:
    """Checked before any work, so that none is replaced by a run that must fail, or by another."""
    taken = {os.path.realpath(os.path.expanduser(path)) for path in sources if path}
    paths = [path and checked_path(path, flag) for flag, path in targets.items()]
    for flag, path in zip(targets, paths, strict=True):
        if path and (real := os.path.realpath(path)) in taken:
            raise ArgumentError(f"{flag} is {str(path)!r}, which the command also uses; name another file")
        if path and not os.access(Path(real).parent, os.W_OK):
            raise ArgumentError(f"cannot write {str(path)!r}; give {flag} a file in a writable folder")
        taken |= {real} if path else set()
    return paths


def write_outputs(path: Path, values: Mapping[str, Any]) -> None:
    """Write an .npz file whole, or not at all."""

    def write(draft: Path) -> None:
        # numpy.savez takes the names as keywords, so it cannot save an output that is called "file".
        with zipfile.ZipFile(draft, "x") as archive:
            for name, array in flattened(values):
                with archive.open(name.replace("\0", "\\0") + ".npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, _storable(array))

    write_whole(path, write)


def flattened(values: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """The items of a sequence are name/0, name/1 and so on. An empty optional is left out."""
    for name, value in values.items():
        if isinstance(value, list):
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
