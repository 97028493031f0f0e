"""What a model keeps between runs is its own, and two things that differ are never taken for one."""

import sys

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper, parser

import opdock as od
import opdock.onnx
import support
from support import graphs


@pytest.fixture
def device():
    with od.open("cpu_ref", fallback="allow") as opened:
        yield opened


@pytest.mark.parametrize("use", ["Identity(n)", "Cast<to=7>(n)", "Unsqueeze(n, zero)", "Expand(n, many)"])
def test_a_plan_keeps_no_view_of_an_input_that_gives_a_shape(dev, use):
    text = f"(float[8] x, int64[1] n) => (float[] head, int64[] y) {{ head = Slice(x, zero, n) y = {use} }}"
    model = opdock.onnx.load(graphs.model_from(text, zero=[0], many=[2000]), dev)
    for _ in range(2):
        counter = np.array([0])
        for step in range(3):
            head, y = model.run({"x": np.ones(8, "f4"), "n": counter}).values()
            assert (len(head), {*y.flat}) == (step, {step})
            counter += 1


def test_a_loop_keeps_no_view_of_what_it_carries(device):
    text = """(float[8] x, int64[1] n) => (int64[] last) {
        last = Loop(once, "", n) <body = b (int64 i, bool go, int64[1] old) => (bool on, int64[] new) {
            on = Identity(go)  head = Slice(x, zero, old)  new = Cast<to=7>(old) }> }"""
    model, n = opdock.onnx.load(graphs.model_from(text, once=1, zero=[0]), device), np.array([3])
    assert model.run({"x": np.ones(8, "f4"), "n": n})["last"] == 3
    n[0] = 7
    assert model.run({"x": np.ones(8, "f4"), "n": np.array([3])})["last"] == 3


