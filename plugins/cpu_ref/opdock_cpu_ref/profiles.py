"""Describe the simulated device, as the environment sets it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opdock import plugin

PROFILES: dict[str, dict[str, Any]] = {
    # Blocks mostly run one by one, but a tiling that splits by cores should still be put to the test.
    "default": {"name": "interpreter", "cores": 4},
    "ascend_vector": {
        "name": "interpreter like an Ascend vector core",
        "cores": 48,
        "vector_width": 64,
        "local_memory_bytes": 192 * 1024,
        "vector_alignment": 32,
    },
    "gpu": {
        "name": "interpreter like a GPU",
        "cores": 128,
        "vector_width": 128,
        "local_memory_bytes": 32 * 1024,
    },
}
_SETTINGS: dict[str, tuple[str, Sequence[int]]] = {
    "cores": ("from 1 to 256", range(1, 257)),
    "vector_width": ("a power of two from 4 to 256", [2**n for n in range(2, 9)]),
    "local_memory_bytes": ("from 64 to 2**30", range(64, 2**30 + 1)),
    "vector_alignment": ("a power of two up to 64", [2**n for n in range(7)]),
    "max_block_dim": ("from 1 to 2**31", range(1, 2**31 + 1)),
}


def device_info() -> plugin.DeviceInfo:
    """A profile's name, settings written NAME=VALUE, or both, with commas between."""
    info = plugin.DeviceInfo(
        memory_bytes=plugin.HostMemory.memory_bytes(),
        # A forgotten tail mask overruns only at some widths, so check at the width that compiled code has.
        vector_width=plugin.native_vector_width(),
        **PROFILES["default"],
    )
    for item in sorted(_items("OPDOCK_DEVICE_PROFILE"), key=lambda item: item not in PROFILES):
        name, _, value = (part.strip() for part in item.partition("="))
        if item in PROFILES:
            info = replace(info, **PROFILES[item])
        elif name not in _SETTINGS:
            raise plugin.ArgumentError(
                f"OPDOCK_DEVICE_PROFILE has {item!r}; "
                f"give one of {', '.join(PROFILES)}, or NAME=VALUE for any of {', '.join(_SETTINGS)}"
            )
        elif not value.isdecimal() or len(value) > 10 or int(value) not in _SETTINGS[name][1]:
            raise plugin.ArgumentError(
                f"OPDOCK_DEVICE_PROFILE has {item!r}; make {name} a number, {_SETTINGS[name][0]}"
            )
        else:
            info = replace(info, **dict[str, Any]({name: int(value)}))
    return replace(info, vector_width=plugin.requested_vector_width() or info.vector_width)


def _items(variable: str) -> list[str]:
    items = os.environ.get(variable, "").lower().replace("-", "_").split(",")
    return [item.strip() for item in items if item.strip()]
