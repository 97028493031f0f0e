"""Tell a backend which kernels a program will need, so that it can compile them all at once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from opdock.graph.ir.evaluation import with_sizes
from opdock.graph.ir.nodes import Node
from opdock.graph.sizes.dims import hint_of
from opdock.operators.calls import Call
from opdock.operators.planner import Planner, preference_of
from opdock.operators.tiling import tile
from opdock.plugin import ND, Error, Format, FunctionSource, TensorSpec

MAX_CALLS = 256
"""Each of these is tiled once more, and a program with more distinct calls has met its kernels by then."""


@contextmanager
def compiling_ahead(
    planner: Planner, nodes: Sequence[Node], formats: Mapping[tuple[Node, int], Format]
) -> Iterator[None]:
    """Have the backend compile its kernels for these nodes, while the `with` block packs the weights.

    `formats` has the format of each constant input, by its node and position.
    """
    store = planner.device._context.binaries
    binaries = [*_binaries(planner, nodes, formats)] if store.resolver.compiles_ahead else []
    if not binaries:
        yield
        return
    with store.resolver.compile_ahead(binaries):
        store.start()  # the backend's own code may need compiling too
        yield


def _binaries(
    planner: Planner, nodes: Sequence[Node], formats: Mapping[tuple[Node, int], Format]
) -> Iterator[Mapping[int, FunctionSource]]:
    """Yield the functions of each binary that the nodes need at the traced sizes, unless it is prebuilt."""
    device, loader, seen = planner.device, planner._loader, set()
    preference = preference_of(device, None, None)
    for node in nodes:
        definition = node.op._definition
        inputs = tuple(
            x and _at_traced_sizes(x.spec, formats.get((node, at), ND)) for at, x in enumerate(node.inputs)
        )
        if (definition, inputs) in seen or not definition.knows_shapes_beforehand:
            continue
        seen.add((definition, inputs))
        if len(seen) > MAX_CALLS:
            return
        # A user's tiling may count on being called once. Any error comes again when the call is prepared.
        if planner.registry.is_overridden(definition, next(filter(None, inputs)).dtype):
            continue
        outputs = tuple(_at_traced_sizes(spec, spec.format) for spec in node.specs)
        attrs = {name: with_sizes(value, hint_of) for name, value in node.attrs.items()}
        call = Call(definition, inputs, outputs, attrs, preference)
        with suppress(Error):
            choice = all(spec.size for spec in outputs) and planner.registry.select(call)
            if choice and choice.is_backends:
                prebuilt = [*choice.prebuilt, *(loader.prebuilt if loader else ())]
                for _, _, (sources, key, _) in tile(call, choice.implementation, device.info)[0]:
                    if not any(each.find(sources[key]) for each in prebuilt):
                        yield sources


def _at_traced_sizes(spec: TensorSpec, format: Format) -> TensorSpec:
    return TensorSpec(with_sizes(spec.shape, hint_of), spec.dtype, format)
