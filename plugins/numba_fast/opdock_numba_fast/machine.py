"""What this machine has."""

import os
import platform
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from opdock.plugin import ArgumentError, native_vector_width

IS_LINUX = platform.system() == "Linux"
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_X86_64_V3 = "avx,avx2,bmi,bmi2,cx16,f16c,fma,lzcnt,movbe,popcnt,sahf,sse3,sse4.1,sse4.2,ssse3,xsave"
_LEVELS = {"x86-64-v3": _X86_64_V3, "x86-64-v4": f"{_X86_64_V3},avx512bw,avx512cd,avx512dq,avx512f,avx512vl"}


class Processor(NamedTuple):
    """A processor to compile for."""

    triple: str
    name: str
    feature_text: str
    """Its features as LLVM writes them: each with + or -, and commas between."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def has(self, *features: str) -> bool:
        """Return whether it has all of these features."""
        return {f"+{name}" for name in features} <= {*self.feature_text.split(",")}


@cache
def processor() -> Processor:
    """Return the processor to compile for: this one, or the level that `OPDOCK_CPU` names."""
    level = os.environ.get("OPDOCK_CPU", "").strip().lower().replace("_", "-")
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if not level:
        return Processor(triple, llvm.get_host_cpu_name(), features.flatten())
    possible = [name for name, needed in _LEVELS.items() if all(map(features.get, needed.split(",")))]
    if level not in possible:
        raise ArgumentError(
            f"OPDOCK_CPU is {level!r}; unset it, or choose a level that this processor has: "
            f"{', '.join(possible) or 'none'}"
        )
    return Processor(triple, level, ",".join(f"+{name}" for name in _LEVELS[level].split(",")))


def tile_vectors(width: int) -> int:
    """How many vectors of this width each row of a product's tile has, so that it fits the registers."""
    native = native_vector_width()
    registers = 16 if IS_X86 and native < 16 else 32
    return 4 if registers * min(native, width) // width >= 32 else 2


def has_byte_dot() -> bool:
    """Return whether the processor adds four products of bytes to a lane in one instruction."""
    return any(
        processor().has(*features) for features in (("avx512vnni", "avx512vl"), ["avxvnni"], ["dotprod"])
    )


@cache
def cache_bytes() -> int:
    """Of the last level, or 0 if the system does not say."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(path.read_text().strip().removesuffix("K")) * 1024 for path in sizes), default=0)
