"""Describe the files of packages and kernel stores, whoever wrote them. Nothing here loads code."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from opdock.kernels.binaries.files import (
    BIN_SUFFIX,
    JSON_SUFFIX,
    list_files,
    parse_json,
    read_file,
    read_json,
)
from opdock.kernels.binaries.manifest import (
    FORMAT_VERSION,
    MAGICS,
    MANIFEST_ITEM,
    Manifest,
    format_version,
    listed_item,
    require_digest,
)
from opdock.kernels.binaries.store import KernelStore
from opdock.operators.packages import layout
from opdock.operators.packages.matching import entry_modes
from opdock.operators.packages.package import Package, binary_path, checked_config, op_type_of
from opdock.operators.packages.schema import ANY_RANK, Entry, IndexedOp, KernelJson, OpInfo, TensorRecord
from opdock.plugin import PackageError

Lines = Iterator[tuple[str, str]]


def package_summary(path: Path) -> Lines:
    """Describe a file or folder in (label, text) lines. What is missing gives a note; damage raises."""
    if os.path.isdir(path):
        return _describe_package(path)
    if path.suffix == BIN_SUFFIX and os.path.exists(path.with_suffix(JSON_SUFFIX)):
        path = path.with_suffix(JSON_SUFFIX)
    if path.suffix.lower() != JSON_SUFFIX:
        data = read_file(path)
        if not data.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):  # JSON may have a byte-order mark
            return _describe_store(path, KernelStore.parse(data, str(path)))
    document = read_json(path)
    keys = document.keys() if isinstance(document, dict) else set()
    inner = {key for name in keys if isinstance(document[name], dict) for key in document[name]}
    if "binList" in keys:
        return _describe_config(path, document)
    if keys & {"binFileName", "kernelName", "kernelList"}:
        return _describe_kernel(path, document)
    if "formatVersion" in keys and path.name == layout.MANIFEST:
        return _describe_package(path.parent)
    if inner & {"binaryList", "staticList"} or (document == {} and path.name == layout.INDEX):
        return _describe_index(path, document)
    if "opFile" in inner:
        return _describe_ops_info(path, document)
    raise PackageError(
        f"{path} has no binList, binaryList or kernelName, so it is not a config, "
        "an index or a kernel JSON; give one of those, or a kernel store"
    )


def _describe_config(path: Path, document: Any) -> Lines:
    config = checked_config(document, path)
    entries = [entry for entry in config.bin_list if entry.path]
    yield "config", f"{path}: {op_type_of(path, config)}, {_count(len(entries), 'binary')}"
    for entry in entries:
        yield "binary", entry.path
        yield "", _signature(entry)
    if skipped := len(config.bin_list) - len(entries):
        yield "note", f"{skipped} of its entries name no binary, and are skipped"
    yield from _note_missing(path, [str(binary_path(entry.path)) for entry in entries])
    yield from _describe_version(path)


def _signature(entry: Entry) -> str:
    def slot(tensors: Sequence[TensorRecord]) -> str:
        shown = [
            tensor.dtype
            + ("" if tensor.shape == ANY_RANK else str(tensor.shape))
            + ("" if tensor.format == "ND" else f":{tensor.format}")
            for tensor in tensors
        ]
        return "+".join(shown) or "none"

    inputs, outputs = (", ".join(map(slot, slots)) for slots in (entry.inputs, entry.outputs))
    attrs = "".join(f", {attr.name}={attr.value!r}" for attr in entry.attrs or () if attr.value is not None)
    modes = ",".join(mode.text for mode in entry_modes(entry))
    return f"({inputs}) -> {outputs or 'none'}; {modes}, deterministic {entry.deterministic}{attrs}"


def _describe_index(path: Path, document: Any) -> Lines:
    ops = IndexedOp.each_of(document, str(path))
    binaries = {name: [*op.binary_list, *op.static_list] for name, op in ops.items() if op.model_fields_set}
    yield "index", f"{path}: {_count(len(binaries), 'operator')}"
    for name, each in binaries.items():
        keys = sum(len(binary.simplified_key) for binary in each)
        yield "operator", f"{name}: {_count(len(each), 'binary')}, {_count(keys, 'key')}"
    yield from _note_missing(path, [binary.bin_path for each in binaries.values() for binary in each])
    yield from _describe_version(path)


def _describe_ops_info(path: Path, document: Any) -> Lines:
    ops = OpInfo.each_of(document, str(path))
    yield "ops-info", f"{path}: {_count(len(ops), 'operator')}"
    for name, op in ops.items():
        yield "operator", f"{name}: {op.op_file.value + JSON_SUFFIX if op.op_file else 'names no config'}"


def _describe_kernel(path: Path, document: Any) -> Lines:
    kernel = KernelJson.of(document, str(path))
    yield "kernel", f"{path}: {kernel.bin_file_name or kernel.kernel_name}"
    yield "core", f"{kernel.core_type or 'not given'}, magic {kernel.magic or 'not given'}"
    yield "blocks", "set by tiling" if kernel.block_dim == -1 else str(kernel.block_dim)
    if kernel.workspace:
        sizes = ("set by tiling" if size == -1 else f"{size} bytes" for size in kernel.workspace.size)
        yield "workspace", ", ".join(sizes)
    functions = [
        (f"key {item.tiling_key}: {item.kernel_name}", item.parameters) for item in kernel.kernel_list
    ]
    for name, fills in functions or [(kernel.kernel_name, None)]:
        cleans = (
            f"; cleans argument {i} to {fill.value}"
            for i, fill in enumerate(fills or kernel.parameters or ())
            if fill
        )
        yield "function", name + "".join(cleans)
    for magic in dict.fromkeys([kernel.magic, *(item.magic for item in kernel.kernel_list)]):
        if magic is not None and magic not in MAGICS:
            yield "note", f"the magic {magic} is unknown"
    binary = path.with_suffix(BIN_SUFFIX)
    if not binary.is_file():
        yield "note", f"the binary {binary} is missing"
    else:
        image = read_file(binary)
        if kernel.sha256 is not None:
            require_digest(kernel.sha256, str(binary), image)
        digest = "no digest is recorded" if kernel.sha256 is None else "its digest matches"
        yield "binary", f"{binary}, {len(image):,} bytes, {digest}"
    yield from _describe_version(path)


def _describe_store(path: Path, store: KernelStore) -> Lines:
    yield "store", f"{path}: {_count(len(store), 'item')}"
    listed = set()
    if next(iter(store)) == MANIFEST_ITEM:
        origin = f"the manifest of {path}"
        document = parse_json(store[MANIFEST_ITEM], origin)
        listed = yield from _describe_manifest(document, origin, partial(listed_item, path, store))
    else:
        yield "note", "the format version is missing, since it has no manifest; opdock cannot run from it"
    for name, content in store.items():
        if name not in listed and name != MANIFEST_ITEM:
            yield "item", f"{name}, {len(content):,} bytes"


def _describe_package(root: Path) -> Lines:
    origin = layout.inside(root, layout.MANIFEST, root)
    if not origin.exists():
        raise PackageError(
            f"{root} has no {layout.MANIFEST}; "
            "give a folder that `opdock build` wrote, or one of its JSON files"
        )
    document = read_json(origin)
    yield "package", str(root)
    backend = document.get("backend") if isinstance(document, dict) else None

    def read(name: str) -> tuple[str, bytes | None]:
        path = layout.inside(root, layout.shared_binary(str(backend), name), origin)
        return str(path), read_file(path) if path.exists() else None

    yield from _describe_manifest(document, str(origin), read)
    if format_version(document, str(origin)) == FORMAT_VERSION:
        Package(root)  # which checks its source and the names of its configs
        folder = layout.inside(root, layout.configs(str(backend)), origin)
        if (index := folder / layout.INDEX).exists():
            yield next(_describe_index(index, read_json(index)))
        for path in [folder / name for name in list_files(folder, JSON_SUFFIX) if name != layout.INDEX]:
            yield from _describe_operator(root, path)


def _describe_operator(root: Path, path: Path) -> Lines:
    """Describe a config, and add the notes and failures of its kernels."""
    document = read_json(path)
    yield from (line for line in _describe_config(path, document) if line[0] != "version")
    for entry in checked_config(document, path).bin_list:
        kernel = layout.inside(root, layout.KERNELS / entry.path, path) if entry.path else None
        if kernel and kernel.with_suffix(BIN_SUFFIX).exists():
            yield from (line for line in _describe_kernel(kernel, read_json(kernel)) if line[0] == "note")


def _describe_manifest(
    document: Any, origin: str, read: Callable[[str], tuple[str, bytes | None]]
) -> Generator[tuple[str, str], None, set[str]]:
    """Describe a manifest, and return the names of the items that were described."""
    if (version := format_version(document, origin)) != FORMAT_VERSION:
        yield "note", f"its format version is {version}, and this release reads version {FORMAT_VERSION}"
        return set()
    manifest = Manifest.of(document, origin)
    target = manifest.target
    yield "version", str(version)
    yield (
        "target",
        f"{manifest.backend}, ABI {target.abi}, CPU {target.cpu}, vectors of {target.vector_width}",
    )
    binaries = {binary.name: binary for binary in manifest.binaries}
    for item in manifest.items():
        place, image = read(item.name)
        if image is None:
            yield "note", f"the binary {place} is missing"
            continue
        require_digest(item.sha256, place, image)
        if not (binary := binaries.get(item.name)):
            yield "runtime", f"{item.name}, {len(image):,} bytes"
            continue
        keys = [function.tiling_key for function in binary.functions]
        form = "static" if binary.static else f"tiling keys {keys}"
        yield "binary", f"{item.name}, {len(image):,} bytes, {form}"
        if binary.magic not in MAGICS:
            yield "note", f"the magic {binary.magic} is unknown"
    return {item.name for item in manifest.items()}


def _note_missing(path: Path, binaries: Sequence[str]) -> Lines:
    """Note missing binaries. Their paths start at the nearest `kernel` folder, or else at the file's own."""
    folders = path.absolute().parents
    root = next((folder for folder in folders if folder.name == layout.KERNELS.name), folders[0])
    if missing := [name for name in binaries if not os.path.isfile(layout.inside(root, name, path))]:
        yield "note", f"{len(missing)} of {len(binaries)} binaries are missing, such as {missing[0]}"


def _describe_version(path: Path) -> Lines:
    root = next(
        (folder.parent for folder in path.absolute().parents if folder.name == layout.CONTENT.name), None
    )
    if root and (manifest := root / layout.MANIFEST).is_file():
        yield "version", str(format_version(read_json(manifest), str(manifest)))
    else:
        yield "note", f"the format version is missing, since it is not in a package with an {layout.MANIFEST}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun if number == 1 else 'binaries' if noun == 'binary' else noun + 's'}"
