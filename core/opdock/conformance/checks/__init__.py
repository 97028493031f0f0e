"""The checks, by area. Each area leans only on those before it, so mend the first failure first."""

import importlib

from opdock.conformance.trials import CHECKS

AREAS = (
    "device",
    "memory",
    "binding",
    "transfers",
    "launch",
    "language",
    "resizing",
    "op_types",
    "operators",
    "wrapping",
    "waits",
    "order",
    "lifetimes",
    "failures",
    "sdma",
    "shmem",
)

for _module in (*AREAS, "scalars", "vectors", "queues"):  # the last three add to the ends of areas
    importlib.import_module(f"{__name__}.{_module}")

NAMES = sorted(CHECKS, key=lambda name: AREAS.index(name.partition("/")[0]))
