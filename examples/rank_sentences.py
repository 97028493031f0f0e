"""Rank sentences by how close their meaning is to a query, with all-MiniLM-L6-v2.

    OPDOCK_BACKEND=numba_fast python examples/rank_sentences.py ["QUERY" ["SENTENCE" ...]]

The first run downloads the model (90 MB) from huggingface.co.
"""

import argparse
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import opdock as od
import opdock.onnx

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I bake bread at home?"
SENTENCES = [
    "The central bank raised interest rates again on Thursday.",
    "Knead the dough, let it rise overnight, and put the loaf in a hot oven.",
    "Jupiter has more than ninety known moons.",
    "Simmer the tomatoes with garlic for a quick pasta sauce.",
    "The goalkeeper saved a penalty in the last minute of the match.",
]


def embed(model: opdock.onnx.Model, texts: list[str]) -> np.ndarray[Any, Any]:
    """A unit vector for each text: the mean over its tokens, without the padding."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()  # to the longest text
    encodings = tokenizer.encode_batch(texts)
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    outputs = model.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    sums = (outputs["last_hidden_state"] * mask[:, :, None]).sum(axis=1)
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description="Rank sentences by their closeness to a query.")
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    arguments = parser.parse_args()
    with od.open(fallback="error") as device:
        model = opdock.onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"), device)
        vectors = embed(model, [arguments.query, *arguments.sentences])
    print(f"{arguments.query} (on {device.backend})")
    for score, sentence in sorted(
        zip(vectors[1:] @ vectors[0], arguments.sentences, strict=True), reverse=True
    ):
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
