"""`InferenceSession` against ONNX Runtime's own."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, parser

import models
import opdock as od
import support
from opdock.onnx import InferenceSession
from support import graphs

MIXED = """
    <ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3], producer_name: "maker", domain: "a.b",
     model_version: 7, doc_string: "about it", metadata_props: ["key": "välue"]>
    mixed (float[N,?,3] x, float[] unranked, float[2] w, string[K] words, seq(int64[]) list)
        => (float[?,?,?] y, float[] z, float[A,B,C] q, seq(float[]) parts, float[2] doubled, string[K] same,
            int64 count, seq(map(int64,float[])) scores)
    <float[2] w = {1, 2}> {
        y = Relu(x)  z = Neg(x)  q = Mul(x, unranked)  parts = SequenceConstruct(x, y)  doubled = Add(w, w)
        same = Identity(words)  count = SequenceLength(list)  rows = Flatten<axis=2>(x)
        scores = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 5, 6]>(rows)
    }
"""
FEED = {
    "x": graphs.normal(2, 1, 3),
    "unranked": np.array(2, np.float32),
    "words": np.array(["a", "ß"]),
    "list": [np.arange(3), np.arange(1)],
}
pytestmark = pytest.mark.filterwarnings("ignore::opdock.FallbackWarning")


@pytest.fixture(scope="module")
def mixed():
    return parser.parse_model(MIXED).SerializeToString()


def theirs(model, options=None):
    options = options or ort.SessionOptions()
    options.log_severity_level = 4
    return ort.InferenceSession(model, options)


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, np.ndarray):
        np.testing.assert_array_equal(got, wanted, strict=True)
    elif isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    else:
        assert got == wanted
        assert [*map(type, [*got, *got.values()])] == [*map(type, [*wanted, *wanted.values()])]


def descriptions(session):
    methods = session.get_inputs, session.get_outputs, session.get_overridable_initializers
    meta = session.get_modelmeta()
    fields = "producer_name graph_name graph_description domain description version custom_metadata_map"
    return (
        [[(each.name, each.type, each.shape) for each in method()] for method in methods],
        [getattr(meta, field) for field in fields.split()],
        session.get_providers(),
        session.get_provider_options(),
    )


def test_it_describes_a_model_as_onnx_runtime_does(mixed):
    plain = graphs.model_from("(bool[2] x) => (bool[2] y) { y = Not(x) }").SerializeToString()
    for model in (mixed, plain):
        assert descriptions(InferenceSession(model)) == descriptions(theirs(model))


@pytest.mark.parametrize("backend", ["cpu_ref", "numba_fast"])
@pytest.mark.parametrize("names", [None, [], ["z", "y"], ("count",), ["scores", "same", "scores"]])
def test_it_gives_the_same_results_and_types(mixed, names, backend, monkeypatch):
    monkeypatch.setenv("OPDOCK_BACKEND", backend)
    session = InferenceSession(mixed, providers=["CPUExecutionProvider"])
    assert session.model.device.backend == backend
    for feed in (
        FEED,
        FEED | {"w": np.ones(2, "f4"), "x": FEED["x"].tolist(), "words": np.array(["c", None, 2], object)},
    ):
        assert_same(session.run(names, feed), theirs(mixed).run(names, feed))


def test_it_takes_onnx_runtimes_own_objects(mixed, tmp_path, monkeypatch):
    monkeypatch.setenv("OPDOCK_BACKEND", "numba_fast")
    (path := tmp_path / "m.onnx").write_bytes(mixed)
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.use_deterministic_compute = 3, 2, True
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode, options.enable_cpu_mem_arena = ort.ExecutionMode.ORT_PARALLEL, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    providers = [("CUDAExecutionProvider", {"device_id": 0}), *ort.get_available_providers()]
    session = InferenceSession(path, sess_options=options, providers=providers, disabled_optimizers=["X"])
    device = session.model.device
    assert (device.info.cores, device.deterministic, session.get_session_options()) == (3, True, options)
    feed = FEED | {"x": ort.OrtValue.ortvalue_from_numpy(FEED["x"])}
    assert_same(session.run(output_names=["z"], input_feed=feed, run_options=run_options), [-FEED["x"]])
    run_options.terminate = True
    with pytest.raises(od.LaunchError, match="terminate"):
        session.run(None, FEED, run_options)


def test_it_does_without_onnx_runtime(mixed, tmp_path):
    (tmp_path / "m.onnx").write_bytes(mixed)
    program = """if True:
        import sys, types, opdock.onnx
        session = opdock.onnx.InferenceSession("m.onnx", types.SimpleNamespace(intra_op_num_threads=1))
        print(session.model.device.info.cores, "onnxruntime" in sys.modules)
    """
    assert support.output_of("-c", program, cwd=tmp_path, OPDOCK_BACKEND="numba_fast").split() == [
        "1",
        "False",
    ]


def test_a_backend_that_counts_no_threads_takes_any_count(mixed, monkeypatch):
    monkeypatch.setenv("OPDOCK_BACKEND", "bare")
    assert_same(
        InferenceSession(mixed, SimpleNamespace(intra_op_num_threads=4)).run(["z"], FEED), [-FEED["x"]]
    )


def test_a_forked_child_runs_it_too(tmp_path):
    onnx.save(graphs.model_from("(float[n] x) => (float[n] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    program = """if True:
        import multiprocessing, opdock.onnx
        session = opdock.onnx.InferenceSession("m.onnx")
        def negated(x):
            return session.run(None, {"x": [x]})[0].item()
        negated(0.0)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(*pool.map(negated, [1.0, 2.0]), negated(3.0))
    """
    printed = support.output_of("-c", program, cwd=tmp_path, OPDOCK_BACKEND="numba_fast")
    assert printed.split() == ["-1.0", "-2.0", "-3.0"]


def test_its_device_closes_with_it(mixed):
    device = weakref.ref(InferenceSession(mixed).model.device)
    gc.collect()
    assert device() is None


def test_external_data_of_bytes_are_found_in_the_named_folder(tmp_path):
    model = graphs.model_from("(float[3] x) => (float[3] y) { y = Add(x, w) }", w=graphs.normal(3))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    session = InferenceSession((tmp_path / "m.onnx").read_bytes(), options)
    assert_same(session.run(None, {"x": np.zeros(3, "f4")}), [graphs.normal(3)])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("session.set_denormal_as_zero", "1"),
        ("optimization.enable_gelu_approximation", "1"),
        ("session.load_model_format", "ORT"),
    ],
)
def test_an_option_that_would_change_results_is_refused(mixed, key, value):
    options = ort.SessionOptions()
    options.add_session_config_entry(key, value)
    with pytest.raises(od.UnsupportedError, match=f"{key} to '{value}'"):
        InferenceSession(mixed, options)


def test_what_is_asked_for_and_not_done_is_named(mixed, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    with pytest.warns(UserWarning, match="optimized_model_filepath, but opdock writes no such file"):
        InferenceSession(mixed, options)
    with pytest.warns(UserWarning, match="CUDAExecutionProvider, but OPDOCK_BACKEND chooses"):
        session = InferenceSession(mixed, providers=["CUDAExecutionProvider"])
    with pytest.raises(od.UnsupportedError, match="no I/O binding"):
        session.io_binding()


def test_wrong_arguments_are_named(mixed):
    session = InferenceSession(mixed)
    for call, message in [
        (lambda: InferenceSession(mixed, ["CPUExecutionProvider"]), "sess_options is"),
        (lambda: InferenceSession(mixed, providers="CPUExecutionProvider"), "give a list of names"),
        (lambda: session.run(["nothing"], FEED), "no output 'nothing'"),
        (lambda: session.run("y", FEED), "give a list of names"),
        (lambda: session.run(None, {"x": FEED["x"]}), "'unranked' is missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_model_that_inference_refuses_is_still_described():
    model = graphs.model_from("(float[n] x) => (float[n] y) { a = Neg(x)  y = Relu(a) }")
    model.graph.node.reverse()
    model.graph.value_info.append(helper.make_tensor_value_info("a", onnx.TensorProto.INT64, [1, 2]))
    assert [each.shape for each in InferenceSession(model.SerializeToString()).get_outputs()] == [["n"]]


@pytest.mark.slow
def test_minilm(minilm_path, monkeypatch):
    monkeypatch.setenv("OPDOCK_BACKEND", "numba_fast")
    ours, wanted, feed = InferenceSession(str(minilm_path)), theirs(minilm_path), models.minilm_inputs(2, 9)
    assert descriptions(ours) == descriptions(wanted)
    support.assert_close(*(session.run(None, feed)[0] for session in (ours, wanted)), 1e-5)
