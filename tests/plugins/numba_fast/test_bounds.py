"""`OPDOCK_CHECK=bounds` finds what cpu_ref finds out of bounds, and changes nothing else."""

import re
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opdock as od
from opdock import lang
from support import assert_close


@pytest.fixture(scope="module")
def devices():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPDOCK_CHECK", "bounds")
        with od.open("numba_fast", fallback="error") as compiler, od.open("cpu_ref") as interpreter:
            yield compiler, interpreter


def through_a_helper(first, second, i):
    return (first if i % 2 else second)[i]


def kernel_with(access):
    names = {"od": od, "np": np, "lang": lang, "through_a_helper": through_a_helper}
    source = f"""\
        def kernel(block: od.Block, values: od.InOut, größe: od.InOut, i: int, count: int):
            scratch = block.local(9, np.float32); lanes = block.lane_numbers()
            {access}"""
    exec(compile(textwrap.dedent(source), "accesses.py", "exec"), names)
    return od.kernel(names["kernel"])


ACCESSES = [
    "values[0] = values[i]",
    "größe[i] = 1",
    "scratch[i] = 1",
    "values[0] = through_a_helper(values, values, i)",
    "values[count, i] = 1",
    "values.atomic_max(i, 1)",
    "values.atomic_cas(i, 0, 1)",
    "values.load(i)",
    "values.load(i, count)",
    "values.load((3, i), count)",
    "values.load(i, lanes == count)",
    "values.load_strided(i, -3, count)",
    "values.gather(i, lanes * count)",
    "values.store(i, block.splat(1), count)",
    "values.stream(i, block.splat(1))",
    "größe.scatter(i, 2 * lanes, lanes, lanes != count)",
    "größe.load_quads(i, 5 * count)",
    "größe.store_quads(i, lanes)",
    "größe.splat_quad(i)",
    "block.registers(3, 2)[count, i] = block.splat(0)",
    "values[0] = lanes[i]",
]
KERNELS = {access: kernel_with(access) for access in ACCESSES}


def finding(dev, kernel, i, count):
    dev.launch(kernel, dev.zeros((4, 6)), dev.zeros(70, np.int8), i, count)
    try:
        dev.synchronize()
    except od.CheckError as error:
        return str(error)
    return None


@pytest.mark.parametrize("access", ACCESSES)
@given(
    i=st.integers(-3, 25) | st.integers(30, 72) | st.sampled_from([-(2**62), 2**62]),
    count=st.integers(-1, 17),
)
def test_it_stops_exactly_the_accesses_that_the_interpreter_stops(devices, access, i, count):
    compiled, interpreted = (finding(dev, KERNELS[access], i, count) for dev in devices)
    assert bool(compiled) == bool(interpreted)
    if compiled:
        place = r"[\w/]+\.py:\d+"
        assert re.search(place, compiled)[0] == re.search(place, interpreted)[0]
        if element := re.search(r"of (\w+)\[(-?\d+)\]; it has (\d+)", compiled):
            assert re.search(rf"of {element[1]}\[.* it has {element[3]} elements", interpreted)
            assert not 0 <= int(element[2]) < int(element[3])


def test_a_finding_names_the_buffer_the_index_and_the_line(devices):
    assert re.search(
        r"out-of-bounds write of größe\[70\]; it has 70 elements.*\n  in block 0, at accesses.py:3\n",
        finding(devices[0], KERNELS["größe[i] = 1"], 70, 0),
    )
    assert "index 6 into axis 1 of values" in finding(devices[0], KERNELS["values[count, i] = 1"], 6, 0)


def test_a_checked_kernel_is_never_taken_for_an_unchecked_one(devices, monkeypatch):
    kernel = kernel_with("values[0] = values[i]")
    monkeypatch.delenv("OPDOCK_CHECK")
    with od.open("numba_fast") as plain:
        plain.launch(kernel, plain.zeros(100)[:24], plain.zeros(1, np.int8), 50, 0)
        plain.synchronize()
    assert "values[50]" in finding(devices[0], kernel, 50, 0)


def test_the_backends_own_kernels_pass(devices):
    x, weights = (
        np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((37, 50), (50, 19))
    )
    dev = devices[0]
    got = od.ops.softmax(dev.tensor(x) @ dev.tensor(weights), axis=-1).numpy()
    assert_close(got, od.ops.softmax.formula(x @ weights, axis=-1), 1e-5)
