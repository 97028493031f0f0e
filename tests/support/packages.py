"""Sources of operator packages, and functions that build and call them."""

import json

import pytest

import opdock as od
from support import command

KERNELS = "op_impl/ai_core/tbe/kernel"
CONFIG = f"{KERNELS}/config/numba_fast/sqrt.json"
HOST_CODE = "op_impl/ai_core/tbe/op_tiling/operators.py"

# Its kernels give values that no formula does, so a result shows who served the call.
SOURCE = """
import os
from pathlib import Path
import numpy as np
import opdock as od

if os.environ.get("WITNESS"):
    Path(os.environ["WITNESS"]).touch()

def marking(value):
    @od.kernel
    def mark(block: od.Block, y: od.Out) -> None:
        for i in block.range(y.size):
            y[i] = value
    return mark

def tile(call):
    return [od.Tiling(key=2**64 - 1 if call.outputs[0].size == 1 else 0, block_dim=1, args=call.outputs)]

KERNELS, EXAMPLES = {0: marking(MARK), 2**64 - 1: marking(MARK + 1)}, [od.Example((1,)), od.Example((2,))]
od.ops.sqrt.implement(KERNELS, dtypes=["f4", "f2"], examples=EXAMPLES)(tile)
od.ops.sqrt.implement({0: marking(MARK + 2)}, dtypes=["f4"], impl_mode="high_performance")(tile)
od.ops.matmul.implement({0: marking(MARK)}, dtypes=["f4"])(tile)
od.ops.concat.implement({0: marking(MARK)}, dtypes=["f4"])(tile)
od.ops.gather.implement({0: marking(MARK)}, examples=[od.Example((4,), np.array([0, 1]))])(tile)

@od.operator("../High Performance", shape=lambda x: od.TensorSpec((2,), x.dtype))
def count(x):
    return np.full(2, 5 + len(x))

@od.kernel(atomic_clean={"y": 5})
def add_one(block: od.Block, y: od.Out) -> None:
    y.atomic_add(0, 1)
    y.atomic_add(1, 1)

@count.implement({0: add_one}, dtypes=["i8"])
def tile_count(call):
    return [od.Tiling(block_dim=call.inputs[0].shape[0], args=call.outputs)]
"""

STEP = """
import enum
import opdock as od

class Way(enum.Enum):
    UP = 1
    DOWN = -1

@od.operator("Step", shape=lambda x, way: x)
def step(x, *, way: Way = Way.UP):
    return x + way.value

od.operator("OnlyFormula", shape=lambda x: x)(lambda x: -x)

def adding(scale, atomically):
    def write(block: od.Block, x: od.In, y: od.Out, addend: int) -> None:
        y[0] = x[0] + addend * scale
    def accumulate(block: od.Block, x: od.In, y: od.Out, addend: int) -> None:
        y.atomic_add(0, x[0] + addend * scale)
    return od.kernel(atomic_clean={"y": 0})(accumulate) if atomically else od.kernel(write)

def tile(call):
    addend = 1 if call.attrs["way"] is Way.UP else -1
    return [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs, addend))]

step.implement({0: adding(1, False)}, dtypes=["DTYPE"])(tile)
step.implement({0: adding(100, True)}, dtypes=["DTYPE"], impl_mode="high_performance")(tile)
"""


def build(folder, source):
    (folder / "source.py").write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPDOCK_BACKEND", "numba_fast")
        command("build", folder / "source.py", "-o", folder / "package")
    return folder / "package"


def sqrt(dtype="f4", size=2, **options):
    return od.ops.sqrt(od.open(fallback="error").tensor([4] * size, dtype), **options).numpy()[0]


def kernel_json(package):
    """Return the path of the kernel JSON of the binary that serves `sqrt()`."""
    entries = json.loads((package / CONFIG).read_text())["binList"]
    return package / KERNELS / entries[1]["binInfo"]["jsonFilePath"]
