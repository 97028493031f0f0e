"""A model in one file: its container, and the weights and kernels in it."""
