"""Tensors, and the ways in which they behave like arrays."""
