"""Time planning from a package as its config grows: python benchmarks/selection.py"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import opdock as od

SOURCE = Path(__file__).parents[1] / "examples/operator_package/my_operators.py"
CONFIG = "op_impl/ai_core/tbe/kernel/config/numba_fast/relu.json"
ENTRIES = 2, 2000
ROUNDS = 9
CALLS = 300
TARGET_RATIO = 1.2


def lengthened(package: Path, entries: int) -> None:
    """Put other dtypes' entries before the real ones."""
    config = json.loads((package / CONFIG).read_text())
    real = config["binList"]
    others = [
        real[0] | {"inputs": [real[0]["inputs"][0] | {"dtype": f"other{i}"}]}
        for i in range(entries - len(real))
    ]
    (package / CONFIG).write_text(json.dumps({"binList": others + real}))


def times(package: Path) -> tuple[float, float]:
    """Of the first plan, and of each later one at a new shape, which the plan cache cannot serve."""
    os.environ["OPDOCK_OPP_PATH"] = str(package)
    with od.open() as device:
        first, *others = (device.empty(size) for size in range(1, CALLS + 2))
        start = time.perf_counter()
        od.ops.relu.plan(first)
        middle = time.perf_counter()
        for tensor in others:
            od.ops.relu.plan(tensor)
        return middle - start, (time.perf_counter() - middle) / CALLS


def main() -> None:
    os.environ["OPDOCK_BACKEND"] = "numba_fast"
    with tempfile.TemporaryDirectory() as scratch:
        packages = [Path(scratch, str(entries)) for entries in ENTRIES]
        for package, entries in zip(packages, ENTRIES, strict=True):
            subprocess.run(
                [sys.executable, "-m", "opdock", "build", SOURCE, "-o", package],
                check=True,
                capture_output=True,
            )
            lengthened(package, entries)
        rounds = [[*map(times, packages)] for _ in range(ROUNDS)]
    for entries, measured in zip(ENTRIES, zip(*rounds, strict=True), strict=True):
        first, later = map(statistics.median, zip(*measured, strict=True))
        print(
            f"{entries:>5} entries: the first plan {first * 1e3:.0f} ms, each later one {later * 1e6:.0f} us"
        )
    ratio = statistics.median(long[1] / short[1] for short, long in rounds)
    print(f"ratio of the later ones: {ratio:.2f}")
    sys.exit(ratio > TARGET_RATIO)


if __name__ == "__main__":
    main()
