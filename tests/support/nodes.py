"""Draw single ONNX nodes, and hold opdock to ONNX Runtime and to the specification on each.

A test is a function that draws one node of a given form:

    @node_test("Softmax", "LogSoftmax")
    def test_softmaxes(draw, form):
        x = draw(tensors(form.dtype, shapes(min_rank=1)))
        return form.node(x, axis=draw(st.none() | axes(x.ndim)))

`node_test` chooses the opset and the dtype from the op type's schemas, and which inputs are initializers.
An op type that ONNX Runtime defines for itself, such as "com.microsoft.Gelu", has that runtime's schema.
"""

import itertools
import os
import zlib
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace

import hypothesis
import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnxruntime.capi import _pybind_state as runtime_state
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

import opdock as od
import opdock.onnx
from opdock.opset.fallback.forms import TrustedForms
from opdock.opset.fallback.table import FALLBACKS
from support import graphs

OLDEST_OPSET = 7
RUNTIME_NEWEST_OPSET = 28
TENSOR_DTYPES = (
    *("float32", "float16", "float64", "bfloat16", "int64", "int32", "int16", "int8"),
    *("uint8", "uint16", "uint32", "uint64", "bool"),
)
TOLERANCES = {"float64": 1e-10, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}
"""Relative to an element's own size plus its node's `scale`. Every other dtype must be equal."""
TESTED_OP_TYPES = set()
"""Those that a `node_test` names, once its module is imported."""

_IS_DEEP = "HYPOTHESIS_EXAMPLES" in os.environ
_RUNTIME_DTYPES = {*TENSOR_DTYPES, "object"} - {"bfloat16"}  # those that it can take and give as arrays


@dataclass(frozen=True)
class Form:
    """An op type, with its domain unless that is ONNX's own, at one opset and for one dtype."""

    op_type: str
    opset: int
    dtype: np.dtype

    @property
    def is_contrib(self):
        """Whether only ONNX Runtime defines the op type at this opset."""
        domain, _, name = self.op_type.rpartition(".")
        return not onnx.defs.has(name, self.opset, domain)

    @property
    def schema(self):
        if self.is_contrib:
            return runtime_schemas()[self.op_type]
        domain, _, name = self.op_type.rpartition(".")
        return onnx.defs.get_schema(name, self.opset, domain)

    def has(self, attribute):
        """Whether the op type has this attribute at this opset."""
        return attribute in self.schema.attributes

    def node(self, *inputs, outputs=1, **attrs):
        """A node with arrays, lists of them or None as inputs. An attribute that is None is left out.

        `outputs` is their number, or the positions of those that the node names.
        """
        return Node(
            self, inputs, {name: value for name, value in attrs.items() if value is not None}, outputs
        )


@dataclass(frozen=True)
class Node:
    form: Form
    inputs: tuple
    attrs: dict
    outputs: int | tuple
    scale: float = 1.0
    specified: list | None = None
    departure: str | None = None

    @property
    def output_positions(self):
        return self.outputs if isinstance(self.outputs, tuple) else range(self.outputs)

    def with_scale(self, scale):
        """Say how large the terms of a result are, which bounds what rounding can do to a small result."""
        return replace(self, scale=float(scale))

    def giving(self, *outputs, unlike_runtime=None):
        """State the outputs by the specification. `unlike_runtime` says how ONNX Runtime departs here."""
        return replace(self, specified=list(outputs), departure=unlike_runtime)


def shapes(min_rank=0, max_rank=4, min_side=0, max_side=5):
    """Shapes with few empty axes, since an empty tensor tells little."""
    sides = st.sampled_from([*range(max(min_side, 1), max_side + 1)] * 3 + [0] * (min_side == 0))
    # Hypothesis favours the first choice, and a matrix tells more than a scalar.
    ranks = st.sampled_from(sorted(range(min_rank, max_rank + 1), key=lambda rank: abs(rank - 2.25)))
    return ranks.flatmap(lambda rank: st.tuples(*[sides] * rank))


def axes(rank):
    return st.integers(-rank, rank - 1)


