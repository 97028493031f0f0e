"""Open a package on disk, and serve calls from it. A file is read and checked when it is first needed."""

import enum
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from opdock.kernels.binaries.files import BIN_SUFFIX, JSON_SUFFIX, list_files, read_file, read_json
from opdock.kernels.binaries.manifest import FunctionRecord, Manifest, checked_magic, require_digest
from opdock.kernels.binaries.prebuilt import PrebuiltBinaries
from opdock.kernels.binaries.values import KernelBinary, require_target, sha256, source_id
from opdock.operators.calls import Call, Mismatch, Verdict
from opdock.operators.definition import Definition
from opdock.operators.host_code import HostCode, load_host_code, read_source
from opdock.operators.op_types import OP_TYPES
from opdock.operators.packages import layout, provenance
from opdock.operators.packages.matching import Query, Selector, TensorInfo
from opdock.operators.packages.schema import BuiltKernelJson, CompileInfo, Entry, OpConfig, OpInfo
from opdock.operators.selection import Choice
from opdock.plugin import (
    ND,
    FunctionSource,
    Implementation,
    KernelCode,
    Launchable,
    Magic,
    OpCall,
    PackageError,
    Status,
    TensorSpec,
    Tiling,
)
from opdock.runtime.context import Context
from opdock.runtime.support.call_sites import warn_of_fallback


