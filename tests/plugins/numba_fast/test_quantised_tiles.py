"""The quantised kernels are right with the tiles of a processor that has VNNI, whichever this one is."""

import platform
import re
import shutil

import numpy as np
import pytest

import opdock as od
from opdock import ops
from opdock.library.access import DIRECT
from opdock.library.quantised.epilogue import Output
from opdock.library.quantised.nbits_products import quantise_kernel
from opdock_numba_fast import machine, tuned
from opdock_numba_fast.tuned import gemm, int8_gemm, nbits_gemm
from support import assert_close, emulators
from support.operator_calls import arrays_for, quantised_products

WIDTH, VECTORS = 16, 4
VNNI = machine.Processor(
    "x86_64-unknown-linux-gnu", "x86-64-v4", "+ssse3,+avx2,+avx512f,+avx512bw,+avx512vl,+avx512vnni"
)
ROWS, DEPTH, COLUMNS = 7, 64, 70
PADDED_COLUMNS = 2 * VECTORS * WIDTH


@pytest.fixture
def wide_tiles(monkeypatch):
    monkeypatch.setenv("OPDOCK_VECTOR_WIDTH", str(WIDTH))
    monkeypatch.setattr(machine, "tile_vectors", lambda width: VECTORS)
    monkeypatch.setattr(machine, "has_byte_dot", lambda: True)
    monkeypatch.setattr(tuned, "implementations", tuned.implementations.__wrapped__)


@pytest.mark.slow
@pytest.mark.usefixtures("wide_tiles")
@pytest.mark.parametrize(("backend", "columns"), [("numba_fast", 150), ("checked_tuned", 70)])
def test_wide_tiles_give_the_formulas_results(backend, columns):
    random = np.random.default_rng(0)
    with od.open(backend, fallback="error") as dev:
        for op, shapes, attrs in quantised_products(columns, columns):
            arrays = arrays_for(shapes, np.float32 if op is ops.matmul_nbits else np.uint8, random)
            got = op(*(x if x is None else dev.tensor(x) for x in arrays), **attrs).numpy()
            assert_close(got.astype(float), op.formula(*arrays, **attrs).astype(float), 1e-5)


pack_quads, gemm_quads = int8_gemm.pack_kernel(VECTORS), int8_gemm.gemm_kernel(6, VECTORS, Output.SUMS, True)
pack_words, pack_scales = nbits_gemm.pack_kernel(VECTORS, 4), gemm.pack_kernel(VECTORS)
quantise_rows = quantise_kernel(DIRECT)
gemm_words, row_words = (nbits_gemm.quantised_kernel(rows, VECTORS, 4) for rows in (4, 1))


def walk(block, extent, stride):
    pair = block.local(2, np.int64)
    pair[0], pair[1] = extent, stride
    return pair


@od.kernel
def int8_product(block: od.Block, a: od.In, b: od.In, a_zero: od.In, b_zero: od.In, c: od.Out) -> None:
    packed = block.local(2 * int8_gemm.panel_bytes(1, DEPTH, VECTORS * WIDTH), np.int8)
    one, no_floats, no_sums = walk(block, 1, 0), block.local(0, np.float32), block.local(0, np.int32)
    pack_quads(block, b, packed, one, walk(block, DEPTH, COLUMNS), 1, DEPTH, COLUMNS, 1, 0)
    rows = walk(block, ROWS, DEPTH)
    gemm_quads(
        block, a, packed, a_zero, b_zero, no_floats, no_sums, no_floats, no_sums, c, one,
        1, one, one, 0, 0, ROWS, rows, COLUMNS, 1, one, DEPTH, COLUMNS, 0, 0, 12, 0,
    )  # fmt: skip


def four_bit_product(multiply):
    @od.kernel
    def product(block: od.Block, a: od.In, b: od.In, scales: od.In, c: od.Out) -> None:
        words, gains = block.local(PADDED_COLUMNS * 8, np.int32), block.local(PADDED_COLUMNS * 2, np.float32)
        steps, a_scales = block.local(ROWS * DEPTH, np.int8), block.local(ROWS * 2, np.float32)
        a_sums, none = block.local(ROWS * 2, np.int32), block.local(0, np.float32)
        pack_words(block, b, words, 8)
        pack_scales(block, scales, gains, walk(block, 1, 0), walk(block, 2, 1), 2, COLUMNS, 2)
        quantise_rows(block, a, steps, a_scales, a_sums, DEPTH, 32)
        multiply(
            block, steps, a_scales, a_sums, words, gains, none, none, none, c, 0, ROWS, DEPTH, COLUMNS, 2, 32
        )

    return product


@pytest.mark.extras
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not all(map(shutil.which, emulators.PROGRAMS)),
    reason="it needs an x86 host with Debian's qemu-user, bochs, bochs-term, lld and binutils",
)
@pytest.mark.parametrize("kind", ["int8", "4 bits", "4 bits, a row at a time"])
def test_an_emulated_processor_with_vnni_gives_the_formulas_results(kind, tmp_path):
    random = np.random.default_rng(0)
    if kind == "int8":
        a, b = (
            random.integers(0, 256, (ROWS, DEPTH), np.uint8),
            random.integers(-128, 128, (DEPTH, COLUMNS), np.int8),
        )
        kernel, inputs = int8_product, [a, b, a[0, :1], b[0]]
        wanted = ops.matmul_int8.formula(*inputs)
    else:
        a, scales = (random.standard_normal(shape, np.float32) for shape in [(ROWS, DEPTH), (COLUMNS, 2)])
        b = random.integers(0, 256, (COLUMNS, 2, 16), np.uint8)
        kernel, inputs = (
            four_bit_product(gemm_words if kind == "4 bits" else row_words),
            [a, b.view(np.int32), scales],
        )
        wanted = ops.matmul_nbits.formula(a, b, scales, quantize_a=True)

    blank = np.zeros(wanted.size, wanted.dtype)
    got, assembly = emulators.emulated(kernel, inputs, blank, VNNI, "corei7_icelake_u", WIDTH, tmp_path)

    assert_close(got, wanted.ravel(), 0 if kind == "int8" else 1e-6)
    assert re.search("vpdpbusd.*zmm", assembly)
