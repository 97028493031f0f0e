"""Sampling images on grids and in regions, and choosing among boxes."""

import numpy as np
import pytest
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support.nodes import Form, assert_agrees, model_of, node_test, tensors
from support.windows import BATCHES, RANKS, integers

FLOAT32 = np.dtype(np.float32)


def maybe(*choices):
    return st.sampled_from([None, *choices])


def pixel_weights(coordinate, extent, mode, padding, align_corners):
    """The weight of each pixel along one axis for a coordinate of a grid, by the specification."""
    at = (coordinate + 1) / 2 * (extent - 1) if align_corners else (coordinate + 1) / 2 * extent - 0.5
    weights, first, last = np.zeros(extent), *((0, extent - 1) if align_corners else (-0.5, extent - 0.5))
    for source in range(int(at) - 3, int(at) + 4):
        distance = abs(at - source)
        cubic = [1.25, -2.25, 0, 1] if distance <= 1 else [-0.75, 3.75, -6, 3] if distance < 2 else [0]
        weight = {
            "nearest": source == round(at),
            "linear": max(1 - distance, 0),
            "cubic": np.polyval(cubic, distance),
        }
        while padding == "reflection" and first < last and not first <= source <= last:
            source = round(2 * (first if source < first else last) - source)
        if 0 <= source < extent or padding != "zeros":
            weights[min(max(source, 0), extent - 1)] += weight[mode]
    return weights


@node_test("GridSample", examples=3)
def test_grid_sample(draw, form):
    rank, is_float = draw(RANKS) if form.opset >= 20 else 2, "float" in form.dtype.name
    mode = draw(maybe("nearest", "linear", "cubic")) if is_float else "nearest"
    padding, align_corners = draw(maybe("zeros", "border", "reflection")), draw(maybe(0, 1))
    shape = (draw(BATCHES), 2, *draw(integers(rank, 1, 4)))
    x = draw(tensors(form.dtype, shape) if is_float else tensors(form.dtype, shape, ["extreme"]))
    grid = draw(tensors(form.dtype if is_float else FLOAT32, (len(x), *draw(integers(rank, 1, 3)), rank)))
    grid /= grid.dtype.type(2)
    y = np.zeros((*shape[:2], *grid.shape[1:-1]), x.dtype)
    for n, *point in np.ndindex(*grid.shape[:-1]):
        values = x[n].astype(np.float64 if is_float else object)
        for coordinate in grid[n, *point].astype(np.float64).tolist():
            weights = pixel_weights(
                coordinate, values.shape[-1], mode or "linear", padding or "zeros", align_corners
            )
            values = values @ (weights if is_float else weights.astype(int).astype(object))
        y[n, :, *point] = values.astype(x.dtype)
    named = f"bi{mode}" if form.opset < 20 and mode in ("linear", "cubic") else mode
    node = form.node(x, grid, mode=named, padding_mode=padding, align_corners=align_corners).with_scale(8)
    is_refused = rank == 1 or (rank == 3 and mode == "cubic")
    return node.giving(y, unlike_runtime="it refuses this rank" if is_refused else None)


@node_test("AffineGrid")
def test_affine_grid(draw, form):
    rank, batch, align_corners = draw(st.integers(2, 3)), draw(st.integers(1, 2)), draw(maybe(0, 1))
    theta, image = draw(tensors(form.dtype, (batch, rank, rank + 1))), draw(integers(rank, 1, 4))
    grid = np.zeros((batch, *image, rank))
    for pixel in np.ndindex(*image):
        across = np.add(pixel, 0.5) / image
        if align_corners:
            across = np.array(
                [at / (side - 1) if side > 1 else 1 for at, side in zip(pixel, image, strict=True)]
            )
        grid[:, *pixel] = theta.astype(np.float64) @ [*(2 * across - 1)[::-1], 1]
    node = form.node(theta, np.array([batch, 3, *image]), align_corners=align_corners)
    departure = (
        "it expands ONNX's function, which fails for some sizes" if theta.dtype == np.float16 else None
    )
    return node.with_scale(4).giving(grid.astype(theta.dtype), unlike_runtime=departure)


def regions(draw, dtype, count):
    """Corners that may lie outside the image, or the wrong way round."""
    near, sides = (draw(tensors(dtype, (count, 2))).astype(np.float32) for _ in "ab")
    return np.concatenate([2 + near, 5 + near + sides], 1).astype(dtype)


