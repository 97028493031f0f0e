"""ONNX Runtime's own float nodes are refused by name in any form that is not served, or that is malformed."""

import re

import numpy as np
import onnx
import pytest

import opdock as od
import opdock.onnx
from opdock.opset.attributes.contrib import SIGNATURES
from support.graphs import normal
from support.nodes import Form, model_of, runtime_schemas

X, ROW, WEIGHTS, BIAS = normal(1, 2, 4), normal(4), normal(4, 12), normal(12)
IMAGE, KERNEL, MATRIX, ANGLES = normal(1, 1, 3, 3), normal(2, 1, 1, 1), normal(4, 4), normal(5, 2)
TOKENS, PAST = np.int32([[0, 1]]), normal(1, 2, 3, 2)


def node(op_type, *inputs, **attrs):
    return Form(f"com.microsoft.{op_type}", 1, np.dtype(np.float32)).node(*inputs, **attrs)


def attention(*inputs, num_heads=2, **attrs):
    return node("Attention", *inputs or (X, WEIGHTS, BIAS), num_heads=num_heads, **attrs)


def multi_head(*inputs, num_heads=2, **attrs):
    return node("MultiHeadAttention", *inputs, num_heads=num_heads, **attrs)


def rotary(x=X, positions=(0,), sin=ANGLES, **attrs):
    return node("RotaryEmbedding", x, np.int64(positions), ANGLES, sin, **attrs)


def embedding(tokens=TOKENS, segments=None, words=MATRIX, **attrs):
    return node("EmbedLayerNormalization", tokens, segments, words, MATRIX, None, ROW, ROW, **attrs)


def run(refused):
    """Run a node whose first input is fed, and whose others are weights."""
    model, feeds = model_of(refused, constants=range(1, 99))
    with od.open("cpu_ref", fallback="allow") as device:
        opdock.onnx.load(model, device).run(feeds)


def assert_refused(refused, error, message):
    with pytest.raises(error, match=re.escape(message)) as refusal:
        run(refused)
    assert f"node 'y0' ({refused.form.op_type.removeprefix('com.microsoft.')})" in str(refusal.value)


@pytest.mark.parametrize("op_type", SIGNATURES)
def test_each_signature_fits_the_schema_that_onnx_runtime_has(op_type):
    signature, schema = SIGNATURES[op_type], runtime_schemas()[op_type]
    assert len(signature.inputs.split()) == len(schema.inputs)
    assert len(signature.outputs.split()) == len(schema.outputs)
    assert {*signature.required} == {name for name, each in schema.attributes.items() if each.required}
    assert {*signature.optional, *signature.only_default} <= {*schema.attributes}
    # ONNX Runtime's optimiser writes out each default.
    for name in schema.attributes.keys() - {*signature.required, *signature.optional}:
        if (default := schema.attributes[name].default_value).name:
            value = default.s.decode() or onnx.helper.get_attribute_value(default)
            assert value in np.atleast_1d(signature.only_default[name]).tolist(), name


