import math
import re
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
import support
from opdock import lang

PRELUDE = """\
import math, os
import numpy as np
import opdock as od
from opdock import lang
TABLE = np.zeros(3)
def again(n):
    return again(n)  # again
def partly(n):
    if n: return 1.0  # partly
def starred(*items):  # starred
    return items[0]
def helper(x):
    return x.load(0.5)  # helper
@od.kernel
def kernel(block: od.Block, x: od.In, y: od.Out, whole: od.Out) -> None:
    i = block.index
"""


@pytest.fixture
def run(tmp_path):
    """Run a kernel with this body, from a file. The error must name the line with `marker`."""

    def run(dev, body, error, message, marker="# here"):
        path = tmp_path / "user's kernel.py"
        source = PRELUDE + textwrap.indent(body if "# " in body else f"{body}  # here", "    ") + "\n"
        path.write_text(source)
        names = {}
        exec(compile(source, str(path), "exec"), names)
        tensors = dev.tensor(np.ones(20, np.float32)), dev.empty(20), dev.empty(20, np.int32)
        with pytest.raises(error, match=message) as refusal:  # noqa: PT012 - some raise at the wait
            dev.launch(names["kernel"], *tensors)
            dev.synchronize()
        line = next(number for number, text in enumerate(source.splitlines(), 1) if marker in text)
        assert re.search(re.escape(f"{path}:{line}") + r"\b", str(refusal.value)), refusal.value
        own_words = [
            line for line in str(refusal.value).splitlines() if not line.startswith(("    ", "  called from"))
        ]
        assert len(own_words) <= 3
        assert "numba" not in str(refusal.value).replace(str(tmp_path), "").replace("numba_fast", "").lower()
        assert od.ops.relu(dev.tensor([-1.0])).numpy() == [0]

    return run


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("items = [i, i]", "a list"),
        ("items = {i: i}", "a dict"),
        ("y[0] = x[0] @ 2", "operator @"),
        ("y[0] = sum((j for j in range(3)))", "nested function"),
        ("y[0] = [j for j in range(3)][0]", "comprehension"),
        ("y[i:4] = 0", "a slice"),
        ("f = lambda: i", "nested function"),
        ("import sys", "an import"),
        ("y[0] = np.zeros(3)[0]", r"np\.zeros"),
        ("y[0] = np.sum(x)", r"np\.sum"),
        ("y[0] = TABLE[0]", r"TABLE \(ndarray\)"),
        ("y[0] = os.getpid()", r"os\.getpid"),
        ("y[0] = len(x)", "len"),
        ("for j, k in enumerate((1, 2)): pass", r"loop over range\(len\(items\)\)"),
        ("y[0] = np.exp(x[0])", "Try math.exp or lang.exp"),
        ("y[0] = x[block.lane_numbers()]", "x.gather"),
        ("y[0] = missing", "missing is not defined"),
        ("y.cached = 1", "assigning"),
        ("y[0] = x is x", "`is`"),
        ("y[0] = i ^ 0x9E3779B97F4A7C15", "0x9e3779b97f4a7c15, but integers are int64"),
        ("y[0] = i in {1, 3}", "frozenset"),
        ("y.store(0, lang.tan(x.load(0)))", r"od\.lang has no tan; its functions are cos, .* call math\.tan"),
        ("y[0] = math.sqroot(x[0])", "math has no sqroot; did you mean sqrt"),
        ("y.atomic_or(0, 1)", "no attribute atomic_or; it has atomic_add, atomic_cas"),
        ("y[0] = x.strides[0]", "no attribute strides; it has .* shape"),
        ("y[0] = x.load(0).sum()", r"sum; for vectors, call the functions of od\.lang"),
        ("y[0] = block.idx", "the block has no attribute idx; it has count, fail, index"),
        ("y[0] = np.float32.itemsize", "a dtype has no attribute itemsize"),
    ],
)
def test_a_construct_outside_the_language_is_refused_everywhere(real, run, body, message):
    run(real, body, od.CompileError, message)


