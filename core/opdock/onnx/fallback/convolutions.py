"""Fallbacks."""

from opdock.onnx.fallback.forms import Fallback

FALLBACKS: dict[str, Fallback] = {}
