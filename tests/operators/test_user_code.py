"""No cache serves a call with what a user's tiling or shape rule gave before something changed."""

import collections
import itertools
import sys
import threading
import types

import ml_dtypes
import numpy as np
import pytest

import opdock as od
import opdock.onnx
from support import graphs

names = (f"Followed{number}" for number in itertools.count())


@od.kernel
def fill(block: od.Block, y: od.Out, value: float) -> None:
    for i in block.range(y.size):
        y[i] = value


@pytest.fixture(scope="module")
def device():
    with od.open("cpu_ref") as opened:
        yield opened


def module_of(source, name="users_module"):
    module = types.ModuleType(name)
    vars(module).update(od=od, np=np, fill=fill)
    exec(source, vars(module))
    return module


def operator_with(tiling):
    op = od.operator(next(names), shape=lambda x: x)(lambda x: x)
    op.implement({0: fill})(tiling)
    return op


TILING = "def tile(call): return [od.Tiling(block_dim=1, args=(*call.outputs, float({})))]"
CLASS = (
    "class Settings:\n    n = 2\n    def get(self): return self.n\n    @property\n    def p(self): return N\n"
)
CHILD = f"""{CLASS}
class Child(Settings):
    def get(self): return super().get()
    def down(self, depth): return self.down(depth - 1) if depth else self.n
    def listed(self): return [self.n for _ in 'a'][0]
"""

# What the module starts with, the expression that gives 2, and the statement after which that gives 3.
CHANGES = {
    "global": ("N = 2", "N", "N = 3"),
    "in a comprehension": ("N = 2", "[N for _ in 'a'][0]", "N = 3"),
    "shadowed builtin": ("", "abs(2)", "abs = lambda n: 3"),
    "helper": ("def f(): return 2", "f()", "def f(): return 3"),
    "helper's global": ("N = 2\ndef f(n=1): return f(0) if n else N", "f()", "N = 3"),
    "helper's code": ("def f(): return 2", "f()", "f.__code__ = (lambda: 3).__code__"),
    "helper's default": ("def f(*, n=2): return n", "f()", "f.__kwdefaults__['n'] = 3"),
    "closure": ("f = (lambda n: lambda: n)(2)", "f()", "f.__closure__[0].cell_contents = 3"),
    "decorated helper": ("import contextlib\nN = 2\nf = np.errstate()(lambda: N)", "f()", "N = 3"),
    "partial": ("import functools\nD = [2]\nf = functools.partial(sum, D)", "f()", "D.append(1)"),
    "dict": ("D = {'a': [2]}", "D['a'][0]", "D['a'][0] = 3"),
    "dict's method": ("D = {}; get = D.get", "get('a', 2)", "D['a'] = 3"),
    "set": ("S = {2}", "max(S)", "S.add(3)"),
    "1 and True": ("L = [1]", "2 + (L[0] is True)", "L[0] = True"),
    "array": ("A = np.array([2])", "A[0]", "A[0] = 3"),
    "array's shape": ("A = np.zeros((2, 3))", "A.shape[0]", "A.resize((3, 2), refcheck=False)"),
    "array.array": ("import array\nA = array.array('i', [2])", "A[0]", "A[0] = 3"),
    "ChainMap": ("import collections\nD = collections.ChainMap({'a': 2})", "D['a']", "D['a'] = 3"),
    "UserList": ("import collections\nL = collections.UserList([2])", "L[0]", "L[0] = 3"),
    "computed name": ("N = 2", "globals()['N']", "N = 3"),
    "namespace": ("import types\ns = types.SimpleNamespace(n=2)", "s.n", "s.n = 3"),
    "class attribute": (CLASS, "Settings.n", "Settings.n = 3"),
    "new attribute": (CLASS + "s = Settings()", "s.get()", "s.n = 3"),
    "bound method": (CLASS + "s = Settings(); s.n = 2; f = s.get", "f()", "s.n = 3"),
    "replaced method": (CLASS + "s = Settings()", "s.get()", "s.get = lambda: 3"),
    "class's new method": (CLASS + "s = Settings(); s.n = 2", "s.get()", "Settings.get = lambda self: 3"),
    "recursive method": (CHILD + "s = Child(); s.n = 2", "s.down(2)", "s.n = 3"),
    "super": (CHILD + "s = Child(); s.n = 2", "s.get()", "s.n = 3"),
    "self in a comprehension": (CHILD + "s = Child(); s.n = 2", "s.listed()", "s.n = 3"),
    "property": (CLASS + "s, N = Settings(), 2", "s.p", "N = 3"),
    "slot": ("class S: __slots__ = ('n',)\ns = S(); s.n = 2", "s.n", "s.n = 3"),
    "module": ("import settings", "settings.N", "settings.N = 3"),
    "whole module": ("import settings", "vars(settings)['N']", "settings.N = 3"),
    "local import": ("import settings\ndef f(): from settings import N; return N", "f()", "settings.N = 3"),
}  # fmt: skip


