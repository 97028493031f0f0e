"""Compile kernels with Numba. All that leans on the internals of Numba or LLVM is in this package."""
