"""A model that is saved in one file runs as the ONNX model does, wherever it is loaded."""

import errno
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import models
import opdock as od
import opdock.onnx
import support
from support import assert_close, decoders, graphs
from support.graphs import normal

DENSE = "(float[n,m,500] x) => (float[n,m,1024] y) { a = MatMul(x, w)  b = Add(a, c)  y = Softmax(b) }"


def dense(scale=0.1):
    return graphs.model_from(DENSE, w=scale * normal(500, 1024), c=normal(1024))


def saved(proto, path, backend="numba_fast", **options):
    with od.open(backend, fallback="allow") as device:
        opdock.onnx.load(proto, device, **options).save(path)
    return path


@pytest.fixture(scope="module")
def dense_file(tmp_path_factory):
    path = saved(dense(), tmp_path_factory.mktemp("saved") / "dense.opdock")
    assert "2,048,000 are packed" in support.command("inspect", path)
    return path


@pytest.fixture
def fast():
    with od.open("numba_fast", fallback="error") as device:
        yield device


def assert_runs_as(model, proto, inputs, tolerance=1e-5):
    got, wanted = model.run(inputs), graphs.oracle(proto)(inputs)
    assert [*got] == [*wanted]
    for name in wanted:
        assert_close(got[name], wanted[name], tolerance)


def first_launches(model, inputs):
    with model.device.profile() as profile:
        model.run(inputs)
    return [record.name for record in profile.records]


IN_A_NEW_PROCESS = """if True:
    import logging, sys, numpy as np, opdock as od
    logging.basicConfig(level=logging.INFO, stream=sys.stdout)
    model = od.load_model(sys.argv[1], od.open("numba_fast", fallback="error"))
    {}
    print([name for name in ("onnx", "numba", "google.protobuf", "pydantic") if name in sys.modules])
"""


def run_with_nothing_else(tmp_path, path, statement):
    """Run a statement on a model in a new process, which must neither compile nor import a compiler."""
    program = IN_A_NEW_PROCESS.format(statement)
    assert support.output_of("-c", program, path, cwd=tmp_path, OPDOCK_CACHE_DIR=tmp_path / "empty") == "[]\n"
    assert not (tmp_path / "empty").exists()


def test_it_runs_at_any_shape_with_no_cache_no_onnx_and_no_numba(dense_file, tmp_path):
    inputs = [normal(*shape, 500) for shape in ((1, 1), (1, 7), (3, 1), (5, 130), (0, 4))]
    np.savez(tmp_path / "in.npz", *inputs)
    statement = "np.savez('out.npz', *(model.run({'x': x})['y'] for x in np.load('in.npz').values()))"
    run_with_nothing_else(tmp_path, dense_file, statement)
    for x, y in zip(inputs, np.load(tmp_path / "out.npz").values(), strict=True):
        assert_close(y, graphs.oracle(dense())({"x": x})["y"], 1e-5)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_session_needs_nothing_else_either(tmp_path, batch):
    proto, steps = decoders.decoder(), [(0, 5), (5, 1), (6, 1), (7, 40), (47, 1)]
    for number, step in enumerate(steps):
        np.savez(tmp_path / f"{number}.npz", **decoders.step(*step, batch))
    statement = (
        "session = model.session(64); "
        f"np.savez('out.npz', *(session.run(np.load(f'{{n}}.npz'))['logits'] for n in range({len(steps)})))"
    )
    run_with_nothing_else(tmp_path, saved(proto, tmp_path / "decoder.opdock"), statement)
    oracle = decoders.feeding_back(graphs.oracle(proto), proto, batch)
    for step, logits in zip(steps, np.load(tmp_path / "out.npz").values(), strict=True):
        assert_close(logits, oracle(decoders.step(*step, batch))["logits"], 1e-5)


