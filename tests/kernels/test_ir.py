"""The IR as its users meet it: its text, its verifier, its summary and its limits."""

import re
import textwrap

import numpy as np
import pytest

import opdock as od
from opdock import lang, plugin
from opdock.kernels import ir
from support import kernels

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


@od.kernel
def doubled(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in range(x.size):
        y[i] = 2.0 * x[i]


def test_the_ir_is_shown_alike_on_both_backends(real):
    text = real.inspect(doubled, real.zeros(3), y=real.zeros(3, np.float16))
    assert re.sub(r" +# line \d+", "", text) == textwrap.dedent("""\
        function doubled(%x: buffer[float32], %y: buffer[float16]):
            %1: int = size %x
            jump block1(0)
          block1(%i: int):
            %2: bool = less %i, %1
            branch %2, block2, block3
          block2:
            %3: int = add %i, 1
            %4: float = load %x, %i
            %5: float = multiply 2.0, %4
            store %y, %i, %5
            jump block1(%3)
          block3:
            return""")


def test_a_compiler_shows_its_own_stages_too():
    @od.kernel
    def roots(block: od.Block, y: od.InOut) -> None:
        y.store(0, lang.sqrt(y.load(0)))

    with od.open("numba_fast") as dev:
        llvm, assembly = (dev.inspect(roots, dev.zeros(16), stage=stage) for stage in ("llvm", "asm"))
        assert f"@llvm.sqrt.v{dev.info.vector_width}f32" in llvm
        assert re.search(r"^opdock_roots_0:.*sqrt", assembly, re.DOTALL | re.MULTILINE)
        with pytest.raises(od.UnsupportedError, match=r"no stage 'ptx'; choose from \['ir', 'llvm', 'asm'\]"):
            dev.inspect(roots, dev.zeros(16), stage="ptx")
    with od.open("cpu_ref") as dev, pytest.raises(od.UnsupportedError, match="no stage 'asm'"):
        dev.inspect(roots, dev.zeros(16), stage="asm")


def with_a_wrong_type(blocks):
    blocks[2].instructions[2].operands = ir.Constant(ir.Type.INT, 2), blocks[2].instructions[1].results[0]


def with_a_value_from_another_path(blocks):
    blocks[3].instructions.append(blocks[2].instructions[-1])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_a_wrong_type, r"multiply\(int, float\) .* wrong operands"),
        (with_a_value_from_another_path, "store.* may use a value before it is assigned"),
        (lambda blocks: blocks[2].instructions.reverse(), "may use a value before it is assigned"),
        (lambda blocks: blocks[2].instructions.append(blocks[2].instructions[0]), "for the second time"),
        (lambda blocks: setattr(blocks[0], "terminator", ir.Jump(blocks[1])), "block0 lacks a terminator"),
        (lambda blocks: blocks.pop(), "jumps to a block that is not its own"),
    ],
)
def test_the_verifier_finds_a_malformed_module(damage, message):
    module = doubled.code().body.lower([FLOAT32, FLOAT32], 8)
    damage(module.entry.blocks)
    with pytest.raises(od.Error, match=message):
        ir.verify(module)


def summary_of(body):
    names = {"od": od, "lang": lang, "NEVER": False}
    exec(f"def kernel(block: od.Block, y: od.InOut):\n    {body}", names)
    return od.kernel(names["kernel"]).code().body.summary()


@pytest.mark.parametrize(
    ("body", "uses_atomics", "uses_results"),
    [
        ("y[0] = 1", False, False),
        ("if NEVER: y.atomic_add(0, 1)", False, False),
        ("if block.width > 1000: y.atomic_max(0, 1)", True, False),
        ("update = y.atomic_exchange; update(0, 1)", True, False),
        ("y[1] = y.atomic_cas(0, 0, 1)", True, True),
    ],
)
def test_the_use_of_atomics_comes_from_the_ir(body, uses_atomics, uses_results):
    summary = summary_of(body)
    assert (summary.uses_atomics, summary.uses_atomic_results) == (uses_atomics, uses_results)


def test_a_kernel_of_the_first_release_needs_no_optional_part():
    for kernel in (kernels.scale, kernels.positive_copy, kernels.meet, kernels.use_local):
        assert not kernel.code().body.summary().parts
    assert not summary_of("y.store(0, lang.erf(lang.exp(y.load(0, 3)))); y[0] = y[0] // 0.5 % 2").parts
    assert [*summary_of("y[0] = lang.sum_lanes(y.load_int(0))").parts] == [
        plugin.LanguagePart.INTEGER_VECTORS
    ]


@pytest.mark.parametrize("second", ["2 * k + 1", "2 * k"])
def test_calls_that_multiply_are_refused(real, second):
    names = {"od": od}
    levels = "".join(
        f"def f{n}(a, k): return f{n - 1}(a, 2 * k) + f{n - 1}(a, {second})\n" for n in range(1, 30)
    )
    exec(
        f"def f0(a, k): return a * k\n{levels}def big(block: od.Block, y: od.Out): y[0] = f29(y.size, 1)",
        names,
    )
    with pytest.raises(
        od.CompileError, match=r"<string>:\d+: .* the most is [\d,]+; make repeated calls in a loop"
    ):
        real.launch(od.kernel(names["big"]), real.empty(1))


def test_a_long_kernel_and_a_long_table_are_taken(real):
    names = {"od": od, "TABLE": tuple(n * n % 97 for n in range(3000))}
    lines = "".join(f"    if n > {n}: total += TABLE[n - {n}] * {n + 0.5}\n" for n in range(0, 1500, 50))
    lines += "".join(f"    if n == {n}: total += {n}.25\n" for n in range(600))
    exec(f"def long(block: od.Block, y: od.Out, n: int):\n    total = 0.0\n{lines}    y[0] = total", names)
    plain = [0.0]
    names["long"](None, plain, 577)
    real.launch(od.kernel(names["long"]), y := real.empty(1, FLOAT64), 577)
    assert y.item() == plain[0]


def test_names_and_messages_stay_text(real):
    names = {"od": od}
    source = "def größe(block: od.Block, é: od.Out):\n    block.fail('\"\\\\00 \\x01 %s {} {}', é.size)"
    exec(compile(source, 'a"b\\.py', "exec"), names)
    real.launch(od.kernel(names["größe"]), real.empty(3))
    with pytest.raises(od.LaunchError, match=r'"\\00 . %s 3 \{\}\n  in block 0, at a"b\\\.py:2'):
        real.synchronize()
