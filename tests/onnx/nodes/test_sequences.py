"""Sequences and optionals."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import opdock as od
import opdock.onnx
from support import graphs
from support.nodes import TENSOR_DTYPES, axes, node_test, shapes, tensors

WITH_STRINGS = *TENSOR_DTYPES, "object"


def sequences(dtype, min_size=0):
    return st.lists(tensors(dtype, shapes(max_rank=2)), min_size=min_size, max_size=4)


def positions(first, last):
    return st.builds(np.array, st.integers(first, last), st.sampled_from([np.int64, np.int32]))


def run(text, inputs, opset=17):
    with od.open("cpu_ref", fallback="allow") as device:
        return opdock.onnx.load(graphs.model_from(text, opset), device).run(inputs)


@node_test("SequenceEmpty")
def test_empty(draw, form):
    return form.node(dtype=draw(st.sampled_from([None, helper.np_dtype_to_tensor_dtype(form.dtype)]))).giving(
        []
    )


@node_test("SequenceConstruct", dtypes=WITH_STRINGS)
def test_construct(draw, form):
    items = draw(sequences(form.dtype, min_size=1))
    return form.node(*items).giving(items)


@node_test("SequenceLength", dtypes=WITH_STRINGS)
def test_length(draw, form):
    items = draw(sequences(form.dtype))
    return form.node(items).giving(np.int64(len(items)))


@node_test("SequenceAt", dtypes=WITH_STRINGS)
def test_at(draw, form):
    items = draw(sequences(form.dtype, min_size=1))
    position = draw(positions(-len(items), len(items) - 1))
    return form.node(items, position).giving(items[position])


@node_test("SequenceInsert", dtypes=WITH_STRINGS)
def test_insert(draw, form):
    *items, item = draw(sequences(form.dtype, min_size=1))
    position, wanted = draw(st.none() | positions(-len(items), len(items))), list(items)
    wanted.insert(len(items) if position is None else position, item)
    return form.node(items, item, position).giving(wanted)


@node_test("SequenceErase", dtypes=WITH_STRINGS)
def test_erase(draw, form):
    items = draw(sequences(form.dtype, min_size=1))
    position, wanted = draw(st.none() | positions(-len(items), len(items) - 1)), list(items)
    del wanted[-1 if position is None else position]
    return form.node(items, position).giving(wanted)


@node_test("SplitToSequence", dtypes=WITH_STRINGS)
def test_split(draw, form):
    x = draw(tensors(form.dtype, shapes(min_rank=1)))
    axis, keepdims = draw(st.none() | axes(x.ndim)), draw(st.sampled_from([None, 0, 1]))
    size = x.shape[axis or 0]
    cuts = st.lists(st.integers(0, size), max_size=3).map(lambda cuts: np.diff([0, *sorted(cuts), size]))
    split = draw(st.none() | positions(1, 6) | cuts)
    if split is None:
        indices = [index if keepdims == 0 else [index] for index in range(size)]
    elif split.ndim == 0:
        indices = [range(size)[start : start + split] for start in range(0, size, split)]
    else:
        indices = [range(end - length, end) for length, end in zip(split, split.cumsum(), strict=True)]
    parts = [np.asarray(x.take(np.array(each, int), axis or 0), x.dtype) for each in indices]
    is_squeezed = keepdims == 0 and split is not None and split.ndim == 0
    departure = "it applies keepdims to a scalar split" if is_squeezed else None
    return form.node(x, split, axis=axis, keepdims=keepdims).giving(parts, unlike_runtime=departure)


@node_test("ConcatFromSequence", dtypes=WITH_STRINGS)
def test_concat(draw, form):
    new_axis = draw(st.sampled_from([None, 0, 1]))
    whole = draw(tensors(form.dtype, shapes(min_rank=1, min_side=1)))
    axis = draw(axes(whole.ndim))
    if new_axis:
        items = [np.asarray(whole.take(index, axis), whole.dtype) for index in range(whole.shape[axis])]
    else:
        items = np.array_split(whole, draw(st.integers(1, 4)), axis)
    return form.node(items, axis=axis, new_axis=new_axis).giving(whole)


@node_test("SequenceMap", dtypes=["float32", "int64"], examples=0.5)
def test_map(draw, form):
    items = draw(sequences(form.dtype))
    other = draw(st.just([item[..., None] for item in items]) | tensors(form.dtype, ()))
    kind = "float" if form.dtype == np.float32 else "int64"
    text = f"({kind}[] a, {kind}[] b) => ({kind}[] c, {kind}[] d) {{ c = Neg(a)  d = Add(b, b) }}"
    others = other if isinstance(other, list) else [other] * len(items)
    node = form.node(items, other, outputs=2, body=graphs.model_from(text).graph)
    return node.giving([-item for item in items], [item + item for item in others])


@node_test(
    "Optional", "OptionalGetElement", "OptionalHasElement", opsets=[18, 28], dtypes=["float32", "object"]
)
def test_optionals_that_hold_something(draw, form):
    value = draw(tensors(form.dtype, shapes()) | sequences(form.dtype, min_size=1))
    return form.node(value).giving(np.True_ if form.op_type == "OptionalHasElement" else value)


def test_an_empty_optional_has_no_element():
    text = "(optional(float[1]) x) => (bool y) { y = OptionalHasElement(x) }"
    assert [run(text, {"x": x}, 15)["y"] for x in (None, np.float32([0]))] == [False, True]
    with pytest.raises(od.ArgumentError, match="optional is empty"):
        run("(optional(float[1]) x) => (float[1] y) { y = OptionalGetElement(x) }", {}, 15)


def test_a_map_reads_weights_inputs_and_sequences_of_the_graph_around_it():
    text = """(float[2] x) => (float[4] y) <float[2] k = {3, 4}, int64 last = {-1}> {
        n = Neg(x)  s = SequenceConstruct(x, n)
        t = SequenceMap<body = b (float[2] e) => (float[2] o) {
            l = SequenceAt(s, last)  p = Mul(e, k)  o = Sum(p, n, l, x) }>(s)
        y = ConcatFromSequence<axis=0>(t) }"""
    assert run(text, {"x": np.float32([1, 2])})["y"].tolist() == [2, 6, -4, -10]


@given(st.data())
def test_no_edit_changes_a_sequence_that_another_value_holds(data):
    wanted, nodes = [[0]], []
    for number in range(1, data.draw(st.integers(2, 9))):
        source = data.draw(st.just(number - 1) | st.integers(0, number - 1))
        items = list(wanted[source])
        if items and data.draw(st.integers(0, 2)) == 2:
            del items[position := data.draw(st.sampled_from([-1, 0, len(items) // 2]))]
            edit = f"SequenceErase(s{source}, p{number})"
        else:
            items.insert(position := data.draw(st.sampled_from([len(items), len(items), 0])), number)
            edit = f"SequenceInsert(s{source}, c{number}, p{number})"
        nodes += (
            f"p{number} = Constant<value_int={position}>()",
            f"c{number} = Constant<value_int={number}>()",
        )
        nodes.append(f"s{number} = {edit}")
        wanted.append(items)
    outputs = ", ".join(f"seq(int64) s{number}" for number in range(len(wanted)))
    first = [np.array(0)]
    got = run(f"(seq(int64) s0) => ({outputs}) {{ {' '.join(nodes)} }}", {"s0": first})
    assert list(got.values()) == wanted
    assert first == [0]
    assert len({id(item) for items in got.values() for item in items}) == sum(map(len, wanted))


@pytest.mark.parametrize(
    ("edit", "change"),
    [
        ("new = SequenceInsert(old, p)", 1),
        ("n = SequenceLength(old)  s = SequenceInsert(old, p, n)  new = SequenceErase(s, zero)", 0),
        ("new = SequenceErase(old)", -1),
    ],
)
def test_a_loop_edits_the_ends_of_a_sequence_without_copying_it(edit, change):
    """The memory that each turn needs at its peak stands for its work: a copy takes 8 bytes an element."""
    length, growths = 10_000, []

    @od.operator("Probe", shape=lambda x: x)
    def probe(x):
        current, peak = tracemalloc.get_traced_memory()
        growths.append(peak - current)
        tracemalloc.reset_peak()
        return x

    proto = graphs.model_from(f"""(float[n] x, int64 turns) => (int64 count) <int64 zero = {{0}}> {{
        parts = SplitToSequence(x)
        all = Loop(turns, "", parts) <
          body = b (int64 i, bool c, seq(float) old) => (bool d, seq(float) new) {{
            f = Cast<to=1>(i)  p = test.Probe(f)  d = Equal(p, p)  {edit} }}>
        count = SequenceLength(all) }}""")
    proto.opset_import.append(helper.make_opsetid("test", 1))
    with od.open("cpu_ref", fallback="allow") as device:
        model = opdock.onnx.load(proto, device, operators={"test.Probe": probe})
        tracemalloc.start()
        try:
            results = model.run({"x": np.zeros(length, np.float32), "turns": np.array(30)})
        finally:
            tracemalloc.stop()
    assert results["count"] == length + 30 * change
    assert len(growths) >= 30
    assert np.median(growths) < 4 * length


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = SequenceAt(s, two)", "position is 2, and its sequence has 1 tensors; give one from -1 to 0"),
        ("y = SequenceInsert(s, x, two)", "give one from -1 to 1"),
        ("y = SequenceInsert(s, two)", "mix float32 and int64"),
        ("e = SequenceEmpty()  y = SequenceErase(e)", "insert a tensor first"),
        ("e = SequenceEmpty()  y = ConcatFromSequence<axis=0>(e)", "sequence is empty"),
        ("y = SequenceLength(x)", "no sequence"),
        ("y = SplitToSequence(x, lengths)", "add up to 3"),
    ],
)
def test_a_bad_position_or_element_is_refused(nodes, message):
    weights = "<int64 two = {2}, int64[2] lengths = {1, 1}>"
    with pytest.raises(od.Error, match=message):
        run(
            f"(float[3] x) => (float[] y) {weights} {{ s = SequenceConstruct(x)  {nodes} }}", {"x": [1, 2, 3]}
        )