def test_it_keeps_the_interface(tmp_path):
    text = "(float[n,2] x, float[2] w) => (float[n,2] y, float[] z) { y = Add(x, w)  z = Neg(x) }"
    proto = graphs.model_from(text, w=normal(2))
    helper.set_model_props(proto, {"ключ": 'a "value"\n'})
    old, new = opdock.onnx.load(proto), od.load_model(saved(proto, tmp_path / "m", "cpu_ref"))
    assert (new.inputs, new.outputs, new.metadata) == (old.inputs, old.outputs, {"ключ": 'a "value"\n'})
    assert_runs_as(new, proto, {"x": normal(3, 2)})
    assert_runs_as(new, proto, {"x": normal(1, 2), "w": np.ones(2, "f4")})
    assert [*new.run({"x": normal(3, 2)}, outputs=["z"])] == ["z"]


# Weights


def exact_in_bfloat16(array):
    return (array.view(np.uint32) & 0xFFFF0000).view(np.float32)


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def with_weights(op_type, x, *weights, **attrs):
    return graphs.one_node(op_type, x, *weights, **attrs), {"x": x}


def in_blocks(bits):
    attrs = {"K": 1024, "N": 1020, "bits": bits, "block_size": 32, "domain": "com.microsoft"}
    weights = integers(np.uint8, 1020, 32, 4 * bits), normal(1020, 32) / 2**bits
    proto, inputs = with_weights("MatMulNBits", normal(2, 1024), *weights, **attrs)
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return proto, inputs


