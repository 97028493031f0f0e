"""Graphs of ONNX's nodes in a model file's manifest. `docs/model-format.md` has the format."""
