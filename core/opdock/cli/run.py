"""`opdock run`."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from opdock.cli import files
from opdock.cli.terminal import Deterministic, Inputs, Mode, show
from opdock.operators.definition import Array, spec_of
from opdock.runtime import device as devices

REPEAT_SECONDS = 0.5
MAX_REPEATS = 20
SHOWN_ELEMENTS = 10


def run(
    model: Annotated[
        Path | None,
        typer.Argument(help="An ONNX file. Without one, a small built-in network.", metavar="[MODEL.onnx]"),
    ] = None,
    inputs: Inputs = None,
    output: Annotated[Path | None, typer.Option(help="Save the outputs by name.", metavar="OUT.npz")] = None,
    check: Annotated[bool, typer.Option(help="Compare the outputs with the NumPy formulas.")] = True,
    kernels: Annotated[
        Path | None, typer.Option(help="A kernel store from `opdock build`.", metavar="STORE")
    ] = None,
    mode: Mode = "default",
    deterministic: Deterministic = False,
) -> None:
    """Run a model, and print its outputs, its time and its agreement with the formulas."""
    import opdock.onnx  # slow to import, and other commands do without it
    from opdock.cli import sample

    arrays = files.read_inputs(inputs or [])
    if model is None and not arrays:
        arrays = sample.sample_inputs()
    # Fallbacks are reported below, in place of a Python warning.
    with devices.open(fallback="allow", impl_mode=mode, deterministic=deterministic) as device:
        show("backend", f"{device.backend} ({device.info.name})")
        loaded = opdock.onnx.load(model or sample.sample_model(), device, kernels=kernels, progress=True)
        show("model", str(model or "built-in residual network, seeded weights"))
        start = time.perf_counter()
        results = loaded.run(arrays)
        first = time.perf_counter() - start
        fallbacks = ", ".join(f"{op_type} x{count}" for op_type, count in device.fallbacks.items())
        for name, array in results.items():
            show("output", f"{name} {spec_of(array)} = {_preview(array)}")
        if output:
            files.write_outputs(output, results)
            show("saved", str(output))
        show(
            "time",
            f"{_median_time(lambda: loaded.run(arrays)) * 1e3:.2f} ms a run; the first took {first:.2f} s",
        )
        if fallbacks:
            show("fallback", f"{fallbacks} had no kernel, and ran as NumPy formulas")
        if check:
            difference = _difference(results, loaded.run_formulas(arrays))
            show("agreement", f"differs from the NumPy formulas by {difference:.1e} of the largest output")


def _preview(array: Array) -> str:
    shown = [
        f"{item:.4g}" if isinstance(item, float) else str(item)
        for item in array.ravel()[:SHOWN_ELEMENTS].tolist()
    ]
    return f"[{' '.join(shown)}{' ...' if array.size > SHOWN_ELEMENTS else ''}]"


def _median_time(action: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < MAX_REPEATS and sum(times) < REPEAT_SECONDS:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _difference(results: Mapping[str, Array], references: Mapping[str, Array]) -> float:
    """The worst of the outputs, each relative to its largest finite element. NaN agrees only with NaN."""
    worst = 0.0
    for name, reference in references.items():
        got, wanted = results[name].astype(np.float64), reference.astype(np.float64)
        differs = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
        errors = np.nan_to_num(np.abs(got[differs] - wanted[differs]), nan=np.inf, posinf=np.inf)
        worst = max(worst, errors.max(initial=0) / (np.abs(wanted[np.isfinite(wanted)]).max(initial=0) or 1))
    return worst
