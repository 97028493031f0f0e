"""Whole networks agree with eager torch, and leave it nothing to compute."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

import opdock as od
from support import assert_close

pytestmark = pytest.mark.extras

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
TEXT = {
    "BertModel": SMALL,
    "RobertaModel": SMALL,
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 1, "n_head": 2},
    "LlamaForCausalLM": {**SMALL, "num_key_value_heads": 2, "vocab_size": 99},
    "T5EncoderModel": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 2},
}
IMAGES = {
    "ViTModel": {**SMALL, "image_size": 64},
    "SwinModel": {"image_size": 64, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    "ResNetModel": {"depths": [1, 1], "hidden_sizes": [32, 64]},
    "ConvNextV2Model": {"num_stages": 2, "depths": [1, 1], "hidden_sizes": [16, 32]},
    "MobileNetV1Model": {"depth_multiplier": 0.25, "initializer_range": 0.3},
}


@pytest.fixture(scope="module")
def fast():
    with od.open("numba_fast", fallback="error") as device:
        yield device


def built(architecture, config):
    kind = getattr(transformers, architecture)
    return kind(kind.config_class(**config)).eval()


def assert_agree(got, wanted):
    ours, theirs = ([x for x in tree_leaves(each) if isinstance(x, torch.Tensor)] for each in (got, wanted))
    assert theirs
    for a, b in zip(ours, theirs, strict=True):
        assert (a.dtype, a.stride()) == (b.dtype, b.stride())
        assert_close(a.numpy(), b.numpy(), 2e-5)


@pytest.mark.parametrize("architecture", TEXT)
def test_a_text_model_at_any_size(fast, architecture):
    module = built(architecture, TEXT[architecture])
    run = torch.compile(module, backend="opdock", dynamic=True, options={"device": fast})
    for batch, length in ((2, 9), (3, 21)):
        inputs = {
            "input_ids": torch.randint(99, (batch, length)),
            "attention_mask": torch.ones(batch, length).long(),
        }
        inputs["attention_mask"][0, -3:] = 0
        with fast.profile() as profile:
            assert_agree(run(**inputs), module(**inputs))
        assert "Attention" in {record.name for record in profile.records}


@pytest.mark.parametrize("architecture", IMAGES)
def test_an_image_model(fast, architecture):
    module, x = built(architecture, IMAGES[architecture]), torch.randn(2, 3, 64, 64)
    assert_agree(torch.compile(module, backend="opdock", options={"device": fast})(x), module(x))


def test_attention_that_is_spelt_out_becomes_the_operator(fast):
    module, tokens = built("BertModel", {**SMALL, "attn_implementation": "eager"}), torch.randint(99, (2, 9))
    with fast.profile() as profile:
        assert_agree(
            torch.compile(module, backend="opdock", options={"device": fast})(tokens), module(tokens)
        )
    assert [record.name for record in profile.records].count("Attention") == 2


def test_a_decoder_generates_the_same_tokens(fast):
    module, prompt = built("LlamaForCausalLM", TEXT["LlamaForCausalLM"]), torch.randint(99, (1, 5))
    wanted = module.generate(prompt, max_new_tokens=6, do_sample=False)
    module.forward = torch.compile(module.forward, backend="opdock", options={"device": fast})
    assert module.generate(prompt, max_new_tokens=6, do_sample=False).tolist() == wanted.tolist()


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_torchs_own_encoder_layer(fast, norm_first, activation):
    layer = nn.TransformerEncoderLayer(
        16, 2, 32, 0.0, activation, batch_first=True, norm_first=norm_first
    ).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) > torch.tensor([[2], [4]])
    run = torch.compile(layer, backend="opdock", options={"device": fast})
    for masks in ((None, None), (None, padding), (torch.ones(5, 5).triu(1).bool(), padding)):
        assert_agree(run(x, *masks), layer(x, *masks))


def test_convolutions_at_any_size(fast):
    module = nn.Sequential(
        *(nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3, 2), nn.InstanceNorm2d(8), nn.MaxPool2d(3, 2, 1)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(8, 4, 2, 2), nn.LogSoftmax(1)),
    ).eval()
    run = torch.compile(module, backend="opdock", dynamic=True, options={"device": fast})
    for shape in ((2, 3, 20, 31), (4, 3, 33, 18)):
        x = torch.randn(shape)
        assert_agree(run(x), module(x))