UNSERVED = {
    "the attribute do_rotary=1": attention(do_rotary=1),
    "the attribute past_present_share_buffer=1": attention(past_present_share_buffer=1),
    "the input past_sequence_length": attention(X, WEIGHTS, BIAS, None, None, None, np.int32([0])),
    "a mask of rank 4": attention(X, WEIGHTS, BIAS, np.ones((1, 1, 2, 2), np.int32)),
    "its values packed into its query": multi_head(normal(1, 2, 2, 3, 2)),
    "its values packed into its key": multi_head(X, normal(1, 2, 2, 2, 2)),
    "the output qk": multi_head(X, X, X, outputs=4),
    "unidirectional=1 with several queries": multi_head(X, *[normal(1, 3, 4)] * 2, unidirectional=1),
    "the attribute is_packed_batching=1": rotary(is_packed_batching=1),
    "the attribute scale=2.0": rotary(scale=2.0),
    "caches of 2 angles for a rotary_embedding_dim of 2": rotary(num_heads=1, rotary_embedding_dim=2),
    "the output mean": node("SkipLayerNormalization", X, X, ROW, outputs=2),
    "the output inv_std_var": node("SkipSimplifiedLayerNormalization", X, X, ROW, outputs=(0, 2)),
    "the activation 'Mish'": node("FusedConv", IMAGE, KERNEL, activation="Mish"),
    "the activation 'ScaledTanh'": node("FusedGemm", MATRIX, MATRIX, activation="ScaledTanh"),
}
MALFORMED = {
    "lacks the attribute num_heads": attention(num_heads=None),
    "lacks its input weights": attention(X),
    "its num_heads is 0": attention(num_heads=0),
    "split into [4, 4, 4], but must make three multiples of its 3 heads": attention(num_heads=3),
    "split into [2, 4, 6]": attention(qkv_hidden_sizes=[2, 4, 6]),
    "split into [6, 6]": attention(qkv_hidden_sizes=[6, 6]),
    "the 13 columns of its weights": attention(X, normal(4, 13)),
    "needs its qkv_hidden_sizes to be equal": attention(qkv_hidden_sizes=[2, 2, 8], outputs=2),
    "its bias is float32[4], but must have the shape [12]": attention(X, WEIGHTS, ROW),
    "its weight_scale is float32[4]": node(
        "QAttention", np.ones(X.shape, np.uint8), WEIGHTS.astype(np.int8), BIAS, ROW[:1], ROW, num_heads=2
    ),
    "one of past_key and past_value": multi_head(X, X, X, None, None, None, PAST),
    "its sin_cache is float32[4, 4]": rotary(sin=MATRIX),
    "its num_heads is 0 and its rotary_embedding_dim 4": rotary(rotary_embedding_dim=4),
    "its beta is float32[12]": node("SkipLayerNormalization", X, X, ROW, BIAS),
    "its epsilon is -1.0": node("SkipLayerNormalization", X, X, ROW, epsilon=-1.0),
    "its word_embedding is float32[4, 12]": embedding(words=WEIGHTS),
    "one of segment_ids and segment_embedding": embedding(segments=TOKENS),
    "its mask_index_type is 2": embedding(mask_index_type=2),
    "its bias is float32[4, 4]": node("BiasGelu", X, MATRIX),
    "has 2 inputs, but takes at most 1": node("Gelu", X, ROW),
    "its activation takes 2 float(s)": node("FusedConv", IMAGE, KERNEL, activation="Clip"),
    "its B is float32[4], but must have the shape [2]": node("FusedConv", IMAGE, KERNEL, ROW),
    "it has activation_beta": node("FusedGemm", MATRIX, MATRIX, activation="Relu", activation_beta=1.0),
}
MISFITTING_INPUTS = {
    "its input is float32[1, 2, 5]; give the shape [batch, sequence, 4]": attention(normal(1, 2, 5), WEIGHTS),
    "its mask is int32[3]; give the shape [1] or [2] or [5]": attention(X, WEIGHTS, BIAS, np.int32([1] * 3)),
    "its mask is float32[1, 2]; give integers": attention(X, WEIGHTS, BIAS, normal(1, 2)),
    "its past is float32[1, 2, 3, 2]": attention(X, WEIGHTS, BIAS, None, PAST),
    "its attention_bias is float32[1, 2, 3, 2]": multi_head(X, X, X, None, None, PAST),
    "its value is float32[1, 3, 4]": multi_head(X, X, normal(1, 3, 4)),
    "for 3 heads; give a last axis that they divide": multi_head(X, X, X, num_heads=3),
    "give whole heads of 4 elements": rotary(normal(1, 2, 6)),
    "its position_ids is int64[2]": rotary(positions=[0, 1]),
    "its skip is float32[4]": node("SkipLayerNormalization", X, ROW, ROW),
    "float16": node("SkipLayerNormalization", X.astype(np.float16), X, ROW),
    "its position_embedding has 4 rows": embedding(np.zeros((1, 5), np.int32)),
    "the bias's 12": node("FastGelu", X, BIAS),
    "its Z is float32[1, 1, 3, 3]": node("FusedConv", IMAGE, KERNEL, None, IMAGE),
    "with transBatchA, give a rank of 3 or more": node("FusedMatMul", MATRIX, MATRIX, transBatchA=1),
}


@pytest.mark.parametrize("message", UNSERVED)
def test_what_is_not_served_is_refused_by_name(message):
    assert_refused(UNSERVED[message], od.UnsupportedError, f"has {message}")


@pytest.mark.parametrize("message", MALFORMED)
def test_weights_and_attributes_must_fit_each_other(message):
    assert_refused(MALFORMED[message], od.ModelError, message)


@pytest.mark.parametrize("message", MISFITTING_INPUTS)
def test_inputs_must_fit_the_node(message):
    assert_refused(MISFITTING_INPUTS[message], od.ArgumentError, message)


@pytest.mark.parametrize(
    "refused",
    [node("nchwc.ReorderInput", IMAGE), node("QLinearGlobalAveragePool", *[IMAGE] * 4, channels_last=1)],
)
def test_a_model_for_one_processors_layout_is_told_the_level_to_save_at(refused):
    with pytest.raises(od.UnsupportedError, match="save the model at the level ORT_ENABLE_EXTENDED"):
        run(refused)
