"""Define the dialects of C that the emitter writes."""

import textwrap
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from opdock.kernels.emit.definitions import Definitions
from opdock.plugin import ArgumentError


def _prelude(name: str) -> str:
    return (Path(__file__).parent / "preludes" / name).read_text("ascii")


@dataclass(frozen=True)
class Dialect:
    """A language of the C family. All get the same functions, after a prelude that differs.

    Args:
        name: What `Device.inspect` calls its stage.
        prelude: Its types, its memory, its threads and its entry point, and any operation that it has a
            better way to do. Each paragraph is a definition, and a later one replaces an earlier one.
        suffix: The suffix of the names of its source files.
        has_threads: Whether several threads can run a block. Its `OD_THREAD` then numbers them.
    """

    name: str
    prelude: str
    suffix: str = ".c"
    has_threads: bool = False

    def extended(self, name: str, prelude: str) -> "Dialect":
        """Return a dialect in which some definitions replace this one's.

        Args:
            name: The new dialect's name.
            prelude: The new definitions. They may all be indented.

        Raises:
            ArgumentError: If one of them replaces nothing and nothing uses it, as when it is misspelt.
        """
        prelude = textwrap.dedent(prelude)
        for defined in Definitions(prelude):
            is_used = prelude.count(defined.removesuffix("DTYPE").removesuffix("VECTOR")) > 1
            if not (is_used or self.definitions.covers(defined)):
                raise ArgumentError(
                    f"the prelude defines {defined}, which the dialect {self.name!r} lacks and nothing uses; "
                    "take the name from operations.h"
                )
        return replace(self, name=name, prelude=f"{textwrap.dedent(self.prelude)}\n\n{prelude}")

    @cached_property
    def definitions(self) -> Definitions:
        """The shared operations, together with its prelude."""
        return Definitions(f"{_prelude('operations.h')}\n\n{textwrap.dedent(self.prelude)}")


C99 = Dialect("c", _prelude("c99.h"))
"""Standard C99, in which a vector is an array."""
GNU_C = C99.extended("c", _prelude("gnu.h"))
"""C99 with the vector types of GCC and Clang, which is several times as fast."""
OPENCL_C = Dialect("opencl", _prelude("opencl.h"), ".cl", has_threads=True)
"""OpenCL C 1.2, in which a block is a work-group."""
