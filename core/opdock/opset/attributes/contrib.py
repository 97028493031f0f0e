"""Check the "contrib" nodes, which are those that ONNX Runtime defines for itself.

ONNX has no schema for them, so this table stands in for one. Whatever it does not list is refused by name.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from opdock.opset.element_types import REDO
from opdock.opset.nodes import Node
from opdock.plugin import UnsupportedError
from opdock.plugin.errors import ModelError

OPTIONAL, UNSERVED, REPEATED = "?", "!", "*"
PROCESSOR_LAYOUTS = "com.microsoft.nchwc.", "com.microsoft.Nhwc", "com.microsoft.QLinearConv"
"""Op types that begin like these come from the highest level of ONNX Runtime's optimiser."""


class Signature(NamedTuple):
    """The inputs, outputs and attributes of an op type."""

    inputs: str
    """Their names in order. `?` marks an optional one, `!` one that is not served, and `*` any number."""
    outputs: str = "Y"
    required: Mapping[str, type] = {}
    """The attributes that a node must have."""
    optional: Mapping[str, type] = {}
    only_default: Mapping[str, Any] = {}
    """The attributes that are served only at this value, or at one of a tuple that all mean the same."""


_WINDOW = {"auto_pad": str, "kernel_shape": list, "pads": list, "strides": list}
_ATTENTION = {"scale": float, "mask_filter_value": float, "unidirectional": int}
_GEMM = {"alpha": float, "transA": int, "transB": int}
_NORMALISATION = {"axis": int, "epsilon": float, "stash_type": int}
_SKIP_OUTPUTS = "output mean! inv_std_var! input_skip_bias_sum?"
_QUANTISED_UNARY = "X X_scale X_zero_point? Y_scale Y_zero_point?"
_QUANTISED_BINARY = "A A_scale A_zero_point? B B_scale B_zero_point? C_scale C_zero_point?"

_MICROSOFT = {
    "Attention": Signature(
        "input weights bias? mask_index? past? attention_bias? past_sequence_length!",
        "output present?",
        {"num_heads": int},
        _ATTENTION | {"qkv_hidden_sizes": list},
        {"do_rotary": 0, "past_present_share_buffer": 0, "rotary_embedding_dim": 0},
    ),
    "BiasGelu": Signature("A B"),
    "DequantizeLinear": Signature("x x_scale x_zero_point?", optional={"axis": int}),
    "DynamicQuantizeMatMul": Signature("A B b_scale b_zero_point? bias?"),
    "EmbedLayerNormalization": Signature(
        "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta mask? "
        "position_ids?",
        "output mask_index? embedding_sum?",
        optional={"epsilon": float, "mask_index_type": int},
    ),
    "FastGelu": Signature("X bias?"),
    "FusedConv": Signature(
        "X W B? Z?",
        optional=_WINDOW | {"activation": str, "activation_params": list, "dilations": list, "group": int},
    ),
    "FusedGemm": Signature(
        "A B C?",
        optional=_GEMM
        | {"beta": float, "activation": str}
        | {"activation_alpha": float, "activation_beta": float, "activation_gamma": float},
    ),
    "FusedMatMul": Signature("A B", optional=_GEMM | {"transBatchA": int, "transBatchB": int}),
    "GatherBlockQuantized": Signature(
        "data indices scales zero_points?",
        optional={"bits": int, "block_size": int, "gather_axis": int, "quantize_axis": int},
    ),
    "Gelu": Signature("X"),
    "GroupQueryAttention": Signature(
        "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? sin_cache? "
        "position_ids? attention_bias! head_sink! k_scale! v_scale! q_norm_weight! k_norm_weight! "
        "query_seqlens!",
        "output present_key? present_value? output_qk!",
        {"num_heads": int, "kv_num_heads": int},
        {"scale": float, "local_window_size": int, "do_rotary": int, "rotary_interleaved": int}
        | {"qk_norm_epsilon": float},
        {
            "softcap": 0,
            "smooth_softmax": (0, -1),
            "qk_output": 0,
            "causal": 1,
            "sliding_window_cache": 0,
            "k_quant_type": "NONE",
            "v_quant_type": "NONE",
            "kv_cache_bit_width": 0,
        },
    ),
    "MatMulIntegerToFloat": Signature("A B a_scale b_scale a_zero_point? b_zero_point? bias?"),
    "MatMulNBits": Signature(
        "A B scales zero_points? g_idx! bias?",
        required={"K": int, "N": int, "block_size": int},
        optional={"bits": int, "accuracy_level": int},
        only_default={"weight_prepacked": 0},
    ),
    "MultiHeadAttention": Signature(
        "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value? "
        "past_sequence_length! cache_indirection!",
        "output present_key? present_value? qk!",
        {"num_heads": int},
        _ATTENTION,
    ),
    "QAttention": Signature(
        "input weight bias input_scale weight_scale mask_index? input_zero_point? weight_zero_point? past?",
        "output present?",
        {"num_heads": int},
        _ATTENTION,
        {"do_rotary": 0, "past_present_share_buffer": 0},
    ),
    "QEmbedLayerNormalization": Signature(
        "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta mask? "
        "word_scale position_scale segment_scale? gamma_scale beta_scale word_zero_point "
        "position_zero_point segment_zero_point? gamma_zero_point beta_zero_point",
        "output mask_index?",
        optional={"epsilon": float},
    ),
    "QGemm": Signature(
        "A a_scale a_zero_point B b_scale b_zero_point C? y_scale? y_zero_point?", optional=_GEMM
    ),
    "QLinearAdd": Signature(_QUANTISED_BINARY),
    "QLinearAveragePool": Signature(
        _QUANTISED_UNARY,
        required={"kernel_shape": list},
        optional=_WINDOW | {"ceil_mode": int, "count_include_pad": int},
        only_default={"channels_last": 0},
    ),
    "QLinearConcat": Signature("Y_scale Y_zero_point inputs*", required={"axis": int}),
    "QLinearGlobalAveragePool": Signature(_QUANTISED_UNARY, only_default={"channels_last": 0}),
    "QLinearLeakyRelu": Signature(_QUANTISED_UNARY, optional={"alpha": float}),
    "QLinearMul": Signature(_QUANTISED_BINARY),
    "QLinearSigmoid": Signature(_QUANTISED_UNARY),
    "QLinearSoftmax": Signature(_QUANTISED_UNARY, required={"opset": int}, optional={"axis": int}),
    "QLinearWhere": Signature("condition X x_scale x_zero_point Y y_scale y_zero_point z_scale z_zero_point"),
    "QuantizeLinear": Signature("x y_scale y_zero_point?", optional={"axis": int}),
    "QuickGelu": Signature("X", optional={"alpha": float}),
    "RotaryEmbedding": Signature(
        "input position_ids cos_cache sin_cache",
        optional={"interleaved": int, "num_heads": int, "rotary_embedding_dim": int},
        only_default={"is_packed_batching": 0, "scale": 1},
    ),
    "SkipLayerNormalization": Signature(
        "input skip gamma beta? bias?", _SKIP_OUTPUTS, {}, {"epsilon": float}
    ),
    "SkipSimplifiedLayerNormalization": Signature(
        "input skip gamma bias?", _SKIP_OUTPUTS, {}, {"epsilon": float}
    ),
}

