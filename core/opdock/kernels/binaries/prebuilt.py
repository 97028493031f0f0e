"""Look up binaries that were read from a file, by the source that they were compiled from."""

from collections.abc import Iterable, Mapping

from opdock.kernels.binaries.values import BinaryFunction, KernelBinary, source_id
from opdock.plugin import FunctionSource


class PrebuiltBinaries:
    """The binaries of a kernel store or a package, which are used in place of compiling."""

    def __init__(
        self, binaries: Iterable[KernelBinary], vector_width: int, runtimes: Mapping[str, tuple[str, bytes]]
    ) -> None:
        self.runtimes = dict(runtimes)
        """The origin and the image of the backend's own support code, by its id."""
        self._vector_width = vector_width
        self._functions = {
            function.source_id: (binary, function) for binary in binaries for function in binary.functions
        }

    def find(self, source: FunctionSource) -> tuple[KernelBinary, BinaryFunction] | None:
        return self._functions.get(source_id(source, self._vector_width))