class Package:
    """One folder of `OPDOCK_OPP_PATH`, as one device sees it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        if not os.path.exists(root / layout.MANIFEST):
            found = (
                f"has no {layout.MANIFEST}, so its format version and target are unknown"
                if os.path.isdir(root)
                else "is not a folder"
            )
            raise PackageError(
                f"OPDOCK_OPP_PATH lists {root}, which {found}; list only folders that `opdock build` wrote",
                code=Status.PACKAGE_NOT_FOUND,
            )
        self._manifest = Manifest.of(read_json(self._path(layout.MANIFEST)), str(root / layout.MANIFEST))
        self.backend = self._manifest.backend
        self.vector_width = self._manifest.target.vector_width
        self.shared = PrebuiltBinaries([], self.vector_width, {})
        """The binaries that belong to no one operator."""
        self._source = self._read_source()
        self._lock = threading.Lock()
        self._configs = list_files(self._path(layout.configs(self.backend)), JSON_SUFFIX)
        self._config_op_types = self._read_ops_info()
        self._selectors: dict[str, Selector | None] = {}
        self._binaries: dict[str, tuple[KernelBinary, CompileInfo]] = {}
        self._warned_of: set[str] = set()

    def attach(self, context: Context) -> None:
        """Check that the device can run the package, and offer the device the package's runtime."""
        origin = str(self.root / layout.MANIFEST)
        if not (toolchain := context.binaries.toolchain):
            raise PackageError(
                f"{origin} names backend {self.backend!r}, which loads no binaries; build it for another"
            )
        self._target = toolchain.target
        require_target(self._manifest.target.value(), self._target, origin)

        def read(name: str) -> tuple[str, bytes]:
            path = self._path(layout.shared_binary(self.backend, name), origin)
            return str(path), read_file(path)

        self.shared = self._manifest.prebuilt(origin, read)
        context.binaries.offer_runtimes(self.shared)

    def host_code(self) -> HostCode:
        return load_host_code(self.root / layout.HOST_CODE, self._source)

    def defines(self, op_type: str) -> bool:
        return self._manifest.source is not None and op_type in self._manifest.source.defines

    def serves(self, op_type: str, dtype: np.dtype[Any]) -> bool:
        """Return whether any of the operator's binaries takes a first input of this dtype."""
        selector = self._selector(op_type)
        return selector is not None and dtype.name in selector.first_dtypes

    def compiled(self, call: Call, implementation: Implementation) -> Implementation | None:
        """Return a user's implementation with the package's binary as its kernels, if built from them."""
        if not (entry := self._select(call)):
            return None
        binary, _ = self._binary(call, entry)
        keys = {function.tiling_key for function in binary.functions}
        if keys != implementation.kernels.keys() or not self._is_built_from(binary, implementation):
            return None
        return replace(implementation, kernels=_kernels_of(binary))

    def choice_for(self, call: Call) -> Choice | None:
        """Return the selected binary's functions, with the tiling function that they were built from.

        The package's Python file may import constants or helpers that have changed since the build. Its
        tiling would then no longer fit the binary, so its kernels are compiled as they are now.
        """
        if not (entry := self._select(call)):
            return None
        op_type, (binary, info) = call.definition.op_type, self._binary(call, entry)
        number = info.tiling
        offers = [offer for offer in self.host_code().offers if offer.definition.op_type == op_type]
        if number >= len(offers):
            raise PackageError(
                f"{self.root / layout.HOST_CODE} has {len(offers)} implementation(s) of {op_type}, "
                f"and {binary.origin} needs number {number}; build the package again",
                code=Status.INVALID_FILE,
            )
        definition, source, _ = offers[number]
        attrs, tiling = self._own_attrs(call, definition), definition.followed(source.tiling)
        kernels: Mapping[int, Launchable] = _kernels_of(binary)
        vector_width: int | None = self.vector_width
        user_kernels = []
        # Under other versions every source id may differ, which for a self-contained file means nothing.
        if info.builder == provenance.builder() or not provenance.is_self_contained(self._source):
            user_kernels = [(kernel, kernel.code()) for kernel in source.kernels.values()]
            if not self._is_built_from(binary, source):
                kernels, vector_width = source.kernels, None
                self._warn_of_stale(op_type)

        def tile(given: OpCall) -> Sequence[Tiling]:
            given.attrs = attrs
            launches: Sequence[Tiling] = tiling(given)
            keys = [key for launch in launches for key in (launch.key, launch.tail_key) if key is not None]
            if lacking := [key for key in keys if key not in kernels]:
                raise PackageError(
                    f"{call} needs the tiling key {lacking[0]}, which {binary.origin} lacks; "
                    "add such a call to the examples, and build the package again"
                )
            return launches

        return Choice(
            Implementation(op_type=op_type, kernels=kernels, tiling=tile, choices=source.choices),
            user_kernels=user_kernels,
            user_tiling=tiling,
            vector_width=vector_width,
        )

    def verdicts(self, call: Call) -> list[Verdict]:
        if not (selector := self._selector(call.definition.op_type)):
            return []
        packed = _format_mismatches(call)
        return [
            Verdict(
                str(self.root / layout.KERNELS / binary_path(path)),
                [*packed, *mismatches],
                is_chosen and not packed,
            )
            for path, mismatches, is_chosen in selector.verdicts(query_of(call))
        ]

    def _is_built_from(self, binary: KernelBinary, implementation: Implementation) -> bool:
        """Return whether each of the binary's functions is the implementation's kernel as it is now."""
        for function in binary.functions:
            if (kernel := implementation.kernels.get(function.tiling_key)) is None:
                return False
            source = FunctionSource(kernel.code(), function.dtypes)
            if source_id(source, self.vector_width) != function.source_id:
                return False
        return True

    def _warn_of_stale(self, op_type: str) -> None:
        if op_type not in self._warned_of:
            warn_of_fallback(
                f"the binaries of {op_type} in the package {self.root} are not of its kernels as they are "
                "now, so those are compiled. A constant or helper that its Python file imports has changed, "
                "or the version of Python or opdock has; build the package again"
            )
            self._warned_of.add(op_type)

    def _select(self, call: Call) -> Entry | None:
        selector = self._selector(call.definition.op_type)
        return selector.select(query_of(call)) if selector and not _format_mismatches(call) else None

    def _own_attrs(self, call: Call, own: Definition) -> Mapping[str, Any]:
        """Bind the call's attributes to the package's definition, which may be a copy of the caller's."""
        if own is call.definition:
            return call.attrs
        if not own.has_formula_of(call.definition):
            raise PackageError(
                f"{self.root / layout.HOST_CODE} defines {own.op_type} with another formula than this "
                "call's; rename one of them, build the package again, or call od.find_operator's"
            )
        plain = {
            name: value.value if isinstance(value, enum.Enum) else value for name, value in call.attrs.items()
        }
        return own.bind(call.inputs, plain)[1]

    def _read_source(self) -> bytes:
        """Read and check the Python file. This is done at once, as a rebuild may replace it later."""
        path = self._path(layout.HOST_CODE)
        source = read_source(path)
        require_digest(self._manifest.source.sha256 if self._manifest.source else "none", str(path), source)
        return source

    def _read_ops_info(self) -> dict[str, str]:
        """Register the configs that the package names itself, and return the op type of each by file name."""
        folder, op_types = layout.ops_info(self.backend), {}
        for name in list_files(self._path(folder), JSON_SUFFIX):
            path = self._path(folder / name)
            for op_type, info in OpInfo.each_of(read_json(path), str(path)).items():
                if op_type and info.op_file:
                    file_name = info.op_file.value + JSON_SUFFIX
                    OP_TYPES.config_names.update(OP_TYPES.add(op_type), file_name)
                    op_types[file_name] = op_type
                    if file_name not in self._configs:
                        raise PackageError(
                            f"{path} names the config {file_name}, which is missing; "
                            "copy or build the package again",
                            code=Status.PACKAGE_NOT_FOUND,
                        )
        return op_types

    def _config_path(self, op_type: str) -> Path | None:
        candidates = OP_TYPES.config_names.candidates(OP_TYPES.id_of(op_type))
        found = (
            name
            for name in candidates
            if name in self._configs
            and name != layout.INDEX
            and self._config_op_types.get(name, op_type) == op_type
        )
        name = next(found, None)
        return self._path(layout.configs(self.backend) / name) if name else None

    def _selector(self, op_type: str) -> Selector | None:
        with self._lock:
            if op_type not in self._selectors:
                path = self._config_path(op_type)
                self._selectors[op_type] = Selector(op_type, read_config(path)) if path else None
            return self._selectors[op_type]

    def _binary(self, call: Call, entry: Entry) -> tuple[KernelBinary, CompileInfo]:
        if entry.path not in self._binaries:
            config = self._config_path(call.definition.op_type)
            json_path, image_path = (
                self._path(layout.KERNELS / each, config) for each in (entry.path, binary_path(entry.path))
            )
            self._binaries[entry.path] = self._read_binary(json_path, image_path)
        return self._binaries[entry.path]

    def _read_binary(self, json_path: Path, image_path: Path) -> tuple[KernelBinary, CompileInfo]:
        record = BuiltKernelJson.of(read_json(json_path), str(json_path))
        target, source_digest = record.compile_info.target, record.compile_info.source_digest
        require_target(target.value(), self._target, str(image_path))
        if target.vector_width != self.vector_width or source_digest != sha256(self._source):
            raise PackageError(
                f"{image_path} is from another build than the rest of its package, as this device found it; "
                "open a new device, or build the package again",
                code=Status.INVALID_FILE,
            )
        magics = [
            checked_magic(text, str(json_path))
            for text in (record.magic, *(item.magic for item in record.kernel_list))
            if text is not None
        ]
        image = read_file(image_path)
        if record.sha256 is not None:
            require_digest(record.sha256, str(image_path), image)
        functions = (
            FunctionRecord(
                name=item.source_name,
                symbol=item.kernel_name,
                tiling_key=item.tiling_key,
                arguments=item.arguments,
                atomic_clean={
                    argument.name: fill.value
                    for argument, fill in zip(
                        item.arguments, item.parameters or record.parameters or (), strict=False
                    )
                    if fill
                },
                source_id=item.source_id,
            ).value(str(json_path))
            for item in record.kernel_list
        )
        binary = KernelBinary(
            id=record.bin_file_name,
            image=image,
            functions=tuple(functions),
            target=target.value(),
            magic=magics[0] if magics else Magic.ELF,
            metadata=record.compile_info.metadata,
            origin=str(image_path),
        )
        return binary, record.compile_info

    def _path(self, relative: str | PurePosixPath, origin: object = None) -> Path:
        return layout.inside(self.root, relative, origin or f"the package {self.root}")


