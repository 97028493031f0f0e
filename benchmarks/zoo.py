"""A dozen networks of different kinds, exported from torch with seeded weights, once, into the user's cache.

Each file has beside it an input, and the output that torch gives for that in float64.
"""

import subprocess
import sys
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from exports import CACHE
from models import Arrays

TUNED_ON = "MobileNetV2", "ShuffleNetV2", "RegNetY", "ViT", "DistilBERT", "HiFi-GAN", "LSTM", "U-Net"
HELD_OUT = "EfficientNet", "ConvNeXt", "wav2vec2", "GRU"
"""Nobody profiles these, so that they show what a user's own model can expect."""
EXPORTER = Path(__file__).with_name("zoo_networks.py")
FOLDER = CACHE / f"zoo-{zlib.crc32(EXPORTER.read_bytes()):08x}"
"""Any change to the networks exports them again."""


class Exported(NamedTuple):
    """A network's ONNX file, an input, and the right output."""

    path: Path
    inputs: Arrays
    expected: Any


def exported(name: str) -> Exported:
    """Return the network of this name. Another process exports it, so that this one stays without torch."""
    if not (example := FOLDER / f"{name}.npz").exists():
        subprocess.run([sys.executable, EXPORTER, name, FOLDER], check=True, stdout=sys.stderr)
    with np.load(example) as arrays:
        return Exported(FOLDER / f"{name}.onnx", {"x": arrays["x"]}, arrays["y"])
