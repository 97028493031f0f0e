"""Launches of single kernels: by `Device.launch`, and through function handles."""
