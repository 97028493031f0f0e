"""How numba_fast compiles, links and runs kernels."""

import math
import threading

import numpy as np
import pytest

import opdock as od
import support
from opdock_numba_fast import machine
from support import kernels

BESIDE_A_LARGE_TENSOR = """
import mmap
import numpy as np, opdock as od

dev = od.open("numba_fast")
x = dev.tensor(np.float32([0, 1]))
od.ops.exp(x).numpy()
dev.clear_plan_cache()  # exp is now in the kernel cache, and unloaded
dev.synchronize()
large = dev.empty(2500 * 2**20, np.int8)  # never touched
start = np.from_dlpack(large).ctypes.data
# Leave one free page above the tensor. All else that is mapped lands below it.
pages = []
while not pages or np.frombuffer(pages[-1], np.uint8).ctypes.data > start:
    pages.append(mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE))
pages[0].close()
print(od.ops.exp(x).numpy().round(3))
"""

ON_THE_PLAINEST_X86 = """
import llvmlite.binding as llvm
import numpy as np

features = llvm.get_host_cpu_features()
features.update({name: name in ("64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2") for name in features})
llvm.get_host_cpu_features, llvm.get_host_cpu_name = lambda: features, lambda: "x86-64"
import opdock as od
from opdock import ops

dev = od.open("numba_fast", fallback="error")
np.seterr(all="ignore")
"""
EVERY_FLOAT16 = """
halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
singles = halves.astype(np.float32)
ties = (singles[:-1] + singles[1:]) / 2
singles = np.concatenate([singles, ties, np.float32([65520, 1e5, 1e-40])])
singles = np.concatenate([singles * np.float32(1 + step * 2**-23) for step in (-1, 0, 1)])
for x, dtype in [(halves, np.float32), (singles, np.float16)]:
    got, wanted = ops.cast(dev.tensor(x), dtype=dtype).numpy(), x.astype(dtype)
    np.testing.assert_array_equal(got, wanted, strict=True)
    assert (np.signbit(got) == np.signbit(wanted)).all()
"""
LIBRARY_CALLS = """
for dtype in ("float16", "bfloat16", "float64"):
    x = np.linspace(0.5, 3, 21).astype(od.plugin.dtype_of(dtype))
    calls = [(ops.round, x), (ops.gelu, x), (ops.pow, x, x)]
    if dtype == "float16":
        calls += [(op, x) for op in (ops.floor, ops.ceil, ops.sin, ops.softplus)] + [(ops.mod, x, x[:1])]
    for op, *arrays in calls:
        got, wanted = op(*map(dev.tensor, arrays)).numpy(), op.formula(*arrays)
        np.testing.assert_allclose(got.astype("f8"), wanted.astype("f8"), rtol=2**-7)
"""


def test_a_kernel_is_loaded_beside_a_tensor_of_more_than_2_gib():
    assert support.output_of("-c", BESIDE_A_LARGE_TENSOR) == "[1.    2.718]\n"


@pytest.mark.skipif(not machine.IS_X86, reason="it runs code for x86-64")
@pytest.mark.slow
@pytest.mark.parametrize("checks", [EVERY_FLOAT16, LIBRARY_CALLS], ids=["float16", "libm"])
def test_a_processor_with_only_sse2_has_all_that_its_code_calls(checks):
    assert support.output_of("-c", ON_THE_PLAINEST_X86 + checks + "print('agreed')") == "agreed\n"


def test_helpers_are_shared_only_between_kernels_that_give_them_the_same_values():
    def kernel_with(closed_over, default):
        def helper(x, last=default):
            return math.copysign(1.0, closed_over) + (x + last - x)

        @od.kernel
        def write(block: od.Block, y: od.Out, x: int) -> None:
            y[0] = helper(x)

        return write

    with od.open("numba_fast") as dev:
        y = dev.empty(1, "float64")
        for closed_over, default, wanted in [(0.0, 1, 2), (-0.0, 1, 0), (0.0, 1.0, 1)]:
            dev.launch(kernel_with(closed_over, default), y, 2**60)  # a float cannot hold 2**60 + 1
            assert y.numpy()[0] == wanted


def test_blocks_run_at_once_on_threads_that_end_with_their_device(monkeypatch):
    monkeypatch.setenv("OPDOCK_THREADS", "5")
    before = set(threading.enumerate())
    with od.open("numba_fast") as dev:
        arrived = dev.tensor([0])
        dev.launch(kernels.meet, arrived, block_dim=5)
        assert arrived.numpy() == [5]
        started = set(threading.enumerate()) - before
    assert len(started) == 5
    for thread in started:
        thread.join(30)
        assert not thread.is_alive()


def test_every_block_runs_exactly_once_while_streams_compete_for_the_pool(monkeypatch):
    monkeypatch.setenv("OPDOCK_THREADS", "3")
    with od.open("numba_fast") as dev:
        runs = []
        for blocks in (2, 3, 17, 64):
            stream, counts = dev.stream(), dev.tensor(np.zeros(blocks, np.int64))
            with stream.capture() as graph:
                for _ in range(500):
                    dev.launch(kernels.count_blocks, counts, block_dim=blocks, stream=stream)
            runs.append((graph, stream, counts))
        for graph, stream, _ in runs * 40:
            graph.run(stream)
        assert [set(counts.numpy()) for *_, counts in runs] == [{20_000}] * 4
