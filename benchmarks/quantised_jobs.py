"""The jobs of `quantised.py`. Each prints a time and a peak of memory, and imports only its own contender."""

import json
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from any_length_jobs import DECODED_TOKENS, Arrays, Contender, milliseconds, peak_megabytes
from peers import libraries

__all__ = ["DECODED_TOKENS", "PROMPT_TOKENS"]

PROMPT_TOKENS = 128
TIMED_MILLISECONDS = 1500
Feed = Callable[[int], object]


def _genai_decoders(path: str) -> Callable[[], Feed]:
    import onnxruntime_genai as genai

    config = genai.Config(str(Path(path).parent))
    threads = {"intra_op_num_threads": int(os.environ["OPDOCK_THREADS"])}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": threads}}}))
    model = genai.Model(config)

    def new_decoder() -> Feed:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=2048, min_length=2048)
        generator = genai.Generator(model, settings)
        return lambda count: (
            generator.append_tokens(1000 + 7 * np.arange(count))
            if count > 1
            else generator.generate_next_token()
        )

    return new_decoder


def _decoders(name: str, path: str) -> Callable[[], Feed]:
    """Return a function that starts a new text, and gives a function that feeds that so many more tokens."""
    if name == "genai":
        return _genai_decoders(path)
    model = Contender(name, path)
    return lambda: model.decoder(in_a_session=name == "session")


def decode(name: str, path: str) -> float:
    """Return the median, over a few texts, of the mean time of a token after a short prompt."""
    new_decoder, means = _decoders(name, path), []
    for _ in range(4):
        (feed := new_decoder())(4)
        means.append(statistics.mean([milliseconds(feed, 1) for _ in range(1 + DECODED_TOKENS)][1:]))
    return statistics.median(means[1:])


def prompt(name: str, path: str) -> float:
    """Return the median time of the first step of a text."""
    new_decoder = _decoders(name, path)
    return statistics.median([milliseconds(new_decoder(), PROMPT_TOKENS) for _ in range(6)][1:])


def _median_run(name: str, path: str, inputs: Arrays) -> float:
    contender = {"onnxruntime": libraries.ORT, "openvino": libraries.OPENVINO}.get(name, "numba_fast")
    run = libraries.loaded(contender, Path(path), inputs)
    times = [milliseconds(run) for _ in range(4)]
    while sum(times[3:]) < TIMED_MILLISECONDS:
        times.append(milliseconds(run))
    return statistics.median(times[3:])


def encode(name: str, path: str, size: str) -> float:
    """Return the median time of a text encoder on a batch of random tokens."""
    tokens = np.random.default_rng(0).integers(1000, 30000, [*map(int, size.split("x"))])
    inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": 0 * tokens}
    return _median_run(name, path, inputs)


def classify(name: str, path: str) -> float:
    """Return the median time of ResNet-50 on one image."""
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    return _median_run(name, path, {"gpu_0/data_0": image})


if __name__ == "__main__":
    contender_name, model_path, job, *parameters = sys.argv[1:]
    print([globals()[job](contender_name, model_path, *parameters), peak_megabytes()])
