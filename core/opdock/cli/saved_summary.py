"""What `opdock inspect` says of a saved model."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opdock.graph.file.container import ModelFile
from opdock.graph.file.value_types import stored_type


def saved_summary(path: Path) -> list[tuple[str, str]]:
    """Return lines on a model file's interface, nodes, weights and kernels, or raise `ModelError`."""
    file = ModelFile(path)
    with file.reading() as manifest:
        written = f"format version {file.version}, written by {manifest['writer']}"
        return [
            ("model", f"{path}: saved model, {written}"),
            *_graph_lines(manifest),
            *_built_lines(manifest),
        ]


def _graph_lines(manifest: Any) -> Iterator[tuple[str, str]]:
    graphs = manifest["graphs"]
    for name, kind in manifest["inputs"].items():
        if name not in graphs[-1]["constants"]:
            yield "input", f"{name} {stored_type(kind)}"
    yield from (("output", f"{name} {stored_type(kind)}") for name, kind in manifest["outputs"].items())
    nodes = [node for graph in graphs for node in graph["nodes"]]
    counts = Counter(f"{node.get('domain', '')}.{node['op']}".removeprefix(".") for node in nodes)
    yield "nodes", ", ".join(f"{op_type} x{count}" for op_type, count in counts.most_common()) or "none"
    if operators := sorted({node["operator"] for node in nodes if "operator" in node}):
        yield "needs", f"the definitions of {', '.join(operators)}"


def _built_lines(manifest: Any) -> Iterator[tuple[str, str]]:
    sizes = dict(each["data"] for each in (*manifest["tensors"], *manifest["forms"]) if "data" in each)
    packed = sum(each["data"][1] for each in manifest["forms"] if each["format"] != "ND")
    yield "weights", f"{sum(sizes.values()):,} bytes, of which {packed:,} are packed"
    if kernels := manifest["kernels"]:
        device = f"{kernels['backend']} ({kernels['target']['cpu']}, vectors of {kernels['vectorWidth']})"
        yield "kernels", f"{len(kernels['binaries'])} binaries for {device}"
    else:
        yield "kernels", "none, since the backend that saved it compiles none"
    yield "next", "`opdock run` runs it, on any backend"
