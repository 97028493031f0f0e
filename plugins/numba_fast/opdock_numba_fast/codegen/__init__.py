"""Turn a kernel's IR into LLVM assembly, and that into an object file. None of this needs Numba."""
