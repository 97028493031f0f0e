"""A session gives what ONNX Runtime does with the state fed back, and a step that fails changes nothing."""

import copy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from support import assert_close, graphs
from support.decoders import DEPTH, LAYERS, decoder, feeding_back, step
from support.graphs import normal
from support.interrupts import interrupt_each_point

DECODER = decoder()


def assert_decodes(session, counts, proto=DECODER, batch=1, padding=None):
    oracle, old = feeding_back(graphs.oracle(proto), proto, batch), 0
    for new in counts:
        inputs = step(old, new, batch, padding)
        got = session.run(inputs)
        assert list(got) == ["logits"]
        assert_close(got["logits"], oracle(inputs)["logits"], 2e-5)
        old += new
        assert session.length == old


def test_a_decoder_runs_on_every_backend(dev):
    assert_decodes(
        opdock.onnx.load(DECODER, dev).session(capacity=16), [3, 1, 1, 4, 1], batch=2, padding=[0, 2]
    )


@pytest.fixture(scope="module")
def fast():
    with od.open("numba_fast", fallback="error") as device:
        yield device


@pytest.mark.parametrize(("heads", "shared_heads", "names"), [(4, 2, True), (3, 3, False), (2, 1, False)])
def test_any_steps_in_a_padded_batch_and_after_a_reset(fast, heads, shared_heads, names):
    """The counts cross the edges of vectors and of the attention kernel's panels and runs of keys."""
    proto = decoder(heads, shared_heads, names_its_lengths=names)
    session = opdock.onnx.load(proto, fast).session(capacity=700)

    @settings(max_examples=settings().max_examples // 4)
    @given(st.lists(st.sampled_from([1, 1, 2, 5, 17, 65, 133]), min_size=1, max_size=5), st.data())
    def check(counts, data):
        padding = data.draw(st.lists(st.integers(0, counts[0] - 1), min_size=1, max_size=3))
        session.reset()
        assert_decodes(session, counts, proto, len(padding), padding)

    check()


def test_feeding_the_cache_back_through_run(real):
    ours, theirs = (
        feeding_back(run, DECODER) for run in (opdock.onnx.load(DECODER, real).run, graphs.oracle(DECODER))
    )
    for old, new in [(0, 600), (600, 1), (601, 3)]:  # large caches are used where they lie
        got, wanted = ours(step(old, new)), theirs(step(old, new))
        for name in wanted:
            assert_close(got[name], wanted[name], 2e-5)


def test_the_cache_is_neither_copied_nor_repeated(real):
    session = opdock.onnx.load(DECODER, real).session(capacity=64)
    session.run(step(0, 9))
    session.run(step(9, 1))
    with real.profile() as profile:
        session.run(step(10, 1))
    ran = Counter(record.name for record in profile.records)
    assert [ran[name] for name in ("Attention", "RMSNorm", "RotaryEmbedding")] == [LAYERS, LAYERS, 2 * LAYERS]
    assert [ran[name] for name in ("Concat", "Expand", "Transpose", "Softmax")] == [0] * 4
    assert ran["a copy to the host"] == 1


def test_a_prompt_does_not_depend_on_the_others_in_its_batch_or_on_an_earlier_use(real):
    session, results = opdock.onnx.load(DECODER, real).session(capacity=32), []
    for other_token in (1, 2):
        session.reset()
        for old, new in [(0, 6), (6, 1)]:
            inputs = step(old, new, 2, [2, 0])
            inputs["input_ids"][1] = inputs["input_ids"][0, : max(2 - old, 0)] = other_token
            results.append(session.run(inputs)["logits"][0, -1])
        session.run(step(7, 20, 2))
    np.testing.assert_array_equal(results[:2], results[2:])


def test_a_step_that_fails_leaves_the_cache_as_it_was(dev):
    session = opdock.onnx.load(DECODER, dev).session(capacity=8)
    oracle = feeding_back(graphs.oracle(DECODER), DECODER)
    for old, new in [(0, 5), (5, 1), (6, 2)]:
        with pytest.raises(od.ArgumentError, match="9 long, past the session's capacity of 8"):
            session.run(step(old, 9 - old))
        with pytest.raises(od.LaunchError, match="index 99 is out of range"):
            session.run(step(old, 2) | {"input_ids": [[1, 99]]})
        with pytest.raises(
            od.ArgumentError, match=f"(?s)do not broadcast.*a column for each of the {old} old and 2 new"
        ):
            session.run(step(old, 2) | {"attention_mask": np.ones((1, old + 4), int)})
        assert session.length == old
        assert_close(session.run(step(old, new))["logits"], oracle(step(old, new))["logits"], 2e-5)


def test_an_interrupted_step_is_whole_or_undone(fast):
    session = opdock.onnx.load(DECODER, fast).session(capacity=8)
    oracle = feeding_back(graphs.oracle(DECODER), DECODER)
    *_, wanted = (oracle(step(old, new))["logits"] for old, new in [(0, 3), (3, 2), (5, 2)])

    def prepare():
        session.reset()
        session.run(step(0, 3))

    def check(_):
        assert session.length in (3, 5)
        if session.length == 3:
            session.run(step(3, 2))
        assert_close(session.run(step(5, 2))["logits"], wanted, 2e-5)

    check(prepare())
    assert len(interrupt_each_point(lambda _: session.run(step(3, 2)), check, prepare=prepare, one_in=4)) > 50


def test_a_cache_can_be_read_out_and_given_to_another_session(real):
    model = opdock.onnx.load(DECODER, real)
    first, second = model.session(capacity=9), model.session(capacity=9)
    present = first.run(step(0, 4, 2), outputs=model.output_names[1:])
    assert present["present.0.key"].shape == (2, 2, 4, DEPTH)
    second.run(step(0, 2))
    past = {name.replace("present", "past_key_values"): x for name, x in present.items()}
    np.testing.assert_array_equal(
        second.run(step(4, 1, 2) | past)["logits"], first.run(step(4, 1, 2))["logits"]
    )
    assert second.length == 5


@pytest.mark.parametrize("fork", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_session_goes_on_by_itself(real, fork):
    model = opdock.onnx.load(DECODER, real)
    (first := model.session(capacity=9)).run(step(0, 4))
    sessions, tokens = [first, fork(first)], [{"input_ids": [[7]]}, {"input_ids": [[8]]}]
    for session, token in zip(sessions, tokens, strict=True):
        session.run(step(4, 1) | token)
    for session, token in zip(sessions, tokens, strict=True):
        oracle = feeding_back(graphs.oracle(DECODER), DECODER)
        *_, wanted = map(oracle, [step(0, 4), step(4, 1) | token, step(5, 1)])
        assert_close(session.run(step(5, 1))["logits"], wanted["logits"], 2e-5)
    model.close()
    assert real.memory_stats().allocated == 0


def test_a_new_batch_size_or_a_huge_capacity_is_named_as_the_cause(real):
    model = opdock.onnx.load(DECODER, real)
    (session := model.session(capacity=9)).run(step(0, 4))
    with pytest.raises(od.ArgumentError, match=r"a batch of 2, and the cache one of 1; call reset\(\)"):
        session.run(step(4, 1, 2))
    with pytest.raises(od.OutOfMemoryError, match="a smaller capacity"):
        model.session(capacity=2**40).run(step(0, 4))


def test_the_sessions_of_one_model_run_at_once(fast):
    model = opdock.onnx.load(DECODER, fast)
    with ThreadPoolExecutor(4) as threads:
        [*threads.map(lambda first: assert_decodes(model.session(64), [first] + [1] * 20), range(2, 10))]


RECURRENT = """(float[batch,4] x, float[batch,4] h) => (float[batch,4] y, float[batch,4] next) {
    m = MatMul(h, w)  s = Add(m, x)  next = Tanh(s)  y = Neg(next) }"""


def test_carry_serves_a_recurrent_state_that_starts_as_zeros_or_as_given(dev):
    proto = graphs.model_from(RECURRENT, w=normal(4, 4))
    oracle, session = graphs.oracle(proto), opdock.onnx.load(proto, dev).session(carry={"next": "h"})
    for first in ({}, {"h": normal(3, 4)}):
        session.reset()
        h = first.get("h", np.zeros((3, 4), "f4"))
        for turn in range(3):
            x = normal(3, 4) * turn
            wanted, h = oracle({"x": x, "h": h}).values()
            got = session.run({"x": x} | ({} if turn else first))
            assert list(got) == ["y"]
            assert_close(got["y"], wanted, 1e-5)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_state_shares_no_memory_with_the_callers_values(real, as_tensor):
    text = (
        "(float[2] x, float[2] last) => (float[2] y, float[2] kept) { y = Sub(x, last)  kept = Identity(x) }"
    )
    session = opdock.onnx.load(graphs.model_from(text), real).session(carry={"kept": "last"})
    x = real.zeros(2) if as_tensor else np.zeros(2, "f4")
    for value in (1, 4, 9):
        x[...] = value
        got = session.run({"x": x}, outputs=["y", "kept"])
        got["kept"][...] = -1
    assert got["y"].tolist() == [5, 5]


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ("all = Concat<axis=1>(seen, x)", [1, 2, 3]),
        ("all = Concat<axis=1>(x, seen)", [3, 2, 1]),
        ("c = Concat<axis=1>(seen, x)  all = Slice(c, last_two, end, one)", [2, 3]),
        (
            "c = Concat<axis=1>(seen, x) k = NonZero(c) z = Cast<to=1>(k) all = Slice(c, last_two, end, one)",
            [2, 3],
        ),
        (
            "n = Neg(x)  other = Concat<axis=1>(seen, n)  all = Concat<axis=1>(seen, x)  z = Abs(other)",
            [1, 2, 3],
        ),
        (
            "c = Concat<axis=1>(seen, x)  k = NonZero(c)  z = Cast<to=1>(k)  all = Concat<axis=1>(seen, x)",
            [1, 2, 3],
        ),
    ],
    ids=[
        "appended",
        "prepended",
        "a sliding window",
        "a window after a break",
        "extended twice",
        "extended after a break too",
    ],
)
def test_a_growing_state_in_any_form(real, nodes, wanted):
    outputs = "float[1,m] all, float[] y" + ", float[] z" * ("z =" in nodes)
    text = f"(float[1,1] x, float[1,n] seen) => ({outputs}) {{ {nodes}  y = Abs(all) }}"
    model = opdock.onnx.load(graphs.model_from(text, last_two=[-2], end=[99], one=[1]), real)
    session = model.session(capacity=len(wanted), carry={"all": "seen"})
    *_, last = (session.run({"x": [[value]]})["y"] for value in (1, 2, 3))
    assert last.tolist() == [wanted]
    if len(wanted) == 3:
        with pytest.raises(od.ArgumentError, match="capacity of 3"):
            session.run({"x": [[4]]})
    assert session.length == len(wanted)


