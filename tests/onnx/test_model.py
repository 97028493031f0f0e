import contextlib
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock as od
import opdock.onnx
from opdock.plugin import cgroups
from support import assert_close, backends, graphs, output_of
from support.graphs import normal

W = normal(3, 5)
LINEAR = "(float[batch,3] x) => (float[batch,5] y) { p = MatMul(x, w) y = Relu(p) }"


def linear(device):
    return opdock.onnx.load(graphs.model_from(LINEAR, w=W), device)


def assert_works(model, batch=2):
    x = normal(batch, 3)
    assert_close(model.run({"x": x})["y"], np.maximum(x @ W, 0), 1e-6)


def test_shapes_may_change_from_run_to_run(dev):
    model = linear(dev)
    assert (str(model.inputs["x"]), model.output_names) == ("float32[batch, 3]", ["y"])
    for batch in [*range(40), 1]:
        assert_works(model, batch)


def test_shapes_share_the_weights_and_only_so_many_are_kept():
    weights = normal(512, 512)
    with od.open("opaque", fallback="allow") as device:
        model = opdock.onnx.load(
            graphs.model_from("(float[n,512] x) => (float[] y) { y = MatMul(x, w) }", w=weights), device
        )
        for rows in range(1, 4):
            model.run({"x": normal(rows, 512)})
        assert (
            sum(array.nbytes for array in backends.opaque.last_opened.arrays.values()) < 1.1 * weights.nbytes
        )
        model = linear(device)
        assert_works(model, 1170)
        for_one_shape = device.memory_stats().allocated
        for batch in range(1100, 1170):
            assert_works(model, batch)
        assert device.memory_stats().allocated <= 32 * for_one_shape


def test_outputs_are_fresh_in_order_and_may_be_inputs_or_constants(dev):
    text = "(float[2] x, float[2] unused) => (float[] z, float[] x, float[] w, int64[] a)"
    text += "{ z = Relu(x) a = Shape(z) }"
    model = opdock.onnx.load(graphs.model_from(text, w=np.float32([7])), dev)
    inputs = {"unused": np.float32([0, 0]), "x": np.float32([-1, 2])}
    for run in (model.run, model.run, model.run_formulas, model.run_formulas):
        outputs = run(inputs)
        assert [(name, array.tolist()) for name, array in outputs.items()] == [
            ("z", [0, 2]),
            ("x", [-1, 2]),
            ("w", [7]),
            ("a", [2]),
        ]
        for array in outputs.values():
            array[:] = 99


def test_threads_share_a_model(dev):
    model = linear(dev)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: assert_works(model, number % 5 + 1), range(100)))


def test_a_long_chain_needs_no_recursion(real):
    nodes = " ".join(f"t{i + 1} = Add(t{i}, one) c{i + 1} = Relu(c{i})" for i in range(1500))
    text = f"(int32[1] t0) => (int32[] t1500, int32[] c1500) {{ {nodes} }}"
    outputs = opdock.onnx.load(
        graphs.model_from(text, one=np.int32(1), c0=np.ones(2000, np.int32)), real
    ).run({"t0": np.int32([1])})
    assert (outputs["t1500"], outputs["c1500"].sum()) == (1501, 2000)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"input 'x' is missing; give 'x' as float32\[batch, 3\]"),
        ({"x": normal(1, 3), "X": 1}, "no input 'X'"),
        ({"x": normal(1, 4)}, r"float32\[1, 4\], but the model takes float32\[batch, 3\]"),
        ({"x": normal(3)}, r"float32\[3\], but"),
        ({"x": np.full((1, 3), 2**24 + 1)}, "16777217 at .*, which does not fit"),
        ({"x": [["a", "b", "c"]]}, "give such numbers"),
        ({"x": np.ma.masked_less(normal(1, 3), 9)}, "input 'x' has masked elements"),
        (normal(1, 3), "not a dict"),
    ],
)
def test_bad_inputs_leave_the_model_usable(dev, inputs, message):
    model = linear(dev)
    with pytest.raises(od.ArgumentError, match=message):
        model.run(inputs)
    assert_works(model)


