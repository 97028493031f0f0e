"""Compile the operators of a Python file into a package."""

import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from opdock.kernels.binaries.files import BIN_SUFFIX, JSON_SUFFIX, WRITABLE_BY_OTHERS
from opdock.kernels.binaries.manifest import FunctionRecord, Manifest, SourceRecord, TargetRecord
from opdock.kernels.binaries.values import KernelBinary, plain_name, sha256
from opdock.kernels.host.ext_info import DTYPE_CODES
from opdock.kernels.memset import fill_pattern, memset_source
from opdock.operators.calls import Call
from opdock.operators.host_code import Offer, load_host_code, read_source
from opdock.operators.op_types import OP_TYPES
from opdock.operators.packages import layout, provenance
from opdock.operators.packages.dtypes import written_dtype
from opdock.operators.packages.matching import MODES_IN_PATHS
from opdock.operators.packages.schema import ANY_RANK
from opdock.operators.packages.variants import Variant, variants_of
from opdock.operators.selection import is_deterministic
from opdock.plugin import ArgumentError, OpImplMode, TensorSpec
from opdock.plugin.modes import each_mode, mode_names
from opdock.runtime.device import Device
from opdock.runtime.loading.kernel_stores import target_of

ND_CODE = 2
VECTOR_CORE = 2
Files = dict[PurePosixPath, bytes]


class BuiltBinary(NamedTuple):
    variant: Variant
    binary: KernelBinary


def build_package(source: Path, folder: Path, device: Device) -> list[BuiltBinary]:
    """Compile a file's operators into a package in `folder`. Nothing is written unless all compile."""
    target = target_of(device._context.binaries)
    _require_replaceable(folder)
    _require_source_kept(source, folder)
    text = read_source(source)
    code = load_host_code(source, text)
    by_op_type: dict[str, list[Offer]] = {}
    for offer in code.offers:
        by_op_type.setdefault(offer.definition.op_type, []).append(offer)
    if not by_op_type:
        raise ArgumentError(
            f"{source} implements no operator; "
            "decorate a tiling function with an operator's implement(), in that file"
        )
    variants = {op_type: variants_of(offers, device.info) for op_type, offers in by_op_type.items()}
    writer = _PackageWriter(device, target, SourceRecord(sha256=sha256(text), defines=list(code.operators)))
    for op_type, each in variants.items():
        writer.add_operator(op_type, each)
    _write(folder, writer.finish() | {layout.HOST_CODE: text})
    return writer.built