GROWN_B = "b2 = Concat<axis=0>(b, x)"


@pytest.mark.parametrize(
    "nodes",
    [
        f"a2 = Concat<axis=0>(a, ones)  {GROWN_B}",
        f"n = Shape(b)  f = Cast<to=1>(n)  a2 = Concat<axis=0>(a, f)  {GROWN_B}",
        "b2 = Concat<axis=0>(a, x)  a2 = Neg(x)",
        "n = Neg(x)  b2 = Concat<axis=0>(a, x)  a2 = Concat<axis=0>(b, n)",
        "a2 = Concat<axis=0>(a, x)  b2 = Identity(a)",
        f"c = Concat<axis=0>(a, x, x, x, x)  a2 = Slice(c, last, end)  {GROWN_B}",
        f"c = Concat<axis=0>(a, b)  a2 = Slice(c, last, end)  {GROWN_B}",
    ],
    ids=["constant rows", "rows from sizes", "shifted", "swapped", "one behind", "a window", "a full window"],
)
def test_two_states_in_any_relation_follow_onnx_runtime(real, nodes):
    text = f"(float[1] x, float[m] a, float[n] b) => (float[p] a2, float[q] b2) {{ {nodes} }}"
    proto = graphs.model_from(text, ones=np.ones(1, "f4"), last=[-5], end=[99])
    session = opdock.onnx.load(proto, real).session(capacity=5, carry={"a2": "a", "b2": "b"})
    oracle, a, b = graphs.oracle(proto), normal(0), normal(0)
    for value in range(1, 6):
        a, b = oracle({"x": (x := np.float32([value])), "a": a, "b": b}).values()
        assert [each.tolist() for each in session.run({"x": x}).values()] == [a.tolist(), b.tolist()]


