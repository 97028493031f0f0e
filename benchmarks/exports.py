"""The models that the benchmarks and the tests export from torch, once, into the user's cache."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import platformdirs
from onnx import numpy_helper

CACHE = platformdirs.user_cache_path("opdock-examples")
EXPORTER = Path(__file__).parents[1] / "examples/export_decoder.py"


def smollm_path() -> Path:
    """Return SmolLM2-135M-Instruct, as the chat example exports it."""
    if not (path := CACHE / "smollm2-135m-instruct/model.onnx").exists():
        command = [sys.executable, str(EXPORTER), "HuggingFaceTB/SmolLM2-135M-Instruct", str(path)]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return path


def bert_path() -> Path:
    """Return BERT-base, for any batch and length."""
    if not (path := CACHE / "bert-base-uncased.onnx").exists():
        import torch
        import transformers

        model = transformers.AutoModel.from_pretrained(
            "google-bert/bert-base-uncased", add_pooling_layer=False
        )
        names = ["input_ids", "attention_mask", "token_type_ids"]
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as drafts:
            torch.onnx.export(
                model.eval(),
                tuple(torch.ones(2, 5, dtype=torch.long) for _ in names),
                draft := Path(drafts, path.name),
                verbose=False,
                external_data=False,
                input_names=names,
                dynamic_shapes=[{0: "batch", 1: "sequence"}] * len(names),
            )
            draft.replace(path)
    return path


def with_all_bits(path: Path, folder: Path) -> Path:
    """Copy a model into a folder, with each matrix changed a little so that it needs all 32 bits."""
    model, random = onnx.load(path), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) == 2:
            noise = 1 + random.random(tuple(tensor.dims), np.float32) / 1000
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * noise, tensor.name))
    onnx.save(model, copy := folder / "all_bits.onnx", save_as_external_data=True)
    return copy
