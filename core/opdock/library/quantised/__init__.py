"""Kernels for tensors of bytes, and for weights of a few bits."""