@pytest.mark.parametrize(("start", "expression", "change"), CHANGES.values(), ids=CHANGES)
def test_a_tiling_follows_what_it_refers_to(device, monkeypatch, start, expression, change):
    monkeypatch.setitem(sys.modules, "settings", module_of("N = 2", "settings"))
    module = module_of(f"{start}\n{TILING.format(expression)}")
    op, x, out = operator_with(module.tile), device.tensor([0.0]), device.empty(1, float)
    assert [op(x).numpy()[0], op(x, out=out).numpy()[0], op(x, out=out).numpy()[0]] == [2, 2, 2]
    exec(change, vars(module))
    assert [op(x, out=out).numpy()[0], op(x).numpy()[0]] == [3, 3]


def test_a_tiling_may_be_any_callable(device):
    class Tiler:
        __hash__, value = None, 2.0

        def __call__(self, call):
            return [od.Tiling(block_dim=1, args=(*call.outputs, self.value))]

    for pick in (lambda tiler: tiler, lambda tiler: tiler.__call__):
        op, x = operator_with(pick(tiler := Tiler())), device.tensor([0.0])
        assert op(x).numpy() == 2
        tiler.value = 3.0
        assert op(x).numpy() == 3


def test_a_method_is_not_run_again_for_a_change_to_what_it_does_not_read(device):
    calls = []

    class Layer:
        def __init__(self):
            self.weights, self.value = np.zeros(3), 2.0

        def get_value(self):
            return self.value

        def tile(self, call):
            calls.append(self.weights.shape)
            return [od.Tiling(block_dim=1, args=(*call.outputs, self.get_value()))]

    layer = Layer()
    op, x = operator_with(layer.tile), device.tensor([0.0])
    assert op(x).numpy() == 2
    layer.weights += 1
    assert (op(x).numpy(), len(calls)) == (2, 1)
    layer.value = 3.0
    assert (op(x).numpy(), len(calls)) == (3, 2)


def test_a_repeated_call_follows_its_tiling_and_kernel(real):
    module = module_of(MODELS_OPERATOR.format(next(names)))
    x, out, results = real.tensor([0.0]), real.empty(1, float), []
    for change in ({}, {"ADDEND": 2.0}, {"FACTOR": 3.0}):
        vars(module).update(change)
        results += [module.op(x, out=out).numpy()[0] for _ in range(3)]
    assert results == [1] * 3 + [2] * 3 + [6] * 3


def test_a_tiling_that_keeps_records_still_runs_once_for_each_shape(device):
    log, counts, total = [], collections.Counter(), 0

    def tile(call):
        nonlocal total
        total += 1
        counts[call.outputs[0].size] += 1
        log.append(call.outputs[0].size)
        return [od.Tiling(block_dim=1, args=(*call.outputs, 0.0))]

    op = operator_with(tile)
    for size in (1, 2, 1, 2, 1):
        op(device.empty(size))
        log.clear()
    assert (total, counts) == (2, {1: 1, 2: 1})


