"""What `Model.run` takes, how threads share a model, and compiling ahead."""

import gc
import threading
import weakref

import numpy as np
import onnx
import pytest

import opdock as od
import opdock.onnx
import support
from support import assert_close, graphs
from support.decoders import decoder, feeding_back, step
from support.graphs import normal

TWO_OUTPUTS = (
    """(float[n,4] x, int64[1] i) => (float[n,4] y, float[1,4] row) { y = Relu(x)  row = Gather(x, i) }"""
)


def test_a_model_tells_its_outputs_and_metadata_and_loads_from_bytes():
    onnx.helper.set_model_props(proto := graphs.model_from(TWO_OUTPUTS), {"author": "é"})
    data = bytearray(proto.SerializeToString())
    model = opdock.onnx.load(data, od.open("cpu_ref"))
    data[:] = bytes(len(data))
    assert isinstance(model, od.Model)
    assert {name: (x.dtype, x.shape) for name, x in model.outputs.items()} == {
        "y": (np.float32, ("n", 4)),
        "row": (np.float32, (1, 4)),
    }
    assert model.metadata == {"author": "é"}
    assert model.run({"x": [[1, -2, 3, -4]], "i": [0]})["y"].tolist() == [[1, 0, 3, 0]]


@pytest.mark.parametrize(
    ("data", "said"), [(b"model.onnx", "cut short"), (b"PK\x03\x04..", "zip"), (b"", "empty")]
)
def test_bytes_that_are_no_model_are_refused(data, said):
    with pytest.raises(od.ModelError, match=said):
        opdock.onnx.load(data, od.open("cpu_ref"))


def test_only_the_outputs_that_are_asked_for_are_computed(dev):
    model, inputs = opdock.onnx.load(graphs.model_from(TWO_OUTPUTS), dev), {"x": normal(2, 4), "i": [7]}
    assert list(model.run(inputs, outputs=["y"])) == ["y"]
    with pytest.raises(od.LaunchError, match="index 7"):
        model.run(inputs)
    assert list(model.run(inputs | {"i": [0]}, outputs=("row", "y"))) == ["row", "y"]
    for outputs, said in [
        (["z"], "no output 'z'; name one or more of 'y', 'row'"),
        ("y", "a list"),
        ([], "empty"),
    ]:
        with pytest.raises(od.ArgumentError, match=said):
            model.run(inputs, outputs=outputs)


def test_a_tensor_is_used_where_it_lies_once_its_work_is_done(dev):
    model, x = opdock.onnx.load(graphs.model_from(TWO_OUTPUTS), dev), normal(3, 4)
    copies = 2 if dev.backend == "cpu_ref" else 1  # under a checker, it goes through the host
    doubled = od.ops.add(*[dev.tensor(x)] * 2)
    with dev.profile() as profile:
        got = model.run({"x": doubled[1:], "i": [1]})
    assert_close(got["y"], np.maximum(2 * x[1:], 0), 0)
    assert [record.name for record in profile.records].count("a copy to the device") == copies
    with pytest.raises(od.ArgumentError, match="belongs to another device"):
        model.run({"x": od.open("cpu_ref").tensor(x), "i": [1]})
    with pytest.raises(od.ArgumentError, match=r"float32\[4\], but the model takes"):
        model.run({"x": doubled[0], "i": [1]})


@pytest.mark.parametrize("form", ["plain", "read-only", "unaligned", "strided"])
def test_a_large_input_is_neither_changed_nor_kept(dev, form):
    model, values = opdock.onnx.load(graphs.model_from(TWO_OUTPUTS), dev), normal(2**13, 4)
    whole = np.zeros(2 * values.size + 1, "f4")
    x = {"unaligned": whole[1 : values.size + 1], "strided": whole[:-1:2]}.get(form, whole[: values.size])
    x[:] = values.ravel()
    x.flags.writeable = form != "read-only"
    y = model.run({"x": x.reshape(-1, 4), "i": [0]})["y"]
    assert_close(y, np.maximum(values, 0), 0)
    assert_close(x, values.ravel(), 0)
    references = [weakref.ref(whole), weakref.ref(y)]
    del whole, x, y
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_values_stay_on_the_device_across_a_break_and_through_a_loop(real):
    text = """(float[64] x, int64[1] n) => (float[] y) { a = Neg(x)  head = Slice(a, zero, n)
        y = Loop(turns, "", head) <body = b (int64 i, bool go, float[m] old) => (bool on, float[m] new) {
            on = Identity(go)  new = Add(old, old) }> }"""
    model, x = opdock.onnx.load(graphs.model_from(text, zero=[0], turns=3), real), normal(64)
    with real.profile() as profile:
        assert_close(model.run({"x": x, "n": [9]})["y"], -8 * x[:9], 0)
    copies = [record.name for record in profile.records if record.kind == "copy"]
    assert copies.count("a copy to the host") == 1


@pytest.fixture
def gated():
    """Yield a model whose runs on more than one element stay in a host kernel until a gate opens."""
    entered, gate = threading.Event(), threading.Event()
    wait = od.operator("WaitInATest", shape=lambda x: x)(lambda x: x)

    @wait.implement_on_host
    @od.host_kernel
    def wait_at_the_gate(task, x):
        if x.size > 1:
            entered.set()
            assert gate.wait(60)
        return x

    with od.open("numba_fast") as device:
        proto = graphs.model_from(
            "(float[n] x) => (float[] y) { t = my.Wait(x)  y = Mul(t, w) }", w=np.float32(2)
        )
        yield opdock.onnx.load(proto, device, operators={"my.Wait": wait}), entered, gate
        gate.set()


