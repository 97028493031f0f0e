"""The rules that turn ONNX's nodes into opdock's operators. Sizes may be symbolic in all of them."""