@pytest.mark.parametrize(
    ("nodes", "opset", "error", "message"),
    [
        ("a = Odd(x) b = Odd(a) y = my.Op(b)", 17, od.UnsupportedError, r"'Odd' \(2x\), 'my.Op' \(1x\)"),
        ("y = Relu(x)", 6, od.UnsupportedError, "opset is 6"),
        ("y = Relu(x)", 999, od.UnsupportedError, "opset is 999"),
        ("y = Relu(x, x)", 17, od.ModelError, "malformed"),
        ("y = Relu(a) a = Relu(y)", 17, od.ModelError, "a cycle, through the nodes 'y' -> 'a'"),
        ("a = Relu(x)", 17, od.ModelError, "needs 'y'"),
        ("y = Cast<to=8>(x)", 17, od.UnsupportedError, "no tensor holds its result.*fallback is 'error'"),
        ("c = ConstantOfShape(huge) d = Add(c, c) y = ReduceSum(d)", 17, od.OutOfMemoryError, "no room"),
        ("y = ConstantOfShape(huge)", 17, od.OutOfMemoryError, "4,000,000,000,000,000 bytes"),
    ],
)
def test_bad_models_leave_the_device_usable(real, nodes, opset, error, message):
    model = graphs.model_from(f"(float[1] x) => (float[] y) {{ {nodes} }}", opset, huge=[10**15])
    with pytest.raises(error, match=message):
        opdock.onnx.load(model, real).run({"x": normal(1)})
    assert_works(linear(real))


