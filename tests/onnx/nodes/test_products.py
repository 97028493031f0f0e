"""Matrix products, Einsum and determinants."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import strategies as st

from support.node_draws import FLAGS, INDEX_DTYPES, exact, is_float, largest_finite, rounded, shapes_within
from support.nodes import node_test, shapes, tensors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SIDES = st.sampled_from([1, 2, 3, 4, 5, 2, 3, 0])


def draw_factor(draw, form, shape):
    """Integers may be extreme, since they wrap around alike in any order."""
    kinds = ("ordinary", "ties") if is_float(form.dtype) else ("ordinary", "extreme")
    return draw(tensors(form.dtype, shape, kinds))


@node_test("MatMul")
def test_matmul(draw, form):
    batch, (rows, depth, columns) = draw(shapes(max_rank=2, max_side=3)), (draw(SIDES) for _ in range(3))
    a = draw_factor(draw, form, draw(st.sampled_from([(*draw(shapes_within(batch)), rows, depth), (depth,)])))
    b = draw_factor(
        draw, form, draw(st.sampled_from([(*draw(shapes_within(batch)), depth, columns), (depth,)]))
    )
    departure = None if a.size and b.size else "it fails on some empty factors"
    return (
        form.node(a, b).giving(rounded(exact(a) @ exact(b), a.dtype), unlike_runtime=departure).with_scale(8)
    )


@node_test("Gemm", examples=2)
def test_gemm(draw, form):
    leading = draw(shapes(max_rank=2)) if form.opset >= 29 else (draw(SIDES),)
    depth, columns, flips_a, flips_b = draw(SIDES), draw(SIDES), draw(FLAGS), draw(FLAGS)
    a, b = (draw(tensors(form.dtype, shape)) for shape in ((*leading, depth), (depth, columns)))
    c = tensors(form.dtype, shapes_within((*leading, columns)))
    c = draw(c | st.none() if form.opset >= 11 else c)
    factors = st.sampled_from([None, 1.0, 0.5, 2.0, 0.0, *[-1.0] * (form.dtype.kind != "u")])
    attrs = {"alpha": draw(factors), "beta": draw(factors), "transA": flips_a, "transB": flips_b}
    alpha, beta = (1 if attrs[name] is None else attrs[name] for name in ("alpha", "beta"))
    y = alpha * (exact(a) @ exact(b)) + (0 if c is None else beta * exact(c))
    node = form.node(a.mT.copy() if flips_a and leading else a, b.T.copy() if flips_b else b, c, **attrs)
    return node.giving(rounded(y, a.dtype)).with_scale(8)


@node_test("GroupedMatMul")
def test_grouped_matmul(draw, form):
    rows, depth, columns, selections = (draw(SIDES) for _ in range(4))
    groups, is_flipped = draw(st.integers(1, 3)), draw(FLAGS)
    x, weights = draw(tensors(form.dtype, (rows, depth))), draw(tensors(form.dtype, (groups, depth, columns)))
    chosen = np.array(draw(tensors(np.int64, (rows, selections))) % groups, draw(INDEX_DTYPES))
    bias = draw(st.none() | tensors(form.dtype, (groups, columns)))
    y = np.zeros((rows, selections, columns))
    for (row, selection), group in np.ndenumerate(chosen):
        y[row, selection] = exact(x)[row] @ exact(weights)[group] + (
            0 if bias is None else exact(bias)[group]
        )
    node = form.node(x, weights.mT.copy() if is_flipped else weights, chosen, bias, transB=is_flipped)
    return node.giving(rounded(y, x.dtype)).with_scale(8)


@node_test("Einsum", examples=2)
def test_einsum(draw, form):
    sides = {letter: draw(st.sampled_from([2, 3, 1, 2, 3, 0])) for letter in "aBjZ"}
    terms = draw(st.lists(st.text("aBjZ", max_size=3), min_size=1, max_size=3))
    batch = draw(st.none() | shapes(max_rank=2, min_side=1, max_side=2))
    operands = []
    for term in terms:
        leading = [draw(st.sampled_from([side, 1])) for side in batch or ()]
        operands.append(draw_factor(draw, form, [*leading, *(sides[letter] for letter in term)]))
    letters, dots = sorted(set("".join(terms))), "" if batch is None else "..."
    equation = draw(st.sampled_from([",", " , "])).join(dots + term for term in terms)
    kept = [letter for letter in letters if "".join(terms).count(letter) == 1]
    if not equation or draw(st.booleans()):
        kept = draw(st.permutations(letters))[: draw(st.integers(0, len(letters)))]
        equation += f"->{dots}{''.join(kept)}"
    leading = np.broadcast_shapes(*(x.shape[: len(batch or ())] for x in operands))
    total = exact(np.zeros((*leading, *(sides[letter] for letter in kept)), form.dtype))
    for numbers in itertools.product(*(range(sides[letter]) for letter in letters)):
        at = dict(zip(letters, numbers, strict=True))
        factors = (exact(x)[..., *map(at.get, term)] for x, term in zip(operands, terms, strict=True))
        total[..., *map(at.get, kept)] += math.prod(factors)

    departure = None if all(x.size for x in operands) else "it crashes on some empty operands"
    if "->" not in equation and equation != equation.lower():
        departure = "it refuses capital letters in an implicit output"
    elif not is_float(form.dtype) and largest_finite(*operands) > 9:
        departure = "it saturates sums of integers"
    node = form.node(*operands, equation=equation)
    return node.giving(rounded(total, form.dtype), unlike_runtime=departure).with_scale(30)


def determinant(matrix):
    """Expand along the first row."""
    minors = (determinant(np.delete(matrix[1:], column, 1)) for column in range(len(matrix)))
    return sum((-1) ** i * matrix[0, i] * minor for i, minor in enumerate(minors)) if len(matrix) else 1


@node_test("Det", dtypes=("float32", "float64"))
def test_determinants(draw, form):
    batch, side = draw(shapes(max_rank=2, max_side=3)), draw(st.sampled_from([2, 3, 4, 1, 0]))
    x = draw(tensors(form.dtype, (*batch, side, side)))
    wanted = np.reshape([determinant(exact(x)[place]) for place in np.ndindex(batch)], batch)
    return form.node(x).giving(rounded(wanted, x.dtype)).with_scale(30)