def test_an_axis_whose_size_another_input_tells_does_not_start_empty(real):
    def session(nodes):
        text = f"(float[n] x, float[n] h) => (float[renamed] next) {{ {nodes} }}"
        return opdock.onnx.load(graphs.model_from(text), real).session(capacity=9, carry={"next": "h"})

    adding, growing = session("next = Add(h, x)"), session("next = Concat<axis=0>(h, x)")
    assert [adding.run({"x": [1, 2]})["next"].tolist() for _ in range(2)] == [[1, 2], [2, 4]]
    with pytest.raises(od.ArgumentError, match="unclear whether it starts empty"):
        growing.run({"x": [1, 2]})
    growing.run({"x": [1, 2], "h": []})
    assert growing.run({"x": [3]})["next"].tolist() == [1, 2, 3]
    assert (adding.length, growing.length) == (0, 3)
    with pytest.raises(od.ArgumentError, match="capacity of 9"):
        growing.run({"x": [0] * 7})


def test_a_state_of_a_size_that_the_output_keeps_is_not_held_to_the_capacity(real):
    text = """(float[1] x, float[n] seen, float[frames] memory) => (float[m] all, float[frames] kept) {
        all = Concat<axis=0>(seen, x)  kept = Neg(memory) }"""
    session = opdock.onnx.load(graphs.model_from(text), real).session(
        3, carry={"all": "seen", "kept": "memory"}
    )
    with pytest.raises(od.ArgumentError, match="no other input tells its size"):
        session.run({"x": [1]})
    session.run({"x": [1], "memory": normal(50)})
    assert session.length == 1