def test_a_change_by_another_thread_during_the_tiling_is_not_missed(device):
    value = 2.0

    def change():
        nonlocal value
        value = 3.0

    changer = threading.Thread(target=change)

    def tile(call):
        launches = [od.Tiling(block_dim=1, args=(*call.outputs, value))]
        if changer.ident is None:
            changer.start()
            changer.join()
        return launches

    op, x = operator_with(tile), device.tensor([0.0])
    assert [op(x).numpy()[0], op(x).numpy()[0]] == [2, 3]


def test_a_shape_rule_follows_its_variables(dev):
    length = 1
    head = od.operator(next(names), shape=lambda x: x._replace(shape=(length,)))(lambda x: x[:length])
    x, out = dev.tensor([5, 6]), dev.empty(1, int)
    assert [head(x, out=out).numpy().tolist() for _ in range(2)] == [[5], [5]]
    length = 2
    assert head(x).numpy().tolist() == [5, 6]
    with pytest.raises(od.ArgumentError, match=r"give int64\[2\]"):
        head(x, out=out)


MODELS_OPERATOR = """
LENGTH, ADDEND, FACTOR = 1, 1.0, 1.0
@od.operator("{}", shape=lambda x: x._replace(shape=(LENGTH,)))
def op(x): return np.full(LENGTH, ADDEND * FACTOR)
@od.kernel
def scaled(block: od.Block, y: od.Out, addend: float) -> None:
    for i in block.range(y.size):
        y[i] = addend * FACTOR
op.implement({{0: scaled}})(lambda call: [od.Tiling(block_dim=1, args=(*call.outputs, ADDEND))])
"""


def test_a_model_follows_tilings_kernels_and_shape_rules(device):
    module = module_of(MODELS_OPERATOR.format(next(names)))
    graph = graphs.model_from("(float[1] x) => (float[] y) { z = my.Op(x) y = Neg(z) }")
    graph.opset_import.add(domain="my", version=1)
    model = opdock.onnx.load(graph, device, operators={"my.Op": module.op})
    results = []
    for change in ({}, {"ADDEND": 2.0}, {"FACTOR": 3.0}, {"LENGTH": 2}):
        vars(module).update(change)
        results.append(model.run({"x": np.float32([0])})["y"].tolist())
    assert results == [[-1], [-2], [-6], [-6, -6]]


def described(value):
    mask = np.ma.getmaskarray(value).tolist() if isinstance(value, np.ndarray) else None
    sign = np.signbit(value) if isinstance(value, float) else None
    return repr((type(value), value, getattr(value, "dtype", None), getattr(value, "unit", None), mask, sign))


class Quantity(float):
    def __new__(cls, value, unit=None):
        made = super().__new__(cls, value)
        made.unit = unit
        return made


def test_attributes_that_differ_in_any_way_are_different_calls(device):
    seen = []

    @od.operator(next(names), shape=lambda x, a: x)
    def op(x, *, a):
        seen.append(described(a))
        return x

    edited, byte = np.zeros(2000), np.uint8([56])
    values = [
        *(0.0, -0.0, 0, False, 1, True, 1.0, np.float32(1), float("nan"), -float("nan"), "1", b"1"),
        *([1], (1,), [True], {1: 2}, {True: 2}, collections.OrderedDict({1: 2})),
        *(Quantity(1, "m"), Quantity(1, "s"), byte, byte.reshape(1, 1)),
        *(byte.view(ml_dtypes.float8_e4m3fn), byte.view(ml_dtypes.float8_e4m3fnuz)),
        *(byte.view([("a", "u1")]), byte.view([("b", "u1")])),
        *(np.ma.array([7], mask=mask, fill_value=7) for mask in (False, True)),
        edited,
    ]
    x, out = device.tensor([0.0]), device.empty(1, float)
    for value in values:
        op(x, a=value, out=out).numpy()
        assert seen.pop() == described(value)
    edited[0] = 5
    op(x, a=np.zeros(2000), out=out).numpy()
    assert seen == [described(np.zeros(2000))]
