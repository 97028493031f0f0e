"""opdock's operators as torch's."""

import math
from typing import Literal

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import opdock as od
from opdock.torch import custom_op

pytestmark = pytest.mark.extras


def like_first(x, *others, **attrs):
    return od.TensorSpec(x.shape, x.dtype)


@od.operator("ShiftForTorch", shape=like_first)
def shift(x, by=None, *, scale: float = 2.0, limit: float = math.inf, mode: Literal["up", "down"] = "up"):
    return np.minimum((x * scale + (0 if by is None else by)) * (1 if mode == "up" else -1), limit)


@od.kernel
def doubling(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(y.size):
        y[i] = 2 * x[i]


@od.operator("DoubleForTorch", shape=like_first)
def double(x):
    return 2 * x


@double.implement({0: doubling})
def tile_double(call):
    return [od.Tiling(block_dim=1, args=(call.inputs[0], call.outputs[0]))]


def halves(x, *, at: tuple[int, ...]):
    rows = len(range(x.shape[0]))  # this needs a plain integer
    return [od.TensorSpec((count, *x.shape[1:]), x.dtype) for count in (sum(at), rows - sum(at))]


@od.operator("CutForTorch", shape=halves)
def cut(x, *, at: tuple[int, ...]):
    return x[: sum(at)], x[sum(at) :]


@od.operator("WriteForTorch", shape=lambda cache, row: [], updates=["cache"])
def write(cache, row):
    cache[0] = row


@pytest.fixture(params=["cpu_ref", "numba_fast"], autouse=True)
def backend(request, monkeypatch):
    monkeypatch.setenv("OPDOCK_BACKEND", request.param)


@pytest.mark.filterwarnings("ignore::opdock.FallbackWarning")
@pytest.mark.parametrize(
    ("operator", "args", "kwargs", "oracle"),
    [
        (double, lambda x: (x.T,), {}, lambda x: 2 * x),
        (shift, lambda x: (x,), {}, lambda x: 2 * x),
        (
            shift,
            lambda x: (x, x),
            {"scale": 3.0, "limit": 0.5, "mode": "down"},
            lambda x, _: (-4 * x).clamp(max=0.5),
        ),
        (cut, lambda x: (x,), {"at": (1, 2)}, lambda x: (x[:3], x[3:])),
        (od.ops.concat, lambda x: ([x, x + 1],), {"axis": 1}, lambda xs: torch.cat(xs, 1)),
        (od.ops.softmax, lambda x: (x.bfloat16(),), {}, lambda x: x.softmax(-1)),
        (od.ops.nonzero, lambda x: (x > 0,), {}, lambda x: x.nonzero().T),
    ],
)
def test_it_runs_eagerly_and_compiled_and_passes_opcheck(operator, args, kwargs, oracle):
    op, given = custom_op(operator), args(torch.randn(5, 4))
    assert_close(op(*given, **kwargs), oracle(*given))
    for backend in ("opdock", "aot_eager"):
        run = torch.compile(lambda *args: op(*args, **kwargs), backend=backend, fullgraph=True, dynamic=True)
        assert_close(run(*given), oracle(*given))
    assert {*torch.library.opcheck(op, given, kwargs).values()} == {"SUCCESS"}


def test_it_is_a_node_of_the_compiled_graph_with_its_own_kernel(real):
    op, x = custom_op(double), torch.randn(6)
    run = torch.compile(lambda x: op(x.exp()).sum(), backend="opdock", options={"device": real})
    with real.profile() as profile:
        assert_close(run(x), (2 * x.exp()).sum())
    assert "DoubleForTorch" in {record.name for record in profile.records}


@pytest.mark.filterwarnings("ignore::opdock.FallbackWarning")
def test_updated_inputs_change():
    op = custom_op(write)
    for run in (op, torch.compile(lambda *args: op(*args), backend="opdock", fullgraph=True)):
        cache = torch.zeros(3, 2).T
        assert run(cache, torch.ones(3)) is None
        assert cache.tolist() == [[1, 1, 1], [0, 0, 0]]
    torch.library.opcheck(op, (torch.zeros(2, 3), torch.ones(3)))


def test_a_shape_that_only_a_run_tells_breaks_the_graph():
    op, x = custom_op(od.ops.unique), torch.tensor([3, 1, 3])
    assert torch.compile(lambda x: op(x + 1)[0] * 2, backend="opdock")(x).tolist() == [4, 8]


def test_a_backward_pass_is_refused():
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no autograd formula"):
        custom_op(double)(torch.ones(2, requires_grad=True)).sum().backward()


def test_wrong_arguments_are_named():
    @od.operator("TableForTorch", shape=like_first)
    def with_table(x, *, table: dict[str, int]):
        return x

    assert custom_op(double) is custom_op(double)
    with pytest.raises(od.ArgumentError, match=r"table.* has no type that torch can pass"):
        custom_op(with_table)
    with pytest.raises(od.ArgumentError, match=r"give what od\.operator has made"):
        custom_op(np.add)
    with pytest.raises(od.UnsupportedError, match="complex64"):
        custom_op(double)(torch.ones(2, dtype=torch.complex64))
