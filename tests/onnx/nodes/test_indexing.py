"""Nodes that choose elements by indices, by conditions or by their values."""

import numpy as np
import pytest
from hypothesis import strategies as st

import opdock as od
from support.node_draws import (
    BACKENDS,
    EVERY_KIND,
    FLAGS,
    MOVED_DTYPES,
    allowed_dtypes,
    axis_of,
    broadcasting_shapes,
    exact,
    is_float,
    rounded,
    run_node,
    zeros,
)
from support.nodes import TENSOR_DTYPES, node_test, shapes, tensors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def draw_indices(draw, form, shape, sides):
    """Draw indices for axes of these sides, which broadcast to `shape`. Opset 11 brought negative ones."""
    lowest = np.negative(sides) if form.opset >= 11 else 0
    indices = np.random.default_rng(draw(st.integers(0, 999))).integers(lowest, sides, shape)
    return np.array(indices, draw(st.sampled_from(allowed_dtypes(form.schema.inputs[1], ["int64", "int32"]))))


def draw_element_indices(draw, form, x, axis):
    """Return indices as GatherElements takes them, and the place in `x` that each of them addresses."""
    shape = [draw(st.integers(1, side)) for side in x.shape]
    shape[axis] = draw(st.sampled_from([1, 2, 3, 4, 0]))
    indices = draw_indices(draw, form, shape, x.shape[axis])
    places = {}
    for place, index in np.ndenumerate(indices):
        places[place] = tuple(index % x.shape[axis] if i == axis % x.ndim else n for i, n in enumerate(place))
    return indices, places


@node_test("Gather", dtypes=MOVED_DTYPES)
def test_gather(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1, min_side=1), EVERY_KIND))
    axis = draw(st.none() | axis_of(form, x.ndim))
    indices = draw_indices(draw, form, draw(shapes(max_rank=2)), x.shape[axis or 0])
    wanted = np.asarray(x[*[slice(None)] * ((axis or 0) % x.ndim), indices], x.dtype)
    is_of_slices = x.dtype == object and (axis or 0) % x.ndim < x.ndim - 1
    departure = "it copies only the first string of each slice" if is_of_slices else None
    return form.node(x, indices, axis=axis).giving(wanted, unlike_runtime=departure)


@node_test("GatherElements", dtypes=MOVED_DTYPES)
def test_gather_elements(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1, min_side=1), EVERY_KIND))
    axis = draw(st.none() | axis_of(form, x.ndim))
    indices, places = draw_element_indices(draw, form, x, axis or 0)
    wanted = np.array([x[place] for place in places.values()], x.dtype).reshape(indices.shape)
    return form.node(x, indices, axis=axis).giving(wanted)


@node_test("GatherND", dtypes=MOVED_DTYPES)
def test_gather_nd(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1, min_side=1, max_side=3), EVERY_KIND))
    given = draw(st.none() | st.integers(0, x.ndim - 1)) if form.has("batch_dims") else None
    batch = given or 0
    end, leading = (
        draw(st.integers(batch + 1, x.ndim)),
        (*x.shape[:batch], *draw(shapes(max_rank=2, max_side=3))),
    )
    indices = draw_indices(draw, form, (*leading, end - batch), x.shape[batch:end])
    slices = [x[*place[:batch], *indices[place]] for place in np.ndindex(leading)]
    return form.node(x, indices, batch_dims=given).giving(
        np.array(slices, x.dtype).reshape(leading + x.shape[end:])
    )


def draw_reduction(draw, form):
    if not form.has("reduction") or form.dtype.name not in TENSOR_DTYPES:
        return None
    later = ["max", "min"] * (form.opset >= 18) + ["mean"] * (form.opset >= 29 and form.dtype != bool)
    return draw(st.sampled_from([None, "none", "add", "mul", *later]))


def scattered(x, pairs, reduction):
    """Apply pairs of a place and an update. With no reduction, updates of one place must be equal."""
    groups, result = {}, x.copy()
    for place, update in pairs:
        groups.setdefault(place, [np.asarray(x[place], x.dtype)]).append(np.asarray(update, x.dtype))
    for place, group in groups.items():
        if reduction in (None, "none"):
            result[place] = group[-1][()]
            continue
        values = exact(np.array(group))
        total = {"add": np.sum, "mean": np.sum, "mul": np.prod, "max": np.max, "min": np.min}[reduction](
            values, 0
        )
        if reduction == "mean":
            total = total / len(group) if is_float(x.dtype) else total // len(group)
        result[place] = rounded(total, x.dtype)
    return result


def scatter_kinds(form):
    return EVERY_KIND[: 2 if is_float(form.dtype) else 3]


def scatter_departure(form, reduction):
    lacks_it = form.dtype == np.float16 or (form.dtype == bool and reduction in ("max", "min"))
    return "it lacks this reduction for this dtype" if lacks_it and reduction not in (None, "none") else None


