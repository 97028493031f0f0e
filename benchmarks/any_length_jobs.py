"""The jobs of `any_length.py`. Each prints one figure, and imports only what its contender needs."""

import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, Any]
Run = Callable[[Arrays], Arrays]
DECODED_TOKENS = 64
HEAD_SIZE = 64
"""That of SmolLM2, which one of its files leaves open."""


class Contender:
    """A model that is loaded by opdock or by ONNX Runtime."""

    def __init__(self, name: str, path: str) -> None:
        self.run: Run
        if name == "onnxruntime":
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = int(os.environ["OPDOCK_THREADS"])
            session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            names = [each.name for each in session.get_outputs()]
            self.shapes = {each.name: each.shape for each in session.get_inputs()}
            self.run = lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))
        else:
            import opdock.onnx

            self.model = opdock.onnx.load(path, opdock.open("numba_fast", fallback="error"))
            self.shapes = {name: each.shape for name, each in self.model.inputs.items()}
            self.run = self.model.run

    def queries(self, batch: int, length: int) -> Arrays:
        """Return random tokens for a text encoder."""
        tokens = np.random.default_rng([batch, length]).integers(1000, 30000, (batch, length))
        inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": 0 * tokens}
        return {name: inputs[name] for name in self.shapes}

    def decoder(self, in_a_session: bool) -> Callable[[int], object]:
        """Return a function that feeds a decoder so many more tokens."""
        past = {
            name: np.zeros((1, shape[1], 0, shape[3] if isinstance(shape[3], int) else HEAD_SIZE), np.float32)
            for name, shape in self.shapes.items()
            if name.startswith("past_key_values") and not in_a_session
        }
        run, length = self.model.session(2048).run if in_a_session else self.run, 0

        def feed(count: int) -> None:
            nonlocal length
            positions = np.arange(length, length := length + count)[None]
            mask = np.ones((1, length), np.int64)
            inputs = {"input_ids": 1000 + 7 * positions, "attention_mask": mask, "position_ids": positions}
            outputs = run({name: x for name, x in inputs.items() if name in self.shapes} | past)
            past.update({name: outputs[name.replace("past_key_values", "present")] for name in past})

        return feed


def milliseconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return (time.perf_counter() - start) * 1e3


def length(name: str, path: str, span: str) -> float:
    """Return the median time of MiniLM's first or later run at each length, after queries of other shapes."""
    model, (least, most) = Contender(name, path), map(int, span.split("-"))
    for batch, other in [(1, 2), (1, 3), (1, 300), *((2, size) for size in range(2, 34))]:
        model.run(model.queries(batch, other))
    lengths = random.Random(0).sample(range(least, most + 1), min(most + 1 - least, 48))
    times = [[milliseconds(model.run, x) for x in [model.queries(1, size)] * 3] for size in lengths]
    return statistics.median(each[0 if name == "new" else -1] for each in times)


def ragged(name: str, path: str) -> float:
    """Return the mean time of 200 queries with batches of 1 to 8 and 4 to 128 tokens, after 20 others."""
    model, draw = Contender(name, path), random.Random(0).randint
    queries = [model.queries(draw(1, 8), draw(4, 128)) for _ in range(219)]
    return statistics.mean([milliseconds(model.run, x) for x in [model.queries(1, 9), *queries]][20:])


def decode(name: str, path: str, prompt: str) -> float:
    """Return the mean time of a token after a prompt, but for the first few."""
    feed = Contender(name, path).decoder(name == "session")
    feed(int(prompt))
    return statistics.mean([milliseconds(feed, 1) for _ in range(4 + DECODED_TOKENS)][4:])


def memory(name: str, path: str, count: str) -> float:
    """Return the peak resident megabytes after so many queries of an encoder, or tokens of a decoder."""
    model = Contender(name, path)
    if "position_ids" in model.shapes:
        feed = model.decoder(in_a_session=False)
        for tokens in [16] + [1] * (int(count) - 1):
            feed(tokens)
    else:
        shapes = [(batch, size) for batch in range(1, 9) for size in range(4, 129)]
        for shape in random.Random(0).sample(shapes, int(count)) if int(count) > 1 else [(1, 128)]:
            model.run(model.queries(*shape))
    return peak_megabytes()


def peak_megabytes() -> float:
    """Return the most memory that this process has had resident."""
    # Unlike getrusage, this does not count the parent's memory from before the exec.
    (peak,) = (
        line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")
    )
    return int(peak.split()[1]) * 1024 / 1e6


def fixed(name: str, path: str, tokens: str) -> float:
    """Return the median time of a run at one shape."""
    model = Contender(name, path)
    inputs = model.queries(1, int(tokens)) if int(tokens) else model.model.seeded_inputs()
    times = [milliseconds(model.run, inputs) for _ in range(3)]
    while sum(times[3:]) < 2000:
        times.append(milliseconds(model.run, inputs))
    return statistics.median(times[3:])


def first(name: str, path: str) -> float:
    """Return the time from the file to the first result."""
    import opdock.onnx  # noqa: F401 - so that this is not timed

    return milliseconds(lambda: (model := Contender(name, path)).run(model.model.seeded_inputs()))


if __name__ == "__main__":
    contender, model_path, job, *parameters = sys.argv[1:]
    print(globals()[job](contender, model_path, *parameters))
