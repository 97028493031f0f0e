"""Devices, memory, tensors, streams and launches."""