@node_test("Scatter", "ScatterElements", dtypes=MOVED_DTYPES, examples=1.5)
def test_scatter_elements(draw, form):
    x = draw(tensors(form.dtype, shapes(1, 3, min_side=1, max_side=3), scatter_kinds(form)))
    axis, reduction = draw(st.none() | axis_of(form, x.ndim)), draw_reduction(draw, form)
    indices, places = draw_element_indices(draw, form, x, axis or 0)
    updates = draw(tensors(form.dtype, indices.shape, scatter_kinds(form)))
    if reduction in (None, "none"):
        firsts = {target: source for source, target in places.items()}
        updates = np.array([updates[firsts[target]] for target in places.values()], x.dtype).reshape(
            indices.shape
        )
    wanted = scattered(x, [(target, updates[source]) for source, target in places.items()], reduction)
    departure = scatter_departure(form, reduction)
    if form.schema.deprecated:
        departure = "it refuses a deprecated op type"
    node = form.node(x, indices, updates, axis=axis, reduction=reduction)
    return node.giving(wanted, unlike_runtime=departure).with_scale(4)


@node_test("ScatterND", dtypes=MOVED_DTYPES, examples=1.5)
def test_scatter_nd(draw, form):
    x = draw(tensors(form.dtype, shapes(1, 3, min_side=1, max_side=3), scatter_kinds(form)))
    depth, leading = draw(st.integers(int(form.opset < 29), x.ndim)), draw(shapes(max_rank=2, max_side=2))
    indices = draw_indices(draw, form, (*leading, depth), np.int64(x.shape[:depth]))
    updates = draw(tensors(form.dtype, leading + x.shape[depth:], scatter_kinds(form)))
    places = {source: tuple(indices[source] % np.int64(x.shape[:depth])) for source in np.ndindex(leading)}
    if (reduction := draw_reduction(draw, form)) in (None, "none"):
        firsts = {target: source for source, target in places.items()}
        updates = np.array([updates[firsts[target]] for target in places.values()], x.dtype).reshape(
            updates.shape
        )
    wanted = scattered(x, [(target, updates[source]) for source, target in places.items()], reduction)
    node = form.node(x, indices, updates, reduction=reduction)
    return node.giving(wanted, unlike_runtime=scatter_departure(form, reduction)).with_scale(4)


@node_test("TensorScatter", dtypes=MOVED_DTYPES)
def test_cache_updates(draw, form):
    cache = draw(tensors(form.dtype, shapes(min_rank=2, min_side=1), EVERY_KIND))
    given = draw(
        st.sampled_from([*range(1, cache.ndim), *range(1 - cache.ndim, 0), *[None] * (cache.ndim > 2)])
    )
    axis, mode = (given or -2) % cache.ndim, draw(st.sampled_from([None, "linear", "circular"]))
    capacity, length = cache.shape[axis], draw(st.integers(1, cache.shape[axis]))
    update = draw(tensors(form.dtype, (*cache.shape[:axis], length, *cache.shape[axis + 1 :])))
    start = st.integers(0, 9 if mode == "circular" else capacity - length)
    starts = draw(st.none() | st.tuples(*[start] * len(cache)).map(np.int64))
    wanted = cache.copy()
    for *prefix, step in np.ndindex(update.shape[: axis + 1]):
        wanted[*prefix, (step + (0 if starts is None else starts[prefix[0]])) % capacity] = update[
            *prefix, step
        ]
    return form.node(cache, update, starts, axis=given, mode=mode).giving(wanted)


@node_test("ReverseSequence", dtypes=MOVED_DTYPES)
def test_reverse_sequence(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=2, min_side=1), EVERY_KIND))
    batch_axis, time_axis = draw(st.sampled_from([(None, None), (0, 1), (1, 0)]))
    wanted = x.copy()
    by_batch = wanted if batch_axis == 0 else wanted.swapaxes(0, 1)
    lengths = [draw(st.integers(0, by_batch.shape[1])) for _ in by_batch]
    for sequence, length in zip(by_batch, lengths, strict=True):
        sequence[:length] = sequence[:length][::-1].copy()
    return form.node(x, np.int64(lengths), batch_axis=batch_axis, time_axis=time_axis).giving(wanted)


