"""Where an operator runs, and what its caller prefers."""

import enum

from opdock.plugin.errors import ArgumentError
from opdock.plugin.status import Status


class CoreType(enum.IntEnum):
    AI_CORE = 0
    """Device kernels."""
    AI_CPU = 1
    """A host kernel or a formula, on a thread of the core's."""
    DVPP = 2
    """Device kernels for a media unit."""
    NO_CALC = 3
    """A plain copy, or no work at all."""


class OpIOType(enum.IntEnum):
    INPUT = 0
    OUTPUT = 1
    WORKSPACE = 2


class OpExecMode(enum.IntEnum):
    """A hint to the hardware. It has no part in selection."""

    DEFAULT = 0
    HF32 = 1
    """Products may round their float32 factors to fewer bits."""
    RESERVED = 0xFFFFFFFF


class OpImplMode(enum.IntFlag):
    """What a caller prefers, where an operator has several implementations. Join them with `|`."""

    DEFAULT = 0x1
    HIGH_PERFORMANCE = 0x2
    HIGH_PRECISION = 0x4
    SUPER_PERFORMANCE = 0x8
    SUPPORT_OUT_OF_BOUND_INDEX = 0x10
    ENABLE_FLOAT32_EXECUTION = 0x20
    ENABLE_HI_FLOAT32_EXECUTION = 0x40
    KEEP_FP16 = 0x80
    RESERVED = 0xFFFFFFFF

    @classmethod
    def parse(cls, text: str) -> "OpImplMode":
        """The mode with exactly this text, or else RESERVED. `float_32` reads as `float32`."""
        return _MODES.get(str(text).replace("float_32", "float32"), cls.RESERVED)

    @property
    def text(self) -> str:
        """The name in lower case, or "unknown" for anything but one mode."""
        return next((text for text, mode in _MODES.items() if mode == self), "unknown")

    @property
    def index(self) -> int:
        """The position of the mode's bit."""
        if self not in _MODES.values():
            raise ArgumentError(
                f"the impl mode {int(self):#x} has no index; give one of: {', '.join(_MODES)}",
                code=Status.INVALID_IMPL_MODE,
            )
        return self.bit_length() - 1

    @property
    def index_char(self) -> str:
        """The index as it stands in a simplified key."""
        return str(self.index)


_MODES = {name.lower(): mode for name, mode in OpImplMode.__members__.items() if name != "RESERVED"}


def checked_mode(mode: OpImplMode | str) -> OpImplMode:
    """One or more modes, given as themselves or as names with commas between."""
    found = mode
    if isinstance(mode, str):
        names = mode.lower().replace("-", "_").replace("|", ",").split(",")
        found = OpImplMode(sum({OpImplMode.parse(name.strip()) for name in names}))
    if not isinstance(found, OpImplMode) or not 0 < found <= sum(_MODES.values()):
        raise ArgumentError(
            f"impl_mode is {mode!r}; choose one or more of: {', '.join(_MODES)}",
            code=Status.INVALID_IMPL_MODE,
        )
    return found


def each_mode(modes: OpImplMode) -> list[OpImplMode]:
    """The single modes among these, lowest first."""
    return [mode for mode in _MODES.values() if mode & modes]


def mode_names(modes: OpImplMode) -> str:
    return ",".join(mode.text for mode in each_mode(modes))


def checked_deterministic(flag: object) -> bool:
    if not isinstance(flag, bool):
        raise ArgumentError(f"deterministic is {flag!r}; give True or False")
    return flag