def test_a_short_run_passes_a_long_one_and_closing_waits_for_that(gated):
    (model, entered, gate), results = gated, []
    long = threading.Thread(target=lambda: results.append(model.run({"x": [1, 2]})["y"].tolist()))
    long.start()
    assert entered.wait(60)
    assert model.run({"x": [5]})["y"].tolist() == [10]
    assert not results
    threading.Timer(0.05, gate.set).start()
    model.close()
    assert gate.is_set()
    long.join()
    assert results == [[2, 4]]


def test_a_run_that_times_out_is_cancelled_and_the_next_one_works(gated):
    model, _, gate = gated
    with pytest.raises(od.TimeoutError, match=r"timeout of 0\.05 s"):
        model.run({"x": [1, 2]}, timeout=0.05)
    assert model.run({"x": [5]}, timeout=30)["y"].tolist() == [10]
    gate.set()
    assert model.run({"x": [3, 4]}, timeout=60)["y"].tolist() == [6, 8]
    with pytest.raises(od.ArgumentError, match="timeout is 0"):
        model.run({"x": [5]}, timeout=0)


def test_a_timeout_ends_a_loop_without_end(real):
    text = """(float x) => (float y) { y = Loop("", "", x)
        <body = b (int64 i, bool go, float a) => (bool on, float b) {
            on = Identity(go)  b = Identity(a) }> }"""
    with pytest.raises(od.TimeoutError):
        opdock.onnx.load(graphs.model_from(text), real).run({"x": 1}, timeout=0.05)


def compiled_state(model):
    variants = model._loaded.contents.executor.variants.by_entry.values()
    return {each.key for each in model.binaries}, {variant for each in variants for variant in each}


def test_after_compiling_ahead_no_run_traces_or_loads_a_kernel():
    with od.open("numba_fast", fallback="error") as device:
        model = opdock.onnx.load(proto := decoder(names_its_lengths=False), device)
        model.compile({"batch": 1, "sequence": (1, 20), "s0key": range(41)})
        session = model.session(capacity=40)
        session.compile({"batch": 1, "sequence": (1, 20)})
        before = compiled_state(model)
        for counts in [(1, 1, 1, 20, 1), (20, 3, 16)]:
            run, old = feeding_back(model.run, proto), 0
            session.reset()
            for new in counts:
                assert_close(session.run(step(old, new))["logits"], run(step(old, new))["logits"], 1e-5)
                old += new
        assert compiled_state(model) == before


def test_compiling_ahead_reaches_past_a_break():
    text = "(float[n] x) => (float[] y) { k = NonZero(x)  f = Cast<to=1>(k)  y = ReduceSum(f) }"
    with od.open("numba_fast", fallback="error") as device:
        model = opdock.onnx.load(graphs.model_from(text), device)
        model.compile({"n": (1, 50_000)})
        binaries, _ = compiled_state(model)
        for length in (3, 700, 49_999):
            assert_close(
                model.run({"x": np.ones(length, "f4")})["y"].ravel(), np.float32([sum(range(length))]), 1e-6
            )
        assert compiled_state(model)[0] == binaries


@pytest.mark.parametrize(
    ("dims", "said"),
    [
        ({}, "'n' of input 'x' has no range"),
        ({"m": 3}, "no dimension 'm'; it has: n"),
        ({"n": (5, 2)}, "ascending"),
    ],
)
def test_wrong_ranges_are_refused(dims, said):
    with pytest.raises(od.ArgumentError, match=said):
        opdock.onnx.load(graphs.model_from(TWO_OUTPUTS), od.open("cpu_ref")).compile(dims)


def test_a_decoders_seeded_mask_fits_its_cache_and_its_tokens(real):
    model = opdock.onnx.load(decoder(), real)
    for dims in ({}, {"total": 10}):
        inputs = model.seeded_inputs(dims={"sequence": 4, "past": 6} | dims)
        assert inputs["attention_mask"].tolist() == [[1] * 10]
    with pytest.raises(od.ArgumentError, match="input_ids"):
        model.run(model.seeded_inputs(shapes={"input_ids": [4]}))


def test_open_takes_the_number_of_threads(real):
    with od.open(real.backend, threads=3) as device:
        assert device.info.cores == 3
        assert od.ops.reduce_sum(device.ones(2**17)).item() == 2**17
    for wrong in (0, 2.0, True, 1025):
        with pytest.raises(od.ArgumentError, match="threads is"):
            od.open(real.backend, threads=wrong)
    with pytest.raises(od.UnsupportedError, match="cannot choose its threads"):
        od.open("bare", threads=2)


def test_the_dump_shows_the_graph_after_each_pass(tmp_path):
    text = "(float[n,4] x) => (float[] y) { p = MatMul(x, w)  y = Relu(p) }"
    proto = graphs.model_from(text, w=normal(4, 4))
    proto.graph.node[1].name = "two\nlines"
    onnx.save(proto, path := tmp_path / "m.onnx")
    traced, later = support.command("run", str(path), "--dump-graph", "--dim=n=5").split(
        "== after fuse_epilogues\n"
    )
    assert '%1: float32[n, 4] = Relu(%0)  # "two\\nlines"' in traced
    assert "== after match_attention: no change" in traced
    assert "%0: float32[n, 4] = MatMul(%x, @w: float32[4, 4], activation='relu')" in later