def test_recursive_and_variadic_helpers_are_refused(real, run):
    run(real, "y[0] = again(3)", od.CompileError, "recursive", "# again")
    run(real, "y[0] = starred(3)", od.CompileError, r"parameter with \*", "# starred")


@pytest.mark.parametrize(
    ("body", "message", "marker"),
    [
        ("whole[0] = x[0]", r"int\(\)", "# here"),
        ("y[0] = x[x[0]]", "integer", "# here"),
        ("y[0] = x.load(0)", "an element takes a scalar", "# here"),
        ("y.store(0, 1.0)", "takes a vector", "# here"),
        ("whole.load(0)", "float32, float16 or bfloat16", "# here"),
        ("x[0] = 1", r"od\.In", "# here"),
        ("y[0] = lang.exp(x[0])", "needs a vector", "# here"),
        ("lang.where(i > 0, 1.0, 2.0)", "comparison of vectors", "# here"),
        ("for j in range(x.size / 2): pass", "integer", "# here"),
        ("y[0] = round(x[0], 2)", r"round\b", "# here"),
        ("y[0] = lang.sqrt(x[0])", "needs a vector", "# here"),
        ("y[0] = math.exp(x.load(0))", "scalars|Vector", "# here"),
        ("y[0] = np.float32(x[0])", r"a dtype cannot be called; use float\(\) or int\(\)", "# here"),
        ("y[0] = x.width", "has no attribute width; it has .* size", "# here"),
        ("x.load_strided(0, 1, block.mask(3))", "the count of lanes is a mask; give an integer", "# here"),
        ("y.store(0, x.load(0), 2.0)", "integer", "# here"),
        ("block.mask(x.size / 2)", "count of block.mask .* integer", "# here"),
        ("block.registers(2.0, 1)", "size of block.registers .* integer", "# here"),
        ("y[0] = int('3')", "no text", "# here"),
        ("y[0] = float('three')", "could not convert", "# here"),
        ("y[0] = 1 if x.load(0) > 0 else 2", r"bool|lang\.where", "# here"),
        ("for item in x: y[0] = item", "iter", "# here"),
        ("y[0] = helper(x)", "integer", "# helper"),
    ],
)
def test_a_misuse_of_types_is_refused_everywhere_with_its_line(real, run, body, message, marker):
    run(real, body, od.CompileError, message, marker)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "held = x\nfor j in range(i):\n    held = 1.0\ny[0] = held[0]  # here",
            "held holds either a buffer.* or a float",
        ),
        (
            "m = block.mask(1) if i else False  # here\ny.store(0, lang.where(m, 1, 0))",
            "start a mask from block.mask",
        ),
        ("y[0] = ~(x[0] > 0)", "use `not`"),
        ("y[0] = (x, 2.5)[i][0]", "values of one kind"),
        (
            "p = block.registers(1, 1)\nfor j in range(x.size):\n    r = block.registers(1, 1)  # here\n"
            "    r[0, 0] = p[0, 0] + 1\n    p = r\ny.store(0, p[0, 0])",
            "while p still holds those of an earlier turn",
        ),
        (
            "last = None\nfor j in range(i): last = x[j]\ny[0] = last  # here",
            "last holds either None or a float",
        ),
        ("y[0] = (partly if i else math.exp)(1)", "either the function .* or the function .*; call each"),
        ("raise ValueError(f'{i}')", "message must be a constant"),
        ("if i < 0: y[0] = x[0.5]", "the index is a float"),
        ("y[0] = later  # here\nlater = 1", "later is read before any path has assigned it"),
        ("a, b = 1, 2, i", "a tuple of 3 is unpacked into 2"),
        ("whole.store(0, x.load(0))", "lang.to_ints"),
        ("y.store(0, whole.load_int(0))", "lang.to_floats"),
        ("x.load(0) + whole.load_int(0)", "got an integer vector and a vector"),
        ("whole.load_int(0) * 0.5", "got an integer vector and a float"),
        ("whole.load_int(0) // 2", "an integer vector has no operator //"),
        ("x.load(0) & 1", "a vector has no operator &"),
        ("x.load(0) ** 0.5", "constant integer from 1 to 16"),
        ("block.mask(1) & True", "combine a mask with another"),
        ("x.load(0)[0] = 1.0", "change a lane with lang.where"),
        ("x.gather(0, i)", "the offsets are an integer"),
        ("x.load_quads(0)", "quads need a buffer of int8 or uint8"),
        ("x.load(0, count=3)", r"by position; write load\(index, \[lanes\], \[fill\]\)"),
        ("lang.dot_u8(0, block.splat_int(1), block.splat_int(1))", "block.splat_int"),
        ("lang.log(block.splat_int(1))", "lang.log got an integer vector"),
        ("block.registers(1, 1)[0, 0] = block.splat_int(1)", r"np\.int32"),
        ("block.local((2, 3), np.int8)[0, 1, 2] = 0", "with 2 axes got 3 indices"),
        ("block.local(2, np.int8).atomic_max(0, 1)", "atomic_max needs 32 or 64 bits"),
        ("t = 0\nfor j in block.parallel(range(4)):  # here\n    t += j\ny[0] = t", "t carries a value"),
        ("for j in block.parallel(range(4)):\n    y.store(j, block.splat(1))  # here", "uses a vector"),
        (
            "for j in block.parallel(range(4)):\n    if x[j]: break  # here",
            "leaves a loop over block.parallel",
        ),
        (
            "for j in block.parallel(range(4)):\n    if x[j]: return  # here",
            "leaves a loop over block.parallel",
        ),
        ("for j in block.parallel(range(4)):\n    block.local(1, np.int8)  # here", "call it before"),
        (
            "for j in block.parallel(range(4)):\n    for k in block.parallel(range(4)): pass  # here",
            "inside another",
        ),
        ("for j in block.parallel(4): pass", "give it a range"),
    ],
)
def test_what_python_alone_would_run_is_refused_everywhere(real, run, body, message):
    run(real, body, od.CompileError, message)


