"""What the interpreter runs, the compiler runs too, with the same result or the same failure."""

import collections
import math
import textwrap

import numpy as np
import pytest

import opdock as od
from opdock import lang

ROWS = 2
HALVES = (1, 0.5, 0.25)
LOWEST = "-inf"


def kernel_with(body, **helpers):
    names = {
        "od": od,
        "lang": lang,
        "math": math,
        "ROWS": ROWS,
        "HALVES": HALVES,
        "LOWEST": LOWEST,
        **helpers,
    }
    header = "def kernel(block: od.Block, x: od.In, y: od.Out, n: int):\n"
    exec(header + textwrap.indent(textwrap.dedent(body), "    "), names)
    return od.kernel(names["kernel"])


def result_of(dev, kernel, x, n, size, dtype=np.float64):
    y = dev.empty(size, dtype)
    dev.launch(kernel, dev.tensor(x), y, n)
    return y.numpy()


def test_assignment_expressions(real):
    kernel = kernel_with("""
        y[0] = (twice := 2 * n) + twice
        y[1] = n + (n := n + 1) * n
        if (first := x[0]) > 0 and (second := x[1] - first):
            y[2] = second
        i = total = 0
        while (i := i + 1) < n:
            total += (step := i * i) + step
        y[3] = total
        y[at] = (at := n + 0)
        y[5] = (left := x[0] - 1) or left + 9
        y[6] = lang.sum_lanes((v := x.load(0, 2)) * v)
    """)
    assert result_of(real, kernel, np.float32([1, 3]), 3, 7).tolist() == [12, 19, 2, 28, 4, 9, 10]


def test_assignment_expressions_beside_registers(real):
    kernel = kernel_with("""
        sums = block.registers(1, 1)
        i = done = 0
        while (left := x.size - i) > 0:
            sums[0, 0] += x.load(i, left)
            i += block.width
        (other := block.registers(1, 1))[0, 0] = sums[0, 0] * n
        y[0] = lang.sum_lanes(sums[0, 0]) + done
        y[1] = lang.sum_lanes(other[0, 0])
    """)
    assert result_of(real, kernel, np.ones(19, np.float32), 3, 2).tolist() == [19, 57]


def last_register(block, rows, columns):
    table = block.registers(rows, columns)
    for row in range(rows):
        for column in range(columns):
            table[row, column] += row * columns + column
    return lang.max_lanes(table[rows - 1, columns - 1])


def test_registers_of_any_size_up_to_64(real):
    kernel = kernel_with(
        """
        for _ in range(2):
            doubled, halved = block.registers(ROWS * 2, 1), block.registers(1, block.width // 2)
            doubled[3, 0] += 5.0
            halved[0, block.width // 2 - 1] += 6.0
        y[0], y[1] = lang.max_lanes(doubled[3, 0]), lang.max_lanes(halved[0, block.width // 2 - 1])
        y[2] = last_register(block, ROWS + 1, n)
        """,
        last_register=last_register,
    )
    for columns in (1, 64, 5):
        assert result_of(real, kernel, [0.0], columns, 3).tolist() == [5, 6, 3 * columns - 1]
    for columns in (0, 65, -1):
        with pytest.raises(od.LaunchError, match=f"asks for 3 by {columns} vectors; give sizes from 1 to 64"):
            result_of(real, kernel, [0.0], columns, 3)


def first_lane(block, vector):
    return lang.max_lanes(lang.where(block.mask(1), vector, -math.inf))


def finish(vector):
    return lang.max_lanes(vector)


def test_a_variable_may_start_as_a_scalar_and_become_a_vector(real):
    kernel = kernel_with(
        """
        total, peak, decayed, pair = 0, -math.inf, 0.1, (1.0, 2.0)
        for i in range(n):
            v = block.splat(x[i])
            total += v
            peak = lang.maximum(peak, v)
            decayed = abs(-decayed * 9) / x[2] + v
            pair = pair[1], pair[0] * v
        y[0], y[1] = first_lane(block, total), first_lane(block, peak)
        y[2], y[3] = first_lane(block, decayed), first_lane(block, pair[0] - pair[1])
        y[4] = finish(lang.where(total > 1, total, 0.0)) + finish(total)
        """,
        first_lane=first_lane,
        finish=finish,
    )
    x, single = np.float32([0, 2, 1]), np.float32
    first = single(0.1 * 9)
    assert first != single(0.1) * single(9)  # the first turn computes on a scalar, in float64
    assert result_of(real, kernel, x, 1, 5).tolist() == [0, 0, first, 2, 0]
    assert result_of(real, kernel, x, 2, 5).tolist() == [2, 2, first * single(9) + single(2), -4, 4]
    with pytest.raises(od.LaunchError, match="TypeError"):  # no turn has made a vector
        result_of(real, kernel, x, 0, 5)
    with pytest.raises(od.LaunchError, match="ZeroDivisionError"):
        result_of(real, kernel, np.float32([1, 1, 0]), 1, 5)