@st.composite
def tensors(draw, dtype, shape, kinds=("ordinary", "ties")):
    """Arrays whose values are of one kind: "ordinary", "ties" (few, with halves and zeros) or "extreme"."""
    dtype, shape = np.dtype(dtype), draw(shape) if isinstance(shape, st.SearchStrategy) else tuple(shape)
    kind, random = draw(st.sampled_from(kinds)), np.random.default_rng(draw(st.integers(0, 2**16)))
    if dtype.kind == "O":
        return np.array(random.choice(["", "a", "B", "café", "the cat", "12"], shape), object)
    if dtype.kind == "b":
        return np.array(random.random(shape) < 0.5)
    if "int" in dtype.name:
        limits = ml_dtypes.iinfo(dtype)
        reach = 2 if kind == "ties" else 9
        choices = list(range(max(limits.min, -reach), min(limits.max, reach) + 1))
        if kind == "extreme":
            choices = [limits.min, limits.min + 1, 0, 1, 3, limits.max // 2, limits.max - 1, limits.max]
        return np.array(random.choice(np.array(choices, dtype), shape), dtype)
    limits = ml_dtypes.finfo(dtype)
    if kind == "ordinary":
        return np.array(2 * random.standard_normal(shape)).astype(dtype)
    choices = np.arange(-5, 6) / 2
    if kind == "extreme":
        magnitudes = [0, float(limits.tiny), 1e-3, 1, 30, 200, float(limits.max), np.inf]
        choices = [np.nan, *magnitudes, *(-float(each) for each in magnitudes)]
    return np.array(random.choice(choices, shape)).astype(dtype)


def node_test(*op_types, dtypes=None, opsets=None, examples=1):
    """Make a test of each op type from a function that takes `draw` and a `Form`, and returns a `Node`.

    By default the dtypes are those that the schema allows the first input and that a tensor can hold, and
    the opsets are those at which the op type changes. `examples` multiplies the number of nodes drawn.
    For one of ONNX Runtime's own op types, `dtypes` may also name those of another input or of an output.
    """
    TESTED_OP_TYPES.update(op_types)

    def decorate(draw_node):
        @pytest.mark.parametrize(
            ("backend", "share"),
            [
                pytest.param("cpu_ref", 1 / 5, id="cpu_ref"),
                pytest.param("cpu_ref", 1 / 2, id="cpu_ref-more", marks=pytest.mark.slow),
                pytest.param("numba_fast", 1 / 10, id="numba_fast", marks=pytest.mark.slow),
            ],
        )
        @pytest.mark.parametrize("op_type", op_types)
        def test(op_type, backend, share):
            forms = _forms(op_type, dtypes, opsets)
            if backend == "numba_fast" and not _IS_DEEP:
                # Each dtype costs a compilation, and the kit holds all of them to the formulas.
                forms = [form for form in forms if form.dtype == forms[0].dtype]
            count = round(hypothesis.settings.default.max_examples * share * examples)
            with od.open(backend, fallback="allow") as device:
                judged = _search(device, draw_node, forms, count)
                assert judged, f"no {op_type} that was drawn had an oracle"
                if isinstance(trusted := FALLBACKS.get(op_type), TrustedForms) and share == 1 / 2:
                    for form in (form for form in forms if form.dtype.name in trusted.dtypes):
                        judged += _search(device, draw_node, [form], 3)
                    _assert_covers(trusted, judged)

        test.__name__, test.__doc__ = draw_node.__name__, draw_node.__doc__
        return test

    return decorate


@cache
def _schemas():
    by_op_type = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        by_op_type[f"{schema.domain}.{schema.name}".removeprefix(".")].append(schema)
    return by_op_type


@cache
def runtime_schemas():
    """Return the first schema that ONNX Runtime has for each op type, under the names of ONNX's fields."""

    def parameters(formal):
        return [SimpleNamespace(name=each.name, types=each.types, type_str=each.typeStr) for each in formal]

    newest_first = sorted(runtime_state.get_all_operator_schema(), key=lambda schema: -schema.since_version)
    return {
        f"{schema.domain}.{schema.name}".removeprefix("."): SimpleNamespace(
            since_version=schema.since_version,
            inputs=parameters(schema.inputs),
            outputs=parameters(schema.outputs),
            attributes={
                name: SimpleNamespace(
                    type=int(each.type),
                    required=each.required,
                    default_value=onnx.AttributeProto.FromString(each._default_value),
                )
                for name, each in schema.attributes.items()
            },
        )
        for schema in newest_first
    }


def _forms(op_type, dtypes, opsets):
    """The usual dtype and the newest opset come first, since Hypothesis shrinks towards the first."""
    oldest = 1 if "." in op_type else OLDEST_OPSET
    schemas = _schemas()[op_type] or [runtime_schemas()[op_type]]
    opsets = opsets or {max(schema.since_version, oldest) for schema in schemas}
    forms = []
    for dtype, opset in itertools.product(dtypes or TENSOR_DTYPES, sorted(opsets, reverse=True)):
        form = Form(op_type, opset, np.dtype(dtype))
        name = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(form.dtype)).lower()
        formal = [*form.schema.inputs, *form.schema.outputs]
        deciding = formal if form.is_contrib and dtypes else formal[:1]
        if any(f"tensor({name})" in each for parameter in deciding for each in parameter.types):
            forms.append(form)
    return forms