MERGED = """(float[b,n] input_ids, float[b,e] encoded, bool[1] use_cache_branch,
    float[b,p] "past_key_values.0.decoder.key", float[b,e_out] "past_key_values.0.encoder.key")
    => (float[b,1] y, float[b,t] "present.0.decoder.key", float[b,e_out] "present.0.encoder.key") {
    y, "present.0.decoder.key", "present.0.encoder.key" = If(use_cache_branch) <
        then_branch = later () => (float[] s, float[] d, float[] placeholder) {
            d = Concat<axis=1>("past_key_values.0.decoder.key", input_ids)  placeholder = Identity(nothing)
            both = Concat<axis=1>(d, "past_key_values.0.encoder.key")  s = ReduceSum(both, one) },
        else_branch = first () => (float[] s, float[] d, float[] k) {
            d = Identity(input_ids)  k = Mul(encoded, encoded)
            both = Concat<axis=1>(d, k)  s = ReduceSum(both, one) }> }"""


def test_a_merged_decoder_keeps_the_encoders_keys_of_its_first_step(real):
    model = opdock.onnx.load(graphs.model_from(MERGED, nothing=normal(0, 1), one=[1]), real)
    session = model.session(capacity=4)
    session.compile({"b": 1, "n": 1, "e": 5, "e_out": 5})
    with pytest.raises(od.ArgumentError, match="use_cache_branch is true, but the session has no"):
        session.run({"input_ids": [[1]], "encoded": [[10] * 5], "use_cache_branch": [True]})
    for turn in range(4):
        inputs = {"input_ids": [[1]], "encoded": [[10] * 5], "use_cache_branch": [turn > 0]}
        assert (session.run(inputs)["y"].item(), session.length) == (501 + turn, 1 + turn)


@pytest.mark.parametrize(
    ("proto", "arguments", "said"),
    [
        (DECODER, {}, "grows with each step; give the most positions"),
        (DECODER, {"capacity": 0}, "capacity is 0"),
        (DECODER, {"capacity": 8.0}, "capacity is 8.0"),
        (DECODER, {"capacity": 8, "carry": {"logit": "input_ids"}}, "no output 'logit'"),
        (DECODER, {"capacity": 8, "carry": {"logits": "ids"}}, "no input 'ids'"),
        (DECODER, {"capacity": 8, "carry": {"logits": "input_ids"}}, "pair those of one dtype"),
        (graphs.model_from(RECURRENT, w=normal(4, 4)), {"capacity": 8}, "say what to carry"),
        (graphs.model_from(RECURRENT, w=normal(4, 4)), {"carry": {"y": "h", "next": "h"}}, "two outputs"),
    ],
)
def test_a_wrong_session_is_refused(proto, arguments, said):
    with pytest.raises(od.ArgumentError, match=said):
        opdock.onnx.load(proto, od.open("cpu_ref")).session(**arguments)


def test_closing_a_session_or_its_model_frees_its_memory(real):
    model = opdock.onnx.load(DECODER, real)
    first, second = model.session(capacity=2**12), model.session(capacity=2**12)
    for session in (first, second):
        session.run(step(0, 2))
    before = real.memory_stats().allocated
    first.close()
    assert before - real.memory_stats().allocated == 2 * LAYERS * 2**12 * 2 * DEPTH * 4
    with pytest.raises(od.ArgumentError, match="session is closed"):
        first.run(step(2, 1))
    model.close()
    assert real.memory_stats().allocated == 0
    with pytest.raises(od.ArgumentError, match="model is closed"):
        second.run(step(2, 1))
