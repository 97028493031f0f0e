"""Define the dialects of C that the emitter writes."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from opdock.kernels.emit.definitions import Definitions


def _prelude(name: str) -> str:
    return (Path(__file__).parent / "preludes" / name).read_text("ascii")


@dataclass(frozen=True)
class Dialect:
    """A language of the C family. All get the same functions, after a prelude that differs.

    Args:
        name: What `Device.inspect` calls its stage.
        prelude: Its types, its memory, its threads and its entry point, and any operation that it has a
            better way to do. Each paragraph is a definition, and a later one replaces an earlier one.
        suffix: That of its source files.
        has_threads: Whether several threads can run a block. Its `OD_THREAD` then numbers them.
    """

    name: str
    prelude: str
    suffix: str = ".c"
    has_threads: bool = False

    def extended(self, name: str, prelude: str) -> "Dialect":
        """Return a dialect of another name, in which the definitions of `prelude` replace this one's."""
        return replace(self, name=name, prelude=f"{self.prelude}\n\n{prelude}")

    @cached_property
    def definitions(self) -> Definitions:
        """The shared operations, together with its prelude."""
        return Definitions(f"{_prelude('operations.h')}\n\n{self.prelude}")


C99 = Dialect("c", _prelude("c99.h"))
"""Standard C99, in which a vector is an array."""
GNU_C = C99.extended("c", _prelude("gnu.h"))
"""C99 with the vector types of GCC and Clang, which is several times as fast."""
OPENCL_C = Dialect("opencl", _prelude("opencl.h"), ".cl", has_threads=True)
"""OpenCL C 1.2, in which a block is a work-group."""
