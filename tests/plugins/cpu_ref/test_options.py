"""The checker's profiles, optional checks and debugging."""

import subprocess
import sys

import numpy as np
import pytest

import opdock as od
import support
from support import kernels
from support.findings import finding_of


def test_the_nan_check_names_the_first_kernel_or_operator_that_makes_one(monkeypatch):
    with od.open("cpu_ref") as dev:
        assert np.isnan(od.ops.sqrt(dev.tensor([-1.0])).numpy())
    monkeypatch.setenv("OPDOCK_CHECK", " NaN, ")
    with od.open("cpu_ref") as dev:
        given, y = dev.tensor([np.nan, np.inf]), dev.empty(2, np.float64)
        dev.launch(kernels.scale, od.ops.relu(given), y, 1.0)
        assert np.isnan(y.numpy()[0])
        dev.launch(kernels.scale, given, y, 0.0, block_dim=2)
        assert "kernel scale failed: it makes the first NaN, in y[1]" in finding_of(y.numpy)
        result = od.ops.exp(od.ops.sqrt(dev.tensor([1.0, -1.0])))
        assert "Sqrt failed: it makes the first NaN, in element 1 of output 0" in finding_of(result.numpy)


def test_the_leak_report_lists_what_is_still_allocated_by_its_line(monkeypatch):
    monkeypatch.setenv("OPDOCK_CHECK", "leaks")
    with od.open("cpu_ref") as dev:
        freed = od.ops.relu(dev.tensor([1]))
        dev.launch(kernels.fill, freed, 1)
        freed.free()
    dev = od.open("cpu_ref")
    site = support.next_line()
    kept = [dev.empty(250) for _ in range(2)]
    with pytest.warns(RuntimeWarning, match="never freed") as caught:
        dev.close()
    assert str(caught[0].message).splitlines()[1:] == [f"  2,000 bytes in {len(kept)}, allocated at {site}"]


def test_profiles(monkeypatch):
    monkeypatch.setenv("OPDOCK_DEVICE_PROFILE", "Ascend-Vector")
    dev = od.open("cpu_ref")
    info = dev.info
    assert (info.local_memory_bytes, info.vector_alignment, info.max_block_dim) == (192 * 1024, 32, 65535)
    dev.launch(kernels.use_local, dev.empty(1), 192 * 1024 + 1)
    assert "196608 left" in finding_of(dev.synchronize)
    monkeypatch.setenv("OPDOCK_DEVICE_PROFILE", "ascend_vector, max_block_dim = 2,vector_width=16")
    dev = od.open("cpu_ref")
    assert (dev.info.vector_width, dev.info.vector_alignment) == (16, 32)
    assert "at most 2 blocks" in finding_of(lambda: dev.launch(kernels.fill, dev.empty(3), 0, block_dim=3))


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("OPDOCK_DEVICE_PROFILE", "ascend", "ascend_vector"),
        ("OPDOCK_DEVICE_PROFILE", "vector_width=5", "power of two"),
        ("OPDOCK_DEVICE_PROFILE", "cores=", "from 1"),
        ("OPDOCK_CHECK", "nans", "nan, leaks"),
    ],
)
def test_a_bad_setting_is_refused(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(od.ArgumentError, match=f"{variable} has '{value}'.*{message}"):
        od.open("cpu_ref")


def test_print_and_breakpoint_work_in_a_kernel(tmp_path):
    (tmp_path / "debugged.py").write_text("""import opdock as od
@od.kernel
def look(block: od.Block, x: od.In) -> None:
    twice = 2 * x[1]
    print(f"block {block.index:02}", x, twice, block.splat(1.0).lanes.size)
    breakpoint()
    print("on")
with od.open() as dev:
    dev.launch(look, dev.tensor([3, 4]))
""")
    command = [sys.executable, tmp_path / "debugged.py"]
    done = subprocess.run(
        command, input="p (twice + 1, x[0], x.size)\ncontinue\n", capture_output=True, text=True, timeout=60
    )
    width = od.plugin.native_vector_width()
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, f"block 00 x[3, 4] 8 {width}")
    assert "(9, 3, 2)" in done.stdout
    assert done.stdout.endswith("on\n")


def test_print_marks_elements_that_hold_no_value(capsys):
    @od.kernel
    def show(block: od.Block, y: od.Out) -> None:
        y[1] = 2
        print(y)

    with od.open("cpu_ref") as dev:
        dev.launch(show, dev.empty(3, np.int32))
    assert capsys.readouterr().out == "y[?, 2, ?]\n"