def test_such_a_variable_serves_wherever_a_vector_does(real):
    kernel = kernel_with("""
        v = x.load(0) if n else 0.0
        table, width = block.registers(1, 1), block.width
        table[0, 0] = v
        y.store(0, v)
        y.stream(width, v)
        y.store(2 * width, lang.fma(v, 2, 1) + lang.sqrt(v) + lang.power_of_two(v) + table[0, 0])
        y.store(3 * width, lang.interleave(v, v)[1] + lang.sum_lanes(v) / width + lang.exp(v - 4))
    """)
    width = real.info.vector_width
    x = np.full(width, 4, np.float32)
    assert (
        result_of(real, kernel, x, 1, 4 * width, np.float32).tolist()
        == np.repeat([4, 4, 31, 9], width).tolist()
    )
    with pytest.raises(od.LaunchError, match="vector"):
        result_of(real, kernel, x, 0, 4 * width, np.float32)


def test_tuples_of_integers_and_floats_and_floats_from_text(real):
    kernel = kernel_with("""
        total = 0.0
        for weight in HALVES:
            total += weight
        y[0], y[1], y[2] = total, (n, 2.5)[n], x[HALVES[0]]
        y[3], y[4], y[5], y[6] = float("inf"), float(LOWEST), float("1e-3"), float("nan")
    """)
    wanted = [1.75, 2.5, 8, math.inf, -math.inf, 1e-3, math.nan]
    np.testing.assert_array_equal(result_of(real, kernel, [7.0, 8.0], 1, 7), wanted)


def test_mixed_tuples_may_be_searched_and_nested(real):
    kernel = kernel_with("""
        y[0], y[1] = (n in (1, 2.5, 3)) + 2 * (n in HALVES), 0
        for a, b in ((1, 2), (n, 4.5)):
            y[1] += a * b
    """)
    assert result_of(real, kernel, [0.0], 3, 2).tolist() == [1, 15.5]


def test_a_comparison_serves_as_an_integer(real):
    kernel = kernel_with("""
        yes, table = n > 0, block.registers(2, 1)
        table[yes, 0] = lang.where(block.mask(yes), x.load(0, yes), 0)
        y[not yes], y[yes] = x[yes] + lang.wrapping_add(yes, 1), lang.sum_lanes(table[1, 0])
        if n > 1:
            block.fail("it is {}", yes)
    """)
    assert result_of(real, kernel, np.float32([7, 8]), 1, 2).tolist() == [10, 7]
    with pytest.raises(od.LaunchError, match="it is 1"):
        result_of(real, kernel, np.float32([7, 8]), 2, 2)


def test_any_byte_but_0_loads_as_true(real):
    flags, y = real.tensor([False] * 5), real.empty(5)
    np.from_dlpack(flags).view(np.uint8)[:] = [0, 1, 2, 128, 255]
    real.launch(kernel_with("for i in range(n): y[i] = x[i] + 2 * (x[i] == 1)"), flags, y, 5)
    assert y.numpy().tolist() == [0, 3, 3, 3, 3]


def differences(x, count):
    if count > 1:
        first = x[0]
    total = 0.0
    for i in range(1, count):
        total += x[i] - first
    return total


