"""Define the networks of `zoo` in torch, and export the named ones into a folder."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

Forward = Callable[..., Any]


class Wired(nn.Module):  # type: ignore[misc]
    """A module whose forward pass is a function of its input and its parts."""

    def __init__(self, function: Forward, *parts: Any) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: Any) -> Any:
        return self.function(x, *self.parts)


def _from_transformers(architecture: str, **config: Any) -> Any:
    """Return one of transformers' architectures, as a module that gives only its first output."""
    kind = getattr(transformers, architecture)
    return Wired(lambda x, model: model(x)[0], kind(kind.config_class(**config)))


def _conv(channels: int, filters: int, size: int, stride: int = 1, groups: int = 1) -> Any:
    """Return a convolution with a batch normalisation, and with a ReLU unless it is depthwise."""
    conv = nn.Conv2d(channels, filters, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters), nn.ReLU() if groups == 1 else nn.Identity())


def _shuffle_unit(channels: int, filters: int) -> Any:
    half, stride = filters // 2, 1 if channels == filters else 2

    def forward(x: Any, main: Any, side: Any = None) -> Any:
        left, right = x.chunk(2, 1) if side is None else (side(x), x)
        joined = torch.cat([left, main(right)], 1)
        return joined.unflatten(1, (2, half)).transpose(1, 2).flatten(1, 2)

    first = _conv(half if stride == 1 else channels, half, 1)
    main = nn.Sequential(first, _conv(half, half, 3, stride, half), _conv(half, half, 1))
    if stride == 1:
        return Wired(forward, main)
    side = nn.Sequential(_conv(channels, channels, 3, 2, channels), _conv(channels, half, 1))
    return Wired(forward, main, side)


def _shufflenet() -> Any:
    widths = [24, *[116] * 4, *[232] * 8, *[464] * 4]
    stem, units = (_conv(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1)), map(_shuffle_unit, widths, widths[1:])
    head = _conv(464, 1024, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1024, 1000)
    return nn.Sequential(*stem, *units, *head)


def _unet_level(channels: int, filters: int, levels_below: int) -> Any:
    def two_convs(inputs: int) -> Any:
        return nn.Sequential(_conv(inputs, filters, 3), _conv(filters, filters, 3))

    if not levels_below:
        return two_convs(channels)
    deeper = _unet_level(filters, 2 * filters, levels_below - 1)
    below = nn.Sequential(nn.MaxPool2d(2), deeper, nn.ConvTranspose2d(2 * filters, filters, 2, 2))
    with_skip = Wired(lambda x, inner: torch.cat([x, inner(x)], 1), below)
    return nn.Sequential(two_convs(channels), with_skip, two_convs(2 * filters))


def _hifi_gan() -> Any:
    config = transformers.SpeechT5HifiGanConfig(upsample_initial_channel=128, initializer_range=0.05)
    return transformers.SpeechT5HifiGan(config)


def _lstm_tagger() -> Any:
    lstm = nn.LSTM(128, 256, num_layers=2, batch_first=True, bidirectional=True)
    return nn.Sequential(nn.Embedding(5000, 128), Wired(lambda x, rnn: rnn(x)[0], lstm), nn.Linear(512, 20))


def _gru_recogniser() -> Any:
    front = nn.Sequential(nn.Conv1d(40, 128, 5, 2, 2), nn.ReLU(), nn.Conv1d(128, 128, 3, 1, 1), nn.ReLU())
    gru = Wired(lambda x, rnn: rnn(x.transpose(1, 2))[0], nn.GRU(128, 192, num_layers=2, batch_first=True))
    return nn.Sequential(front, gru, nn.Linear(192, 32), nn.LogSoftmax(-1))


_IMAGE = partial(torch.randn, 1, 3, 224, 224)
_VIT_TINY = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
_REGNET_Y_400MF = {"depths": [1, 3, 6, 6], "hidden_sizes": [48, 104, 208, 440], "groups_width": 8}
_EFFICIENTNET_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}
_CONVNEXT_PICO = {"depths": [2, 2, 6, 2], "hidden_sizes": [64, 128, 256, 512], "layer_scale_init_value": 0.5}

NETWORKS: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
    "MobileNetV2": (
        partial(_from_transformers, "MobileNetV2ForImageClassification", num_labels=1000),
        _IMAGE,
    ),
    "ShuffleNetV2": (_shufflenet, _IMAGE),
    "RegNetY": (partial(_from_transformers, "RegNetModel", **_REGNET_Y_400MF), _IMAGE),
    "ViT": (partial(_from_transformers, "ViTForImageClassification", num_labels=1000, **_VIT_TINY), _IMAGE),
    "DistilBERT": (partial(_from_transformers, "DistilBertModel"), partial(torch.randint, 30000, (1, 32))),
    "HiFi-GAN": (_hifi_gan, partial(torch.randn, 1, 64, 80)),
    "LSTM": (_lstm_tagger, partial(torch.randint, 5000, (4, 64))),
    "U-Net": (
        lambda: nn.Sequential(_unet_level(1, 16, 3), nn.Conv2d(16, 2, 1)),
        partial(torch.randn, 1, 1, 128, 128),
    ),
    "EfficientNet": (partial(_from_transformers, "EfficientNetModel", **_EFFICIENTNET_B0), _IMAGE),
    "ConvNeXt": (partial(_from_transformers, "ConvNextModel", **_CONVNEXT_PICO), _IMAGE),
    "wav2vec2": (
        partial(_from_transformers, "Wav2Vec2Model", num_hidden_layers=4),
        partial(torch.randn, 1, 16000),
    ),
    "GRU": (_gru_recogniser, partial(torch.randn, 1, 40, 300)),
}
"""For each name, the functions that make the network and its input."""


def _calibrate(network: Any, x: Any) -> None:
    """Give each batch normalisation the statistics of its input, so that values keep their size."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.reset_parameters()
            module.momentum = 1.0
            module.train()
    network(x)
    network.eval()


def export(name: str, folder: Path) -> None:
    """Write a network's ONNX file, and then its input and its float64 output."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    make_network, make_input = NETWORKS[name]
    network, x = make_network().eval(), make_input()
    _calibrate(network, x)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.onnx"
    torch.onnx.export(network, (x,), path, verbose=False, external_data=False, input_names=["x"])
    y = network.double()(x.double() if x.is_floating_point() else x)
    np.savez(path.with_suffix(".npz"), x=x.numpy(), y=y.numpy())


if __name__ == "__main__":
    for each in sys.argv[1:-1]:
        export(each, Path(sys.argv[-1]))
