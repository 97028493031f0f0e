import numpy as np
import pytest

import opdock as od
from opdock.plugin import KernelCode, Parameter, ParameterKind
from support import kernels


@pytest.mark.parametrize("dtype", ["f2", "f8", "i1"])
def test_the_buffers_are_filled_before_every_launch_and_replay(dev, dtype):
    # A fill is split into blocks by its length alone, so one dtype is enough to reach several.
    size = 70_000 if dtype == "f2" else 70
    x, total, most = dev.tensor([1, 2, 3, 4]), dev.tensor([99, 99]), dev.tensor(np.ones(1 + size), dtype)
    stream = dev.stream()
    with stream.capture() as graph:
        dev.launch(kernels.add_up, x, total, most[1:], block_dim=3, stream=stream)
    for _ in range(3):
        graph.run(stream)
        assert total.numpy().tolist() == [4, 6]
    assert most.numpy().tolist() == [1] + [-7] * size


def test_every_road_to_a_launch_cleans(dev):
    x, total, most = dev.tensor([1, 2]), dev.tensor([99]), dev.empty(0)
    function = dev.load([kernels.add_up]).function(0)
    args = function.layout.pack(0, 2, 0, 1, 0, 0)
    for given in (args, dev.tensor(np.frombuffer(args, np.uint8))):
        function.launch(given, block_dim=2, tensors={0: x, 16: total, 32: most})
        assert total.numpy() == 3
    for half in (0, 1):  # one grid, so it is cleaned once
        dev.launch(kernels.add_up, x, total, most, config=od.LaunchConfig(block_offset=half, total_blocks=2))
    assert total.numpy() == 3


def test_the_host_fills_for_a_backend_that_cannot_run_the_cores_kernel():
    def add_one(y):
        y.view(np.float32)[:] += 1

    code = KernelCode(
        "script", "add_one", (Parameter("y", ParameterKind.OUT),), add_one, atomic_clean={"y": 1.5}
    )
    with od.open("scripted") as dev:
        y = dev.empty(3)
        for _ in range(2):
            dev.launch(code, y)
        assert y.numpy().tolist() == [2.5] * 3


def test_a_clean_that_would_lose_data_or_cannot_be_stored_is_refused(dev):
    x, other = dev.tensor([1, 2]), dev.tensor([5])
    with pytest.raises(od.ArgumentError, match="overlaps another of its arguments"):
        dev.launch(kernels.add_up, x, x[1:], other)
    with pytest.raises(od.ArgumentError, match="cleans most to -7, which uint8 cannot hold"):
        dev.launch(kernels.add_up, x, other, dev.empty(1, np.uint8))
    assert (x.numpy().tolist(), other.numpy()) == ([1, 2], 5)


@pytest.mark.parametrize("fills", [{"x": 0}, {"z": 0}, {"y": "0"}, {"y": np.nan}, ["y"]])
def test_only_an_out_is_cleaned_and_only_to_a_number(fills):
    def copy(block: od.Block, x: od.In, y: od.Out) -> None:
        y[0] = x[0]

    with pytest.raises(od.ArgumentError, match=r"atomic_clean of kernel copy .*\['y'\]"):
        od.kernel(atomic_clean=fills)(copy)
