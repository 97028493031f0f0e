"""The emitter, which turns the kernel IR into C99, OpenCL C or a dialect of your own.

`source` writes the text. `SourceToolchain` builds on it, and leaves a backend only its compiler and loader.
"""

from opdock.kernels.emit.dialects import C99, GNU_C, OPENCL_C, Dialect
from opdock.kernels.emit.interface import Entry
from opdock.kernels.emit.sources import Source, source
from opdock.kernels.emit.toolchains import SourceToolchain

__all__ = ["C99", "GNU_C", "OPENCL_C", "Dialect", "Entry", "Source", "SourceToolchain", "source"]
