"""ImageDecoder, through Pillow."""

import io

import numpy as np

from opdock.operators.definition import Array
from opdock.opset.fallback.forms import Fallback
from opdock.opset.nodes import Node
from opdock.plugin import UnsupportedError

_FORMATS = "BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM"
"""Those that ONNX lists. Pillow knows others, and starts outside programs for some."""
_CHANNELS = {"RGB": [0, 1, 2], "BGR": [2, 1, 0], "Grayscale": [0]}


def _image_decoder(node: Node, encoded: Array) -> Array:
    try:
        from PIL import Image
    except ImportError:
        raise UnsupportedError("it needs Pillow, which `pip install pillow` adds") from None
    channels = _CHANNELS[node.choice("pixel_format", _CHANNELS)]
    try:
        image: Image.Image = Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit samples to 8 bits, and not scale them
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        pixels = np.asarray(image.convert("L" if len(channels) == 1 else "RGB"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return np.empty((0, 0, len(channels)), np.uint8)  # as the specification asks of a damaged stream
    return np.atleast_3d(pixels)[..., channels]


FALLBACKS: dict[str, Fallback] = {"ImageDecoder": _image_decoder}
