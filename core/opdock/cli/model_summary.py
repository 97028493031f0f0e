"""What `opdock inspect` says of an ONNX model."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx

from opdock.onnx.reader.files import external_locations, read
from opdock.onnx.reader.types import input_type
from opdock.opset.element_types import REDO
from opdock.plugin import Error
from opdock.plugin.errors import ModelError


def model_summary(path: Path) -> Iterator[tuple[str, str]]:
    """Yield labelled lines on a model's versions, inputs, outputs, operators and external data.

    Raises ModelError if the file is no ONNX model.
    """
    proto = read(path).proto
    if not proto.HasField("graph"):
        raise ModelError(f"{str(path)!r} has no graph, so it is cut short, or is not an ONNX model; {REDO}")
    producer = f", written by {proto.producer_name} {proto.producer_version}" if proto.producer_name else ""
    yield "model", f"{path}: ONNX, IR version {proto.ir_version}{producer}".rstrip()
    yield "opsets", ", ".join(f"{each.domain or 'ai.onnx'} {each.version}" for each in proto.opset_import)
    constants = {tensor.name for tensor in proto.graph.initializer}
    yield from (("input", _described(each)) for each in proto.graph.input if each.name not in constants)
    yield from (("output", _described(each)) for each in proto.graph.output)
    counts = Counter(_op_types(proto.graph.node))
    yield "nodes", ", ".join(f"{op_type} x{count}" for op_type, count in counts.most_common()) or "none"
    for location in sorted(external_locations(proto)):
        if os.path.isfile(path.parent / location):
            yield "data", location
        else:
            yield "note", f"its external data {location!r} is missing"
    yield "next", "`opdock run` runs it, and `opdock build` saves it with its kernels"


def _described(value: onnx.ValueInfoProto) -> str:
    try:
        return f"{value.name} {input_type(value.name, value.type)}"
    except Error:  # its type is left out, or is one that no input of ours may have, such as a map
        return str(value.name)


def _op_types(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _op_types(graph.node)
