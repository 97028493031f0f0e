"""Kernel stores for a device. This imports pydantic, so it is imported only once one is used."""

from collections.abc import Iterable
from pathlib import Path

from opdock.kernels.binaries.manifest import Manifest, TargetRecord, read_store, write_store
from opdock.kernels.binaries.prebuilt import PrebuiltBinaries
from opdock.kernels.binaries.values import KernelBinary, require_target
from opdock.plugin import PackageError, Status, UnsupportedError
from opdock.runtime.context import Context


def target_of(context: Context) -> TargetRecord:
    if not (toolchain := context.binaries.toolchain):
        raise UnsupportedError(
            f"backend {context.backend.name!r} has no kernel binaries; "
            "choose one that has, as with OPDOCK_BACKEND=numba_fast"
        )
    return TargetRecord.describing(toolchain.target, context.info.vector_width)


def open_store(context: Context, path: Path) -> PrebuiltBinaries:
    """Check all of it, and offer the device its runtime. No code is loaded yet."""
    manifest, prebuilt = read_store(path)
    if manifest.backend != context.backend.name:
        raise PackageError(
            f"{path} was built for backend {manifest.backend!r}, "
            f"but the device is of {context.backend.name!r}; "
            "choose that backend, or do without the kernel store",
            code=Status.NO_BINARIES,
        )
    built, here = manifest.target, target_of(context)
    require_target(built.value(), here.value(), str(path))
    if built.vector_width != here.vector_width:
        raise PackageError(
            f"{path} was built for vectors of {built.vector_width}, but the device has {here.vector_width}; "
            f"give both processes the same settings, or build it again",
            code=Status.NO_BINARIES,
        )
    context.binaries.offer_runtimes(prebuilt)
    return prebuilt


def save_store(context: Context, path: Path, binaries: Iterable[KernelBinary]) -> None:
    target = target_of(context)
    write_store(path, *Manifest.listing(context.backend.name, target, context.binaries.runtime(), binaries))
