"""Einsum runs on the device, as few products, at any sizes. `nodes/test_products.py` draws it too."""

import numpy as np
import pytest

import opdock as od
import opdock.onnx
from support import assert_close, graphs
from support.graphs import normal
from support.node_draws import BACKENDS, run_node


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("iii->i", [(3, 3, 3)]),
        ("ijij", [(2, 3, 2, 3)]),
        ("i...i->...", [(3, 2, 4, 3)]),
        ("...ij,...jk", [(5, 1, 2, 3), (4, 3, 2)]),
        ("a...b,b...->...a", [(2, 5, 4, 3), (3, 4)]),
        ("ij,ij->ji", [(1, 3), (2, 1)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("bhqd,bkhd->bqhk", [(2, 3, 4, 5), (2, 6, 3, 5)]),
        ("ab,cd,bc,de,ef,fa", [(2, 3), (4, 2), (3, 4), (2, 3), (3, 2), (2, 2)]),
        ("i,i,i,j->j", [(3,), (3,), (3,), (2,)]),
        ("Ba,ac", [(2, 3), (3, 4)]),
        (",i->i", [(), (3,)]),
        ("ij,jk", [(2, 0), (0, 3)]),
        (",".join("i" * 20), [(3,)] * 20),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("backend", BACKENDS)
def test_it_agrees_with_numpy(backend, dtype, equation, shapes):
    random = np.random.default_rng(0)
    operands = [np.array(random.choice([-2, -1, 1, 2], shape), dtype) for shape in shapes]
    for constants in ((), [0]):
        (y,) = run_node(backend, "Einsum", 12, *operands, constants=constants, equation=equation)
        np.testing.assert_array_equal(y, np.einsum(equation, *operands), strict=True)


def test_an_ellipsis_that_the_output_lacks_is_summed_over():
    x = normal(2, 3, 4)
    assert_close(run_node("cpu_ref", "Einsum", 12, x, equation="...i->i")[0], x.sum((0, 1)), 1e-6)


def test_a_chain_of_products_makes_no_large_tensor_on_the_way(real):
    text = """(float[n,2] a, float[2,n] b, float[n,2] c) => (float[] y) {
        y = Einsum<equation="ij,jk,kl">(a, b, c)
    }"""
    a, b, c = normal(2**14, 2), normal(2, 2**14), normal(2**14, 2) + 1
    real.set_memory_limit(2**24)  # a @ b would take 2**30 bytes
    y = opdock.onnx.load(graphs.model_from(text), real).run({"a": a, "b": b, "c": c})["y"]
    assert_close(y, a @ (b @ c), 1e-4)


def test_the_order_of_a_chain_does_not_depend_on_the_sizes_of_an_earlier_run(real):
    text = """(float[i,j] a, float[j,k] b, float[k,l] c) => (float[] y) {
        y = Einsum<equation="ij,jk,kl">(a, b, c)
    }"""
    model = opdock.onnx.load(graphs.model_from(text), real)
    model.run({"a": normal(2, 50), "b": normal(50, 3), "c": normal(3, 60)})
    a, b, c = normal(2**14, 3), normal(3, 2**14), normal(2**14, 4) + 1
    real.set_memory_limit(2**24)
    assert_close(model.run({"a": a, "b": b, "c": c})["y"], a @ (b @ c), 1e-4)


def test_one_graph_serves_a_chain_at_all_moderate_sizes():
    traced = []

    @od.operator("NoteAChainsTraceInATest", shape=lambda x: traced.append(x) or x)
    def noted(x):
        return x

    text = """(float[i,j] a, float[j,k] b, float[k,l] c, float[l,m] d, float[1] e) => (float[] y, float[] z) {
        y = Einsum<equation="ij,jk,kl,lm">(a, b, c, d)  z = Relu(e)
    }"""
    with od.open("cpu_ref", fallback="allow") as device:
        model, counts = opdock.onnx.load(graphs.model_from(text), device, operators={"Relu": noted}), set()
        for sizes in np.random.default_rng(0).permuted(np.tile([2, 5, 9, 30, 64], (20, 1)), axis=1):
            model.run({name: normal(*sizes[n : n + 2]) for n, name in enumerate("abcd")} | {"e": normal(1)})
            counts.add(len(traced))
    assert len(counts) == 1


def test_one_graph_serves_every_size():
    traced = []

    @od.operator("NoteATraceInATest", shape=lambda x: traced.append(x) or x)
    def noted(x):
        return x

    text = """(float[b,n,n] x, float[b,n,m] w, float[1] mark) => (float[] y, float[] z) {
        y = Einsum<equation="bii,bij->jb">(x, w)  z = Relu(mark)
    }"""
    with od.open("cpu_ref", fallback="allow") as device:
        model, counts = opdock.onnx.load(graphs.model_from(text), device, operators={"Relu": noted}), []
        for b, n, m in ((2, 3, 4), (5, 7, 2), (3, 3, 3)):
            x, w = normal(b, n, n), normal(b, n, m)
            y = model.run({"x": x, "w": w, "mark": normal(1)})["y"]
            assert_close(y, np.einsum("bii,bij->jb", x, w), 1e-5)
            counts.append(len(traced))
    assert counts == counts[:1] * 3


@pytest.mark.parametrize(
    ("equation", "shapes", "message"),
    [
        ("ij,jk", [(2, 3)], "give one term for each input"),
        ("ijk", [(2, 3)], "give one letter for each axis"),
        ("ijk...", [(2, 3)], "give one letter for each axis"),
        ("i1", [(2, 3)], "give only letters"),
        ("...i...", [(2, 3)], "at most one '...'"),
        ("ij->k", [(2, 3)], "give letters of the inputs, each once"),
        ("ij->ii", [(2, 3)], "give letters of the inputs, each once"),
        ("ii", [(1, 3)], "'i' has the sizes 1 and 3"),
        ("ij,jk", [(2, 3), (4, 2)], "'j' has the sizes 3 and 4"),
        ("...,...", [(2,), (3,)], "axis -1 of the ellipsis has the sizes 2 and 3"),
    ],
)
def test_an_invalid_equation_is_explained(equation, shapes, message):
    with pytest.raises(od.ArgumentError, match=message):
        run_node("cpu_ref", "Einsum", 12, *(normal(*shape) for shape in shapes), equation=equation)
