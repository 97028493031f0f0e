"""Read and write the manifest of a kernel store or a package: its version, target and binaries."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic

from opdock.kernels.binaries.files import parse_json, read_file, write_whole
from opdock.kernels.binaries.prebuilt import PrebuiltBinaries
from opdock.kernels.binaries.records import Record
from opdock.kernels.binaries.store import ITEM_MAGIC, KernelStore
from opdock.kernels.binaries.values import BinaryFunction, KernelBinary, sha256
from opdock.kernels.kernel import checked_atomic_clean
from opdock.plugin import (
    DTYPES,
    ArgumentError,
    Magic,
    PackageError,
    Parameter,
    ParameterKind,
    Status,
    Target,
    dtype_of,
)

FORMAT_VERSION = 1
MANIFEST_ITEM = ".manifest.json"
"""The manifest's name in a kernel store. No binary's id starts with a dot, so it sorts first."""

MAGICS = {magic.text: magic for magic in Magic}
TilingKey = Annotated[int, pydantic.Field(ge=0, lt=2**64)]
Symbol = Annotated[str, pydantic.Field(pattern=r"^\w+$")]


class TargetRecord(Record):
    """The machine that a file's binaries were compiled for."""

    abi: str
    cpu: str
    features: list[str]
    vector_width: pydantic.PositiveInt

    @classmethod
    def describing(cls, target: Target, vector_width: int) -> Self:
        return cls(abi=target.abi, cpu=target.cpu, features=list(target.features), vector_width=vector_width)

    def value(self) -> Target:
        return Target(abi=self.abi, cpu=self.cpu, features=tuple(self.features))


class ArgumentRecord(Record):
    name: str
    kind: ParameterKind
    dtype: str
    default: int | float | None = None
    """The value of a scalar that a launch may leave out. That of a bool is 0 or 1."""

    @pydantic.field_validator("dtype")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in DTYPES:
            raise ValueError(f"it must be one of {', '.join(DTYPES)}")
        return name


class FunctionRecord(Record):
    """A `BinaryFunction` in the form that JSON files hold."""

    name: str
    symbol: Symbol
    tiling_key: TilingKey
    arguments: list[ArgumentRecord]
    atomic_clean: dict[str, int | float]
    source_id: str

    @classmethod
    def describing(cls, function: BinaryFunction) -> Self:
        arguments = [
            ArgumentRecord(name=name, kind=kind, dtype=dtype.name)
            for (name, kind), dtype in zip(function.parameters, function.dtypes, strict=True)
        ]
        for argument in arguments:
            if argument.name in function.defaults:
                argument.default = +function.defaults[argument.name]
        return cls(
            name=function.name,
            symbol=function.symbol,
            tiling_key=function.tiling_key,
            arguments=arguments,
            atomic_clean=dict(function.atomic_clean),
            source_id=function.source_id,
        )

    def value(self, origin: str) -> BinaryFunction:
        parameters = tuple(Parameter(argument.name, argument.kind) for argument in self.arguments)
        try:
            fills = checked_atomic_clean(self.name, parameters, self.atomic_clean)
        except ArgumentError as error:
            raise PackageError(f"in {origin}, {error}", code=Status.INVALID_FILE) from None
        return BinaryFunction(
            name=self.name,
            symbol=self.symbol,
            tiling_key=self.tiling_key,
            parameters=parameters,
            dtypes=tuple(dtype_of(argument.dtype) for argument in self.arguments),
            atomic_clean=fills,
            defaults={
                each.name: bool(each.default) if each.kind is ParameterKind.BOOL else each.default
                for each in self.arguments
                if each.default is not None
            },
            source_id=self.source_id,
        )


class ItemRecord(Record):
    """The name and digest of a binary that is stored beside the manifest."""

    name: str
    sha256: str = pydantic.Field(alias="sha256")


class BinaryRecord(ItemRecord):
    magic: str
    metadata: str
    static: bool
    functions: list[FunctionRecord]


class SourceRecord(Record):
    """The digest of a package's Python file, and the operators that the file defines."""

    sha256: str = pydantic.Field(alias="sha256")
    defines: list[str]
    """The op types that the file defines with `@od.operator`."""


class _Versioned(Record):
    format_version: int


