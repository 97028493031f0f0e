"""Rules."""

from opdock.onnx.reader.nodes import Rule

RULES: dict[str, Rule] = {}