def two_custom_nodes(size, first, second, op_types=("First", "First")):
    """Return a model that adds to its input what each of two nodes makes of one constant of zeros."""
    nodes = [
        helper.make_node(op_type, ["w"], [f"t{i}"], domain="my", **attrs)
        for i, (op_type, attrs) in enumerate(zip(op_types, (first, second), strict=True))
    ]
    nodes += [helper.make_node("Add", ["x", f"t{i}"], [f"y{i}"]) for i in (0, 1)]
    x, *outputs = (helper.make_tensor_value_info(name, 1, [size]) for name in ("x", "y0", "y1"))
    graph = helper.make_graph(nodes, "g", [x], outputs, [numpy_helper.from_array(np.zeros(size, "f4"), "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("my", 1)])


@od.operator("AddTableInATest", shape=lambda x, table: x)
def add_table(x, *, table: np.ndarray):
    return x + table.astype(np.float64)


def with_middle(value, dtype):
    table = np.zeros(2000, np.float64).astype(dtype)
    table[1000] = value
    return table


@pytest.mark.parametrize(
    "tables",
    [
        (with_middle(0, "f4"), with_middle(7, "f4")),
        (np.float64([1 + 2**-23]), np.float64([1 + 2**-23 + 2**-24])),
        (np.uint8([0x38]).view(ml_dtypes.float8_e4m3fn), np.uint8([0x38]).view(ml_dtypes.float8_e4m3fnuz)),
        (np.array(["0"] * 2000, object), np.array(["0"] * 1000 + ["7"] + ["0"] * 999, object)),
    ],
    ids=["far from both ends", "in a late digit", "in the dtype alone", "as strings"],
)
def test_constants_made_with_attributes_that_differ(device, tables):
    proto = two_custom_nodes(2000, *({"table": numpy_helper.from_array(table)} for table in tables))
    with np.printoptions(precision=3):
        got = opdock.onnx.load(proto, device, operators={"my.First": add_table}).run(
            {"x": np.zeros(2000, "f4")}
        )
    for y, table in zip(got.values(), tables, strict=True):
        np.testing.assert_array_equal(y, np.broadcast_to(table.astype(np.float64).astype("f4"), 2000))


def adding(number):
    return od.operator("AddNumberInATest", shape=lambda x: x)(lambda x: x + number)


@pytest.mark.parametrize("size", [2, 2000])
def test_constants_made_by_two_operators_of_one_op_type(device, size):
    proto = two_custom_nodes(size, {}, {}, ("First", "Second"))
    model = opdock.onnx.load(proto, device, operators={"my.First": adding(1), "my.Second": adding(2)})
    assert [y[0] for y in model.run({"x": np.zeros(size, "f4")}).values()] == [1, 2]


@od.operator("ByModeInATest", shape=lambda x: x)
def by_mode(x):
    return x + 1


@by_mode.formula_in("high_performance")
def by_mode_in_a_hurry(x):
    return x + 2


@pytest.mark.parametrize("size", [2, 2000])
@pytest.mark.parametrize(("mode", "wanted"), [("default", 1), ("high_performance", 2)])
def test_a_constant_is_made_by_the_formula_of_the_devices_mode(size, mode, wanted):
    with od.open("cpu_ref", impl_mode=mode) as device:
        model = opdock.onnx.load(two_custom_nodes(size, {}, {}), device, operators={"my.First": by_mode})
        for run in (model.run, model.run_formulas):
            assert run({"x": np.zeros(size, "f4")})["y0"][0] == wanted


@od.operator("ScribbleInATest", shape=lambda x: x)
def scribble(x):
    x += 1
    return x


def test_a_formula_cannot_change_the_weights_that_it_is_folded_on(device, tmp_path):
    proto = two_custom_nodes(2**15, {}, {})
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    model = opdock.onnx.load(tmp_path / "m.onnx", device, operators={"my.First": scribble})
    with pytest.raises((ValueError, od.Error), match="read-only"):
        model.run({"x": np.zeros(2**15, "f4")})


def test_small_dtypes_of_one_size_get_plans_of_their_own(device):
    """Which dtype comes out of the branch is known only as the model runs."""
    text = """(bool go) => (float[] y) {
        small = If(go) <then_branch = a () => (b) { b = Cast<to=17>(w) },
                        else_branch = c () => (d) { d = Cast<to=19>(w) }>
        back = CastLike(v, small)  y = Cast<to=1>(back) }"""
    model = opdock.onnx.load(graphs.model_from(text, 21, w=np.float32([1]), v=np.float32([1.125])), device)
    assert [model.run({"go": go})["y"][0] for go in (True, False, True)] == [1.125, 1, 1.125]


def test_a_model_is_not_changed_by_edits_of_what_it_was_loaded_from(device):
    proto = parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "my": 1]>
        g (float[n] x, bool go) => (float[] y) <float[1] w = {10}> {
            c = Constant<value = float[1] {100}>()  s = Shape(x)
            f = ConstantOfShape<value = float[1] {1000}>(s)
            a = my.Up(x)  b = my.Twice(a)  e = Celu(b)  total = Sum(e, w, c, f)
            y = If(go) <then_branch = t () => (float[] p) { p = Neg(total) },
                        else_branch = u () => (float[] q) { q = Identity(total) }> }
        <domain: "my", opset_import: ["": 17]> Twice (a) => (b) { b = Add(a, a) }""")
    operators = {"my.Up": adding(1)}
    model = opdock.onnx.load(proto, device, operators=operators)
    operators.update({"my.Up": adding(2), "Elu": adding(3), "Mul": adding(4)})
    for tensor in (
        proto.graph.initializer[0],
        proto.graph.node[0].attribute[0].t,
        proto.graph.node[2].attribute[0].t,
    ):
        tensor.float_data[0] = 0
    proto.graph.node[-1].attribute[0].g.node[0].op_type = "Abs"
    proto.functions[0].node[0].op_type = "Sub"
    proto.graph.input[0].name = "other"
    assert model.run({"x": np.float32([1]), "go": True})["y"].tolist() == [-1114]


def test_a_function_follows_the_opset_of_each_caller(device):
    """Before opset 13 a Softmax takes all later axes as one."""
    proto = parser.parse_model("""<ir_version: 8, opset_import: ["": 13, "my": 1]>
        g (float[1,2,2] x) => (float[] new, float[] old) { new = my.Soft(x)  old = my.Old(x) }
        <domain: "my", opset_import: ["": 11, "my": 1]> Old (a) => (b) { b = my.Soft(a) }
        <domain: "my", opset_import: ["my": 1]> Soft (a) => (b) { b = Softmax<axis=1>(a) }""")
    got = opdock.onnx.load(proto, device).run({"x": np.zeros((1, 2, 2), "f4")})
    assert [y.max() for y in got.values()] == [0.5, 0.25]


def test_no_output_shares_memory_with_an_input_a_constant_or_another_output(dev):
    text = """(float[2] x, bool go) => (a, b, c, d, e, f, listed, empty) {
        a = Relu(x)  b = Identity(a)  c = Reshape(a, flat)  d = Neg(w)  e = Max(w)
        f = If(go) <then_branch = t () => (p) { p = Identity(x) },
                    else_branch = u () => (q) { q = Identity(w) }>
        listed = SequenceConstruct(x, w, a, a)  empty = SequenceEmpty() }"""
    model = opdock.onnx.load(graphs.model_from(text, w=np.float32([3, 4]), flat=[-1]), dev)
    x = np.float32([1, 2])
    for run in (model.run, model.run_formulas):
        for go in (True, False, True, False):
            *tensors, listed, empty = run({"x": x, "go": go}).values()
            wanted = [[1, 2]] * 3 + [
                [-3, -4],
                [3, 4],
                [1, 2] if go else [3, 4],
                [1, 2],
                [3, 4],
                [1, 2],
                [1, 2],
            ]
            for array, values in zip([*tensors, *listed], wanted, strict=True):
                assert array.tolist() == values
                array[:] = 99
            assert (empty, x.tolist()) == ([], [1, 2])
            empty.append(x)


def relu_model(device):
    return opdock.onnx.load(graphs.model_from("(float[n] x) => (float[n] y) { y = Relu(x) }"), device)


def run_at_length(model, length):
    x = np.arange(length, dtype=np.float32) - 5
    np.testing.assert_array_equal(model.run({"x": x})["y"], np.maximum(x, 0))


def test_at_the_memory_limit_idle_models_make_room(real):
    real.set_memory_limit(2**16)
    models = [relu_model(real) for _ in range(12)]
    for step in range(40):  # each model's arena takes an eighth of the limit
        run_at_length(models[step % 12], 1024 - step % 30)
    assert 2**15 < real.memory_stats().allocated <= 2**16
    whole = real.empty(2**16, np.uint8)
    with pytest.raises(od.OutOfMemoryError):
        run_at_length(models[0], 1024)
    whole.free()
    run_at_length(models[0], 1024)


def test_all_sizes_share_one_arena(real):
    run_at_length(model := relu_model(real), 2**12)
    for_the_longest = real.memory_stats().allocated
    for length in range(2, 2**12, 97):
        run_at_length(model, length)
    assert real.memory_stats().allocated == for_the_longest > 0


def test_a_size_that_fits_the_memory_limit_only_exactly_runs(real):
    real.set_memory_limit(2 * 4 * 1100 + 1024)
    run_at_length(relu_model(real), 1100)


def test_no_constant_is_kept_for_each_size(real):
    text = """(float[n] x) => (float[n] y) { n = Shape(x)  square = Concat<axis=0>(n, n)
        ones = Expand(one, square)  mask = Trilu(ones)  y = MatMul(x, mask) }"""
    model = opdock.onnx.load(graphs.model_from(text, one=np.float32([1])), real)
    for length in range(200, 232):
        assert model.run({"x": np.ones(length, "f4")})["y"].tolist() == [*range(1, length + 1)]
    assert real.memory_stats().allocated < 4 * 4 * 232**2


def test_constants_that_are_folded_from_values_count_towards_the_limit(real):
    """A float that decides a shape gets a graph for each of its values, here with a mebibyte of constants."""
    text = """(float[1] x, float end) => (float[] y) { r = Range(zero, end, one)  y = Add(x, r) }"""
    proto = graphs.model_from(text, zero=np.float32(0), one=np.float32(1))
    model = opdock.onnx.load(proto, real, cache_bytes=6 * 2**20)
    for end in range(2**18 - 20, 2**18):
        assert model.run({"x": [1], "end": end})["y"][-1] == end
        assert real.memory_stats().allocated <= 7 * 2**20
    assert real.memory_stats().allocated >= 3 * 2**20


def test_an_arena_that_one_large_run_has_grown_counts_towards_the_limit(real):
    text = "(float[n,1] x) => (float y) { t = Transpose(x)  s = Mul(x, t)  y = ReduceSum<keepdims=0>(s) }"
    model = opdock.onnx.load(graphs.model_from(text), real, cache_bytes=2**18)
    for length, is_large in [(512, True), (512, True), (5, False)]:
        assert model.run({"x": np.ones((length, 1), "f4")})["y"] == length**2
        assert (real.memory_stats().allocated > 2**18) is is_large


def test_a_request_that_can_never_fit_evicts_no_plan(real):
    real.set_memory_limit(2**16)
    run_at_length(model := relu_model(real), 1024)
    before = real.memory_stats().allocated
    with pytest.raises(od.OutOfMemoryError):
        real.empty(2**16 + 1, np.uint8)
    assert real.memory_stats().allocated == before > 0
    model.close()
    assert real.memory_stats().allocated == 0


def test_a_model_keeps_its_binaries_when_its_plans_are_evicted(real):
    run_at_length(model := relu_model(real), 1024)
    real.set_memory_limit(real.memory_stats().allocated)
    real.empty(1)
    real.clear_plan_cache()
    assert (real.memory_stats().allocated, real.binaries) == (0, model.binaries)
    run_at_length(model, 1024)
    assert real.binaries == model.binaries
    model.close()
    assert real.binaries == []


RESIZES = """
from pathlib import Path
import mmap, numpy as np, opdock as od, opdock.onnx
from support import graphs

text = '(float[1,1,n] x) => (float[] y) { y = Resize<mode="linear">(x, , scales) }'
model = opdock.onnx.load(graphs.model_from(text, scales=np.float32([1, 1, 2])), od.open("numba_fast"))
for lengths in (range(16000, 16050), range(16050, 16150)):
    for length in lengths:
        assert model.run({"x": np.ones((1, 1, length), "f4")})["y"].sum() == 2 * length
    print(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE // 2**20)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the resident size from /proc")
def test_the_tables_of_a_resize_at_ever_new_lengths_take_bounded_memory():
    """Each length has more than a mebibyte of tables, so the first fifty fill every cache."""
    full, later = map(int, support.output_of("-c", RESIZES).split())
    assert later - full < 32
