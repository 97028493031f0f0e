"""Binaries that came from a file, found by the source that they were compiled from."""

from collections.abc import Iterable, Mapping

from opdock.kernels.binaries import BinaryFunction, KernelBinary


class Shipment:
    def __init__(
        self, binaries: Iterable[KernelBinary], runtimes: Mapping[str, tuple[str, bytes]] | None = None
    ) -> None:
        self.binaries = list(binaries)
        self.runtimes = dict(runtimes or {})
        """The backend's own code by its id, with where it came from."""
        self._functions = {
            function.source_id: (binary, function)
            for binary in self.binaries
            for function in binary.functions
        }

    def find(self, source_id: str) -> tuple[KernelBinary, BinaryFunction] | None:
        return self._functions.get(source_id)
