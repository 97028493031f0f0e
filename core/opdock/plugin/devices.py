"""How a backend describes itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from opdock.plugin.language_parts import LanguagePart

API_VERSION = 1
MAX_DEVICES = 64


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """One device and its limits."""

    name: str
    memory_bytes: int
    cores: int = 1
    """How many blocks run at once."""
    vector_width: int = 8
    """Float32 lanes in a vector of the kernel language."""
    local_memory_bytes: int = 2**20
    """What one block may take with `block.local`."""
    cache_bytes: int = 2**25
    """The last-level cache. Tilings let much larger outputs bypass it."""
    max_block_dim: int = 65535
    vector_alignment: int = 1
    """A vector is loaded and stored only at multiples of this many bytes."""


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    """The answer to `opdock_describe`."""

    api_version: int
    """The contract that the backend was written for. Write the number, not `API_VERSION`."""
    devices: Sequence[DeviceInfo]
    kernel_forms: Sequence[str] = ()
    """The values of `KernelCode.form` that `opdock_load_kernel` takes."""
    language_parts: Sequence[LanguagePart] = ()
    """The optional parts of the kernel language that it runs. A kernel that needs another is refused."""
    summary: str = ""
