"""The graph compiler. It has an IR with symbolic sizes, passes over that, and the models that run it.

It knows no model format. A front end, such as `opdock.onnx`, gives it a `Source`.
"""
