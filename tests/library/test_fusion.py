"""A chain of elementwise nodes is one kernel, and gives the very bits of its operators one after another."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import opdock as od
import opdock.onnx
from opdock import ops
from opdock.plugin import dtype_of, kind_of
from support import assert_close, graphs

SLOW, EXTRAS = pytest.mark.slow, pytest.mark.extras
FUSED = "FusedElementwise"
DTYPES = "float32", "float32", "float16", "float64", "int32", "int64", "uint8", "bool"
# Each ONNX node, with the kinds of dtype that it takes, its operator, and its attributes on both sides.
UNARY = {
    "Abs": ("fi", ops.abs, {}), "Neg": ("fi", ops.neg, {}), "Relu": ("f", ops.relu, {}),
    "Exp": ("f", ops.exp, {}), "Tanh": ("f", ops.tanh, {}), "Sqrt": ("f", ops.sqrt, {}),
    "Log": ("f", ops.log, {}), "Floor": ("f", ops.floor, {}), "Sign": ("fi", ops.sign, {}),
    "IsNaN": ("f", ops.isnan, {}), "Not": ("b", ops.bitwise_not, {}),
    "LeakyRelu": ("f", ops.leaky_relu, {"alpha": 0.25}),
    "HardSigmoid": ("f", ops.hard_sigmoid, {"beta": 0.75, "alpha": 0.125}),
}  # fmt: skip
BINARY = {
    "Add": ("fiu", ops.add), "Sub": ("fiu", ops.sub), "Mul": ("fiu", ops.mul), "Div": ("f", ops.div),
    "Max": ("fiu", ops.maximum), "Pow": ("f", ops.pow), "Less": ("fiu", ops.less),
    "Equal": ("fiub", ops.equal), "Xor": ("b", ops.bitwise_xor),
}  # fmt: skip


def assert_same_bits(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert [*map(repr, got.ravel().tolist())] == [*map(repr, wanted.ravel().tolist())]


class Chain:
    """Builds a model, while it computes each node eagerly."""

    def __init__(self, dev, draw, shape):
        self.dev, self.draw, self.shape = dev, draw, shape
        self.nodes, self.inputs, self.weights, self.tensors, self.whole = [], {}, [], {}, []

    def new_input(self, dtype, shape):
        name, random = f"v{len(self.tensors)}", np.random.default_rng(len(self.tensors))
        array = np.asarray(random.integers(-8, 9, shape) * (0.7 if kind_of(dtype) == "f" else 1)).astype(
            dtype
        )
        self.inputs[name], self.tensors[name] = array, self.dev.tensor(array)
        return name

    def operand(self, dtype):
        """Return an earlier value of this dtype, or a new input that broadcasts."""
        earlier = [name for name in self.whole if self.tensors[name].dtype == dtype]
        if earlier and self.draw(st.integers(0, 3)) == 0:
            return self.draw(st.sampled_from(earlier))
        shape = [self.draw(st.sampled_from([size, 1])) for size in self.shape]
        return self.new_input(dtype, shape[self.draw(st.integers(0, len(shape))) :])

    def exponent(self, dtype):
        name, array = f"v{len(self.tensors)}", np.array(self.draw(st.sampled_from([2, 0.5, 3])), dtype)
        self.weights.append(numpy_helper.from_array(array, name))
        self.tensors[name] = self.dev.tensor(array)
        return name

    def add_node(self):
        last = self.whole[-1]
        dtype = self.tensors[last].dtype
        fitting = [name for name, (kinds, *_) in (UNARY | BINARY).items() if kind_of(dtype) in kinds]
        op_type = self.draw(st.sampled_from([*fitting, "Cast", "Cast", *["Where"] * 3 * (dtype.kind == "b")]))
        other = dtype_of(self.draw(st.sampled_from([name for name in DTYPES if name != dtype.name])))
        names, attrs, node_attrs = [last], {}, {}
        if op_type == "Cast":
            op, attrs, node_attrs = ops.cast, {"dtype": other}, {"to": helper.np_dtype_to_tensor_dtype(other)}
        elif op_type == "Where":
            op, names = ops.where, [last, self.operand(other), self.operand(other)]
        elif op_type in UNARY:
            _, op, attrs = _, _, node_attrs = UNARY[op_type]
        elif op_type == "Pow":
            op, names = ops.pow, [last, self.exponent(dtype)]
        else:
            op, names = BINARY[op_type][1], self.draw(st.permutations([last, self.operand(dtype)]))
        self.whole.append(output := f"v{len(self.tensors)}")
        self.tensors[output] = op(*(self.tensors[name] for name in names), **attrs)
        self.nodes.append(helper.make_node(op_type, names, [output], **node_attrs))

    def model(self):
        def info(name):
            tensor = self.tensors[name]
            return helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape
            )

        graph = helper.make_graph(
            self.nodes, "chain", [*map(info, self.inputs)], [info(self.whole[-1])], self.weights
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def launches(dev, model, inputs):
    loaded = opdock.onnx.load(model, dev)
    loaded.run(inputs)
    with dev.profile() as profile:
        outputs = loaded.run(inputs)
    return outputs, [record.name for record in profile.records if record.kernel]


@pytest.mark.parametrize(
    ("backend", "profile", "largest"),
    [
        ("checked_library", "vector_width=4,local_memory_bytes=1024", 13),
        pytest.param("checked_library", "ascend_vector", 13, marks=SLOW),
        pytest.param("checked_library", "gpu", 13, marks=SLOW),
        pytest.param("numba_fast", "", 150, marks=SLOW),
        pytest.param("my_backend", "", 150, marks=EXTRAS),
    ],
)
@given(data=st.data())
def test_any_chain_is_one_kernel_with_the_same_bits(backend, profile, largest, data, monkeypatch):
    monkeypatch.setenv("OPDOCK_DEVICE_PROFILE", profile)
    shape = data.draw(st.tuples(st.integers(1, 3), st.integers(1, largest), st.integers(1, largest)))
    with od.open(backend, fallback="error") as dev:
        chain = Chain(dev, data.draw, shape)
        chain.whole.append(chain.new_input(dtype_of(data.draw(st.sampled_from(DTYPES))), shape))
        for _ in range(data.draw(st.integers(2, 9))):
            chain.add_node()
        outputs, ran = launches(dev, chain.model(), chain.inputs)
        assert_same_bits(*outputs.values(), chain.tensors[chain.whole[-1]].numpy())
        assert ran == [FUSED]


@pytest.mark.parametrize(
    ("backend", "profile"),
    [
        ("checked_library", "vector_width=4"),
        ("checked_library", "ascend_vector"),
        pytest.param("numba_fast", "", marks=SLOW),
        pytest.param("my_backend", "", marks=EXTRAS),
    ],
)
@pytest.mark.parametrize("bounds", [(-128.5, 300.25), (-65536, 65536), (-1e30, 1e30)])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_short_integers_are_cast_within_a_chain_as_they_are_alone(
    backend, profile, dtype, bounds, monkeypatch
):
    monkeypatch.setenv("OPDOCK_DEVICE_PROFILE", profile)
    text = f"""({dtype}[n] q, float[n] gain) => ({dtype}[n] y) {{
        a = Cast<to=1>(q)  b = Mul(a, gain)  c = Clip(b, low, high)
        y = Cast<to={helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}>(c) }}"""
    model = graphs.model_from(text, low=np.float32(bounds[0]), high=np.float32(bounds[1]))
    q = np.random.default_rng(0).integers(0, 2**16, 203).astype(dtype)
    gain = np.resize(np.float32([1, -0.3, 0.01, 7.7, 1e6, np.nan, np.inf, -np.inf]), q.shape)
    with od.open(backend, fallback="error") as dev:
        for count in (203, 1):
            outputs, ran = launches(dev, model, {"q": q[:count], "gain": gain[:count]})
            product = ops.mul(ops.cast(dev.tensor(q[:count]), dtype=np.float32), dev.tensor(gain[:count]))
            wanted = ops.cast(ops.clip(product, low=bounds[0], high=bounds[1]), dtype=dtype)
            assert_same_bits(outputs["y"], wanted.numpy())
            assert ran == [FUSED]


@pytest.fixture
def fast():
    with od.open("numba_fast", fallback="error") as dev:
        yield dev


def test_a_value_that_others_need_or_that_broadcasts_ends_a_chain(fast):
    model = graphs.model_from("""(float[n, 40] x, float[40] w) => (float[n, 40] y, float[n, 40] kept) {
        a = Neg(w)  small = Exp(a)  b = Mul(x, small)  kept = Tanh(b)  c = Abs(kept)  y = Sub(c, x) }""")
    for rows in (3, 1, 700):
        inputs = {"x": graphs.normal(rows, 40), "w": graphs.normal(40)}
        outputs, ran = launches(fast, model, inputs)
        assert ran == [FUSED] * 3
        for name, wanted in graphs.oracle(model)(inputs).items():
            assert_close(outputs[name], wanted, 1e-6)


def test_one_model_serves_every_size(fast):
    model = graphs.model_from("""(float[n, m] x, float[m] row, float[n, 1] column) => (float[n, m] y) {
        a = Add(x, row)  b = Mul(a, column)  y = Relu(b) }""")
    loaded = opdock.onnx.load(model, fast)
    for n, m in [(5, 7), (9, 3), (3000, 3), (2, 5000), (1, 9), (9, 1), (0, 4), (64, 1024), (700, 33), (5, 7)]:
        x, row, column = graphs.normal(n, m), graphs.normal(m), graphs.normal(n, 1)
        np.testing.assert_array_equal(
            loaded.run({"x": x, "row": row, "column": column})["y"], np.maximum((x + row) * column, 0)
        )


def test_a_chain_past_the_limit_is_cut_into_a_few_kernels():
    nodes = "".join(f"v{n + 1} = {('Add', 'Mul')[n % 2]}(v{n}, w{n})\n" for n in range(100))
    weights = {f"w{n}": graphs.normal(1, n + 3)[0, :3] for n in range(100)}
    model = graphs.model_from(f"(float[2, 3] v0) => (float[2, 3] v100) {{ {nodes} }}", **weights)
    inputs = {"v0": graphs.normal(2, 3)}
    with od.open("checked_library") as dev:
        outputs, ran = launches(dev, model, inputs)
    assert ran == [FUSED] * 3
    np.testing.assert_array_equal(outputs["v100"], graphs.oracle(model)(inputs)["v100"])


def test_a_backends_own_kernel_is_not_fused_away():
    model = graphs.model_from("(float[9] x) => (float[9] y) { a = Neg(x) b = Abs(a) c = Exp(b) y = Neg(c) }")
    with od.open("checked_tuned", impl_mode="high_performance") as dev:
        assert launches(dev, model, {"x": graphs.normal(9)})[1] == [FUSED, "Exp", "Neg"]
