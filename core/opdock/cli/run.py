"""`opdock run`."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from opdock.cli.local_imports import imported_source
from opdock.cli.terminal import Backend, Deterministic, Dims, Inputs, Mode, Seed, Shapes, Source, show
from opdock.operators.definition import spec_of
from opdock.runtime import device as devices

REPEAT_SECONDS = 0.5
MAX_REPEATS = 20
SHOWN_ELEMENTS = 10
FLOAT_NOISE = 1e-4
"""A difference beyond this looks like a fault, unless it is explained."""


def run(
    model: Annotated[
        Path | None,
        typer.Argument(
            help="An ONNX file or a saved model. Without one, a small built-in network.", metavar="[MODEL]"
        ),
    ] = None,
    backend: Backend = None,
    inputs: Inputs = None,
    dims: Dims = None,
    shapes: Shapes = None,
    seed: Seed = 0,
    output: Annotated[Path | None, typer.Option(help="Save the outputs by name.", metavar="OUT.npz")] = None,
    check: Annotated[bool, typer.Option(help="Compare the outputs with the NumPy formulas.")] = True,
    profile: Annotated[bool, typer.Option("--profile", help="Print one run's time by operator.")] = False,
    trace: Annotated[
        Path | None, typer.Option(help="Write one run's timeline, for Perfetto.", metavar="FILE.json")
    ] = None,
    dump_graph: Annotated[
        bool, typer.Option("--dump-graph", help="Print the graph after each pass.")
    ] = False,
    fallback: Annotated[bool, typer.Option(help="Let the host run what has no kernel.")] = True,
    kernels: Annotated[
        Path | None, typer.Option(help="A kernel store from `opdock build`.", metavar="STORE")
    ] = None,
    source: Source = None,
    mode: Mode = "default",
    deterministic: Deterministic = False,
) -> None:
    """Run a model, and print its outputs, its time and its agreement with the formulas."""
    # These are slow to import, and other commands do without them.
    from opdock.cli import files
    from opdock.cli.inputs import gathered
    from opdock.cli.models import loaded_model
    from opdock.cli.targets import checked_targets, sources_of_run
    from opdock.graph.agreement import error_between

    # Fallbacks are reported below, in place of a Python warning.
    policy: Any = "allow" if fallback else "error"
    with (
        imported_source(source),
        devices.open(backend, fallback=policy, impl_mode=mode, deterministic=deterministic) as device,
    ):
        show("backend", f"{device.backend} ({device.info.name})")
        loaded = loaded_model(model, device, kernels, progress=True)
        show("model", str(model or "built-in residual network, seeded weights"))
        output, trace = checked_targets(
            {"--output": output, "--trace": trace},
            lambda: sources_of_run(loaded, model, inputs, kernels, source),
        )
        if output:
            files.member_names(dict.fromkeys(loaded.output_names))  # refuses a name before the run
        values = loaded._loaded.checked(gathered(loaded, inputs, dims, shapes, seed))
        if dump_graph:
            loaded._loaded.contents.executor.variants.dump = print
        start = time.perf_counter()
        results = loaded.run(values)
        first = time.perf_counter() - start
        fallbacks = ", ".join(f"{op_type} x{count}" for op_type, count in device.fallbacks.items())
        for name, value in results.items():
            show("output", f"{name} {_preview(value)}")
        if output:
            files.write_outputs(output, results)
            show("saved", str(output))
        median = _median_time(lambda: loaded.run(values))
        show("time", f"{median * 1e3:.2f} ms a run; the first took {first:.2f} s")
        if fallbacks:
            show("fallback", f"{fallbacks} had no kernel, and ran on the host")
        if profile or trace:
            with device.profile() as profiled:
                loaded.run(values)
        if trace:
            profiled.write_trace(trace)
            show("trace", str(trace))
        program = loaded._loaded.contents.source
        if check and not program.is_repeatable:
            show("agreement", "not compared, since the model draws random numbers without a seed")
        elif check:
            error = error_between([*loaded.run_formulas(values).values()], [*results.values()])
            show("agreement", f"differs from the NumPy formulas by {error:.1e} of the largest output")
            if error > FLOAT_NOISE and program.is_quantised:
                show("", "the model is quantised, so a last bit can grow from layer to layer;")
                show("", "`opdock compare` tells that from a fault, by giving each layer the same inputs")
        if profile:
            print(f"\n{profiled}")


def _preview(value: Any) -> str:
    if value is None or isinstance(value, list):
        return "is an empty optional" if value is None else f"is a sequence of {len(value)}"
    shown = [
        f"{item:.4g}" if isinstance(item, float) else str(item)
        for item in value.ravel()[:SHOWN_ELEMENTS].tolist()
    ]
    return f"{spec_of(value)} = [{' '.join(shown)}{' ...' if value.size > SHOWN_ELEMENTS else ''}]"


def _median_time(action: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < MAX_REPEATS and sum(times) < REPEAT_SECONDS:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
