"""Random kernels give cpu_ref's bits through gcc, and do nothing that its sanitizers object to."""

import struct
import subprocess

import numpy as np
import pytest
from hypothesis import assume, event, given, note, settings
from hypothesis import strategies as st

import opdock as od
from opdock.kernels import emit
from support import drawn_kernels

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore::SyntaxWarning")]

# gcc would compute these itself for constants, and not always as the C library does that Python calls.
MATH = "exp", "expm1", "log", "log1p", "log2", "sin", "cos", "tanh", "erf", "pow"
AS_PYTHON = [f"-fno-builtin-{name}" for name in MATH]
STRICT = ["-std=c99", "-pedantic-errors", "-Werror=implicit-function-declaration", "-ffp-contract=off"]
SANITIZED = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
LOCAL_BYTES = 64


@pytest.fixture(scope="module")
def devices():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", " ".join(["gcc", *AS_PYTHON]))
        with od.open("cpu_ref") as interpreter, od.open("my_backend") as compiler:
            yield interpreter, compiler


@given(drawn_kernels.sources(), st.integers(0, 99))
def test_the_c_backend_agrees_with_the_interpreter(devices, source, seed):
    note(source)
    event(drawn_kernels.assert_agreement(devices, source, seed))


def program_around(text, arrays, n):
    """Return a program that runs the kernel on arrays of just their size, and prints the last three."""
    shapes = [np.array(each.shape, np.int64) for each in arrays]
    buffers, scalars = [*arrays, *shapes], [n, *struct.unpack("q", struct.pack("d", 0.25)), int(n % 2 == 0)]
    words = [f"(od_int)(uintptr_t)&buffer{at}, {each.size}" for at, each in enumerate(buffers)]
    words[len(arrays) : len(arrays)] = map(str, scalars)
    declarations = [
        f"static union {{ unsigned char bytes[{each.nbytes}]; double aligned; }} buffer{at} = "
        f"{{{{{', '.join(map(str, each.tobytes()))}}}}};"
        for at, each in enumerate(buffers)
    ]
    return f"""{text}
#include <stdio.h>
{chr(10).join(declarations)}
int main(void) {{
    od_int arguments[] = {{{", ".join(words)}}}, shown[4], local[{LOCAL_BYTES // 8}];
    od_int failure = drawn(arguments, 0, 1, (char *)local, {LOCAL_BYTES}, shown);
    fwrite(&failure, sizeof failure, 1, stdout);
    {" ".join(f"fwrite(&buffer{at}, {arrays[at].nbytes}, 1, stdout);" for at in (4, 5, 6))}
    return 0;
}}
"""


@pytest.mark.parametrize("dialect", [emit.C99, emit.GNU_C], ids=["c99", "gnu"])
@settings(max_examples=settings().max_examples // 2)
@given(source=drawn_kernels.sources(), seed=st.integers(0, 99), n=st.sampled_from([-3, 0, 2, 11]))
def test_it_is_standard_c_and_clean_under_the_sanitizers(devices, tmp_path, dialect, source, seed, n):
    note(source)
    kernel, arrays = drawn_kernels.kernel_of(source), drawn_kernels.inputs_from(seed)
    wanted = drawn_kernels.outcome(devices[0], kernel, arrays, n)
    assume(wanted[0] != "refused")
    dtypes = [*(each.dtype for each in arrays), *map(np.dtype, ["i8", "f8", "i8", *["i8"] * len(arrays)])]
    text, entries = emit.source(
        {"drawn": kernel.code().body.lower(dtypes, devices[0].info.vector_width)}, dialect
    )
    (tmp_path / "drawn.c").write_text(program_around(text, arrays, n))
    command = ["gcc", *STRICT, *SANITIZED, *AS_PYTHON, "drawn.c", "-lm"]
    subprocess.run(command, cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "a.out"], capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert (done.returncode, done.stderr.decode()) == (0, "")
    (failure,), at, results = struct.unpack_from("q", done.stdout), 8, []
    for each in arrays[4:]:
        results.append([*map(repr, np.frombuffer(done.stdout, each.dtype, each.size, at).tolist())])
        at += each.nbytes
    if failure:
        assert wanted[0] == "failed"
        assert str(entries["drawn"].error(failure, 0, [0] * 4)).endswith(wanted[2])
    else:
        assert wanted == ("ran", results)
