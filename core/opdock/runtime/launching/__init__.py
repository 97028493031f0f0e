"""Launches of device kernels and host kernels: their arguments, their commands and their handles."""