def test_a_missing_file_or_a_folder(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(od.ModelError, match="cannot read the model"):
            opdock.onnx.load(path)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole, path, device = graphs.model_from(LINEAR, w=W).SerializeToString(), tmp_path / "cut.onnx", od.open()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(od.ModelError, match="cut short"):
            opdock.onnx.load(path, device)


@settings(max_examples=400)
@given(st.data())
def test_a_damaged_file_runs_or_raises_one_of_our_errors(tmp_path, data):
    nodes = """c = Conv<strides=[1,1], auto_pad="SAME_UPPER">(x, k)
        p = MaxPool<kernel_shape=[2,2]>(c) h = Cast<to=1>(p)
        s = Constant<value=int64[2] {1, -1}>() f = Reshape(h, s) y = Softmax<axis=1>(f)"""
    model = graphs.model_from(f"(float[1,1,3,3] x) => (float[] y) {{ {nodes} }}", k=normal(1, 1, 1, 1))
    content = bytearray(model.SerializeToString())
    random = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    content[random.integers(len(content))] = random.choice([random.integers(256), random.integers(8)])
    (tmp_path / "damaged.onnx").write_bytes(content)
    with contextlib.suppress(od.Error):
        outputs = opdock.onnx.load(tmp_path / "damaged.onnx").run({"x": normal(1, 1, 3, 3)})
        assert all(isinstance(array, np.ndarray) for array in outputs.values())


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"version https://git-lfs.github.com/spec/v1\r\n", "Git LFS pointer"), (pickle.dumps({}), "a pickle")],
)
def test_a_file_of_another_kind_is_named(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(od.ModelError, match=cause):
        opdock.onnx.load(tmp_path / "model.onnx")


def test_weights_that_claim_more_memory_than_there_is():
    proto = graphs.model_from(LINEAR, w=W)
    proto.graph.initializer[0].dims[0] = 2**50
    with pytest.raises(od.OutOfMemoryError, match="'w' is float32"):
        opdock.onnx.load(proto)


SHORT_OF_MEMORY = """
import resource, sys
import numpy as np, onnx
import opdock as od, opdock.onnx
from support import graphs

def model(nodes, **weights):
    return graphs.model_from(f"(float[n] x) => (float[] y) {{ {nodes} }}", **weights)

def run(nodes, x=np.ones(4, "f4"), method="run", **weights):
    return getattr(opdock.onnx.load(model(nodes, **weights), device), method)({"x": x})

sparse = model("y = Add(x, w)")
one = [onnx.numpy_helper.from_array(each, "w") for each in (np.float32([1]), np.int64([0]))]
sparse.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*one, [2**28]))
STACK = '''y = Loop(turns, "") <body = b (int64 i, bool go) => (bool on, float[] each) {
    on = Identity(go)  each = ConstantOfShape(s) }>'''
attempts = [
    lambda: run("e = Expand(x, s) y = Trilu(e)", s=[2**38, 4]),
    lambda: run("e = Expand(x, s) y = Hardmax<axis=0>(e)", s=[2**27, 4]),
    lambda: run("y = ConstantOfShape(s)", s=[2**28]),
    lambda: run("y = ConstantOfShape(s)", method="run_formulas", s=[2**28]),
    lambda: run("y = Expand(x, s)", s=[2**26, 4]),
    lambda: run("y = Identity(x)", np.broadcast_to(np.float32(1), 2**28)),
    lambda: run("y = Identity(x)", np.broadcast_to(np.float16(1), 2**28)),
    lambda: run(STACK, turns=16, s=[2**24]),
    lambda: opdock.onnx.load(sparse, device),
    lambda: opdock.onnx.load(model("y = Relu(x)"), device).seeded_inputs(dims={"n": 2**28}),
    lambda: opdock.onnx.compare(model("y = ConstantOfShape(s)", s=[2**28]), device, device),
]
device = od.open("cpu_ref")
run("y = Relu(x)")
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27, resource.RLIM_INFINITY))
for number, attempt in enumerate(attempts):
    try:
        attempt()
    except od.OutOfMemoryError:
        continue
    sys.exit(f"attempt {number} found room")
print(run("y = Neg(x)")["y"])
"""


def test_a_host_that_is_short_of_memory_gives_our_error_and_leaves_the_device_usable():
    assert output_of("-c", SHORT_OF_MEMORY) == "[-1. -1. -1. -1.]\n"


def test_a_containers_limit_refuses_an_array_that_the_system_would_grant(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{2**24}\n")
    proto = graphs.model_from("() => (float[] y) { y = ConstantOfShape(s) }", s=[2**23])
    model = opdock.onnx.load(proto, od.open("cpu_ref"))
    monkeypatch.setattr(cgroups, "CGROUPS", tmp_path)
    with pytest.raises(od.OutOfMemoryError, match="no room for 33,554,432 bytes in its 16,777,216"):
        model.run({})


@od.operator("DoubledInATest", shape=lambda x: x)
def doubled(x):
    return 2 * x


@pytest.mark.parametrize("node", ["Mish", "com.microsoft.Inverse", "Odd", "ai.onnx.Odd"])
def test_the_advice_on_an_unknown_operator_works(node):
    proto = graphs.model_from(f"(float[1] x) => (float[] y) {{ y = {node}(x) }}", 11)
    with pytest.raises(od.UnsupportedError, match=r"od\.operator") as refusal:
        opdock.onnx.load(proto)
    (name,) = re.findall(r"operators=\{'(.*)': yours}", str(refusal.value))
    model = opdock.onnx.load(proto, od.open("cpu_ref"), operators={name: doubled})
    assert model.run({"x": np.float32([3])})["y"] == 6


DATA_DEPENDENT = """(float[n,3] x, int64 limit) => (float[] y, int64[] shape, float[] z, int64[] counts) {
    r = Relu(x) found = NonZero(r) shape = Shape(found) f = Cast<to=1>(found) y = Softmax(f)
    rows = Gather(found, zero) distinct, "", "", counts = Unique(rows) picked = Gather(r, distinct)
    kept = Compress<axis=1>(picked, keep) steps = Range(zero, limit, one) s = Cast<to=1>(steps)
    column = Reshape(kept, tall) z = Mul(column, s)
}"""


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3), st.integers(0, 5)), min_size=1, max_size=4))
def test_later_nodes_see_the_true_shapes(real, runs):
    weights = {"zero": np.int64(0), "one": np.int64(1), "keep": [True, False, True], "tall": [-1, 1]}
    proto = graphs.model_from(DATA_DEPENDENT, **weights)
    model, oracle = opdock.onnx.load(proto, real), graphs.oracle(proto)
    for rows, limit, seed in runs:
        inputs = {
            "x": np.random.default_rng(seed).standard_normal((rows, 3), np.float32),
            "limit": np.array(limit),
        }
        for run in (model.run, model.run_formulas):
            for got, wanted in zip(run(inputs).values(), oracle(inputs).values(), strict=True):
                assert_close(got, wanted, 1e-6)
    assert real.fallbacks == {}