def on_bytes(op_type, x, w):
    proto, inputs = with_weights(op_type, x // 2, w)  # larger bytes saturate in ONNX Runtime without VNNI
    proto.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
    return proto, inputs


PACKED = {
    "matrix": lambda: with_weights("MatMul", normal(3, 500), normal(500, 1020)),
    "batch": lambda: with_weights("MatMul", normal(2, 3, 500), normal(2, 500, 510)),
    "transposed": lambda: with_weights("Gemm", normal(3, 500), normal(1020, 500), transB=1),
    "bfloat16": lambda: with_weights("MatMul", normal(3, 500), exact_in_bfloat16(normal(500, 1020))),
    "filters": lambda: with_weights("Conv", normal(1, 100, 6, 6), normal(510, 100, 3, 2)),
    "int8": lambda: on_bytes("MatMulInteger", integers(np.uint8, 3, 2050), integers(np.int8, 2050, 1020)),
    "uint8": lambda: on_bytes(
        "ConvInteger", integers(np.uint8, 1, 333, 4, 4), integers(np.uint8, 510, 333, 3, 3)
    ),
    "4 bits": lambda: in_blocks(4),
    "8 bits": lambda: in_blocks(8),
}


@pytest.mark.parametrize("kind", PACKED)
def test_packed_weights_are_stored_once_and_serve_any_backend(kind, tmp_path, fast):
    proto, inputs = PACKED[kind]()
    path = saved(proto, tmp_path / "m.opdock")
    assert path.stat().st_size < 1.2 * proto.ByteSize()
    here = od.load_model(path, fast)
    assert "TransData" not in first_launches(here, inputs)
    assert_runs_as(here, proto, inputs)
    with od.open("cpu_ref") as other:
        np.testing.assert_equal(
            od.load_model(path, other).run(inputs), opdock.onnx.load(proto, other).run(inputs)
        )


def test_weights_that_padding_would_blow_up_are_stored_plain(tmp_path, fast):
    proto, inputs = with_weights("MatMul", normal(2, 100_000), normal(100_000, 3))
    assert saved(proto, tmp_path / "m.opdock").stat().st_size < 1.2 * proto.ByteSize()
    assert_runs_as(od.load_model(tmp_path / "m.opdock", fast), proto, inputs, 1e-4)


def test_weights_are_the_files_own_pages_which_processes_share(tmp_path):
    text = "(int64[n] x) => (float[n,4096] y) { a = Gather(table, x)  y = MatMul(a, w) }"
    path = saved(
        graphs.model_from(text, table=normal(4096, 2048), w=normal(2048, 4096)), tmp_path / "m.opdock"
    )
    statement = (
        "private = lambda: int(open('/proc/self/status').read().split('RssAnon:')[1].split()[0]) * 1024; "
        "before = private(); model.run({'x': np.arange(3)}); assert private() - before < 2**24"
    )
    run_with_nothing_else(tmp_path, path, statement)


@pytest.mark.parametrize("variables", [{"OPDOCK_VECTOR_WIDTH": "4"}, {"OPDOCK_CHECK": "bounds"}])
def test_another_kind_of_device_packs_and_compiles_again(dense_file, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with od.open("numba_fast", fallback="error") as device:
        assert_runs_as(model := od.load_model(dense_file, device), dense(), {"x": normal(2, 3, 500)})
        assert model.binaries
        assert not any(each.binary.origin for each in model.binaries)


@pytest.mark.parametrize("backend", ["cpu_ref", "opaque", "numba_fast"])
def test_a_loaded_model_can_be_saved_again_from_any_backend(dense_file, tmp_path, fast, backend):
    with od.open(backend, fallback="allow") as device:
        od.load_model(dense_file, device).save(tmp_path / "again.opdock")
    assert_runs_as(od.load_model(tmp_path / "again.opdock", fast), dense(), {"x": normal(2, 3, 500)})


# Nodes


def test_control_flow_functions_and_fallbacks_need_no_onnx(tmp_path):
    text = """(float[n,3] x, bool flag, int64 turns) => (float[] y, int64[] places, float[] steps) {
        a = If(flag) <then_branch = yes () => (float[] b) { b = Mish(x) },
                      else_branch = no () => (float[] c) { c = Softsign(x) }>
        y, steps = Loop(turns, flag, a) <body = turn (int64 i, bool go, float[] old) => (
            bool more, float[] new, float[] step) { more = Identity(go)  new = Atan(old)  step = Neg(old) }>
        places = NonZero(y)
    }"""
    proto = graphs.model_from(text, opset=18)
    program = """if True:
        import sys, numpy as np, opdock as od
        model = od.load_model("m.opdock", od.open(fallback="allow"))
        for flag in (True, False):
            x = np.arange(12, dtype="f4").reshape(4, 3) - 5
            np.savez(f"{flag}.npz", x=x, **model.run({"x": x, "flag": np.array(flag), "turns": np.array(2)}))
        assert "onnx" not in sys.modules
    """
    saved(proto, tmp_path / "m.opdock", "cpu_ref")
    support.output_of("-c", program, cwd=tmp_path)
    for flag in (True, False):
        got = np.load(tmp_path / f"{flag}.npz")
        wanted = graphs.oracle(proto)({"x": got["x"], "flag": np.array(flag), "turns": np.array(2)})
        assert_close(got["y"], wanted["y"], 1e-6)
        assert got["places"].tolist() == wanted["places"].tolist()
        assert got["steps"].shape == (2 * flag, 4, 3)


@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        (
            """(float[] x) => (float[] y) { y = Attention<softcap=2.0>(x, x, x) }""",
            {"x": normal(1, 2, 3, 4)},
        ),
        (
            """(float[2,3] x, int64 turns) => (float[] y) {
                y = Loop(turns, yes) <body = turn (int64 i, bool go) => (bool more, float[] step) {
                    more = Identity(go)  step = RandomNormalLike(x) }>
            }""",
            {"x": normal(2, 3), "turns": np.array(0)},
        ),
    ],
)
def test_what_saving_did_not_meet_is_asked_of_onnx(tmp_path, text, inputs):
    proto = graphs.model_from(text, opset=23, yes=np.array(True))
    got = od.load_model(saved(proto, tmp_path / "m.opdock", "cpu_ref")).run(inputs)
    np.testing.assert_array_equal(got["y"], opdock.onnx.load(proto).run(inputs)["y"], strict=True)
    assert got["y"].ndim > 2


