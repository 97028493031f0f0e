"""Each processor's form of the dot products is exact, and its other vectors agree with cpu_ref's."""

import platform
import re
import shutil

import numpy as np
import pytest

import opdock as od
from opdock import lang
from opdock_numba_fast.machine import Processor
from support import emulators

ARM, X86 = "aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"
AVX512 = "+ssse3,+avx2,+avx512f,+avx512bw,+avx512vl"
VNNI = f"{AVX512},+avx512vnni"
# The processor to compile for, the emulator's model, the width, and the instructions that must be used.
CASES = {
    "plain Arm": (Processor(ARM, "generic", "+neon"), "cortex-a57", 4, []),
    "sdot": (Processor(ARM, "neoverse-n1", "+neon,+dotprod"), "neoverse-n1", 4, ["sdot"]),
    "sdot in two halves": (Processor(ARM, "neoverse-n1", "+neon,+dotprod"), "neoverse-n1", 8, ["sdot"]),
    "usdot": (Processor(ARM, "neoverse-n1", "+neon,+dotprod,+i8mm"), "max", 4, ["sdot", "usdot"]),
    "SSSE3": (Processor(X86, "haswell", "+ssse3"), "corei7_skylake_x", 8, ["pmaddubsw", "pmaddwd"]),
    "AVX2": (Processor(X86, "haswell", "+ssse3,+avx2"), "corei7_skylake_x", 16, ["pmaddubsw.*ymm"]),
    "AVX-512": (
        Processor(X86, "x86-64-v4", AVX512),
        "corei7_skylake_x",
        16,
        ["pmaddubsw.*zmm", "pmaddwd.*zmm"],
    ),
    "VNNI on 4 lanes": (Processor(X86, "x86-64-v4", VNNI), "corei7_icelake_u", 4, ["vpdpbusd.*xmm"]),
    "VNNI on 8 lanes": (Processor(X86, "x86-64-v4", VNNI), "corei7_icelake_u", 8, ["vpdpbusd.*ymm"]),
    "VNNI on 16 lanes": (Processor(X86, "x86-64-v4", VNNI), "corei7_icelake_u", 16, ["vpdpbusd.*zmm"]),
}
LANES = 64


@od.kernel
def every_kind(block: od.Block, a: od.In, b: od.In, x: od.In, y: od.Out) -> None:
    numbers = block.lane_numbers()
    for i in range(0, LANES, block.width):
        first, second, sums = a.load_quads(4 * i), b.load_quads(4 * i), (numbers + i) * 0x3FFFFFF
        y.store(i, lang.dot_u8(sums, first, second))
        y.store(LANES + i, lang.dot_s8(sums, first, second))
        y.store(2 * LANES + i, lang.dot_small(sums, first & 0x7F7F7F7F, second))
        values = x.load(i, numbers != 1, 0.5)
        y.store(3 * LANES + i, lang.to_ints(lang.round(values * 1e9)))
        y.store(4 * LANES + i, lang.to_bits(lang.cumsum_lanes(lang.log(abs(values)) + lang.tanh(values))))
        y.store(5 * LANES + i, a.load_quads(4 * i, i + 1) ^ b.splat_quad(i + 1), numbers != 2)
    # These have a loop of their own, since Bochs cannot decode offsets that are in the upper 16 registers.
    for i in range(0, LANES, block.width):
        gathered = b.gather_int(i, block.width - 1 - numbers, numbers != 1, 5)
        y.scatter(6 * LANES + i, numbers ^ 1, lang.shift_lanes(gathered, i // block.width - 2, 7))


@pytest.mark.extras
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not all(map(shutil.which, emulators.PROGRAMS)),
    reason="it needs an x86 host with Debian's qemu-user, bochs, bochs-term, lld and binutils",
)
@pytest.mark.parametrize("name", CASES)
def test_an_emulated_processor_gives_the_same_bits(name, tmp_path, monkeypatch):
    processor, model, width, instructions = CASES[name]
    random = np.random.default_rng(0)
    a, b = random.integers(0, 256, 4 * LANES, np.uint8), random.integers(-128, 128, 4 * LANES, np.int8)
    a[:16], b[:16] = np.repeat([255, 255, 128, 128], 4), np.repeat([127, -128, -128, 127], 4)
    inputs, blank = [a, b, 2 * random.standard_normal(LANES, np.float32)], np.zeros(7 * LANES, np.int32)

    got, assembly = emulators.emulated(every_kind, inputs, blank, processor, model, width, tmp_path)

    for row, first in enumerate([a, a.view(np.int8), a & 0x7F]):
        exact = (first.astype(np.int64) * b).reshape(LANES, 4).sum(axis=1) + np.arange(LANES) * 0x3FFFFFF
        assert got[row * LANES : (row + 1) * LANES].tolist() == exact.astype(np.int32).tolist()
    monkeypatch.setenv("OPDOCK_VECTOR_WIDTH", str(width))
    with od.open("cpu_ref") as dev:
        dev.launch(every_kind, *map(dev.tensor, inputs), y := dev.tensor(blank))
        assert got.tolist() == y.numpy().tolist()
    assert [each for each in instructions if not re.search(each, assembly)] == []