class _PackageWriter:
    """The files of a package, which are collected in memory as its operators are compiled."""

    def __init__(self, device: Device, target: TargetRecord, source: SourceRecord) -> None:
        self.built: list[BuiltBinary] = []
        self._context = device._context
        self._backend = device.backend
        self._target = target
        self._source = source
        self._files: Files = {}
        self._op_files: dict[str, str] = {}
        self._index: dict[str, Any] = {}
        self._memsets: list[KernelBinary] = []

    def add_operator(self, op_type: str, variants: Sequence[Variant]) -> None:
        self._op_files[op_type] = op_file = self._file_name(op_type)
        entries: list[dict[str, Any]] = []
        deterministic_entries = []
        indexed = []
        for variant in variants:
            binary = self._compile(op_type, variant)
            # Two variants may share one binary, and yet have different tiling functions.
            stem = PurePosixPath(self._backend, op_file, f"{_without_modes(binary.id)}_{len(entries)}")
            paths = {"binPath": f"{stem}{BIN_SUFFIX}", "jsonPath": f"{stem}{JSON_SUFFIX}"}
            support = _support_info(variant)
            self._files[layout.KERNELS / paths["binPath"]] = binary.image
            self._files[layout.KERNELS / paths["jsonPath"]] = _json(
                self._kernel_json(stem.name, variant, binary) | {"supportInfo": support}
            )
            entries.append(support | {"binInfo": {"jsonFilePath": paths["jsonPath"]}})
            if modes := variant.deterministic_modes:
                keys = _simplified_keys(variant.call, modes, [1])
                changes = {"implMode": mode_names(modes), "deterministic": "true", "simplifiedKey": keys}
                deterministic_entries.append(entries[-1] | changes)
            indexed.append({"coreType": VECTOR_CORE, "simplifiedKey": support["simplifiedKey"], **paths})
            self.built.append(BuiltBinary(variant, binary))
        self._files[layout.configs(self._backend) / f"{op_file}{JSON_SUFFIX}"] = _json(
            {"binList": entries + deterministic_entries}
        )
        self._index[op_type] = {
            "dynamicRankSupport": True,
            "simplifiedKeyMode": 0,
            "params": _params(variants[0]),
            "binaryList": indexed,
        }

    def finish(self) -> Files:
        manifest, items = Manifest.listing(
            self._backend, self._target, self._context.binaries.runtime(), self._memsets
        )
        manifest.source = self._source
        ops_info = {op_type: {"opFile": {"value": name}} for op_type, name in self._op_files.items()}
        return {
            **self._files,
            **{layout.shared_binary(self._backend, name): image for name, image in items.items()},
            layout.configs(self._backend) / layout.INDEX: _json(self._index),
            layout.ops_info(self._backend) / layout.OPS_INFO: _json(ops_info),
            PurePosixPath(layout.MANIFEST): manifest.to_json(),
        }

    def _compile(self, op_type: str, variant: Variant) -> KernelBinary:
        resolver = self._context.binaries.resolver
        for kernel, dtypes, _ in variant.sources.values():
            resolver.require_source(kernel)
            for (name, _), dtype in zip(kernel.parameters, dtypes, strict=True):
                if name in kernel.atomic_clean:
                    fill_pattern(kernel, name, dtype)  # refuses a value that the dtype cannot hold
                    if resolver.takes((memset := memset_source(dtype)).kernel):
                        self._memsets.append(resolver.build(memset.kernel.name, {0: memset}))
        return resolver.build(op_type, variant.sources)

    def _file_name(self, op_type: str) -> str:
        """Return a unique, safe name for an operator's files: CANN's usual one, where possible."""
        usual = OP_TYPES.config_names.candidates(OP_TYPES.add(op_type))[:2][-1].removesuffix(JSON_SUFFIX)
        name = base = _without_modes(plain_name(usual)).lstrip("_") or "op"
        number = 1
        while name in self._op_files.values() or name + JSON_SUFFIX == layout.INDEX:
            number += 1
            name = f"{base}_{number}"
        return name

    def _kernel_json(self, stem: str, variant: Variant, binary: KernelBinary) -> dict[str, Any]:
        functions = [*map(FunctionRecord.describing, binary.functions)]
        return {
            "binFileName": stem,
            "binFileSuffix": BIN_SUFFIX,
            "kernelName": functions[0].symbol,
            "sha256": sha256(binary.image),
            "magic": binary.magic.text,
            "coreType": "VectorCore",
            "blockDim": -1,
            "workspace": {"num": 1, "size": [-1], "type": [0]},
            "kernelList": [
                {
                    "tilingKey": function.tiling_key,
                    "kernelName": function.symbol,
                    "parameters": [
                        {
                            "dtype": written_dtype(argument.dtype),
                            "init_value": json.loads(function.to_json())["atomicClean"][argument.name],
                        }
                        if argument.name in function.atomic_clean
                        else None
                        for argument in function.arguments
                    ],
                    "sourceName": function.name,
                    "sourceId": function.source_id,
                    "arguments": [json.loads(argument.to_json()) for argument in function.arguments],
                }
                for function in functions
            ],
            "compileInfo": {
                "target": self._target.model_dump(by_alias=True),
                "metadata": binary.metadata,
                "sourceDigest": self._source.sha256,
                "tiling": variant.number,
                "builder": provenance.builder(),
            },
        }


def _slots(variant: Variant) -> tuple[list[Any], list[Any]]:
    call = variant.call
    names, required = call.definition.input_names, call.definition.required_inputs

    def tensor(name: str, index: int, spec: TensorSpec | None, kind: str) -> dict[str, Any] | None:
        dtype = spec and written_dtype(spec.dtype.name)
        return spec and {
            "name": name,
            "index": index,
            "dtype": dtype,
            "format": "ND",
            "paramType": kind,
            "shape": ANY_RANK,
        }

    inputs: list[Any] = [
        tensor(name, i, call.inputs[i], "required" if i < required else "optional")
        for i, name in enumerate(names)
    ]
    inputs += ([tensor("inputs", len(names), spec, "dynamic")] for spec in call.inputs[len(names) :][:1])
    return inputs, [tensor(f"output{i}", i, spec, "required") for i, spec in enumerate(call.outputs)]