SIGNATURES = {
    **{f"com.microsoft.{op_type}": signature for op_type, signature in _MICROSOFT.items()},
    # ONNX Runtime puts these in ONNX's own domain, which has the first only from opset 17 on.
    "LayerNormalization": Signature("X Scale B?", "Y Mean? InvStdDev?", optional=_NORMALISATION),
    "SimplifiedLayerNormalization": Signature("X scale", "Y inv_std_var!", optional=_NORMALISATION),
}
"""The signature of each op type, by its name with its domain."""


def check_contrib_node(node: Node) -> None:
    """Hold a node to the signature of its op type.

    Raises:
        ModelError: If it lacks an input or an attribute, has too many, or has an attribute of another type.
        UnsupportedError: If it has an input, an output or an attribute that is not served.
    """
    signature = SIGNATURES[node.qualified_type]
    _check_names(node, "input", node.inputs, signature.inputs.split())
    _check_names(node, "output", node.outputs, signature.outputs.split())
    if missing := signature.required.keys() - node.attrs.keys():
        raise ModelError(f"{node} lacks the attribute {min(missing)}; {REDO}")
    types = {**signature.required, **signature.optional}
    for name, value in node.attrs.items():
        if name in types and not isinstance(value, types[name]):
            raise ModelError(
                f"{node} has {name}={value!r}, but that must be of type {types[name].__name__}; {REDO}"
            )
        if name not in types and not _is_default(value, signature.only_default.get(name, math.nan)):
            if name == "channels_last":
                raise processor_layout_error(f"{node} has the attribute {name}={value!r}")
            raise unserved(node, f"the attribute {name}={value!r}")


def unserved(node: Node, what: str) -> UnsupportedError:
    """Return the error for a node that has something which opdock does not serve."""
    return UnsupportedError(
        f"{node} has {what}, which opdock does not serve; export the model without it, or serve the node "
        f"with an operator of your own, as in load(operators={{{node.qualified_type!r}: yours}})"
    )


def processor_layout_error(found: str) -> UnsupportedError:
    """Return the error for a model that was saved at the highest level of ONNX Runtime's optimiser."""
    return UnsupportedError(
        f"{found}, which ONNX Runtime's optimiser writes for one processor's layout; "
        "save the model at the level ORT_ENABLE_EXTENDED, or load the original"
    )


def _is_default(value: object, default: object) -> bool:
    return isinstance(value, int | float | str) and value in (
        default if isinstance(default, tuple) else [default]
    )


def _check_names(node: Node, role: str, given: tuple[str, ...], formal: list[str]) -> None:
    if formal[-1].endswith(REPEATED):
        formal = formal + formal[-1:] * (len(given) - len(formal))
    if any(given[len(formal) :]):
        raise ModelError(f"{node} has {len(given)} {role}s, but takes at most {len(formal)}; {REDO}")
    for name, parameter in zip([*given, *[""] * len(formal)], formal, strict=False):
        if name and parameter.endswith(UNSERVED):
            raise unserved(node, f"the {role} {parameter.removesuffix(UNSERVED)}")
        if not name and not parameter.endswith((OPTIONAL, UNSERVED)):
            raise ModelError(f"{node} lacks its {role} {parameter.removesuffix(REPEATED)}; {REDO}")
