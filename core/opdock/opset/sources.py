"""Give the compiler a graph of ONNX's nodes as a model, whichever file it was read from."""

from collections.abc import Mapping
from functools import partial

from opdock.graph.running.values import to_host
from opdock.graph.signature import ValueType
from opdock.graph.source import Source
from opdock.opset.entry_points import main_entry
from opdock.opset.nodes import Definitions, Graph
from opdock.opset.rounding import is_quantised
from opdock.opset.saved.writing import SavableGraph

SAVED_INPUTS = "opdock.saved_inputs"
"""A key of the metadata. With it, an input's initializer is fed to each run, and is no constant."""


def source_of_graph(
    graph: Graph,
    definitions: Definitions,
    inputs: Mapping[str, ValueType],
    outputs: Mapping[str, ValueType],
    metadata: Mapping[str, str],
) -> Source:
    """Return a model whose main graph this is, as the compiler takes it."""
    defaults = {name: value for name, value in graph.constants.items() if name in inputs}
    return Source(
        entry_point=partial(main_entry, definitions, graph),
        inputs=inputs,
        outputs=outputs,
        defaults=defaults,
        saved_inputs={name: to_host(value) for name, value in defaults.items() if SAVED_INPUTS in metadata},
        metadata=metadata,
        is_repeatable=all("seed" in node.attrs for node in graph.random_nodes()),
        is_quantised=is_quantised(graph),
        graph=SavableGraph(graph, definitions),
    )
