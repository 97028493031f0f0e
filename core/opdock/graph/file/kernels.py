"""The compiled kernels of a model file, which serve only the kind of device that they were built for."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from opdock.graph.file.container import DataWriter, ModelFile
from opdock.kernels.binaries.prebuilt import PrebuiltBinaries
from opdock.kernels.binaries.values import BinaryFunction, KernelBinary, source_id
from opdock.plugin import FunctionSource, Magic, Parameter, ParameterKind, Target, dtype_of, requested_checks
from opdock.runtime.loading.binary_store import BinaryStore


def write_kernels(
    data: DataWriter, store: BinaryStore, binaries: Iterable[KernelBinary]
) -> dict[str, Any] | None:
    """Append a device's runtime and these binaries, and return their record, or None if it compiles none."""
    if not store.toolchain:
        return None
    target = store.toolchain.target
    return {
        **_settings_of(store),
        "target": {"abi": target.abi, "cpu": target.cpu, "features": target.features},
        "runtimes": {name: data.add(zlib.compress(image)) for name, image in store.runtime().items()},
        "binaries": [
            {
                "id": binary.id,
                "image": data.add(zlib.compress(binary.image)),
                "magic": binary.magic.name,
                "metadata": binary.metadata,
                "static": binary.is_static,
                "functions": [*map(_function_record, binary.functions)],
            }
            for _, binary in sorted({binary.id: binary for binary in binaries}.items())
        ],
    }


class StoredKernels(PrebuiltBinaries):
    """The binaries of a model file. A run needs few of them, so each is unpacked only when it is found."""

    def __init__(self, file: ModelFile, record: Mapping[str, Any]) -> None:
        self._file, self._origin = file, str(file.path)
        runtimes = {name: (self._origin, self._image(span)) for name, span in record["runtimes"].items()}
        super().__init__((), record["vectorWidth"], runtimes)
        self._record = record
        built = record["target"]
        self._target = Target(abi=built["abi"], cpu=built["cpu"], features=tuple(built["features"]))
        self._unread = {each["sourceId"]: x for x in record["binaries"] for each in x["functions"]}

    def suits(self, store: BinaryStore) -> bool:
        """Return whether a device has the backend and settings that they need, and every feature."""
        if not store.toolchain or any(self._record[key] != each for key, each in _settings_of(store).items()):
            return False
        here = store.toolchain.target
        return self._target.abi == here.abi and {*self._target.features} <= {*here.features}

    def find(self, source: FunctionSource) -> tuple[KernelBinary, BinaryFunction] | None:
        wanted = source_id(source, self._vector_width)
        if wanted not in self._functions and (record := self._unread.get(wanted)):
            self._file.require_unchanged()
            with self._file.decoding():
                binary = self._binary(record)
            self._functions |= {function.source_id: (binary, function) for function in binary.functions}
        return self._functions.get(wanted)

    def _binary(self, record: Mapping[str, Any]) -> KernelBinary:
        return KernelBinary(
            id=record["id"],
            image=self._image(record["image"]),
            functions=tuple(map(_function, record["functions"])),
            target=self._target,
            magic=Magic[record["magic"]],
            metadata=record["metadata"],
            is_static=record["static"],
            origin=f"{record['id']} in {self._origin}",
        )

    def _image(self, span: tuple[int, int]) -> bytes:
        return zlib.decompress(self._file.piece(span).data)


def _settings_of(store: BinaryStore) -> dict[str, Any]:
    connection = store.connection
    return {
        "backend": connection.backend.name,
        "vectorWidth": connection.info.vector_width,
        "checks": sorted(requested_checks()),
    }


def _function_record(function: BinaryFunction) -> dict[str, Any]:
    arguments = zip(function.parameters, function.dtypes, strict=True)
    return {
        "name": function.name,
        "symbol": function.symbol,
        "tilingKey": function.tiling_key,
        "arguments": [[name, kind.name, dtype.name] for (name, kind), dtype in arguments],
        "sourceId": function.source_id,
    }


def _function(record: Mapping[str, Any]) -> BinaryFunction:
    """Return a function. Its defaults and cleans are not stored, since a launch has those from its source."""
    return BinaryFunction(
        name=record["name"],
        symbol=record["symbol"],
        tiling_key=record["tilingKey"],
        parameters=tuple(Parameter(name, ParameterKind[kind]) for name, kind, _ in record["arguments"]),
        dtypes=tuple(dtype_of(dtype) for _, _, dtype in record["arguments"]),
        source_id=record["sourceId"],
    )
