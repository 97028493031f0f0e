"""Small calls of every built-in operator, which between them reach every kernel."""

import itertools

import numpy as np

from opdock import ops
from opdock.graph.ir.fused import ELEMENTWISE

WINDOW = {"window": (2, 2), "strides": (2, 1), "pads": (1, 0, 1, 1)}


def calls(width):
    """Shapes stand for arrays of the dtype under test. They straddle vectors, tiles and blocks."""
    odd, wide = width + 3, 4 * width + 1
    for op in sorted(ELEMENTWISE, key=lambda op: op.op_type):
        if len(op._definition.input_names) == 2:
            yield from (
                (op, pair, {}) for pair in [((3, odd), (3, odd)), ((3, 1), (3, odd)), ((3, odd), (3, 1))]
            )
            yield from ((op, [(odd * 2, 3), (3,)][::step], {}) for step in (1, -1))
        elif op not in (ops.cast, ops.where):
            yield op, [(5, odd)], {}
    yield from ((ops.cast, [(odd,)], {"dtype": dtype}) for dtype in ("f8", "f4", "f2", "i2", "u8", "?"))
    for pair in itertools.product([(3, 1), (3, odd)], repeat=2):
        yield ops.where, [np.arange(odd) % 3 == 0, *pair], {}
    for op in (ops.reduce_sum, ops.reduce_mean, ops.reduce_max, ops.reduce_min, ops.reduce_prod):
        yield from (
            (op, [shape], {"axes": axes})
            for shape, axes in [
                ((17, 5), [1]),
                ((17, 6), [1]),
                ((7, odd), [0]),
                ((2, 3, odd), [1]),
                ((wide + 32,), None),
            ]
        )
    yield from ((ops.softmax, [shape], {"axis": 1}) for shape in [(3, wide), (odd, 5), (1, 4, wide)])
    yield ops.nonzero, [(3, odd)], {}
    yield ops.layer_norm, [(3, odd), (odd,), (odd,)], {}
    yield ops.rms_norm, [(3, odd), (odd,)], {}
    yield from ((ops.batch_norm, [(2, 3, pixels), *[(3,)] * 4], {}) for pixels in (1, odd))
    yield ops.lrn, [(2, 3, odd)], {"size": 3}
    for op, axis in itertools.product((ops.argmax, ops.argmin, ops.cumsum), (0, 1)):
        yield op, [(3, odd)], {"axis": axis}
    yield from ((op, [(3, odd)], {"last": True}) for op in (ops.argmax, ops.argmin))
    yield from ((ops.top_k, [(3, odd)], {"k": 4, "largest": largest}) for largest in (True, False))
    yield ops.split, [(odd, 4)], {"sizes": (1, 3), "axis": 1}
    yield from ((ops.expand, [shape], {"shape": (5, odd)}) for shape in [(5, 1), (odd,)])
    yield ops.pad, [(3, odd)], {"before": (1, 2), "after": (0, 1)}
    for mode, before in itertools.product(("reflect", "edge", "wrap"), [(0, 2), (2, 0), (0, 0)]):
        yield ops.pad, [(3, odd)], {"before": before, "after": (0, 0), "mode": mode}
    for mode, shape in itertools.product(("nearest", "linear", "cubic"), [(3, 5), (5, odd), (3, odd)]):
        yield ops.resize, [(3, odd)], {"shape": shape, "mode": mode}
    places = np.array([[2, -1], [0, 1]])
    yield ops.gather_elements, [(3, odd), places], {}
    yield from ((ops.gather_nd, [shape, places], {}) for shape in [(3, odd), (3, 2, odd)])
    for reduction in ("none", "add", "mul", "max", "min"):
        yield ops.scatter_elements, [(3, odd), places, (2, 2)], {"reduction": reduction}
        yield ops.scatter_nd, [(3, 2, odd), places, (2, odd)], {"reduction": reduction}
    yield ops.matmul, [(3, odd), (odd,)], {}
    for queries, depth, keys in [(odd, 5, odd), (1, odd, odd)]:
        yield ops.attention, [(1, 2, queries, depth), *[(1, 1, keys, depth)] * 2, (keys,)], {"causal": True}
    yield from (
        (ops.rotary_embedding, [(3, 7), (3, 3), (3, 3)], {"interleaved": each}) for each in (False, True)
    )
    for op, attrs in [(ops.transpose, {"perm": (1, 0, 2)}), (ops.transpose, {"perm": (0, 2, 1)})]:
        yield from ((op, [(2, rows, odd)], attrs) for rows in (3, 5))
    yield from (
        (ops.slice, [(3, odd)], {"starts": (1, 1), "stops": (3, odd), "steps": (1, step)}) for step in (1, 2)
    )
    yield from ((ops.concat, [(odd, columns), (odd, 1)], {"axis": 1}) for columns in (1, 3))
    yield from ((ops.gather, [shape, np.array([2, -1, 0])], {}) for shape in [(3, odd), (3,)])
    yield from (
        (ops.matmul, [(rows, 7), (7, wide), (wide,)], {"activation": each})
        for rows, each in [(26, "gelu"), (7, "relu"), (1, "relu")]
    )
    yield from ((ops.conv2d, [(1, channels, 3, 3), (2, channels, 3, 3)], {}) for channels in (2, 5))
    yield ops.conv2d, [(1, 5, 2, 2), (width, 5, 3, 3)], {"pads": (1, 0, 0, 1)}  # short lines in a frame
    yield ops.conv2d, [(1, 3, 2, 2), (1, 3, 1, 1)], {}  # weights that packing leaves in their order
    yield from ((op, [(1, 5, 3, 3)], WINDOW) for op in (ops.max_pool2d, ops.avg_pool2d))
    for layout, shape in [("NCHW", (1, 3, 5, 4)), ("NCHW", (1, 3, 1, 1)), ("NHWC", (1, 5, 4, 3))]:
        yield ops.conv2d, [shape, (5, 3, 2, 2)], {"layout": layout, "pads": (1, 0, 0, 1)}
        yield (
            ops.conv2d,
            [shape, (5, 3, 3, 3)],
            {"layout": layout, "pads": (0, 1, 1, 1) if 4 in shape else (1,) * 4},
        )
        yield ops.conv2d, [shape, (3, 1, 2, 2)], {"layout": layout, "pads": (1, 0, 0, 1), "groups": 3}
        yield from ((op, [shape], WINDOW | {"layout": layout}) for op in (ops.max_pool2d, ops.avg_pool2d))
    yield from thin_transposes(odd)
    yield from convolutions_without_gemm(odd)
    yield from sliding_convolutions(width)
    yield from recurrences(odd)
    yield ops.dynamic_quantize, [(5, odd)], {}
    yield from quantised_products(odd, wide)


