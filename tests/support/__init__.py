"""What the tests share."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from typer.testing import CliRunner

import opdock as od
from opdock.cli import app
from support import kernels

ROOT = Path(__file__).parents[2]


def install(folder, distribution, **backends):
    """Make `folder` hold an installed distribution with these backend entry points."""
    metadata = Path(folder) / f"{distribution}-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    lines = "".join(f"{name} = {target}\n" for name, target in backends.items())
    (metadata / "entry_points.txt").write_text(f"[opdock.backends]\n{lines}")


def python(*arguments, cwd=None, **variables):
    """Run Python in a new process, with these environment variables added."""
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=300)


def output_of(*arguments, **options):
    done = python(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def command(*arguments):
    """Run `opdock` in this process, and return what it prints. Its errors are raised."""
    done = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def edit_json(path, change):
    document = json.loads(path.read_bytes())
    change(document)
    path.write_text(json.dumps(document))


def next_line():
    """The `file:line` of the line after the caller's."""
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno + 1}"


def line_with(function, marker):
    """The `file:line` of the first line of a function's file, from its start on, that holds `marker`."""
    code = function.__code__
    lines = Path(code.co_filename).read_text().splitlines()
    number = next(n for n in range(code.co_firstlineno, len(lines) + 1) if marker in lines[n - 1])
    return f"{code.co_filename}:{number}"


def assert_close(got, wanted, tolerance):
    """Equal dtype and shape, and values within `tolerance` of the largest finite one."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    largest = np.abs(wanted[np.isfinite(wanted)].astype(np.float64)).max(initial=0)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest)


@contextlib.contextmanager
def blocked(dev, stream=None, block_dim=1, **config):
    """Inside, a kernel runs and cannot end. Gives its count of started blocks: a tensor and a live array."""
    flag, started = dev.tensor([0]), dev.tensor([0])
    gate, count = np.from_dlpack(flag), np.from_dlpack(started)
    try:
        dev.launch(
            kernels.held_blocks,
            flag,
            started,
            block_dim=block_dim,
            stream=stream,
            config=od.LaunchConfig(**config),
        )
        while not count[0]:
            time.sleep(0.001)
        yield started, count
    finally:
        gate[0] = 1
