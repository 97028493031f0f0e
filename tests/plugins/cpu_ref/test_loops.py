"""Loops that can never end, and right kernels that look like faulty ones."""

import numpy as np
import pytest

import opdock as od
import support


@od.kernel
def forgets_to_step(block: od.Block, flags: od.InOut) -> None:
    i = 0
    while i < flags.size:
        flags[block.index] = 1


@od.kernel
def polls_every_flag(block: od.Block, flags: od.InOut) -> None:
    flags.atomic_add(block.index, 1)
    seen = 0
    while seen < block.count:
        seen = 0
        for other in range(block.count):
            seen += flags.atomic_add(other, 0)


@pytest.mark.parametrize("kernel", [forgets_to_step, polls_every_flag])
def test_an_endless_loop_is_found(kernel):
    with od.open("cpu_ref") as dev:
        dev.launch(kernel, dev.tensor([0, 0]), block_dim=2)
        with pytest.raises(od.CheckError, match="can never end"):
            dev.synchronize()


def test_long_loops_that_repeat_themselves_end():
    @od.kernel
    def rewrite(block: od.Block, y: od.InOut) -> None:
        for _ in range(3000):
            for _ in range(3):
                y[0] = y[1]

    with od.open("cpu_ref") as dev:
        dev.launch(rewrite, y := dev.tensor([0, 5]))
        assert y.numpy().tolist() == [5, 5]


def first_set(x):
    i = 0
    while x[i] == 0:
        i += 1
    return i


def test_a_loop_over_a_tuple_of_equal_items_ends():
    @od.kernel
    def thrice(block: od.Block, x: od.In, y: od.Out) -> None:
        for _ in (1, 1, 1):
            y[0] = first_set(x)

    with od.open("cpu_ref") as dev:
        dev.launch(thrice, dev.tensor([0] * 1024 + [1]), y := dev.tensor([1024]))
        assert y.numpy().tolist() == [1024]


def test_atomics_order_a_batch_on_one_core(monkeypatch):
    @od.kernel
    def last_one_sums(block: od.Block, arrived: od.InOut, parts: od.InOut) -> None:
        parts[block.index] = 3
        if arrived.atomic_add(0, 1) == 1:
            parts[2] = parts[0] + parts[1]

    monkeypatch.setenv("OPDOCK_DEVICE_PROFILE", "cores=1,ascend_vector")
    with od.open("cpu_ref") as dev:
        parts, batch = dev.tensor([0, 0, 0]), od.LaunchConfig(schedule_mode="batch")
        dev.launch(last_one_sums, dev.tensor([0]), parts, block_dim=2, config=batch)
        assert (dev.info.cores, parts.numpy()[2]) == (1, 6)


def test_an_atomic_that_reads_a_nan_did_not_make_it(monkeypatch):
    @od.kernel
    def take(block: od.Block, total: od.InOut, y: od.Out) -> None:
        y[0] = total.atomic_add(0, 1.0)

    monkeypatch.setenv("OPDOCK_CHECK", "nan")
    with od.open("cpu_ref") as dev:
        dev.launch(take, dev.tensor([np.nan]), y := dev.empty(1))
        assert np.isnan(y.numpy()[0])


def test_a_look_from_the_debugger_is_no_race(tmp_path):
    (tmp_path / "debugged.py").write_text("""
import io, sys
import opdock as od

@od.kernel
def fill(block: od.Block, y: od.InOut) -> None:
    if block.index == 0:
        breakpoint()
    y[block.index] = 1

sys.stdin = io.StringIO("p y[1] + 40\\nc\\n")
with od.open("cpu_ref") as dev:
    dev.launch(fill, dev.tensor([0, 7]), block_dim=2)
""")
    assert "47" in support.output_of(tmp_path / "debugged.py")
