"""One graph serves every size for which its guards hold, and no other."""

import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from opdock.graph.sizes.dims import SizeScope
from opdock.graph.sizes.table import SizeTable
from support import assert_close, graphs
from support.decoders import decoder, feeding_back, step
from support.drawn_graphs import cases
from support.graphs import normal

STEPS = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "//": lambda a, b: a // b if b else a,
    "%": lambda a, b: -a % b if b else a,
    "min": min,
    "==": lambda a, b: a + 1 if a == b else b,
    "<=": lambda a, b: abs(a) if a <= b else 2,
    "range": lambda a, b: len(range(min(a, 9))),
}
THREE_SIZES = st.tuples(*[st.integers(0, 7)] * 3)


@settings(max_examples=10 * settings().max_examples)
@given(
    st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 12), st.integers(0, 12)), max_size=7),
    THREE_SIZES,
    st.lists(THREE_SIZES, max_size=20),
)
def test_where_its_guards_hold_arithmetic_on_symbols_gives_what_integers_do(program, hints, others):
    def computed(sizes):
        values = [*sizes, 4, -3]
        for name, left, right in program:
            values.append(STEPS[name](values[left % len(values)], values[right % len(values)]))
        return tuple(values)

    table = SizeTable(scope := SizeScope())
    pick = table.getter(computed([scope.add_parameter(hint, "size") for hint in hints]))
    sizes_for = table.finish()
    assert pick(sizes_for(hints)) == computed(hints)
    for sizes in [*others, tuple(hint + 1 for hint in hints), tuple(2 * hint for hint in hints)]:
        if (found := sizes_for(sizes)) is not None:
            assert pick(found) == computed(sizes)


