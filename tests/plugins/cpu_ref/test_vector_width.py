"""By default the checker runs a kernel at the width that it is compiled for."""

import numpy as np
import pytest
from numpy._core import _multiarray_umath

import opdock as od
import support
from opdock import plugin
from support.findings import finding_of


@pytest.fixture
def pretend(monkeypatch):
    """Pretend that the process starts anew, on a processor with these features."""

    def pretend(*features):
        monkeypatch.setattr(_multiarray_umath, "__cpu_features__", dict.fromkeys(features, True))
        plugin.native_vector_width.cache_clear()

    yield pretend
    plugin.native_vector_width.cache_clear()


@od.kernel
def double(block: od.Block, x: od.In, y: od.Out) -> None:
    for i in block.range(x.size, block.width):
        y.store(i, 2 * x.load(i))


def test_a_forgotten_tail_is_found_on_the_processor_where_it_overruns(pretend):
    pretend("AVX", "AVX2", "AVX512F")
    with od.open("cpu_ref") as dev:
        dev.launch(double, dev.tensor(np.ones(24, np.float32)), dev.empty(24))
        assert "out-of-bounds vector read of x[31]" in finding_of(dev.synchronize)


@pytest.mark.parametrize(
    ("features", "level", "width"),
    [
        (["ASIMD"], "", 4),
        (["AVX", "AVX2"], "", 8),
        (["AVX", "AVX512F"], "", 16),
        (["AVX", "AVX512F"], " X86_64_V3", 8),
        (["AVX"], "x86-64-v4", 16),
    ],
)
def test_both_backends_have_one_width(pretend, monkeypatch, features, level, width):
    od.open("numba_fast").close()  # it has now read which processor to compile for, which stays this one
    monkeypatch.setenv("OPDOCK_CPU", level)
    pretend(*features)
    with od.open("cpu_ref") as checker, od.open("numba_fast") as compiled:
        assert checker.info.vector_width == compiled.info.vector_width == width


def test_an_unknown_level_is_refused(pretend, monkeypatch):
    monkeypatch.setenv("OPDOCK_CPU", "z80")
    pretend()
    with pytest.raises(od.ArgumentError, match=r"OPDOCK_CPU is 'z80'.*x86-64-v3"):
        od.open("cpu_ref")


def test_the_checker_needs_no_compiler_to_find_the_compilers_width():
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    width = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    program = (
        "import sys; sys.modules.update(numba=None, llvmlite=None)\n"
        "import opdock; print(opdock.open('cpu_ref').info.vector_width)"
    )
    assert support.output_of("-c", program) == f"{width}\n"
