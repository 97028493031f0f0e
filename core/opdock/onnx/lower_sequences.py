"""Rules."""

from opdock.onnx.nodes import Rule

RULES: dict[str, Rule] = {}