def read_config(path: Path) -> OpConfig:
    return checked_config(read_json(path), path)


def op_type_of(path: Path, config: OpConfig) -> str:
    """Infer a config's op type from its keys or its file name, since no field states it."""
    in_keys = (key.partition("/")[0] for entry in config.bin_list for key in entry.simplified_key)
    known = OP_TYPES.config_names.op_type_of(path.name)
    return next(in_keys, OP_TYPES.name_of(known) if known else path.stem)


def checked_config(document: Any, path: Path) -> OpConfig:
    config = OpConfig.of(document, str(path))
    for entry in config.bin_list:
        if entry.path:
            layout.require_relative(entry.path, path)
    return config


def query_of(call: Call) -> Query:
    def slot(*specs: TensorSpec | None) -> list[TensorInfo] | None:
        return [TensorInfo(spec.dtype.name, spec.format.name, spec.shape) for spec in specs if spec] or None

    named = len(call.definition.input_names)
    inputs = [*map(slot, call.inputs[:named]), *([slot(*call.inputs[named:])] if call.inputs[named:] else [])]
    mode, deterministic = call.preference
    required = call.required_mode
    outputs, attrs = [*map(slot, call.outputs)], list(call.attrs.values())
    return Query(inputs, outputs, attrs, required or mode, deterministic, is_mode_required=bool(required))


def _kernels_of(binary: KernelBinary) -> dict[int, KernelCode]:
    return {function.tiling_key: binary.kernel(function.symbol) for function in binary.functions}


def _format_mismatches(call: Call) -> list[Mismatch]:
    """Refuse packed tensors. A config lets ND stand in for an unlisted format, which would misread them."""
    return [
        Mismatch("format", "ND", spec.format.name)
        for spec in (*call.inputs, *call.outputs)
        if spec and spec.format is not ND
    ]


def binary_path(kernel_json: str) -> PurePosixPath:
    return PurePosixPath(kernel_json).with_suffix(BIN_SUFFIX)
