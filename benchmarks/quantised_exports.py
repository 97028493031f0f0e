"""The quantised models that the benchmarks and the tests make, once, in the user's cache."""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.version_converter import convert_version

import exports
import models

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALIBRATION_IMAGES = 4


def _made_once(name: str, write: Callable[[Path], object], file: str = "model.onnx") -> Path:
    """Return a file in the cache's folder of this name, which `write` fills if it is missing."""
    if not (folder := exports.CACHE / name).exists():
        exports.CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=exports.CACHE) as drafts:
            (draft := Path(drafts, name)).mkdir()
            write(draft)
            draft.replace(folder)
    return folder / file


def smollm_by_builder() -> Path:
    """Return SmolLM2 at 4 bits, as the model builder of onnxruntime-genai writes it."""

    def write(folder: Path) -> None:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
        places = ["-m", SMOLLM, "-o", str(folder), "-c", str(folder.parent / "scratch")]
        subprocess.run(
            [*builder, *places, "--extra_options", "hf_token=false"], check=True, stdout=sys.stderr
        )

    return _made_once("smollm2-135m-instruct-int4", write)


def smollm_by_quantiser() -> Path:
    """Return torch's export of SmolLM2, after ONNX Runtime's 4-bit quantiser with its default settings."""

    def write(folder: Path) -> None:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantiser = MatMulNBitsQuantizer(onnx.load(exports.smollm_path()), block_size=32, is_symmetric=True)
        quantiser.process()
        quantiser.model.save_model_to_file(str(folder / "model.onnx"), use_external_data_format=True)

    return _made_once("smollm2-135m-instruct-nbits", write)


GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
}


def smollm_in_q4_0(llama_cpp: Path) -> Path:
    """Return SmolLM2's weights in pure Q4_0, for timing only: it has no tokenizer, and turns other pairs."""

    def write(folder: Path) -> None:
        import gguf
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM)
        config, writer = model.config, gguf.GGUFWriter(floats := folder.parent / "floats.gguf", "llama")
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_vocab_size(config.vocab_size)
        writer.add_tokenizer_model("none")
        for name, weights in model.named_parameters():
            renamed = functools.reduce(lambda text, pair: text.replace(*pair), GGUF_NAMES.items(), name)
            writer.add_tensor(renamed, weights.detach().float().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        command = llama_cpp / "llama-quantize", "--pure", floats, folder / "model.gguf", "Q4_0"
        subprocess.run([*map(str, command)], check=True, capture_output=True)

    return _made_once("smollm2-135m-instruct-q4_0", write, "model.gguf")


def quantise_statically(model: onnx.ModelProto, path: Path, **options: Any) -> None:
    """Write a model of images after ONNX Runtime's static quantiser, which sees a few seeded ones."""
    import onnxruntime
    from onnxruntime import quantization

    (image,) = model.graph.input
    shape, random = [size.dim_value for size in image.type.tensor_type.shape.dim], np.random.default_rng(1)
    images = iter(
        [{image.name: random.standard_normal(shape, np.float32)} for _ in range(CALIBRATION_IMAGES)]
    )

    class Images(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Any:
            return next(images, None)

    with tempfile.TemporaryDirectory() as drafts:
        # This session folds each batch normalisation into its convolution, as the quantiser's manual advises.
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        settings.optimized_model_filepath = prepared = f"{drafts}/model.onnx"
        onnxruntime.InferenceSession(convert_version(model, 13).SerializeToString(), settings)
        quantization.quantize_static(prepared, path, Images(), **options)


def resnet50_in_qdq() -> Path:
    """Return the seeded ResNet-50 in QDQ form, with unsigned activations and a scale for each filter."""

    def write(folder: Path) -> None:
        from onnxruntime.quantization import QuantType

        model = models.network("resnet50")
        for node in model.graph.node:  # the quantiser leaves Sum, which no exporter writes now, in floats
            node.op_type = "Add" if node.op_type == "Sum" else node.op_type
        quantise_statically(model, folder / "model.onnx", per_channel=True, activation_type=QuantType.QUInt8)

    return _made_once("resnet50-qdq", write)