def test_a_function_must_return_a_value_on_every_path_or_on_none(real, run):
    run(real, "y[0] = partly(i)", od.CompileError, "partly returns either .* on every path", "# partly")


def test_a_compiler_says_that_it_cannot_print(run):
    with od.open("numba_fast") as dev:
        run(dev, "print(i)", od.UnsupportedError, "remove the call, or run the kernel on cpu_ref")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[0] = x[20]", r"read of x\[20\]; it has 20"),
        ("y[0] = x[i - 1]", r"read of x\[-1\]"),
        ("y[20] = 0", r"write of y\[20\]"),
        ("x.load(21 - block.width)", r"vector read of x\[20\]"),
        ("x.load(-1, 2)", r"vector read of x\[-1\]"),
        ("x.load_strided(0, 10, 3)", r"vector read of x\[20\]"),
        ("y.store(18, x.load(0), 3)", r"vector write of y\[20\]"),
        ("y.atomic_add(20, 1)", r"y\[20\]"),
        ("block.local(4, np.int8)[4] = 0", r"local\[4\]"),
        ("block.registers(2, 2)[2, 0]", r"register \(2, 0\)"),
    ],
)
def test_the_interpreter_checks_bounds(run, body, message):
    with od.open("cpu_ref") as dev:
        run(dev, body, od.CheckError, message)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise ValueError('größe \\\\ {}')", r"ValueError: größe \\ \{\}"),
        ("block.fail('{} of {}', i - 7, x.size)", "-7 of 20"),
        ("y[0] = x[0] / i", "ZeroDivisionError"),
        ("for j in block.range(4, i): pass", "step"),
        ("for j in range(x.size): block.local(100_000, np.float32)[0] = 0", r"block\.local"),
    ],
)
def test_a_kernel_fails_alike_on_both_backends(real, run, body, message):
    run(real, body, od.Error, message)


def test_signatures_are_checked_at_the_definition():
    def no_block(x: od.In): ...
    def unannotated(block: od.Block, x): ...
    def defaulted(block: od.Block, n: int = 1.5): ...
    def optional(block: od.Block, x: od.In = None): ...

    for function in (no_block, unannotated, defaulted, optional):
        with pytest.raises(od.CompileError, match=re.escape(support.line_with(function, "def"))):
            od.kernel(function)