def _search(device, draw_node, forms, count):
    """Return the nodes that had an oracle, and fail with the smallest that is wrong."""
    judged = []

    @hypothesis.seed(zlib.crc32(repr((forms, count)).encode()))
    @hypothesis.settings(max_examples=max(count, 1), suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(st.data())
    def search(data):
        usual = [form for form in forms if form.dtype == forms[0].dtype]
        form = data.draw(st.sampled_from(usual) | st.sampled_from(forms))
        node = draw_node(data.draw, form)
        hypothesis.note(repr(node))
        # Rules take other paths for an input that is known beforehand.
        constants = data.draw(st.sampled_from([range(1, 99), range(0), range(99), range(1, 99, 2)]))
        if assert_agrees(device, node, constants):
            judged.append(node)

    search()
    return judged


def _assert_covers(trusted, nodes):
    """Every form that may go to `onnx.reference` has been held to the specification."""
    nodes = [node for node in nodes if node.specified is not None]
    seen = {(node.form.schema.since_version, node.inputs[0].dtype.name) for node in nodes}
    possible = {
        (form.schema.since_version, form.dtype.name)
        for form in _forms(nodes[0].form.op_type if nodes else "", trusted.dtypes, None)
        if form.schema.since_version in trusted.versions
    }
    assert {version for version, _ in possible} == set(trusted.versions)
    assert {dtype for _, dtype in possible} == set(trusted.dtypes)
    assert possible <= seen
    ranks = {node.inputs[0].ndim for node in nodes}
    assert len(ranks) >= 3 if trusted.ranks is None else set(trusted.ranks) <= ranks
    for name, trusted_values in trusted.attributes.items():
        values = [node.attrs[name] for node in nodes if name in node.attrs]
        assert values, f"{name} was never drawn"
        assert all(value in values for value in trusted_values or ()), f"{name} was only {values}"


def assert_agrees(device, node, constants=()):
    """Compare a node's outputs with each oracle that it has, and return whether it had any."""
    model, feeds = model_of(node, constants)
    by_runtime, tolerance_floor = (None, 0) if node.departure else _by_runtime(node)
    if by_runtime is None and node.specified is None:
        return False
    before = repr(feeds)
    with opdock.onnx.load(model, device) as loaded:
        got = list(loaded.run(feeds).values())
    assert repr(feeds) == before, "the run changed its inputs"
    if node.specified is not None:
        _assert_same(got, node.specified, node.scale, 0, "the specification")
    if by_runtime is not None:
        _assert_same(got, by_runtime, node.scale, tolerance_floor, "ONNX Runtime")
    return True


def model_of(node, constants=()):
    """Return a model of the node alone, and its inputs. Those at the `constants` positions are weights."""
    domain, _, op_type = node.form.op_type.rpartition(".")
    names = ["" if value is None else f"x{position}" for position, value in enumerate(node.inputs)]
    feeds, weights = {}, []
    for position, (name, value) in enumerate(zip(names, node.inputs, strict=True)):
        if position in constants and isinstance(value, np.ndarray):
            weights.append(numpy_helper.from_array(value, name))
        elif name:
            feeds[name] = value
    while names and not names[-1]:
        names.pop()
    outputs = [f"y{position}" for position in node.output_positions]
    with_gaps = [f"y{position}" for position in range(max(node.output_positions, default=-1) + 1)]
    proto = helper.make_node(op_type, names, [y if y in outputs else "" for y in with_gaps], domain=domain)
    for name, value in node.attrs.items():
        value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        proto.attribute.append(
            helper.make_attribute(name, value, attr_type=node.form.schema.attributes[name].type)
        )
    inputs = [helper.make_value_info(name, _type_of(value, node.form.dtype)) for name, value in feeds.items()]
    graph = helper.make_graph(
        [proto], "node", inputs, [*map(helper.make_empty_tensor_value_info, outputs)], weights
    )
    opsets = [helper.make_opsetid(*each) for each in {"": 21, domain: node.form.opset}.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=13), feeds


def _type_of(value, dtype):
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else dtype)
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _by_runtime(node):
    """Return ONNX Runtime's outputs or None, and the least tolerance that the way to them allows.

    Where it has no kernel for a float dtype, it computes in float32, and the outputs are rounded back.
    """
    if "." not in node.form.op_type and node.form.opset > RUNTIME_NEWEST_OPSET:
        return None, 0
    if (outputs := _run_runtime(node)) is not None:
        return outputs, 0
    dtype = node.form.dtype
    if dtype.name not in TOLERANCES or dtype == np.float32:
        return None, 0

    def is_own(value):
        return isinstance(value, np.ndarray) and value.dtype == dtype

    with np.errstate(over="ignore"):
        inputs = [value.astype(np.float32) if is_own(value) else value for value in node.inputs]
        for value, narrowed in zip(node.inputs, inputs, strict=True):
            if is_own(value) and not np.allclose(narrowed, value.astype(np.float64), 1e-6, 0, equal_nan=True):
                return None, 0
        if (outputs := _run_runtime(replace(node, inputs=tuple(inputs)))) is None:
            return None, 0
        floats = [value for value in outputs if isinstance(value, np.ndarray) and value.dtype == np.float32]
        if dtype == np.float64 and node.specified is not None and any(np.isinf(x).any() for x in floats):
            return None, 0  # float32 may have overflowed where float64 does not
        schema = node.form.schema
        types = {
            each.type_str for each, value in zip(schema.inputs, node.inputs, strict=False) if is_own(value)
        }
        formal = [
            schema.outputs[min(position, len(schema.outputs) - 1)] for position in node.output_positions
        ]
        return [
            value.astype(dtype) if each.type_str in types and isinstance(value, np.ndarray) else value
            for each, value in zip(formal, outputs, strict=True)
        ], TOLERANCES["float32"]


