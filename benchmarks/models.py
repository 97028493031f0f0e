"""The real models that the benchmarks and the tests run."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

Arrays = dict[str, np.ndarray[Any, Any]]
MINILM_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
NETWORKS = [
    *("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50"),
    *("shufflenet", "squeezenet", "vgg19", "zfnet512"),
]


def minilm_path(file: str = "model.onnx") -> Path:
    return Path(hf_hub_download(MINILM_REPOSITORY, f"onnx/{file}"))


def minilm_inputs(batch: int, length: int, padded: bool = False) -> Arrays:
    """Random tokens. With `padded`, each sentence ends early, at a length of its own."""
    random = np.random.default_rng(batch * 1000 + length)
    lengths = random.integers(1, max(length, 2), (batch, 1)) if padded else np.full((batch, 1), length)
    mask = (np.arange(length) < lengths).astype(np.int64)
    tokens = random.integers(1000, 30000, (batch, length)) * mask
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}


def network(title: str) -> onnx.ModelProto:
    """One of the `NETWORKS` that ship with onnx, with seeded weights in place of its constant ones.

    It ends at the logits, since a softmax would hide all errors but those in the largest.
    """
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{title}.onnx")
    graph, random = model.graph, np.random.default_rng(0)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    positive = {node.input[i] for node in graph.node if node.op_type == "BatchNormalization" for i in (1, 4)}
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            name, shape = node.output[0], tuple(weights.pop(node.input[0]))
            spread = np.sqrt(2 / np.prod(shape[1:])) if len(shape) > 1 else 0.1
            values = (
                random.uniform(0.5, 1.0, shape)
                if name in positive
                else random.standard_normal(shape) * spread
            )
            weights[name] = values.astype(np.float32)
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    if nodes[-1].op_type == "Softmax":
        graph.output[0].name = nodes.pop().input[0]
    used = {name for node in nodes for name in node.input}
    inputs = [item for item in graph.input if item.name in used - weights.keys()]
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items() if name in used]
    seeded = helper.make_graph(nodes, title, inputs, list(graph.output), tensors)
    return helper.make_model(seeded, opset_imports=list(model.opset_import), ir_version=7)


def resnet50_inputs() -> Arrays:
    return {"gpu_0/data_0": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
