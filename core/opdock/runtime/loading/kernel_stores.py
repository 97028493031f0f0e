"""Kernel stores for a device. This imports pydantic, so it is imported only once one is used."""

from collections.abc import Iterable
from pathlib import Path

from opdock.kernels.binaries.manifest import Manifest, TargetRecord, read_store, write_store
from opdock.kernels.binaries.prebuilt import PrebuiltBinaries
from opdock.kernels.binaries.values import KernelBinary, require_target
from opdock.plugin import PackageError, Status, UnsupportedError
from opdock.runtime.loading.binary_store import BinaryStore


def target_of(store: BinaryStore) -> TargetRecord:
    if not (toolchain := store.toolchain):
        raise UnsupportedError(
            f"backend {store.connection.backend.name!r} has no kernel binaries; "
            "choose one that has, as with OPDOCK_BACKEND=numba_fast"
        )
    return TargetRecord.describing(toolchain.target, store.connection.info.vector_width)


def open_store(store: BinaryStore, path: Path) -> PrebuiltBinaries:
    """Check a whole kernel store, and offer the device its runtime. No code is loaded yet."""
    manifest, prebuilt = read_store(path)
    if manifest.backend != store.connection.backend.name:
        raise PackageError(
            f"{path} was built for backend {manifest.backend!r}, "
            f"but the device is of {store.connection.backend.name!r}; "
            "choose that backend, or do without the kernel store",
            code=Status.NO_BINARIES,
        )
    built, here = manifest.target, target_of(store)
    require_target(built.value(), here.value(), str(path))
    if built.vector_width != here.vector_width:
        raise PackageError(
            f"{path} was built for vectors of {built.vector_width}, but the device has {here.vector_width}; "
            f"give both processes the same settings, or build it again",
            code=Status.NO_BINARIES,
        )
    store.offer_runtimes(prebuilt)
    return prebuilt


def save_store(store: BinaryStore, path: Path, binaries: Iterable[KernelBinary]) -> None:
    target = target_of(store)
    write_store(path, *Manifest.listing(store.connection.backend.name, target, store.runtime(), binaries))
