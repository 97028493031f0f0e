"""The packed formats of GGUF, which `onnx.reference` dequantises."""

from opdock.opset.fallback.forms import ANY_VALUE, Fallback, TrustedForms

_PACKED_FORMATS = (
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "mxfp4"),
    *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
)

FALLBACKS: dict[str, Fallback] = {
    "DequantizePacked": TrustedForms(
        versions=[29],
        dtypes=["uint8"],
        ranks=[1],
        attributes={
            "format": [f"gguf:{name}" for name in _PACKED_FORMATS],
            "output_dtype": ANY_VALUE,
            "shape": ANY_VALUE,
        },
    ),
}
