"""`opdock build`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opdock.cli.local_imports import imported_source, local_imports
from opdock.cli.terminal import Backend, Deterministic, Dims, Inputs, Mode, Shapes, show
from opdock.kernels.binaries.files import checked_path
from opdock.operators.calls import Call
from opdock.plugin import ArgumentError, OpImplMode
from opdock.plugin.modes import mode_names
from opdock.runtime import device as devices

if TYPE_CHECKING:
    from opdock.graph.model import Model


def build(
    source: Annotated[Path, typer.Argument(help="Operators, or a model.", metavar="FILE.py|MODEL.onnx")],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="The package's folder, a saved model named *.opdock, or a kernel store."
        ),
    ],
    backend: Backend = None,
    shapes: Shapes = None,
    dims: Dims = None,
    inputs: Inputs = None,
    mode: Mode = "default",
    deterministic: Deterministic = False,
    operators: Annotated[
        Path | None,
        typer.Option("--source", help="For a model, a Python file to import first.", metavar="FILE.py"),
    ] = None,
) -> None:
    """Compile operators into a package, or a model into one file or into a kernel store."""
    # These are slow to import, as are those below.
    from opdock.graph.file.container import SUFFIX
    from opdock.runtime.loading.kernel_stores import target_of

    source, output = checked_path(source, "the source"), checked_path(output, "--output")
    is_model = source.suffix.lower() != ".py"
    saves_model = is_model and output.suffix.lower() == SUFFIX
    with devices.open(backend, fallback="allow", impl_mode=mode, deterministic=deterministic) as device:
        if saves_model and not device._context.binaries.toolchain:
            show("backend", f"{device.backend}, which compiles no kernels, so the file will hold none")
        else:
            target = target_of(device._context.binaries)
            show("backend", f"{device.backend} ({target.cpu}, vectors of {target.vector_width})")
        if is_model:
            with imported_source(operators):
                _build_from_model(
                    device, source, output, inputs, dims, shapes, operators, saves_model=saves_model
                )
        elif operators or shapes or dims or inputs or deterministic or device.impl_mode != OpImplMode.DEFAULT:
            raise ArgumentError(
                f"{source} holds operators, and only a model takes options other than --output; "
                "say the rest in implement()"
            )
        else:
            _build_package(device, source, output)


def _build_package(device: devices.Device, source: Path, output: Path) -> None:
    from opdock.graph.running.progress import compile_progress
    from opdock.operators.packages.build import build_package

    with compile_progress(None), local_imports(source) as local_modules:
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
    for name in local_modules:
        show(
            "note",
            f"the package does not carry the module {name}; "
            "where it runs, install that or add it to PYTHONPATH",
        )
    show("package", f"{output}; add it to OPDOCK_OPP_PATH")


def _never_given(calls: Iterable[Call]) -> list[tuple[str, str]]:
    inputs = [
        ((call.definition.op_type, name), spec)
        for call in calls
        for name, spec in zip(call.definition.input_names, call.inputs, strict=False)
    ]
    return sorted({key for key, _ in inputs} - {key for key, spec in inputs if spec})


def _build_from_model(
    device: devices.Device,
    source: Path,
    output: Path,
    inputs: Sequence[str] | None,
    dims: Sequence[str] | None,
    shapes: Sequence[str] | None,
    operators: Path | None,
    *,
    saves_model: bool,
) -> None:
    """Write a model file, or else a kernel store."""
    from opdock.cli.inputs import gathered
    from opdock.cli.models import loaded_model
    from opdock.cli.targets import checked_targets, sources_of_run

    model = loaded_model(source, device)
    checked_targets({"--output": output}, lambda: sources_of_run(model, source, inputs, source=operators))
    if not saves_model and not inputs:
        _require_shapes(model, dims, shapes)
    if not saves_model or inputs or dims or shapes:
        model.run(gathered(model, inputs, dims, shapes, seed=0))
    if saves_model:
        model.save(output)
    else:
        model.save_kernels(output)
    _show_gaps(model, has_real_inputs=bool(inputs))
    show("model" if saves_model else "store", f"{output}, {output.stat().st_size:,} bytes")


def _require_shapes(model: "Model", dims: Sequence[str] | None, shapes: Sequence[str] | None) -> None:
    """Refuse an open shape. The shapes decide which operators run, and so what a kernel store holds."""
    from opdock.cli.inputs import shapes_by_name, sizes_by_name
    from opdock.graph.decoders import implied_inputs

    shaped, sized = {*map(model._interface.input_name, shapes_by_name(shapes))}, sizes_by_name(dims)
    shaped.update(implied_inputs(model._interface))
    for name, wanted in model.inputs.items():
        is_known = wanted.shape is not None and all(isinstance(n, int) or n in sized for n in wanted.shape)
        if not is_known and name not in shaped:
            raise ArgumentError(
                f"input {name!r} is {wanted}, which leaves its shape open; "
                f"give it, as in --shape {name}=1,128"
            )


def _show_gaps(model: "Model", *, has_real_inputs: bool) -> None:
    """Say which of a model's work the kernels that were built may not cover."""
    if fallbacks := model.device.fallbacks:
        show("fallback", f"{', '.join(fallbacks)} had no kernel, and will run on the host")
    if not has_real_inputs and model._loaded.is_split:
        show(
            "note",
            "some of its shapes depend on the data, so kernels may be left out; give real --input files",
        )
