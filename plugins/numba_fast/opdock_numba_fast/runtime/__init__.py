"""Define the native runtime, which Numba compiles. All that leans on Numba's internals is in this package."""
