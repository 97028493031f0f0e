"""Run faulty programs and their mended twins on cpu_ref: python examples/gallery [NAME]...

Each file here has a `faulty` and a `mended` function, and perhaps an `ENVIRONMENT` that they need.
"""

import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import opdock as od


def outcome(program: Callable[[od.Device], od.Tensor]) -> str:
    try:
        with od.open("cpu_ref") as dev:
            result = program(dev)
            dev.synchronize()
            return f"gives {result.numpy().tolist()}"
    except (od.CheckError, od.CompileError) as finding:
        return f"raises {type(finding).__name__}: {finding}"


for path in sorted(Path(__file__).parent.glob("[a-z]*.py")):
    if path.stem in (sys.argv[1:] or [path.stem]):
        names = runpy.run_path(str(path))
        print(f"== {path.stem}: {names['__doc__']}")
        with patch.dict(os.environ, names.get("ENVIRONMENT", {})):
            print("faulty", outcome(names["faulty"]))
            print("mended", outcome(names["mended"]), end="\n\n")