def _run_runtime(node):
    arrays = [
        x for value in node.inputs for x in (value if isinstance(value, list) else [value]) if x is not None
    ]
    if not {node.form.dtype.name, *(array.dtype.name for array in arrays)} <= _RUNTIME_DTYPES:
        return None
    model, feeds = model_of(node)
    try:
        return list(graphs.oracle(model)(feeds).values())
    except runtime_errors.NotImplemented:
        return None


def _assert_same(got, wanted, scale, tolerance_floor, oracle):
    if isinstance(wanted, list | tuple):
        assert isinstance(got, list)
        assert len(got) == len(wanted), f"lengths differ from {oracle}"
        for ours, theirs in zip(got, wanted, strict=True):
            _assert_same(ours, theirs, scale, tolerance_floor, oracle)
        return
    if wanted is None or isinstance(wanted, dict):
        assert got == pytest.approx(wanted), f"differs from {oracle}"
        return
    wanted = np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"differs from {oracle}"
    if "float" not in wanted.dtype.name:
        assert got.tolist() == wanted.tolist(), f"differs from {oracle}"
        return
    tolerance = max(TOLERANCES[wanted.dtype.name], tolerance_floor) if wanted.dtype.name in TOLERANCES else 0
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            got.astype(np.float64),
            wanted.astype(np.float64),
            tolerance,
            tolerance * scale,
            err_msg=f"differs from {oracle}",
        )
