"""These mirror `opdock.torch`. A folder named torch would stand in for that package where it is missing."""

import importlib.util

import pytest

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def for_inference():
    """Give each test a compiler that has seen no graph, and no gradients."""
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
