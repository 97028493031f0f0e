"""ImageDecoder. ONNX Runtime has no kernel for it, so the oracle is the pixels that were encoded."""

import io

import numpy as np
from hypothesis import strategies as st
from PIL import Image

from support.nodes import node_test, tensors

SOURCES = [
    *(("RGB", each) for each in ("PNG", "BMP", "TIFF", "PPM")),
    *((each, "PNG") for each in ("L", "RGBA", "P", "I;16", "1")),
    ("RGB", "cut short"),
    ("RGB", "GIF"),  # ONNX does not list it
]


@node_test("ImageDecoder", examples=2)
def test_image_decoder(draw, form):
    mode, container = draw(st.sampled_from(SOURCES))
    pixel_format = draw(st.sampled_from([None, "RGB", "BGR", "Grayscale"]))
    shape = draw(st.integers(1, 4)), draw(st.integers(1, 4))
    rgb = draw(tensors(np.uint8, (*shape, 3), kinds=["extreme"]))
    if mode != "RGB" or pixel_format == "Grayscale":
        grey = 255 * (rgb[..., :1] // 128) if mode == "1" else rgb[..., :1]
        rgb = grey.repeat(3, 2)
    if mode == "P":
        image = Image.fromarray(255 - rgb[..., 0])
        image.putpalette(np.arange(255, -1, -1).repeat(3).tolist())
    elif mode == "I;16":
        image = Image.fromarray(rgb[..., 0].astype(np.uint16) * 257)
    else:
        image = Image.fromarray(rgb).convert(mode)
    image.save(stream := io.BytesIO(), container.replace("cut short", "PNG"))
    encoded = np.frombuffer(stream.getvalue()[: 42 if container == "cut short" else None], np.uint8)
    wanted = {"BGR": rgb[..., ::-1], "Grayscale": rgb[..., :1]}.get(pixel_format, rgb)
    is_readable = container not in ("cut short", "GIF")
    return form.node(encoded, pixel_format=pixel_format).giving(wanted if is_readable else wanted[:0, :0])
