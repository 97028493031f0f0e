"""The emitter's text and refusals, and kernels whose names or size would trouble a C compiler."""

import re
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opdock as od
from opdock.kernels import emit
from support import drawn_kernels, kernels

FLOATS = [np.dtype("float32"), np.dtype("float32"), np.dtype("float64")]
needs_compiler = pytest.mark.extras
C_WORDS = """
int double char long goto register restrict local kernel half block bool true false exp fabs INFINITY errno
main v_x f_drawn t1 t2 block1 result0 od_int OD_WIDTH od_fail arguments count index __LINE__ __func__ _Pragma
M_PI_2 linux unix é 变量 x_2 x__2 v_x_2 tile_storage
"""


def scale_module(width=8):
    return kernels.scale.code().body.lower(FLOATS, width)


def kernel_of(source, filename="drawn.py"):
    names = dict(drawn_kernels.NAMES)
    exec(compile(source, filename, "exec"), names)
    return od.kernel(names["drawn"])


@pytest.fixture(scope="module")
def compiler():
    with od.open("my_backend") as dev:
        yield dev


def test_a_loop_reads_as_a_loop_and_gets_only_the_prelude_that_it_needs():
    text = emit.source({"scale": scale_module()}, emit.C99).text
    assert "od_store_float32(v_y, v_i, v_factor * od_load_float32(v_x, v_i)); /* line 11 */" in text
    assert "for (;;) {" in text
    assert not re.search(r"goto|od_floats|float16|__attribute__|__builtin", text)


def test_a_kernel_with_no_vector_and_no_parallel_loop_gets_one_thread():
    assert emit.source({"scale": scale_module()}, emit.OPENCL_C, threads=4).entries["scale"].threads == 1


def test_a_dialect_replaces_a_definition_and_may_use_the_others():
    prelude = "OD_INLINE double od_load_float32(od_buffer x, od_int i) { return read(x, od_absolute(i)); }"
    text = emit.source({"scale": scale_module()}, emit.C99.extended("mine", prelude)).text
    assert text.count("double od_load_float32(") == 1
    assert text.index("od_int od_absolute(") < text.index(prelude)


def test_a_prelude_may_be_written_as_c_programmers_do():
    mine = emit.GNU_C.extended(
        "mine",
        """
        // This helper is unlike od_nonesuch.
        static od_int helper(od_int i) { return od_absolute(i); }

        static inline SCALAR
        od_load_DTYPE(od_buffer x, od_int i) { return helper(i); }

        OD_INLINE od_VECTOR od_load_vector_DTYPE(od_buffer x, od_int i) { return my_load(x, i); }
        """,
    )
    text = emit.source({"scale": scale_module()}, mine).text
    assert (
        text.index("od_int od_absolute(")
        < text.index("helper(od_int")
        < text.index("od_load_float32(od_buffer")
    )
    assert text.count("od_load_float32(od_buffer") == 1
    loading = kernel_of("def drawn(block: od.Block, y: od.InOut): y.store(0, y.load(1))")
    assert "my_load" in emit.source({"loading": loading.code().body.lower(["float32"], 8)}, mine).text


def test_a_misspelt_definition_is_refused():
    with pytest.raises(od.ArgumentError, match="defines od_fma_float, which the dialect 'c' lacks"):
        emit.C99.extended("mine", "#define od_fma_float my_fma")


@pytest.mark.parametrize(
    ("body", "most"),
    [
        ("pass", 0),
        ("block.local(3, np.float32); block.local(100, np.int8)", 192),
        ("block.local(n, np.int8)", sys.maxsize),
        ("for i in range(n): block.local(1, np.int8)", sys.maxsize),
    ],
)
def test_the_most_local_memory_that_a_kernel_takes(body, most):
    module = kernel_of(f"def drawn(block: od.Block, n: int):\n    {body}").code().body.lower(["int64"], 8)
    assert emit.source({"drawn": module}, emit.C99).entries["drawn"].most_local_bytes == most


def test_lowering_takes_a_dtype_for_each_parameter():
    with pytest.raises(od.ArgumentError, match=r"\['x', 'y', 'factor'\], but got 2 dtypes"):
        kernels.scale.code().body.lower([np.float32] * 2, 8)


