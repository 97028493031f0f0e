import re

import numpy as np
import onnxruntime
import pytest

import opdock as od
import opdock.onnx
import support
from opdock import conformance, plugin

# These need a driver, such as Debian's pocl-opencl-icd, and fail without one.
needs_driver = pytest.mark.extras

test_conformance = needs_driver(conformance.suite("opencl"))


def test_it_imports_only_the_contract():
    sources = "".join(path.read_text() for path in support.ROOT.glob("examples/opencl_backend/*/*.py"))
    assert set(re.findall(r"^(?:from|import) opdock\b.*", sources, re.MULTILINE)) == {
        "from opdock import plugin"
    }


@needs_driver
def test_minilm_agrees_with_the_reference(minilm_path):
    ids = np.random.default_rng(0).integers(1000, 20_000, (2, 16))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    (wanted,) = onnxruntime.InferenceSession(minilm_path).run(None, inputs)
    with od.open("opencl", fallback="allow") as dev:
        (got,) = opdock.onnx.load(minilm_path, device=dev).run(inputs).values()
        assert not {"MatMul", "Softmax", "Add"} & set(dev.fallbacks)
    support.assert_close(got, wanted, 1e-4)


def kernel(body):
    return plugin.KernelCode("opencl_c", "mine", (plugin.Parameter("y", plugin.ParameterKind.INOUT),), body)


@needs_driver
def test_a_kernel_of_the_users_sees_its_place_in_the_grid():
    with od.open("opencl") as dev:
        y, config = dev.tensor([0] * 6), od.LaunchConfig(block_offset=1, total_blocks=5)
        dev.launch(kernel("if (ITEM == 0) y[BLOCK] = blocks;"), y[1:], block_dim=2, config=config)
        assert y.numpy().tolist() == [0, 0, 5, 5, 0, 0]


@needs_driver
def test_failures_leave_the_device_usable():
    slow = kernel("if (ITEM == 0) for (int i = 0; i < 9000000; i++) y[0] = sqrt(y[0] + i);")
    with od.open("opencl") as dev:
        with pytest.raises(od.CompileError, match="nonesuch"):
            dev.launch(kernel("nonesuch;"), dev.tensor([0]))
        dev.launch(slow, dev.tensor([0], np.float32), config=od.LaunchConfig(timeout=1e-6))
        with pytest.raises(od.TimeoutError):
            dev.synchronize()
        assert od.ops.relu(dev.tensor([-1, 2], np.float32)).numpy().tolist() == [0, 2]
