"""Draw the source of random kernels, which use most of the language and never do anything undefined.

Integers stay small, since each is reduced before it is assigned, and every index is reduced to its buffer.
Nothing shows the sign or the payload of a NaN. Some kernels have one value of a wrong kind.
"""

import math
import re
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import opdock as od
from opdock import lang

SIZE = 96
"""The buffers have this many elements, as 8 rows of 12, so a vector fits at any index below 32."""
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 3e38, 0.5, 2.5, -1.0, 4e9, 1e6]


class Pair(NamedTuple):
    count: int
    scale: float = 0.5


def blend(a, b, *, flip=False):
    if flip:
        a, b = b, a
    return a * 2 - b, a


@od.kernel
def put(block: od.Block, target: od.InOut, at: int, value: float = 1.5) -> None:
    target[at] = value


NAMES = {"od": od, "lang": lang, "math": math, "np": np, "Pair": Pair, "blend": blend, "put": put}
NAMES |= {"TABLE": tuple(range(3, 60, 3)), "MIXED": (1, 0.5, -2, 7.25), "ORIGIN": Pair(3)}

# In these, a letter in braces stands for an expression of a kind: bool, integer, float, number (an integer
# or a float), vector, "either" (a scalar or a vector), integer vector (w) or mask.
LEAVES = {
    "b": ["b0", "flag", "True", "False"],
    "i": [
        "i0",
        "i1",
        "n",
        "0",
        "1",
        "-1",
        "2",
        "-7",
        "64",
        "block.index",
        "block.width",
        "x.ndim",
        "ORIGIN.count",
    ],
    "f": ["f0", "f1", "s", "0.0", "-0.0", "0.1", "2.0", "-2.5", "1e30", "1e-42", "math.inf", "math.nan"],
    "n": ["n0", "i0", "f0", "0", "3"],
    "v": ["v0", "v1", "x.load(3)"],
    "e": ["e0"],
    "w": ["w0", "block.lane_numbers()", "k.load_int(5)"],
    "m": ["m0", "block.mask(3)"],
}
FORMS = {
    "b": [
        *(
            f"{{{a}}} {symbol} {{{b}}}"
            for symbol in ("<", "<=", "==", "!=", ">")
            for a, b in ("ii", "ff", "ni")
        ),
        *("not {n}", "{b} and {b}", "{b} or {b}", "{b} ^ {b}", "{b} & {b}", "bool({f})", "{i} < {i} <= {f}"),
        *("math.isnan({f})", "math.isinf({f})", "math.isfinite({n})", "{i} in TABLE", "{n} not in MIXED"),
        *(
            "{i} in range({i}, {i}, 3)",
            "({i}, {i}) < ({i}, {i})",
            "x.shape == ({i}, 12)",
            "x.shape != k.shape",
        ),
    ],
    "i": [
        *(f"{{i}} {symbol} {{i}}" for symbol in ("+", "-", "*", "&", "|", "^", "//", "%")),
        *(
            "{i} // ({i} | 1)",
            "{i} % ({i} | 1)",
            "{i} // 4",
            "{i} % 8",
            "{i} // -3",
            "divmod({i}, {i} | 1)[1]",
        ),
        *(
            "{i} << ({i} & 3)",
            "{i} >> ({i} & 63)",
            "({i} % 5 - 2) ** ({i} % 6)",
            "2 ** ({i} % 5 - 1)",
            "{b} + {b}",
        ),
        *(
            "-{i}",
            "~{i}",
            "abs({i})",
            "min({i}, {i})",
            "max({i}, {i}, {b} + 0)",
            "{i} if {b} else {i}",
            "{i} or {i}",
        ),
        *(f"{name}({{n}}) % 101" for name in ("int", "round", "math.floor", "math.ceil")),
        *(
            "k[{i} % 96]",
            "k[{i} % 8, {i} % 12]",
            "q[{i} % 96]",
            "TABLE[{i} % 22 - 2]",
            "x.shape[{i} % 4 - 2]",
        ),
        *(
            "lang.wrapping_mul({i}, 0x7E3779B97F4A7C15) >> 57",
            "len(range({i}, {i}, {i} | 1))",
            "(i1 := {i} % 50)",
        ),
        *("lang.sum_lanes({w}) % 103", "lang.max_lanes({w}) % 107", "{w}[{i} & 3] % 109", "Pair({i}).count"),
        *("z.atomic_max({i} % 4, {i})", "z.atomic_min(1, {i})", "z.atomic_exchange(2, {i} % 9)"),
        *("z.atomic_cas(2, {i} % 2, {i} % 9)", "z.atomic_add(3, {i} % 5)", "block.range({i}, 2).stop"),
    ],
    "f": [
        *(f"{{f}} {symbol} {{{b}}}" for symbol in ("+", "-", "*", "/", "//", "%", "**") for b in "fn"),
        *(f"math.{name}({{n}})" for name in ("sqrt", "exp", "expm1", "log", "log1p", "log2", "sin", "cos")),
        *("math.tanh({f})", "math.erf({f})", "math.fabs({n})", "math.pow({f}, {n})", "math.fmod({f}, {f})"),
        *("-{f}", "abs({f})", "float({n})", "min({f}, {f})", "max({f}, {f})", "{i} / ({i} | 1)", "{f} ** 2"),
        *("x[{i} % 96]", "x[{i} % 8, {i} % 12]", "h[{i} % 96]", "scratch[{i} % 2, 1]", "{f} if {b} else {f}"),
        *("lang.sum_lanes({v})", "lang.max_lanes({e})", "{v}[{i} & 3]", "Pair(scale={f}, count=1).scale"),
        *(
            "y.atomic_max(0, {f})",
            "y.atomic_min(1, {f})",
            "y.atomic_add(2, {f})",
            "y.atomic_exchange(3, {f})",
        ),
    ],
    "n": [
        *(
            "{i} if {b} else {f}",
            "max({i}, {f})",
            "min({n}, {n})",
            "{n} and {n}",
            "MIXED[{i} % 4]",
            "-{n}",
            "abs({n})",
        ),
        *(f"{{n}} {symbol} {{n}}" for symbol in ("+", "-", "*", "//", "%")),
        *("blend({n}, {i}, flip={b})[{b}]", "{n} ** 2"),
    ],
    "v": [
        *(f"{{{a}}} {symbol} {{{b}}}" for symbol in "+-*/" for a, b in ("vv", "vn", "fv", "ev")),
        *(f"lang.{name}({{v}})" for name in ("sqrt", "exp", "erf", "log", "tanh", "sin", "cos", "sigmoid")),
        *(
            "lang.rsqrt({e})",
            "lang.floor({v})",
            "lang.round({v})",
            "lang.cumsum_lanes({v})",
            "-{v}",
            "abs({v})",
        ),
        *("lang.fma({v}, {n}, {e})", "lang.maximum({v}, {e})", "lang.minimum({f}, {v})", "{v} ** 3"),
        *("lang.where({m}, {e}, {n})", "lang.interleave({v}, {v})[{b}]", "lang.shift_lanes({v}, {i}, {f})"),
        *(
            "lang.to_floats({w})",
            "lang.from_bits({w} & 0xBFFFFFFF)",
            "block.splat({n})",
            "tile[{b}, {i} % 2]",
        ),
        *(
            "x.load({i} % 32, {i}, {f})",
            "h.load({i} % 32, {m})",
            "x.load(({i} % 3, 2))",
            "{v} if {b} else {v}",
        ),
        *(
            "x.gather({i} % 32, {w} & 63, {m}, {f})",
            "h.load_strided(40, {i} % 5 - 2, {i})",
            "blend({v}, {e})[0]",
        ),
    ],
    "e": [
        "{e} + {n}",
        "{i} * {e}",
        "-{e}",
        "abs({e})",
        "{e} / {f}",
        "{e} - {e}",
        "{v} if {b} else {n}",
        "{v}",
    ],
    "w": [
        *(f"{{w}} {symbol} {{{b}}}" for symbol in ("+", "-", "*", "&", "|", "^") for b in "wi"),
        *(
            "{i} - {w}",
            "{w} << ({w} & 31)",
            "{w} >> ({i} & 31)",
            "1 << ({w} & 31)",
            "-{w}",
            "~{w}",
            "abs({w})",
        ),
        *("{w} * 0x9E3779B1", "lang.to_ints({v})", "lang.to_bits(block.splat({i}))", "block.splat_int({i})"),
        *("lang.maximum({w}, {i} % 99)", "lang.minimum({w}, {w})", "lang.where({m}, {w}, {i})"),
        *(
            "lang.dot_u8({w}, {w}, {w})",
            "lang.dot_s8({w}, {w}, {w})",
            "lang.dot_small({w}, {w} & 0x7F7F7F7F, {w})",
        ),
        *("lang.cumsum_lanes({w})", "lang.shift_lanes({w}, {i})", "lang.interleave({w}, {w})[1]"),
        *(
            "q.load_int({i} % 32, {i}, {i})",
            "k.gather_int(7, {w} & 63)",
            "q.gather_int(0, {w} & 63, {m}, -3)",
        ),
        *("q.load_quads({i} % 32)", "q.load_quads(1, {i})", "q.splat_quad({i} % 90)"),
    ],
    "m": [
        *(f"{{{a}}} {symbol} {{{a}}}" for symbol in ("<", "<=", "==", "!=", ">=") for a in "vw"),
        *(
            "{v} > {n}",
            "{f} < {v}",
            "{w} > {i} % 9",
            "{m} & {m}",
            "{m} | {m}",
            "{m} ^ {m}",
            "~{m}",
            "block.mask({i})",
        ),
    ],
}
STATEMENTS = [
    *("b0 = {b}", "i0 = {i} % 61 - 30", "i1 = {i} % 50", "f0 = {f}", "f1 += {n}", "v0 = {v}", "v1 *= {e}"),
    *("n0 = {n} % 50", "n0 = {i} % 7", "n0 = {f}", "e0 = {f}", "e0 += {v}", "e0 = {e} * 0.5 + 0.0"),
    *("w0 = {w}", "m0 = {m}", "f0, f1 = f1, {f}", "i0, i1 = divmod({i} % 200, 7)", "tile[{b}, 1] += {v}"),
    *("y[{i} % 96] = {n}", "y[{i} % 8, {i} % 12] += {f}", "z[{i} % 96] = {i}", "scratch[{b}, 1] = {f}"),
    *(
        "y.store({i} % 32, {e}, {i})",
        "y.store(9, {v}, {m})",
        "y.stream({i} % 32, {v})",
        "put(block, y, {i} % 96)",
    ),
    *(
        "y.scatter(4, {w} & 15, {v}, {m})",
        "z.store(8 + {i} % 32, {w} >> 20, {m})",
        "put(block, y, value={f}, at=5)",
    ),
    *("z.scatter(8, {w} & 7, {w} >> 20)", "assert {b} or {b} or {b}, 'drawn'"),
    "for j in block.parallel(range(i0, 1, -2)): put(block, y, j + 20, y[j + 20] + f0)",
    "for j in block.parallel(range({i} % 14)): z[j] += 60 // (j - i0)",
]
HEADERS = [
    *("if {b}:", "if {n}:", "for i0 in range({i} % 4):", "for i1 in reversed(range({i} % 9, -2, -3)):"),
    *("for n0 in MIXED:", "for i0 in x.shape:", "for i1 in block.range({i} % 7, 2):"),
    "while (fuel := fuel - 1) > 0 and {b}:",
]
LIBRARY_MATH = re.compile(r"math\.(exp|log|sin|cos|tanh|erf|pow)|\{f\} \*\* \{")
"""These forms call the C library, whose last bits differ between devices."""
START = """\
def drawn(block: od.Block, x: od.In, h: od.In, k: od.In, q: od.In, y: od.InOut, z: od.InOut, out: od.Out,
          n: int, s: float = 0.25, *, flag: bool = True):
    b0, i0, i1, f0, f1, n0, fuel = n > 0, n, 5, s, x[7], 1, 6
    e0 = x.load(1) if n else 0.1
    v0, v1, w0, m0 = x.load(0), h.load(16), k.load_int(0), x.load(8) > 0.0
    tile, scratch = block.registers(2, 2), block.local((2, 3), np.float32)
    for j in block.parallel(range(6)):
        scratch[divmod(j, 3)] = x[j]
"""
END = """
    for at in range(7):
        out[at] = (b0, i0, i1, f0, f1, n0, fuel)[at]
    for at in range(block.width):
        out[8 + at] = (v0 + e0)[at] if at & 1 else lang.where(m0, v1, tile[0, 1])[at]
        out[24 + at] = w0[at]
"""


