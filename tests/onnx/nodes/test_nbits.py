"""Weights of a few bits in blocks: ONNX Runtime's two nodes, and DequantizeLinear before a product."""

import hypothesis
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support import assert_close, graphs
from support.node_draws import BACKENDS, INDEX_DTYPES, axes
from support.nodes import Form, model_of, node_test, shapes, tensors

FLOAT32 = np.dtype(np.float32)
MATMUL = Form("com.microsoft.MatMulNBits", 1, FLOAT32)
GATHER = Form("com.microsoft.GatherBlockQuantized", 1, FLOAT32)
SEEDS = st.integers(0, 2**16).map(np.random.default_rng)


def any_bytes(random, *shape):
    return random.integers(0, 256, shape, np.uint8)


@node_test("com.microsoft.MatMulNBits", dtypes=["float32", "float16"], examples=4)
def test_products(draw, form):
    bits, block_size = draw(st.sampled_from([4, 8, 2])), draw(st.sampled_from([32, 16, 64, 128, 256]))
    depth, columns = draw(st.sampled_from([64, 1, 17, 100, 256, 300])), draw(st.sampled_from([5, 1, 16, 37]))
    random, blocks = draw(SEEDS), -(-depth // block_size)
    rows = draw(st.sampled_from([(1,), (5,), (2, 3), (1, 1)]))
    a = random.standard_normal((*rows, depth)).astype(form.dtype)
    scales = (random.standard_normal((columns, blocks)) / 2**bits).astype(form.dtype)
    packed = any_bytes(random, columns, -(-blocks * bits // 8))
    unpacked = (random.integers(0, 2**bits, scales.shape) / 2).astype(form.dtype)
    zero_points = draw(st.sampled_from([None, packed, *[unpacked] * (bits == 4)]))
    if draw(st.booleans()):
        scales, zero_points = scales.ravel(), None if zero_points is None else zero_points.ravel()
    bias = draw(st.none() | tensors(form.dtype, [columns]))
    b = any_bytes(random, columns, blocks, block_size * bits // 8)
    attrs = {"K": depth, "N": columns, "bits": bits, "block_size": block_size}
    node = form.node(
        a, b, scales, zero_points, None, bias, accuracy_level=draw(st.sampled_from([None, 0, 1])), **attrs
    )
    return node.with_scale(depth**0.5)


def product_node(rows=3, depth=96, columns=20, block_size=32, bits=4, **changes):
    random, blocks = np.random.default_rng([rows, depth, columns]), -(-depth // block_size)
    inputs = {
        "a": random.standard_normal((rows, depth), np.float32),
        "b": any_bytes(random, columns, blocks, block_size * bits // 8),
        "scales": random.standard_normal((columns, blocks), np.float32) / 2**bits,
        "zero_points": None,
        "g_idx": None,
        "bias": None,
    }
    attrs = {"K": depth, "N": columns, "bits": bits, "block_size": block_size}
    for name, value in changes.items():
        (inputs if name in inputs else attrs)[name.removeprefix("declared_")] = value
    return MATMUL.node(*inputs.values(), **attrs)


def with_weights(node):
    return model_of(node, range(1, 9))


def result_of(node, backend="cpu_ref", **options):
    model, feeds = with_weights(node)
    with od.open(backend, fallback="error", **options) as device:
        return opdock.onnx.load(model, device).run(feeds)["y0"]


def by_runtime(node):
    """ONNX Runtime honours level 4 only for constant weights."""
    model, feeds = with_weights(node)
    return graphs.oracle(model)(feeds)["y0"]


@pytest.mark.parametrize("backend", BACKENDS)
@hypothesis.settings(max_examples=12)
@hypothesis.given(
    rows=st.sampled_from([1, 2, 9]),
    depth=st.sampled_from([32, 100, 256]),
    block_size=st.sampled_from([32, 16, 64, 128]),
    has_zero_points=st.booleans(),
)
def test_level_4_rounds_the_rows_as_onnx_runtime_does(backend, rows, depth, block_size, has_zero_points):
    zero_points = (
        any_bytes(np.random.default_rng(0), 20, -(-depth // block_size // 2)) if has_zero_points else None
    )
    rounded, exact = (
        product_node(rows, depth, 20, block_size, accuracy_level=level, zero_points=zero_points)
        for level in (4, 0)
    )
    wanted = by_runtime(rounded)
    assert np.abs(wanted - by_runtime(exact)).max() > 1e-3 * np.abs(wanted).max()
    assert_close(result_of(rounded, backend), wanted, 1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_mode_for_speed_gives_level_4(backend):
    at_level_4, at_level_0 = by_runtime(product_node(accuracy_level=4)), by_runtime(product_node())
    assert_close(result_of(product_node(), backend, impl_mode="high_performance"), at_level_4, 1e-5)
    assert_close(result_of(product_node(), backend, impl_mode="super_performance"), at_level_4, 1e-5)
    assert_close(result_of(product_node(), backend), at_level_0, 1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"declared_block_size": 24}, "block_size is 24; give a power of two"),
        ({"declared_block_size": 0}, "block_size is 0; give a power of two"),
        ({"declared_block_size": 16}, r"B has shape \[20, 3, 16\].*block_size=16, give \[20, 6, 8\]"),
        ({"N": 21}, r"B has shape \[20, 3, 16\].*N=21"),
        ({"accuracy_level": 5}, "accuracy_level is 5"),
        ({"scales": np.ones((20, 2), np.float32)}, r"scales has shape \[20, 2\].*give \[20, 3\]"),
        ({"scales": np.ones((3, 20), np.float32)}, r"scales has shape \[3, 20\]"),
        ({"scales": np.ones((20, 3), np.float16)}, "scales are float16"),
        ({"scales": np.full((20, 3), np.nan, np.float32)}, "scales holds nan"),
        ({"zero_points": np.ones((20, 3), np.uint8)}, r"zero_points has shape \[20, 3\].*give \[20, 2\]"),
        ({"zero_points": np.ones((20, 3), np.int32)}, "zero_points.* is int32"),
        ({"bias": np.ones(19, np.float32)}, r"bias has shape \[19\]"),
    ],
)
def test_a_malformed_product_is_a_model_error_that_names_the_node(changes, message):
    with pytest.raises(od.ModelError, match=rf"node 'y0' \(MatMulNBits\).*{message}"):
        result_of(product_node(**changes))


@pytest.mark.parametrize(
    ("changes", "message"), [({"g_idx": np.zeros(96, np.int32)}, "g_idx"), ({"declared_bits": 3}, "bits=3")]
)
def test_a_form_that_is_not_served_is_refused_by_name(changes, message):
    with pytest.raises(od.UnsupportedError, match=message):
        result_of(product_node(**changes))


@node_test("com.microsoft.GatherBlockQuantized", dtypes=["float32", "float16"], examples=2)
def test_gathers_from_bytes(draw, form):
    bits, block_size = draw(st.sampled_from([4, 8, 2])), draw(st.sampled_from([16, 32]))
    random, leading = draw(SEEDS), draw(shapes(1, 2, 1))
    length = draw(st.sampled_from([32, 16, 48, 72]))
    blocks = -(-length // block_size)
    scales = random.standard_normal((*leading, blocks)).astype(form.dtype)
    zero_points = draw(st.sampled_from([None, any_bytes(random, *leading, -(-blocks * bits // 8))]))
    indices = random.integers(-leading[0] - 1, leading[0] + 1, draw(shapes(0, 2, 1))).astype(
        draw(INDEX_DTYPES)
    )
    data = any_bytes(random, *leading, length * bits // 8)
    return form.node(
        data, indices, scales, zero_points, bits=bits, block_size=block_size, quantize_axis=len(leading)
    )


@pytest.mark.parametrize("backend", BACKENDS)
@hypothesis.settings(max_examples=25)
@hypothesis.given(st.data(), SEEDS, st.sampled_from(["int4", "uint4"]), st.booleans())
def test_gathers_from_nibbles(backend, data, random, dtype, has_zero_points):
    shape = data.draw(st.lists(st.sampled_from([3, 16, 35]), min_size=2, max_size=3))
    gather_axis, quantize_axis = (data.draw(axes(len(shape))) for _ in range(2))
    by_block = list(shape)
    by_block[quantize_axis] = -(-shape[quantize_axis] // 16)
    limits = ml_dtypes.iinfo(dtype)
    table, zero_points = (
        random.integers(limits.min, limits.max + 1, x).astype(dtype) for x in (shape, by_block)
    )
    indices = random.integers(-shape[gather_axis], shape[gather_axis], data.draw(shapes(0, 2, 1)))
    inputs = (
        table,
        indices,
        random.standard_normal(by_block, np.float32),
        zero_points if has_zero_points else None,
    )
    node = GATHER.node(*inputs, block_size=16, gather_axis=gather_axis, quantize_axis=quantize_axis)
    model, feeds = model_of(node, [0, 2, 3])
    with od.open(backend, fallback="error") as device:
        assert_close(opdock.onnx.load(model, device).run(feeds)["y0"], graphs.oracle(model)(feeds)["y0"], 0)


@pytest.mark.parametrize(
    ("block_size", "scales", "zero_points", "message"),
    [
        (20, (5, 2), None, "block_size is 20"),
        (32, (5, 3), None, r"scales has shape \[5, 3\].*give \[5, 2\]"),
        (32, (5, 2), np.ones((5, 2), np.uint8), r"zero_points has shape \[5, 2\].*give \[5, 1\]"),
    ],
)
def test_a_malformed_gather_is_a_model_error_that_names_the_node(block_size, scales, zero_points, message):
    inputs = np.ones((5, 32), np.uint8), np.array([1]), np.ones(scales, np.float32), zero_points
    with pytest.raises(od.ModelError, match=rf"node 'y0' \(GatherBlockQuantized\).*{message}"):
        result_of(GATHER.node(*inputs, block_size=block_size))


@pytest.mark.parametrize("backend", BACKENDS)
@hypothesis.settings(max_examples=40)
@hypothesis.given(st.data(), SEEDS, st.sampled_from(["int4", "uint4", "int8", "uint8", "int2", "uint2"]))
def test_dequantised_weights_before_a_product_stay_small(backend, data, random, dtype):
    depth, columns = data.draw(st.sampled_from([64, 70, 200])), data.draw(st.sampled_from([18, 3]))
    block_size, is_transposed = data.draw(st.sampled_from([32, 16, 48, 0, None])), data.draw(st.booleans())
    shape = (
        {None: (), 0: (columns,)}.get(block_size) if not block_size else (-(-depth // block_size), columns)
    )
    limits = ml_dtypes.iinfo(dtype)
    w, z = (random.integers(limits.min, limits.max + 1, x).astype(dtype) for x in ((depth, columns), shape))
    s, axis = np.float32(random.standard_normal(shape)), (0 if block_size else 1) ^ is_transposed
    z = data.draw(st.sampled_from([z, np.full(shape, (limits.min + limits.max + 1) // 2, dtype), None]))
    weights = {
        name: x.T if is_transposed else x for name, x in {"w": w, "s": s, "z": z}.items() if x is not None
    }
    text = f"""(float[n,{depth}] x) => (float[n,{columns}] y) {{
        d = DequantizeLinear<axis={axis}, block_size={block_size or 0}>({", ".join(weights)})
        p = Gemm<transB={int(is_transposed)}>(x, d, bias)  y = Relu(p) }}"""
    model = graphs.model_from(text, 25, bias=graphs.normal(columns), **weights)
    model.ir_version, inputs = 13, {"x": graphs.normal(data.draw(st.sampled_from([1, 5])), depth)}
    with od.open(backend, fallback="error") as device, device.profile() as profile:
        got = opdock.onnx.load(model, device).run(inputs)["y"]
    wanted = graphs.oracle(model)(inputs)["y"]
    np.testing.assert_allclose(got, wanted, 0, 1e-6 * depth * limits.max * np.abs(s).max())
    assert {x.name for x in profile.records if x.kind == "launch"} - {"TransData"} == {"MatMulBlockQuantized"}
