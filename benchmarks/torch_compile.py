"""Time `torch.compile` on numba_fast against eager torch and Inductor. It fails on a missed target."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from peers.contest import OURS, Contest, Run, threads

EAGER, INDUCTOR, FROZEN = "eager", "Inductor", "Inductor with freezing"
TARGETS = {EAGER: 1.3, INDUCTOR: 1.0, FROZEN: 0.0}
"""The least geometric mean of each peer's time over ours. Freezing is not Inductor's default."""
MODELS = {
    "MiniLM, 1 x 128": "sentence-transformers/all-MiniLM-L6-v2",
    "ViT-B/16, 1 x 224 x 224": "google/vit-base-patch16-224",
    "ResNet-50, 1 x 224 x 224": "microsoft/resnet-50",
}

_first_seconds: list[float] = []


class Inference(NamedTuple):
    """One call of a pretrained model from transformers."""

    name: str
    peers: tuple[str, ...] = (*TARGETS,)

    def prepare(self, contender: str) -> Run:
        """Return the function to time, and note how long its first result took, with empty caches."""
        os.environ["OPDOCK_BACKEND"] = OURS
        module, inputs = self._module_and_inputs()
        import torch

        options: dict[str, dict[str, Any]] = {
            OURS: {"backend": "opdock", "options": {"fallback": "error"}},
            INDUCTOR: {},
            FROZEN: {"options": {"freezing": True}},
        }
        torch.compiler.reset()
        start = time.perf_counter()
        compiled = module if contender == EAGER else torch.compile(module, **options[contender])
        run: Callable[[], Any] = torch.no_grad()(lambda: compiled(**inputs)[0].numpy())
        run()
        _first_seconds[:] = [time.perf_counter() - start]
        return run

    def expected(self) -> Any:
        module, inputs = self._module_and_inputs()
        wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
        return module.double().requires_grad_(False)(**wide)[0].numpy()

    def _module_and_inputs(self) -> tuple[Any, dict[str, Any]]:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        torch.set_num_threads(threads())
        torch.manual_seed(0)  # also for the layers that a checkpoint lacks
        module = transformers.AutoModel.from_pretrained(MODELS[self.name]).eval()
        if module.main_input_name == "pixel_values":
            return module, {"pixel_values": torch.randn(1, 3, 224, 224)}
        tokens = torch.randint(1000, 20000, (1, 128))
        return module, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def _use_caches_in(folder: str) -> None:
    os.environ.update(dict.fromkeys(("OPDOCK_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), folder))


def _first_result() -> float:
    return _first_seconds[0]


def measured(name: str, rounds: int) -> tuple[dict[str, float], dict[str, float]]:
    """Return each contender's milliseconds for a call, and its seconds to the first result.

    Each model gets new processes and empty caches.
    """
    with tempfile.TemporaryDirectory() as folder, Contest(2, rounds) as contest:
        for contender in (OURS, *TARGETS):
            contest.ask(contender, partial(_use_caches_in, tempfile.mkdtemp(dir=folder)))
        times = contest.times(Inference(name))[0]
        medians = {each: statistics.median(turn[each] for turn in times) for each in times[0]}
        return medians, {each: contest.ask(each, _first_result) for each in medians}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(f"| Model | {OURS}, ms | {' | '.join(TARGETS)} | First result, s | Inductor's |\n{'|---' * 7}|")
    ratios, is_sooner = {peer: list[float]() for peer in TARGETS}, True
    for name in MODELS:
        times, firsts = measured(name, options.rounds)
        for peer in TARGETS:
            ratios[peer].append(times[peer] / times[OURS])
        shown = " | ".join(f"{ratios[peer][-1]:.2f}" for peer in TARGETS)
        print(
            f"| {name} | {times[OURS]:.3g} | {shown} | {firsts[OURS]:.1f} | {firsts[INDUCTOR]:.1f} |",
            flush=True,
        )
        is_sooner &= firsts[OURS] < firsts[INDUCTOR]
    means = {peer: statistics.geometric_mean(each) for peer, each in ratios.items()}
    print(f"| Geometric mean | | {' | '.join(f'{each:.2f}' for each in means.values())} | | |")
    if not is_sooner or any(means[peer] < target for peer, target in TARGETS.items()):
        sys.exit("a target is missed")


if __name__ == "__main__":
    main()
