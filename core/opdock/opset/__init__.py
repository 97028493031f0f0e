"""What ONNX's nodes mean, in terms of opdock's own operators.

Nothing here imports the `onnx` package, so a saved model runs without it. `opdock.onnx` reads an ONNX file
into the `nodes`, and `saved` reads a model file into them. `tracing` then applies the rules in `lowering`.
"""
