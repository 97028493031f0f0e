"""Hold the settings of the code generator."""

from typing import NamedTuple

from opdock_numba_fast.machine import Processor


class Options(NamedTuple):
    """All that decides a kernel's machine code, beside the kernel."""

    processor: Processor
    vector_width: int
    checks_bounds: bool = False