class _Writer:
    def __init__(self, random, has_a_mistake, has_library_math):
        self._forms = {
            kind: [form for form in forms if has_library_math or not LIBRARY_MATH.search(form)]
            for kind, forms in FORMS.items()
        }
        self._random = random
        self._mistakes_left = int(has_a_mistake)

    def filled(self, form, depth):
        first, *rest = form.split("{")
        return first + "".join(self._expression(piece[0], depth) + piece[2:] for piece in rest)

    def _expression(self, kind, depth):
        random = self._random
        # An integer for a number could grow without a bound, so a mistake is always of a kind with lanes.
        if self._mistakes_left and random.random() < 0.05:
            self._mistakes_left = 0
            return random.choice(["x", "None", "(1, 2)", "m0" if kind != "m" else "v0", "block"])
        if not depth or random.random() < 0.25:
            return f"({random.choice(LEAVES[kind])})"
        return f"({self.filled(random.choice(self._forms[kind]), depth - 1)})"

    def lines(self, count, indent, is_in_loop=False):
        random = self._random
        for _ in range(count):
            chance, margin = random.random(), "    " * indent
            if chance < 0.25 and indent < 4:
                header = random.choice(HEADERS)
                yield margin + self.filled(header, 2)
                yield from self.lines(random.randint(1, 3), indent + 1, is_in_loop or header[:2] != "if")
                if random.random() < 0.3:
                    yield f"{margin}else:"
                    yield from self.lines(1, indent + 1, is_in_loop)
            elif chance < 0.35 and is_in_loop:
                yield margin + self.filled(f"if {{b}}: {random.choice(['break', 'continue'])}", 1)
            else:
                yield margin + self.filled(random.choice(STATEMENTS), 3 if chance > 0.7 else 2)