@node_test("OneHot", examples=2)
def test_one_hot(draw, form):
    indices, depth = (
        draw(tensors(form.dtype, shapes(1, 3) | shapes(max_rank=3), EVERY_KIND[: 3 - is_float(form.dtype)])),
        draw(st.integers(1, 4)),
    )
    depth_dtype = draw(st.sampled_from([np.int64, np.float32, np.int32, np.uint8]))
    given_depth = np.full(draw(st.sampled_from([(), (1,)])), depth + 0.7).astype(depth_dtype)
    dtypes = allowed_dtypes(form.schema.inputs[2], ["float32", "int64", "object", "bool", "bfloat16"])
    values, axis = (
        draw(tensors(draw(st.sampled_from(dtypes)), [2], EVERY_KIND)),
        draw(st.none() | axis_of(form, indices.ndim + 1)),
    )
    is_on = np.zeros((*indices.shape, depth), int)
    for place, index in np.ndenumerate(exact(indices)):
        if -depth * (form.opset >= 11) <= int(index) < depth:
            is_on[*place, int(index)] = 1
    departure = None
    if (indices < 0).any() and form.opset < 11:
        departure = "it counts negative indices from the end in opset 9 too"
    elif not indices.ndim:
        departure = "it refuses a scalar index"
    wanted = values[np.moveaxis(is_on, -1, -1 if axis is None else axis)]
    return form.node(indices, given_depth, values, axis=axis).giving(wanted, unlike_runtime=departure)


@node_test("Where")
def test_where(draw, form):
    dtype = draw(st.sampled_from(allowed_dtypes(form.schema.inputs[1], MOVED_DTYPES)))
    first, *others = draw(broadcasting_shapes(3))
    condition, (a, b) = (
        draw(tensors(bool, first)),
        (draw(tensors(dtype, shape, EVERY_KIND)) for shape in others),
    )
    return form.node(condition, a, b).giving(np.where(condition, a, b))


@node_test("Compress", dtypes=MOVED_DTYPES)
def test_compress(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1), EVERY_KIND))
    axis = draw(st.none() | axis_of(form, x.ndim))
    condition = draw(tensors(bool, [draw(st.integers(0, x.size if axis is None else x.shape[axis]))]))
    return form.node(x, condition, axis=axis).giving(x.take(np.flatnonzero(condition), axis))


@node_test("NonZero", dtypes=MOVED_DTYPES)
def test_nonzero(draw, form):
    x = draw(tensors(form.dtype, shapes(), EVERY_KIND))
    places = [place for place, value in np.ndenumerate(x) if value != zeros(x.dtype)]
    departure = None if x.ndim else "it gives a scalar one row"
    return form.node(x).giving(
        np.array(places, np.int64).reshape(len(places), x.ndim).T, unlike_runtime=departure
    )


@node_test("Unique", dtypes=MOVED_DTYPES)
def test_unique(draw, form):
    x = draw(tensors(form.dtype, shapes(1, 3, min_side=1, max_side=3), ["ties"]))
    axis, is_sorted, outputs = draw(st.none() | axis_of(form, x.ndim)), draw(FLAGS), draw(st.integers(1, 4))
    items = [
        tuple(np.ravel(item).tolist()) for item in (x.ravel() if axis is None else np.moveaxis(x, axis, 0))
    ]
    distinct = list(dict.fromkeys(items)) if is_sorted == 0 else sorted(set(items))
    firsts, counts = (np.int64([*map(method, distinct)]) for method in (items.index, items.count))
    wanted = x.take(firsts, axis), firsts, np.int64([*map(distinct.index, items)]), counts
    return form.node(x, outputs=outputs, axis=axis, sorted=is_sorted).giving(*wanted[:outputs])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attrs", "wanted"),
    [
        ("OneHot", [np.float32([1.9]), np.array(3), np.float32([0, 1])], {}, [[0, 1, 0]]),
        ("OneHot", [np.int64([1]), np.int64([3]), np.float32([0, 1])], {}, [[0, 1, 0]]),
        (
            "ScatterElements",
            [np.zeros(3, bool), np.int64([1, 1]), np.ones(2, bool)],
            {"reduction": "add"},
            [0, 1, 0],
        ),
    ],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_unusual_forms_run_with_no_fallback(backend, op_type, inputs, attrs, wanted):
    assert run_node(backend, op_type, 18, *inputs, **attrs)[0].tolist() == wanted


MATRIX = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attrs", "message"),
    [
        ("ReverseSequence", [MATRIX, np.int64([1, 3, 1])], {}, "lengths from 0 to 2"),
        ("TensorScatter", [MATRIX, MATRIX, np.int64([0, -1])], {"axis": 1}, "indices from 0 to 0"),
        ("OneHot", [MATRIX, np.array(-1), MATRIX[:, 0]], {}, "one depth from 0 up"),
        ("Gather", [np.array(["a"], object), np.int64([1])], {}, "index 1 is out of range"),
        ("Concat", [np.array(["a"], object), MATRIX[0]], {"axis": 0}, "cast them to one dtype"),
        ("BitCast", [MATRIX], {"to": 10}, "one bit width"),
    ],
)
def test_invalid_inputs_are_explained(op_type, inputs, attrs, message):
    with pytest.raises(od.Error, match=message):
        run_node("cpu_ref", op_type, 26, *inputs, fallback="allow", **attrs)
