"""`opdock compare`."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from opdock.cli.local_imports import imported_source
from opdock.cli.terminal import Deterministic, Dims, Inputs, Mode, Seed, Shapes, Source, show
from opdock.plugin import ArgumentError
from opdock.runtime import device as devices
from opdock.runtime.support.text import file_stem

MAX_STEM_BYTES = 100
"""With the node's name, this keeps within the 255 bytes of a file's name."""


def compare(
    model: Annotated[Path, typer.Argument(help="An ONNX file.", metavar="MODEL.onnx")],
    backends: Annotated[
        str, typer.Option(help="The one to trust, and the one to test.", metavar="A,B")
    ] = "cpu_ref,numba_fast",
    inputs: Inputs = None,
    dims: Dims = None,
    shapes: Shapes = None,
    seed: Seed = 0,
    tolerance: Annotated[
        float | None, typer.Option(help="For floats, as a share of the largest element.")
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(help="Where the reproducer goes; by default MODEL.NODE.onnx, here.", metavar="FILE"),
    ] = None,
    source: Source = None,
    mode: Mode = "default",
    deterministic: Deterministic = False,
) -> None:
    """Name the first node on which two backends differ, and save it as a model. The status is then 1."""
    import opdock.onnx  # slow to import, and other commands do without it
    from opdock.cli.inputs import gathered
    from opdock.cli.targets import checked_targets, sources_of_run

    names = re.findall(r"[^,\s]+", backends)
    if len(names) != 2:
        raise ArgumentError(f"--backends is {backends!r}; give two names, as in cpu_ref,numba_fast")
    opened = partial(devices.open, fallback="allow", impl_mode=mode, deterministic=deterministic)
    with imported_source(source), opened(names[0]) as first, opened(names[1]) as second:
        show("backends", f"{second.backend} against {first.backend}")
        loaded = opdock.onnx.load(model, first)
        sources = partial(sources_of_run, loaded, model, inputs, source=source)
        checked_targets({"--save": save}, sources)
        values = gathered(loaded, inputs, dims, shapes, seed)
        loaded.close()  # the comparison reads the weights again
        difference = opdock.onnx.compare(model, first, second, values, tolerance=tolerance)
        if second.fallbacks:
            show("fallback", f"{second.backend} has no kernel for {', '.join(second.fallbacks)}")
    if difference is None:
        show("agreement", "the nodes are within the tolerance, alone and together")
        return
    show("differs", str(difference))
    stem = model.stem.encode(errors="ignore")[:MAX_STEM_BYTES].decode(errors="ignore")
    path = save or Path(f"{stem}.{file_stem(difference.node)}.onnx")
    checked_targets({"--save": path}, sources)
    difference.save(path)
    show("saved", f"{path}, with {len(difference.reproducer.graph.node)} node(s) and their inputs")
    raise typer.Exit(1)