@st.composite
def sources(draw, has_library_math=True):
    """Draw a kernel's source. Hypothesis shrinks the number of its statements."""
    count, random = draw(st.integers(1, 10)), draw(st.randoms(use_true_random=True))
    return START + "\n".join(_Writer(random, random.random() < 0.25, has_library_math).lines(count, 1)) + END


def kernel_of(source):
    names = dict(NAMES)
    exec(compile(source, "drawn.py", "exec"), names)
    return od.kernel(names["drawn"])


def inputs_from(seed):
    random = np.random.default_rng(seed)
    floats = (3 * random.standard_normal((2, SIZE))).astype(np.float32)
    floats[0, random.integers(0, SIZE, 8)] = random.choice(SPECIAL, 8)
    whole = random.integers(-99, 99, SIZE, np.int32), random.integers(-128, 128, SIZE, np.int8)
    arrays = floats[0], floats[1].astype(np.float16), *whole, floats[1], whole[0][::-1], np.zeros(SIZE)
    return [array.reshape(8, -1) for array in arrays]


def outcome(dev, kernel, arrays, n):
    tensors = [*map(dev.tensor, arrays)]
    try:
        dev.launch(kernel, *tensors, n, flag=n % 2 == 0)
        dev.synchronize()
    except od.CompileError as refusal:
        return "refused", str(refusal)
    except od.LaunchError as failure:
        return "failed", re.search(r"failed: (\w+)", str(failure))[1], re.search(r"\.py:\d+", str(failure))[0]
    results = [tensor.numpy().ravel() for tensor in tensors[4:]]
    return "ran", [[repr(value) for value in result.tolist()] for result in results]


def assert_agreement(devices, source, seed):
    """Run a kernel on two devices with several arguments, and return how the last run ended."""
    kernel = kernel_of(source)
    for n in (-3, 0, 2, 11):
        wanted, got = (outcome(dev, kernel, inputs_from([seed, n + 3]), n) for dev in devices)
        assert got == wanted, f"with n = {n}, {got} is not {wanted}"
    return wanted[0]