@pytest.mark.parametrize(
    ("modules", "dialect", "threads", "message"),
    [
        (lambda: {"a b": scale_module()}, emit.C99, 1, "C identifier"),
        (lambda: {"od_fail": scale_module()}, emit.C99, 1, "does not begin with od_"),
        (dict, emit.C99, 1, "one or more"),
        (lambda: {"a": scale_module(4), "b": scale_module(8)}, emit.C99, 1, "at one power of two"),
        (lambda: {"a": scale_module(12)}, emit.C99, 1, "at one power of two"),
        (lambda: {"a": scale_module(None)}, emit.C99, 1, "at one power of two"),
        (lambda: {"a": kernels.scale.code().body.lower(None, 8)}, emit.C99, 1, "dtypes of a are open"),
        (lambda: {"a": scale_module()}, emit.OPENCL_C, 3, "divisor of the vector width, 8"),
        (lambda: {"a": scale_module()}, emit.GNU_C, 4, "has no threads"),
        (lambda: {"a": scale_module()}, emit.Dialect("empty", ""), 1, r"does not define OD_\w+; add"),
    ],
)
def test_what_it_refuses(modules, dialect, threads, message):
    with pytest.raises(od.ArgumentError, match=message):
        emit.source(modules(), dialect, threads)


@needs_compiler
@settings(max_examples=12)
@given(st.lists(st.sampled_from(C_WORDS.split()), min_size=7, max_size=7, unique=True))
def test_no_name_changes_the_meaning(compiler, names):
    helper, first, x, y, i, total, tile = names
    kernel = kernel_of(f"""
def {helper}({total}, {i}): return {total} * 2 + {i}
def drawn({first}: od.Block, {x}: od.In, {y}: od.Out):
    {total}, {tile} = 0, {first}.registers(1, 1)
    for {i} in range(3):
        {total} = {helper}({total}, {x}[{i}])
        {tile}[0, 0] += 1.0
    {y}[0], {y}[1] = {total}, math.floor({tile}[0, 0][0])
""")
    result = compiler.empty(2, np.int64)
    compiler.launch(kernel, compiler.tensor([1, 5, 7]), result)
    assert result.numpy().tolist() == [21, 3]


@needs_compiler
def test_messages_and_file_names_stay_text(compiler):
    text = '*/ "\\\n#error ??/ %s é \x01'
    kernel = kernel_of(f"def drawn(block: od.Block, n: int): block.fail({text + ' {}'!r}, n)", f"{text}.py")
    compiler.launch(kernel, -(2**63))
    with pytest.raises(od.LaunchError) as failure:
        compiler.synchronize()
    assert f"{text} {-(2**63)}\n  in block 0, at {text}.py:1" in str(failure.value)


@needs_compiler
def test_long_chains_of_branches_nest_no_deeper_than_c_allows(compiler):
    chain = "".join(f"    elif n == {n}: y[0] = {n * n}\n" for n in range(1, 200))
    in_a_row = "".join(f"    if n > {n}: y[1] += 1\n" for n in range(1200))
    kernel = kernel_of(
        f"def drawn(block: od.Block, y: od.InOut, n: int):\n    if n == 0: pass\n{chain}{in_a_row}"
    )
    y = compiler.tensor([0, 0])
    compiler.launch(kernel, y, 190)
    assert y.numpy().tolist() == [190 * 190, 190]
    assert " " * 4 * 63 not in compiler.inspect(kernel, y, 1, stage="c")


@needs_compiler
def test_constants_keep_their_width_and_every_bit(compiler):
    kernel = kernel_of("""
def drawn(block: od.Block, whole: od.Out, real: od.Out, n: int):
    whole[0] = max(n, 0) and (100_000 if n > 1 else 3) * (100_000 if n > 2 else 5)
    whole[1], whole[2], whole[3] = -(2**63), 2**62 >> (n + 33), 1 << (n + 33)
    real[0], real[1], real[2], real[3] = 0.1, -0.0, 5e-324, -math.inf
""")
    whole, real = compiler.empty(4, np.int64), compiler.empty(4, np.float64)
    compiler.launch(kernel, whole, real, 3)
    assert whole.numpy().tolist() == [10**10, -(2**63), 2**26, 2**36]
    assert real.numpy().tobytes() == np.array([0.1, -0.0, 5e-324, -np.inf]).tobytes()


def test_print_is_refused_with_its_line():
    module = kernel_of("def drawn(block: od.Block):\n    print(1)").code().body.lower([], 8)
    with pytest.raises(od.UnsupportedError, match=r"drawn\.py:2: print"):
        emit.source({"drawn": module}, emit.C99)