def test_made_up_inputs_are_small_and_their_failures_do_not_stop_saving(tmp_path):
    many_axes = graphs.model_from("(float[a,b,c,d,e,f] x) => (int64[] y) { y = NonZero(x) }")
    with od.open("cpu_ref") as device:
        opdock.onnx.load(many_axes, device).save(tmp_path / "m.opdock")
        assert device.memory_stats().peak_allocated < 2**26
    text = "(int8[2,3] x, float[k] scale) => (float[] y) { y = DequantizeLinear(x, scale, zero) }"
    proto = graphs.model_from(text, zero=np.zeros(3, "i1"))
    model = od.load_model(saved(proto, tmp_path / "m.opdock", "cpu_ref"))
    assert_runs_as(model, proto, {"x": integers(np.int8, 2, 3), "scale": normal(3)})


def test_saving_ends_though_a_loop_would_not_on_made_up_inputs(tmp_path):
    text = """(float[1] x) => (float[1] y) {
        y = Loop(, yes, x) <body = turn (int64 i, bool go, float[1] old) => (bool[1] more, float[1] new) {
            new = Add(old, x)  more = Less(new, limit) }>
    }"""
    proto = graphs.model_from(text, yes=True, limit=np.float32(1e9))
    model = od.load_model(saved(proto, tmp_path / "m.opdock"))
    assert model.run({"x": np.array([4e8], "f4")})["y"].tolist() == [np.float32(1.2e9)]


def test_saving_draws_none_of_the_models_random_numbers(tmp_path):
    proto = graphs.model_from("(float[3] x) => (float[3] y) { y = RandomNormalLike<seed=1.0>(x) }")
    with od.open(fallback="allow") as device:
        model, untouched = opdock.onnx.load(proto, device), opdock.onnx.load(proto, device)
        model.save(tmp_path / "m.opdock")
        np.testing.assert_equal(*(each.run({"x": normal(3)}) for each in (model, untouched)))


def test_a_node_that_prevents_saving_is_named(tmp_path):
    proto = graphs.model_from("(float[2,2] x) => (float y) { a = Neg(x)  y = Det(a) }")
    with pytest.raises(od.UnsupportedError, match=r"cannot be saved because of node 'y' \(Det\)"):
        saved(proto, tmp_path / "m.opdock")
    assert not [*tmp_path.iterdir()]


def test_a_users_operator_is_found_by_its_op_type(tmp_path):
    @od.operator("TripleInAFile", shape=lambda x: od.TensorSpec(x.shape, x.dtype))
    def triple(x):
        return 3 * x

    proto = graphs.model_from("(float[n] x) => (float[n] y) { y = my.Thrice(x) }")
    saved(proto, tmp_path / "m.opdock", "cpu_ref", operators={"my.Thrice": triple})
    assert od.load_model(tmp_path / "m.opdock").run({"x": [1.0, 2.0]})["y"].tolist() == [3, 6]
    refused = support.python("-m", "opdock", "run", tmp_path / "m.opdock")
    assert "node 'y' (Thrice) of the saved model needs the operator 'TripleInAFile'" in refused.stderr


def test_a_model_that_takes_no_made_up_size_says_that_it_must_run_first(tmp_path, fast):
    proto = graphs.model_from("(float[n,k] x) => (float[n,4] y) { y = MatMul(x, w) }", w=normal(13, 4))
    model = opdock.onnx.load(proto, fast)
    with pytest.warns(UserWarning, match="will lack some of the model's kernels.*Run it once"):
        model.save(tmp_path / "m.opdock")
    assert_runs_as(od.load_model(tmp_path / "m.opdock", fast), proto, {"x": normal(2, 13)})
    model.run({"x": normal(2, 13)})
    model.save(tmp_path / "m.opdock")
    run_with_nothing_else(tmp_path, "m.opdock", "model.run({'x': np.ones((50, 13), 'f4')})")


# The file while it is in use


