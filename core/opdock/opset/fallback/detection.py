"""The operators of object detection: pooling over regions of interest, and non-maximum suppression."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opdock.operators.definition import Array
from opdock.opset.fallback.forms import Fallback
from opdock.opset.fallback.sampling import coordinate_dtype
from opdock.opset.nodes import Node
from opdock.plugin.resizing import Taps, neighbours


def _regions(node: Node, x: Array, corners: Array, image_indices: Array) -> Iterator[tuple[Array, Array]]:
    """Yield each region's image, with the region's x1, y1, x2 and y2 in that image's pixels."""
    if x.ndim != 4 or image_indices.ndim != 1 or corners.shape != (len(image_indices), 4):
        raise ValueError(
            f"its images have the shape {list(x.shape)}, its regions' corners {list(corners.shape)} and "
            f"their images' indices {list(image_indices.shape)}; "
            "give [batch, channels, height, width], [regions, 4] and [regions]"
        )
    real = coordinate_dtype(corners.dtype)
    scaled = corners.astype(real) * real(node.attrs.get("spatial_scale", 1))
    for index, region in zip(image_indices.tolist(), scaled, strict=True):
        if not 0 <= index < len(x):
            raise IndexError(f"a region lies in image {index}; give an index from 0 to {len(x) - 1}")
        if not np.isfinite(region).all():
            raise ValueError(f"a region is {region.tolist()}; give finite coordinates")
        yield x[int(index)], region


def _roi_align(node: Node, x: Array, rois: Array, batch_indices: Array) -> Array:
    # Before opset 16 there is no shift by half a pixel, and no attribute to ask for one.
    transformations = "half_pixel", "output_half_pixel"
    is_shifted = (
        node.opset >= 16 and node.choice("coordinate_transformation_mode", transformations) == "half_pixel"
    )
    is_mean = node.choice("mode", ("avg", "max")) == "avg"
    height, width = node.attrs.get("output_height", 1), node.attrs.get("output_width", 1)
    y = np.zeros((len(rois), x.shape[1], height, width), x.dtype)
    for i, (image, region) in enumerate(_regions(node, x, rois, batch_indices)):
        left, top, right, bottom = region - 0.5 if is_shifted else region
        rows = _bin_taps(node, top, bottom, height, x.shape[2], is_shifted)
        columns = _bin_taps(node, left, right, width, x.shape[3], is_shifted)
        if not rows.sources.size or not columns.sources.size:
            continue
        # The axes are the channel, the bin and its tap down the image, and the bin and its tap across it.
        weights = rows.weights[:, :, None, None] * columns.weights
        terms = image[:, rows.sources[:, :, None, None], columns.sources] * weights
        # ONNX's own examples take the largest weighted neighbour, rather than the largest interpolated value.
        samples = rows.sources.shape[1] * columns.sources.shape[1] // 4
        y[i] = terms.sum(axis=(2, 4)) / samples if is_mean else terms.max(axis=(2, 4))
    return y


def _bin_taps(node: Node, start: Any, end: Any, bins: int, extent: int, is_shifted: bool) -> Taps:
    """Return, for each bin along one axis of a region, the two neighbours of each of its samples."""
    real = start.dtype.type
    bin_size = (end - start if is_shifted else max(end - start, real(1))) / bins
    samples = node.attrs.get("sampling_ratio", 0)
    if samples <= 0:  # the grid adapts, to about one sample for each pixel
        samples = max(math.ceil(bin_size), 0)
    firsts = start + np.arange(bins, dtype=real)[:, None] * bin_size
    positions = (firsts + (np.arange(samples, dtype=real) + 0.5) * bin_size / samples)[..., None]
    sources, weights = neighbours(np.clip(positions, 0, extent - 1).astype(np.float64), "linear")
    # A sample within a pixel of the image takes the edge's value, and one farther out is 0.
    weights = np.where((positions < -1) | (positions > extent), 0, weights)
    sources = np.minimum(sources, extent - 1).astype(np.int64)
    return Taps(sources.reshape(bins, 2 * samples), weights.reshape(bins, 2 * samples))


def _max_roi_pool(node: Node, x: Array, rois: Array) -> Array:
    height, width = node.attrs["pooled_shape"]
    y = np.zeros((len(rois), x.shape[1], height, width), x.dtype)
    for i, (image, region) in enumerate(_regions(node, x, rois[:, 1:], rois[:, 0].astype(np.float64))):
        # Halves are rounded away from zero, as by C's `round`.
        left, top, right, bottom = (int(each + math.copysign(0.5, each)) for each in region.tolist())
        for row, rows in enumerate(_bins(top, bottom, height)):
            for column, columns in enumerate(_bins(left, right, width)):
                if (covered := image[:, rows, columns]).size:
                    y[i, :, row, column] = covered.max(axis=(1, 2))
    return y


def _bins(first: int, last: int, count: int) -> list[slice]:
    """Divide the pixels from `first` to `last` into bins. One that lies on an edge belongs to both."""
    edges = (np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / count)).tolist()
    return [
        slice(max(first + math.floor(start), 0), max(first + math.ceil(end), 0))
        for start, end in itertools.pairwise(edges)
    ]


def _non_max_suppression(
    node: Node,
    boxes: Array,
    scores: Array,
    max_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError(
            f"its boxes have the shape {list(boxes.shape)}, and its scores {list(scores.shape)}; "
            "give [batch, count, 4] and [batch, classes, count]"
        )
    limit = 0 if max_per_class is None else max_per_class.item()
    max_iou = 0.0 if iou_threshold is None else iou_threshold.item()
    if not 0 <= max_iou <= 1:
        raise ValueError(f"iou_threshold is {max_iou}, but must be from 0 to 1")
    first, second = boxes[..., :2], boxes[..., 2:]
    if node.attrs.get("center_point_box"):
        lows, highs = first - second / 2, first + second / 2
    else:
        lows, highs = np.minimum(first, second), np.maximum(first, second)
    selected = []
    for image, label in np.ndindex(*scores.shape[:2]):
        candidates = np.argsort(-scores[image, label], kind="stable")
        if score_threshold is not None:
            candidates = candidates[scores[image, label, candidates] > score_threshold.item()]
        kept = _unsuppressed(candidates, lows[image], highs[image], max_iou)
        selected += [(image, label, box) for box in itertools.islice(kept, max(limit, 0))]
    return np.array(selected, np.int64).reshape(-1, 3)


def _unsuppressed(candidates: Array, lows: Array, highs: Array, max_iou: float) -> Iterator[int]:
    """Yield each candidate in turn, unless its intersection over union with an earlier one is too large."""
    while candidates.size:
        best, others = candidates[0], candidates[1:]
        yield best
        shared_sides = np.minimum(highs[best], highs[others]) - np.maximum(lows[best], lows[others])
        shared = np.maximum(shared_sides, 0).prod(axis=-1)
        areas = (highs[candidates] - lows[candidates]).prod(axis=-1)
        # Two boxes with no area give NaN, and both stay.
        candidates = others[~(shared / (areas[0] + areas[1:] - shared) > max_iou)]


FALLBACKS: dict[str, Fallback] = {
    "MaxRoiPool": _max_roi_pool,
    "NonMaxSuppression": _non_max_suppression,
    "RoiAlign": _roi_align,
}
