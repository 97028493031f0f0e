"""Fallbacks for the nodes that compute on numbers."""

from opdock.onnx.fallback.forms import Fallback, TrustedForms

FALLBACKS: dict[str, Fallback] = {
    "Atan": TrustedForms(versions=(7, 22), dtypes=("float16", "float32", "float64", "bfloat16")),
}
