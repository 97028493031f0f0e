"""A backend's own kernels come before the library's, and may leave some calls to those."""

from dataclasses import replace

import numpy as np
import pytest

import opdock as od
import opdock.onnx
from opdock import ops, plugin
from support import assert_close, graphs, kernels


@pytest.fixture
def open_with(monkeypatch):
    """Give a function that opens the checked library, after another has added to its registry."""

    def open_device(register):
        add_library = opdock.operators.registry.Registry.add_library
        monkeypatch.setattr(
            opdock.operators.registry.Registry,
            "add_library",
            lambda registry: (add_library(registry), register(registry)),
        )
        return od.open("checked_library", fallback="error")

    return open_device


def tripling_relu(registry):
    def tile(call):
        return [od.Tiling(block_dim=1, args=(*call.inputs, *call.outputs, 3.0))]

    registry.add(
        plugin.Implementation(op_type="Relu", dtypes=["float32"], kernels={0: kernels.scale}, tiling=tile)
    )


def test_an_own_kernel_serves_its_dtypes_in_calls_and_inside_chains(open_with):
    model = graphs.model_from("(float[2] x) => (float[2] y) { a = Neg(x)  b = Relu(a)  y = Neg(b) }")
    with open_with(tripling_relu) as dev:
        assert ops.relu(dev.tensor([-1, 2], np.float32)).numpy().tolist() == [-3, 6]
        assert ops.relu(dev.tensor([-1, 2], np.float64)).numpy().tolist() == [0, 2]
        assert opdock.onnx.load(model, dev).run({"x": np.float32([1, -2])})["y"].tolist() == [3, -6]


def test_an_own_convolution_gets_a_models_plain_weights_and_images(open_with):
    layouts = []

    def register(registry):
        portable = registry.from_library("Conv2D", "float32")

        def tile(call):
            layouts.append((call.attrs["layout"], call.inputs[1].format))
            return portable.tiling(call)

        registry.add(replace(portable, tiling=tile))

    model = graphs.one_node("Conv", x := graphs.normal(1, 2, 4, 4), graphs.normal(3, 2, 2, 2))
    with open_with(register) as dev:
        assert_close(
            opdock.onnx.load(model, dev).run({"x": x})["y"], graphs.oracle(model)({"x": x})["y"], 1e-6
        )
    assert layouts == [("NCHW", plugin.ND)]


@pytest.mark.parametrize(
    ("op_type", "dtype", "message"),
    [
        ("relu", "float32", "no 'relu' for float32; give a built-in op type"),
        ("Exp", "int32", "no 'Exp' for int32"),
        ("Resize", "float32", "also give mode="),
    ],
)
def test_asking_for_what_the_library_lacks(open_with, op_type, dtype, message):
    dev = open_with(lambda registry: registry.from_library(op_type, dtype))
    with dev, pytest.raises(od.ArgumentError, match=message):
        ops.relu(dev.ones(1))


def test_one_mode_of_an_operator_is_overridden_alone(open_with):
    with open_with(
        lambda registry: registry.add(registry.from_library("Pad", "float32", mode="reflect"))
    ) as dev:
        x = np.float32([1, 2, 3])
        for mode in ("constant", "edge", "reflect", "wrap"):
            got = ops.pad(dev.tensor(x), before=[2], after=[1], mode=mode).numpy()
            np.testing.assert_array_equal(got, np.pad(x, (2, 1), mode))
