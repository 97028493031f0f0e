"""Rules for the nodes that ONNX Runtime defines for itself. `reader/contrib.py` has their signatures."""
