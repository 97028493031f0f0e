"""`opdock build`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from opdock.cli import files
from opdock.cli.terminal import Deterministic, Inputs, Mode, show
from opdock.kernels.files import checked_path
from opdock.operators.calls import Call
from opdock.operators.definition import Array, spec_of
from opdock.plugin import ArgumentError, OpImplMode
from opdock.plugin.modes import mode_names
from opdock.runtime import device as devices
from opdock.runtime.tensor import checked_shape

if TYPE_CHECKING:
    from opdock.onnx import ModelInput


def build(
    source: Annotated[Path, typer.Argument(help="Operators, or a model.", metavar="FILE.py|MODEL.onnx")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The package's folder, or the kernel store's file.")
    ],
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", help="The shape of one of the model's inputs.", metavar="NAME=1,128"),
    ] = None,
    inputs: Inputs = None,
    mode: Mode = "default",
    deterministic: Deterministic = False,
) -> None:
    """Compile operators into a package, or a model's kernels into a kernel store."""
    from opdock.runtime.shipping import target_of  # slow to import, as are those below

    source, output = checked_path(source, "the source"), checked_path(output, "--output")
    with devices.open(fallback="allow", impl_mode=mode, deterministic=deterministic) as device:
        target = target_of(device._context)
        show("backend", f"{device.backend} ({target.cpu}, vectors of {target.vector_width})")
        if source.suffix.lower() != ".py":
            _build_store(device, source, output, shapes or [], inputs or [])
        elif shapes or inputs or deterministic or device.impl_mode != OpImplMode.DEFAULT:
            raise ArgumentError(
                f"{source} holds operators, and only a model takes options other than --output; "
                "say the rest in implement()"
            )
        else:
            _build_package(device, source, output)


def _build_package(device: devices.Device, source: Path, output: Path) -> None:
    from opdock.onnx.progress import compile_progress
    from opdock.operators.packages.build import build_package

    with compile_progress(None):
        built = build_package(source, output, device)
    for variant, binary in built:
        call = variant.call
        dtypes = ", ".join(spec.dtype.name if spec else "none" for spec in call.inputs)
        keys = [function.tiling_key for function in binary.functions]
        show(
            "binary", f"{call.definition.op_type}({dtypes}), {mode_names(variant.modes)}, tiling keys {keys}"
        )
    for op_type, name in _never_given(variant.call for variant, _ in built):
        show("note", f"no example gives {op_type} its input {name}, so the package serves no call that does")
    show("package", f"{output}; add it to OPDOCK_OPP_PATH")


def _never_given(calls: Iterable[Call]) -> list[tuple[str, str]]:
    inputs = [
        ((call.definition.op_type, name), spec)
        for call in calls
        for name, spec in zip(call.definition.input_names, call.inputs, strict=False)
    ]
    return sorted({key for key, _ in inputs} - {key for key, spec in inputs if spec})


def _build_store(
    device: devices.Device, source: Path, output: Path, shapes: Sequence[str], inputs: Sequence[str]
) -> None:
    import opdock.onnx

    model = opdock.onnx.load(source, device)
    arrays = _arrays(model.inputs, files.by_name("--shape", "NAME=1,128", shapes), files.read_inputs(inputs))
    show("inputs", ", ".join(f"{name} {spec_of(array)}" for name, array in arrays.items()))
    model.run(arrays)
    model.save_kernels(output)
    if device.fallbacks:
        show("fallback", f"{', '.join(device.fallbacks)} had no kernel, and will run as NumPy formulas")
    if not inputs and model._network.depends_on_data:
        show(
            "note",
            "some of its shapes depend on the data, and zeros may leave kernels out; give real --input files",
        )
    show("store", f"{output}, {output.stat().st_size:,} bytes")


def _arrays(
    declared: Mapping[str, "ModelInput"], shapes: Mapping[str, str], given: Mapping[str, Array]
) -> dict[str, Array]:
    """Those that are not given are zeros, which every index may be."""
    for name in shapes:
        if name not in declared or name in given:
            raise ArgumentError(
                f"--shape names {name!r}; give each input one --shape or one --input, "
                f"and choose from {list(declared)}"
            )
    arrays = dict(given)
    for name, wanted in declared.items():
        if name in given:
            continue
        shape = _shape(name, shapes[name]) if name in shapes else wanted.shape
        if shape is None or not all(isinstance(size, int) for size in shape):
            raise ArgumentError(
                f"input {name!r} is {wanted}, which leaves its shape open; "
                f"give it, as in --shape {name}=1,128"
            )
        try:
            arrays[name] = np.zeros(checked_shape(shape), wanted.dtype)  # type: ignore[arg-type]
        except (MemoryError, ValueError) as error:
            raise ArgumentError(
                f"input {name!r} cannot have the shape {list(shape)}: {error}; give a smaller one"
            ) from None
    return arrays


def _shape(name: str, text: str) -> tuple[int, ...]:
    sizes = [size for size in re.split(r"[x,\s]+", text.strip(" []()").lower()) if size]
    if not all(re.fullmatch(r"\d{1,18}", size) for size in sizes):
        raise ArgumentError(
            f"--shape of {name!r} is {text!r}; give sizes with commas between, as in {name}=1,128"
        )
    return tuple(map(int, sizes))