def thin_transposes(odd):
    for count in (2, 3, 4):
        yield from ((ops.transpose, [shape], {}) for shape in [(count, odd), (odd, count)])


def convolutions_without_gemm(odd):
    """Each usual depthwise window has kernels of its own, and so do groups with few filters."""
    for taps, is_square, stride, layout in itertools.product((3, 5, 7), (0, 1), (1, 2), ("NCHW", "NHWC")):
        shape = tuple({"N": 1, "C": 2, "H": 2, "W": 3}[axis] for axis in layout)
        window = (taps if is_square else 1, taps)
        attrs = {"groups": 2, "layout": layout, "strides": (2, stride), "pads": [x // 2 for x in window * 2]}
        yield ops.conv2d, [shape, (2, 1, *window)], attrs
    for layout, shape in [("NCHW", (1, 4, 2, 2 * odd)), ("NHWC", (1, 2, 2 * odd, 4))]:
        yield ops.conv2d, [shape, (2, 2, 2, 3)], {"groups": 2, "layout": layout}


def sliding_convolutions(width):
    """Yield lines that fill a tile, with enough channels for numba_fast to slide one along them."""
    for taps, (filters, pixels) in itertools.product((3, 5, 7), [(width - 1, 16), (2 * width - 1, 8)]):
        attrs = {"layout": "NHWC", "pads": (1, taps // 2, 0, taps // 2)}
        yield ops.conv2d, [(1, 1, pixels, 14), (filters, 14, 2, taps)], attrs


def recurrences(odd):
    random = np.random.default_rng(0)
    for (op, gates), batch in itertools.product([(ops.lstm, 4), (ops.gru, 3)], (2, 1)):
        r = np.float32(random.uniform(-0.2, 0.2, (2, odd, gates * odd)))
        yield op, [(2, batch, 2, gates * odd), r, np.array([1, 2][-batch:])], {"direction": "bidirectional"}


def quantised_products(odd, wide):
    """Their weights and parameters are arrays, since those have dtypes of their own."""
    random = np.random.default_rng(0)

    def weights(*shape, dtype=np.int8):
        return random.integers(0, 256, shape).astype(dtype)

    def conversions(columns):
        scale, zeros = np.float32(random.uniform(0.1, 0.2, columns)), (None, weights(columns))
        yield zeros, {}
        yield from (
            ((*zeros, scale, np.int32(scale * 99)), {"output_dtype": x}) for x in ("float32", "uint8")
        )

    yield from (
        (ops.matmul_int8, [(7, 6), weights(6, wide), *inputs], attrs) for inputs, attrs in conversions(wide)
    )
    for (inputs, attrs), channels in itertools.product(conversions(odd), (1, 3, 4)):
        groups, layout = odd if channels == 1 else 1, "NCHW" if channels < 4 else "NHWC"
        shape = [{"N": 1, "C": channels * groups, "H": 3, "W": 2}[axis] for axis in layout]
        geometry = {"groups": groups, "layout": layout, "pads": (1, 0, 0, 1)}
        yield ops.conv2d_int8, [tuple(shape), weights(odd, channels, 2, 2), *inputs], attrs | geometry
    yield (
        ops.conv2d_int8,
        [(1, 3, 2, 2), weights(odd, 3, 2, 2)],
        {},
    )  # one pixel, whose layout changes nothing
    for bits, rows, quantize_a in itertools.product((2, 4, 8), (1, 5), (False, True)):
        inputs = [(rows, 20), weights(odd, 2, 2 * bits, dtype=np.uint8), (odd, 2), (odd, 2), (odd,)]
        yield ops.matmul_nbits, inputs, {"bits": bits, "quantize_a": quantize_a}


def arrays_for(shapes, dtype, random):
    return [random.uniform(1, 3, each).astype(dtype) if isinstance(each, tuple) else each for each in shapes]
