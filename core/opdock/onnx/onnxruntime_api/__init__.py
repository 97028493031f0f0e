"""ONNX Runtime's interface, for applications that were written for it. Nothing here imports ONNX Runtime."""
