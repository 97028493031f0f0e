"""Say where the files of a package lie."""

import os
from pathlib import Path, PurePosixPath

from opdock.kernels.binaries.files import BIN_SUFFIX
from opdock.plugin import PackageError, Status

MANIFEST = "opdock.json"
INDEX = "binary_info_config.json"
OPS_INFO = "ops-info.json"

CONTENT = PurePosixPath("op_impl")
_TBE = CONTENT / "ai_core/tbe"
KERNELS = _TBE / "kernel"
"""The folder at which the paths in configs start."""
HOST_CODE = _TBE / "op_tiling/operators.py"


def ops_info(backend: str) -> PurePosixPath:
    return _TBE / "config" / backend


def configs(backend: str) -> PurePosixPath:
    return KERNELS / "config" / backend


def shared_binary(backend: str, name: str) -> PurePosixPath:
    """Return the path of a binary that no one operator owns. No operator's folder starts with `_`."""
    return KERNELS / backend / "_shared" / f"{name}{BIN_SUFFIX}"


def inside(root: Path, relative: str | PurePosixPath, origin: object) -> Path:
    """Return `root / relative`, unless that, or a link on its way, leaves `root`. Errors name `origin`."""
    require_relative(str(relative), origin)
    path = root / relative
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
        raise _leaves(str(relative), origin)
    return path


def require_relative(path: str, origin: object) -> None:
    if path.startswith("/") or ".." in path.split("/"):
        raise _leaves(path, origin)
    if not path.isprintable() or not PurePosixPath(path).name:
        raise PackageError(
            f"{origin} names the path {path!r}, which no file can have; mend it", code=Status.INVALID_FILE
        )


def _leaves(path: str, origin: object) -> PackageError:
    return PackageError(
        f"{origin} names the path {path!r}, which leaves the package; "
        "keep every file inside it, with no `..` and no link to elsewhere",
        code=Status.INVALID_FILE,
    )