def test_an_assert_that_pytest_rewrote_is_explained(real):
    @od.kernel
    def checked(block: od.Block):
        assert block.count == 1

    with pytest.raises(od.CompileError, match="pytest"):
        real.launch(checked)


@od.kernel
def mark_shares(block: od.Block, owners: od.Out, visits: od.InOut, size: int, step: int) -> None:
    for i in block.range(size, step):
        owners[i] = block.index
        visits.atomic_add(i, 1)


@given(st.integers(-2, 100), st.integers(1, 20), st.integers(1, 12))
def test_the_blocks_shares_are_contiguous_even_and_complete(real, size, step, blocks):
    owners, visits = real.tensor(np.full(100, -1)), real.tensor(np.zeros(100, np.int32))
    real.launch(mark_shares, owners, visits, size, step, block_dim=blocks)
    items = np.arange(0, size, step)
    assert visits.numpy().tolist() == [int(i in items) for i in range(100)]
    wanted = [block for block, share in enumerate(np.array_split(items, blocks)) for _ in share]
    assert owners.numpy()[items].tolist() == wanted


WEIGHTS = (1, 10, 100)


def weighted(value, position, *, offset=0.5):
    return value * WEIGHTS[position] + offset, position


def test_helpers_constants_local_memory_registers_and_tiling_data(real):
    rows = np.int64(2)

    @od.kernel
    def mixed(block: od.Block, data: od.In, y: od.Out) -> None:
        halves, doubles = block.local(3, np.float16), block.local(3, np.float64)
        tile = block.registers(rows, 1)
        for i in range(data.size):
            halves[i], _ = weighted(data[i], i, offset=0.25)
            doubles[i] = weighted(data[i], position=i)[0]
            tile[i % rows, 0] += od.lang.maximum(halves.load(i, 1), 0)
        y[0], y[1] = lang.sum_lanes(tile[0, 0]), lang.sum_lanes(tile[1, 0])
        y[2] = doubles[2] + math.pi

    y = real.empty(3, np.float64)
    real.launch(mixed, (1, 2, 3), y)
    assert y.numpy().tolist() == [1.25 + 300.25, 20.25, 300.5 + math.pi]


@pytest.mark.parametrize("dtype", [np.int32, np.uint64, np.float32, np.float64])
def test_atomics_lose_nothing_and_return_the_old_value(real, dtype):
    @od.kernel
    def take_tickets(block: od.Block, counter: od.InOut, tickets: od.Out) -> None:
        for i in block.range(tickets.size):
            tickets[i] = int(counter.atomic_add(0, 1))

    counter, tickets = real.tensor(np.zeros(1, dtype)), real.empty(20_000, np.int64)
    real.launch(take_tickets, counter, tickets, block_dim=8)
    assert sorted(tickets.numpy()) == list(range(20_000))


def test_a_launch_sees_the_globals_closures_and_helpers_of_its_moment(dev):
    names = {"od": od, "BASE": 1}
    exec("def helper(): return BASE", names)
    helper, extra = names["helper"], 10

    @od.kernel
    def write(block: od.Block, y: od.Out, at: int) -> None:
        y[at] = helper() + extra

    y = dev.empty(5, np.int64)
    dev.launch(write, y, 0)
    names["BASE"] = 2
    dev.launch(write, y, 1)
    extra = 20
    dev.launch(write, y, 2)
    exec("def helper(): return -BASE", names)
    helper = names["helper"]
    dev.launch(write, y, 3)
    helper.__code__ = (lambda: 5).__code__
    dev.launch(write, y, 4)
    assert y.numpy().tolist() == [11, 12, 22, 18, 25]


def test_print_works_in_the_interpreter(capsys):
    @od.kernel
    def speak(block: od.Block) -> None:
        print(f"block {block.index}")

    with od.open("cpu_ref") as dev:
        dev.launch(speak, block_dim=2)
    assert capsys.readouterr().out == "block 0\nblock 1\n"