def llvm(value):
    return value + 1


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("y[0] = n in range(-10, LARGEST)", 1),
        ("y[0] = n in range(LARGEST, -10, -2)", 1),
        ("y[0] = n in range(LARGEST - 1, -10, -2)", 0),
        ("y[0] = (x[0] in range(5)) + 2 * (x[0] / 2 in range(5))", 1),
        ("y[0] = 0\nfor i in block.range(LARGEST, 8):\n    y[0] = 1\n    break", 1),
        ("y[0] = differences(x, 1) + differences(x, 2)", 4),
        ("y[0] = llvm(n)", 4),
        ("q = math.nan * n; y[0] = (q in (q,)) + 2 * (q not in (1, q)) + 4 * (q in range(LARGEST))", 2),
        ("y[0] = len(reversed(range(-(2**62) - n, LARGEST, 2**61)))", 7),
        ("y[0] = len((1.0,) * block.width) - block.width + x[(1,)]", 5),
        ("y[0] = Renamed(1, n)[1]", 3),
        (
            "t, big = 0.0, block.mask(0)\nfor i in range(n):\n"
            "    if i > 0: big = t > 1.5\n    t += x.load(0, 1)\n"
            "y[0] = lang.sum_lanes(lang.where(big, 1.0, 0.0))",
            1,
        ),
        ("t = n\n" + "t = (t,)\n" * 24 + "y[0] = t == t", 1),
    ],
)
def test_corners_of_the_language(real, body, wanted):
    renamed = collections.namedtuple("Renamed", ["class", "b"], rename=True)
    kernel = kernel_with(body, LARGEST=2**63 - 1, differences=differences, llvm=llvm, Renamed=renamed)
    assert result_of(real, kernel, np.float32([1, 5]), 3, 1).tolist() == [wanted]


def test_local_memory_whose_size_overflows_is_refused(real):
    with pytest.raises(od.Error, match=r"block\.local asks for"):
        result_of(real, kernel_with("y[0] = block.local((n, n), np.int8).size", np=np), [0.0], 2**32, 1)


def test_registers_that_would_overflow_the_stack_are_refused(real):
    tables = "".join(f"t{number} = block.registers(n, n)\n" for number in range(9))
    with pytest.raises(od.CompileError, match=r":10: .* 36,864 vectors by now, and the most is 32,768"):
        result_of(real, kernel_with(tables), [0.0], 1, 1)


def test_calls_are_too_deep_whichever_function_is_met_first(real):
    helpers = {}
    exec(
        "def f0(a): return a\n" + "".join(f"def f{n}(a): return f{n - 1}(a)\n" for n in range(1, 40)), helpers
    )
    with pytest.raises(od.CompileError, match="more than 32 calls deep"):
        result_of(real, kernel_with("y[0] = f20(n) + f39(n)", **helpers), [0.0], 1, 1)


def test_helpers_that_differ_only_in_whose_defaults_they_are_differ(real):
    for parameters, wanted in [("a=1, b=2, c", 20), ("a, b=1, c=2", 10)]:
        helpers = {}
        exec(f"def g(*, {parameters}): return a + 10 * b + c", helpers)
        assert result_of(real, kernel_with("y[0] = g(a=0, c=0)", g=helpers["g"]), [0.0], 0, 1) == [wanted]


def test_a_compiler_never_drops_what_only_an_interpreter_can_do():
    with od.open("numba_fast") as dev, pytest.raises(od.UnsupportedError, match="need an interpreter"):
        result_of(dev, kernel_with("block.splat(1).lanes.sort()"), [0.0], 0, 1)


def with_defaults(value, root=math.sqrt, *, squash=lang.sigmoid, factor=2, pair=(1, 2), helper=llvm):
    return math.isnan(root(-value)) + helper(value) * factor + pair[1], squash


def test_a_default_may_be_any_constant_whichever_backend_has_run_first():
    kernel = kernel_with(
        "a, squash = with_defaults(n); y[0] = a + squash(block.splat(0))[0]", with_defaults=with_defaults
    )
    for backend in ("cpu_ref", "numba_fast"):
        with od.open(backend) as dev:
            assert result_of(dev, kernel, [0.0], 3, 1).tolist() == [11.5]


class Summed(collections.namedtuple("Summed", "a")):
    def __add__(self, other):
        return Summed(self.a + other.a)


def test_a_named_tuple_with_operators_of_its_own_is_refused(real):
    with pytest.raises(od.CompileError, match="may not override its operators"):
        result_of(real, kernel_with("y[0] = (Summed(n) + Summed(1))[0]", Summed=Summed), [0.0], 3, 1)