def _support_info(variant: Variant) -> dict[str, Any]:
    inputs, outputs = _slots(variant)
    is_repeatable = is_deterministic(variant.implementation)
    return {
        "implMode": mode_names(variant.modes),
        "deterministic": "ignore" if is_repeatable else "false",
        "opMode": "dynamic",
        "dynamicParamMode": "folded_with_desc",
        "simplifiedKeyMode": 0,
        "simplifiedKey": _simplified_keys(variant.call, variant.modes, range(1 + is_repeatable)),
        "inputs": inputs,
        "outputs": outputs,
    }


def _simplified_keys(call: Call, modes: OpImplMode, flags: Sequence[int]) -> list[str]:
    definition = call.definition
    tensors = [
        *call.inputs[: definition.required_inputs],
        *call.inputs[len(definition.input_names) :][:1],
        *call.outputs,
    ]
    codes = "".join(f"/{DTYPE_CODES[spec.dtype.name]},{ND_CODE}" for spec in tensors if spec)
    if OpImplMode.HIGH_PRECISION in modes:
        modes |= OpImplMode.DEFAULT
    return [
        f"{definition.op_type}/d={d},p={mode.index_char}{codes}" for d in flags for mode in each_mode(modes)
    ]


def _params(variant: Variant) -> dict[str, Any]:
    def brief(slot: Any) -> Any:
        if isinstance(slot, list):
            return [*map(brief, slot)]
        return slot and {key: slot[key] for key in ("name", "index", "paramType")}

    inputs, outputs = _slots(variant)
    return {"inputs": brief(inputs), "outputs": brief(outputs)}


def _without_modes(name: str) -> str:
    """Drop the underscores from modes' names, since one in a path is taken for the binary's mode."""
    return re.sub(
        "|".join(mode.text for mode in MODES_IN_PATHS), lambda found: found[0].replace("_", ""), name
    )


def _json(document: object) -> bytes:
    return json.dumps(document, indent=1).encode() + b"\n"


def _require_replaceable(folder: Path) -> None:
    content = folder / layout.CONTENT
    is_foreign = os.path.isdir(content) and any(path.name != "ai_core" for path in content.iterdir())
    if (
        is_foreign
        or os.path.isfile(folder)
        or os.path.exists(content) != os.path.exists(folder / layout.MANIFEST)
    ):
        raise ArgumentError(
            f"{folder} holds something other than a package of opdock's, which would be lost; "
            "name another folder"
        )


def _require_source_kept(source: Path, folder: Path) -> None:
    """Refuse a source in the part of the folder that a build replaces, unless it is written there again."""
    real, content, host_code = (
        Path(os.path.realpath(path)) for path in (source, folder / layout.CONTENT, folder / layout.HOST_CODE)
    )
    if real.is_relative_to(content) and real != host_code:
        raise ArgumentError(
            f"{source} lies in {folder / layout.CONTENT}, which a build replaces, so it would be lost; "
            "move it out of there"
        )


def _write(folder: Path, files: Mapping[PurePosixPath, bytes]) -> None:
    """Write the files, in place of any earlier package. All else in the folder stays."""
    try:
        for each in (*reversed(folder.parents), folder):  # `parents=True` would leave their mode to the umask
            each.mkdir(0o777 & ~WRITABLE_BY_OTHERS, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".opdock-", dir=folder) as name:
            draft = Path(name)
            for relative, content in files.items():
                (draft / relative).parent.mkdir(parents=True, exist_ok=True)
                (draft / relative).write_bytes(content)
            for path in draft.rglob("*"):
                path.chmod(path.stat().st_mode & ~WRITABLE_BY_OTHERS)
            if (folder / layout.CONTENT).exists():
                (folder / layout.CONTENT).rename(draft / "earlier")
            for top in (layout.CONTENT, layout.MANIFEST):
                (draft / top).replace(folder / top)
    except OSError as error:
        raise ArgumentError(
            f"cannot write the package {folder}: {error.strerror}; name a writable folder"
        ) from error
