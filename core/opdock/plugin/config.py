"""The options of one launch."""

import enum
from dataclasses import dataclass
from numbers import Integral

from opdock.plugin.errors import ArgumentError, TimeoutError
from opdock.plugin.modes import OpExecMode

MAX_TIMEOUT = 32767


class ScheduleMode(enum.IntEnum):
    NORMAL = 0
    """Blocks start as cores come free."""
    BATCH = 1
    """Nothing starts until a core is free for each block, or all cores are."""


class Engine(enum.IntEnum):
    CUBE = 0
    VECTOR = 1


_CHOICES: dict[str, list[enum.IntEnum]] = {
    "schedule_mode": [*ScheduleMode],
    "engine": [*Engine],
    "exec_mode": [OpExecMode.DEFAULT, OpExecMode.HF32],
}


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    """A backend is given one with `local_memory_size` and `total_blocks` filled in."""

    schedule_mode: ScheduleMode = ScheduleMode.NORMAL
    local_memory_size: int = 0
    """The bytes of local memory that each block has. 0 gives all that the device has."""
    block_offset: int = 0
    """The `block.index` of the first block, for one grid that is split over several launches."""
    total_blocks: int = 0
    """The `block.count` of that grid. 0 gives `block_offset + block_dim`."""
    timeout: float = 1091
    """Seconds after which the launch fails, at the end of a block. 0 means never."""
    dump: bool = False
    """Whether `Device.dump` writes the launch's inputs and outputs."""
    engine: Engine = Engine.CUBE
    """A hint to the hardware."""
    prefetch: bool = True
    """A hint: whether the hardware may read the launch's description ahead of time."""
    exec_mode: OpExecMode = OpExecMode.DEFAULT
    """A hint to the hardware."""

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            members: dict[int | str, int] = {
                key: member for member in choices for key in (member.name.lower(), int(member))
            }
            value = getattr(self, name)
            self._require(name, isinstance(value, int | str) and value in members, f"one of {list(members)}")
            object.__setattr__(self, name, members[value])
        for name in ("local_memory_size", "block_offset", "total_blocks"):
            value = getattr(self, name)
            self._require(
                name,
                isinstance(value, Integral) and 0 <= int(value) < 2**32,
                "an integer from 0 to 2**32 - 1",
            )
            object.__setattr__(self, name, int(value))
        for name in ("dump", "prefetch"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        is_seconds = isinstance(self.timeout, int | float) and 0 <= self.timeout <= MAX_TIMEOUT
        self._require("timeout", is_seconds, f"seconds up to {MAX_TIMEOUT}, or 0 for no limit")

    def __hash__(self) -> int:
        return hash((self.block_offset, self.total_blocks, self.timeout))  # equal ones agree on these

    def overrun(self) -> TimeoutError:
        """The error for a launch that took longer than `timeout`."""
        return TimeoutError(
            f"it took longer than its timeout of {self.timeout} s; allow longer in its od.LaunchConfig"
        )

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ArgumentError(f"LaunchConfig's {name} is {getattr(self, name)!r}; give {wanted}")
