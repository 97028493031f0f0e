"""Export a Hugging Face language model to ONNX, with its cache as inputs and outputs under Optimum's names.

    python examples/export_decoder.py HuggingFaceTB/SmolLM2-135M-Instruct smollm/model.onnx

It needs the `export` extra, and takes a minute or two. The weights go into a second file beside the first.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers


class Step(torch.nn.Module):  # type: ignore[misc]
    """One step of a language model, which takes its cache as a flat list of tensors and gives it back so."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, position_ids: Any, past: list[Any]) -> Any:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        result = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
            use_cache=True,
        )
        return result.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export(model: Any, path: Path) -> None:
    """Write a causal language model of `transformers` to an ONNX file, for any batch and any lengths."""
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    depth = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    names = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    # The sizes of the example differ from each other and from 1, so that the exporter keeps them all open.
    batch, old, new = 2, 5, 3
    tokens = torch.ones(batch, new, dtype=torch.long)
    mask, positions = (
        torch.ones(batch, old + new, dtype=torch.long),
        torch.arange(old, old + new).repeat(batch, 1),
    )
    past = [torch.zeros(batch, heads, old, depth) for _ in names]
    by_token, by_position = {0: "batch", 1: "sequence"}, {0: "batch", 1: "total"}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        torch.onnx.export(
            Step(model).eval(),
            (tokens, mask, positions, past),
            Path(drafts, path.name),
            verbose=False,
            input_names=[
                "input_ids",
                "attention_mask",
                "position_ids",
                *(f"past_key_values.{x}" for x in names),
            ],
            output_names=["logits", *(f"present.{name}" for name in names)],
            dynamic_shapes=(by_token, by_position, by_token, [{0: "batch", 2: "past"}] * len(past)),
        )
        # The model's own file comes last, so that it exists only once the export is whole.
        for draft in sorted(Path(drafts).iterdir(), reverse=True):
            draft.replace(path.with_name(draft.name))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("repository", help="the model's name on huggingface.co, or its folder")
    parser.add_argument("path", type=Path, help="the ONNX file to write")
    options = parser.parse_args()
    export(
        transformers.AutoModelForCausalLM.from_pretrained(options.repository, dtype=torch.float32),
        options.path,
    )


if __name__ == "__main__":
    main()
