"""Kernel binaries as values, and the files that store them."""
