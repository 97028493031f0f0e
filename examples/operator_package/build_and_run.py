"""Build `my_operators.py` into a package, and run `application.py` from it with an empty kernel cache."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def python(*arguments: str | Path, **variables: str) -> None:
    environment = os.environ | {"OPDOCK_BACKEND": "numba_fast"} | variables
    subprocess.run([sys.executable, *arguments], env=environment, check=True)


with tempfile.TemporaryDirectory() as scratch:
    package = f"{scratch}/package"
    python("-m", "opdock", "build", HERE / "my_operators.py", "--output", package)
    python("-m", "opdock", "explain", "Relu", "--input", "float32[3]", OPDOCK_OPP_PATH=package)
    python(HERE / "application.py", OPDOCK_OPP_PATH=package, OPDOCK_CACHE_DIR=f"{scratch}/empty")
