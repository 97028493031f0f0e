"""A shape rule may refer to objects that are not plain Python, and its result is still cached."""

import weakref

import numpy as np
import pytest

import opdock as od


class Owner:
    pass


VALUES = {
    "a Cython function": lambda: np.random.default_rng,
    "a Cython method": lambda: np.random.default_rng().random,
    "a dead weak proxy": lambda: weakref.proxy(Owner()),
}


@pytest.mark.parametrize("name", VALUES)
def test_the_shape_rule_runs_no_more_for_repeated_calls(name):
    value, calls = VALUES[name](), []

    def shape_rule(x):
        calls.append(id(value))
        return x

    @od.operator("TwiceWithUnusualGlobals", shape=shape_rule)
    def twice(x):
        return 2 * x

    with od.open("cpu_ref", fallback="allow") as dev:
        x = dev.tensor([1])
        for _ in range(3):
            assert twice(x).numpy() == 2
    assert len(calls) == 1