@settings(max_examples=10 * settings().max_examples)
@given(st.lists(st.tuples(*[st.integers(0, 11)] * 4), max_size=8))
@example([(5, 2, 4, 3), (0, 2, 1, 2)])
def test_equalities_among_quotients_never_lead_in_a_circle(comparisons):
    def computed(a, b, c, d):
        values = [a, b, c, d, *reversed([b // 2, a // 2]), c // 2, (a + c) // 3, (b + d) // 3, b // 2 // 2]
        values += [a // 2 // 2, d // 2]
        return (*(int(values[i] + values[j] == values[k] + values[m]) for i, j, k, m in comparisons), *values)

    table = SizeTable(scope := SizeScope())
    pick = table.getter(computed(*[scope.add_parameter(hint, "size") for hint in (8, 8, 4, 4)]))
    sizes_for = table.finish()
    assert pick(sizes_for((8, 8, 4, 4))) == computed(8, 8, 4, 4)
    for sizes in itertools.product((8, 9), (8, 10), (4, 5), (3, 4)):
        if (found := sizes_for(sizes)) is not None:
            assert pick(found) == computed(*sizes)


def traces_of(model):
    """Return a list that gains an item for each graph that the model traces."""
    traces = []
    model._loaded.contents.executor.variants.dump = lambda text: (
        text.startswith("== as") and traces.append(text)
    )
    return traces


CONSTANTS = {
    name: np.array([value]) for name, value in {"zero": 0, "one": 1, "two": 2, "four": 4, "any": -1}.items()
}
CONSTANTS |= {
    "start": np.array(0),
    "delta": np.array(1),
    "scales": np.float32([1, 1.5]),
    "unit": np.float32(1),
    "three": np.float32(3),
}
LENGTH = "n = Shape<start=1>(x)"
# The nodes, and the most graphs that all lengths from 2 on may need.
MODELS = {
    "padding to a multiple": (
        f"{LENGTH} m = Neg(n) p = Mod(m, four) pads = Concat<axis=0>(zero, zero, zero, p) y = Pad(x, pads)",
        2,
    ),
    "halves": (f"{LENGTH} h = Div(n, two) a = Slice(x, zero, h, one) y = ReduceSum(a, one)", 2),
    "every other one backwards": ("m = Neg(two) y = Slice(x, any, far, one, m)", 2),
    "a reshape that needs a multiple": ("s = Concat<axis=0>(any, four) y = Reshape(x, s)", 2),
    "positions": (f"{LENGTH} c = Squeeze(n) r = Range(start, c, delta) f = Cast<to=1>(r) y = Add(x, f)", 1),
    "positions in floats": (
        f"{LENGTH} c = Squeeze(n) f = Cast<to=1>(c) z = Sub(unit, unit) r = Range(z, f, unit) y = Mul(x, r)",
        1,
    ),
    "a causal mask": (
        f"{LENGTH} s = Concat<axis=0>(n, n) o = Expand(unit, s) t = Trilu(o) y = MatMul(x, t)",
        1,
    ),
    "a mean by the length": (f"{LENGTH} f = Cast<to=1>(n) s = ReduceSum(x, one) y = Div(s, f)", 1),
    "a size through floats": (
        f"{LENGTH} f = Cast<to=1>(n) r = Sqrt(f) k = Cast<to=7>(r) y, at = TopK(x, k)",
        2,
    ),
    "padding to a length that is rounded up in floats": (
        f"""{LENGTH} f = Cast<to=1>(n) q = Div(f, three) c = Ceil(q) k = Cast<to=7>(c) m = Mul(k, four)
        p = Sub(m, n) pads = Concat<axis=0>(zero, one, zero, p) y = Pad(x, pads)""",
        1,
    ),
    "a resize": ('y = Resize<mode="linear">(x, , scales)', 1),
    "a branch on the length": (
        f"""{LENGTH} long = Greater(n, four) y = If(long) <then_branch = t () => (float[] a) {{ a = Neg(x) }},
        else_branch = e () => (float[] b) {{ b = Concat<axis=1>(x, x) }}>""",
        2,
    ),
    "a length from the data": ("p = Relu(x) k = NonZero(p) f = Cast<to=1>(k) y = Add(f, f)", 2),
}


@pytest.mark.parametrize("case", MODELS)
def test_a_model_that_has_run_at_other_sizes_gives_what_a_fresh_one_does(real, case):
    nodes, most_traces = MODELS[case]
    proto = graphs.model_from(
        f"(float[2,n] x) => (float[] y) {{ {nodes} }}", far=np.array([-99]), **CONSTANTS
    )
    model, oracle = opdock.onnx.load(proto, real), graphs.oracle(proto)
    traces = traces_of(model)
    for length in [8, 7, 6, 5, 4, 3, 2, 12, 33, 64, 1, 0, 9]:
        if length == 1:
            assert len(traces) <= most_traces
        inputs = {"x": np.abs(normal(2, length))}
        try:
            wanted = oracle(inputs)["y"]
        except Exception:  # ONNX Runtime's errors have no class in common
            if length:
                with pytest.raises(od.ArgumentError):
                    model.run(inputs)
            continue
        assert_close(got := model.run(inputs)["y"], wanted, 1e-5)
        np.testing.assert_array_equal(got, opdock.onnx.load(proto, real).run(inputs)["y"], strict=True)


@pytest.mark.parametrize("backend", ["cpu_ref", pytest.param("numba_fast", marks=pytest.mark.slow)])
def test_drawn_graphs_give_the_same_bits_whatever_ran_before_and_stay_well_formed(backend):
    @settings(max_examples=settings().max_examples // 2)
    @given(cases([np.float32]))
    def check(case):
        with opdock.onnx.load(case.model, device) as model:
            traces_of(model)  # a dump also verifies the graph after each pass
            for inputs, _ in case.runs:
                with opdock.onnx.load(case.model, device) as fresh:
                    for got, wanted in zip(
                        model.run(inputs).values(), fresh.run(inputs).values(), strict=True
                    ):
                        np.testing.assert_array_equal(got, wanted, strict=True)

    with od.open(backend, fallback="error") as device:
        check()


@pytest.mark.parametrize("declared", ["(float[?] a, float[?] b)", "(float[n] a, float[n] b)"])
def test_two_sizes_that_were_equal_need_not_stay_so(real, declared):
    text = f"{declared} => (float[] y, float[] z) {{ y = Neg(a)  c = Concat<axis=0>(b, a)  z = Abs(c) }}"
    model = opdock.onnx.load(graphs.model_from(text), real)
    for first, second in [(3, 3), (3, 90), (90, 3), (1, 0), (5, 5)]:
        a, b = normal(first), normal(second) + 9
        got = model.run({"a": a, "b": b})
        assert (got["y"].tolist(), got["z"].tolist()) == ((-a).tolist(), np.abs([*b, *a]).tolist())


def test_a_size_that_turns_out_to_be_one_broadcasts(real):
    model = opdock.onnx.load(
        graphs.model_from("(float[n] a, float[m] b) => (float[] y) { y = Sub(a, b) }"), real
    )
    for first, second in [(3, 3), (3, 1), (1, 4), (0, 1), (4, 4)]:
        a, b = normal(first), normal(second) * 2
        np.testing.assert_array_equal(model.run({"a": a, "b": b})["y"], a - b)
    with pytest.raises(od.ArgumentError, match=r"\[3\] and \[4\] do not broadcast"):
        model.run({"a": normal(3), "b": normal(4)})


def test_a_bound_from_the_data_is_a_symbol_too(real):
    text = "(float[9] x, int64[1] n) => (float[] y) { head = Slice(x, zero, n)  y = Neg(head) }"
    model, x = opdock.onnx.load(graphs.model_from(text, zero=[0]), real), normal(9)
    traces = traces_of(model)
    for end in [*range(2, 9), 30, -2, 0]:
        assert model.run({"x": x, "n": [end]})["y"].tolist() == (-x[:end]).tolist()
        assert len(traces) == 1 or end not in range(2, 9)


def test_a_users_shape_rule_gets_plain_integers_and_is_asked_at_each_size(real):
    def halves(x):
        assert type(x.shape[0]) is int
        return [od.TensorSpec((size,), x.dtype) for size in (x.shape[0] // 2, x.shape[0] - x.shape[0] // 2)]

    split = od.operator("HalvesInATest", shape=halves)(lambda x: (x[: len(x) // 2], x[len(x) // 2 :]))
    text = "(float[n] x) => (float[] y) { a, b = my.Halves(x)  y = Concat<axis=0>(b, a) }"
    with od.open(real.backend, fallback="allow") as device:
        model = opdock.onnx.load(graphs.model_from(text), device, operators={"my.Halves": split})
        traces = traces_of(model)
        for length in (8, 5, 21, 3):
            x = normal(length)
            assert model.run({"x": x})["y"].tolist() == np.roll(x, -(length // 2)).tolist()
            assert len(traces) == 1 + (length == 3)


def test_one_graph_serves_a_decoder_whichever_of_its_sizes_is_the_largest():
    with od.open("numba_fast", fallback="error") as device:
        model = opdock.onnx.load(decoder(), device)
        traces = traces_of(model)
        for batch, sequence, past in itertools.permutations([2, 3, 9, 40], 3):
            model.run(model.seeded_inputs(dims={"batch": batch, "sequence": sequence, "past": past}))
        assert len(traces) == 1


def test_a_sum_of_many_sizes_holds_at_other_sizes(real):
    names = [f"x{i}" for i in range(40)]
    inputs = ", ".join(f"float[?] {name}" for name in names)
    text = f"({inputs}) => (float[] y) {{ c = Concat<axis=0>({', '.join(names)})  y = Mul(c, c) }}"
    traces = traces_of(model := opdock.onnx.load(graphs.model_from(text), real))
    for period in (2, 5):
        parts = {name: normal(2 + i % period) for i, name in enumerate(names)}
        np.testing.assert_array_equal(model.run(parts)["y"], np.concatenate([*parts.values()]) ** 2)
    assert len(traces) == 1


@pytest.mark.parametrize(("shape", "wanted"), [((0, 4, 32), (0, 4, -1, 8)), ((2, 0, 32), (2, 0, -1, 8))])
def test_an_empty_batch_or_sequence_is_split_into_heads(real, shape, wanted):
    proto = graphs.model_from(
        "(float[a,b,c] x, int64[4] s) => (float[] y) { y = Reshape<allowzero=1>(x, s) }"
    )
    inputs = {"x": normal(*shape), "s": np.array(wanted)}
    assert opdock.onnx.load(proto, real).run(inputs)["y"].shape == graphs.oracle(proto)(inputs)["y"].shape


def test_compiling_ahead_keeps_every_graph_or_says_that_it_cannot(real):
    proto = graphs.model_from("(float[n] x) => (float[] y) { s = Size(x)  w = HannWindow(s)  y = Mul(x, w) }")
    traces = traces_of(model := opdock.onnx.load(proto, real))
    model.compile({"n": (2, 41)})
    for length in range(2, 42):
        model.run({"x": normal(length)})
    assert len(traces) == 40
    with pytest.raises(od.ArgumentError, match="do not fit the model's cache_bytes"):
        opdock.onnx.load(proto, real, cache_bytes=2**14).compile({"n": (2, 41)})


def test_decoding_traces_twice_and_soon_calls_no_tiling():
    with od.open("numba_fast", fallback="error") as device:
        model = opdock.onnx.load(proto := decoder(names_its_lengths=False), device)
        traces, run = traces_of(model), feeding_back(model.run, proto)
        for old, new in [(0, 5), *((old, 1) for old in range(5, 12))]:
            run(step(old, new))
        prepared = model._loaded.contents.executor.planner.prepared_calls
        before = {number for number, _ in prepared.items()}
        for old in range(12, 40):
            run(step(old, 1))
        assert len(traces) == 2
        assert len({number for number, _ in prepared.items()} - before) <= 4
