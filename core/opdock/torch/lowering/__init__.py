"""The rules that turn ATen's operators into opdock's own."""
