"""The vector functions keep to their stated errors, over the whole range of float32."""

import numpy as np
import pytest

import opdock as od
from opdock import lang

# Each has its oracle in float64, and its stated error in units of the last place.
FUNCTIONS = {
    "log": (np.log, 1),
    "tanh": (np.tanh, 2),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2),
    "floor": (np.floor, 0),
    "round": (np.rint, 0),
}


def worst_error(dev, name, x):
    function = getattr(lang, name)

    @od.kernel
    def apply(block: od.Block, x: od.In, y: od.Out) -> None:
        for i in block.range(x.size, block.width):
            y.store(i, function(x.load(i, x.size - i)), x.size - i)

    dev.launch(apply, dev.tensor(x), y := dev.empty(x.shape), block_dim=2)
    with np.errstate(all="ignore"):
        got, exact = y.numpy(), FUNCTIONS[name][0](x.astype(np.float64))
        rounded = exact.astype(np.float32)
        is_finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~is_finite], rounded[~is_finite])
        np.testing.assert_array_equal(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]))
        return (np.abs(got - exact) / np.spacing(np.abs(rounded)))[is_finite].max(initial=0)


@pytest.mark.parametrize("step", [4099, pytest.param(251, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_to_its_stated_error(name, step):
    spread = np.arange(0, 2**32, step).astype(np.uint32).view(np.float32)
    quarter_turns = (np.arange(70_000) * (np.pi / 2)).astype(np.float32)
    edges = np.float32([0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -0.25, np.inf, -np.inf, np.nan, 1e-45, 3.4e38])
    with od.open("numba_fast") as dev:
        assert worst_error(dev, name, np.concatenate([edges, spread, quarter_turns])) <= FUNCTIONS[name][1]