@pytest.fixture
def in_use(dense_file, tmp_path, fast):
    """A model that has run, and the path of the file that it has mapped."""
    model = od.load_model(path := Path(shutil.copy(dense_file, tmp_path)), fast)
    model.run({"x": normal(2, 3, 500)})
    return model, path


@pytest.mark.parametrize(
    "change",
    [
        lambda model, path: model.save(path),
        lambda model, path: saved(dense(scale=1), path),
        lambda model, path: path.unlink(),
        lambda model, path: os.utime(path, (1, 1)),
    ],
)
def test_the_loaded_weights_stay_whole(in_use, change):
    change(*in_use)
    for shape in ((2, 3), (1, 1)):
        assert_runs_as(in_use[0], dense(), {"x": normal(*shape, 500)})


@pytest.mark.parametrize("size", [None, 100])
def test_a_file_that_is_written_over_in_place_gives_an_error_and_no_result(in_use, size):
    model, path = in_use
    path.write_bytes(saved(dense(scale=1), path.with_name("other.opdock")).read_bytes()[:size])
    with pytest.raises(od.ModelError, match="written over after the model was loaded"):
        model.run({"x": normal(2, 3, 500)})


def test_a_full_disk_leaves_the_old_file(in_use, monkeypatch, fast):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _, path = in_use
    model = opdock.onnx.load(dense(scale=1), fast)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(od.ArgumentError, match="No space left"):
        model.save(path)
    assert [*path.parent.iterdir()] == [path]
    assert_runs_as(od.load_model(path, fast), dense(), {"x": normal(1, 2, 500)})


def test_no_other_file_is_lost_and_only_its_owner_may_write_the_code(tmp_path):
    onnx.save(dense(), path := tmp_path / "m.onnx")
    with pytest.raises(od.ArgumentError, match="is not a saved model, so it would be lost"):
        saved(path, path, "cpu_ref")
    with pytest.raises(od.ArgumentError, match="name a file in a writable folder"):
        saved(path, tmp_path / "missing" / "m.opdock", "cpu_ref")
    assert not saved(path, tmp_path / "m.opdock", "cpu_ref").stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)


# The command line


@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast"])
def test_build_inspect_and_run(tmp_path, backend):
    onnx.save(dense(), tmp_path / "m.onnx")
    support.command(
        "build", tmp_path / "m.onnx", "--output", path := tmp_path / "m.opdock", "--backend", backend
    )
    shown = support.command("inspect", renamed := path.rename(tmp_path / "no suffix"))
    assert all(x in shown for x in ("format version 1", "x float32[n, m, 500]", "MatMul x1"))
    assert ("binaries for numba_fast" in shown) == (backend == "numba_fast")
    np.save(tmp_path / "x.npy", x := normal(2, 5, 500))
    arguments = "run", renamed, "--input", "x.npy", "--output", "y.npz", "--backend", backend
    done = support.python("-X", "importtime", "-m", "opdock", *arguments, cwd=tmp_path)
    assert not {"onnx", "numba"} & {*done.stderr.split()}
    assert_close(np.load(tmp_path / "y.npz")["y"], graphs.oracle(dense())({"x": x})["y"], 1e-5)


# Real models


@pytest.mark.slow
@pytest.mark.parametrize("file", ["onnx/model.onnx", "onnx/model_quantized.onnx"])
def test_minilm(download, file, tmp_path, fast):
    original = download(models.MINILM_REPOSITORY, file)
    path = saved(original, tmp_path / "minilm.opdock")
    assert path.stat().st_size < 1.2 * original.stat().st_size
    sizes = [(1, 1), (1, 2), (1, 9), (4, 1), (3, 3), (2, 128), (1, 512), (40, 17)]
    statement = f"[model.run(dict.fromkeys(model.inputs, np.ones(shape, int))) for shape in {sizes}]"
    run_with_nothing_else(tmp_path, path, statement)
    inputs = models.minilm_inputs(2, 19, padded=True)
    np.testing.assert_equal(
        od.load_model(path, fast).run(inputs), opdock.onnx.load(original, fast).run(inputs)
    )
