"""Read the limits that Linux control groups put on this process, as in a container or a systemd unit.

A limit binds a group and all the groups inside it, so the one that counts is the smallest on the path from
the process's own group up to the root. Version 2 has one hierarchy, and version 1 has one for each
controller. A machine may use both at once.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

CGROUPS = Path("/sys/fs/cgroup")


def cpu_quota(mount: Path) -> float:
    """Return how many cores' worth of time this process may use.

    Args:
        mount: The folder in which the control groups are mounted, which is usually /sys/fs/cgroup.

    Returns:
        The smallest quota of the groups that hold the process, or infinity if none has one.
    """
    quotas = [math.inf]
    for group in _enclosing_groups(mount, "cpu"):
        version_2 = _numbers(group / "cpu.max")
        version_1 = _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        match version_2 or version_1:
            case [quota, period] if period:
                quotas.append(quota / period)
    return min(quotas)


def memory_limit(mount: Path) -> float:
    """Return the smallest memory limit, in bytes, of the groups that hold this process, or infinity."""
    limits = [
        limit
        for group in _enclosing_groups(mount, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
        for limit in _numbers(group / name)
    ]
    return min(limits, default=math.inf)


def _enclosing_groups(mount: Path, controller: str) -> Iterator[Path]:
    """Yield the folder of each group in which `controller` may limit this process."""
    own_groups = {mount: "/", mount / controller: "/"}
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        # A line is "number:controllers:group", and names no controller in version 2.
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            own_groups[mount] = group
        elif controller in controllers.split(","):
            own_groups[mount / controller] = own_groups[mount / controllers] = group
    mounted_groups = _mounted_groups()
    for hierarchy, group in own_groups.items():
        # A container often mounts only its own group, and yet sees the path from the machine's root.
        path, top = PurePosixPath(group), mounted_groups.get(os.path.realpath(hierarchy), "/")
        below_top = path.relative_to(top) if path.is_relative_to(top) else PurePosixPath()
        if ".." not in below_top.parts:  # else the process is outside all the groups that it can see
            yield from (hierarchy / each for each in (below_top, *below_top.parents))


def _mounted_groups() -> dict[str, str]:
    """Return the path of the group that each mount point of a hierarchy shows."""
    mounts = [
        line.split() for line in _text(Path("/proc/self/mountinfo")).splitlines() if " - cgroup" in line
    ]
    return {fields[4]: fields[3] for fields in mounts}


def _numbers(*paths: Path) -> list[int]:
    """Return the numbers in these files, or none if they say "max" or "-1", which mean no limit."""
    words = [word for path in paths for word in _text(path).split()]
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def _text(path: Path) -> str:
    """Return a file's text. One that is missing or unreadable, as on other systems, counts as empty."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