@node_test("RoiAlign", dtypes=["float32", "float64"], examples=2)
def test_roi_align(draw, form):
    x, count = draw(tensors(form.dtype, (2, 2, *draw(integers(2, 1, 7))))), draw(st.sampled_from([3, 1, 0]))
    attrs = {name: draw(maybe(1, 2, 3)) for name in ("output_height", "output_width")}
    attrs |= {"mode": draw(maybe("avg", "max")), "sampling_ratio": draw(maybe(0, 1, 2, 3))}
    if form.opset >= 16:
        attrs["coordinate_transformation_mode"] = draw(maybe("half_pixel", "output_half_pixel"))
    indices = np.array(draw(integers(count, 0, 1)), np.int64)
    node = form.node(
        x, regions(draw, form.dtype, count), indices, spatial_scale=draw(maybe(0.5, 0.3)), **attrs
    )
    return node.with_scale(8)


@node_test("MaxRoiPool", dtypes=["float32", "float16", "float64"], opsets=[7, 21])
def test_max_roi_pool(draw, form):
    x, count = draw(tensors(form.dtype, (2, 2, *draw(integers(2, 1, 9))))), draw(st.integers(1, 3))
    corners = regions(draw, np.float16, count).astype(form.dtype)
    rois = np.column_stack([draw(integers(count, 0, 1)), corners]).astype(form.dtype)
    return form.node(x, rois, pooled_shape=draw(integers(2, 1, 7)), spatial_scale=draw(maybe(0.5, 2.0)))


@node_test("NonMaxSuppression", examples=2)
def test_non_max_suppression(draw, form):
    (batch, classes), count = draw(integers(2, 1, 2)), draw(st.sampled_from([12, 5, 1, 0]))
    boxes, scores = (
        draw(tensors(form.dtype, (batch, count, 4))),
        draw(tensors(form.dtype, (batch, classes, count))),
    )
    if center_point_box := draw(maybe(0, 1)):
        boxes[..., 2:] = 2 * abs(boxes[..., 2:])
    shape = draw(st.sampled_from([(), (1,)]))
    limit, overlap, least = (
        draw(maybe(*each)) for each in ([2, 99, 2**62, 0, -1], [0, 0.1, 0.25, 0.5, 1], [0, 0.5, -1])
    )
    given = zip((limit, overlap, least), (np.int64, np.float32, np.float32), strict=True)
    options = [None if value is None else np.full(shape, value, dtype) for value, dtype in given]
    return form.node(boxes, scores, *options, center_point_box=center_point_box)


@pytest.fixture
def device():
    with od.open("cpu_ref", fallback="allow") as device:
        yield device


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("opset", "wanted"), [(10, 27), (15, 27), (16, 22.5), (22, 22.5)])
def test_roi_align_shifts_by_half_a_pixel_only_from_opset_16(device, dtype, opset, wanted):
    x, box = np.arange(64).reshape(1, 1, 8, 8).astype(dtype), np.array([[2, 2, 4, 4]], dtype)
    node = Form("RoiAlign", opset, x.dtype).node(x, box, np.array([0]), sampling_ratio=2)
    assert_agrees(device, node.giving(np.full((1, 1, 1, 1), wanted, dtype)))


def test_border_padding_repeats_the_edge_for_each_cubic_neighbour(device):
    x, grid = np.float32([[[[0, 1, 0, 0]]]]), np.float32([[[[-1, 0]]]])
    node = Form("GridSample", 22, FLOAT32).node(x, grid, mode="cubic", padding_mode="border")
    assert_agrees(device, node.giving(np.float32([[[[-0.09375]]]])))


@pytest.mark.parametrize(("padding", "wanted"), [("zeros", [0, 0, 0]), ("border", [1, 3, 3])])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_point_far_outside_is_padding(device, mode, padding, wanted):
    x, grid = np.float32([[[1, 2, 3]]]), np.float32([[[-1e30], [1e10], [np.inf]]])
    node = Form("GridSample", 22, FLOAT32).node(x, grid, mode=mode, padding_mode=padding)
    assert_agrees(
        device, node.giving(np.float32([[wanted]]), unlike_runtime="it moves such a point to the edge")
    )


def test_interpolated_integers_are_cut_towards_zero(device):
    x, grid = np.int32([[[-3, 0, 3]]]), np.float32([[[-0.5], [0.5], [1]]])
    node = Form("GridSample", 22, x.dtype).node(x, grid, align_corners=1)
    assert_agrees(device, node.giving(np.int32([[[-1, 1, 3]]])))


@pytest.mark.parametrize(
    ("index", "corner", "message"), [(-1, 1, "image -1"), (1, 1, "image 1"), (0, np.nan, "finite")]
)
def test_a_region_that_makes_no_sense_is_refused(device, index, corner, message):
    x, box = np.ones((1, 1, 2, 2), np.float32), np.float32([[0, 0, 1, corner]])
    model, feeds = model_of(Form("RoiAlign", 22, FLOAT32).node(x, box, np.array([index])))
    with pytest.raises(od.Error, match=message):
        opdock.onnx.load(model, device).run(feeds)