class Manifest(_Versioned):
    """The table of contents of a kernel store or a package."""

    backend: str
    target: TargetRecord
    runtime: ItemRecord | None = None
    """The backend's own support code. The item's name is that code's id."""
    binaries: list[BinaryRecord]
    source: SourceRecord | None = None

    @classmethod
    def of(cls, document: Any, origin: str) -> Self:
        if (version := format_version(document, origin)) != FORMAT_VERSION:
            raise PackageError(
                f"{origin} has format version {version}, and this release reads version {FORMAT_VERSION}; "
                "upgrade opdock, or build it again",
                code=Status.INVALID_FILE,
            )
        return super().of(document, origin)

    @classmethod
    def listing(
        cls,
        backend: str,
        target: TargetRecord,
        runtime: Mapping[str, bytes],
        binaries: Iterable[KernelBinary],
    ) -> tuple[Self, dict[str, bytes]]:
        """Return a manifest that lists the runtime and the binaries, and their images by name."""
        by_id = dict(sorted({binary.id: binary for binary in binaries}.items()))
        manifest = cls(
            format_version=FORMAT_VERSION,
            backend=backend,
            target=target,
            runtime=next(
                (ItemRecord(name=name, sha256=sha256(image)) for name, image in runtime.items()), None
            ),
            binaries=[
                BinaryRecord(
                    name=name,
                    sha256=sha256(binary.image),
                    magic=binary.magic.text,
                    metadata=binary.metadata,
                    static=binary.is_static,
                    functions=[*map(FunctionRecord.describing, binary.functions)],
                )
                for name, binary in by_id.items()
            ],
        )
        return manifest, {**runtime, **{name: binary.image for name, binary in by_id.items()}}

    def items(self) -> list[ItemRecord]:
        return [*filter(None, [self.runtime]), *self.binaries]

    def prebuilt(self, origin: str, read: Callable[[str], tuple[str, bytes]]) -> PrebuiltBinaries:
        """Read every listed item and check its digest. `read(name)` returns its origin and content."""
        found = {item.name: read(item.name) for item in self.items()}
        for item in self.items():
            require_digest(item.sha256, *found[item.name])
        binaries = [
            KernelBinary(
                id=record.name,
                image=found[record.name][1],
                functions=tuple(function.value(origin) for function in record.functions),
                target=self.target.value(),
                magic=checked_magic(record.magic, found[record.name][0]),
                metadata=record.metadata,
                is_static=record.static,
                origin=found[record.name][0],
            )
            for record in self.binaries
        ]
        return PrebuiltBinaries(
            binaries,
            self.target.vector_width,
            {self.runtime.name: found[self.runtime.name]} if self.runtime else {},
        )


def format_version(document: Any, origin: str) -> int:
    return _Versioned.of(document, origin).format_version


def require_digest(wanted: str, origin: str, image: bytes) -> None:
    if (found := sha256(image)) != wanted.lower():
        raise PackageError(
            f"{origin} has the sha256 digest {found[:16]}..., where {wanted[:16]}... is recorded; "
            "it is damaged, so copy or build it again",
            code=Status.INVALID_FILE,
        )


def checked_magic(text: str | None, origin: str) -> Magic:
    if text not in MAGICS:
        raise PackageError(
            f"{origin} has the magic {text!r}; it must be one of {', '.join(MAGICS)}",
            code=Status.INVALID_FILE,
        )
    return MAGICS[text]


def read_store(path: Path) -> tuple[Manifest, PrebuiltBinaries]:
    """Read a kernel store, and check the digest of each item that its manifest lists."""
    store = KernelStore.parse(read_file(path), str(path))
    if next(iter(store)) != MANIFEST_ITEM:
        raise PackageError(
            f"{path} does not start with a manifest, so its format version and target are unknown; "
            "write it with `opdock build`",
            code=Status.INVALID_FILE,
        )

    origin = f"the manifest of {path}"
    manifest = Manifest.of(parse_json(store[MANIFEST_ITEM], origin), origin)
    return manifest, manifest.prebuilt(origin, partial(listed_item, path, store))


def listed_item(path: Path, store: KernelStore, name: str) -> tuple[str, bytes]:
    """Return the origin and the content of an item that the store's manifest lists."""
    if name not in store:
        raise PackageError(
            f"{path} is truncated: it lacks {name!r}, which its manifest lists; copy or build it again"
        )
    return f"{name} in {path}", store[name]


def write_store(path: Path, manifest: Manifest, items: Mapping[str, bytes]) -> None:
    """Write a kernel store. An existing file is replaced only if it is empty or a kernel store."""
    if (
        os.path.isfile(path)
        and not read_file(path).startswith(ITEM_MAGIC.to_bytes(4, "little"))
        and path.stat().st_size
    ):
        raise ArgumentError(
            f"{path} exists and is not a kernel store, so it would be lost; name another file"
        )
    data = bytes(KernelStore({MANIFEST_ITEM: manifest.to_json(), **items}))
    write_whole(path, lambda draft: draft.write_bytes(data), holds_code=True)
