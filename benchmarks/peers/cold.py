"""What a new process pays: time to its first result, and peak memory. The kernel cache is warm."""

import os
import pickle
import subprocess
import sys
import time
from collections import ChainMap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import models
from peers.contest import OURS, Outcome
from peers.libraries import ORT, TORCH

_WITH_BYTECODE = ChainMap({"PYTHONDONTWRITEBYTECODE": ""}, os.environ)
"""As an installed package has."""
_FIRST_SUM = {
    OURS: "import opdock as od; x = od.open('numba_fast').tensor([1], 'f4')\n"
    "assert od.ops.add(x, x).numpy() == 2",
    TORCH: "import torch; x = torch.tensor([1.0]); assert torch.add(x, x) == 2",
}
_MODEL = """
import os, pickle, re, sys, time
path, inputs = pickle.load(sys.stdin.buffer)
{imports}
start = time.perf_counter()
{first_run}
seconds = time.perf_counter() - start
megabytes = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
print({figure})
"""
_FIRST_RUNS = {
    OURS: ("import opdock.onnx; dev = opdock.open('numba_fast')", "opdock.onnx.load(path, dev).run(inputs)"),
    ORT: (
        "import onnxruntime as ort",
        "options = ort.SessionOptions(); options.intra_op_num_threads = int(os.environ['OPDOCK_THREADS'])\n"
        "ort.InferenceSession(path, options).run(None, inputs)",
    ),
}
_SAVED_FIRST_RUN = (
    "import opdock, tempfile\n"
    "os.environ['OPDOCK_CACHE_DIR'] = (cache := tempfile.TemporaryDirectory()).name\n"
    "dev = opdock.open('numba_fast')",
    "opdock.load_model({saved!r}, dev).run(inputs)",
)


class Start(NamedTuple):
    name: str
    programs: Mapping[str, str]
    """Each prints its figure, or else is timed whole."""
    given: object = None

    def measure(self, rounds: int) -> Outcome:
        figures = [{name: self._figure(name) for name in self.programs} for _ in range(rounds + 1)]
        return Outcome.of(figures[1:], {})  # the first round warms the caches

    def _figure(self, contender: str) -> float:
        command, start = [sys.executable, "-c", self.programs[contender]], time.perf_counter()
        printed = subprocess.check_output(command, input=pickle.dumps(self.given), env=_WITH_BYTECODE)
        return float(printed or time.perf_counter() - start)


def cases(minilm: Path, saved_minilm: Path, resnet: Path) -> Iterator[tuple[Start, float]]:
    def programs(figure: str) -> dict[str, str]:
        return {
            name: _MODEL.format(imports=imports, first_run=first_run, figure=figure)
            for name, (imports, first_run) in _FIRST_RUNS.items()
        }

    text, image = (minilm, models.minilm_inputs(1, 128)), (resnet, models.resnet50_inputs())
    yield Start("a new process's first result, s", _FIRST_SUM), 4.0
    yield Start("MiniLM from load to first result, s", programs("seconds"), text), 0.5
    imports, first_run = (each.format(saved=str(saved_minilm)) for each in _SAVED_FIRST_RUN)
    from_file = programs("seconds") | {
        OURS: _MODEL.format(imports=imports, first_run=first_run, figure="seconds")
    }
    yield Start("the same from a model file, with an empty cache, s", from_file, text), 1.0
    yield Start("peak memory of MiniLM, MiB", programs("megabytes"), text), 0.667
    yield Start("peak memory of ResNet-50, MiB", programs("megabytes"), image), 0.667
